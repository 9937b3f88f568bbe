"""Holds a kernel, on every instruction set, against its textbook formula in fp64.

A result or gradient may be off by FACTOR times plain torch's own error at the same precision, or by one rounding
of its dtype where torch happens to be exact. Errors are norms over a tensor: the ratio of two single rounding
errors would be luck.
"""

import math

import pytest
import torch
from forests import visible_in

from nanotrain import ops
from nanotrain.ops import reference
from nanotrain.ops.arguments import PLAIN_SCORING
from nanotrain.ops.batch import Segments

FACTOR = 3
FP32, BF16, FP64 = torch.float32, torch.bfloat16, torch.float64
GUARD = 256
both_precisions = pytest.mark.parametrize("dtype", [FP32, BF16], ids=["fp32", "bf16"])


class Guards:
    """Surrounds tensors with 0xFF bytes: a stray write changes them, and a stray read brings NaN."""

    def __init__(self):
        self.buffers = []

    def empty(self, *shape, dtype=FP32):
        buffer = torch.full((math.prod(shape) * dtype.itemsize + 2 * GUARD,), 0xFF, dtype=torch.uint8)
        self.buffers.append(buffer)
        return torch.empty(0, dtype=dtype).set_(buffer.untyped_storage(), GUARD // dtype.itemsize, shape)

    def copy(self, x):
        return self.empty(*x.shape, dtype=x.dtype).copy_(x)


def assert_as_good(ours, plain, exact, dtype, what=""):
    assert ours.dtype == plain.dtype and ours.shape == exact.shape
    scale = exact.norm().item()
    ours_off, plain_off = (ours.double() - exact).norm().item(), (plain.double() - exact).norm().item()
    assert ours_off <= max(FACTOR * plain_off, torch.finfo(dtype).eps * scale), (what, ours_off, plain_off, scale)


def check(guards, dtype, call, formula, *inputs, specification=reference):
    """call(module, *inputs) runs the op from `ops` or `reference`; formula(*inputs) is the truth."""

    def results(function, leaves):
        leaves = [x.requires_grad_() for x in leaves]
        outputs = function(*leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        generator = torch.Generator().manual_seed(1)
        upstream = [guards.copy(torch.randn(y.shape, generator=generator).to(dtype).to(y.dtype)) for y in outputs]
        return [*(y.detach() for y in outputs), *torch.autograd.grad(outputs, leaves, upstream)]

    ours = results(lambda *x: call(ops, *x), [guards.copy(x) for x in inputs])
    plain = results(lambda *x: call(specification, *x), [x.clone() for x in inputs])
    exact = results(formula, [x.double() for x in inputs])
    for index, triple in enumerate(zip(ours, plain, exact, strict=True)):
        assert_as_good(*triple, dtype, index)
        # The reference ops are the yardstick, so they must be right as well.
        assert (triple[1].double() - triple[2]).norm() <= 100 * torch.finfo(FP32).eps * (1 + triple[2].norm()) + (
            0.02 * triple[2].norm() if dtype == BF16 else 0
        )


def scores_of(products, heads, scoring):
    scores = products * (scoring.scale or heads.size**-0.5)
    return scoring.cap * (scores / scoring.cap).tanh() if scoring.cap else scores


def check_attention(guards, dtype, heads, lengths, parents=(), wanted=None, spread=1.0, scoring=PLAIN_SCORING):
    segments, visible = Segments.of_lengths(lengths, parents), visible_in(lengths, parents)
    if scoring.window:  # the last so many of those that a token sees
        visible &= visible.flip(1).cumsum(1).flip(1) <= scoring.window
    segments = segments._replace(ends=guards.copy(segments.ends), positions=guards.copy(segments.positions))
    wanted = None if wanted is None else guards.copy(wanted)

    def formula(qkv):
        q, k, v = qkv.unflatten(1, (-1, heads.size)).transpose(0, 1).split(heads.counts)
        k, v = (x.repeat_interleave(heads.query // heads.kv, dim=0) for x in (k, v))
        scores = scores_of(q @ k.mT, heads, scoring).masked_fill(~visible, -math.inf)
        out = (scores.softmax(2) @ v).transpose(0, 1).flatten(1)
        return out if wanted is None else out[wanted]

    qkv = (torch.randn(sum(lengths), sum(heads.widths)) * spread).to(dtype)
    check(guards, dtype, lambda m, x: m.attention(x, segments, heads, wanted, scoring), formula, qkv)
