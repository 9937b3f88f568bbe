"""What a process on the stand-in counts: launches and waits in the driver, and bytes from each kernel's tensors."""

import contextlib
import ctypes
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
import triton
from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from nanotrain import ops
from nanotrain.ops.cuda import attention, checked

_NOT_POINTWISE = re.compile(r"mm_?\b|add_product|attention|attn|adamw|empty|_record")
_GATHERS = re.compile(r"embedding\b|index")  # they read as much of their first argument as they write


def _attention_under_a_mask(qkv: Tensor, segments: Any, heads: Any, wanted: Tensor | None, scoring: Any) -> Tensor:
    out = attention.dense(qkv, segments, heads, scoring)
    return out if wanted is None else out.index_select(0, wanted)


def switch_on() -> None:
    """Turns off what needs a real card: choosing among kernels by their time, and the reference attention, which reads
    its rows' lengths from the device."""
    replacements, masked = ops._replacements, {"attention": _attention_under_a_mask}
    ops._replacements = lambda tensor: masked if ops.reference_only else replacements(tensor)
    torch._inductor.config.triton.autotune_pointwise = False


def driver_counts() -> Counter[str]:
    driver, names = ctypes.CDLL("libcuda.so.1"), ("launches", "kernels", "waits")
    return Counter({name: ctypes.c_long.in_dll(driver, f"counted_{name}").value for name in names})


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor) and leaf.is_cuda]


def _bytes(tensor: Tensor) -> int:
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())  # an expanded one is read once


def _bytes_of_compiled(kernel: Any, arguments: dict[str, Any]) -> int:
    """All of each tensor, unless the kernel's loops are too short for that. Inductor's own figure leaves out views."""
    points, total = math.prod(value for name, value in arguments.items() if name.endswith("numel")), 0
    for name, tensor in arguments.items():
        reads = [] if name.startswith("out_") else ["load"]  # a row that it has just written is in the cache
        for access in [*reads, "store", "atomic_add"] if isinstance(tensor, Tensor) else ():
            total += min(_bytes(tensor), kernel.src.count(f"tl.{access}({name} ") * points * tensor.itemsize)
    return total


class _Eager(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, moved: Counter[str]) -> None:
        super().__init__()
        self.moved = moved

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.__name__.partition(".")[0]
        if name in checked.KERNELS:  # count what it launches
            with self:
                return checked.chosen(name, args[0].device, args[0].dtype)(*args)
        result = op(*args, **kwargs or {})
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        sources = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        is_view = not op._schema.is_mutable and any(x.untyped_storage().data_ptr() in sources for x in outputs)
        if not is_view:
            if _GATHERS.search(name):
                inputs = outputs + inputs[1:]
            elif re.search(r"^(copy|fill|zero)_$|_like$|^new_", name):
                inputs = inputs[1:]
            self.moved[name] += sum(map(_bytes, inputs + outputs))
        return result


@contextlib.contextmanager
def bytes_moved() -> Iterator[Counter[str]]:
    """By kernel, outside matmuls, attention and AdamW. A tensor counts once for reading and once for writing."""
    moved, compiled = Counter[str](), Counter[str]()
    run_inductor, run_own = CachingAutotuner.run, triton.JITFunction.run

    def inductor(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        name = kernel.fn.__name__  # it lists the ops around the kernel too, so it cannot go through the filter
        if not name.startswith("triton_tem"):  # FlexAttention
            compiled[name] += _bytes_of_compiled(kernel.fn, dict(zip(kernel.fn.arg_names, args, strict=False)))
        return run_inductor(kernel, *args, **kwargs)

    def own(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        passes = {"_cross_entropy": 2, "_cast_again": 0}.get(kernel.__name__, 1)  # in place; and seldom at work
        moved[kernel.__name__] += passes * sum(map(_bytes, _tensors(args)))
        return run_own(kernel, *args, **kwargs)

    with mock.patch.object(CachingAutotuner, "run", inductor), mock.patch.object(triton.JITFunction, "run", own):
        with _Eager(moved):
            yield moved
        for name in list(filter(_NOT_POINTWISE.search, moved)):
            del moved[name]
        moved.update(compiled)
