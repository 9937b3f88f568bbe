"""What pretrain and finetune share: the run folder, the plan, the loop and the results."""

import contextlib
import importlib.metadata
import os
import platform
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

import nanotrain
from nanotrain import console, hub
from nanotrain.data.loader import Loader
from nanotrain.data.readers.row import Tally
from nanotrain.data.sources import Source, find_sources
from nanotrain.data.tokenizer import Tokenizer
from nanotrain.errors import UserError
from nanotrain.files import atomic, write_json
from nanotrain.jobs import audit
from nanotrain.model.decoder import Decoder
from nanotrain.settings import MAY_CHANGE_ON_RESUME, Tokenizing, Training
from nanotrain.train import hardware, loop, memory, plot
from nanotrain.train.checkpoints import Checkpoints, Saver, steps_in, verified_state
from nanotrain.train.plan import Plan, make_plan
from nanotrain.train.report import finite_or_none
from nanotrain.train.run_folder import RunFolder
from nanotrain.train.step import Trainer

_COMPARED_BY_EFFECT = (
    *("data", "eval_data", "model", "revision", "tokenizer", "template"),
    *("vocab_size", "batch_size", "grad_accum"),
)


def out_folder(settings: Tokenizing, sources: Sequence[Source]) -> Path:
    if not settings.out:
        name = Path(settings.recipe).stem if settings.recipe else Path(sources[0].name).stem
        command = type(settings).__name__.lower()
        name = name if settings.recipe and command != "prepare" else f"{command}-{name}"
        settings.out = str(Path("runs", re.sub(r"[^\w.-]+", "-", name).strip("-")))
    return Path(settings.out)


@dataclass
class Work:
    """What one of the two commands has made ready."""

    shape: Decoder  # on the meta device, with only what is trained requiring gradients
    build: Callable[[], tuple[Decoder, Saver]]
    loader: Loader
    tokenizer: Tokenizer
    tally: Tally
    description: dict[str, str]  # for the opening lines
    counts: dict[str, Any]  # for summary.json
    sample: Callable[[Decoder], str] | None
    fine_tunes: bool = False  # then the model is measured before training too, and the best checkpoint is the result
    lengths: list[np.ndarray] = field(default_factory=list)


