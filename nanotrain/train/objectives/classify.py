"""One label for each row. The head is fitted to the frozen layers first, and then tuned with them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanotrain.common import UserError, console
from nanotrain.config.defaults import DataSize, scaled_lr
from nanotrain.config.settings import LENGTHS
from nanotrain.data import Example, Group, Loader, Tokenizer, packing
from nanotrain.data.datasets.dataset import Dataset
from nanotrain.formats.hf import classifier
from nanotrain.formats.hf.pretrained import CLASSIFIER_BASE
from nanotrain.model import Decoder
from nanotrain.model.layers import TokenTable
from nanotrain.model.mixers.attention import Attention
from nanotrain.ops import Batch
from nanotrain.train.objectives import sft
from nanotrain.train.objectives.objective import Objective
from nanotrain.train.trainer import Trainer

# internals/defaults.md says how these were found.
PENALTY = 0.03  # on the head's weights, for inputs of length 1
_SHRINK = 0.3  # of the fitted head, which is so sure of its own rows that tuning would learn little from them
_SMOOTHING, _LR = 0.1, 2e-3
_SHARPENING = 1 / 0.3  # a power of a teacher's probabilities, which its own smoothing has spread
_FITTED_TOKENS = 300_000  # times the layers that they pass
_FITTED_ROWS_A_LABEL, _COPIES_OF_NAMES = 10, 2
_PASS_TOKENS, _CALIBRATION_ROWS = 2048, 128
_STRETCH = 30  # of the inputs, so that L-BFGS's first step has a useful size


def logistic_regression(features: Tensor, classes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The weights (count, features) and the bias. Inputs are half whitened, which suits both L-BFGS and the penalty."""
    centred = features - features.mean(0)
    variances, axes = torch.linalg.eigh(centred.T @ centred)
    whitening = axes * (variances.clamp(min=0) + 1e-3 * variances.mean() + 1e-12) ** -0.25
    whitening *= _STRETCH / (centred @ whitening).square().sum(1).mean().sqrt().clamp(min=1e-6)
    inputs = centred @ whitening
    weight, bias = (torch.zeros(count, *shape, requires_grad=True) for shape in (inputs.shape[1:], ()))
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=60, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        penalty = (PENALTY * _STRETCH**2 * weight.square().sum() + PENALTY * bias.square().sum()) / 2
        value = F.cross_entropy(F.linear(inputs, weight, bias), classes) + penalty / len(classes)
        value.backward()
        return value.detach()

    optimizer.step(loss)
    return weight.detach() @ whitening.T, bias.detach()


def _states(model: Decoder, rows: Sequence[Example]) -> tuple[Tensor, Tensor]:
    """For each row, the mean of what the pooling layer reads, and the last hidden state."""
    means, hidden, read = [], [], list[Tensor]()
    with (
        model.blocks[-1].mixer.register_forward_pre_hook(lambda module, inputs: read.append(inputs[0])),
        console.progress("Fitting the head", len(rows), unit=" rows", delay=1) as bar,
    ):
        for part in packing.passes(list(map(Group.of, rows)), _PASS_TOKENS, False):
            batch = packing.collate(part, False).to(model.device)
            hidden.append(model(batch).float().cpu())
            means += [row.mean(0) for row in read.pop().float().cpu().split([group.length for group in part])]
            bar.update(len(part))
    return torch.stack(means), torch.cat(hidden)


