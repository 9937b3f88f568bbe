"""AdamW, Muon for the blocks' matrices or LoRA's factors, and the scaler that decides whether a step counts."""

import math
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nanotrain import ops
from nanotrain.config.migrations import rounding_site
from nanotrain.model import Decoder, fp8
from nanotrain.model.layers import linears_in
from nanotrain.model.lora import Adapter
from nanotrain.ops import AdamWState, AdamWStep, MuonStep
from nanotrain.train import distributed
from nanotrain.train.state import State

_EPS = 1e-8
_UPDATES_BEFORE_A_LARGER_SCALE = 2000
_CPU_PIECE, _GPU_PIECE = 1 << 20, 1 << 26  # of a bf16 tensor, whose update takes fp32 room


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    muon: bool = False
    betas: tuple[float, float] = (0.9, 0.95)
    weight_decay: float = 0.1
    embedding_lr_scale: float = 1.0  # for the embedding and the head
    tied_steps: int = 0  # the first ones, in which those two are trained as one table
    clip: float = 1.0
    seed: int = 0  # of dropout and stochastic rounding


def muon_momentum(number: Tensor) -> Tensor:
    """From 0.6 to 0.95 over 700 updates: early gradients go out of date quickly."""
    return (1 - 1 / (2.5 + number / 40)).clamp(max=0.95)


@torch.no_grad()
def rescale_for_muon(model: Decoder) -> None:
    """Each block starts by adding nothing to the stream, and its other matrices halve the size of their input."""
    can_be_zero = not model.config.layers[0].norms_outputs  # a norm of zeros has no useful gradient
    for name, linear in linears_in(model).items():
        std = 0 if can_be_zero and name.endswith((".out", ".down")) else 0.5 / math.sqrt(linear.weight.shape[1])
        linear.weight.mul_(std / model.config.init_std)


class Optimizer:
    def __init__(self, model: Decoder, parameters: Mapping[str, Tensor], config: OptimizerConfig) -> None:
        self.parameters, self.config = parameters, config
        adapters = {name: module for name, module in model.named_modules() if isinstance(module, Adapter)}
        widths = {f"{name}.{kind}": [len(p)] for name, m in adapters.items() for kind, p in m.named_parameters()}
        widths = widths or {f"{name}.weight": linear.widths for name, linear in linears_in(model).items()}
        self._muon_widths = widths if config.muon else {}
        self._muon_dtype = torch.bfloat16 if model.compute_dtype == torch.bfloat16 else torch.float32
        self._kept: dict[str, tuple[Tensor, list[Tensor]]] = {}  # hundreds of `detach` would show in a short step
        self._casts = fp8.kept_casts(model)
        self.moments = {
            "mean": {name: torch.zeros_like(p) for name, p in parameters.items()},
            "square": {name: torch.zeros_like(p) for name, p in parameters.items() if name not in self._muon_widths},
        }
        self._groups: dict[tuple[float, float], list[str]] = defaultdict(list)  # by rate's scale and weight decay
        for name in self.moments["square"]:
            is_matrix = parameters[name].dim() > 1  # norms and biases do not decay
            is_table = is_matrix and name.startswith(("embedding.", "head."))
            lr_scale = config.embedding_lr_scale if is_table else 1.0
            self._groups[lr_scale, config.weight_decay if is_matrix else 0.0].append(name)

    def _tensors(self, name: str) -> list[Tensor]:
        """This rank's part of the weight, its gradient and its moments."""
        weight = self.parameters[name]
        if name not in self._kept:
            moments = [named[name] for named in self.moments.values() if name in named]
            own = [distributed.local(tensor) for tensor in (weight, weight.grad, *moments)]
            if distributed.is_sharded(weight):
                return own
            self._kept[name] = own[0], own[2:]
        return [self._kept[name][0], weight.grad, *self._kept[name][1]]  # type: ignore[list-item]

    def update(self, lr: Tensor | float, grad_scale: Tensor, number: Tensor, applies: Tensor) -> None:
        for (lr_scale, decay), names in self._groups.items():
            step = AdamWStep(lr_scale * lr, *self.config.betas, _EPS, decay, grad_scale, number, applies)
            if self.parameters[names[0]].dtype == torch.bfloat16:
                self._update_bf16(names, step)
            else:
                each = [self._tensors(name) for name in names]
                ops.adamw([tensors[0] for tensors in each], [AdamWState(*tensors[1:]) for tensors in each], step)
        if self._muon_widths:
            decay = self.config.weight_decay
            self._update_muon(MuonStep(lr, decay, grad_scale, muon_momentum(number), applies, self._muon_dtype))

    def tie_gradients(self) -> None:
        if "head.weight" in self.parameters:
            head, embedding = (distributed.local(self.parameters[f"{x}.weight"].grad) for x in ("head", "embedding"))
            head.copy_(embedding.add_(head))

    def _rounding_key(self, name: str, piece: int) -> int:
        return zlib.crc32(f"{self.config.seed}/{rounding_site(name)}/{piece}".encode())

    def _update_bf16(self, names: Sequence[str], step: AdamWStep) -> None:
        device = step.number.device
        if not isinstance(step.lr, Tensor):
            step = step._replace(lr=torch.full((), step.lr, device=device))
        size = _CPU_PIECE if device.type == "cpu" else _GPU_PIECE
        for name in names:
            if name in self._casts:
                weight, *state = self._tensors(name)
                key = self._rounding_key(name, 0)
                ops.adamw_bf16_and_cast(weight, AdamWState(*state), step, key, self._casts[name].cast)
                continue
            pieces = zip(*(tensor.view(-1).split(size) for tensor in self._tensors(name)), strict=True)
            for index, (weight, *state) in enumerate(pieces):
                ops.adamw_bf16(weight, AdamWState(*state), step, self._rounding_key(name, index))

    def _update_muon(self, step: MuonStep) -> None:
        """Each projection apart."""
        weights: list[Tensor] = []
        grads: list[Tensor] = []
        means: list[Tensor] = []
        for name, widths in self._muon_widths.items():
            weight, grad, mean = self._tensors(name)
            for parts, whole in ((weights, weight), (grads, grad), (means, mean)):
                parts += whole.split(widths) if len(widths) > 1 else [whole]
        ops.muon(weights, grads, means, step)

    def reset(self) -> None:
        for named in self.moments.values():
            for moment in named.values():
                distributed.local(moment).zero_()


