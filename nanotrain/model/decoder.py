"""The one decoder. Activations are (tokens, width): a batch is a forest of segments, laid end to end.

The residual stream is fp32. Matmul operands are `Decoder.compute_dtype`, whatever the weights are stored as.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from nanotrain import ops
from nanotrain.model.layers import (
    Branches,
    BranchNorm,
    Dropout,
    EmbeddingBranch,
    LayerEmbeddings,
    LayerEmbeddingsConfig,
    Linear,
    NoNorm,
    Norm,
    NormConfig,
    TokenTable,
)
from nanotrain.model.mixers import Cache, Context, MixerConfig
from nanotrain.ops import Activation, Batch, DropoutSeed, reference
from nanotrain.ops.arguments import GATED_ACTIVATIONS

BlockOutput = tuple[Tensor, Branches, Tensor | None]  # the stream, its branches, and any shared keys and values
# May run the first blocks in a quicker way, as replay.py does. Returns their number, and what they gave.
Shortcut = Callable[["Decoder", Tensor, Context], tuple[int, Tensor, Branches]]


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    mixer: MixerConfig
    norm: NormConfig
    mlp_size: int
    activation: Activation = "swiglu"
    mlp_bias: bool = False
    parallel_residual: bool = False  # a ParallelBlock
    shared_norm: bool = False  # ... whose branches have one norm
    norms_inputs: bool = True  # of both branches, here and below
    norms_outputs: bool = False
    branch_scale: float = 1.0
    dropout: float = 0.0
    scales_stream: bool = False  # a ScaledBlock
    kv_source: int | None = None  # the layer whose keys and values it shares


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[LayerConfig, ...]
    final_norm: NormConfig
    tied: bool = False
    head_bias: bool = False
    logit_cap: float | None = None
    embedding_scale: float = 1.0
    learned_positions: bool = False
    layer_embeddings: LayerEmbeddingsConfig | None = None
    embedding_dropout: float = 0.0
    init_std: float = 0.02

    def with_dropout(self, rate: float) -> "DecoderConfig":
        """At least so much, on the embedding and on each branch."""
        layers = tuple(replace(layer, dropout=max(rate, layer.dropout)) for layer in self.layers)
        return replace(self, layers=layers, embedding_dropout=max(rate, self.embedding_dropout))


class MLP(nn.Module):
    def __init__(self, config: LayerConfig, hidden_size: int) -> None:
        super().__init__()
        self.activation = config.activation
        projections = 2 if config.activation in GATED_ACTIVATIONS else 1  # a gate, and up
        self.up = Linear(hidden_size, [config.mlp_size] * projections, config.mlp_bias)
        self.down = Linear(config.mlp_size, [hidden_size], config.mlp_bias)

    def forward(self, x: Tensor, seed: DropoutSeed | None) -> Tensor:
        return self.down(ops.activate(self.up(x, seed), self.activation), seed)


class Block(nn.Module):
    """Takes and returns the stream beside branches that are still to be added: the next norm does both at once."""

    branch_count = 1  # of those that it returns
    stream_count = 2  # of the sums that its norms keep for the backward pass

    def __init__(self, config: LayerConfig, model: DecoderConfig, name: str) -> None:
        super().__init__()
        width = self.hidden_size = model.hidden_size
        self.branch_scale, self.kv_source = config.branch_scale, config.kv_source

        def input_norm() -> Norm | NoNorm:
            return Norm(width, config.norm) if config.norms_inputs else NoNorm()

        self.mixer_norm = input_norm()
        self.mixer = config.mixer.build(width, name)
        self.mlp_norm: Any = None if config.shared_norm else input_norm()
        self.mlp = MLP(config, width)
        self.mixer_out_norm = BranchNorm(width, config.norm) if config.norms_outputs else None
        self.mlp_out_norm = BranchNorm(width, config.norm) if config.norms_outputs else None
        self.mixer_dropout = Dropout(config.dropout, f"{name}.attention")
        self.mlp_dropout = Dropout(config.dropout, f"{name}.mlp")

    def forward(self, stream: Tensor, branches: Branches, context: Context) -> BlockOutput:
        stream, x = self.mixer_norm(stream, branches, context.dtype)
        mixed, shared_kv = self._mixer_branch(x, context)
        stream, x = self.mlp_norm(context.select(stream), (mixed,), context.dtype)
        return stream, (self._mlp_branch(x, context),), shared_kv

    def _mixer_branch(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        mixed, shared_kv = self.mixer(x, context)
        return self._finished(mixed, self.mixer_out_norm, self.mixer_dropout, context), shared_kv

    def _mlp_branch(self, x: Tensor, context: Context) -> Tensor:
        return self._finished(self.mlp(x, context.output_seed), self.mlp_out_norm, self.mlp_dropout, context)

    def _finished(self, branch: Tensor, norm: BranchNorm | None, dropout: Dropout, context: Context) -> Tensor:
        branch = dropout(norm(branch) if norm else branch, context.output_seed)
        return branch if self.branch_scale == 1 else branch * self.branch_scale

    def saved_bytes(self, itemsize: int) -> int:
        """What `forward` keeps of each token for the backward pass."""
        streams = 0 if isinstance(self.mixer_norm, NoNorm) else self.stream_count
        values = self.hidden_size + sum(self.mlp.up.widths)  # the inputs of the mixer and of the activation
        if any(parameter.requires_grad for parameter in self.mlp.parameters()):  # a frozen linear keeps no input
            values += self.mlp.up.widths[0] + (self.hidden_size if self.mlp_norm else 0)
        values += 2 * self.hidden_size if self.mlp_out_norm else 0
        return 4 * streams * self.hidden_size + itemsize * values + self.mixer.saved_bytes(itemsize)

    def output_bytes(self, itemsize: int) -> int:
        """For each token. Where blocks are recomputed, this is all that is kept."""
        return self.hidden_size * (4 + itemsize * self.branch_count)


class ParallelBlock(Block):
    """The mixer and the MLP both read the block's input."""

    branch_count, stream_count = 2, 1

    def forward(self, stream: Tensor, branches: Branches, context: Context) -> BlockOutput:
        stream, x = self.mixer_norm(stream, branches, context.dtype)
        mixed, shared_kv = self._mixer_branch(x, context)
        stream = context.select(stream)
        stream, x = self.mlp_norm(stream, (), context.dtype) if self.mlp_norm else (stream, context.select(x))
        return stream, (mixed, self._mlp_branch(x, context)), shared_kv


