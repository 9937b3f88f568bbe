"""What pretrain and finetune share: from a Job to a finished run."""

import contextlib
import dataclasses
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nanotrain.common import UserError, console, files
from nanotrain.config import run_record
from nanotrain.config.settings import Finetune, Training
from nanotrain.data import Group
from nanotrain.data.chat.fields import Columns
from nanotrain.formats.hf import calibration, hub, upload
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.formats.hf.spec import Spec
from nanotrain.formats.hf.tensor_files import FolderWriter
from nanotrain.model import Decoder, fp8
from nanotrain.run import audit, int8_base, loop, overwrite, results, setup, stored_rows, trackers
from nanotrain.run.alarm import SAMPLE_EXAMPLES, Alarm
from nanotrain.run.benchmarks import Benchmarks
from nanotrain.run.checkpoints import Checkpoints, newest_verified, saved_adapter
from nanotrain.run.folder import RunFolder, lock
from nanotrain.run.inputs import Inputs
from nanotrain.run.job import Job
from nanotrain.run.monitor import Monitor, StopRequests
from nanotrain.run.report import Listener, Report
from nanotrain.train import machine as machines
from nanotrain.train import memory
from nanotrain.train.machine import StepShape
from nanotrain.train.memory import MemoryEstimate
from nanotrain.train.objectives.objective import RunInfo
from nanotrain.train.plan import Plan, Throughput, count_examples, make_plan
from nanotrain.train.trainer import Trainer

_SAMPLED_FOR_SHARING = 256  # examples


