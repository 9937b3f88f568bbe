"""Changes to a frozen decoder's embedding and head that an adapter may bring with it."""

import dataclasses

import torch
from torch import Tensor, nn

from nanotrain.model.decoder import Decoder
from nanotrain.model.layers import TokenTable


def _resized(values: Tensor, size: int) -> Tensor:
    if size <= len(values):
        return values[:size]
    mean = values.mean(0, dtype=torch.float32).to(values.dtype)
    return torch.cat([values, mean.expand(size - len(values), *mean.shape)])


def resize(model: Decoder, vocab_size: int) -> None:
    """New rows are the mean of the old ones, as transformers' resize_token_embeddings makes them."""
    for table in filter(None, (model.embedding, model.head)):
        for name, values in list(table.named_parameters()):
            setattr(table, name, nn.Parameter(_resized(values.detach(), vocab_size), requires_grad=False))
    model.config = dataclasses.replace(model.config, vocab_size=vocab_size)


def untie(model: Decoder) -> None:
    """The head becomes a copy of the embedding."""
    model.head = TokenTable(0, 0, False, model.config.logit_cap)
    model.head.weight = nn.Parameter(model.embedding.weight.detach().clone(), requires_grad=False)
    model.head.bias, model.embedding.bias = model.embedding.bias, None
    model.config = dataclasses.replace(model.config, tied=False)
