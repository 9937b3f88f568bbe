"""Andrej Karpathy's nanochat as a peer: it trains for some minutes, and prints its held-out bits a byte as JSON.

The model is transformers' port. What nanochat has gained since is added here from its description: value embeddings,
learned shares of the stream and of the embedding before each block, NorMuon, and cautious weight decay. Muon
orthogonalises in fp32, since bf16 is emulated on many CPUs. Tokenizing and compiling do not count towards the minutes.
"""

import argparse
import itertools
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from nanotrain.ops.orthogonal import orthogonalize

_GATE_INPUTS = 32


class Model(nn.Module):
    def __init__(self, vocab_size: int, width: int, layers: int, head_size: int) -> None:
        super().__init__()
        heads, self.tokens, self.embedded = width // head_size, torch.empty(0), torch.empty(0)
        sizes = {"vocab_size": vocab_size, "hidden_size": width, "intermediate_size": 4 * width}
        config = transformers.NanoChatConfig(**sizes, num_hidden_layers=layers, num_attention_heads=heads)
        self.port = transformers.NanoChatForCausalLM(config)
        self.stream_shares = nn.Parameter(torch.ones(layers))
        self.embedding_shares = nn.Parameter(torch.full((layers,), 0.1))
        with_values = [str(index) for index in range(layers - 1, -1, -2)]
        self.values = nn.ModuleDict({index: nn.Embedding(vocab_size, width) for index in with_values})
        self.gates = nn.ModuleDict({index: nn.Linear(_GATE_INPUTS, heads, bias=False) for index in with_values})
        for name, weight in self.named_parameters():
            if weight.dim() == 2:
                is_zero = any(part in name for part in ("o_proj", "fc2", "gates"))
                std = 1 if "embed_tokens" in name else 0.001 if "lm_head" in name else 0 if is_zero else width**-0.5
                nn.init.normal_(weight, std=std)
        for index, block in enumerate(self.port.model.layers):
            self._extend(index, block)

    def _extend(self, index: int, block: Any) -> None:
        def mix(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            self.embedded = self.embedded if index else inputs[0]
            return self.stream_shares[index] * inputs[0] + self.embedding_shares[index] * self.embedded

        def add_values(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            gate = 2 * self.gates[str(index)](inputs[0][..., :_GATE_INPUTS]).sigmoid()  # (rows, tokens, heads)
            values = self.values[str(index)](self.tokens).unflatten(2, (gate.shape[2], -1))
            return output + (gate[..., None] * values).flatten(2)

        block.register_forward_pre_hook(mix)
        if str(index) in self.values:
            block.self_attn.v_proj.register_forward_hook(add_values)

    def forward(self, windows: Tensor) -> Tensor:
        self.tokens = windows[:, :-1]
        logits = self.port(self.tokens, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


class Optimizer:
    """With the published rates, times `scale`."""

    def __init__(self, model: Model, scale: float, decay: float) -> None:
        by_width = (768 / model.port.config.hidden_size) ** 0.5
        groups: list[dict[str, Any]] = [
            {"params": [model.port.lm_head.weight], "peak": 0.004 * by_width},
            {"params": [model.port.model.embed_tokens.weight, *model.values.parameters()], "peak": 0.3 * by_width},
            {"params": [model.stream_shares], "peak": 0.005},
            {"params": [model.embedding_shares], "peak": 0.5, "betas": (0.96, 0.95)},
        ]
        self.adamw = torch.optim.AdamW(groups, betas=(0.8, 0.95), eps=1e-10, weight_decay=0, fused=True)
        matrices = [*model.port.model.layers.parameters(), *model.gates.parameters()]
        self.stacks = [[w for w in matrices if w.shape == shape] for shape in {w.shape for w in matrices}]
        self.means = [torch.zeros(len(stack), *stack[0].shape) for stack in self.stacks]
        self.squares, self.scale, self.decay = [torch.zeros(()) for _ in self.stacks], scale, decay

    @torch.no_grad()
    def step(self, number: int, done: float) -> None:
        factor, momentum = self.scale * min(1, 2 * (1 - done)), 0.85 + 0.1 * min(1, number / 300)
        for group in self.adamw.param_groups:
            group["lr"] = factor * group["peak"]
        self.adamw.step()
        for index, (stack, mean) in enumerate(zip(self.stacks, self.means, strict=True)):
            grads, (rows, columns) = torch.stack([w.grad for w in stack if w.grad is not None]), stack[0].shape
            update = orthogonalize(grads.lerp_(mean.lerp_(grads, 1 - momentum), momentum))
            square = update.square().mean(2 if rows >= columns else 1, keepdim=True)
            self.squares[index] = self.squares[index].lerp(square, 0.05)
            even = update / self.squares[index].clamp(min=1e-10).sqrt()
            even *= update.norm(dim=(1, 2), keepdim=True) / even.norm(dim=(1, 2), keepdim=True).clamp(min=1e-10)
            for weight, change in zip(stack, even, strict=True):
                shrinking = self.decay * (1 - done) * weight * (change * weight >= 0)
                weight.sub_(change + shrinking, alpha=factor * 0.02 * max(1, rows / columns) ** 0.5)


def _batches(tokens: Tensor, length: int, size: int) -> Iterator[Tensor]:
    """Each epoch is cut at other places."""
    while True:
        windows = tokens[torch.randint(length, ()) :].unfold(0, length + 1, length)
        yield from (windows[rows] for rows in torch.randperm(len(windows)).split(size) if len(rows) == size)


@torch.no_grad()
def _bits(model: Model, tokens: list[int], length: int) -> float:
    ids = torch.tensor([0, *tokens])
    windows = (ids[first : first + length + 1] for first in range(0, len(tokens), length))
    return sum(model(window[None]).item() * (len(window) - 1) for window in windows) / math.log(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "tokenizer"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--held-out", type=Path, nargs="+", required=True, help="texts, each scored by itself")
    numbers = {"minutes": 5.0, "width": 64, "layers": 2, "head-size": 32, "seq-len": 128, "batch-size": 16}
    for name, value in (numbers | {"rate": 1.0, "decay": 0.1, "threads": 1, "seed": 0}).items():
        parser.add_argument(f"--{name}", type=type(value), default=value)
    parser.add_argument("--compile", action="store_true", help="on a CPU, it gained nothing")
    given = parser.parse_args()
    torch.set_num_threads(given.threads)
    torch.manual_seed(given.seed)
    tokenizer = tokenizers.Tokenizer.from_file(str(given.tokenizer))
    text, *held_out = (path.read_text(encoding="utf-8") for path in (given.data, *given.held_out))
    pieces = tokenizer.encode_batch_fast([text[first : first + 50_000] for first in range(0, len(text), 50_000)])
    batches = _batches(torch.tensor([x for piece in pieces for x in piece.ids]), given.seq_len, given.batch_size)
    model = Model(tokenizer.get_vocab_size(), given.width, given.layers, given.head_size)
    optimizer, forward = Optimizer(model, given.rate, given.decay), torch.compile(model) if given.compile else model
    for _ in range(2):  # these compile
        forward(next(batches)).backward()
    started = time.monotonic()
    for steps in itertools.count():
        if (done := (time.monotonic() - started) / 60 / given.minutes) >= 1:
            break
        model.zero_grad()
        forward(next(batches)).backward()
        optimizer.step(steps, done)
    bits = [_bits(model, tokenizer.encode(x).ids, given.seq_len) / len(x.encode()) for x in held_out]
    print(json.dumps({"bits_per_byte": bits, "tokens": steps * given.batch_size * given.seq_len}))


if __name__ == "__main__":
    main()
