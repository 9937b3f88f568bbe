"""A function's kernel calls, and those of its backward pass, as lists that native code replays on any number of tokens.

The function is traced on n tokens and on 2n. What doubles is proportional to the tokens, and what stays is constant.
Buffers get places in one arena, where those that are never alive together share memory.
"""

import bisect
import contextlib
import mmap
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanotrain.ops.arguments import derived_key
from nanotrain.ops.cpu import library
from nanotrain.ops.cpu.trace import Buffer, Call, Function, Pointer, Result, Trace, Untraceable

# An argument is constant + factor * slots[i] + slots[j]. After these slots come addresses, and then dropout's keys.
_ZERO, _TOKENS, _PADDED_TOKENS, _ARENA, _FIRST_ADDRESS = range(5)
_LINE = 64  # bytes, at which buffers begin
_TOKEN_STEP = 16  # so that they do, with 4 bytes or more for each token


class Arenas:
    """Memory that goes back to the system when it is outgrown, and whose pages count only once they are used."""

    def __init__(self) -> None:
        self._spare: list[np.ndarray] = []

    def lend(self, size: int) -> np.ndarray:
        """For as long as the result lives."""
        if not self._spare or len(memory := self._spare.pop()) < size:
            pages = mmap.mmap(-1, size + size // 2 + 1, access=mmap.ACCESS_COPY)
            with contextlib.suppress(AttributeError, OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
            memory = np.frombuffer(pages, np.uint8)
        weakref.finalize(lent := memory[:], self._spare.append, memory)
        return lent


def _is_proportional(value: Any, doubled: Any) -> bool:
    if doubled not in (value, 2 * value):
        raise Untraceable
    return bool(doubled != value)


def _buffers_in(call: Call) -> list[Buffer]:
    return [a.target for a in call.arguments if isinstance(a, Pointer) and isinstance(a.target, Buffer)]


def _placed(calls: Sequence[Call], sizes: Mapping[Buffer, int]) -> tuple[dict[Buffer, int], int]:
    """The offsets of the buffers in `sizes`, and their end. Each takes the first gap that it fits."""
    last_calls = {buffer: call for call in calls for buffer in _buffers_in(call)}
    offsets, gaps = dict[Buffer, int](), [(0, 1 << 62)]  # each gap's start and end, in order
    for call in calls:
        used = [buffer for buffer in dict.fromkeys(_buffers_in(call)) if buffer in sizes]
        for buffer in (buffer for buffer in used if buffer not in offsets):
            index = next(i for i, (start, end) in enumerate(gaps) if end - start >= sizes[buffer])
            offsets[buffer], end = gaps[index]
            gaps[index : index + 1] = [(start, end)] if (start := offsets[buffer] + sizes[buffer]) < end else []
        for buffer in (buffer for buffer in used if last_calls[buffer] is call):
            start, end = offsets[buffer], offsets[buffer] + sizes[buffer]
            index = bisect.bisect(gaps, (start, end))
            if gaps[index][0] == end:
                end = gaps.pop(index)[1]
            if index and gaps[index - 1][1] == start:
                start = gaps.pop(index := index - 1)[0]
            gaps.insert(index, (start, end))
    return offsets, max((offset + sizes[buffer] for buffer, offset in offsets.items()), default=0)


class _Program:
    def __init__(self, table: np.ndarray) -> None:
        """`table` is (calls, arguments, 4): a constant, a factor and two slots."""
        self._calls = table[:, :, 0].copy()
        self._places = np.flatnonzero(table[:, :, 2] | table[:, :, 3])
        self._terms = table.reshape(-1, 4)[self._places].T.copy()

    def run(self, slots: np.ndarray) -> None:
        constants, factors, multiplied, added = self._terms
        calls = self._calls.copy()
        calls.put(self._places, constants + factors * slots[multiplied] + slots[added])
        library.selected().run(calls)


class Recording:
    """It stays right while the function's weights keep their memory, and frozen ones their values."""

    def __init__(
        self,
        function: Function,
        inputs: Sequence[Tensor],
        others: Sequence[Tensor],
        trained: Sequence[Tensor],
        gradients: Mapping[Tensor, Tensor],
        tokens: int,
    ) -> None:
        """As for Trace, on `tokens` and on twice as many. An input may have a fixed number of rows more."""

        def traced(count: int) -> Trace:
            more = count - len(inputs[0])
            examples = [torch.zeros(len(x) + more, *x.shape[1:], dtype=x.dtype) for x in inputs]
            examples = [example.requires_grad_(x.requires_grad) for example, x in zip(examples, inputs, strict=True)]
            return Trace(function, examples, others, trained, gradients)

        self._gradients, is_training = gradients, torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(is_training):  # so that tensors count their changes
            trace, doubled = traced(tokens), traced(2 * tokens)
        calls, twins = trace.forward + trace.backward, doubled.forward + doubled.backward
        if [call.op for call in calls] != [twin.op for twin in twins]:
            raise Untraceable
        self._outputs, self._d_inputs = trace.outputs, trace.d_inputs
        self._given, self._d_outputs = trace.given, trace.d_outputs
        results = [result.buffer for result in (*trace.outputs, *trace.d_inputs) if result]
        outside = dict.fromkeys([*trace.given, *trace.d_outputs, *results])
        self._slots: dict[Buffer | str, int] = {buffer: slot for slot, buffer in enumerate(outside, _FIRST_ADDRESS)}
        self._sites = list(dict.fromkeys(a for call in calls for a in call.arguments if isinstance(a, str)))
        self._slots |= {site: slot for slot, site in enumerate(self._sites, _FIRST_ADDRESS + len(outside))}
        table = self._table(calls, twins, tokens)
        self._forward, self._backward = _Program(table[: len(trace.forward)]), _Program(table[len(trace.forward) :])

    def _plan_arena(self, calls: Sequence[Call], twins: Sequence[Call], tokens: int) -> dict[Buffer, tuple[int, int]]:
        """Each buffer's offset, as a constant and a part for each token."""
        fixed, per_token = dict[Buffer, int](), dict[Buffer, int]()
        for call, twin in zip(calls, twins, strict=True):
            for buffer, other in zip(_buffers_in(call), _buffers_in(twin), strict=True):
                if buffer not in self._slots and _is_proportional(buffer.size, other.size):
                    per_token[buffer] = -(-buffer.size // tokens // 4) * 4
                elif buffer not in self._slots:
                    fixed[buffer] = -(-buffer.size // _LINE) * _LINE
        (firsts, self._fixed_bytes), (rest, self._token_bytes) = _placed(calls, fixed), _placed(calls, per_token)
        return {b: (offset, 0) for b, offset in firsts.items()} | {b: (self._fixed_bytes, n) for b, n in rest.items()}

    def _table(self, calls: Sequence[Call], twins: Sequence[Call], tokens: int) -> np.ndarray:
        offsets, chosen = self._plan_arena(calls, twins, tokens), library.selected()
        self._constants = set[torch.UntypedStorage]()  # which must stay alive

        def term(code: str, value: Any, doubled: Any) -> tuple[int, int, int, int]:
            if isinstance(value, str):
                return 0, 0, _ZERO, self._slots[value]
            if code == "i" and _is_proportional(value, doubled):
                return 0, value // tokens, _TOKENS, _ZERO
            if not isinstance(value, Pointer):
                return library.packed(code, value), 0, _ZERO, _ZERO
            target, offset = value
            if offset != doubled.offset:
                raise Untraceable
            if isinstance(target, torch.UntypedStorage):
                if target.nbytes() != doubled.target.nbytes():  # torch has computed it from the inputs
                    raise Untraceable
                self._constants.add(target)
                return target.data_ptr() + offset, 0, _ZERO, _ZERO
            if target in self._slots:
                return offset, 0, _ZERO, self._slots[target]
            return offsets[target][0] + offset, offsets[target][1], _PADDED_TOKENS, _ARENA

        table = np.zeros((len(calls), library.CALL_WIDTH, 4), np.int64)
        for row, call, twin in zip(table, calls, twins, strict=True):
            row[0, 0], signature = chosen.ops[call.op]
            row[1 : len(signature) + 1] = list(map(term, signature, call.arguments, twin.arguments))
        return table

    def _adopt_gradients(self) -> None:
        """The recorded calls add to their own tensors, so those become the weights' gradients."""
        fresh = []
        for weight, gradient in self._gradients.items():
            if (so_far := weight.grad) is None:
                fresh.append(gradient)
            elif so_far is not gradient:
                gradient.copy_(so_far)
            weight.grad = gradient
        sizes = [gradient.numel() for gradient in fresh]
        library.selected().call_each("sum_rows", len(fresh), True, 0, None, fresh, 0, sizes, False)  # of no rows: zeros

    def _point(self, slots: np.ndarray, buffers: Iterable[Buffer], tensors: Iterable[Tensor]) -> None:
        slots[[self._slots[buffer] for buffer in buffers]] = [x.data_ptr() for x in tensors]

    def _results(self, slots: np.ndarray, results: Sequence[Result | None]) -> tuple[Any, ...]:
        made = {r.buffer: library.empty(int(slots[_TOKENS]), r.width, dtype=r.dtype) for r in results if r}
        self._point(slots, made, made.values())
        return tuple(result and made[result.buffer] for result in results)

    def __call__(self, arenas: Arenas, inputs: Sequence[Tensor], others: Sequence[Tensor], key: Any) -> Any:
        """The tensors are contiguous, and like those that it was recorded with. `key` is the step's seed's."""
        tokens, slots = len(inputs[0]), np.zeros(_FIRST_ADDRESS + len(self._slots), np.int64)
        padded = -(-tokens // _TOKEN_STEP) * _TOKEN_STEP
        arena = arenas.lend(self._fixed_bytes + padded * self._token_bytes)
        slots[_TOKENS:_FIRST_ADDRESS] = tokens, padded, arena.ctypes.data
        slots[len(slots) - len(self._sites) :] = [derived_key(key, site) for site in self._sites]
        self._point(slots, self._given, [*inputs, *others])
        return library.apply(_Replay, self, slots, arena, next(iter(self._gradients), None), *inputs)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, slots: np.ndarray, arena: Any, _: Any, *inputs: Tensor) -> Any:
        """The fourth input is any trained weight, so that autograd comes back here."""
        outputs = recording._results(slots, recording._outputs)
        recording._forward.run(slots)
        ctx.save_for_backward(*inputs, *outputs)
        ctx.replay = recording, slots, arena
        return outputs

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> Any:
        recording, slots, _arena = ctx.replay
        del ctx.replay  # the pass overwrites what it has read, and so runs only once
        d_outputs = tuple(d_y.contiguous() for d_y in d_outputs)
        recording._point(slots, recording._d_outputs, d_outputs)
        d_inputs = recording._results(slots, recording._d_inputs)
        recording._adopt_gradients()
        recording._backward.run(slots)
        return None, None, None, None, *d_inputs
