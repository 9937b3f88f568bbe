"""AdamW on bf16 values, rounded at random. It takes them as 16-bit integers, which every card has."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanotrain.ops.cuda.kernels import scramble

_VALUES = 2048


@triton.jit
def _widened(bits):
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _rounded(x, draws):
    return (x.to(tl.uint32, bitcast=True) + (draws & 0xFFFF) >> 16).to(tl.int16)


@triton.jit
def update(
    index, inside, weights, grads, means, squares, lr, grad_scale, number, applies, key,
    rest1, rest2, log_beta1, log_beta2, eps, weight_decay,
):  # fmt: skip
    """Returns the weights as they then are. A rest is 1 - beta, which has lost no digits on the host."""
    bits, grad = tl.load(weights + index, inside, other=0), _widened(tl.load(grads + index, inside))
    mean, square = _widened(tl.load(means + index, inside)), _widened(tl.load(squares + index, inside))
    step, rate, grad = tl.load(number), tl.load(lr), grad * tl.load(grad_scale)
    mean, square = mean + (grad - mean) * rest1, square + (grad * grad - square) * rest2
    deviation = tl.sqrt(square / (1 - tl.exp(step * log_beta2))) + eps
    weight = _widened(bits) * (1 - rate * weight_decay) - mean / deviation * (rate / (1 - tl.exp(step * log_beta1)))
    draws = scramble(index.to(tl.uint32) + scramble(scramble(step) ^ key.to(tl.uint32)))
    if tl.load(applies):
        bits = tl.where(inside, _rounded(weight, draws), bits)
        tl.store(weights + index, bits, inside)
        tl.store(means + index, _rounded(mean, draws >> 16), inside)
        tl.store(squares + index, _rounded(square, scramble(draws)), inside)
    return _widened(bits)


@triton.jit(do_not_specialize=["key"])
def _adamw(
    weights, grads, means, squares, lr, grad_scale, number, applies, key: tl.int64,
    rest1, rest2, log_beta1, log_beta2, eps, weight_decay, count, VALUES: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    update(
        index, index < count, weights, grads, means, squares, lr, grad_scale, number, applies, key,
        rest1, rest2, log_beta1, log_beta2, eps, weight_decay,
    )  # fmt: skip


def update_arguments(tensors: Sequence[Tensor], scalars: list[Tensor], rates: list[float], key: int) -> list[Any]:
    beta1, beta2, eps, weight_decay = rates
    logs = (math.log(max(beta, 1e-30)) for beta in (beta1, beta2))
    return [*(x.view(torch.int16) for x in tensors), *scalars, key, 1 - beta1, 1 - beta2, *logs, eps, weight_decay]


def rounded_adamw_(weight: Tensor, state: list[Tensor], scalars: list[Tensor], rates: list[float], key: int) -> None:
    arguments = update_arguments([weight, *state], scalars, rates, key)
    _adamw[(triton.cdiv(weight.numel(), _VALUES),)](*arguments, weight.numel(), _VALUES, num_warps=8)
