"""LoRA, and the other changes that an adapter brings, put on a frozen decoder from outside by swapping its modules."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from nanotrain import ops
from nanotrain.model.decoder import Decoder
from nanotrain.model.layers import Dropout, Linear, TokenTable
from nanotrain.ops import DropoutSeed, LoraFactors, TrainedRows, reference


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str  # the projection's, in files
    linear: str  # our module, which fuses it with others
    rows: slice  # its outputs among those
    rank: int
    scale: float


class Adapter(nn.Module):
    """The fp32 factors for one of the projections that a Linear fuses. As in peft, each has its own dropout mask."""

    def __init__(self, target: Target, inputs: int, dropout: float, generator: torch.Generator) -> None:
        super().__init__()
        self.name, self.rows, self.scale = target.name, target.rows, target.scale
        self.dropout = Dropout(dropout, self.name)
        bound = 1 / math.sqrt(inputs)  # peft's initialisation
        self.a = nn.Parameter(torch.empty(target.rank, inputs).uniform_(-bound, bound, generator=generator))
        self.b = nn.Parameter(torch.zeros(self.rows.stop - self.rows.start, target.rank))

    def factors(self, seed: DropoutSeed | None) -> LoraFactors:
        return LoraFactors(self.a, self.b, self.rows.start, self.scale, self.dropout.rate, self.dropout.own_seed(seed))


class LoraLinear(Linear):
    def __init__(self, base: Linear) -> None:
        nn.Module.__init__(self)
        self.widths, self.weight, self.bias = base.widths, base.weight, base.bias
        self.adapters: Any = base.adapters if isinstance(base, LoraLinear) else nn.ModuleList()

    def lora_factors(self, seed: DropoutSeed | None) -> Sequence[LoraFactors]:
        return [adapter.factors(seed) for adapter in self.adapters]

    def merged_weight(self) -> Tensor:
        weight = self.weight.to(torch.float32, copy=True)
        for adapter in self.adapters:
            weight[adapter.rows].addmm_(adapter.b, adapter.a, alpha=adapter.scale)
        return weight


class PartlyTrainedTable(TokenTable):
    """A frozen embedding or head in which the rows of a few tokens are trained."""

    def __init__(self, base: TokenTable, ids: Sequence[int]) -> None:
        nn.Module.__init__(self)
        self.weight, self.bias, self.cap, self.int8_uses = base.weight, base.bias, base.cap, base.int8_uses
        self.ids = nn.Buffer(torch.tensor(ids, device=base.weight.device))
        self.values = nn.Parameter(base.weight[self.ids].float())
        self.places = nn.Buffer(self.ids.new_full([len(base.weight)], -1))  # of each token among the ids
        self.places[self.ids] = torch.arange(len(ids), device=self.ids.device)

    def trained_rows(self) -> TrainedRows:
        return TrainedRows(self.ids, self.values)

    def embed(self, tokens: Tensor) -> Tensor:
        places = self.places[tokens]
        return torch.where(places[:, None] >= 0, ops.embed(self.values, places.clamp(min=0)), super().embed(tokens))

    def logits(self, hidden: Tensor, may_round: bool = False, only: Tensor | None = None) -> Tensor:
        trained = hidden.float() @ self.values.T + (0 if self.bias is None else self.bias[self.ids])
        return super().logits(hidden, may_round, only).index_copy(1, self.ids, reference.soft_cap(trained, self.cap))

    def merged_weight(self) -> Tensor:
        return self.weight.float().index_copy(0, self.ids, self.values)


def add_adapters(model: Decoder, targets: Sequence[Target], dropout: float, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    for target in targets:
        linear = model.get_submodule(target.linear)
        assert isinstance(linear, Linear)
        if not isinstance(linear, LoraLinear):
            linear = LoraLinear(linear)
            model.set_submodule(target.linear, linear)
        linear.adapters.append(Adapter(target, linear.weight.shape[1], dropout, generator).to(model.device))


def set_dropout(model: Decoder, rate: float) -> None:
    for module in model.modules():
        if isinstance(module, Adapter):
            module.dropout.rate = rate


def train_rows(model: Decoder, rows: Mapping[str, Sequence[int]]) -> None:
    """`rows` holds token ids for "embedding" and "head". A row that is trained already keeps its values."""
    for name, ids in rows.items():
        old = getattr(model, name)
        table = PartlyTrainedTable(old, ids)
        if isinstance(old, PartlyTrainedTable):
            table.values.data.copy_(old.merged_weight()[table.ids])
        setattr(model, name, table)


def train_whole(model: Decoder, modules: Sequence[str]) -> None:
    """All weights of these modules are trained, in fp32."""
    for module in map(model.get_submodule, modules):
        for name, values in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(values.detach().float()))


@torch.no_grad()
def merge(model: Decoder, dtype: torch.dtype) -> None:
    """Leaves a plain decoder. Each sum is taken in fp32 and rounded once."""
    for name, module in list(model.named_modules()):
        if isinstance(module, LoraLinear | PartlyTrainedTable):
            plain: Linear | TokenTable
            if isinstance(module, Linear):
                plain = Linear(0, module.widths, False)
            else:
                plain = TokenTable(0, 0, False, module.cap)
            plain.weight = nn.Parameter(module.merged_weight().to(dtype), requires_grad=False)
            plain.bias = module.bias
            model.set_submodule(name, plain)
            del module.weight


def _resized(values: Tensor, size: int) -> Tensor:
    if size <= len(values):
        return values[:size]
    mean = values.mean(0, dtype=torch.float32).to(values.dtype)
    return torch.cat([values, mean.expand(size - len(values), *mean.shape)])


def resize_tables(model: Decoder, vocab_size: int) -> None:
    """New rows are the mean of the old ones, as transformers' resize_token_embeddings makes them."""
    for table in filter(None, (model.embedding, model.head)):
        for name, values in list(table.named_parameters()):
            setattr(table, name, nn.Parameter(_resized(values.detach(), vocab_size), requires_grad=False))
    model.config = replace(model.config, vocab_size=vocab_size)


def untie_head(model: Decoder) -> None:
    """The head becomes a copy of the embedding."""
    model.head = TokenTable(0, 0, False, model.config.logit_cap)
    model.head.weight = nn.Parameter(model.embedding.weight.detach().clone(), requires_grad=False)
    model.head.bias, model.embedding.bias = model.embedding.bias, None
    model.config = replace(model.config, tied=False)
