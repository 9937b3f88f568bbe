"""The one decoder. Activations are (tokens, width): a batch is a forest of segments, laid end to end.

The residual stream is fp32. Matmul operands are `Decoder.compute_dtype`, whatever the weights are stored as.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nanotrain import ops
from nanotrain.model.dropout import Dropout
from nanotrain.model.layer_embeddings import EmbeddingBranch, LayerEmbeddings, LayerEmbeddingsConfig
from nanotrain.model.layers import Branches, BranchNorm, Linear, NoNorm, Norm, NormConfig, TokenTable
from nanotrain.model.mixers import Cache, Context, MixerConfig
from nanotrain.ops import Activation, Batch, DropoutSeed, reference
from nanotrain.ops.arguments import GATED_ACTIVATIONS


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    mixer: MixerConfig
    norm: NormConfig
    mlp_size: int
    activation: Activation = "swiglu"
    mlp_bias: bool = False
    parallel_residual: bool = False  # mixer and MLP both read the block's input
    shared_norm: bool = False  # ... through one norm
    norms_inputs: bool = True  # of both branches, here and below
    norms_outputs: bool = False
    branch_scale: float = 1.0
    dropout: float = 0.0
    scales_stream: bool = False  # at the block's end, by a stored number that is not trained
    borrows_from: int | None = None  # the layer whose mixer lends to this one's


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


class MLP(nn.Module):
    def __init__(self, config: LayerConfig, hidden_size: int) -> None:
        super().__init__()
        self.activation = config.activation
        projections = 2 if config.activation in GATED_ACTIVATIONS else 1  # a gate, and up
        self.up = Linear(hidden_size, [config.mlp_size] * projections, config.mlp_bias)
        self.down = Linear(config.mlp_size, [hidden_size], config.mlp_bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        activated = ops.activate(self.up(x, context.seed, x.dtype), self.activation)
        return self.down(activated, context.seed, x.dtype)


class Block(nn.Module):
    """Takes and returns the stream beside branches that are still to be added: the next norm does both at once."""

    def __init__(self, config: LayerConfig, model: DecoderConfig, name: str) -> None:
        super().__init__()
        width = model.hidden_size
        self.parallel, self.branch_scale, self.hidden_size = config.parallel_residual, config.branch_scale, width

        def input_norm() -> Norm | NoNorm:
            return Norm(width, config.norm) if config.norms_inputs else NoNorm()

        self.mixer_norm = input_norm()
        self.mixer = config.mixer.build(width, name)
        self.mlp_norm = None if config.shared_norm else input_norm()
        self.mlp = MLP(config, width)
        self.mixer_out_norm = BranchNorm(width, config.norm) if config.norms_outputs else None
        self.mlp_out_norm = BranchNorm(width, config.norm) if config.norms_outputs else None
        self.mixer_dropout = Dropout(config.dropout, f"{name}.attention")
        self.mlp_dropout = Dropout(config.dropout, f"{name}.mlp")
        self.embedding_branch = EmbeddingBranch(model.layer_embeddings, width) if model.layer_embeddings else None
        self.stream_scale = nn.Buffer(torch.ones(1, device="cpu")) if config.scales_stream else None

    @property
    def branch_count(self) -> int:
        """Of those that it returns."""
        if self.stream_scale is not None:
            return 0
        return 2 if self.parallel and not self.embedding_branch else 1

    def _finished(self, branch: Tensor, norm: BranchNorm | None, dropout: Dropout, context: Context) -> Tensor:
        branch = dropout(norm(branch) if norm else branch, context.seed)
        return branch if self.branch_scale == 1 else branch * self.branch_scale

    def forward(
        self, stream: Tensor, branches: Branches, context: Context, wanted: Tensor | None
    ) -> tuple[Tensor, Branches, Tensor | None]:
        """Given `wanted`, it computes and returns the rows of those tokens alone. Last comes what its mixer lends."""
        stream, x = self.mixer_norm(stream, branches, context.dtype)
        mixed, lent = self.mixer(x, context, wanted)
        if wanted is not None:
            stream, x, context = stream.index_select(0, wanted), x.index_select(0, wanted), context.at(wanted)
        mixed = self._finished(mixed, self.mixer_out_norm, self.mixer_dropout, context)
        if self.mlp_norm:
            stream, x = self.mlp_norm(stream, () if self.parallel else (mixed,), context.dtype)
        out = self._finished(self.mlp(x, context), self.mlp_out_norm, self.mlp_dropout, context)
        branches = (mixed, out) if self.parallel else (out,)
        if self.embedding_branch:
            stream = sum(branches, stream)
            branches = (self.embedding_branch(stream.to(context.dtype), context),)
        if self.stream_scale is not None:
            stream, branches = sum(branches, stream) * self.stream_scale, ()
        return stream, branches, lent

    def saved_bytes(self, itemsize: int) -> int:
        """What `forward` keeps of each token for the backward pass."""
        streams = 0 if isinstance(self.mixer_norm, NoNorm) else 1 if self.parallel else 2
        values = self.hidden_size + sum(self.mlp.up.widths)  # the inputs of the mixer and of the activation
        if any(parameter.requires_grad for parameter in self.mlp.parameters()):  # a frozen linear keeps no input
            values += self.mlp.up.widths[0] + (self.hidden_size if self.mlp_norm else 0)
        values += 2 * self.hidden_size if self.mlp_out_norm else 0
        parts = sum(part.saved_bytes(itemsize) for part in (self.mixer, self.embedding_branch) if part)
        return 4 * streams * self.hidden_size + itemsize * values + parts

    def output_bytes(self, itemsize: int) -> int:
        """For each token. Where blocks are recomputed, this is all that is kept."""
        return self.hidden_size * (4 + itemsize * self.branch_count)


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
        blocks = [Block(layer, config, f"blocks.{index}") for index, layer in enumerate(config.layers)]
        self.blocks: list[Block] = nn.ModuleList(blocks)  # type: ignore[assignment]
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

    def forward(self, batch: Batch, seed: DropoutSeed | None = None) -> Tensor:
        """(targets, hidden): the hidden states for `lm_head`, one for each of the batch's targets."""
        sources = batch.targets.sources
        stream, branches = self._run_blocks(batch, seed, None, sources if self.skips_unscored else None)
        if sources is not None and not self.skips_unscored:
            stream, branches = stream.index_select(0, sources), tuple(x.index_select(0, sources) for x in branches)
        _, hidden = self.norm(stream, branches, self.compute_dtype)
        return hidden

    def logits(self, batch: Batch, cache: Cache | None = None, wanted: Tensor | None = None) -> Tensor:
        """(tokens, vocab_size) in fp32, or for the `wanted` tokens. The head is not rounded, so it needs no shift."""
        stream, branches = self._run_blocks(batch, None, cache, wanted)
        is_bf16 = self.lm_head.weight.dtype == self.compute_dtype == torch.bfloat16
        _, hidden = self.norm(sum(branches, stream), (), torch.bfloat16 if is_bf16 else torch.float32)
        return self.lm_head.logits(hidden)

    def _embed(self, batch: Batch, seed: DropoutSeed | None) -> Tensor:
        stream = self.embedding.embed(batch.tokens)
        if self.config.embedding_scale != 1:
            stream = stream * self.config.embedding_scale
        if self.positions:
            stream = stream + self.positions.embed(batch.segments.positions)
        return self.embedding_dropout(stream, seed)

    def _run_blocks(
        self, batch: Batch, seed: DropoutSeed | None, cache: Cache | None, wanted: Tensor | None
    ) -> tuple[Tensor, Branches]:
        stream, dtype = self._embed(batch, seed), self.compute_dtype
        embeddings = self.layer_embeddings(batch.tokens, stream.to(dtype), seed) if self.layer_embeddings else None
        branches: Branches = ()
        shared = {}  # by the first of the layers that share it
        lent: dict[int | None, Tensor] = {}  # by the layer that lends it
        for index, (block, layer) in enumerate(zip(self.blocks, self.config.layers, strict=True)):
            alike = self._first_alike[index]
            if alike not in shared:
                shared[alike] = block.mixer.shared_inputs(batch.segments, cache)
            borrowed = lent.get(layer.borrows_from)
            embedding = embeddings[index] if embeddings else None
            context = Context(batch.segments, shared[alike], dtype, seed, cache, borrowed, embedding)
            inputs = stream, branches, context, wanted if block is self.blocks[-1] else None
            if self.recompute and torch.is_grad_enabled():
                stream, branches, lent[index] = self.checkpoint(block, *inputs)
            else:
                stream, branches, lent[index] = block(*inputs)
        return stream, branches
