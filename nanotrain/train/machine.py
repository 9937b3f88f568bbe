"""Where and how a run computes: from its settings to an Engine."""

import dataclasses
import math

import torch

from nanotrain import console
from nanotrain.errors import UserError
from nanotrain.model import fp8
from nanotrain.model.decoder import Decoder
from nanotrain.model.transformer_engine import TransformerEngine
from nanotrain.ops.shapes import Extent
from nanotrain.settings import Finetune, Training
from nanotrain.train import hardware, memory, world
from nanotrain.train.engine import Arrangement, Engine

_LARGEST_GPU_PASS = {True: 1 << 16, False: 1 << 13}  # of windows, and of rows, which may need a (tokens, tokens) mask


class Machine:
    def __init__(self, settings: Training) -> None:
        self.settings, self.device = settings, hardware.choose_device(settings)
        self.precision = hardware.choose_precision(settings, self.device)
        self.base_precision = settings.base_precision if isinstance(settings, Finetune) else "auto"
        self.world = world.join(self.device)
        self.shards = settings.shard and self.world.size > 1
        if settings.shard and not self.shards:
            console.note("--shard divides a model among the processes of torchrun, and there is only one")
        self.te = None
        if settings.fp8_backend == "te":
            scaling = settings.fp8_scaling or "current" if self.precision == "fp8" else None
            self.te = TransformerEngine(scaling, self.device)
        # Transformer Engine refuses to be compiled with delayed scaling.
        self.compiles = settings.compile and hardware.compiles(self.device) and settings.fp8_scaling != "delayed"

    @property
    def dtype(self) -> torch.dtype:
        return hardware.DTYPES[self.precision]

    @property
    def state_dtype(self) -> torch.dtype:
        return hardware.DTYPES[self.settings.state_precision]

    @property
    def build_device(self) -> torch.device:
        """A model that is to be sharded may be too large for one GPU."""
        return torch.device("cpu") if self.shards else self.device

    def describe(self) -> str:
        found, settings = hardware.describe(self.device), self.settings
        parts = {
            f"{self.device} ({found['name']}, {found['threads']} threads)": True,
            self.precision: True,
            f"{hardware.kernels_name(self.device)} kernels": True,
            f"{self.world.size} processes ({'FSDP2' if self.shards else 'DDP'})": self.world.size > 1,
            "Transformer Engine": self.te,
            "bf16 state": settings.state_precision == "bf16",
            f"{self.base_precision} base": self.base_precision != "auto",
            "compiled": self.compiles,
            "recomputing": settings.recompute,
        }
        return ", ".join(text for text, holds in parts.items() if holds)

    def room(self) -> int | None:
        room = memory.available(self.device)
        return room and room // (world.local_size() if self.device.type == "cpu" else 1)

    def footprint(self, shape: Decoder, length: int, room: int | None) -> memory.Footprint:
        """It recomputes if nothing else fits, unless --no-recompute forbids it. That changes no result."""
        settings = self.settings
        plain = memory.footprint_of(shape, self.dtype, settings.recompute, self.base_precision)
        shards = self.world.size if self.shards else 1
        plain = dataclasses.replace(plain, state_bytes=self.state_dtype.itemsize, on_gpu=self.on_gpu)
        plain = dataclasses.replace(plain, shards=shards, has_buckets=self.world.size > shards)
        lean = dataclasses.replace(plain, recompute=True)
        is_needed = room is not None and lean.peak(length) <= room < plain.peak(length)
        return lean if is_needed and not settings.is_set("recompute") else plain

    @property
    def on_gpu(self) -> bool:
        return self.device.type != "cpu"

    def usual_pass(self, footprint: memory.Footprint, length: int, examples: int, mean: float, room: int | None) -> int:
        """For a step in which this process takes that many examples, of that mean length."""
        if not self.on_gpu:
            return footprint.usual_pass(length, examples * length, torch.get_num_threads(), room)
        are_windows = mean == length
        for passes in range(1, examples):  # as few as fit. Rows vary, and a second pass costs more than some slack.
            count = math.ceil(examples / passes)
            size = count * length if are_windows else math.ceil(min(length, 1.25 * mean) * count / 128) * 128
            if size <= _LARGEST_GPU_PASS[are_windows] and (room is None or footprint.peak(size) <= 0.97 * room):
                return max(size, length)
        return length

    def check_fp8(self, shape: Decoder) -> None:
        if self.precision == "fp8" and (unfit := ", ".join(fp8.unfit(shape))):
            if not fp8.fits_any(shape):
                raise UserError(f"FP8 needs sides that are multiples of 16, unlike {unfit}. Use --precision bf16.")
            console.note(f"FP8 needs sides that are multiples of 16, so these layers stay in bf16: {unfit}")

    def engine(self, model: Decoder, pass_tokens: int, extent: Extent, examples: int) -> Engine:
        model.compute_dtype, model.recompute = self.dtype, self.settings.recompute
        hardware.keep_freed_memory()
        compile_for, is_fp8 = extent if self.compiles else None, self.precision == "fp8"
        parts = self.device, pass_tokens, self.world, is_fp8, self.te, compile_for, examples, self.shards
        return Engine(model, Arrangement(*parts))
