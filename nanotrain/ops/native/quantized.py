"""Products with an int8 or int4 weight, on the kernels."""

import torch
from torch import Tensor

from nanotrain.ops.native import kernels
from nanotrain.ops.native.library import Library
from nanotrain.ops.quantized import GROUP, Int4, Int8, Quantized

_TILE = 1 << 21  # values of an int4 weight that are expanded at once


def _by_tiles(library: Library, a: Tensor, weight: Int4, transposed: bool, out: Tensor, bias: Tensor | None) -> Tensor:
    """A tile spans the depth, so no result is rounded twice."""
    step = max(8, _TILE // a.shape[1] // GROUP) * GROUP
    for first in range(0, out.shape[1], step):
        part = slice(first, first + step)
        where = (part,) if transposed else (slice(None), slice(first // GROUP, (first + step) // GROUP))
        tile = kernels.expand_int4(library, weight.values[where], weight.ranges[where], a.dtype)
        b = (tile.T if transposed else tile)[: a.shape[1], : out.shape[1] - first]
        kernels.matmul(library, a.dtype, a, b, out[:, part], None if bias is None else bias[part])
    return out


def product(
    library: Library, a: Tensor, weight: Quantized, transposed: bool, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """a @ weight + bias, or with the weight transposed."""
    out = kernels.empty(len(a), weight.shape[not transposed], dtype=dtype)
    if isinstance(weight, Int4):
        return _by_tiles(library, a, weight, transposed, out, bias)
    assert isinstance(weight, Int8)
    if library.name == "portable" and not library.own_matmul:  # it has no integer instructions to gain from
        whole = weight.expanded()
        return kernels.matmul(library, a.dtype, a, whole.T if transposed else whole, out, bias)
    before, after = (weight.column_scales, weight.row_scales)[:: 1 if transposed else -1]
    return kernels.matmul_int8(library, a.contiguous(), before, weight.values, transposed, after, out, bias)
