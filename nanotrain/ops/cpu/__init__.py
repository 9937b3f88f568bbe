"""The ops that run on the native kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

from nanotrain.ops.cpu import functions, library, linear, loss

OPS: dict[str, Callable[..., Any]] = {
    "embed": linear.embed,
    "linear": linear.linear,
    "add_norm": functions.add_norm,
    "group_norm": partial(library.apply, functions.GroupNorm),
    "rope": partial(library.apply, functions.Rope),
    "attention": functions.attention,
    "cached_attention": functions.cached_attention,
    "put_rows": functions.put_rows,
    "convolve": partial(library.apply, functions.Convolve),
    "delta_rule": partial(library.apply, functions.DeltaRule),
    "cached_delta_rule": functions.cached_delta_rule,
    "activate": partial(library.apply, functions.Activate),
    "dropout": partial(library.apply, functions.Dropout),
    "head_loss": loss.head_loss,
    "head_log_probs": loss.head_log_probs,
    "global_norm": functions.global_norm,
    "adamw": functions.adamw,
    "muon": functions.muon,
}
