"""A model as one GGUF file, for llama.cpp and Ollama."""

import importlib.util
from pathlib import Path
from typing import Any

from nanotrain.common import UserError, console, files
from nanotrain.formats import gguf_description, gguf_tensors, gguf_vocabulary, pretrained
from nanotrain.model import Decoder

_TYPES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16", "q8_0": "Q8_0", "q4_1": "Q4_1"}
_BLOCK = 32  # of both quantised types


def is_gguf(path: Path) -> bool:
    return path.is_file() and next(files.samples(path), b"").startswith(b"GGUF")


class GgufWriter:
    """Refuses what llama.cpp could not run as we do, before any weights are read."""

    def __init__(self, start: pretrained.Pretrained) -> None:
        if not importlib.util.find_spec("gguf"):
            raise UserError("--gguf needs the package of that name: pip install gguf")
        self.start, self.description = start, gguf_description.describe(start.spec, start.name)
        self.vocabulary = gguf_vocabulary.Vocabulary(start)
        for note in self.description.notes:
            console.note(note)

    def _describe(self, writer: Any) -> None:
        name = Path(self.start.name).resolve().name.encode(errors="replace").decode() or "model"
        writer.add_name(self.vocabulary.model_name(name))
        adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
        adders |= {str: writer.add_string, list: writer.add_array}
        for key, value in self.description.keys.items():
            adders[type(value)](f"{self.description.architecture.name}.{key}", value)
        for name, tensor in self.description.tensors.items():
            writer.add_tensor(name, tensor.numpy())
        self.vocabulary.write(writer, self.start.spec.config.vocab_size)

    def write(self, path: Path, model: Decoder, dtype: str) -> None:
        import gguf

        architecture, unblocked = self.description.architecture, 0
        writer = gguf.GGUFWriter(path, architecture.name)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "fp32" else f"MOSTLY_{_TYPES[dtype]}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        self._describe(writer)
        for name, tensor in gguf_tensors.named_tensors(model, architecture):
            values = tensor.contiguous().numpy()
            stored_as = _TYPES[dtype] if values.ndim == 2 and not name.endswith(gguf_tensors.ALWAYS_FP32) else "F32"
            if stored_as == "Q4_1" and not name.startswith("blk."):
                stored_as = "Q8_0"  # the embedding and the head lose most by 4 bits
            if stored_as.startswith("Q") and values.shape[1] % _BLOCK:
                stored_as, unblocked = "F16", unblocked + 1
            kind = gguf.GGMLQuantizationType[stored_as]
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
        if unblocked:
            console.note(f"{unblocked} matrices stay in f16, because {dtype} needs rows of a multiple of {_BLOCK}")
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
