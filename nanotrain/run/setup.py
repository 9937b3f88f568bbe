"""From a run's settings to the few values that training takes: its machine, storage, memory and optimizer."""

from dataclasses import replace

from nanotrain.common import console
from nanotrain.config.defaults import Choices
from nanotrain.config.settings import Finetune, Training
from nanotrain.formats.hf.model_folder import Storage
from nanotrain.model import Decoder
from nanotrain.model.fp8 import TransformerEngine
from nanotrain.ops import hardware
from nanotrain.train import distributed, optimizer
from nanotrain.train.engine import Machine, StepShape
from nanotrain.train.memory import MemoryEstimate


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
    )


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
    sampling_bytes: int = 0,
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
        sampling_bytes=sampling_bytes,
    )
    lean = replace(plain, recompute=True)
    is_needed = free is not None and lean.peak(length) <= free < plain.peak(length)
    return lean if settings.recompute or (is_needed and settings.recompute is None) else plain


def optimizer_config(settings: Training, choices: Choices) -> optimizer.OptimizerConfig:
    return optimizer.OptimizerConfig(
        muon=settings.optimizer == "muon",
        betas=settings.betas,
        weight_decay=settings.weight_decay,
        embedding_lr_scale=(choices.embedding_lr or choices.lr) / choices.lr,
        clip=settings.clip,
        seed=settings.seed,
    )
