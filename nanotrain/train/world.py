"""The processes of a run, as torchrun starts them. Rank 0 leads: it alone writes files and messages."""

import atexit
import contextlib
import datetime
import functools
import json
import os
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from nanotrain import console
from nanotrain.errors import Stopped, UserError

T = TypeVar("T")
_PATIENCE = datetime.timedelta(days=7)  # the leader may be preparing data; a process that dies is noticed at once


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    # A gloo group, through which the hosts agree without waiting for their GPUs. The reference is weak, so that its
    # threads end with destroy_process_group: one that frees a tensor while Python shuts down aborts the process.
    hosts: Callable[[], Any] = lambda: None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if self.size == 1 or not re.search(r"(closed|reset) by peer|Broken pipe|remote process exited", str(error)):
                raise
            raise UserError("another process of this run has stopped. Run the same command again to go on.") from None

    def gather(self, *numbers: int) -> list[tuple[int, ...]]:
        """For each of the numbers, every rank's."""
        rows = [torch.tensor(numbers) for _ in range(self.size)]
        if self.size > 1:
            dist.all_gather(rows, torch.tensor(numbers), self.hosts())
        return list(zip(*(row.tolist() for row in rows), strict=True))

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def share(self, positions: range) -> range:
        return positions[len(positions) * self.rank // self.size : len(positions) * (self.rank + 1) // self.size]

    def in_step(self, passes: Iterator[Sequence[T]]) -> Iterator[Sequence[T]]:
        """This rank's passes, then empty ones for as long as another rank has more."""
        while any(self.gather(len(own := next(passes, ())))[0]):
            yield own

    def on_leader(self, work: Callable[[], T]) -> T:
        """Once all ranks are here the leader does the work, and all get its result, which must survive JSON."""
        if self.size == 1:
            return work()
        self.gather(0)
        text = b""
        try:
            text = json.dumps(work()).encode() if self.leads else text
        finally:
            size = self.gather(len(text))[0][0]
        if not size:
            raise Stopped(2)  # the leader says why
        message = torch.tensor(list(text.ljust(size)), dtype=torch.uint8)
        dist.broadcast(message, 0, self.hosts())
        return json.loads(bytes(message.tolist()))

    def leader_first(self, work: Callable[[], T]) -> T:
        """For work that writes files on the leader, and finds them on the others."""
        results: list[T] = []
        self.on_leader(lambda: results.append(work()))
        return results[0] if self.leads else work()


ALONE = World()


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def local_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def is_one_of_many() -> bool:
    return "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def quieten_followers() -> None:
    console.muted = is_one_of_many() and os.environ["RANK"] != "0"


@functools.cache
def join(device: torch.device) -> World:
    if not is_one_of_many():
        return ALONE
    if device.type == "mps":
        raise UserError("Apple's GPU trains in one process. Leave out torchrun, or use --device cpu.")
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    hosts = dist.new_group(backend="gloo", timeout=_PATIENCE)
    return World(dist.get_rank(), dist.get_world_size(), weakref.ref(hosts))
