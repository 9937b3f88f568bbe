"""Chooses each tensor's type in a GGUF file, and rounds it.

Q4_1 is our int4, fitted in the same way. The matrices that four bits would hurt most get Q8_0.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from nanotrain.common import console
from nanotrain.formats.gguf.tensors import ALWAYS_FP32, Arranged
from nanotrain.formats.hf.calibration import ActivationStatistics
from nanotrain.ops import quantized

TYPES = {"fp32": Type.F32, "fp16": Type.F16, "bf16": Type.BF16, "q8_0": Type.Q8_0, "q4_1": Type.Q4_1}
_SHARE_IN_8_BITS = 1 / 8  # of the blocks' weights, which makes those 9% larger


class Rounded(NamedTuple):
    type: Type
    data: np.ndarray  # as it is stored

    def values(self) -> Tensor:
        return torch.from_numpy(gguf.dequantize(self.data, self.type))


def _usual_type(name: str, tensor: Arranged, dtype: str) -> Type:
    if len(tensor.shape) != 2 or name.endswith(ALWAYS_FP32):
        return Type.F32
    if dtype.startswith("q") and tensor.shape[1] % quantized.GROUP:
        return Type.F16
    if dtype == "q4_1" and not name.startswith("blk."):  # the embedding and the head lose most by 4 bits
        return Type.Q8_0
    return TYPES[dtype]


def _fitted(tensor: Arranged, statistics: ActivationStatistics) -> tuple[Rounded, float]:
    """In Q4_1, and about what that adds to the loss for each weight."""
    inputs, values = statistics.inputs[tensor.source], tensor.values()
    inputs = inputs if tensor.columns is None else inputs[tensor.columns]
    int4 = quantized.Int4(values, inputs)
    blocks = torch.cat([int4.ranges.view(torch.uint8), int4.values], dim=2)  # step, minimum and levels
    errors = (int4.expanded() - values).square() @ inputs  # of each output
    errors = errors if tensor.factors is None else errors / tensor.factors.square()
    cost = float(errors @ statistics.gradients[tensor.source][tensor.rows])
    return Rounded(Type.Q4_1, blocks.flatten(1).numpy()), cost / values.numel()


def _most_hurt(costs: Mapping[str, float], sizes: Mapping[str, int]) -> list[str]:
    room, chosen = _SHARE_IN_8_BITS * sum(sizes.values()), []
    for name in sorted(costs, key=lambda name: -costs[name]):
        if sizes[name] <= room:
            chosen.append(name)
            room -= sizes[name]
    return chosen


def rounded(tensors: Mapping[str, Arranged], dtype: str, statistics: ActivationStatistics | None) -> dict[str, Rounded]:
    """q4_1 needs `statistics`."""
    types = {name: _usual_type(name, tensor, dtype) for name, tensor in tensors.items()}
    if dtype.startswith("q") and (count := list(types.values()).count(Type.F16)):
        console.note(f"{count} matrices stay in f16, because {dtype} needs rows of a multiple of {quantized.GROUP}")
    found, costs = dict[str, Rounded](), dict[str, float]()
    with console.progress("Rounding", len(tensors), unit=" tensors") as bar:
        for name, tensor in tensors.items():
            if types[name] == Type.Q4_1:
                assert statistics
                found[name], costs[name] = _fitted(tensor, statistics)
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