def _numbers(state: State) -> tuple[float, ...]:
    return state.updates, state.skipped_in_a_row, state.updates_at_this_scale, state.loss_scale


class GradScaler:
    """Keeps fp16's loss scale and the counts of skipped steps on the device, so that the host need not wait.

    It holds four of a State's numbers, between `load` and `store`. They stay in place, for CUDA graphs.
    """

    def __init__(self, device: torch.device, scales_loss: bool) -> None:
        self.scales_loss = scales_loss
        self._counts, self.loss_scale = torch.zeros(3, dtype=torch.int64, device=device), torch.ones((), device=device)
        self.updates, self.skipped_in_a_row, self.updates_at_this_scale = self._counts
        self._known: tuple[float, ...] = ()  # what the state had when they last agreed

    def load(self, state: State) -> None:
        """Only if something else has changed the state: it lags behind steps that were not read."""
        if _numbers(state) != self._known:
            self._known = _numbers(state)
            for tensor, number in zip([*self._counts, self.loss_scale], self._known, strict=True):
                tensor.fill_(number)

    def update(self, loss: Tensor, grad_norm: Tensor) -> Tensor:
        """Whether the update may be applied."""
        finite = (loss + grad_norm).isfinite()
        failed = ~finite
        self.updates += finite
        if self.scales_loss:
            overflowed = failed & loss.isfinite() & (self.loss_scale > 1)  # the scale's fault, not the run's
            streak = self.updates_at_this_scale + finite
            grows = streak >= _UPDATES_BEFORE_A_LARGER_SCALE
            self.loss_scale *= torch.where(overflowed, 0.5, 1 + grows)
            self.updates_at_this_scale.copy_(streak * ~(overflowed | grows))
            failed = failed & ~overflowed
        self.skipped_in_a_row.add_(failed).mul_(~finite)
        return finite

    def store(self, state: State) -> None:
        state.updates, state.skipped_in_a_row, state.updates_at_this_scale = self._counts.tolist()
        if self.scales_loss:
            state.loss_scale = self.loss_scale.item()
        self._known = _numbers(state)
