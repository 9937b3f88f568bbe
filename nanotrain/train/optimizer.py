"""AdamW, and Muon for the blocks' matrices where it is asked for."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from nanotrain import ops
from nanotrain.model.decoder import Decoder, Linear
from nanotrain.ops import device, reference
from nanotrain.ops.shapes import AdamWStep
from nanotrain.settings import Training
from nanotrain.train.sharding import local

_EPS = 1e-8
_PIECE = {"cpu": 1 << 20, "cuda": 1 << 26}  # of a bf16 tensor, whose update takes fp32 room


def muon_momentum(number: Tensor) -> Tensor:
    """From 0.6 to 0.95 over 700 updates: early gradients go out of date quickly."""
    return (1 - 1 / (2.5 + number / 40)).clamp(max=0.95)


class Optimizer:
    def __init__(self, model: Decoder, parameters: Mapping[str, Tensor], settings: Training, compiles: bool) -> None:
        self.parameters, self.settings = parameters, settings
        linears = {f"{name}.weight": module for name, module in model.named_modules() if isinstance(module, Linear)}
        self._widths = {name: linear.widths for name, linear in linears.items() if settings.optimizer == "muon"}
        self._muon_dtype = torch.bfloat16 if model.compute_dtype == torch.bfloat16 else torch.float32
        self._rounded_adamw: Callable[..., None] = device.compiled(reference.adamw) if compiles else reference.adamw
        self.moments = {
            "mean": {name: torch.zeros_like(p) for name, p in parameters.items()},
            "square": {name: torch.zeros_like(p) for name, p in parameters.items() if name not in self._widths},
        }
        # Norms and biases, the one-dimensional parameters, do not decay.
        self._groups: dict[tuple[float, float], list[str]] = defaultdict(list)
        for name in self.moments["square"]:
            is_table = name.startswith(("embedding.", "head.")) and parameters[name].dim() > 1
            pace = settings.embedding_lr / settings.lr if is_table and settings.embedding_lr and settings.lr else 1.0
            self._groups[pace, settings.weight_decay * (parameters[name].dim() > 1)].append(name)

    def _tensors(self, name: str) -> list[Tensor]:
        """This rank's part of the weight, its gradient and its moments."""
        moments = [named[name] for named in self.moments.values() if name in named]
        return list(map(local, (self.parameters[name], self.parameters[name].grad, *moments)))

    def update(self, lr: float, grad_scale: Tensor, number: Tensor, applies: Tensor) -> None:
        for (pace, decay), names in self._groups.items():
            self._adamw(names, AdamWStep(pace * lr, *self.settings.betas, _EPS, decay, grad_scale, number, applies))
        if self._widths:
            self._muon(lr, grad_scale, muon_momentum(number), applies)

    def _adamw(self, names: Sequence[str], step: AdamWStep) -> None:
        each = list(map(self._tensors, names))
        first = each[0][0]
        if first.dtype == torch.bfloat16:
            step = step._replace(lr=torch.full((), step.lr, device=first.device))  # a float would be compiled in
            size = _PIECE.get(first.device.type, _PIECE["cuda"])
            for name, tensors in zip(names, each, strict=True):
                for index, pieces in enumerate(zip(*(tensor.view(-1).split(size) for tensor in tensors), strict=True)):
                    key = zlib.crc32(f"{self.settings.seed}/{name}/{index}".encode())
                    self._rounded_adamw(*pieces, step, torch.full((), key, device=first.device))
        elif first.is_cpu or first.is_mps:
            for weight, grad, mean, square in each:
                ops.adamw(weight, grad, mean, square, step)
        else:
            weights, grads, means, squares = zip(*each, strict=True)
            device.fused_adamw(weights, grads, means, squares, step)

    def _muon(self, lr: float, grad_scale: Tensor, momentum: Tensor, applies: Tensor) -> None:
        """Nesterov momentum, orthogonalised for each projection apart, and sized as an AdamW step at `lr` is."""
        by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for name, widths in self._widths.items():
            weight, grad, mean = self._tensors(name)
            torch.where(applies, grad.mul_(grad_scale), mean, out=grad)  # a skipped step leaves the mean as it is
            grad.lerp_(mean.lerp_(grad, 1 - momentum), momentum)
            for part, direction in zip(weight.split(widths), grad.split(widths), strict=True):
                by_shape[part.shape].append((part, direction))
        rate = lr * applies
        for shape, pairs in by_shape.items():
            at_once = max(1, (1 << 18 if applies.is_cpu else 1 << 26) // shape.numel())
            for first in range(0, len(pairs), at_once):
                weights, directions = zip(*pairs[first : first + at_once], strict=True)
                changes = ops.orthogonalize(torch.stack(directions).to(self._muon_dtype)).float()
                torch._foreach_mul_(weights, 1 - rate * self.settings.weight_decay)
                torch._foreach_sub_(weights, (changes * (rate * 0.2 * max(shape) ** 0.5)).contiguous().unbind())

    def forget(self) -> None:
        for named in self.moments.values():
            for moment in named.values():
                local(moment).zero_()
