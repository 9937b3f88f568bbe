"""Group relative policy optimisation (Shao et al., 2024), with one update for each sample.

The sampling policy is then the trained one, so its ratio is 1 and nothing is clipped. What is left is each token's
log-probability times its completion's advantage, as a mean over all tokens that the step sampled.
"""

import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanotrain.common import UserError, console, files
from nanotrain.config.defaults import DataSize
from nanotrain.config.settings import REWARDS, Finetune
from nanotrain.data import Example, Group, Source, Tally, Tokenizer
from nanotrain.data.chat.fields import Columns
from nanotrain.data.datasets.dataset import Dataset
from nanotrain.data.datasets.encoder import RowEncoder
from nanotrain.data.datasets.prompt_rows import Prompt, encode_prompts
from nanotrain.inference import generator, sampling
from nanotrain.model import Decoder
from nanotrain.model.layers import TokenTable
from nanotrain.ops import Batch
from nanotrain.train.objectives import rewards
from nanotrain.train.objectives.custom import UserCodeError
from nanotrain.train.objectives.objective import Functions, Objective, Problem, Reference, RunInfo
from nanotrain.train.objectives.rewards import Completion
from nanotrain.train.state import Metrics, State, finite_or_none
from nanotrain.train.trainer import StepBatch, Trainer

COMPLETIONS = "completions.jsonl"
_MOST_STEPS_WITHOUT_SIGNAL = 10
_LEAST_SPREAD = 1e-4  # added to a group's, as in TRL
_SCORED_AT_ONCE = 256  # held-out prompts


class Rollout(NamedTuple):
    completions: list[Completion]  # this rank's, a group after another
    rewards: np.ndarray  # (completions, functions), NaN where one does not apply


class _Outcomes(NamedTuple):
    """Of all ranks' completions."""

    rewards: np.ndarray  # as in a Rollout
    lengths: np.ndarray
    is_cut: np.ndarray


def advantages(totals: np.ndarray) -> np.ndarray:
    """Within one group. A completion to which no reward applies has none, and is not compared with."""
    scored = totals[~np.isnan(totals)]
    if len(scored) < 2 or scored.min() == scored.max():
        return np.zeros(len(totals))
    return np.nan_to_num((totals - scored.mean()) / (scored.std(ddof=1) + _LEAST_SPREAD))


def _row(completion: Completion) -> Example:
    ids = np.concatenate([completion.prompt_tokens, np.array(completion.tokens, np.uint32)])
    return Example(ids, np.arange(len(ids)) >= len(completion.prompt_tokens))


def _prompt_tokens(example: Group) -> np.ndarray:
    return example.rows[0].tokens[:-1]


def _step_of(line: bytes) -> float:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else np.inf
    return np.inf


def _why_no_signal(metrics: Metrics) -> str:
    if np.isnan(metrics["reward"]):
        return "no reward applies to the completions. Check why the rewards return None"
    cut = f", and {metrics['cut_off']:.0%} are cut off by --max-new-tokens" if metrics["cut_off"] > 0.5 else ""
    return (
        f"all completions of a prompt get the same reward, now {metrics['reward']:.3g} on average{cut}. Unless the "
        "task is learned, give partial credit, raise --temperature or --group-size, or fine-tune on examples first"
    )


