"""All that we ask of NVIDIA's Transformer Engine: its linear layer, as a product for fp8.py."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nanotrain.common import UserError
from nanotrain.model import fp8
from nanotrain.model.layers import Linear


def _runs_on(device: torch.device) -> bool:
    return device.type == "cuda"


class TransformerEngine:
    """`scaling` is "current", "delayed", or None for its layers without FP8."""

    def __init__(self, scaling: str | None, device: torch.device) -> None:
        try:
            import transformer_engine.pytorch as te
            from transformer_engine.common import recipe
        except (ImportError, RuntimeError, OSError) as error:  # it raises all three, by what is missing
            raise UserError(
                f"Transformer Engine cannot be loaded ({error}). Install it with `pip install --no-build-isolation "
                "'transformer-engine[pytorch]'`, or use --fp8-backend torch."
            ) from None
        self.te, self.scaling, self.device = te, scaling, device
        self.recipe = recipe.DelayedScaling() if scaling == "delayed" else recipe.Float8CurrentScaling()
        if not _runs_on(device):
            raise UserError("Transformer Engine needs a CUDA GPU. Use --fp8-backend torch, which also runs on a CPU.")
        if scaling:
            available, reason = te.is_fp8_available(return_reason=True)
            if not available:
                raise UserError(f"Transformer Engine cannot run FP8 here ({reason}). Use --precision bf16.")

    def product_for(self, linear: Linear) -> fp8.Product:
        """Its layer borrows our weight and stays outside the model, so its pickled state reaches no file."""
        outputs, inputs = linear.weight.shape
        layer = self.te.Linear(
            in_features=inputs, out_features=outputs, bias=False, params_dtype=linear.weight.dtype, device=self.device
        )
        del layer.weight

        @torch.compiler.disable
        def product(x: Tensor, weight: Tensor) -> Tensor:
            layer.weight = weight  # each time, because sharding replaces it
            with torch.autocast(x.device.type, x.dtype):
                return layer(x)

        return product

    def forward_pass(self) -> contextlib.AbstractContextManager[None]:
        return self.te.autocast(enabled=bool(self.scaling), recipe=self.recipe)

    def checkpoint(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Recomputes with the forward pass's scales. Given a module, it would look for its layers and find none."""
        return self.te.checkpoint(lambda *inputs: function(*inputs), *arguments, use_reentrant=False)
