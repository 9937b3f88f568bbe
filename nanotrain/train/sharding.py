"""FSDP2, and the three things that the rest of the code does with a tensor that may be sharded."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nanotrain.train.distributed import ProcessGroup


def shard(modules: Sequence[nn.Module], device: torch.device, processes: ProcessGroup) -> None:
    """Moves the modules to `device` one at a time, keeping this rank's rows of each parameter."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (processes.size,))
    for module in modules:
        fully_shard(module, mesh=mesh)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # importing DTensor takes a second


def local(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def gathered(tensors: Mapping[str, Any], processes: ProcessGroup) -> dict[str, Tensor]:
    """Whole tensors on the main rank. Every rank must call it."""
    kept = {}
    for name, tensor in tensors.items():
        whole = tensor.detach().full_tensor().cpu() if is_sharded(tensor) else tensor
        if processes.is_main:
            kept[name] = whole
    return kept


def put(tensor: Tensor, whole: Tensor, processes: ProcessGroup) -> None:
    own = local(tensor)
    first = processes.rank * math.ceil(len(whole) / processes.size) if is_sharded(tensor) else 0
    own.copy_(whole[first : first + len(own)])
