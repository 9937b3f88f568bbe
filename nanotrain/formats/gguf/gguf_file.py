"""A model as one GGUF file, for llama.cpp and Ollama."""

from collections.abc import Mapping
from pathlib import Path

import gguf

from nanotrain.common import console, files
from nanotrain.formats.gguf import gguf_description, gguf_rounding, gguf_vocabulary
from nanotrain.formats.hf import pretrained


def is_gguf(path: Path) -> bool:
    return path.is_file() and next(files.samples(path), b"").startswith(b"GGUF")


class GgufWriter:
    """Refuses what llama.cpp could not run as we do, before any weights are read."""

    def __init__(self, start: pretrained.Pretrained) -> None:
        self.start, self.description = start, gguf_description.describe(start.spec, start.name)
        self.vocabulary = gguf_vocabulary.Vocabulary(start)
        for note in self.description.notes:
            console.note(note)

    def _describe(self, writer: gguf.GGUFWriter) -> None:
        name = Path(self.start.name).resolve().name.encode(errors="replace").decode() or "model"
        writer.add_name(self.vocabulary.model_name(name))
        adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
        adders |= {str: writer.add_string, list: writer.add_array}
        for key, value in self.description.keys.items():
            adders[type(value)](f"{self.description.architecture.name}.{key}", value)
        for name, tensor in self.description.tensors.items():
            writer.add_tensor(name, tensor.numpy())
        self.vocabulary.write(writer, self.start.spec.config.vocab_size)

    def write(self, path: Path, tensors: Mapping[str, gguf_rounding.Rounded], dtype: str) -> None:
        writer, kind = gguf.GGUFWriter(path, self.description.architecture.name), gguf_rounding.TYPES[dtype].name
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "fp32" else f"MOSTLY_{kind}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        self._describe(writer)
        for name, tensor in tensors.items():
            writer.add_tensor(name, tensor.data, raw_dtype=tensor.type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
