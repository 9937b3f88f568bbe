"""Attention over a forest, on torch's own kernels, and RoPE. The host never reads a tensor."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanotrain.ops import reference
from nanotrain.ops.arguments import PLAIN_SCORING, Heads, Scoring
from nanotrain.ops.batch import Segments

LARGEST_FLASH_HEAD = 256
_FLEX_BLOCK = 128
_IS_BUILT_WITH_FLASH = torch.backends.cuda.is_flash_attention_available()  # torch for Windows is not


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    is_possible = _IS_BUILT_WITH_FLASH and device.type == "cuda" and dtype.itemsize == 2
    return is_possible and torch.cuda.get_device_capability(device)[0] >= 8


def has_varlen(qkv: Tensor, heads: Heads) -> bool:
    return heads.size % 8 == 0 and heads.size <= LARGEST_FLASH_HEAD and has_flash(qkv.device, qkv.dtype)


def _split(qkv: Tensor, heads: Heads) -> list[Tensor]:
    """Each (tokens, heads, size)."""
    return list(qkv.unflatten(1, (-1, heads.size)).split(heads.counts, dim=1))


def _ungrouped(x: Tensor, heads: Heads) -> Tensor:
    """Only the flash kernels take grouped queries."""
    return x.repeat_interleave(heads.query // heads.kv, dim=1) if heads.kv < heads.query else x


def dense(qkv: Tensor, segments: Segments, heads: Heads, scoring: Scoring = PLAIN_SCORING) -> Tensor:
    """Rows of one length as a batch, and anything else under a (tokens, tokens) mask."""
    q, k, v = _split(qkv, heads)
    visible, length = None, segments.max_length if segments.uniform else len(qkv)
    if not segments.uniform or scoring.window:
        index, positions = torch.arange(length, device=qkv.device), segments.positions[:length]
        visible = (index <= index[:, None]) & (index[:, None] < segments.ends[:length])
        visible = visible & (positions[:, None] < positions + scoring.window) if scoring.window else visible
    if visible is not None or not has_varlen(qkv, heads):
        k, v = _ungrouped(k, heads), _ungrouped(v, heads)
    q, k, v = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in (q, k, v))
    return reference.attend(q, k, v, visible, scoring).transpose(1, 2).flatten(2).flatten(0, 1)


def _varlen(
    q: Tensor, k: Tensor, v: Tensor, key_boundaries: Tensor, segments: Segments, heads: Heads, scoring: Scoring
) -> Tensor:
    """Causal, with each segment's last query on its last key."""
    from torch.nn.attention.varlen import varlen_attn  # brings torch's compiler along: a second, and 80 MB

    options: dict[str, Any] = {"window_size": ((scoring.window or 0) - 1, 0), "scale": scoring.scale}
    if "enable_gqa" in (varlen_attn.__kwdefaults__ or {}):  # torch 2.11 takes grouped queries without being told
        options["enable_gqa"] = heads.kv < heads.query
    out = varlen_attn(q, k, v, segments.boundaries, key_boundaries, segments.max_length, segments.max_length, **options)
    assert isinstance(out, Tensor)
    return out.flatten(1)


