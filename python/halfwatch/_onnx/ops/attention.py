"""The attention and rotary ops of ONNX Runtime. ONNX's own are functions, and expand."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .indexing import gather
from .linear import gemm, matmul, scaled_matmul
from .rounding import softmax
from .table import inner, op, require


def _heads(x: Tensor, count: int) -> Tensor:
    """[batch, heads, tokens, size], if it is not that already."""
    return x if x.dim() == 4 else x.unflatten(-1, (count, -1)).transpose(1, 2)


def _causal(queries: int, keys: int, window: int = -1) -> Tensor:
    age = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    return (age >= 0) if window < 0 else (age >= 0) & (age < window)


def _padding(mask: Tensor | None, query: Tensor, keys: int, value: float) -> Tensor | None:
    """What to add to the scores, from a mask of ones or from the ends and starts of the rows."""
    if mask is None:
        return None
    require(mask.dim() in (2, 3) or mask.shape in ((len(query),), (2 * len(query),)))
    if mask.dim() == 1:
        ends, starts, places = (
            mask[: len(query), None],
            mask[len(query) :, None],
            torch.arange(keys),
        )
        mask = (places < ends) & (places >= starts) if len(starts) else places < ends
    hidden = (mask[:, None] if mask.dim() == 3 else mask[:, None, None]) <= 0
    lowest = max(value, torch.finfo(query.dtype).min)
    return query.new_zeros(hidden.shape).masked_fill(hidden, lowest)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    biases: Sequence[Tensor | None],
    seen: Tensor | None,
    softcap: float = 0,
) -> Tensor:
    """The scores have the operands' dtype, as in the kernels that any hardware can fall back on."""
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    scores = inner(scaled_matmul(query, key.mT, scale or query.shape[-1] ** -0.5))
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    for bias in biases:
        scores = scores if bias is None else scores + bias
    if seen is not None:
        scores = scores.masked_fill(~seen, torch.finfo(scores.dtype).min)
    return matmul(softmax(scores, -1), value).transpose(1, 2).flatten(2)


@op("com.microsoft.Attention", "matmul")
def attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    *,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0,
    unidirectional: int = 0,
    outputs: int,
) -> Any:
    require(not do_rotary and not past_present_share_buffer)
    packed = inner(gemm(x, weight, bias))
    parts = packed.split(list(qkv_hidden_sizes) or packed.shape[-1] // 3, -1)
    query, key, value = (_heads(part, num_heads) for part in parts)
    if past is not None:
        key, value = torch.cat([past[0], key], 2), torch.cat([past[1], value], 2)
    seen = _causal(query.shape[2], key.shape[2]) if unidirectional else None
    padding = _padding(mask, query, key.shape[2], mask_filter_value)
    y = _attend(query, key, value, scale, [score_bias, padding], seen)
    return y if outputs == 1 else (y, torch.stack([key, value]))


@op("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *others: Tensor | None,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    scale: float = 0,
    unidirectional: int = 0,
    outputs: int,
) -> Any:
    require(outputs <= 3 and all(one is None for one in others))
    if key is None:  # packed as [batch, tokens, heads, 3, size]
        query, key, value = (part.flatten(2) for part in query.unbind(3))
    elif value is None:
        key, value = (part.flatten(2) for part in key.unbind(3))
    if bias is not None:
        width = query.shape[-1]
        query = inner(query + bias[:width])
        if key.dim() == 3:
            key, value = inner(key + bias[width : 2 * width]), inner(value + bias[2 * width :])
    query, key, value = (_heads(part, num_heads) for part in (query, key, value))
    if past_key is not None and past_value is not None:
        key, value = torch.cat([past_key, key], 2), torch.cat([past_value, value], 2)
    seen = _causal(query.shape[2], key.shape[2]) if unidirectional else None
    padding = _padding(mask, query, key.shape[2], mask_filter_value)
    return _attend(query, key, value, scale, [score_bias, padding], seen), key, value


def _rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Of [batch, heads, tokens, size]. The tables may cover only the start of each head."""
    cos, sin = gather(cos, positions)[:, None], gather(sin, positions)[:, None]
    turned, rest = x[..., : 2 * cos.shape[-1]], x[..., 2 * cos.shape[-1] :]
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    pairs = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    return torch.cat([pairs.flatten(-2), rest], -1)


@op("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    require(not is_packed_batching and scale == 1)
    heads = _heads(x, num_heads or x.shape[-1] // (2 * cos.shape[-1]))
    if positions.dim() < 2:  # the first of them
        positions = positions + torch.arange(heads.shape[2])[None]
    half = (rotary_embedding_dim or heads.shape[-1]) // 2
    y = _rotated(heads, positions, cos[:, :half], sin[:, :half], interleaved)
    return y if x.dim() == 4 else y.transpose(1, 2).flatten(2)


@op("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    score_bias: Tensor | None = None,
    *others: Tensor | None,
    do_rotary: int = 0,
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    rotary_interleaved: int = 0,
    scale: float = 0,
    smooth_softmax: int = 0,
    softcap: float = 0,
    outputs: int,
) -> Any:
    total, tokens = int(total_length), query.shape[1]
    require(outputs <= 3 and smooth_softmax != 1 and all(one is None for one in others))
    require((last_positions == total - 1).all())
    if key is None or value is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        query, key, value = _heads(query, sum(counts)).split(counts, 1)
    query = _heads(query, num_heads)
    key, value = _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    if do_rotary and cos is not None and sin is not None:
        positions = torch.arange(total - tokens, total)[None] if positions is None else positions
        query, key = (
            inner(_rotated(part, positions, cos, sin, rotary_interleaved)) for part in (query, key)
        )
    if past_key is not None and past_value is not None:  # which may have room for all that follows
        key, value = (
            torch.cat([past[:, :, : total - tokens], new, torch.zeros_like(past[:, :, total:])], 2)
            for past, new in ((past_key, key), (past_value, value))
        )
    seen = _causal(tokens, total, local_window_size)
    y = _attend(query, key[:, :, :total], value[:, :, :total], scale, [score_bias], seen, softcap)
    return y, key, value


@op("com.microsoft.RelativePositionBias", "index_select")
def relative_position_bias(
    table: Tensor, queries: Tensor, keys: Tensor, *, is_bidirectional: int = 0, max_distance: int
) -> Tensor:
    """T5's buckets: one for each short distance, and then ever wider ones."""
    ahead = torch.arange(int(keys)) - torch.arange(int(queries))[:, None]
    count = len(table) // 2 if is_bidirectional else len(table)
    distance, exact = ahead.abs() if is_bidirectional else (-ahead).clamp(min=0), count // 2
    share = (distance.clamp(min=exact) / exact).log() / math.log(max_distance / exact)
    far = (exact + (share * (count - exact)).long()).clamp(max=count - 1)
    buckets = distance.where(distance < exact, far) + (ahead > 0) * count * bool(is_bidirectional)
    return gather(table, buckets).permute(2, 0, 1)[None]