class ScaledBlock(Block):
    """Goes on to add its per-layer embedding, if it has one, and scales the stream by a number that is not trained."""

    branch_count = 0

    def __init__(self, config: LayerConfig, model: DecoderConfig, name: str) -> None:
        super().__init__(config, model, name)
        per_layer = model.layer_embeddings
        self.embedding_branch = EmbeddingBranch(per_layer, model.hidden_size) if per_layer else None
        self.stream_scale = nn.Buffer(torch.ones(1, device="cpu"))

    def forward(self, stream: Tensor, branches: Branches, context: Context) -> BlockOutput:
        stream, branches, shared_kv = super().forward(stream, branches, context)
        stream = sum(branches, stream)
        if self.embedding_branch and context.embedding is not None:
            embedding = context.select(context.embedding)
            stream = stream + self.embedding_branch(stream.to(context.dtype), embedding, context.output_seed)
        return stream * self.stream_scale, (), shared_kv

    def saved_bytes(self, itemsize: int) -> int:
        own = self.embedding_branch.saved_bytes(itemsize) if self.embedding_branch else 0
        return super().saved_bytes(itemsize) + own


class Decoder(nn.Module):
    """Built with empty weights: call `initialize`, or load a checkpoint."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.compute_dtype = torch.float32
        self.recompute = False  # keep only each block's input, and run the block again in the backward pass
        self.checkpoint = reference.checkpoint  # how that is done
        self.skips_unscored = True  # in the last block, whose shapes then differ from the others'
        self.embedding = TokenTable(config.vocab_size, width, config.head_bias and config.tied, config.logit_cap)
        self.positions = TokenTable(config.max_positions, width, False) if config.learned_positions else None
        per_layer = config.layer_embeddings
        self.layer_embeddings = LayerEmbeddings(per_layer, width, len(config.layers)) if per_layer else None
        self.embedding_dropout = Dropout(config.embedding_dropout, "embedding")
        self.blocks: list[Block] = nn.ModuleList()  # type: ignore[assignment]
        for index, layer in enumerate(config.layers):
            kind = ScaledBlock if layer.scales_stream else ParallelBlock if layer.parallel_residual else Block
            self.blocks.append(kind(layer, config, f"blocks.{index}"))
        self.norm = Norm(width, config.final_norm)
        self.head = None if config.tied else TokenTable(config.vocab_size, width, config.head_bias, config.logit_cap)
        mixers = [layer.mixer for layer in config.layers]
        self._first_alike = [mixers.index(mixer) for mixer in mixers]  # the first layer with the same mixer config

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    @property
    def lm_head(self) -> TokenTable:
        return self.head or self.embedding

    def count_parameters(self) -> tuple[int, int]:
        """Those that are trained, and those that are frozen."""
        trained = sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)
        return trained, sum(parameter.numel() for parameter in self.parameters()) - trained

    def count_block_weights(self) -> int:
        """Unlike the tables of tokens, these set the cost of a step and what a model can learn."""
        return sum(parameter.numel() for block in self.blocks for parameter in block.parameters())

    def constants(self) -> dict[str, Tensor]:
        """What is stored with the parameters, and never trained."""
        return {name: tensor for name, tensor in self.named_buffers() if name.endswith(".stream_scale")}

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        generator = torch.Generator(self.device).manual_seed(seed)
        for name, parameter in self.named_parameters():
            self.initialize_tensor(name, parameter, generator)
        for constant in self.constants().values():
            constant.fill_(1)

    def initialize_tensor(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        """A module with `draw` knows its own first values."""
        owner, _, attribute = name.rpartition(".")
        if draw := getattr(self.get_submodule(owner), "draw", None):
            draw(attribute, tensor, generator)
        elif tensor.dim() == 2:
            tensor.normal_(std=self.config.init_std, generator=generator)
        else:
            tensor.zero_()

    def forward(self, batch: Batch, seed: DropoutSeed | None = None, shortcut: Shortcut | None = None) -> Tensor:
        """(targets, hidden): the hidden states for `lm_head`, one for each of the batch's targets."""
        sources = batch.targets.sources
        stream, branches = self._run(batch, seed, None, sources if self.skips_unscored else None, shortcut)
        if sources is not None and not self.skips_unscored:
            stream, branches = stream.index_select(0, sources), tuple(x.index_select(0, sources) for x in branches)
        _, hidden = self.norm(stream, branches, self.compute_dtype)
        return hidden

    def logits(
        self,
        batch: Batch,
        cache: Cache | None = None,
        wanted: Tensor | None = None,
        shortcut: Shortcut | None = None,
        only: Tensor | None = None,
    ) -> Tensor:
        """(tokens, vocab_size) in fp32, or for the `wanted` tokens. The head is not rounded, so it needs no shift."""
        stream, branches = self._run(batch, None, cache, wanted, shortcut)
        is_bf16 = self.lm_head.weight.dtype == self.compute_dtype == torch.bfloat16
        dtype = torch.bfloat16 if is_bf16 else torch.float32
        stream, branches = (stream, branches) if dtype == self.compute_dtype else (sum(branches, stream), ())
        _, hidden = self.norm(stream, branches, dtype)
        return self.lm_head.logits(hidden, cache is not None, only)

    def _embed(self, batch: Batch, seed: DropoutSeed | None) -> Tensor:
        stream = self.embedding.embed(batch.tokens)
        if self.config.embedding_scale != 1:
            stream = stream * self.config.embedding_scale
        if self.positions:
            stream = stream + self.positions.embed(batch.segments.positions)
        return self.embedding_dropout(stream, seed)

    def _run(
        self,
        batch: Batch,
        seed: DropoutSeed | None,
        cache: Cache | None,
        wanted: Tensor | None,
        shortcut: Shortcut | None,
    ) -> tuple[Tensor, Branches]:
        stream, dtype = self._embed(batch, seed), self.compute_dtype
        embeddings = self.layer_embeddings(batch.tokens, stream.to(dtype), seed) if self.layer_embeddings else ()
        prepared = {first: self.blocks[first].mixer.prepare(batch.segments, cache) for first in set(self._first_alike)}
        context = Context(batch.segments, prepared, dtype, seed, cache, shared_kv=None, embedding=None, wanted=wanted)
        done, stream, branches = shortcut(self, stream, context) if shortcut else (0, stream, ())
        return self.run_blocks(range(done, len(self.blocks)), stream, branches, context, embeddings)

    def run_blocks(
        self, indices: range, stream: Tensor, branches: Branches, common: Context, embeddings: Sequence[Tensor] = ()
    ) -> tuple[Tensor, Branches]:
        """`common.prepared` has that of each kind of mixer."""
        recomputes = self.recompute and torch.is_grad_enabled()
        shared_kv: dict[int | None, Tensor] = {}  # by the layer that computed it
        for index in indices:
            block = self.blocks[index]
            context = common._replace(
                prepared=common.prepared[self._first_alike[index]],
                shared_kv=shared_kv.get(block.kv_source),
                embedding=embeddings[index] if embeddings else None,
                wanted=common.wanted if index == len(self.blocks) - 1 else None,
            )
            run = functools.partial(self.checkpoint, block) if recomputes else block
            stream, branches, shared_kv[index] = run(stream, branches, context)
        return stream, branches