class Session:
    def __init__(self, settings: Training, columns: Columns, listeners: Sequence[Listener] = ()) -> None:
        self.settings, self.listeners, self.started = settings, listeners, time.monotonic()
        self.out, self._is_finetune = Path(settings.out or ""), isinstance(settings, Finetune)
        goes_on = run_record.has_saved(self.out) and not (settings.overwrite or settings.dry_run)
        self.record = run_record.read(self.out) if goes_on else None
        self.inputs = Inputs(settings, columns, self.record)
        trackers.check_installed(settings.track)
        self.machine = setup.machine_for(settings)
        self.processes = self.machine.processes
        self._may_round = settings.precision == "auto"  # a user who names a precision gets it
        self.has_start = True  # or else it goes on from a checkpoint alone

    def starting_weights(self, model: str) -> str:
        """A run that trains all weights can go on from a checkpoint, without the model that it started from."""
        is_gone = not os.path.exists(model) and not hub.REPO_ID.fullmatch(model)
        is_checkpoint = Path(model).resolve().parent == (self.out / "checkpoints").resolve()
        may_go_on = (is_gone or is_checkpoint) and not self.settings.overwrite
        checkpoint = newest_verified(self.out) if may_go_on else None
        self.has_start = not checkpoint
        return str(checkpoint or model)

    @property
    def revision(self) -> str | None:
        """A run goes on with the commit that it began with, wherever its branch has moved since."""
        settings, record = self.settings, self.record
        is_same = record and all(record.settings.get(name) == vars(settings)[name] for name in ("model", "revision"))
        return (record and is_same and record.chosen.get("commit")) or settings.revision

    def accept(self, spec: Spec, start: Pretrained | None) -> None:
        """Takes the model's shape, and the model to start from."""
        spec.check_trainable()
        self.machine = setup.fitted_to(self.machine, self.settings, spec)
        if self.settings.overwrite:
            data = [path for source in self.inputs.sources + self.inputs.eval_sources for path in source.files]
            overwrite.check_spares(self.out, [*data, *([start.folder, start.base_folder] if start else [])])

    def check_could_fit(self, model: Decoder, length: int) -> None:
        """Refuses a hopeless model before its weights are downloaded, or hours go into preparing its data."""
        free = machines.free_memory(self.machine.device)
        estimate = setup.estimate_for(self.settings, self.machine, model, length, free)
        memory.check_fits(estimate, length, length, free, could_freeze=False)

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
            self.folder = processes.main_first(lambda: RunFolder(path, command, asked, processes, overwrites))
            if repository:
                processes.on_main(lambda: upload.check(repository, settings.public, result_kind))
            yield self.folder
            processes.barrier()  # the folder stays, and stays locked, until every rank is done with it
        if repository and processes.is_main:
            upload.push(self.folder.final, repository, settings.public)

    def settle(self, settings: Training, identity: dict[str, Any]) -> None:
        """Takes the settings with nothing left open. A stored run must have had those, and this further identity."""
        precision: Any = self.machine.precision
        self.settings = dataclasses.replace(settings, precision=precision)
        self.step_size = self.folder.step_size(settings.batch_size * settings.grad_accum)
        identity = run_record.identity_in(vars(self.settings)) | {"step_size": self.step_size} | identity
        self.folder.expect(identity, settings.extend, settings.allow_new_data)

    def train(self, job: Job) -> None:
        settings, folder, plan = self.settings, self.folder, self._plan(job)
        start = job.blueprint.start if self.has_start else None
        if start:
            folder.chosen["commit"] = start.commit
        if folder.stored and start:
            folder.expect({"content.model": start.content()})
        if job.objective.teacher and not settings.dry_run:
            folder.expect({"content.teacher": job.objective.teacher.content})
        if not self.inputs.were_found:
            console.note("the run has stored its data, so its sources are not looked at")
        folder.claim([*job.objective.files, *job.files])
        folder.check_has_steps_for_new_data(plan.steps)
        folder.expect_code(job.objective.codes, plan.steps)
        if self._is_planned and folder.is_finished(plan.steps):
            console.say(f"This run has finished: its result is {folder.final}. --extend allows a greater length.")
            return results.repeat_problems(folder)
        if job.objective.name == "classify" and self.inputs.were_found and self.inputs.benchmark_sources:
            raise UserError("a classifier gives no probability to a text. Take the benchmark out of --eval-data.")
        self._benchmarks = Benchmarks(self.inputs, folder.path, job.blueprint.tokenizer, self._seq_len)
        estimate, pass_tokens, shares_prefixes = self._audit(job, plan if self._is_planned else None)
        if settings.dry_run:
            return None
        if not folder.stored and start:  # only now, because it downloads the weights
            folder.expect({"content.model": start.content()})
        with memory.explaining_a_full_gpu(self._seq_len, pass_tokens, estimate.recompute):
            return self._run(job, plan, estimate, pass_tokens, shares_prefixes)

    @property
    def _seq_len(self) -> int:
        assert self.settings.seq_len
        return self.settings.seq_len

    @property
    def _is_planned(self) -> bool:
        return not self.settings.minutes or "throughput" in self.folder.chosen

    def _plan(self, job: Job) -> Plan:
        settings, folder, loader = self.settings, self.folder, job.data.loader
        steps, tokens = settings.steps, float(settings.tokens or 0)
        if settings.minutes and (measured := folder.chosen.get("throughput")):
            tokens = Throughput(**measured).tokens_in(60 * settings.minutes)
            planned = (folder.stored.steps or 0) * self.step_size * float(loader.mean_length) if folder.stored else 0
            if tokens > (most := max(job.most_tokens, planned)):
                tokens = most
                console.note("the run ends early, as more epochs would only memorize this text. --epochs has no limit")
        elif settings.minutes and folder.stored:
            raise UserError(f"the run in {folder.path} was not planned by time. Extend it with --steps or --tokens.")
        if folder.stored and "new_data_from" in folder.chosen and not settings.extend:
            steps, tokens = folder.stored.steps, 0  # other data must not move the schedule
        examples = count_examples(loader, self.step_size, steps, tokens, settings.epochs)
        schedule = settings.lr or 0.0, settings.schedule, settings.warmup, settings.eval_every
        scoring_cost = job.objective.scoring_cost(job.blueprint.meta_model, self.machine)
        plan = make_plan(loader, examples, self.step_size, *schedule, scoring_cost)
        least = min(job.objective.least_warmup, 2 * plan.steps // 3) if 0 < settings.warmup < 1 else 0
        return dataclasses.replace(plan, warmup=max(plan.warmup, least), log_every=settings.log_every)

    def _describe_plan(self, job: Job, plan: Plan | None) -> dict[str, str]:
        rows = audit.describe_plan(job.data.loader, plan, job.objective.unit, self.settings.optimizer)
        if plan and (found := self._regularization(job, plan)):
            rows["Optimizer"] += ", weight decay {weight_decay:g}, dropout {dropout:g}".format(**found)
        return rows

    def _regularization(self, job: Job, plan: Plan) -> dict[str, Any]:
        """A run keeps its own, until it is extended."""
        stored = self.folder.stored
        if stored and stored.steps == plan.steps and "regularization" in stored.chosen:
            return stored.chosen["regularization"]
        return job.regularization(plan) if job.regularization else {}

    def _first_steps(self, job: Job, per_step: int, plan: Plan | None) -> list[list[Group]]:
        """Of one process, by which it is judged how much rows share."""
        per_step = min(per_step, 4 * _SAMPLED_FOR_SHARING)
        examples = math.ceil(plan.examples / self.processes.size) if plan else _SAMPLED_FOR_SHARING + per_step
        firsts = range(0, min(_SAMPLED_FOR_SHARING, examples), per_step)
        return [list(map(job.data.loader.at, range(first, min(first + per_step, examples)))) for first in firsts]

    def _audit(self, job: Job, plan: Plan | None) -> tuple[MemoryEstimate, int, bool]:
        """Says what will be trained, and refuses what cannot be. Returns how memory is used, the tokens of a
        micro-batch, and whether rows share their prefixes."""
        settings, folder, machine, objective = self.settings, self.folder, self.machine, job.objective
        model, loader, length = job.blueprint.meta_model, job.data.loader, self._seq_len
        shares = setup.shares_prefixes(settings, machine, model, length)
        examples, free = math.ceil(self.step_size / self.processes.size), machines.free_memory(machine.device)
        shape = StepShape(
            examples=examples * objective.groups_per_example, max_length=length, uniform=not self._is_finetune
        )
        extra_bytes = objective.extra_bytes(model, examples, float(loader.mean_length))
        estimate = setup.estimate_for(settings, machine, model, length, free, shape, extra_bytes)
        if any(self.processes.gather(estimate.recompute)) and not settings.recompute:
            console.note("memory is short, so each block is run again in the backward pass, as --recompute does")
            estimate = dataclasses.replace(estimate, recompute=True)
        if folder.chosen.get("device", machine.device.type) != machine.device.type:
            folder.chosen.pop("pass_tokens", None)  # a GPU's micro-batch is no size for a CPU
        folder.chosen["device"] = machine.device.type
        sample = self._first_steps(job, shape.examples, plan) if shares and not objective.new_tokens else []
        share = setup.computed_share(sample) if sample else 1
        usual = setup.pass_tokens_for(estimate, shape, objective, float(loader.mean_length), free, share)
        pass_tokens = folder.choose("pass_tokens", usual, settings.pass_tokens)
        largest = max(pass_tokens, objective.rows_per_group * length)
        estimate, self._spare_tokens = estimate.using_spare_memory(largest, free), estimate.spare_tokens(largest, free)
        if machine.precision == "fp8":
            fp8.check_fits(model)
        audit.show_tally(job.data.tally)
        rows = (
            job.data.description | audit.describe_sizes(model, loader, objective.unit) | self._describe_plan(job, plan)
        )
        rows |= audit.describe_sharing(sample, pass_tokens, share) if sample else {}
        console.table(rows | audit.describe_machine(estimate, largest, free))
        if settings.dry_run:
            audit.show_details(loader, job.data.lengths, objective, job.blueprint.tokenizer)
        memory.check_fits(estimate, length, largest, free, could_freeze=self._is_finetune and not estimate.frozen)
        return estimate, pass_tokens, shares

    def _store_data(self, job: Job) -> None:
        folder, blueprint, data = self.folder, job.blueprint, job.data
        data.store(folder.path)
        self._benchmarks.store(folder.path)
        if not folder.stored or folder.has_new_data or not (folder.path / stored_rows.EXPORT_ROWS.name).exists():
            training = calibration.sample(data.training_rows(), blueprint.spec.max_length)
            checked = (job.objective.checked_row(example) for part in data.loader.held_out for example in part)
            stored_rows.write_export_rows(folder.path, training, checked, blueprint.tokenizer)

    def _build(
        self, job: Job, plan: Plan, estimate: MemoryEstimate, pass_tokens: int, shares_prefixes: bool
    ) -> tuple[Trainer, FolderWriter, int8_base.Int8Base]:
        """The model and the optimizer, with the plan's regularization."""
        folder, machine, regularization = self.folder, estimate.machine, self._regularization(job, plan)
        settings = dataclasses.replace(self.settings, **regularization)
        is_int4 = estimate.base_precision == "int4"
        saved = saved_adapter(folder.path, folder.final) if folder.stored and is_int4 else None
        blueprint = job.blueprint.with_fitted_base(settings, machine, saved, job.data.training_rows())
        if regularization:
            folder.chosen["regularization"], spec = regularization, blueprint.spec
            spec = dataclasses.replace(spec, config=spec.config.with_dropout(regularization["dropout"]))
            blueprint = dataclasses.replace(blueprint, spec=spec)
        model = blueprint.build(settings, machine)
        base = self._int8_base(job, plan, model, lambda: blueprint.build(settings, machine))
        model.recompute = estimate.recompute
        writer = blueprint.writer(model, setup.storage_for(settings, machine).dtype)
        config = setup.optimizer_config(settings)
        trainer = Trainer(model, job.objective, machine, pass_tokens, config, estimate.step, shares_prefixes)
        trainer.kept_tokens, trainer.scratch = self._spare_tokens, str(folder.path)
        blueprint.fill(trainer, settings.seed)
        if not folder.stored:
            job.objective.initialize(trainer, job.data.loader)
        return trainer, writer, base

    def _run(self, job: Job, plan: Plan, estimate: MemoryEstimate, pass_tokens: int, shares_prefixes: bool) -> None:
        folder, machine, objective, loader = self.folder, estimate.machine, job.objective, job.data.loader
        if teacher := objective.teacher:
            trained = loader.distinct(max(plan.examples, SAMPLE_EXAMPLES) if self._is_planned else 1 << 50)
            taught = [*trained, *loader.held_out_examples()]
            self.processes.main_first(lambda: teacher.score(folder.path / "data", taught, machine))
        if machine.shards or not self.processes.is_main:
            job = dataclasses.replace(job, sample=None)
        trainer, writer, base = self._build(job, plan, estimate, pass_tokens, shares_prefixes)
        if not self._is_planned:
            plan = self._timed_plan(job, trainer, plan)
            if self._regularization(job, plan) != folder.chosen.get("regularization", {}):
                del trainer, writer, base
                trainer, writer, base = self._build(job, plan, estimate, pass_tokens, shares_prefixes)
        settings = dataclasses.replace(self.settings, **self._regularization(job, plan))
        if self.inputs.were_found:
            folder.chosen["inputs"] = self.inputs.as_json()
        record = folder.begin(plan.steps, vars(settings))
        self.processes.on_main(lambda: self._store_data(job))
        examples = max(plan.examples, SAMPLE_EXAMPLES)
        objective.begin(trainer, RunInfo(folder.path, record.origin or "", loader, examples, self.has_start))
        checkpoints = Checkpoints(folder.path, trainer, writer, settings.keep, record)
        checkpoints.resume()
        if folder.stored and not trainer.state.step:  # every checkpoint is lost
            objective.initialize(trainer, loader)
        if job.sample and self._is_finetune and not trainer.state.step:
            console.say(f"\nBefore training:\n{job.sample(trainer.model)}\n")
        used = {name: vars(settings)[name] for name in settings.flags()}
        used |= {"pass_tokens": pass_tokens, "recompute": estimate.recompute, "eval_every": plan.eval_every}
        used |= {"base_precision": "int8"} if base.is_on else {}
        alarm = self._loop(job, plan, checkpoints, used, lambda: base.restore(trainer))
        results.finish(folder, job, plan, checkpoints, used, alarm, keeps_best=self._is_finetune)

    def _int8_base(self, job: Job, plan: Plan, model: Decoder, build: Callable[[], Decoder]) -> int8_base.Int8Base:
        """A run goes on as it began, if its processor allows."""
        folder, loader, objective = self.folder, job.data.loader, job.objective
        base = int8_base.Int8Base(model, build, objective.exact_blocks)
        if not objective.suits_int8 or not int8_base.is_quicker(self.settings, self.machine, model):
            return base
        is_long = not self._is_planned or int8_base.repays(plan.examples * float(loader.mean_length))
        if not folder.stored and self._may_round and is_long:
            base.round_if_harmless(job.data.training_rows())
            folder.choose("int8_base", base.is_on)
        if not folder.chosen.get("int8_base"):
            base.restore()
        elif not base.is_on:
            base.round()
        if base.is_on:
            console.say("Training on an int8 base, for speed. Only the last score is on the base as it is stored.")
        return base

    def _timed_plan(self, job: Job, trainer: Trainer, provisional: Plan) -> Plan:
        budget = 60 * (self.settings.minutes or 0)
        measured = loop.measure_throughput(trainer, job.objective, job.data.loader, provisional, budget, self.started)
        measured = measured._replace(overhead=measured.overhead + job.concluding_share * budget)
        self.folder.choose("throughput", measured._asdict())
        plan = self._plan(job)
        if measured.overhead > budget * (1 - measured.least_share):
            console.note(f"starting took {measured.overhead:.0f} s, so the run will take longer than --minutes")
        console.table(self._describe_plan(job, plan))
        return plan

    def _loop(
        self, job: Job, plan: Plan, checkpoints: Checkpoints, used: dict[str, Any], at_end: Callable[[], None]
    ) -> Alarm:
        settings, trainer, state = self.settings, checkpoints.trainer, checkpoints.trainer.state
        out = self.out if self.processes.is_main else None
        name = files.fingerprint([checkpoints.record.origin, str(self.out.resolve())])[:16]
        deadline = settings.stop_after_minutes and self.started + 60 * settings.stop_after_minutes
        job.objective.resume(out, state.step)
        alarm = Alarm(job, trainer, keeps_best=self._is_finetune)
        alarm.begin(self.out)
        if state.step <= max(checkpoints.record.chosen.get(f"new_{what}_from", -1) for what in ("data", "code")):
            state.forget_losses()
        with contextlib.ExitStack() as stack:
            tracking = trackers.Trackers(settings.track if out else (), self.out, name, used, state.step)
            stack.callback(tracking.close)
            held_out = sum(part.count for part in job.data.loader.held_out)
            report = Report(out, state, plan.steps, job.objective.score, held_out, [tracking, *self.listeners])
            stack.callback(report.bar.close)
            stop = stack.enter_context(StopRequests(deadline).listening())
            monitor = Monitor(checkpoints, stop, settings.save_every, settings.save_minutes, settings.overwrite)
            loop.train(trainer, job.objective, job.data.loader, plan, monitor, report, alarm, self._benchmarks, at_end)
        at_end()  # if no step was left
        return alarm
