"""Notes which kernels a function and its backward pass would call, and on which memory, without running them."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nanotrain.ops.arguments import DropoutSeed
from nanotrain.ops.cpu import library
from nanotrain.ops.cpu.linear import gradients_in_place

Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]  # all of these have a row for each token


class Untraceable(Exception):
    """torch itself computes something that is no constant."""


class SiteSeed(DropoutSeed):
    """For a traced function. Each site's key is its name, which a replay turns into that step's number."""

    def for_site(self, site: str) -> DropoutSeed:
        return DropoutSeed(site, self.token_keys)


@dataclasses.dataclass(eq=False)
class Buffer:
    size: int  # bytes
    last_call: int = -1  # that uses it


class Pointer(NamedTuple):
    target: Buffer | torch.UntypedStorage  # a storage is a constant
    offset: int


class Result(NamedTuple):
    buffer: Buffer
    width: int
    dtype: torch.dtype


class Call(NamedTuple):
    op: str
    arguments: list[Any]


class _WithGradients(torch.autograd.Function):
    """A scalar that gives its inputs these gradients. Handed to autograd itself, they would have it import sympy."""

    @staticmethod
    def forward(ctx: Any, gradients: Sequence[Tensor], *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return None, *ctx.gradients


@contextlib.contextmanager
def _standing_in(gradients: Mapping[Tensor, Tensor]) -> Iterator[None]:
    own = [weight.grad for weight in gradients]
    try:
        for weight, gradient in gradients.items():
            weight.grad = gradient
        yield
    finally:
        for weight, so_far in zip(gradients, own, strict=True):
            weight.grad = so_far


class Trace:
    """It takes the library's place. Whatever it has not handed out, or been told of, comes from torch."""

    def __init__(
        self,
        function: Function,
        inputs: Sequence[Tensor],
        others: Sequence[Tensor],
        trained: Sequence[Tensor],
        gradients: Mapping[Tensor, Tensor],
    ) -> None:
        """The function also reads `others` and `trained`. The backward pass, if any, adds to `gradients`."""
        self._calls: list[Call] = []
        self._buffers = weakref.WeakKeyDictionary[torch.UntypedStorage, Buffer]()
        self.given = [self._register(x) for x in (*inputs, *others)]
        self._unchecked = set(self.given[len(inputs) :])
        self.backward: list[Call] = []
        self.d_outputs: list[Buffer] = []
        self.d_inputs: list[Result | None] = []
        with library.traced_by(self), gradients_in_place(), _standing_in(gradients):
            outputs = function(inputs)
            self.outputs, self.forward, self._calls = list(map(self._result, outputs)), self._calls, []
            if torch.is_grad_enabled():
                self._trace_backward(inputs, outputs, gradients)
        read = {a.target for call in self.forward for a in call.arguments if isinstance(a, Pointer)}
        if any(weight.untyped_storage() not in read for weight in trained):  # so a constant may be made from it
            raise Untraceable

    def _trace_backward(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], gradients: Mapping) -> None:
        d_outputs = [self.empty(*y.shape, dtype=y.dtype) for y in outputs]
        self.d_outputs = [self._result(d_y).buffer for d_y in d_outputs]
        leaves = [*gradients, *(x for x in inputs if x.requires_grad)]
        scalar = _WithGradients.apply(d_outputs, *outputs)
        found = dict(zip(leaves, torch.autograd.grad(scalar, leaves, allow_unused=True), strict=True))
        self.d_inputs = [self._result(found[x]) if x.requires_grad else None for x in inputs]
        places = list(range(len(self._calls)))
        for weight, gradient in gradients.items():
            if (part := found[weight]) is not None:  # else its op has added it
                places.append(self._own(part).last_call)  # right after that call, so that the buffer is soon free
                self.call("sum_rows", library.code(part.dtype), part, gradient, 1, part.numel(), True)
                self._own(part).last_call = places[-1]
        self.backward = [self._calls[index] for index in sorted(range(len(places)), key=places.__getitem__)]

    def _register(self, x: Tensor) -> Buffer:
        return self._buffers.setdefault(x.untyped_storage(), Buffer(x.nbytes))

    def _own(self, x: Tensor) -> Buffer:
        if x.untyped_storage() not in self._buffers or x._version or not x.is_contiguous():
            raise Untraceable
        return self._buffers[x.untyped_storage()]

    def _result(self, x: Tensor) -> Result:
        if (buffer := self._own(x)).size != x.nbytes or buffer in self.given:
            raise Untraceable
        return Result(buffer, x.shape[1], x.dtype)

    def _pointer(self, x: Tensor) -> Pointer:
        storage = x.untyped_storage()
        if buffer := self._buffers.get(storage):
            if buffer not in self._unchecked and x._version:  # torch has written to it
                raise Untraceable
            buffer.last_call = len(self._calls)
        return Pointer(buffer or storage, int(x.storage_offset()) * x.itemsize)

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        self._register(x := torch.empty(*shape, dtype=dtype, device="cpu"))
        return x

    def call(self, op: str, *arguments: Any) -> None:
        self._calls.append(Call(op, [self._pointer(a) if isinstance(a, Tensor) else a for a in arguments]))
