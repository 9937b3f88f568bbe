"""How much memory a run will take, and how large a forward pass should be."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from nanotrain.common import UserError
from nanotrain.model import Decoder
from nanotrain.model.layers import linears_in
from nanotrain.model.mixers.attention import AttentionConfig
from nanotrain.ops import arguments, hardware, quantized
from nanotrain.ops.cuda.attention import LARGEST_FLASH_HEAD, has_flash
from nanotrain.train.machine import Machine, StepShape

_PROCESS, _GPU_WORKSPACE = 320e6, 100e6  # Python, torch and the tokenizer; and cuBLAS
_CPU_PASS_BYTES = 256e6  # of activations; larger passes gain no speed on a few threads
_MORE_IF_COMPILED, _MORE_IF_UNCOMPILED = 0.1, 0.35  # of the activations, as bench/stand_in counts them
_MOST_OF_A_GPU, _PASS_MARGIN = 0.97, 1.1
_THREAD_TOKENS = 128
_GPU_PASS_OF_WINDOWS, _GPU_PASS_OF_ROWS = 1 << 16, 1 << 13
_GPU_PASS_UNDER_A_MASK = 1 << 11  # without flash attention, rows take time and memory by the square of a pass


@dataclass(frozen=True, kw_only=True)
class MemoryEstimate:
    model: Decoder  # may be on the meta device
    trained: int  # parameters
    frozen: int
    machine: Machine
    state_bytes: int = 4  # of a trained weight, and of its gradient and each moment
    base_precision: str = "auto"
    recompute: bool = False
    step: StepShape | None = None  # where it is known
    extra_bytes: int = 0  # the objective's

    @property
    def _matrices(self) -> int:
        """The parameters of the blocks' linear layers."""
        return sum(linear.weight.shape.numel() for linear in linears_in(self.model).values())

    def _frozen_bytes(self) -> float:
        """Frozen weights are taken to be stored in 16 bits, as nearly all are."""
        if self.base_precision not in quantized.KINDS:
            return 2 * self.frozen
        has_copy = self.base_precision == "int8" and self.machine.device.type == "cpu"
        rest = 2 * (self.frozen - self._matrices) + has_copy * self.model.lm_head.weight.numel()
        return self._matrices * quantized.KINDS[self.base_precision].bits / 8 + rest

    def _narrowed_weight_bytes(self, pass_tokens: int) -> int:
        """A GPU keeps the blocks' matrices for the backward pass in the dtype that it multiplies in."""
        if self.machine.keeps_fp8_casts:
            return 2 * self._matrices
        if self.step and not self.frozen and pass_tokens >= self.step.examples * self.step.max_length:
            return 0  # in a step's only pass, gradients take their place
        matrices = self._matrices // (len(self.model.blocks) if self.recompute else 1)
        if self.machine.precision == "fp8":
            return matrices
        return 2 * matrices if not self.frozen and self.machine.dtype.itemsize < self.state_bytes else 0

    @property
    def _attention(self) -> list[AttentionConfig]:
        return [layer.mixer for layer in self.model.config.layers if isinstance(layer.mixer, AttentionConfig)]

    @property
    def _has_flash(self) -> bool:
        mixers = self._attention
        fits = all(m.heads.size <= LARGEST_FLASH_HEAD and (self.machine.compiles or not m.scoring.cap) for m in mixers)
        return fits and has_flash(self.machine.device, self.machine.dtype)

    @property
    def _uses_masks(self) -> bool:
        return self.step is not None and not self.step.uniform and not self._has_flash

    def _more_bytes_on_a_gpu(self, pass_tokens: int) -> float:
        """What torch's ops keep beyond the CPU's kernels, and what its allocator cannot use."""
        machine, layers = self.machine, 1 if self.recompute else len(self.model.blocks)
        more = self._token_bytes() * (_MORE_IF_COMPILED if machine.compiles else _MORE_IF_UNCOMPILED)
        if not self._has_flash:  # each layer keeps its keys and values once for each query head, and a mask of rows
            values = self.model.config.hidden_size + pass_tokens * self._uses_masks
            more += layers * values * machine.dtype.itemsize
        if machine.device.type == "mps":  # its attention keeps every score, and a backward pass has two more of each
            keys = self.step.max_length if self.step and self.step.uniform else pass_tokens
            more += (layers + 2) * max((mixer.heads.query for mixer in self._attention), default=0) * keys * 4
        return pass_tokens * more

    def _token_bytes(self) -> int:
        itemsize = self.machine.dtype.itemsize
        saved = [block.saved_bytes(itemsize) for block in self.model.blocks]
        if self.recompute:
            return sum(block.output_bytes(itemsize) for block in self.model.blocks) + 2 * max(saved)
        return sum(saved) + max(saved)  # one block's gradients exist beside them

    def peak(self, pass_tokens: int) -> int:
        machine, vocab_size, head = self.machine, self.model.config.vocab_size, self.model.lm_head.weight.numel()
        itemsize, on_cpu = machine.dtype.itemsize, machine.device.type == "cpu"
        weights = self._frozen_bytes() + 4 * self.state_bytes * self.trained  # with gradient and two moments
        if machine.shards:
            weights /= machine.processes.size
        elif machine.processes.size > 1:  # DDP's buckets hold the gradients once more
            weights += self.state_bytes * self.trained
        logits = (4 if on_cpu else itemsize) * arguments.head_chunk_rows(pass_tokens, vocab_size, on_cpu) * vocab_size
        shifted_head = itemsize * head if itemsize == 2 or not on_cpu else 0
        head_gradient = 0 if self.frozen else 4 * head
        if on_cpu and not self.model.lm_head.weight.requires_grad:  # a tile of logits, and three sums for each token
            tokens, rows = arguments.head_tile(pass_tokens, vocab_size, torch.get_num_threads())
            logits, shifted_head = 4 * tokens * (rows + 3 * self.model.config.hidden_size), 0
        needed = weights + pass_tokens * self._token_bytes() + logits + shifted_head + head_gradient
        needed += self.extra_bytes
        if on_cpu:
            return int(_PROCESS + needed)
        return int(
            _GPU_WORKSPACE + needed + self._narrowed_weight_bytes(pass_tokens) + self._more_bytes_on_a_gpu(pass_tokens)
        )

    def spare_tokens(self, pass_tokens: int, free: int) -> int:
        """Whose activations fit into half of the memory that a step leaves."""
        peak = self.peak(pass_tokens)
        return max(0, (free - peak) // 2 * pass_tokens // (self.peak(2 * pass_tokens) - peak))

    def using_spare_memory(self, pass_tokens: int, free: int) -> "MemoryEstimate":
        """With its machine set to keep the weights' FP8 casts, where those fit. That changes nothing but rounding."""
        machine = self.machine
        is_renewable = (self.frozen or self.state_bytes == 2) and not machine.shards and not machine.te
        if machine.precision != "fp8" or machine.device.type != "cuda" or not is_renewable:
            return self
        keeping = replace(self, machine=replace(machine, keeps_fp8_casts=True))
        return keeping if keeping.peak(pass_tokens) <= _MOST_OF_A_GPU * free else self

    def pass_tokens(self, step: StepShape, mean_length: float, free: int | None, computed_share: float = 1) -> int:
        """`computed_share` is below 1 where rows share their starts. With `free` as None, memory is no limit."""
        length, own = step.max_length, mean_length * computed_share
        if self.machine.device.type != "cpu":
            return self._gpu_pass_tokens(length, step.examples, own, free)
        # Each pass computes a shared start again, so it should hold a whole step, or several times that start.
        for_sharing = math.ceil(min(1.25 * own * step.examples, 4 * (mean_length - own)) / length) * length
        most = max(torch.get_num_threads() * _THREAD_TOKENS, for_sharing)
        return self._cpu_pass_tokens(length, step.examples, most, free)

    def _cpu_pass_tokens(self, length: int, examples: int, most: int, free: int | None) -> int:
        """Enough to repay each op's Python, and up to `most` where memory is plentiful."""
        for_few_threads = min(8192, max(1024, int(_CPU_PASS_BYTES / self._token_bytes())))
        for wanted in (*range(most, for_few_threads, -1024), for_few_threads):
            size = max(1, min(round(wanted / length), examples)) * length
            if free is None or self.peak(size) <= free * (0.5 if wanted > for_few_threads else 1):
                return size
        return length

    def _gpu_pass_tokens(self, length: int, examples: int, mean_length: float, free: int | None) -> int:
        """As few passes as fit. Rows vary, and a second pass costs more than some slack."""
        of_rows = _GPU_PASS_UNDER_A_MASK if self._uses_masks else _GPU_PASS_OF_ROWS
        for passes in range(1, examples):
            count = math.ceil(examples / passes)
            size, largest = count * length, _GPU_PASS_OF_WINDOWS
            if mean_length != length:
                size, largest = math.ceil(min(length, 1.25 * mean_length) * count / 128) * 128, of_rows
            if size <= largest and (free is None or self.peak(round(_PASS_MARGIN * size)) <= _MOST_OF_A_GPU * free):
                return max(size, length)
        return length


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"


def _leaner(estimate: MemoryEstimate, length: int, could_freeze: bool) -> dict[str, int]:
    """Flags that would save memory, the mildest first, each with the peak under them."""
    lean, one_row = replace(estimate, recompute=True), f"--pass-tokens {length}"
    peaks = {one_row: estimate.peak(length), f"--recompute {one_row}": lean.peak(length)}
    shorter = length // 2
    while shorter >= 128:
        peaks[f"--recompute --seq-len {shorter} --pass-tokens {shorter}"] = lean.peak(shorter)
        shorter //= 2
    lora = "--lora " if could_freeze else ""
    if could_freeze:
        lean = replace(lean, trained=estimate.trained // 100, frozen=estimate.trained)
        peaks[f"--lora --recompute {one_row}"] = lean.peak(length)
    for kind in quantized.KINDS if lean.frozen else ():
        peaks[f"{lora}--base-precision {kind} --recompute {one_row}"] = replace(lean, base_precision=kind).peak(length)
    return peaks


@contextlib.contextmanager
def explaining_a_full_gpu(length: int, pass_tokens: int, recompute: bool) -> Iterator[None]:
    """The estimate may be too low, and another program may take the card's memory."""
    try:
        yield
    except RuntimeError as error:
        if not hardware.is_out_of_memory(error):
            raise
        flags = []
        if pass_tokens > length:
            flags.append(f"--pass-tokens {max(length, pass_tokens // 2)}")
        if not recompute:
            flags.append("--recompute")
        if flags:
            cure = f"Run the same command with {' or '.join(flags)}, which changes no result"
        else:
            cure = "Start a run with a shorter --seq-len, or with --lora and --base-precision int4"
        raise UserError(f"the GPU ran out of memory. {cure}.") from None


def check_fits(estimate: MemoryEstimate, length: int, pass_tokens: int, free: int, could_freeze: bool) -> None:
    if estimate.peak(pass_tokens) <= free:
        return
    peaks = _leaner(estimate, length, could_freeze)
    cures = [f"With {flags} it would need {gigabytes(peak)}." for flags, peak in peaks.items() if peak <= free]
    cure = cures[0] if cures else "No setting makes this model fit: choose a smaller one, or a larger machine."
    needed = gigabytes(estimate.peak(pass_tokens))
    raise UserError(f"this run needs about {needed} of memory, and {gigabytes(free)} is free. {cure}")
