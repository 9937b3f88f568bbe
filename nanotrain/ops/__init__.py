"""The operations that the decoder and the optimizer are written in.

reference.py, recurrent.py and orthogonal.py specify them. A back end is a table of the ops that it replaces, and this
is the one place that looks.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from nanotrain.ops import cpu, cuda, orthogonal, recurrent, reference
from nanotrain.ops.arguments import (
    Activation,
    AdamWState,
    AdamWStep,
    DeltaHeads,
    DropoutSeed,
    Head,
    Heads,
    LoraFactors,
    MuonStep,
    Scoring,
    TrainedRows,
)
from nanotrain.ops.batch import Batch, Lines, Paths, Segments
from nanotrain.ops.cpu import library

_Op = TypeVar("_Op", bound=Callable[..., Any])
reference_only = False


def use_reference_only(is_on: bool) -> None:
    """For the whole process."""
    global reference_only
    reference_only = is_on


def _replacements(tensor: Tensor) -> Mapping[str, Callable[..., Any]]:
    """The ops of cuda/ never wait for the device, which is what any GPU and torch.compile need."""
    if reference_only:
        return {}
    if not tensor.is_cpu or torch.compiler.is_compiling():
        return cuda.OPS
    return cpu.OPS if library.selected() else {}


def run_on_kernels(tensor: Tensor) -> bool:
    return _replacements(tensor) is cpu.OPS


def _op(specification: _Op) -> _Op:
    name = specification.__name__

    @functools.wraps(specification)
    def op(first: Any, *rest: Any) -> Any:
        tensor = first if isinstance(first, Tensor) else first[0]
        return _replacements(tensor).get(name, specification)(first, *rest)

    return cast(_Op, op)


embed = _op(reference.embed)
linear = _op(reference.linear)
finish_linear = _op(reference.finish_linear)
to_fp8 = _op(reference.to_fp8)
weight_to_fp8 = _op(reference.weight_to_fp8)
add_norm = _op(reference.add_norm)
group_norm = _op(reference.group_norm)
rope = _op(reference.rope)
attention = _op(reference.attention)
cached_attention = _op(reference.cached_attention)
put_rows = _op(reference.put_rows)
convolve = _op(recurrent.convolve)
delta_rule = _op(recurrent.delta_rule)
cached_delta_rule = _op(recurrent.cached_delta_rule)
activate = _op(reference.activate)
dropout = _op(reference.dropout)
head_loss = _op(reference.head_loss)
head_log_probs = _op(reference.head_log_probs)
global_norm = _op(reference.global_norm)
adamw = _op(reference.adamw)
adamw_bf16 = _op(reference.adamw_bf16)
adamw_bf16_and_cast = _op(reference.adamw_bf16_and_cast)
muon = _op(orthogonal.muon)
