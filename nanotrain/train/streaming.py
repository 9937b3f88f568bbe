"""Lets the main rank write sharded tensors, by fetching each one's rows from the other ranks when it gets to them.

One writer, because on network storage machines that write into one file can overwrite each other's pages, and a
file's checksum must be taken in order. The rows go through the hosts' group: that takes no memory on a GPU, and a
slow disk cannot run into NCCL's timeout.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from nanotrain.common import Stopped
from nanotrain.formats.hf.tensor_files import RowSource, overlap
from nanotrain.train import distributed
from nanotrain.train.distributed import ProcessGroup

_DONE, _FAILED = -1, -2  # in place of a tensor's index


def _ask(processes: ProcessGroup, rank: int, index: int, first: int = 0, count: int = 0) -> None:
    dist.send(torch.tensor([index, first, count]), rank, processes.hosts())


def _answer(processes: ProcessGroup, tensors: Sequence[Tensor]) -> None:
    request = torch.empty(3, dtype=torch.int64)
    while True:
        dist.recv(request, 0, processes.hosts())
        index, first, count = request.tolist()
        if index == _FAILED:
            raise Stopped(2)  # the main rank says why
        if index == _DONE:
            return
        dist.send(distributed.local(tensors[index]).narrow(0, first, count).cpu(), 0, processes.hosts())


class _Fetched:
    """The main rank's view of a sharded tensor."""

    def __init__(self, processes: ProcessGroup, index: int, tensor: Tensor) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype
        self._processes, self._index, self._tensor = processes, index, tensor

    def __getitem__(self, rows: slice) -> Tensor:
        processes, wanted = self._processes, range(self.shape[0])[rows]
        values = torch.empty(len(wanted), *self.shape[1:], dtype=self.dtype)
        for rank in range(processes.size):
            held = distributed.rows_of(self._tensor, rank, processes.size)
            if not (common := overlap(held, wanted)):
                continue
            first, target = common.start - held.start, values.narrow(0, common.start - wanted.start, len(common))
            if rank == processes.rank:
                target.copy_(distributed.local(self._tensor).narrow(0, first, len(common)))
            else:
                _ask(processes, rank, self._index, first, len(common))
                dist.recv(target, rank, processes.hosts())
        return values


def on_main(
    processes: ProcessGroup, tensors: Mapping[str, Tensor], work: Callable[[Mapping[str, RowSource]], None]
) -> None:
    """Once all ranks are here the main rank does the work, in which it can read any rows of the tensors."""
    processes.barrier()
    if not processes.is_main:
        _answer(processes, list(tensors.values()))
        return
    sources: dict[str, RowSource] = {}
    for index, (name, tensor) in enumerate(tensors.items()):
        sources[name] = _Fetched(processes, index, tensor) if distributed.is_sharded(tensor) else tensor
    try:
        work(sources)
    except Exception:  # not an interrupt, which may leave a rank sending, and deaf to this
        for rank in range(1, processes.size):
            _ask(processes, rank, _FAILED)
        raise
    for rank in range(1, processes.size):
        _ask(processes, rank, _DONE)
