"""AdamW on bf16 values, rounded at random. It takes them as 16-bit integers, which every card has."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanotrain.ops.cuda.kernels.hashing import scramble

_VALUES = 2048


@triton.jit
def _load(address, inside):
    return (tl.load(address, inside).to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _store(address, x, draws, inside):
    tl.store(address, (x.to(tl.uint32, bitcast=True) + (draws & 0xFFFF) >> 16).to(tl.int16), inside)


@triton.jit(do_not_specialize=["key"])
def _adamw(
    weights, grads, means, squares, lr, grad_scale, number, applies, count, key: tl.int64,
    rest1, rest2, log_beta1, log_beta2, eps, weight_decay, VALUES: tl.constexpr,
):  # fmt: skip
    """A rest is 1 - beta, which has lost no digits on the host."""
    index = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    inside = index < count
    weight, grad = _load(weights + index, inside), _load(grads + index, inside) * tl.load(grad_scale)
    mean, square = _load(means + index, inside), _load(squares + index, inside)
    step, rate = tl.load(number), tl.load(lr)
    mean, square = mean + (grad - mean) * rest1, square + (grad * grad - square) * rest2
    deviation = tl.sqrt(square / (1 - tl.exp(step * log_beta2))) + eps
    weight = weight * (1 - rate * weight_decay) - mean / deviation * (rate / (1 - tl.exp(step * log_beta1)))
    draws = scramble(index.to(tl.uint32) + scramble(scramble(step) ^ key.to(tl.uint32)))
    if tl.load(applies):
        _store(weights + index, weight, draws, inside)
        _store(means + index, mean, draws >> 16, inside)
        _store(squares + index, square, scramble(draws), inside)


def rounded_adamw_(
    weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, scalars: list[Tensor], rates: list[float], key: int
) -> None:
    bits, (beta1, beta2, eps, weight_decay) = (x.view(torch.int16) for x in (weight, grad, mean, square)), rates
    numbers = 1 - beta1, 1 - beta2, *(math.log(max(beta, 1e-30)) for beta in (beta1, beta2)), eps, weight_decay
    _adamw[(triton.cdiv(len(weight), _VALUES),)](*bits, *scalars, len(weight), key, *numbers, _VALUES, num_warps=8)
