"""How a model runs its passes. FP8, compiling and sharding are put on it here, in that order and after LoRA."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from nanotrain import ops
from nanotrain.batch import Batch
from nanotrain.data.example import Example
from nanotrain.data.packing import Filling, FixedShapes
from nanotrain.model import fp8
from nanotrain.model.decoder import Decoder
from nanotrain.model.dropout import NoiseTable
from nanotrain.model.transformer_engine import TransformerEngine
from nanotrain.ops.device import compiled
from nanotrain.ops.shapes import Extent, Noise
from nanotrain.train import sharding
from nanotrain.train.world import ALONE, World

_MOST_PARAMETERS_FOR_GRAPHS = 50e6  # a smaller model waits for its launches, not for its arithmetic


@dataclass(frozen=True)
class Arrangement:
    device: torch.device
    pass_tokens: int
    world: World = ALONE
    fp8: bool = False  # by torch._scaled_mm, unless `te` is given
    te: TransformerEngine | None = None
    compile_for: Extent | None = None  # the documents of every pass; None leaves the model uncompiled
    most_examples: int = 0  # in a pass that is compiled
    shard: bool = False


def _while_training(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Held-out data and samples come in other shapes, and are too little work to repay compiling."""
    fast = compiled(function, dynamic=False, **options)
    return lambda *arguments: (fast if torch.is_grad_enabled() else function)(*arguments)


def _replicated(model: Decoder) -> DistributedDataParallel:
    """Buffers hold quantised weights, which never change. Newer torch renames the switch for not sending them."""
    is_new = "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters
    quiet: dict[str, Any] = {"forward_sync_buffers" if is_new else "broadcast_buffers": False}
    return DistributedDataParallel(model, gradient_as_bucket_view=True, **quiet)


class Engine:
    def __init__(self, model: Decoder, arrangement: Arrangement) -> None:
        self.model, self.device, self.world = model, arrangement.device, arrangement.world
        self.pass_tokens, self._te = arrangement.pass_tokens, arrangement.te
        self.is_compiled, self.has_graphs = bool(arrangement.compile_for), False
        self._sharded = arrangement.shard and self.world.size > 1
        self.batch_of: Callable[[Sequence[Example]], Batch] = Filling(fp8.MULTIPLE if arrangement.fp8 else 1)
        self._noise_for: Callable[[Noise], Noise | None] = lambda noise: noise
        self._forward: Any = model
        if self._te:
            fp8.swap(model, self._te.product_for)
            model.again = self._te.again
        elif arrangement.fp8:
            fp8.swap(model, lambda linear: fp8.scaled_product)
        if arrangement.compile_for:
            self._compile(arrangement.compile_for, arrangement)
        if self._sharded:
            sharding.shard(model, self.device, self.world)
        elif self.world.size > 1:
            self._forward = _replicated(model)

    def _compile(self, extent: Extent, arrangement: Arrangement) -> None:
        model: Any = self.model
        size, multiple = max(self.pass_tokens, extent.longest), fp8.MULTIPLE if arrangement.fp8 else 1
        size -= size % extent.longest if extent.uniform else 0
        extent = Extent(extent.longest, extent.uniform and not size % multiple)
        self.batch_of = FixedShapes(size + -size % multiple, extent, arrangement.most_examples)
        self._noise_for = NoiseTable(model, self.device)
        is_small = sum(parameter.numel() for parameter in model.parameters()) <= _MOST_PARAMETERS_FOR_GRAPHS
        self.has_graphs = is_small and self.world.size == 1 and not self._te and not model.recompute
        if self.has_graphs:
            model.forward = _while_training(model.forward, fullgraph=True, mode="reduce-overhead")
            for parameter in model.parameters():  # or .grad would be a graph's output, which its next run overwrites
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
            return
        for block in model.blocks:
            block.forward = _while_training(block.forward, fullgraph=not self._te)
        model.loss = _while_training(model.loss, fullgraph=True)

    @contextlib.contextmanager
    def _summing(self, is_last: bool) -> Iterator[None]:
        """DDP exchanges gradients in the last pass, and must see those. FSDP2 exchanges, and sees, all of them."""
        with contextlib.ExitStack() as stack:
            if not self._sharded and (self.world.size == 1 or not is_last):
                stack.enter_context(ops.gradients_in_place())
                stack.enter_context(getattr(self._forward, "no_sync", contextlib.nullcontext)())
            if self._te:
                stack.enter_context(self._te.forward_pass())
            yield

    def add_gradients(self, batch: Batch, noise: Noise, factor: Tensor | float, is_last: bool) -> Tensor:
        """Returns the summed loss. After the last pass, `.grad` is the ranks' mean gradient of `factor` times it."""
        if self.has_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with self._summing(is_last):
            loss = self._forward(batch, self._noise_for(noise))
        kept = loss.detach().clone()
        (loss * factor).backward()
        return kept

    def clear_gradients(self, parameters: Sequence[Tensor]) -> None:
        if self.has_graphs:
            return torch._foreach_zero_([parameter.grad for parameter in parameters if parameter.grad is not None])
        for parameter in parameters:
            parameter.grad = None
        return None

    @torch.no_grad()
    def loss(self, examples: Sequence[Example]) -> Tensor:
        loss = self.model(Filling()(examples).to(self.device))
        if self._sharded:
            self.model.reshard()  # type: ignore[operator]  # only a backward pass would
        return loss
