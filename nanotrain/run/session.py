"""What pretrain and finetune share: from a Task to a finished run."""

import contextlib
import dataclasses
import functools
import math
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nanotrain.common import UserError, console, files
from nanotrain.config import defaults, run_record
from nanotrain.config.settings import Training
from nanotrain.data.chat.fields import Columns
from nanotrain.data.sources import find_sources
from nanotrain.formats.hf import hub, model_folder, upload
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.formats.hf.spec import Spec
from nanotrain.model import fp8
from nanotrain.ops import hardware
from nanotrain.run import (
    audit,
    export_rows,
    free_memory,
    int4_fit,
    overwrite,
    reference_file,
    results,
    setup,
    sharded_start,
    signals,
    trackers,
    trained_prompts,
)
from nanotrain.run.checkpoints import Checkpoints, newest_verified
from nanotrain.run.divergence import Divergence
from nanotrain.run.folder import RunFolder, lock
from nanotrain.run.monitor import Monitor
from nanotrain.run.report import Listener, Report
from nanotrain.run.reward_watch import RewardWatch
from nanotrain.run.task import Task
from nanotrain.train import loop, memory, sharing, throughput
from nanotrain.train.engine import Engine, StepShape
from nanotrain.train.memory import MemoryEstimate
from nanotrain.train.objectives import OnPolicy
from nanotrain.train.objectives.dpo import DPO
from nanotrain.train.objectives.grpo import GRPO
from nanotrain.train.plan import Plan, count_examples, make_plan
from nanotrain.train.rewards import RewardError
from nanotrain.train.step import Trainer


