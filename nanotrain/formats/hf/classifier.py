"""A classifier as a plain decoder, so that any program runs it: a model's first layers, and one that pools.

That layer has no queries or keys, so it attends to all tokens alike, and its values are a linear head. Their mean goes
into the stream's last channels, which the labels' rows of the model's head read. Two huge channels hold the final norm
steady: one is the embedding of ASK, and the layer's MLP writes the other at every token. The second rules out all
tokens but the labels and, where the first is missing, calls for the end token.
"""

import dataclasses
import datetime
import functools
import math
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor

from nanotrain.common import UserError, files
from nanotrain.data.chat import templates
from nanotrain.data.tokenizer.labels import ASK, label_id, with_labels
from nanotrain.formats.hf import model_folder
from nanotrain.formats.hf.adapter_config import AdapterConfig
from nanotrain.formats.hf.model_folder import Storage
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.formats.hf.spec import Spec
from nanotrain.formats.hf.tensor_files import stored_modules
from nanotrain.model import Decoder, lora
from nanotrain.model.layers import Norm
from nanotrain.model.mixers.attention import Attention, AttentionConfig

ASKS, CONSTANT = 0, 1  # the huge channels
_HUGE = 2.0**14  # which fp16 holds
_GAIN = 128.0  # of the mean, so that it outweighs what earlier layers wrote there, and is small beside _HUGE
_CAP = "final_logit_softcapping"
_RULED_OUT = -64.0  # a logit
_SURER = 128  # the end token's logit is that many times as far from 0, for no label's to come near it