def gathered(qkv: Tensor, segments: Segments, heads: Heads, scoring: Scoring = PLAIN_SCORING) -> Tensor:
    """Gives each segment a copy of its ancestors' keys and values. Their gradients add up in fp32."""
    q, k, v = _split(qkv, heads)
    starts, ends = segments.boundaries[:-1, None], segments.boundaries[1:, None]
    on_path = (torch.arange(len(qkv), device=qkv.device) < ends) & (starts < segments.ends)  # (segments, tokens)
    path = torch.nonzero_static(on_path, size=segments.path_tokens)[:, 1]
    k, v = (x.float().index_select(0, path).to(x.dtype) for x in (k, v))
    return _varlen(q, k, v, F.pad(on_path.sum(1).cumsum(0), (1, 0)).int(), segments, heads, scoring)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, how many columns are set, and all columns with those first."""
    order = blocks.int().argsort(dim=1, descending=True, stable=True)
    return blocks.sum(1, dtype=torch.int32)[None, None], order.int().contiguous()[None, None]


def _visible_blocks(segments: Segments, window: int | None) -> list[Tensor]:
    """A BlockMask's lists, from each block's ends rather than from all pairs of tokens."""
    ends, padding = segments.ends, (0, -len(segments.ends) % _FLEX_BLOCK)
    by_block = F.pad(ends, padding).view(-1, _FLEX_BLOCK)
    key = torch.arange(len(by_block), device=ends.device)
    query = key[:, None]
    whole = (key < query) & ((query + 1) * _FLEX_BLOCK <= by_block.amin(1))
    touched = (key <= query) & (query * _FLEX_BLOCK < by_block.amax(1))
    if window:
        positions = F.pad(segments.positions, padding).view(-1, _FLEX_BLOCK)
        least, most = positions.amin(1), positions.amax(1)
        whole, touched = whole & (most[:, None] < least + window), touched & (least[:, None] < most + window)
    partial = touched & ~whole
    return [*_listed(partial), *_listed(whole), *_listed(partial.T), *_listed(whole.T)]


def flex(qkv: Tensor, segments: Segments, heads: Heads, scoring: Scoring = PLAIN_SCORING) -> Tensor:
    """No shape depends on the forest, and nothing is copied, but it is fast only when compiled."""
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    ends, positions, window = segments.ends, segments.positions, scoring.window
    horizons = positions + (window or 0)

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_on_path = (key <= query) & (query < ends[key])
        return is_on_path & (positions[query] < horizons[key]) if window else is_on_path

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return reference.soft_cap(score, scoring.cap)

    q, k, v = (x.transpose(0, 1)[None] for x in _split(qkv, heads))
    fields: Any = (len(qkv), len(qkv)), *_visible_blocks(segments, window)
    options: Any = {"BLOCK_SIZE": (_FLEX_BLOCK, _FLEX_BLOCK), "mask_mod": is_visible}
    blocks = BlockMask(*fields, **options)
    out = flex_attention(
        q, k, v, capped if scoring.cap else None, blocks, scoring.scale, enable_gqa=heads.kv < heads.query
    )
    assert isinstance(out, Tensor)
    return out[0].transpose(0, 1).flatten(1)


def _at_every_token(qkv: Tensor, segments: Segments, heads: Heads, scoring: Scoring) -> Tensor:
    arguments = qkv, segments, heads, scoring
    can_flex = has_varlen(qkv, heads) and heads.size >= 16 and torch.compiler.is_compiling()
    if scoring.cap:  # which the flash kernels lack, so all scores exist for a moment
        return flex(*arguments) if can_flex else reference.checkpoint(dense, *arguments)
    if (segments.uniform and not scoring.window) or not has_varlen(qkv, heads):
        return dense(*arguments)
    if segments.parents is None:
        q, k, v = _split(qkv, heads)
        return _varlen(q, k, v, segments.boundaries, segments, heads, scoring)
    if torch.compiler.is_compiling():
        return (flex if can_flex else dense)(*arguments)
    return reference.checkpoint(gathered, *arguments)  # the copies would outweigh all else that is kept


def attention(
    qkv: Tensor, segments: Segments, heads: Heads, wanted: Tensor | None = None, scoring: Scoring = PLAIN_SCORING
) -> Tensor:
    if scoring.window and scoring.window >= segments.max_length:
        scoring = Scoring(scoring.scale, None, scoring.cap)
    out = _at_every_token(qkv, segments, heads, scoring)
    return out if wanted is None else out.index_select(0, wanted)


def _turned(qkv: Tensor, cos: Tensor, sin: Tensor, heads: Heads) -> Tensor:
    """(tokens, heads, size) in fp32."""
    x, pairs = qkv.float().unflatten(1, (-1, heads.size)), cos.shape[1]
    turning = x[:, :, : 2 * pairs].unflatten(2, (2, pairs))
    sign = torch.arange(-1, 2, 2, device=x.device)[:, None]
    turned = (turning * cos[:, None, None] + turning.flip(2) * (sign * sin[:, None, None])).flatten(2)
    head, channel = torch.arange(x.shape[1], device=x.device), torch.arange(heads.size, device=x.device)
    turns = (head < heads.query + heads.kv)[:, None] & (channel < 2 * pairs)
    return torch.where(turns, F.pad(turned, (0, heads.size - 2 * pairs)), x)


class Rope(torch.autograd.Function):
    """One formula for all channels, which Inductor makes one kernel of. Nothing is written in fp32."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, roots: Any, heads: Heads, dtype: Any) -> Tensor:
        turned = _turned(qkv, cos, sin, heads).flatten(1)
        if roots is not None:  # a root is at position 0, where nothing turns
            column, (queries, keys, _) = torch.arange(qkv.shape[1], device=qkv.device), heads.widths
            turned = torch.where((queries <= column) & (column < queries + keys), turned - qkv[roots], turned)
        ctx.save_for_backward(cos, sin)
        ctx.heads = heads
        return turned.to(dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _turned(d_out, cos, -sin, ctx.heads).flatten(1), None, None, None, None, None


def rope(qkv: Tensor, cos: Tensor, sin: Tensor, roots: Tensor | None, heads: Heads, dtype: torch.dtype) -> Tensor:
    return (Rope.apply if torch.compiler.is_compiling() else reference.rope)(qkv, cos, sin, roots, heads, dtype)
