"""What pretrain and finetune share: from a Work to a finished run."""

import contextlib
import math
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nanotrain import console, hub, upload
from nanotrain.data.sources import Source, find_sources
from nanotrain.errors import UserError
from nanotrain.files import fingerprint
from nanotrain.jobs import audit, results
from nanotrain.jobs.work import Work
from nanotrain.model.decoder import Decoder
from nanotrain.ops.shapes import Extent
from nanotrain.settings import MAY_CHANGE_ON_RESUME, Tokenizing, Training
from nanotrain.train import loop, memory, pace, trackers, world
from nanotrain.train.checkpoints import Checkpoints, steps_in, verified
from nanotrain.train.machine import Machine
from nanotrain.train.plan import Plan, make_plan
from nanotrain.train.report import Listener, Report, finite_or_none
from nanotrain.train.run_folder import RunFolder
from nanotrain.train.step import Trainer

_COMPARED_BY_EFFECT = (
    *("data", "eval_data", "model", "revision", "tokenizer", "template"),
    *("size", "vocab_size", "batch_size", "grad_accum"),
)
# A run that is older than a setting lacks its key, so the value that means what such runs did is stored as None.
_AS_BEFORE = {"state_precision": "fp32", "base_precision": "auto", "fp8_backend": "torch", "fp8_scaling": "current"}


def out_folder(settings: Tokenizing, sources: Sequence[Source]) -> Path:
    if not settings.out:
        name = Path(settings.recipe).stem if settings.recipe else Path(sources[0].name).stem
        command = type(settings).__name__.lower()
        name = name if settings.recipe and command != "prepare" else f"{command}-{name}"
        settings.out = str(Path("runs", re.sub(r"[^\w.-]+", "-", name).strip("-")))
    return Path(settings.out)


