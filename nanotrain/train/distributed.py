"""The processes that torchrun starts, and tensors that are sharded among them. Rank 0 alone writes files."""

import atexit
import contextlib
import datetime
import functools
import inspect
import json
import math
import re
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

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

    def gather_json(self, value: Any) -> list[Any]:
        """Every rank's value, which must survive JSON."""
        if self.size == 1:
            return [value]
        text = json.dumps(value).encode()
        own = torch.frombuffer(bytearray(text.ljust(max(self.gather(len(text))))), dtype=torch.uint8)
        texts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(texts, own, self.hosts())
        return [json.loads(text.numpy().tobytes()) for text in texts]

    def barrier(self) -> None:
        self.gather(0)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def own(self, count: int) -> range:
        """This rank's share of that many items."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def share(self, items: Sequence[T]) -> list[T]:
        return [items[index] for index in self.own(len(items))]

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


@functools.cache
def join(device: torch.device) -> ProcessGroup:
    if not ranks.is_distributed():
        return ProcessGroup()
    if device.type == "mps":
        raise UserError("Apple's GPU trains in one process. Leave out torchrun, or use --device cpu.")
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    hosts = dist.new_group(backend="gloo", timeout=_PATIENCE)
    return ProcessGroup(dist.get_rank(), dist.get_world_size(), weakref.ref(hosts))


def shard(modules: Sequence[nn.Module], device: torch.device, processes: ProcessGroup) -> None:
    """FSDP2. Moves the modules to `device` one at a time, keeping this rank's rows of each parameter.

    A parameter on the meta device gets its memory here, and its values are the caller's to fill in.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    # A block may pass its stream on as it came. The warning is about changing that in place, which no op does.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    mesh = init_device_mesh(device.type, (processes.size,))
    for module in modules:
        for owner in module.modules():
            for name, parameter in list(owner.named_parameters(recurse=False)):
                if parameter.is_meta:
                    empty = torch.empty_like(parameter, device=device)
                    setattr(owner, name, nn.Parameter(empty, parameter.requires_grad))
        fully_shard(module, mesh=mesh)


def replicated(module: nn.Module) -> nn.Module:
    """DDP. Buffers hold quantised weights, which never change. Newer torch renames the switch for not sending them."""
    is_new = "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters
    quiet: dict[str, Any] = {"forward_sync_buffers" if is_new else "broadcast_buffers": False}
    return DistributedDataParallel(module, gradient_as_bucket_view=True, **quiet)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # importing DTensor takes a second


def local(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def rows_of(tensor: Tensor, rank: int, size: int) -> range:
    """Those that a rank holds. The last ranks may have fewer, or none."""
    rows = range(tensor.shape[0])
    each = math.ceil(len(rows) / size)
    return rows[rank * each : (rank + 1) * each] if is_sharded(tensor) else rows


def own_rows(tensors: Mapping[str, Tensor], processes: ProcessGroup) -> dict[str, range]:
    return {name: rows_of(tensor, processes.rank, processes.size) for name, tensor in tensors.items()}
