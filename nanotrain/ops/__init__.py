"""The operations that the decoder and the optimizer are written in. reference.py specifies each."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from nanotrain.ops import backend, newton_schulz, reference
from nanotrain.ops.native import functions

_Op = TypeVar("_Op", bound=Callable[..., Any])


def _dispatched(specification: _Op) -> _Op:
    native = getattr(functions, specification.__name__)

    @functools.wraps(specification)
    def op(first: Any, *rest: Any) -> Any:
        on_cpu = (first if isinstance(first, Tensor) else first[0]).is_cpu and not torch.compiler.is_compiling()
        library = backend.current().library if on_cpu else None
        return native(library, first, *rest) if library else specification(first, *rest)

    return cast(_Op, op)


gradients_in_place = functions.gradients_in_place
embed = _dispatched(reference.embed)
linear = _dispatched(reference.linear)
add = _dispatched(reference.add)
add_norm = _dispatched(reference.add_norm)
rope = _dispatched(reference.rope)
attention = _dispatched(reference.attention)
activate = _dispatched(reference.activate)
dropout = _dispatched(reference.dropout)
head_loss = _dispatched(reference.head_loss)
global_norm = _dispatched(reference.global_norm)
adamw = _dispatched(reference.adamw)
orthogonalize = newton_schulz.orthogonalize