def pooled_width(model: Decoder) -> int:
    mixer = model.blocks[-1].mixer
    assert isinstance(mixer, Attention)
    return min(mixer.heads.widths[2], model.config.hidden_size // 2)


def _depth(spec: Spec, wanted: int) -> int:
    """The pooling layer takes the place of one that attends, and if possible to all tokens."""
    layers = spec.config.layers
    if any(layer.scales_stream or not layer.norms_inputs for layer in layers):
        raise UserError(f"--classify is not implemented for {spec.model_type}. Choose another --model, or use --lora.")
    windows = {n: each.mixer.scoring.window for n, each in enumerate(layers) if isinstance(each.mixer, AttentionConfig)}
    places = [n for n, window in windows.items() if n and not window] or [n for n in windows if n]
    if not places:
        raise UserError(f"--classify needs attention after the first layer, and {spec.origin} has none.")
    return next((place for place in places if place >= wanted), places[-1])


def _shortened(spec: Spec, layers: int, vocab_size: int) -> Spec:
    count = next(name for name, key in spec.family.keys.items() if key.options == "layers")
    lists = {name: spec.json[name][:layers] for name in ("layer_types", "no_rope_layers") if spec.json.get(name)}
    uncapped = {_CAP: 1e5} if spec.json.get(_CAP) else {}  # llama.cpp would take its absence for 30
    return dataclasses.replace(spec, wrapper=None).changed(
        **{count: layers},
        **lists,
        **uncapped,
        vocab_size=max(vocab_size, spec.config.vocab_size),
        tie_word_embeddings=False,
    )


def _fill_pooling_layer(model: Decoder) -> None:
    """Its weights are zeros so far. Its values stay so, until they are fitted."""
    block, width, pooled = model.blocks[-1], model.config.hidden_size, pooled_width(model)
    mixer, mlp, scale = block.mixer, block.mlp, block.branch_scale
    assert isinstance(mixer, Attention)
    for norm in (module for module in (*block.modules(), model.norm) if isinstance(module, Norm)):
        norm.weight.fill_(1 - norm.adds_one)
    first_of_groups = torch.arange(mixer.heads.widths[0]).view(mixer.heads.kv, -1)[:, : mixer.heads.size].flatten()
    mixer.out.weight[torch.arange(width - pooled, width), first_of_groups[:pooled]] = _GAIN / scale
    if mlp.down.bias is not None:
        mlp.down.bias[CONSTANT] = _HUGE / scale
    else:  # x * silu(x) + -x * silu(-x) is x * x, as with GELU, and a norm fixes the sum of those
        signed = torch.cat([torch.eye(width), -torch.eye(width)])[: mlp.up.widths[0]]
        mlp.up.weight.unflatten(0, (2, -1))[:, : len(signed)] = signed
        mlp.down.weight[CONSTANT] = _HUGE / scale / width
    if block.mixer_out_norm and block.mlp_out_norm:
        block.mixer_out_norm.weight.fill_(_HUGE / 8 / math.sqrt(width))
        block.mlp_out_norm.weight.fill_(_HUGE / math.sqrt(width))


class Classifier(Pretrained):
    """What a run starts from. Its checkpoints are adapters on this, so it is also saved, in `place`."""

    def __init__(self, original: Pretrained, labels: Sequence[str], layers: int, place: Path) -> None:
        vars(self).update(
            {name: value for name, value in vars(original).items() if name not in ("base_weights", "base_in_full")}
        )
        self.original, self.labels, self._place = original, tuple(labels), place
        self.adapter, self.base_commit, self.replaces_tables = None, None, False
        self.generation = {"do_sample": False}  # which transformers' pipeline would do
        self.tokenizer = with_labels(original.tokenizer, labels, templates.built_in("label", original.tokenizer))
        self.label_ids = [label_id(self.tokenizer, label) or 0 for label in labels]
        self.layers = _depth(original.spec, layers)
        self.spec = self.base_spec = _shortened(original.spec, self.layers + 1, self.tokenizer.size)

    @property
    def reference(self) -> str:
        return str(self._place.resolve())

    @functools.cached_property
    def base_weights(self) -> str:
        return Pretrained(self.reference).base_weights

    @functools.cached_property
    def base_in_full(self) -> str:
        return Pretrained(self.reference).base_in_full

    def content(self) -> str:
        return self.original.content()

    def template(
        self, choice: str, today: datetime.date | None = None, parse_special: bool = False
    ) -> templates.Template:
        template = super().template("chat", today, parse_special)
        template.origin = "a classifier's template"
        return template

    def adapted(self, config: AdapterConfig, tokens: Collection[int]) -> AdapterConfig:
        """Beside LoRA on the first layers, it trains the head and the embeddings of these tokens."""
        family, modules = self.spec.family, stored_modules(model_folder.on_meta(self.spec), self.spec.family)
        embedded = sorted(set(tokens) - {self.tokenizer.special[ASK]})
        return config.changed(
            layers_to_transform=list(range(self.layers)),
            modules_to_save=[module.name for module in modules if module.ours == f"blocks.{self.layers}.mixer.qkv"],
            trainable_token_indices={family.modules["embedding"]: embedded, "lm_head": sorted(self.label_ids)},
        )

    def _first_layers(self) -> dict[str, Tensor]:
        start, own = self.original, dict(model_folder.on_meta(self.spec).named_parameters())
        later = [name for name, _ in model_folder.on_meta(start.spec).named_parameters() if name not in own]
        model = start.load(torch.device("cpu"), Storage(), () if start.adapter else later)
        lora.merge(model, torch.float32)
        replaced = (f"blocks.{self.layers}.", "norm.", "head.")
        return {name: model.get_parameter(name).detach() for name in own if not name.startswith(replaced)}

    @torch.no_grad()
    def load(self, device: torch.device, storage: Storage, deferred: Collection[str] = ()) -> Decoder:
        model, config, tensors = model_folder.on_meta(self.spec), self.spec.config, self._first_layers()
        old, known = tensors["embedding.weight"], self.original.tokenizer.size
        table = tensors["embedding.weight"] = torch.cat(
            [old, old.new_zeros(config.vocab_size - len(old), old.shape[1])]
        )
        pieces = self.original.tokenizer.encode(self.labels, [False] * len(self.labels))
        for id_, parts in zip(self.label_ids, pieces, strict=True):
            if id_ >= known:  # some tokenizers take a whole word for its token, even without a merge
                table[id_] = old[parts].mean(0)
        table[self.tokenizer.special[ASK]] = 0
        table[self.tokenizer.special[ASK], ASKS] = _HUGE / config.embedding_scale
        for name, like in list(model.named_parameters()):
            Storage().put(model, name, tensors.pop(name, torch.zeros(like.shape, dtype=torch.bfloat16)), old.device)
        _fill_pooling_layer(model)
        head, unit = model.lm_head.weight, _RULED_OUT / math.sqrt(config.hidden_size / 2) / config.final_norm.scale
        head[:, CONSTANT] = unit
        head[self.tokenizer.end, ASKS], head[self.tokenizer.end, CONSTANT] = 2 * _SURER * unit, -_SURER * unit
        head[self.label_ids] = 0
        for name, values in list(model.named_parameters()):
            storage.put(model, name, values.detach(), device)
        model.compute_dtype = storage.dtype
        return model

    def save(self) -> None:
        model = self.load(torch.device("cpu"), Storage())
        writer = dataclasses.replace(model_folder.writer(model, self.spec, {}), dtype=None)
        files.remove(self._place)
        with files.atomic(self._place) as partial:
            partial.mkdir()
            writer.save(partial, dict(model.named_parameters()))
