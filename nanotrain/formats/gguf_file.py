"""A model as one GGUF file, for llama.cpp and Ollama."""

import dataclasses
import importlib.util
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanotrain.common import UserError, console, files
from nanotrain.formats import gguf_vocabulary, layout, pretrained
from nanotrain.model import Decoder
from nanotrain.model.mixers.attention import AttentionConfig

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_TYPES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16", "q8_0": "Q8_0", "q4_1": "Q4_1"}
_BLOCK = 32  # of both quantised types


def is_gguf(path: Path) -> bool:
    return path.is_file() and next(files.samples(path), b"").startswith(b"GGUF")


class GgufWriter:
    """Refuses what llama.cpp could not run as we do, before any weights are read."""

    def __init__(self, start: pretrained.Pretrained) -> None:
        self.start, self.config, kind = start, start.spec.config, start.spec.model_type
        if not importlib.util.find_spec("gguf"):
            raise UserError("--gguf needs the package of that name: pip install gguf")
        if kind not in _ARCHITECTURES:
            raise UserError(
                f"--gguf writes {', '.join(_ARCHITECTURES)}, and {start.name} is {kind}. Export a folder, and give "
                "that to llama.cpp's own converter."
            )
        self.architecture, self.layer = _ARCHITECTURES[kind], self.config.layers[0]  # in these, all layers are alike
        assert isinstance(self.layer.mixer, AttentionConfig)
        self.heads, self.rotary = self.layer.mixer.heads, self.layer.mixer.rotary
        lacking = {
            "a head_dim of its own": kind == "qwen2" and self.heads.widths[0] != self.config.hidden_size,
            "attention biases": kind == "qwen3" and self.layer.mixer.qkv_bias,
            "llama3 RoPE scaling": kind != "llama" and self.rotary.scaling and self.rotary.scaling.original_length,
        }
        for what in (what for what, is_used in lacking.items() if is_used):
            raise UserError(f"{start.name} has {what}, which llama.cpp's {kind} lacks. Export a folder instead.")
        self.vocabulary = gguf_vocabulary.Vocabulary(start)

    def _describe(self, writer: Any) -> None:
        config = self.config
        writer.add_name(Path(self.start.name).resolve().name.encode(errors="replace").decode() or "model")
        writer.add_context_length(self.start.spec.max_length)
        writer.add_vocab_size(config.vocab_size)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(self.layer.mlp_size)
        writer.add_block_count(len(config.layers))
        writer.add_head_count(self.heads.query)
        writer.add_head_count_kv(self.heads.kv)
        writer.add_key_length(self.heads.size)
        writer.add_value_length(self.heads.size)
        writer.add_layer_norm_rms_eps(self.layer.norm.eps)
        writer.add_rope_dimension_count(self.rotary.size)
        writer.add_rope_freq_base(self.rotary.theta)
        if (scaling := self.rotary.scaling) and scaling.original_length:
            cpu = torch.device("cpu")
            unscaled = dataclasses.replace(self.rotary, scaling=None).frequencies(cpu)
            writer.add_tensor("rope_freqs.weight", (unscaled / self.rotary.frequencies(cpu)).numpy())
        elif scaling:
            writer.add_string(f"{self.architecture}.rope.scaling.type", "linear")
            writer.add_rope_scaling_factor(scaling.factor)
        self.vocabulary.write(writer, config.vocab_size)

    def _arranged(self, name: str, tensor: Tensor) -> Tensor:
        """llama.cpp's Llama turns neighbouring channels, where transformers turns the two halves of a head."""
        if self.architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            return tensor.unflatten(0, (-1, 2, self.heads.size // 2)).transpose(1, 2).flatten(0, 2)
        return tensor

    def write(self, path: Path, model: Decoder, dtype: str) -> None:
        import gguf

        writer = gguf.GGUFWriter(path, self.architecture)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "fp32" else f"MOSTLY_{_TYPES[dtype]}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        self._describe(writer)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[self.architecture.upper()], len(self.config.layers))
        parameters, unblocked = dict(model.named_parameters()), 0
        for name, place in layout.model_layout(model, self.start.spec.family).items():
            values = self._arranged(name, place.get(parameters)).float().contiguous().numpy()
            stored_as = _TYPES[dtype] if values.ndim == 2 else "F32"
            if stored_as == "Q4_1" and not place.parameter.startswith("blocks."):
                stored_as = "Q8_0"  # the embedding and the head lose most by 4 bits
            if stored_as.startswith("Q") and values.shape[1] % _BLOCK:
                stored_as, unblocked = "F16", unblocked + 1
            kind = gguf.GGMLQuantizationType[stored_as]
            their_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
            writer.add_tensor(their_name, gguf.quantize(values, kind), raw_dtype=kind)
        if unblocked:
            console.note(f"{unblocked} matrices stay in f16, because {dtype} needs rows of a multiple of {_BLOCK}")
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