class Job:
    def __init__(self, settings: Training, listeners: Sequence[Listener] = ()) -> None:
        world.quieten_followers()
        self.settings, self.listeners, self.started = settings, listeners, time.monotonic()
        self.sources, self.eval_sources = find_sources(settings.data), find_sources(settings.eval_data)
        if settings.eval_data and settings.eval_fraction and "eval_fraction" not in settings.from_recipe:
            raise UserError("--eval-data and --eval-fraction each choose the held-out data. Give one.")
        if any(source.weight for source in self.eval_sources):
            console.note("the weights of --eval-data are not used: all of it is scored once")
        self.out = out_folder(settings, self.sources)
        if any(self.out.resolve() == Path(source.name).resolve() for source in self.sources + self.eval_sources):
            raise UserError(f"{self.out} holds the data, which the run's own files would join. Choose another --out.")
        trackers.check_installed(settings.track)
        if settings.push:
            upload.check_name(settings.push)
        self.machine = Machine(settings)
        self.world, self.processes = self.machine.world, 1

    @contextlib.contextmanager
    def folder(self) -> Iterator[RunFolder]:
        """A dry run works in a folder of its own, and leaves --out alone."""
        settings, machine = self.settings, self.machine
        with self.world.watched(), contextlib.ExitStack() as stack:
            path = self.out
            if settings.dry_run:
                path = Path(self.world.on_leader(lambda: stack.enter_context(tempfile.TemporaryDirectory())))
            run = stack.enter_context(RunFolder.locked(path, type(settings).__name__.lower(), self.world))
            is_automatic = settings.precision != machine.precision
            machine.precision = run.choose("precision", machine.precision, None if is_automatic else machine.precision)
            if machine.precision == "fp16" and not machine.on_gpu:
                raise UserError(f"the run in {path} is in fp16, which needs a GPU. Resume it on one.")
            self.processes = run.processes(settings.batch_size * settings.grad_accum)
            if (repository := settings.push) and not settings.dry_run:
                kind = "adapter" if getattr(settings, "lora", False) else "model"
                self.world.on_leader(lambda: upload.check(repository, settings.public, kind))
            yield run
            self.world.gather(0)  # the folder stays, and stays locked, until every rank is done with it
        if settings.push and not settings.dry_run and self.world.leads:
            upload.push(run.final, settings.push, settings.public)

    @property
    def step_size(self) -> int:
        return self.settings.batch_size * self.settings.grad_accum * self.processes

    def own_weights(self, model: str | None) -> str | None:
        """A run that trains all weights can go on without the model that it started from."""
        folder = self.out / "checkpoints"
        is_gone = model and not os.path.exists(model) and not hub.REPO_ID.fullmatch(model)
        if is_gone or (model and Path(model).resolve().parent == folder.resolve()):
            for path in (folder / f"step-{step}" for step in reversed(steps_in(folder))):
                with contextlib.suppress(UserError):
                    verified(path)
                    return str(path)
        return None

    def check_could_fit(self, shape: Decoder) -> None:
        """Refuses a hopeless model before hours go into preparing its data."""
        length, room = self.settings.seq_len or 0, self.machine.room()
        if not self.settings.dry_run:
            memory.check_fits(self.machine.footprint(shape, length, room), length, length, room, could_freeze=False)

    def identity(self) -> dict[str, Any]:
        """The settings that change the maths."""
        free = (*MAY_CHANGE_ON_RESUME, *_COMPARED_BY_EFFECT)
        values = {name: value for name, value in self.settings.as_json().items() if name not in free}
        as_before = {name: None for name, value in _AS_BEFORE.items() if values.get(name) == value}
        return values | as_before | {"precision": self.machine.precision, "step_size": self.step_size}

    def run(self, run: RunFolder, work: Work, model_content: Callable[[], str] | None) -> None:
        """`model_content` downloads weights, so a new run calls it only once it is known to fit."""
        settings, plan = self.settings, self._plan(run, work)
        if run.has_progress and model_content:
            run.expect({"content.model": model_content()})
        is_timed = not settings.minutes or run.chosen("pace")
        if is_timed and run.is_finished(plan.steps):
            return console.say(f"This run has finished: its result is {run.final}. --extend allows a greater length.")
        self._look_first(run, work, plan, is_timed)
        if settings.dry_run:
            return None

        if not run.has_progress and model_content:
            run.expect({"content.model": model_content()})
        model, saver = work.build(self.machine.build_device)
        assert settings.seq_len and settings.pass_tokens
        extent = Extent(settings.seq_len, uniform=not work.fine_tunes)
        trainer = Trainer(self.machine.engine(model, settings.pass_tokens, extent, self._own_examples), settings)
        if self.machine.shards or not self.world.leads:
            work.sample = None
        if not is_timed:
            plan = self._timed_plan(run, work, trainer, plan)
        checkpoints = Checkpoints(run.checkpoints, trainer, saver, settings.keep, run.begin(plan.steps))
        checkpoints.resume()
        if work.fine_tunes and not trainer.state.step:
            self._measure_before(work, trainer)
        self._train(work, plan, checkpoints)
        return results.finish(run, work, plan, checkpoints, settings.as_json() | {"precision": self.machine.precision})

    @property
    def _own_examples(self) -> int:
        return math.ceil(self.step_size / self.world.size)

    def _plan(self, run: RunFolder, work: Work) -> Plan:
        minutes, measured = self.settings.minutes, run.chosen("pace")
        if minutes and not measured and run.has_progress:
            raise UserError(f"the run in {run.path} was not planned by time. Extend it with --steps or --tokens.")
        tokens = pace.Pace(**measured).tokens_in(60 * minutes) if minutes and measured else None
        return make_plan(self.settings, work.loader, self.processes, tokens)

    def _timed_plan(self, run: RunFolder, work: Work, trainer: Trainer, provisional: Plan) -> Plan:
        budget = 60 * (self.settings.minutes or 0)
        measured = pace.measure(trainer, work.loader, provisional, budget, self.started)
        run.choose("pace", measured._asdict())
        plan = self._plan(run, work)
        if measured.overhead > budget / 2:
            console.note(f"starting took {measured.overhead:.0f} s, so the run will take longer than --minutes")
        console.table(audit.describe_plan(work, plan))
        return plan

    def _look_first(self, run: RunFolder, work: Work, plan: Plan, is_timed: bool) -> None:
        """Settles the passes, says what will be trained, and refuses what cannot be."""
        settings, machine, length, room = self.settings, self.machine, self.settings.seq_len, self.machine.room()
        assert length
        footprint = machine.footprint(work.shape, length, room)
        if any(self.world.gather(footprint.recompute)[0]) and not settings.recompute:
            console.note("memory is short, so each block is run again in the backward pass, as --recompute does")
            settings.recompute = True
            footprint = machine.footprint(work.shape, length, room)
        usual = machine.usual_pass(footprint, length, self._own_examples, float(work.loader.mean_length), room)
        is_elsewhere = run.chosen("device") not in (None, machine.device.type)  # a GPU's pass is no size for a CPU
        run.choose("device", machine.device.type, machine.device.type)
        settings.pass_tokens = run.choose(
            "pass_tokens", usual, settings.pass_tokens or (usual if is_elsewhere else None)
        )
        largest_pass = max(settings.pass_tokens, length)
        machine.check_fp8(work.shape)
        needed = f"about {memory.gigabytes(footprint.peak(largest_pass))}"
        audit.show_tally(work.tally)
        console.table(
            {
                **audit.describe_work(work),
                **(audit.describe_plan(work, plan) if is_timed else {"Steps": "as many as fit into --minutes"}),
                "Device": machine.describe(),
                "Memory": needed + (f" of {memory.gigabytes(room)} free" if room else ""),
            }
        )
        if settings.dry_run:
            audit.show_details(work.loader, work.tokenizer, work.lengths)
        memory.check_fits(footprint, length, largest_pass, room, work.fine_tunes and not footprint.frozen_bytes)

    def _measure_before(self, work: Work, trainer: Trainer) -> None:
        if work.sample:
            console.say(f"\nBefore training:\n{work.sample(trainer.model)}\n")
        if work.loader.held_out:
            loss = trainer.held_out_loss(work.loader)
            trainer.state.initial_eval_loss = finite_or_none(loss)
            console.say(f"step 0  held-out {loss:.3f}")

    def _train(self, work: Work, plan: Plan, checkpoints: Checkpoints) -> None:
        settings, state, leads = self.settings, checkpoints.trainer.state, self.world.leads
        name = fingerprint([checkpoints.run["origin"], str(self.out.resolve())])[:16]
        tracking = trackers.Trackers(settings.track if leads else (), self.out, name, settings.as_json(), state.step)
        with contextlib.closing(tracking):
            report = Report(self.out if leads else None, state, plan.steps, [tracking, *self.listeners])
            deadline = settings.stop_after_minutes and self.started + 60 * settings.stop_after_minutes
            loop.train(work.loader, plan, checkpoints, report, settings, deadline)
