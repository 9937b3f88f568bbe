"""Our weights under llama.cpp's names, and in its arrangement."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from nanotrain.formats.gguf.architectures import Architecture
from nanotrain.model import Decoder
from nanotrain.model.decoder import ScaledBlock
from nanotrain.model.layers import Linear, Norm
from nanotrain.model.mixers.attention import AttentionConfig
from nanotrain.model.mixers.recurrent import Convolution, DeltaRule
from nanotrain.ops import DeltaHeads

_MODULES = {
    "embedding": "token_embd",
    "positions": "position_embd",
    "norm": "output_norm",
    "head": "output",
    "layer_embeddings.table": "per_layer_token_embd",
    "layer_embeddings.projection": "per_layer_model_proj",
    "layer_embeddings.norm": "per_layer_proj_norm",
}
_BLOCK_MODULES = {  # several names divide a linear layer into its projections
    "mixer_norm": "attn_norm",
    "mixer.qkv": "attn_q attn_k attn_v",
    "mixer.q_norm": "attn_q_norm",
    "mixer.k_norm": "attn_k_norm",
    "mixer.out": "attn_output",
    "mixer.gates_and_values": "shortconv.in_proj",
    "mixer.inputs": "attn_qkv",
    "mixer.gate": "attn_gate",
    "mixer.controls": "ssm_beta ssm_alpha",
    "mixer.convolution": "ssm_conv1d",
    "mixer.norm": "ssm_norm",
    "mixer.down": "ssm_out",
    "mixer_out_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "mlp.up": "ffn_gate ffn_up",
    "mlp.down": "ffn_down",
    "mlp_out_norm": "post_ffw_norm",
    "embedding_branch.gate": "inp_gate",
    "embedding_branch.down": "proj",
    "embedding_branch.norm": "post_norm",
}
# Matrices that llama.cpp does not multiply by, and takes only in fp32.
ALWAYS_FP32 = ("position_embd.weight", "shortconv.conv.weight", "ssm_conv1d.weight")


@dataclass(frozen=True)
class Arranged:
    """One of llama.cpp's tensors, as a view of one of ours."""

    source: Tensor
    rows: Tensor  # which of ours, in its order
    columns: Tensor | None = None  # None keeps our order
    factors: Tensor | None = None  # for each row

    @classmethod
    def whole(cls, source: Tensor) -> "Arranged":
        return cls(source, torch.arange(len(source), device=source.device))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.source.shape[1:]

    def _factors(self) -> Tensor | float:
        return 1.0 if self.factors is None else self.factors.view(-1, *[1] * (self.source.dim() - 1))

    def values(self) -> Tensor:
        """A copy, in fp32."""
        values = self.source.detach()[self.rows].float().mul_(self._factors())
        return values if self.columns is None else values[:, self.columns]

    @torch.no_grad()
    def put(self, values: Tensor) -> None:
        """The reverse: it changes our tensor."""
        values = values if self.columns is None else values[:, self.columns.argsort()]
        self.source[self.rows] = (values / self._factors()).to(self.source.dtype)


Tensors = dict[str, Arranged]


def _of_module(module: nn.Module, names: list[str], needs_bias: bool) -> Tensors:
    weight: Tensor = module.get_parameter("weight")
    bias = getattr(module, "bias", None)
    if isinstance(module, Norm) and module.adds_one:
        weight = weight.float() + 1
    if isinstance(module, Convolution):
        weight = weight.squeeze(1)
    if bias is None and needs_bias and isinstance(module, Linear):
        bias = weight.new_zeros(len(weight))
    widths = module.widths if isinstance(module, Linear) and len(names) > 1 else [len(weight)]
    kinds = {"weight": weight} | ({} if bias is None else {"bias": bias})
    parts = zip(names, Arranged.whole(weight).rows.split(widths), strict=False)
    return {f"{name}.{kind}": Arranged(tensor, rows) for name, rows in parts for kind, tensor in kinds.items()}


