"""The processes of a run, as torchrun starts them. Rank 0 is the main one: it alone writes files and messages."""

import atexit
import contextlib
import datetime
import functools
import json
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from nanotrain.common import Stopped, UserError, ranks

T = TypeVar("T")
_PATIENCE = datetime.timedelta(days=7)  # the main rank may be preparing data; a process that dies is noticed at once


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1
    # A gloo group, through which the hosts agree without waiting for their GPUs. The reference is weak, so that its
    # threads end with destroy_process_group: one that frees a tensor while Python shuts down aborts the process.
    hosts: Callable[[], Any] = lambda: None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if self.size == 1 or not re.search(r"(closed|reset) by peer|Broken pipe|remote process exited", str(error)):
                raise
            raise UserError("another process of this run has stopped. Run the same command again to go on.") from None

    def gather_each(self, *numbers: int) -> list[tuple[int, ...]]:
        """For each of the numbers, every rank's."""
        rows = [torch.tensor(numbers) for _ in range(self.size)]
        if self.size > 1:
            dist.all_gather(rows, torch.tensor(numbers), self.hosts())
        return list(zip(*(row.tolist() for row in rows), strict=True))

    def gather(self, number: int) -> tuple[int, ...]:
        return self.gather_each(number)[0]

    def barrier(self) -> None:
        self.gather(0)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def share(self, positions: range) -> range:
        return positions[len(positions) * self.rank // self.size : len(positions) * (self.rank + 1) // self.size]

    def in_lockstep(self, passes: Iterator[Sequence[T]]) -> Iterator[Sequence[T]]:
        """This rank's passes, then empty ones for as long as another rank has more."""
        own = next(passes, ())
        while any(self.gather(len(own))):
            yield own
            own = next(passes, ())

    def on_main(self, work: Callable[[], T]) -> T:
        """Once all ranks are here the main rank does the work, and all get its result, which must survive JSON."""
        if self.size == 1:
            return work()
        self.barrier()
        text = b""
        try:
            if self.is_main:
                text = json.dumps(work()).encode()
        finally:
            size = self.gather(len(text))[0]
        if not size:
            raise Stopped(2)  # the main rank says why
        message = torch.tensor(list(text.ljust(size)), dtype=torch.uint8)
        dist.broadcast(message, 0, self.hosts())
        return json.loads(bytes(message.tolist()))

    def main_first(self, work: Callable[[], T]) -> T:
        """For work that writes files on the main rank, and finds them on the others."""
        results: list[T] = []
        self.on_main(lambda: results.append(work()))
        return results[0] if self.is_main else work()


ALONE = ProcessGroup()


@functools.cache
def join(device: torch.device) -> ProcessGroup:
    if not ranks.is_distributed():
        return ALONE
    if device.type == "mps":
        raise UserError("Apple's GPU trains in one process. Leave out torchrun, or use --device cpu.")
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    hosts = dist.new_group(backend="gloo", timeout=_PATIENCE)
    return ProcessGroup(dist.get_rank(), dist.get_world_size(), weakref.ref(hosts))
