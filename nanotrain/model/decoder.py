"""The one decoder. Activations are (tokens, width): a batch is a forest of segments, laid end to end.

The residual stream is fp32. Matmul operands are `Decoder.compute_dtype`, whatever the weights are stored as.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nanotrain import ops
from nanotrain.model.dropout import Dropout
from nanotrain.model.layers import Branches, Linear, Norm, NormConfig, TokenTable
from nanotrain.model.mixers import Cache, Context, MixerConfig
from nanotrain.ops import Activation, Batch, DropoutSeed, reference


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    mixer: MixerConfig
    norm: NormConfig
    mlp_size: int
    activation: Activation = "swiglu"
    mlp_bias: bool = False
    parallel_residual: bool = False  # mixer and MLP both read the block's input
    shared_norm: bool = False  # ... through one norm
    dropout: float = 0.0  # of both branches


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[LayerConfig, ...]
    final_norm: NormConfig
    tied: bool = False
    head_bias: bool = False
    embedding_dropout: float = 0.0
    init_std: float = 0.02


class MLP(nn.Module):
    def __init__(self, config: LayerConfig, hidden_size: int) -> None:
        super().__init__()
        self.activation = config.activation
        projections = 2 if config.activation == "swiglu" else 1  # a gate, and up
        self.up = Linear(hidden_size, [config.mlp_size] * projections, config.mlp_bias)
        self.down = Linear(config.mlp_size, [hidden_size], config.mlp_bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        activated = ops.activate(self.up(x, context.seed, x.dtype), self.activation)
        return self.down(activated, context.seed, x.dtype)


class Block(nn.Module):
    """Takes and returns the stream beside branches that are still to be added: the next norm does both at once."""

    def __init__(self, config: LayerConfig, hidden_size: int, name: str) -> None:
        super().__init__()
        self.parallel, self.hidden_size = config.parallel_residual, hidden_size
        self.mixer_norm = Norm(hidden_size, config.norm)
        self.mixer = config.mixer.build(hidden_size, name)
        self.mlp_norm = None if config.shared_norm else Norm(hidden_size, config.norm)
        self.mlp = MLP(config, hidden_size)
        self.mixer_dropout = Dropout(config.dropout, f"{name}.attention")
        self.mlp_dropout = Dropout(config.dropout, f"{name}.mlp")

    def forward(
        self, stream: Tensor, branches: Branches, context: Context, wanted: Tensor | None
    ) -> tuple[Tensor, Branches]:
        """Given `wanted`, it computes and returns the rows of those tokens alone."""
        stream, x = self.mixer_norm(stream, branches, context.dtype)
        if wanted is None:
            mixed = self.mixer(x, context)
        else:
            mixed = self.mixer.forward_at(x, context, wanted)
            stream, x, context = stream.index_select(0, wanted), x.index_select(0, wanted), context.at(wanted)
        mixed = self.mixer_dropout(mixed, context.seed)
        if self.mlp_norm:
            stream, x = self.mlp_norm(stream, () if self.parallel else (mixed,), context.dtype)
        out = self.mlp_dropout(self.mlp(x, context), context.seed)
        return stream, (mixed, out) if self.parallel else (out,)

    def saved_bytes(self, itemsize: int) -> int:
        """What `forward` keeps of each token for the backward pass."""
        streams = 1 if self.parallel else 2
        values = self.hidden_size + sum(self.mlp.up.widths)  # the inputs of the mixer and of the activation
        if any(parameter.requires_grad for parameter in self.mlp.parameters()):  # a frozen linear keeps no input
            values += self.mlp.up.widths[0] + (self.hidden_size if self.mlp_norm else 0)
        return 4 * streams * self.hidden_size + itemsize * values + self.mixer.saved_bytes(itemsize)

    def output_bytes(self, itemsize: int) -> int:
        """For each token. Where blocks are recomputed, this is all that is kept."""
        return self.hidden_size * (4 + itemsize * (2 if self.parallel else 1))


class Decoder(nn.Module):
    """Built with empty weights: call `initialize`, or load a checkpoint."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.compute_dtype = torch.float32
        self.recompute = False  # keep only each block's input, and run the block again in the backward pass
        self.checkpoint = reference.checkpoint  # how that is done
        self.skips_unscored = True  # in the last block, whose shapes then differ from the others'
        self.embedding = TokenTable(config.vocab_size, width, config.head_bias and config.tied)
        self.embedding_dropout = Dropout(config.embedding_dropout, "embedding")
        blocks = [Block(layer, width, f"blocks.{index}") for index, layer in enumerate(config.layers)]
        self.blocks: list[Block] = nn.ModuleList(blocks)  # type: ignore[assignment]
        self.norm = Norm(width, config.final_norm)
        self.head = None if config.tied else TokenTable(config.vocab_size, width, config.head_bias)
        mixers = [layer.mixer for layer in config.layers]
        self._first_alike = [mixers.index(mixer) for mixer in mixers]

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

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        generator = torch.Generator(self.device).manual_seed(seed)
        for name, parameter in self.named_parameters():
            self.initialize_tensor(name, parameter, generator)

    def initialize_tensor(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        if tensor.dim() == 2:
            tensor.normal_(std=self.config.init_std, generator=generator)
        else:
            tensor.fill_(0.0 if name.endswith("bias") else 1.0)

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

    def _run_blocks(
        self, batch: Batch, seed: DropoutSeed | None, cache: Cache | None, wanted: Tensor | None
    ) -> tuple[Tensor, Branches]:
        stream = self.embedding_dropout(self.embedding.embed(batch.tokens), seed)
        branches: Branches = ()
        shared = {}
        for block, first_alike in zip(self.blocks, self._first_alike, strict=True):
            if first_alike not in shared:
                shared[first_alike] = block.mixer.shared_inputs(batch.segments)
            context = Context(batch.segments, shared[first_alike], self.compute_dtype, seed, cache)
            inputs = stream, branches, context, wanted if block is self.blocks[-1] else None
            if self.recompute and torch.is_grad_enabled():
                stream, branches = self.checkpoint(block, *inputs)
            else:
                stream, branches = block(*inputs)
        return stream, branches