class Job:
    def __init__(self, settings: Training) -> None:
        self.settings = settings
        self.deadline = settings.stop_after_minutes and time.monotonic() + 60 * settings.stop_after_minutes
        self.sources, self.eval_sources = find_sources(settings.data), find_sources(settings.eval_data)
        if settings.eval_data and settings.eval_fraction and "eval_fraction" not in settings.from_recipe:
            raise UserError("--eval-data and --eval-fraction each choose the held-out data. Give one.")
        if any(source.weight for source in self.eval_sources):
            console.note("the weights of --eval-data are not used: all of it is scored once")
        self.out = out_folder(settings, self.sources)
        if any(self.out.resolve() == Path(source.name).resolve() for source in self.sources + self.eval_sources):
            raise UserError(f"{self.out} holds the data, which the run's own files would join. Choose another --out.")
        self.device = hardware.choose_device(settings)
        self.precision = hardware.choose_precision(settings, self.device)

    @property
    def dtype(self) -> torch.dtype:
        return hardware.DTYPES[self.precision]

    @contextlib.contextmanager
    def folder(self) -> Iterator[RunFolder]:
        """A dry run works in a folder of its own, and leaves --out alone."""
        settings = self.settings
        with contextlib.ExitStack() as stack:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory())) if settings.dry_run else self.out
            run = stack.enter_context(RunFolder.locked(path, type(settings).__name__.lower()))
            is_automatic = settings.precision != self.precision
            self.precision = run.choose("precision", self.precision, None if is_automatic else self.precision)
            if self.precision == "fp16" and self.device.type == "cpu":
                raise UserError(f"the run in {path} is in fp16, which needs a GPU. Resume it on one.")
            yield run

    def own_weights(self, model: str | None) -> str | None:
        """A run that trains all weights can go on without the model that it started from."""
        folder = self.out / "checkpoints"
        is_gone = model and not os.path.exists(model) and not hub.REPO_ID.fullmatch(model)
        if is_gone or (model and Path(model).resolve().parent == folder.resolve()):
            for path in (folder / f"step-{step}" for step in reversed(steps_in(folder))):
                with contextlib.suppress(UserError):
                    verified_state(path)
                    return str(path)
        return None

    def check_could_fit(self, shape: Decoder) -> None:
        """Refuses a hopeless model before hours go into preparing its data."""
        length, footprint = self.settings.seq_len or 0, memory.footprint_of(shape, self.dtype, self.settings.recompute)
        if not self.settings.dry_run:
            memory.check_fits(footprint, length, length, memory.available(self.device), could_freeze=False)

    def identity(self) -> dict[str, Any]:
        """The settings that change the maths."""
        free = (*MAY_CHANGE_ON_RESUME, *_COMPARED_BY_EFFECT)
        values = {name: value for name, value in self.settings.as_json().items() if name not in free}
        return values | {"precision": self.precision, "step_size": self.settings.batch_size * self.settings.grad_accum}

    def run(self, run: RunFolder, work: Work, model_content: Callable[[], str] | None) -> None:
        """`model_content` downloads weights, so a new run calls it only once it is known to fit."""
        settings, plan = self.settings, make_plan(self.settings, work.loader)
        if run.has_progress and model_content:
            run.expect({"content.model": model_content()})
        if run.is_finished(plan.steps):
            return console.say(f"This run has finished: its result is {run.final}. --extend allows a greater length.")
        assert settings.seq_len
        footprint, room = memory.footprint_of(work.shape, self.dtype, settings.recompute), memory.available(self.device)
        usual = footprint.usual_pass(settings.seq_len, plan.per_step * settings.seq_len)
        usual = usual if room is None or footprint.peak(usual) <= room else settings.seq_len
        settings.pass_tokens = run.choose("pass_tokens", usual, settings.pass_tokens)
        largest_pass = max(settings.pass_tokens, settings.seq_len)
        self._introduce(work, plan, footprint.peak(largest_pass), room)
        if settings.dry_run:
            audit.show_details(work.loader, work.tokenizer, work.lengths)
        memory.check_fits(
            footprint, settings.seq_len, largest_pass, room, work.fine_tunes and not footprint.frozen_bytes
        )
        if settings.dry_run:
            return None

        if not run.has_progress and model_content:
            run.expect({"content.model": model_content()})
        model, saver = work.build()
        model.compute_dtype, model.recompute = self.dtype, settings.recompute
        hardware.keep_freed_memory()
        trainer = Trainer(model, settings, settings.pass_tokens)
        checkpoints = Checkpoints(run.checkpoints, trainer, saver, settings.keep, run.begin(plan.steps))
        checkpoints.resume()
        if work.fine_tunes and not trainer.state.step:
            self._measure_before(work, trainer)
        loop.train(trainer, work.loader, plan, checkpoints, settings, self.deadline)
        return self._finish(run, work, plan, checkpoints)

    def _introduce(self, work: Work, plan: Plan, peak: int, room: int | None) -> None:
        settings, loader, machine = self.settings, work.loader, hardware.describe(self.device)
        total = sum(parameter.numel() for parameter in work.shape.parameters())
        trained = sum(parameter.numel() for parameter in work.shape.parameters() if parameter.requires_grad)
        unit = "rows" if work.fine_tunes else "windows"
        held = sum(part.count for part in loader.held_out), sum(part.tokens for part in loader.held_out)
        audit.show_tally(work.tally)
        console.table(
            {
                **work.description,
                "Parameters": f"{total:,}" + (f", of which {trained:,} are trained" if trained < total else ""),
                "Data": "\n".join(audit.describe_shares(loader, plan, unit)),
                "Held out": f"{held[0]:,} {unit}, {held[1]:,} tokens" if held[0] else "nothing",
                "Steps": f"{plan.steps:,} of {plan.per_step:,} {unit}, {round(plan.examples * loader.mean_length):,} "
                f"tokens; learning rate {plan.peak_lr:.3g}, {plan.schedule}, {plan.warmup:,} to warm up",
                "Device": f"{self.device} ({machine['name']}, {machine['threads']} threads), {self.precision}, "
                f"{hardware.kernels_name(self.device)} kernels" + ", recomputing" * settings.recompute,
                "Memory": f"about {memory.gigabytes(peak)}" + (f" of {memory.gigabytes(room)} free" if room else ""),
            }
        )

    def _measure_before(self, work: Work, trainer: Trainer) -> None:
        if work.sample:
            console.say(f"\nBefore training:\n{work.sample(trainer.model)}\n")
        if work.loader.held_out:
            loss = trainer.held_out_loss(work.loader.held_out_examples())
            trainer.state.initial_eval_loss = finite_or_none(loss)
            console.say(f"step 0  held-out {loss:.3f}")

    def _take_best(self, checkpoints: Checkpoints) -> int:
        state = checkpoints.trainer.state
        if state.best_eval_loss and state.initial_eval_loss and state.best_eval_loss > state.initial_eval_loss:
            console.say("warning: the held-out loss never fell below where it started. Try a lower --lr.")
        if not state.best_step or state.best_step == state.step:
            return state.step
        try:
            checkpoints.load_weights(state.best_step)
        except UserError as error:
            console.say(f"warning: {error} The result is the last step instead of the best.")
            return state.step
        console.say(
            f"The result is step {state.best_step:,}, which had the best held-out loss: {state.best_eval_loss:.3f}"
        )
        return state.best_step

    def _finish(self, run: RunFolder, work: Work, plan: Plan, checkpoints: Checkpoints) -> None:
        state = checkpoints.trainer.state
        result_step = self._take_best(checkpoints) if work.fine_tunes else state.step
        libraries = {name: importlib.metadata.version(name) for name in ("torch", "tokenizers", "safetensors")}
        summary = {
            "version": 1,
            "settings": self.settings.as_json() | {"precision": self.precision, "eval_every": plan.eval_every},
            "versions": {"nanotrain": nanotrain.__version__, "python": platform.python_version(), **libraries},
            "hardware": hardware.describe(self.device),
            "backend": hardware.kernels_name(self.device),
            "parameters": sum(parameter.numel() for parameter in work.shape.parameters()),
            "trained_parameters": sum(parameter.numel() for parameter in checkpoints.trainer.parameters.values()),
            **work.counts,
            "mix": audit.shares(work.loader, plan),
            "notes": {description: count for description, count in work.tally.items() if count},
            "steps": state.step,
            "skipped_steps": state.step - state.updates,
            "tokens": state.tokens,
            "seconds": round(state.seconds, 2),
            "final_loss": state.loss,
            "initial_eval_loss": state.initial_eval_loss,
            "final_eval_loss": state.eval_loss,
            "best_eval_loss": state.best_eval_loss,
            "best_step": state.best_step,
            "result_step": result_step,
        }
        write_json(run.path / "summary.json", summary)
        plot.draw(run.path / "metrics.jsonl", run.path / "loss.png")
        with atomic(run.final) as partial:  # last, because it marks the run as finished
            partial.mkdir()
            checkpoints.saver.save(partial)
        if work.sample:
            heading = "After training" if work.fine_tunes else "Sample"
            console.say(f"\n{heading}:\n{work.sample(checkpoints.trainer.model)}\n")
        console.table({"Result": str(run.final), "Records": f"metrics.jsonl, summary.json and loss.png in {run.path}"})