class GRPO(Objective):
    """Advantages are known beforehand, so each completion is a Group by itself, and micro-batches may part them."""

    name = "grpo"
    flags: ClassVar = {"reward": (), "group_size": 8, "max_new_tokens": 200, "temperature": 1.0, "kl_weight": 0.0}
    rates = 5e-4, 5e-6
    files = (COMPLETIONS,)
    unit = "prompts"
    score, is_higher_better = "reward", True
    meaning = "Held-out rewards are those of greedy answers."
    is_on_policy = has_values = True

    def __init__(self, settings: Finetune, functions: Functions) -> None:
        super().__init__(settings)
        assert settings.group_size and settings.max_new_tokens and settings.temperature
        self.groups_per_example, self.new_tokens = settings.group_size, settings.max_new_tokens
        self.temperature, self.kl_weight = settings.temperature, settings.kl_weight or 0.0
        self.functions = rewards.load(settings.reward, functions)
        self.reads_other_columns = not all(reward.is_built_in for reward in self.functions)
        self.identity = {"reward_names": [reward.name for reward in self.functions]}
        self.codes = [reward.code for reward in self.functions]
        self.latest = Rollout([], np.empty((0, len(self.functions))))  # of the last step
        self._log: Path | None = None
        self._steps_without_signal, self._had_signal = 0, False

    @classmethod
    def is_asked_for(cls, settings: Finetune, sources: Sequence[Source], columns: Columns) -> bool:
        return bool(settings.reward)

    @classmethod
    def check(cls, settings: Finetune) -> None:
        if not settings.reward:
            raise UserError(f"--objective grpo needs a --reward: {REWARDS}.")
        super().check(settings)

    @classmethod
    def flag_defaults(cls, seq_len: int) -> Mapping[str, Any]:
        return cls.flags | {"max_new_tokens": min(cls.flags["max_new_tokens"], seq_len // 2)}

    def read(self, encoder: RowEncoder, source: Source, tally: Tally) -> Dataset:
        ids_of = functools.partial(generator.prompt_ids, encoder.tokenizer, encoder.template)
        dataset = encode_prompts(encoder, source, tally, ids_of, self.new_tokens)
        for reward in self.functions:
            dataset.unused -= rewards.columns_read(reward, dataset.details, source.name, tally)
        return dataset

    def fit(self, datasets: Sequence[Dataset], size: DataSize, tokenizer: Tokenizer, stop: list[int]) -> None:
        columns = rewards.columns_of(Prompt(*details) for dataset in datasets for details in dataset.details)
        self.functions = [rewards.for_rows(reward, columns) for reward in self.functions]
        self.tokenizer, self.stop, self._special = tokenizer, stop, set(tokenizer.special.values())

    def describe(self) -> dict[str, str]:
        completions = f"{self.groups_per_example} completions of up to {self.new_tokens:,} tokens"
        kl = f", KL weight {self.kl_weight:g}" if self.kl_weight else ""
        return {
            "Objective": f"GRPO on {completions} for each prompt, at temperature {self.temperature:g}{kl}",
            "Reward": " + ".join(reward.name for reward in self.functions),
        }

    def shown(self, example: Group) -> dict[str, Example]:
        reference, tokens = Prompt(*example.details).reference, _prompt_tokens(example)
        answer = "" if reference is None else f"whose own answer is {reference!r:.200}, and "
        return {f"{answer}from which the model goes on": Example(tokens, np.zeros(len(tokens), bool))}

    def checked_row(self, example: Group) -> Example:
        """It has no answer, so its prompt is scored."""
        return Example(tokens := _prompt_tokens(example), np.ones(len(tokens), bool))

    def extra_bytes(self, model: Decoder, examples: int, mean_length: float) -> int:
        cache = sampling.cache_bytes(model, examples, self.groups_per_example, mean_length, self.new_tokens)
        return cache + (Reference.bytes_for(model) if self.kl_weight else 0)

    def begin(self, trainer: Trainer, run: RunInfo | None) -> None:
        self._reference = Reference(trainer, run) if self.kl_weight else None

    def _rewarded(self, trainer: Trainer, completions: list[Completion]) -> tuple[np.ndarray, _Outcomes]:
        """This rank's rewards, and all ranks' outcomes. If a reward fails on one rank, all of them raise."""
        own = np.empty((0, len(self.functions)))
        found: dict[str, Any] = {}
        try:
            own = rewards.of_completions(self.functions, completions)
            found["rows"] = [[*row, len(c.tokens), c.is_cut] for row, c in zip(own.tolist(), completions, strict=True)]
        except UserCodeError as error:
            if trainer.processes.size == 1:
                raise
            found["error"] = str(error)
        every = trainer.processes.gather_json(found)
        if errors := [part["error"] for part in every if "error" in part]:
            raise UserCodeError(errors[0])
        table = np.array([row for part in every for row in part["rows"]], float).reshape(-1, len(self.functions) + 2)
        return own, _Outcomes(rewards=table[:, :-2], lengths=table[:, -2], is_cut=table[:, -1])

    def _statistics(self, outcomes: _Outcomes) -> Metrics:
        columns = {"reward": rewards.totals(outcomes.rewards)}
        if len(self.functions) > 1:
            for index, reward in enumerate(self.functions):
                columns[f"reward_{reward.name}"] = outcomes.rewards[:, index]
        found = {}
        for name, column in columns.items():
            values = column[~np.isnan(column)]
            found[name] = float(values.mean()) if len(values) else np.nan
            found[f"{name}_std"] = float(values.std(ddof=1)) if len(values) > 1 else np.nan
        return found | {"completion_length": float(outcomes.lengths.mean()), "cut_off": float(outcomes.is_cut.mean())}

    def _generate(
        self, trainer: Trainer, examples: Sequence[Group], draws: Sequence[np.ndarray] | None
    ) -> list[Completion]:
        """Greedily, where there are no `draws`."""
        trainer.release_graphs(only_if_short=True)
        tokenizer, ids = self.tokenizer, [_prompt_tokens(example).tolist() for example in examples]
        groups = sampling.sample(
            trainer.model, tokenizer.size, ids, self.new_tokens, self.stop, self.temperature, draws
        )
        completions = []
        for example, asked, group in zip(examples, ids, groups, strict=True):
            prompt = Prompt(*example.details)
            for tokens in group:
                is_cut = tokens[-1] not in self.stop
                written = tokens if is_cut else tokens[:-1]
                text = "".join(tokenizer.decode_stream(asked, (id_ for id_ in written if id_ not in self._special)))
                whole = "".join(generator.shown(tokenizer, asked, written))
                completions.append(Completion(prompt, _prompt_tokens(example), tokens, text, is_cut, whole))
        return completions

    def prepare(self, trainer: Trainer, examples: Sequence[Group]) -> StepBatch:
        """A completion that has nothing to teach is not computed, but its tokens count in the mean."""
        size, seed, places = self.groups_per_example, self.settings.seed, trainer.processes.own(len(examples))
        generators = (np.random.default_rng([seed, trainer.state.step, place]) for place in places)
        draws = [generator.random((size, self.new_tokens)) for generator in generators]
        completions = self._generate(trainer, trainer.processes.share(examples), draws)
        own, outcomes = self._rewarded(trainer, completions)
        self.latest = Rollout(completions, own)
        own_advantages = [value for totals in rewards.totals(own).reshape(-1, size) for value in advantages(totals)]
        rows, references = list(map(_row, completions)), [list[np.ndarray]()] * len(completions)
        if self._reference:
            with self._reference:
                references = [[values.numpy()] for values in trainer.log_probs(rows, self.temperature)]
        groups = [
            Group([row], row.targets, [advantage], reference, has_gradient=bool(advantage or self.kl_weight))
            for row, advantage, reference in zip(rows, own_advantages, references, strict=True)
        ]
        useless = [not advantages(totals).any() for totals in rewards.totals(outcomes.rewards).reshape(-1, size)]
        metrics = self._statistics(outcomes) | {"useless_groups": float(np.mean(useless))}
        return trainer.prepare(groups)._replace(metrics=metrics)

    def evaluate(self, trainer: Trainer, examples: Sequence[Group]) -> Metrics:
        """Of greedy answers, which are what `generate` gives."""
        parts, size = [], _SCORED_AT_ONCE * trainer.processes.size
        for first in range(0, len(examples), size):
            own = trainer.processes.share(examples[first : first + size])
            parts.append(self._rewarded(trainer, self._generate(trainer, own, None))[1])
        joined = _Outcomes(*map(np.concatenate, zip(*parts, strict=True)))
        return {name: value for name, value in self._statistics(joined).items() if not name.endswith("_std")}

    def sums(self, head: TokenTable, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        assert batch.values is not None
        advantage_by_row, reference, _ = batch.values
        targets, filler_row = batch.targets, len(advantage_by_row) - 1
        row, target = targets.uses
        advantage = advantage_by_row[row.clamp(max=filler_row)]  # for each use
        if not self.kl_weight:
            weights = torch.zeros_like(targets.counts).index_add(0, target, advantage)
            weighted, _ = head.loss(hidden, targets.tokens, weights, self.temperature)
            return {"loss": weighted - weighted.detach() - advantage.sum()}  # its gradient, and the ratio's value
        is_real = row < filler_row
        log_probs = head.log_probs(hidden, targets.tokens, self.temperature).index_select(0, target)
        ratio = (log_probs - log_probs.detach()).exp()  # 1, with the gradient that makes the estimate's unbiased
        gap = torch.where(is_real, reference - log_probs, 0)
        kl = (gap.exp() - gap - 1) * ratio
        return {"loss": (self.kl_weight * kl - advantage * ratio).sum(), "kl": kl.sum()}

    def resume(self, folder: Path | None, step: int) -> None:
        self._had_signal = step > 0  # for all that is known of earlier steps
        if folder:
            self._log = folder / COMPLETIONS
            lines = self._log.read_bytes().splitlines(keepends=True) if self._log.is_file() else []
            with files.atomic(self._log) as partial:  # steps after the checkpoint come again
                partial.write_bytes(b"".join(line for line in lines if _step_of(line) <= step))

    def _log_best_and_worst(self, file: Path, step: int) -> None:
        """Of the step's first prompt."""
        completions, values = self.latest
        totals = rewards.totals(values[: self.groups_per_example])
        ranked = np.argsort(-np.nan_to_num(totals, nan=-np.inf), kind="stable").tolist()
        with file.open("a", encoding="ascii", newline="\n") as lines:
            for index in ranked[:1] + ranked[-1:]:
                prompt, _, _, text, is_cut, _ = completions[index]
                line = {"step": step, "prompt": prompt.given, "completion": text, "cut_off": is_cut}
                own = finite_or_none(dict(zip(self.identity["reward_names"], values[index].tolist(), strict=True)))
                print(json.dumps(line | {"rewards": own}, default=str), file=lines)

    def after_step(self, state: State, metrics: Metrics) -> None:
        if self._log:
            self._log_best_and_worst(self._log, state.step)
        has_signal = metrics["useless_groups"] < 1
        self._had_signal |= has_signal
        self._steps_without_signal = 0 if has_signal else self._steps_without_signal + 1
        if self._steps_without_signal == _MOST_STEPS_WITHOUT_SIGNAL:
            reason = _why_no_signal(metrics)
            console.say(f"warning: for {_MOST_STEPS_WITHOUT_SIGNAL} steps, no group has had any signal: {reason}.")

    def problems(self, state: State) -> list[Problem]:
        text = "no group ever had any signal, so nothing was learned: the task is too hard, or is solved"
        is_long = state.step >= _MOST_STEPS_WITHOUT_SIGNAL  # in a trial of a few steps, it may be chance
        return [] if self._had_signal else [Problem(f"{text}. See what the model writes in {COMPLETIONS}.", is_long)]
