"""How much memory a run will take, how much there is, and how large a forward pass should be."""

import contextlib
import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from nanotrain.errors import UserError
from nanotrain.model.config import DecoderConfig
from nanotrain.model.decoder import Decoder
from nanotrain.ops import quantized
from nanotrain.ops.shapes import head_chunk_rows

_PROCESS = 320e6  # Python, torch and the tokenizer
_PASS_BYTES = 256e6  # of activations; larger passes gain no speed on a few threads
_THREAD_TOKENS = 128
_CONTAINER_FILES = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)


@dataclass(frozen=True)
class Footprint:
    config: DecoderConfig
    trained: int  # parameters
    frozen_bytes: int
    operand_bytes: int  # of one activation
    recompute: bool
    trains_mlp: bool  # a layer that learns nothing keeps no input
    state_bytes: int = 4  # of a trained weight, and of its gradient and each moment
    shards: int = 1
    has_buckets: bool = False  # DDP's, which hold the gradients once more
    on_gpu: bool = False

    def _per_token(self) -> float:
        config, size = self.config, self.operand_bytes
        norms = 1 if config.shared_norm else 2
        wide = sum(config.heads.widths) + config.heads.widths[0] + sum(config.mlp_widths) + config.mlp_size
        streams = 1 if config.parallel_residual else 2
        block = config.hidden_size * (4 * streams + norms * size) + wide * size
        block += config.qk_norm * 4 * sum(config.heads.widths[:2])
        if not self.trains_mlp:
            block -= (config.mlp_size + (norms - 1) * config.hidden_size) * size
        kept = config.hidden_size * (4 + size) if self.recompute else block
        return config.layers * kept + (1 + self.recompute) * block

    def quantized(self, kind: str) -> "Footprint":
        config, size = self.config, quantized.KINDS[kind].bits / 8
        widths = sum(config.heads.widths) + config.heads.widths[0] + sum(config.mlp_widths) + config.mlp_size
        tables = config.vocab_size * (1 if config.tied else 2)
        frozen = config.hidden_size * (config.layers * widths * size + 2 * tables)
        return dataclasses.replace(self, frozen_bytes=int(frozen))

    def usual_pass(self, length: int, step_tokens: int, threads: int, room: int | None) -> int:
        """On a CPU: enough tokens to repay each op's Python and to keep the threads busy, if they fit."""
        few_threads = min(8192, max(1024, int(_PASS_BYTES / self._per_token())))
        for wanted in (*range(threads * _THREAD_TOKENS, few_threads, -1024), few_threads):
            size = max(1, round(min(wanted, step_tokens) / length)) * length
            if room is None or self.peak(size) <= room * (0.5 if wanted > few_threads else 1):
                return size
        return length

    def peak(self, pass_tokens: int) -> int:
        config = self.config
        head = config.vocab_size * config.hidden_size
        logits = 4 * head_chunk_rows(pass_tokens, config.vocab_size, not self.on_gpu) * config.vocab_size
        shifted_head = 2 * head * (self.operand_bytes == 2)
        head_gradient = 0 if self.frozen_bytes else 4 * head
        weights = (self.frozen_bytes + (4 + self.has_buckets) * self.state_bytes * self.trained) / self.shards
        needed = weights + pass_tokens * self._per_token() + logits + shifted_head + head_gradient
        if self.on_gpu:  # torch's ops keep more than the kernels: softmax beside logits, and weights in 16 bits
            needed += 1.5 * logits + self.operand_bytes * self.trained * (self.operand_bytes < self.state_bytes)
        return int(_PROCESS + needed)


def footprint_of(model: Decoder, dtype: torch.dtype, recompute: bool, base_precision: str = "auto") -> Footprint:
    """`model` may be on the meta device. Frozen weights are taken to be stored in 16 bits, as nearly all are."""
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    frozen = sum(parameter.numel() for parameter in model.parameters()) - trained
    trains_mlp = any(parameter.requires_grad for name, parameter in model.named_parameters() if ".mlp." in name)
    footprint = Footprint(model.config, trained, 2 * frozen, dtype.itemsize, recompute, trains_mlp)
    return footprint.quantized(base_precision) if base_precision != "auto" else footprint


def _number(pattern: str, path: Path) -> int:
    match = re.search(pattern, path.read_text(), re.MULTILINE)
    if not match:
        raise ValueError(path)
    return int(match[1])


def _container_folders(proc: Path, cgroups: Path) -> list[Path]:
    """A limit may be set on our own control group or on any above it."""
    with contextlib.suppress(OSError):
        if match := re.search(r"^0::/(.+)", (proc / "self/cgroup").read_text(), re.MULTILINE):
            return [cgroups / match[1], *(cgroups / parent for parent in Path(match[1]).parents)]
    return [cgroups]


def available(device: torch.device, proc: Path = Path("/proc"), cgroups: Path = Path("/sys/fs/cgroup")) -> int | None:
    """The most that this process can come to hold, or None where that cannot be told."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    try:
        ours = 1024 * _number(r"^VmRSS:\s*(\d+)", proc / "self/status")
        free = [1024 * sum(_number(rf"^{name}:\s*(\d+)", proc / "meminfo") for name in ("MemAvailable", "SwapFree"))]
    except (OSError, ValueError):
        return None
    for folder in _container_folders(proc, cgroups):
        for limit, used, details in _CONTAINER_FILES:
            with contextlib.suppress(OSError, ValueError):
                cache = sum(_number(rf"^{kind}_file (\d+)", folder / details) for kind in ("active", "inactive"))
                free.append(_number(r"^(\d+)", folder / limit) - _number(r"^(\d+)", folder / used) + cache)
    return ours + min(free)


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"


def check_fits(footprint: Footprint, length: int, pass_tokens: int, room: int | None, could_freeze: bool) -> None:
    if room is None or footprint.peak(pass_tokens) <= room:
        return
    lean = dataclasses.replace(footprint, recompute=True)
    frozen = dataclasses.replace(lean, trained=footprint.trained // 100, frozen_bytes=2 * footprint.trained)
    options = [(f"--pass-tokens {length}", footprint, length), (f"--recompute --pass-tokens {length}", lean, length)]
    for halved in (length >> shift for shift in range(1, 20) if length >> shift >= 128):
        options.append((f"--recompute --seq-len {halved} --pass-tokens {halved}", lean, halved))
    if could_freeze:
        options.append((f"--lora --recompute --pass-tokens {length}", frozen, length))
    for kind in quantized.KINDS if could_freeze or footprint.frozen_bytes else ():
        flags = f"{'--lora ' * could_freeze}--base-precision {kind} --recompute --pass-tokens {length}"
        options.append((flags, (frozen if could_freeze else lean).quantized(kind), length))
    fitting = (f"With {flags} it would need {gigabytes(f.peak(n))}." for flags, f, n in options if f.peak(n) <= room)
    raise UserError(
        f"this run needs about {gigabytes(footprint.peak(pass_tokens))} of memory, and {gigabytes(room)} is free. "
        + next(fitting, "No setting makes this model fit: choose a smaller one, or a larger machine.")
    )
