"""What GPUs run instead of the reference ops, where those would wait for the device, or move or launch too much."""

from collections.abc import Callable
from functools import partial
from typing import Any

from nanotrain.ops import recurrent, reference
from nanotrain.ops.cuda import adamw, attention, linear, loss

OPS: dict[str, Callable[..., Any]] = {
    "linear": linear.linear,
    "finish_linear": linear.finish_linear,
    "to_fp8": linear.to_fp8,
    "weight_to_fp8": linear.weight_to_fp8,
    "rope": attention.rope,
    "attention": attention.attention,
    "delta_rule": partial(reference.checkpoint, recurrent.delta_rule),  # its chunks would outweigh all else kept
    "head_loss": loss.head_loss,
    "adamw": adamw.adamw,
    "adamw_bf16": adamw.adamw_bf16,
    "adamw_bf16_and_cast": adamw.adamw_bf16_and_cast,
}
