"""FSDP2, and the three things that the rest of the code does with a tensor that may be sharded."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nanotrain.model.decoder import Decoder
from nanotrain.train.world import World


def shard(model: Decoder, device: torch.device, world: World) -> None:
    """Moves the model to `device` a block at a time, keeping this rank's rows of each parameter."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (world.size,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # importing DTensor takes a second


def local(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def gathered(tensors: Mapping[str, Any], world: World) -> dict[str, Tensor]:
    """Whole tensors on the leader. Every rank must call it."""
    whole = ((name, t.detach().full_tensor().cpu() if is_sharded(t) else t) for name, t in tensors.items())
    return {name: tensor for name, tensor in whole if world.leads}


def put(tensor: Tensor, whole: Tensor, world: World) -> None:
    own = local(tensor)
    first = world.rank * -(-len(whole) // world.size) if is_sharded(tensor) else 0
    own.copy_(whole[first : first + len(own)])