class Classify(Objective):
    name = "classify"
    flags: ClassVar = {"classify_layers": None}
    files = (CLASSIFIER_BASE,)
    meaning = "Losses are nats for each row's label."
    teaches_responses = uses_dropout = suits_int8 = True
    exact_blocks = 1  # which pools
    untuned = "The head alone"
    old_rows_for_each = math.inf  # the head is fitted anew
    least_warmup = 10  # a fitted head magnifies the first updates of the layers under it
    least_share = 0.1  # fitting the head is training too
    label_ids: Sequence[int] = ()
    names: Sequence[Example] = ()  # each label, as a row of its own class

    def defaults(self, data: DataSize, width: int, lora: Mapping[str, Any], is_new: bool) -> dict[str, Any]:
        is_open = is_new and not any(getattr(self.settings, name) for name in LENGTHS)
        return {
            "lr": scaled_lr(_LR, width, lora),
            "batch_size": 32 if data.rows >= sft.MANY_ROWS else 16,
            "epochs": sft.lora_epochs(data._replace(is_exact=True)) if is_open else self.settings.epochs,
            "lora_dropout": 0.0,
        }

    def fit(self, datasets: Sequence[Dataset], size: DataSize, tokenizer: Tokenizer, stop: list[int]) -> None:
        known, seen = set(self.label_ids), set[int]()
        for dataset in datasets:
            for row in (dataset.at(index).rows[0] for index in range(len(dataset))):
                if len(answer := row.tokens[row.scored].tolist()) != 1 or answer[0] not in known:
                    label = tokenizer.decode([id_ for id_ in answer if id_ not in stop])
                    raise UserError(
                        f"{dataset.name} has the label {label!r:.100}, which the training rows lacked when the run "
                        "began. Remove its rows, or start a new run with some of them in --data."
                    )
                seen.add(answer[0])
        if missing := [tokenizer.decode([id_]) for id_ in self.label_ids if id_ not in seen]:
            raise UserError(
                f"no row has the label {missing[0]!r}, so the classifier would not know it. Add rows that do, such as "
                "those that --model was trained on."
            )

    @torch.no_grad()
    def initialize(self, trainer: Trainer, loader: Loader) -> None:
        model, processes = trainer.model, trainer.processes
        count = round(_FITTED_TOKENS / (len(model.blocks) - 1) / loader.mean_length)
        count = max(count, _FITTED_ROWS_A_LABEL * len(self.label_ids))
        rows = [example.rows[0] for example in loader.distinct(min(count, loader.epoch))]
        rows += [*self.names] * _COPIES_OF_NAMES
        features, _ = _states(model, rows)
        mean = features.mean(0)
        features -= torch.outer(features @ mean, mean) / (mean @ mean)  # else bf16 would round a large offset
        classes = torch.tensor(np.searchsorted(sorted(self.label_ids), [row.tokens[-1] for row in rows]))
        weight, bias = logistic_regression(features, classes, len(self.label_ids))
        weight -= torch.outer(weight @ mean, mean) / (mean @ mean)
        weight, bias = weight * _SHRINK, bias * _SHRINK

        # With more labels than the values have room for, they get the head's main directions.
        width, mixer, labels = classifier.pooled_width(model), model.blocks[-1].mixer, model.lm_head.trained_rows()
        assert isinstance(mixer, Attention) and labels
        codes = torch.linalg.svd(weight @ features[:4096].T, full_matrices=False).U[:, :width]
        values = mixer.qkv.weight[-mixer.heads.widths[2] :][: codes.shape[1]]
        values.copy_(codes.T @ weight)
        means, hidden = _states(model, rows[:_CALIBRATION_ROWS])
        head, wanted = torch.zeros(len(codes), hidden.shape[1]), means @ weight.T + bias
        head[:, -width:][:, : codes.shape[1]] = codes
        found = hidden @ head.T
        found, centred = found - found.mean(0), wanted - wanted.mean(0)
        head *= (found * centred).sum() / found.square().sum().clamp(min=1e-12)  # the gain of what lies between
        head[:, classifier.CONSTANT] = (wanted - hidden @ head.T).mean(0) / hidden[:, classifier.CONSTANT].mean()
        labels.values.copy_(head)
        for tensor in (values, labels.values):  # ranks may round differently
            tensor.copy_(processes.sum(tensor * processes.is_main))

    def sums(self, head: TokenTable, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Other tokens are ruled out already, so only the labels' rows are computed."""
        labels, targets = head.trained_rows(), batch.targets
        assert labels
        log_probs = (hidden.float() @ labels.values.T).log_softmax(1)
        classes = torch.searchsorted(labels.ids, targets.tokens).clamp(max=len(labels.ids) - 1)  # filler counts 0
        own = log_probs.gather(1, classes[:, None])[:, 0]
        if batch.values:  # the KL divergence from a teacher, as in TokenTable.soft_loss
            ids, probabilities = batch.values.soft_targets.tensor_split(2, dim=1)
            probabilities = F.normalize(probabilities**_SHARPENING, p=1, eps=1e-30)
            theirs = log_probs.gather(1, torch.searchsorted(labels.ids, ids.long()).clamp(max=len(labels.ids) - 1))
            own = own * (ids != targets.tokens[:, None]).all(1)
            own = own + (probabilities * theirs - probabilities.xlogy(probabilities)).sum(1)
        elif torch.is_grad_enabled():
            own = own.lerp(log_probs.mean(1), _SMOOTHING)
        if torch.is_grad_enabled():
            return {"loss": -(own * targets.counts).sum()}
        return {
            "loss": -(own * targets.counts).sum(),
            "accuracy": ((log_probs.argmax(1) == classes) * targets.counts).sum(),
        }