class Session:
    def __init__(self, settings: Training, columns: Columns, listeners: Sequence[Listener] = ()) -> None:
        self.settings, self.listeners, self.started = settings, listeners, time.monotonic()
        self.out = Path(settings.out or "")
        self._goes_on = run_record.has_saved(self.out) and not (settings.overwrite or settings.dry_run)
        self.asks = settings.allow_new_data or not self._goes_on  # else the run has settled how its data is read
        columns = dataclasses.replace(columns, asks=self.asks)
        self.sources = find_sources(settings.data, settings.encoding, columns)
        self.eval_sources = find_sources(settings.eval_data, settings.encoding, columns, "validation")
        trained = [source.files for source in self.sources if source.files and not source.is_selected and self.asks]
        if same := next((own for own in self.eval_sources if own.is_folder and own.files in trained), None):
            raise UserError(f"{same.name} has no validation or test files for --eval-data. Leave that flag out.")
        if any(source.weight for source in self.eval_sources):
            console.note("the weights of --eval-data are not used: all of it is scored once")
        if any(self.out.resolve() == Path(source.name).resolve() for source in self.sources + self.eval_sources):
            raise UserError(f"{self.out} holds the data, which the run's own files would join. Choose another --out.")
        trackers.check_installed(settings.track)
        self.machine = setup.machine_for(settings)
        self.processes = self.machine.processes
        self._own_checkpoint: Path | None = None

    def starting_weights(self, model: str) -> str:
        """A run that trains all weights can go on from a checkpoint, without the model that it started from."""
        is_gone = not os.path.exists(model) and not hub.REPO_ID.fullmatch(model)
        is_checkpoint = Path(model).resolve().parent == (self.out / "checkpoints").resolve()
        may_go_on = (is_gone or is_checkpoint) and not self.settings.overwrite
        self._own_checkpoint = newest_verified(self.out) if may_go_on else None
        return str(self._own_checkpoint or model)

    @property
    def revision(self) -> str | None:
        """A run goes on with the commit that it began with, wherever its branch has moved since."""
        settings, record = self.settings, run_record.read(self.out) if self._goes_on else None
        is_same = record and all(record.settings.get(name) == vars(settings)[name] for name in ("model", "revision"))
        return (record and is_same and record.chosen.get("commit")) or settings.revision

    @property
    def has_start(self) -> bool:
        return not self._own_checkpoint

    def fit_precision(self, spec: Spec) -> None:
        own = hardware.choose_precision(self.settings.precision, self.machine.device, spec.family.overflows_fp16)
        self.machine = dataclasses.replace(self.machine, precision=self.processes.on_main(lambda: own))

    def check_overwrite_spares(self, start: Pretrained | None) -> None:
        if self.settings.overwrite:
            data = [path for source in self.sources + self.eval_sources for path in source.files]
            overwrite.check_spares(self.out, [*data, *([start.folder, start.base_folder] if start else [])])

    @contextlib.contextmanager
    def open_folder(self, result_kind: str) -> Iterator[RunFolder]:
        """`result_kind` is "model" or "adapter". A dry run works in a folder of its own, and leaves --out alone."""
        settings, processes, path = self.settings, self.processes, self.out
        repository = None if settings.dry_run else settings.push
        with processes.watched(), contextlib.ExitStack() as stack:
            if settings.dry_run:
                path = Path(processes.on_main(lambda: stack.enter_context(tempfile.TemporaryDirectory())))
            processes.on_main(lambda: lock(path, stack))
            asked = run_record.identity_in(vars(settings)) | run_record.changeable_in(vars(settings))
            command, overwrites = settings.command(), settings.overwrite
            folder = processes.main_first(lambda: RunFolder(path, command, asked, processes, overwrites))
            if repository:
                processes.on_main(lambda: upload.check(repository, settings.public, result_kind))
            yield folder
            processes.barrier()  # the folder stays, and stays locked, until every rank is done with it
        if repository and processes.is_main:
            upload.push(folder.final, repository, settings.public)

    def settle_step(self, folder: RunFolder, choices: defaults.Choices) -> None:
        self.step_size = folder.step_size(choices.batch_size * self.settings.grad_accum)

    def _settings_used(self, choices: defaults.Choices) -> dict[str, Any]:
        return dataclasses.asdict(self.settings) | choices.as_settings() | {"precision": self.machine.precision}

    def identity(self, choices: defaults.Choices) -> dict[str, Any]:
        """The settings that change the maths."""
        return run_record.identity_in(self._settings_used(choices)) | {"step_size": self.step_size}

    def check_could_fit(self, spec: Spec, length: int) -> None:
        """Refuses a hopeless model before hours go into preparing its data."""
        free = free_memory.available(self.machine.device)
        estimate = setup.estimate_for(self.settings, self.machine, model_folder.on_meta(spec), length, free)
        memory.check_fits(estimate, length, length, free, could_freeze=False)

    def train(self, folder: RunFolder, task: Task) -> None:
        settings, plan = self.settings, self._plan(folder, task)
        start = task.start if self.has_start else None
        if start:
            folder.chosen["commit"] = start.commit
        if folder.stored and start:
            folder.expect({"content.model": start.content()})
        is_planned = self._is_planned(folder)
        folder.check_has_steps_for_new_data(plan.steps)
        if is_planned and folder.is_finished(plan.steps):
            console.say(f"This run has finished: its result is {folder.final}. --extend allows a greater length.")
            results.repeat_problems(folder)
            return
        if task.shares_starts and (reason := sharing.obstacle(task.meta_model, self.machine, task.choices.seq_len)):
            console.note(f"rows do not share their starts: {reason}")
            task = dataclasses.replace(task, shares_starts=False)
        examples = math.ceil(self.step_size / self.processes.size) * task.objective.groups_per_example
        step = StepShape(examples=examples, max_length=task.choices.seq_len, uniform=task.uniform)
        pass_tokens, estimate = self._audit(folder, task, step, plan if is_planned else None)
        if settings.dry_run:
            return

        if not folder.stored and start:  # only now, because it downloads the weights
            folder.expect({"content.model": start.content()})
        with memory.explaining_a_full_gpu(step.max_length, pass_tokens, estimate.recompute):
            self._run(folder, task, plan, step, pass_tokens, estimate)

    def _is_planned(self, folder: RunFolder) -> bool:
        return not self.settings.minutes or "throughput" in folder.chosen

    def _run(
        self, folder: RunFolder, task: Task, plan: Plan, step: StepShape, pass_tokens: int, estimate: MemoryEstimate
    ) -> None:
        settings, machine = self.settings, estimate.machine
        storage = setup.storage_for(settings, machine)
        if storage.base_precision == "int4":
            squares = self.processes.on_main(functools.partial(int4_fit.input_squares, task, folder, machine, storage))
            task = dataclasses.replace(task, input_squares=squares)
        if machine.shards:
            model = sharded_start.build(task, storage, settings.seed)
        else:
            model = task.build(storage, machine.device, settings.seed, for_muon=settings.optimizer == "muon")
        writer = task.writer(model, storage.dtype)
        model.recompute = estimate.recompute
        engine = Engine(model, task.objective, machine, pass_tokens, step, task.shares_starts)
        if machine.shards:
            sharded_start.fill(task, model, settings.seed, self.processes)
        trainer = Trainer(engine, setup.optimizer_config(settings, task.choices))
        if machine.shards or not self.processes.is_main:
            task = dataclasses.replace(task, sample=None)
        if isinstance(task.objective, OnPolicy):
            task.objective.begin(engine, self.has_start)
        if not self._is_planned(folder):
            plan = self._timed_plan(folder, task, trainer, plan)
        used = self._settings_used(task.choices)
        checkpoints = Checkpoints(folder.path, trainer, writer, settings.keep, folder.begin(plan.steps, used))
        self.processes.on_main(lambda: trained_prompts.add(folder.path, task.prompt_keys, task.start))
        has_new_rows = not folder.stored or folder.has_new_data
        self.processes.on_main(lambda: export_rows.write(folder.path, task, replaces=has_new_rows))
        if isinstance(task.objective, DPO):  # before a checkpoint replaces the starting weights
            run = folder.path, checkpoints.record.origin or ""
            task.objective.reference = reference_file.complete(*run, engine, task.loader, plan.examples, self.has_start)
        checkpoints.resume()
        if task.keeps_best and not trainer.state.step:
            results.show_start(task, trainer)
        used |= {"pass_tokens": pass_tokens, "recompute": estimate.recompute, "eval_every": plan.eval_every}
        used = {name: used[name] for name in settings.flags()}
        watch = self._run_loop(task, plan, checkpoints, used)
        results.finish(folder, task, plan, checkpoints, used, watch.verdict)

    def _plan(self, folder: RunFolder, task: Task) -> Plan:
        settings, measured = self.settings, folder.chosen.get("throughput")
        tokens: float | None = settings.tokens
        if settings.minutes and measured:
            tokens = throughput.Throughput(**measured).tokens_in(60 * settings.minutes)
        elif settings.minutes and folder.stored:
            raise UserError(f"the run in {folder.path} was not planned by time. Extend it with --steps or --tokens.")
        steps = settings.steps
        if folder.stored and "new_data_from" in folder.chosen and not settings.extend:
            steps, tokens = folder.stored.steps, None  # other data must not move the schedule
        examples = count_examples(task.loader, self.step_size, steps, tokens, task.choices.epochs)
        schedule = task.choices.lr, settings.schedule, settings.warmup, settings.eval_every
        return make_plan(task.loader, examples, self.step_size, *schedule, task.objective.groups_per_example)

    def _timed_plan(self, folder: RunFolder, task: Task, trainer: Trainer, provisional: Plan) -> Plan:
        budget = 60 * (self.settings.minutes or 0)
        measured = throughput.measure(trainer, task.loader, provisional, budget, self.started)
        folder.choose("throughput", measured._asdict())
        plan = self._plan(folder, task)
        if measured.overhead > budget / 2:
            console.note(f"starting took {measured.overhead:.0f} s, so the run will take longer than --minutes")
        console.table(audit.describe_plan(task, plan, self.settings.optimizer))
        return plan

    def _audit(self, folder: RunFolder, task: Task, step: StepShape, plan: Plan | None) -> tuple[int, MemoryEstimate]:
        """Says what will be trained, and refuses what cannot be. Returns the pass size, and how memory is used."""
        settings, machine, free = self.settings, self.machine, free_memory.available(self.machine.device)
        sampling_bytes = task.sampling_bytes(step.examples)
        estimate = setup.estimate_for(settings, machine, task.meta_model, step.max_length, free, step, sampling_bytes)
        if any(self.processes.gather(estimate.recompute)) and not settings.recompute:
            console.note("memory is short, so each block is run again in the backward pass, as --recompute does")
            estimate = dataclasses.replace(estimate, recompute=True)
        if folder.chosen.get("device", machine.device.type) != machine.device.type:
            folder.chosen.pop("pass_tokens", None)  # a GPU's pass is no size for a CPU
        folder.chosen["device"] = machine.device.type
        examples = math.ceil(plan.examples / self.processes.size) if plan else None
        is_known = task.shares_starts and not isinstance(task.objective, OnPolicy)  # whose rows are yet to be written
        sample = sharing.first_steps(task.loader, task.objective, step.examples, examples) if is_known else []
        share = sharing.computed_share(sample) if sample else 1
        of_rows = dataclasses.replace(step, examples=step.examples * task.objective.rows_per_group)
        usual = estimate.pass_tokens(of_rows, task.mean_row_length, free, share)
        pass_tokens = folder.choose("pass_tokens", usual, settings.pass_tokens)
        largest_pass = max(pass_tokens, task.objective.rows_per_group * step.max_length)
        estimate = estimate.using_spare_memory(largest_pass, free)
        if machine.precision == "fp8":
            fp8.check_fits(task.meta_model)
        audit.show_tally(task.tally)
        rows = audit.describe_task(task) | audit.describe_plan(task, plan, settings.optimizer)
        rows |= audit.describe_sharing(sample, pass_tokens, share) if sample else {}
        console.table(rows | audit.describe_machine(estimate, largest_pass, free))
        if settings.dry_run:
            audit.show_details(task)
        could_freeze = "lora" in settings.flags() and not estimate.frozen
        memory.check_fits(estimate, step.max_length, largest_pass, free, could_freeze)
        return pass_tokens, estimate

    def _run_loop(
        self, task: Task, plan: Plan, checkpoints: Checkpoints, used: dict[str, Any]
    ) -> Divergence | RewardWatch:
        settings, trainer, is_main = self.settings, checkpoints.trainer, self.processes.is_main
        name = files.fingerprint([checkpoints.record.origin, str(self.out.resolve())])[:16]
        deadline = settings.stop_after_minutes and self.started + 60 * settings.stop_after_minutes
        state, objective = trainer.state, task.objective
        watch = RewardWatch(task, trainer, objective) if isinstance(objective, GRPO) else Divergence(task, trainer)
        watch.begin(self.out)
        if state.step <= max(checkpoints.record.chosen.get(f"new_{what}_from", -1) for what in ("data", "rewards")):
            state.forget_losses()
        with contextlib.ExitStack() as stack:
            tracking = trackers.Trackers(settings.track if is_main else (), self.out, name, used, state.step)
            stack.callback(tracking.close)
            report = Report(self.out if is_main else None, state, plan.steps, [tracking, *self.listeners])
            stack.callback(report.bar.close)
            stop = stack.enter_context(signals.StopRequests(deadline).listening())
            monitor = Monitor(checkpoints, stop, settings.save_every, settings.save_minutes, settings.overwrite)

            def must_wait() -> bool:
                return monitor.poll() or state.step % settings.log_every == 0

            reported = state.step
            try:
                for metrics, held_out, seconds in loop.train(trainer, task.loader, plan, must_wait):
                    is_last, reported = state.step == plan.steps, state.step
                    logs = is_last or bool(held_out) or state.step % settings.log_every == 0
                    report.step(metrics, held_out, seconds, logs)
                    watch.step(metrics, held_out)
                    monitor.check_converging(is_last, held_out.get("eval_loss", 0))
                    monitor.save_if_due(is_last)
            except RewardError as error:
                advice = monitor.after_reward_error(is_step_whole=state.step == reported)  # not on held-out rows
                raise RewardError(f"{error} {advice}") from error.__cause__
        return watch
