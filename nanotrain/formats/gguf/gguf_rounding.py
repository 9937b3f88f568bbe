"""Chooses each tensor's type in a GGUF file, and rounds it.

Q4_1 is our int4, fitted in the same way. The matrices that four bits would hurt most get Q8_0.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor, nn

from nanotrain.common import console
from nanotrain.data import Example, Group, packing
from nanotrain.formats.gguf.gguf_tensors import ALWAYS_FP32, Arranged
from nanotrain.formats.hf import calibration
from nanotrain.model import Decoder
from nanotrain.model.layers import linears_in
from nanotrain.ops import quantized

TYPES = {"fp32": Type.F32, "fp16": Type.F16, "bf16": Type.BF16, "q8_0": Type.Q8_0, "q4_1": Type.Q4_1}
_SHARE_IN_8_BITS = 1 / 8  # of the blocks' weights, which makes those 9% larger


class Rounded(NamedTuple):
    type: Type
    data: np.ndarray  # as it is stored

    def values(self) -> Tensor:
        return torch.from_numpy(gguf.dequantize(self.data, self.type))


class Squares(NamedTuple):
    """Of each linear layer, by its weight. The product of two says how much an error in one weight costs."""

    inputs: dict[Tensor, Tensor]  # for each column
    gradients: dict[Tensor, Tensor]  # of the loss, for each row


@torch.enable_grad()
def measure(model: Decoder, rows: Iterable[calibration.Row], origin: str) -> Squares:
    """Every token is scored: a fine-tune knows its own responses so well that they have hardly any gradient."""
    linears, zero = linears_in(model).values(), torch.zeros((), requires_grad=True)
    squares = Squares(
        inputs={linear.weight: torch.zeros(linear.weight.shape[1]) for linear in linears},
        gradients={linear.weight: torch.zeros(linear.weight.shape[0]) for linear in linears},
    )

    def add(sums: dict[Tensor, Tensor], weight: Tensor, values: Tensor) -> None:
        sums[weight] += values.detach().float().square().sum(0)

    def watch(linear: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        weight, output = linear.get_parameter("weight"), output + zero  # a frozen model has no gradients otherwise
        add(squares.inputs, weight, inputs[0])
        output.register_hook(functools.partial(add, squares.gradients, weight))
        return output

    hooks = [linear.register_forward_hook(watch) for linear in linears]
    for ids in calibration.sample(rows, model.config.max_positions):
        if len(ids) > 1:
            batch = packing.collate([Group([Example(np.array(ids, np.uint32), np.ones(len(ids), bool))], 1)], False)
            model.lm_head.loss(model(batch), batch.targets.tokens, batch.targets.counts).backward()
    for hook in hooks:
        hook.remove()
    calibration.check_finite([*squares.inputs.values(), *squares.gradients.values()], origin)
    return squares


def _usual_type(name: str, tensor: Arranged, dtype: str) -> Type:
    if len(tensor.shape) != 2 or name.endswith(ALWAYS_FP32):
        return Type.F32
    if dtype.startswith("q") and tensor.shape[1] % quantized.GROUP:
        return Type.F16
    if dtype == "q4_1" and not name.startswith("blk."):  # the embedding and the head lose most by 4 bits
        return Type.Q8_0
    return TYPES[dtype]


def _fitted(tensor: Arranged, squares: Squares) -> tuple[Rounded, float]:
    """In Q4_1, and about what that adds to the loss for each weight."""
    inputs, values = squares.inputs[tensor.source], tensor.values()
    inputs = inputs if tensor.columns is None else inputs[tensor.columns]
    int4 = quantized.Int4(values, inputs)
    blocks = torch.cat([int4.ranges.view(torch.uint8), int4.values], dim=2)  # step, minimum and levels
    errors = (int4.expanded() - values).square() @ inputs  # of each output
    errors = errors if tensor.factors is None else errors / tensor.factors.square()
    cost = float(errors @ squares.gradients[tensor.source][tensor.rows])
    return Rounded(Type.Q4_1, blocks.flatten(1).numpy()), cost / values.numel()


def _most_hurt(costs: Mapping[str, float], sizes: Mapping[str, int]) -> list[str]:
    room, chosen = _SHARE_IN_8_BITS * sum(sizes.values()), []
    for name in sorted(costs, key=lambda name: -costs[name]):
        if sizes[name] <= room:
            chosen.append(name)
            room -= sizes[name]
    return chosen


def rounded(tensors: Mapping[str, Arranged], dtype: str, squares: Squares | None) -> dict[str, Rounded]:
    """q4_1 needs `squares`."""
    types = {name: _usual_type(name, tensor, dtype) for name, tensor in tensors.items()}
    if dtype.startswith("q") and (count := list(types.values()).count(Type.F16)):
        console.note(f"{count} matrices stay in f16, because {dtype} needs rows of a multiple of {quantized.GROUP}")
    found, costs = dict[str, Rounded](), dict[str, float]()
    with console.progress("Rounding", len(tensors), unit=" tensors") as bar:
        for name, tensor in tensors.items():
            if types[name] == Type.Q4_1:
                assert squares
                found[name], costs[name] = _fitted(tensor, squares)
            else:
                found[name] = Rounded(types[name], gguf.quantize(tensor.values().numpy(), types[name]))
            bar.update()
    for name in _most_hurt(costs, {name: math.prod(tensors[name].shape) for name in costs}):
        found[name] = Rounded(Type.Q8_0, gguf.quantize(tensors[name].values().numpy(), Type.Q8_0))
    return found


def put_into_model(tensors: Mapping[str, Arranged], stored: Mapping[str, Rounded]) -> None:
    """Gives the model that `tensors` are of the weights that the file has."""
    for name, tensor in tensors.items():
        if stored[name].type in (Type.Q4_1, Type.Q8_0):
            if tensor.source.dtype == torch.bfloat16:  # which would round them again
                tensor.source.data = tensor.source.data.half()
            tensor.put(stored[name].values())
