"""From a run's settings to the few values that training takes: its machine, storage, memory and optimizer."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from nanotrain.common import console
from nanotrain.config import defaults
from nanotrain.config.settings import Finetune, Pretrain, Training
from nanotrain.data import Group, packing
from nanotrain.formats.hf.model_folder import Storage
from nanotrain.formats.hf.spec import Spec
from nanotrain.model import Decoder
from nanotrain.model.fp8 import TransformerEngine
from nanotrain.ops import hardware
from nanotrain.train import apple, distributed, optimizer
from nanotrain.train.machine import Machine, StepShape, why_no_sharing
from nanotrain.train.memory import MemoryEstimate
from nanotrain.train.objectives import Objective


def machine_for(settings: Training) -> Machine:
    device = hardware.choose_device(settings.device, settings.threads)
    own_precision = hardware.choose_precision(settings.precision, device)
    processes = distributed.join(device)
    if settings.shard and processes.size == 1:
        console.note("--shard divides a model among the processes of torchrun, and there is only one")
    scaling = (settings.fp8_scaling or "current") if own_precision == "fp8" else None
    return Machine(
        device=device,
        processes=processes,
        precision=processes.on_main(lambda: own_precision),
        te=TransformerEngine(scaling, device) if settings.fp8_backend == "te" else None,
        shards=settings.shard and processes.size > 1,
        # Transformer Engine refuses to be compiled with delayed scaling.
        compiles=settings.compile and hardware.compiles(device) and settings.fp8_scaling != "delayed",
        checks_itself=settings.self_check,
        uses_graphs=settings.cuda_graphs,
    )


def fitted_to(machine: Machine, settings: Training, spec: Spec) -> Machine:
    """Apple's GPU must prove itself on the model. Some families overflow in the precision that a device would take."""
    is_open = settings.device == "auto" and machine.device.type == "cpu" and machine.processes.size == 1
    if settings.device == "mps" or (is_open and settings.precision != "fp8" and torch.backends.mps.is_available()):
        machine = replace(
            machine, device=apple.GPU if apple.is_better(spec.config, not is_open) else torch.device("cpu")
        )
    own = hardware.choose_precision(settings.precision, machine.device, spec.family.overflows_fp16)
    return replace(machine, precision=machine.processes.on_main(lambda: own))


def storage_for(settings: Training, machine: Machine) -> Storage:
    if isinstance(settings, Finetune) and settings.lora:
        return Storage(machine.dtype, base_precision=settings.base_precision)
    return Storage(hardware.DTYPES[settings.state_precision], frozen=False)


def estimate_for(
    settings: Training,
    machine: Machine,
    model: Decoder,
    length: int,
    free: int | None,
    step: StepShape | None = None,
    extra_bytes: int = 0,
) -> MemoryEstimate:
    """Where --recompute is left open, it is on if nothing else fits. That changes no result."""
    trained, frozen = model.count_parameters()
    plain = MemoryEstimate(
        model=model,
        trained=trained,
        frozen=frozen,
        machine=machine,
        state_bytes=hardware.DTYPES[settings.state_precision].itemsize,
        base_precision=storage_for(settings, machine).base_precision,
        step=step,
        extra_bytes=extra_bytes,
    )
    lean = replace(plain, recompute=True)
    is_needed = free is not None and lean.peak(length) <= free < plain.peak(length)
    return lean if settings.recompute or (is_needed and settings.recompute is None) else plain


def optimizer_config(settings: Training) -> optimizer.OptimizerConfig:
    return optimizer.OptimizerConfig(
        muon=settings.optimizer == "muon",
        betas=settings.betas,
        weight_decay=settings.weight_decay or 0.0,
        embedding_lr_scale=settings.embedding_lr / settings.lr if settings.embedding_lr and settings.lr else 1.0,
        tied_steps=defaults.AUTO_TIED_STEPS if isinstance(settings, Pretrain) and settings.size == "auto" else 0,
        clip=settings.clip,
        seed=settings.seed,
    )


def shares_prefixes(settings: Training, machine: Machine, model: Decoder, length: int) -> bool:
    wanted = isinstance(settings, Finetune) and settings.share_starts
    if wanted and (reason := why_no_sharing(model, machine, length)):
        console.note(f"rows do not share their prefixes: {reason}")
        return False
    return wanted


def pass_tokens_for(
    estimate: MemoryEstimate, shape: StepShape, objective: Objective, mean_length: float, free: int, share: float
) -> int:
    """`mean_length` is an example's. A completion is guessed to take half of its limit."""
    of_rows = replace(shape, examples=shape.examples * objective.rows_per_group)
    return estimate.pass_tokens(of_rows, mean_length / objective.rows_per_group + objective.new_tokens / 2, free, share)


def computed_share(steps: Sequence[Sequence[Group]], pass_tokens: int = 1 << 60) -> float:
    """Of these steps' tokens, where rows share their prefixes. From 0 to 1."""
    parts = (part for groups in steps for part in packing.passes(groups, pass_tokens, True))
    computed = sum(packing.computed_tokens(part, True) for part in parts)
    return computed / sum(group.length for groups in steps for group in groups)
