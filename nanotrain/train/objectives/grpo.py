"""Group relative policy optimisation (Shao et al., 2024), with one update for each sample.

The sampling policy is then the trained one, so its ratio is 1 and nothing is clipped. What is left is each token's
log-probability times its completion's advantage, as a mean over all tokens that the step sampled.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanotrain.common import UserError
from nanotrain.data import Example, Group, Prompt, Tokenizer
from nanotrain.inference import generator, sampling
from nanotrain.model import Decoder
from nanotrain.model.layers import TokenTable
from nanotrain.ops import Batch
from nanotrain.train import rewards
from nanotrain.train.engine import Engine
from nanotrain.train.objectives import Metrics, OnPolicy
from nanotrain.train.rewards import Completion, Reward, RewardError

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


def _row(prompt: Prompt, tokens: Sequence[int]) -> Example:
    ids = np.concatenate([prompt.tokens, np.array(tokens, np.uint32)])
    return Example(ids, np.arange(len(ids)) >= len(prompt.tokens))


class GRPO(OnPolicy):
    """Advantages are known before the passes, so each completion is a Group by itself, and passes may part them."""

    unit = "prompts"
    has_values = True
    uses_dropout = False

    def __init__(
        self,
        functions: Sequence[Reward],
        tokenizer: Tokenizer,
        stop: Sequence[int],
        *,
        group_size: int,
        max_new_tokens: int,
        temperature: float,
        kl_weight: float,
        seed: int,
    ) -> None:
        self.functions, self.tokenizer, self.stop, self.seed = functions, tokenizer, stop, seed
        self._special = set(tokenizer.special.values())
        self.groups_per_example, self.max_new_tokens = group_size, max_new_tokens
        self.temperature, self.kl_weight = temperature, kl_weight
        self.latest = Rollout([], np.empty((0, len(functions))))  # of the last step
        self._start: list[Tensor] = []  # what the trained weights were, for the KL term

    def group(self, example: Prompt) -> Group:
        return Group([_row(example, self.stop[:1])], weight=1)

    def begin(self, engine: Engine, has_start: bool) -> None:
        if self.kl_weight and not has_start:
            raise UserError("--kl-weight compares with the model that the run started from. Give that as --model.")
        self._start = [weight.detach().clone() for weight in engine.trained.values()] if self.kl_weight else []

    def sampling_bytes(self, model: Decoder, examples: int, mean_length: float) -> int:
        cache = sampling.cache_bytes(model, examples, self.groups_per_example, mean_length, self.max_new_tokens)
        return cache + (4 * model.count_parameters()[0] if self.kl_weight else 0)

    def _completions(self, prompts: Sequence[Prompt], groups: list[list[list[int]]]) -> list[Completion]:
        completions = []
        for prompt, group in zip(prompts, groups, strict=True):
            for tokens in group:
                is_cut = tokens[-1] not in self.stop
                asked, written = prompt.tokens.tolist(), tokens if is_cut else tokens[:-1]
                text = "".join(
                    self.tokenizer.decode_stream(asked, (id_ for id_ in written if id_ not in self._special))
                )
                whole = "".join(generator.shown(self.tokenizer, asked, written))
                completions.append(Completion(prompt, tokens, text, is_cut, whole))
        return completions

    def _rewarded(self, engine: Engine, completions: list[Completion]) -> tuple[np.ndarray, _Outcomes]:
        """This rank's rewards, and all ranks' outcomes. If a reward fails on one rank, all of them raise."""
        own = np.empty((0, len(self.functions)))
        found: dict[str, Any] = {}
        try:
            own = rewards.of_completions(self.functions, completions)
            found["rows"] = [[*row, len(c.tokens), c.is_cut] for row, c in zip(own.tolist(), completions, strict=True)]
        except RewardError as error:
            if engine.machine.processes.size == 1:
                raise
            found["error"] = str(error)
        every = engine.machine.processes.gather_json(found)
        if errors := [part["error"] for part in every if "error" in part]:
            raise RewardError(errors[0])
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
        self, engine: Engine, prompts: Sequence[Prompt], draws: Sequence[np.ndarray] | None
    ) -> list[Completion]:
        """Greedily, where there are no `draws`."""
        engine.make_room()
        ids = [prompt.tokens.tolist() for prompt in prompts]
        groups = sampling.sample(
            engine.model, self.tokenizer.size, ids, self.max_new_tokens, self.stop, self.temperature, draws
        )
        return self._completions(prompts, groups)

    def sample(self, engine: Engine, examples: Sequence[Prompt], step: int, first: int) -> tuple[list[Group], Metrics]:
        size = self.groups_per_example
        generators = (np.random.default_rng([self.seed, step, row]) for row in range(first, first + len(examples)))
        draws = [generator.random((size, self.max_new_tokens)) for generator in generators]
        return self.groups_of(engine, self._generate(engine, examples, draws))

    def groups_of(self, engine: Engine, completions: list[Completion]) -> tuple[list[Group], Metrics]:
        """A completion that has nothing to teach takes no pass, but its tokens count in the mean."""
        size = self.groups_per_example
        own, outcomes = self._rewarded(engine, completions)
        self.latest = Rollout(completions, own)
        own_advantages = [value for totals in rewards.totals(own).reshape(-1, size) for value in advantages(totals)]
        rows = [_row(completion.prompt, completion.tokens) for completion in completions]
        references = [[values] for values in self._reference(engine, rows)] if self.kl_weight else [[]] * len(rows)
        groups = [
            Group([row], row.targets, [advantage], reference, has_gradient=bool(advantage or self.kl_weight))
            for row, advantage, reference in zip(rows, own_advantages, references, strict=True)
        ]
        useless = [not advantages(totals).any() for totals in rewards.totals(outcomes.rewards).reshape(-1, size)]
        return groups, self._statistics(outcomes) | {"useless_groups": float(np.mean(useless))}

    @torch.no_grad()
    def _swap_with_start(self, engine: Engine) -> None:
        """In place, because CUDA graphs and the optimizer hold the weights' memory."""
        for weight, other in zip(engine.trained.values(), self._start, strict=True):
            held = weight.clone()
            weight.copy_(other)
            other.copy_(held)

    def _reference(self, engine: Engine, rows: Sequence[Example]) -> list[np.ndarray]:
        self._swap_with_start(engine)
        try:
            return engine.log_probs(rows, self.temperature)
        finally:
            self._swap_with_start(engine)

    def score(self, engine: Engine, examples: Iterable[Prompt]) -> Metrics:
        """Of greedy answers, which are what `generate` gives."""
        prompts, parts = iter(examples), []
        batches = iter(lambda: list(itertools.islice(prompts, _SCORED_AT_ONCE)), [])
        for some in engine.machine.processes.in_lockstep(batches):
            _, outcomes = self._rewarded(engine, self._generate(engine, some, None))
            parts.append(outcomes)
        joined = _Outcomes(*map(np.concatenate, zip(*parts, strict=True)))
        return {name: value for name, value in self._statistics(joined).items() if not name.endswith("_std")}

    def metrics(self, head: TokenTable, hidden: Tensor, batch: Batch, groups: Sequence[Group]) -> dict[str, Tensor]:
        assert batch.values is not None
        advantage_by_row, reference = batch.values
        targets, filler_row = batch.targets, len(advantage_by_row) - 1
        row, target = targets.uses
        advantage = advantage_by_row[row.clamp(max=filler_row)]  # for each use
        if not self.kl_weight:
            weights = torch.zeros_like(targets.counts).index_add(0, target, advantage)
            weighted = head.loss(hidden, targets.tokens, weights, self.temperature)
            return {"loss": weighted - weighted.detach() - advantage.sum()}  # its gradient, and the ratio's value
        is_real = row < filler_row
        log_probs = head.log_probs(hidden, targets.tokens, self.temperature).index_select(0, target)
        ratio = (log_probs - log_probs.detach()).exp()  # 1, with the gradient that makes the estimate's unbiased
        gap = torch.where(is_real, reference - log_probs, 0)
        kl = (gap.exp() - gap - 1) * ratio
        return {"loss": (self.kl_weight * kl - advantage * ratio).sum(), "kl": kl.sum()}
