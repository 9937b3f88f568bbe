"""CUDA graphs: the kernels of a function are recorded once, and from then on launched as one."""

import gc
import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from nanotrain.common import console

_ALIGNMENT = 16  # bytes, which compiled kernels assume
_MOST_OF_THE_CARD = 0.9  # the allocator cannot rearrange its memory while it records


class _Inputs:
    """The host's tensors and floats, in one buffer on the device. Other values are passed on as they are."""

    def __init__(self, inputs: Any, device: torch.device) -> None:
        arrays = self._arrays(inputs)
        self.shapes = [array.shape for array in arrays]
        self.starts = [0, *itertools.accumulate(array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays)]
        self.buffer = torch.empty(self.starts[-1], dtype=torch.uint8, device=device)
        views = (
            self.buffer[start : start + array.nbytes].view(torch.from_numpy(array).dtype).view(array.shape)
            for start, array in zip(self.starts, arrays, strict=False)
        )
        self.on_device = pytree.tree_map_only((Tensor, float), lambda _: next(views), inputs)
        self.send(inputs)

    @staticmethod
    def _arrays(inputs: Any) -> list[np.ndarray]:
        leaves = [leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, Tensor | float)]
        return [leaf.numpy() if isinstance(leaf, Tensor) else np.array(leaf, np.float32) for leaf in leaves]

    def send(self, inputs: Any) -> None:
        arrays = self._arrays(inputs)
        assert [array.shape for array in arrays] == self.shapes
        staged = torch.empty(len(self.buffer), dtype=torch.uint8, pin_memory=self.buffer.is_cuda)
        places = staged.numpy()
        for start, array in zip(self.starts, arrays, strict=False):
            places[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
        self.buffer.copy_(staged, non_blocking=True)


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: _Inputs


class CaptureFailed(Exception):
    """Nothing of the function has run on the device."""


def run_on(device: torch.device) -> bool:
    return device.type == "cuda"


class Graphs:
    """Graphs that share their memory, and so must run one after another.

    A function's Python runs only when it is recorded: tensors that it stores stay in place, and each replay fills them
    again. Of its inputs, only tensors and floats may change.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.records: bool | None = None  # until it is warmed up
        self._graphs: dict[Hashable, _Graph] = {}
        self._pool, self._held_bytes = torch.cuda.graph_pool_handle(), 0
        self._stream = torch.cuda.Stream(device)  # torch's own stays on the first card that the process recorded on
        self.forget_peak()

    def forget_peak(self) -> None:
        """That of work which is no step."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)

    def warmed_up(self) -> None:
        """Call it once every function has run, and so has been compiled. A step that fills the card is never recorded:
        its kernels are long enough to hide their launches."""
        if self.records is not None:
            return
        room = torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)
        self.records = torch.cuda.max_memory_reserved(self.device) < _MOST_OF_THE_CARD * room
        if not self.records:
            console.note("a step nearly fills the GPU, so it runs without CUDA graphs")

    def run(self, name: Hashable, function: Callable[..., None], *inputs: Any) -> None:
        if not self.records:
            function(*_Inputs(inputs, self.device).on_device)
            return
        if name in self._graphs:
            self._graphs[name].inputs.send(inputs)
        else:
            graph, placed = torch.cuda.CUDAGraph(), _Inputs(inputs, self.device)
            gc.collect()  # an old autograd node or graph must neither be used nor freed while this one is recorded
            try:
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    before = torch.cuda.memory_reserved(self.device)
                    function(*placed.on_device)
            except RuntimeError as error:
                torch.cuda.set_stream(torch.cuda.default_stream(self.device))  # a failed end leaves ours in place
                raise CaptureFailed(console.summary_of(error)) from None
            self._held_bytes += torch.cuda.memory_reserved(self.device) - before
            self._graphs[name] = _Graph(graph, placed)
        self._graphs[name].graph.replay()

    @property
    def hold_memory(self) -> bool:
        return bool(self._graphs)

    @property
    def leave_room(self) -> bool:
        """For other work, which is taken to need no more than they do."""
        unused = torch.cuda.mem_get_info(self.device)[0]
        return unused >= self._held_bytes

    def release(self) -> None:
        """They are recorded again when they are next run."""
        torch.cuda.synchronize(self.device)
        self._graphs.clear()
        self._pool, self._held_bytes = torch.cuda.graph_pool_handle(), 0
