"""FP8 products for the blocks' linear layers, put on a decoder from outside by swapping its modules.

Weights are stored as before, so nothing else knows of FP8. Only training uses it: the held-out loss and
samples are those of the model as it is exported.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nanotrain import ops
from nanotrain.common import UserError, console
from nanotrain.model import layers, lora
from nanotrain.model.decoder import Decoder
from nanotrain.model.layers import Linear
from nanotrain.ops import DropoutSeed
from nanotrain.ops.reference import FP8_GRADIENTS, FP8_VALUES

MULTIPLE = 16  # of tokens, and of both sides of a weight
Product = Callable[[Tensor, Tensor], Tensor]  # x, weight -> x @ weight.T


def _multiply(a: Tensor, b: Tensor, a_unit: Tensor, b_unit: Tensor, dtype: torch.dtype, fast: bool = False) -> Tensor:
    """a @ b.T"""
    return torch._scaled_mm(a, b.T, a_unit, b_unit, out_dtype=dtype, use_fast_accum=fast)


class _ScaledProduct(torch.autograd.Function):
    """One scale a tensor, from its largest value now. The backward pass keeps the operands' transposes in FP8."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, *cast: Tensor) -> Tensor:
        x8, x8_t, x_unit = ops.to_fp8(x, FP8_VALUES)
        w8, w8_t, w_unit = cast or ops.weight_to_fp8(weight)
        ctx.save_for_backward(x8_t if weight.requires_grad else None, x_unit, w8_t, w_unit)
        ctx.weight_dtype = weight.dtype
        return _multiply(x8, w8, x_unit, w_unit, x.dtype, fast=True)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x8_t, x_unit, w8_t, w_unit = ctx.saved_tensors
        d8, d8_t, d_unit = ops.to_fp8(d_y, FP8_GRADIENTS)
        d_x = _multiply(d8, w8_t, d_unit, w_unit, d_y.dtype) if ctx.needs_input_grad[0] else None
        d_weight = _multiply(d8_t, x8_t, d_unit, x_unit, ctx.weight_dtype) if ctx.needs_input_grad[1] else None
        return d_x, d_weight, *(None for _ in ctx.needs_input_grad[2:])


def scaled_product(x: Tensor, weight: Tensor) -> Tensor:
    return _ScaledProduct.apply(x, weight)


class KeptCast(nn.Module):
    """A product that keeps its weight's cast between micro-batches. The optimizer renews it with the weight."""

    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self.cast, self._seen_version = ops.weight_to_fp8(linear.weight.detach()), linear.weight._version

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return _ScaledProduct.apply(x, weight, *self.cast)

    def follow(self, weight: Tensor, is_renewed: bool) -> None:
        """Anything else that writes to the weight, such as a resume, shows in its version."""
        if weight._version != self._seen_version and not is_renewed:
            for old, new in zip(self.cast, ops.weight_to_fp8(weight.detach()), strict=True):
                old.copy_(new)
        self._seen_version = weight._version


def keeping_product(linear: Linear) -> Product:
    """Only the update of a bf16 weight renews a cast."""
    is_renewed = not linear.weight.requires_grad or linear.weight.dtype == torch.bfloat16
    return KeptCast(linear) if is_renewed else scaled_product


class Fp8Linear(lora.LoraLinear):
    """Takes over a layer's weight, bias and adapters, if it has any. Those two stay in 16 bits or more."""

    def __init__(self, base: Linear, product: Product) -> None:
        super().__init__(base)
        self.product = product

    def forward(self, x: Tensor, seed: DropoutSeed | None, dtype: torch.dtype | None = None) -> Tensor:
        if not torch.is_grad_enabled():
            return super().forward(x, seed, dtype)
        return ops.finish_linear(self.product(x, self.weight), x, self.bias, self.lora_factors(seed), dtype or x.dtype)


def _fits(linear: Linear) -> bool:
    return not any(size % MULTIPLE for size in linear.weight.shape)


def check_fits(model: Decoder) -> None:
    """Names the kinds of layer that FP8 cannot take, and refuses a model that has no others."""
    linears = layers.linears_in(model)
    unfit = [f"{name.split('.', 2)[-1]} {tuple(m.weight.shape)}" for name, m in linears.items() if not _fits(m)]
    kinds = ", ".join(dict.fromkeys(unfit))
    if len(unfit) == len(linears):
        raise UserError(f"FP8 needs sides that are multiples of 16, unlike {kinds}. Use --precision bf16.")
    if unfit:
        console.note(f"FP8 needs sides that are multiples of 16, so these layers stay in bf16: {kinds}")


def swap(model: Decoder, product_for: Callable[[Linear], Product]) -> None:
    for name, linear in layers.linears_in(model).items():
        if _fits(linear):
            model.set_submodule(name, Fp8Linear(linear, product_for(linear)))


def kept_casts(model: Decoder) -> dict[str, KeptCast]:
    """By the name of the weight."""
    modules = model.named_modules()
    return {name.replace(".product", ".weight"): module for name, module in modules if isinstance(module, KeptCast)}


def _runs_on(device: torch.device) -> bool:
    return device.type == "cuda"


class TransformerEngine:
    """All that we ask of NVIDIA's library: its linear layer, as a product.

    `scaling` is "current", "delayed", or None for its layers without FP8.
    """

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

    def product_for(self, linear: Linear) -> Product:
        """Its layer uses our weight and stays outside the model, so its pickled state reaches no file."""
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