def _of_modules(owner: nn.Module, names: dict[str, str], needs_biases: bool) -> Tensors:
    modules, tensors = dict(owner.named_modules()), Tensors()
    for ours, theirs in names.items():
        if hasattr(modules.get(ours), "weight"):
            tensors |= _of_module(modules[ours], theirs.split(), needs_biases)
    return tensors


def _arrange_attention(tensors: Tensors, attention: AttentionConfig, scale: float, turns_neighbours: bool) -> None:
    """Where llama.cpp's `scale` of the scores is not ours, the last weights that queries pass make up for it."""
    heads = attention.heads
    factor = attention.scoring.scale_for(heads) / scale
    scaled = ("attn_q_norm",) if attention.qk_norm else ("attn_q", "attn_qkv")
    for name, tensor in tensors.items():
        module = name.split(".")[0]
        if module in scaled and abs(factor - 1) > 1e-9:
            is_query = torch.arange(len(tensor.rows), device=tensor.rows.device) < heads.widths[0]
            tensor = replace(tensor, factors=torch.where(is_query, factor, 1.0))
        if module in ("attn_q", "attn_k") and turns_neighbours:
            tensor = replace(tensor, rows=tensor.rows.view(-1, 2, heads.size // 2).transpose(1, 2).flatten())
        tensors[name] = tensor


def _arrange_delta_rule(tensors: Tensors, heads: DeltaHeads) -> None:
    """Our value heads that share a key head are neighbours. In llama.cpp they take the key heads in turn."""

    def in_turn(indices: Tensor) -> Tensor:
        return indices.view(heads.key, heads.value // heads.key, -1).transpose(0, 1).flatten()

    for name in ("attn_gate.weight", "ssm_beta.weight", "ssm_alpha.weight", "ssm_a", "ssm_dt.bias"):
        tensors[name] = replace(tensors[name], rows=in_turn(tensors[name].rows))
    for name in ("attn_qkv.weight", "ssm_conv1d.weight"):
        queries, keys, values = tensors[name].rows.split(heads.widths)
        tensors[name] = replace(tensors[name], rows=torch.cat([queries, keys, in_turn(values)]))
    out = tensors["ssm_out.weight"]
    tensors["ssm_out.weight"] = replace(out, columns=in_turn(torch.arange(out.shape[1], device=out.rows.device)))


def _of_block(model: Decoder, index: int, architecture: Architecture) -> Tensors:
    block, mixer = model.blocks[index], model.config.layers[index].mixer
    names = {ours: architecture.names.get(ours, theirs) for ours, theirs in _BLOCK_MODULES.items()}
    if len(block.mlp.up.widths) == 1:
        names["mlp.up"] = "ffn_up"
    tensors = _of_modules(block, names, architecture.biases == "required")
    if isinstance(block, ScaledBlock):
        tensors["layer_output_scale.weight"] = Arranged.whole(block.stream_scale)
    if isinstance(mixer, AttentionConfig):
        _arrange_attention(tensors, mixer, architecture.score_scale(model.config, mixer), architecture.turns_neighbours)
    if isinstance(block.mixer, DeltaRule):
        tensors["ssm_a"] = Arranged.whole(-block.mixer.log_speed.float().exp())
        tensors["ssm_dt.bias"] = Arranged.whole(block.mixer.step_bias)
        _arrange_delta_rule(tensors, block.mixer.heads)
    return tensors


def named_tensors(model: Decoder, architecture: Architecture) -> Tensors:
    names = {ours: architecture.names.get(ours, theirs) for ours, theirs in _MODULES.items()}
    tensors = _of_modules(model, names, needs_biases=False)
    if model.config.tied and architecture.needs_head:
        tensors |= _of_module(model.embedding, ["output"], needs_bias=False)
        tensors.pop("token_embd.bias", None)
    if model.layer_embeddings:  # its table may have rows for more tokens than there are
        table = tensors["per_layer_token_embd.weight"]
        tensors["per_layer_token_embd.weight"] = replace(table, rows=table.rows[: model.config.vocab_size])
    for index in range(len(model.blocks)):
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in _of_block(model, index, architecture).items()}
    return tensors
