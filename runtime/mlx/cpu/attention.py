"""Grouped-query attention in NumPy.

Arrays are `[batch, heads, tokens, head_dim]`. `d_x` is the gradient with respect to `x`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finecut.formats.quantization.encoding import Floats
from finecut.runtime.thread_budget import map_blas_work

_QUERY_BLOCK_SIZE = 64


@dataclass(frozen=True)
class CausalMask:
    """Each query attends to its own position and earlier ones, up to `window` in total."""

    window: int | None = None

    def compute_masked_positions(self, queries: range, keys: range) -> NDArray[np.bool_]:
        """Return a `[queries, keys]` array that is true where the key is masked for the query."""
        distance = np.subtract.outer(queries, keys)
        is_masked: NDArray[np.bool_] = (distance < 0) | (distance >= (self.window or np.inf))
        return is_masked


AttentionMask = CausalMask | NDArray[Any] | None
"""A boolean array is true where a key is visible. Any other array is added to the scores."""


def compute_attention(
    queries: Floats,
    keys: Floats,
    values: Floats,
    scale: float,
    mask: AttentionMask,
    cap: float = 0,
) -> Floats:
    """Process the queries in blocks, which fit the CPU cache and skip fully masked keys."""
    batch_size, head_count, query_count, _ = queries.shape
    result = np.empty((batch_size, head_count, query_count, values.shape[-1]), np.float32)

    def attend_block(start: int) -> None:
        rows = slice(start, min(start + _QUERY_BLOCK_SIZE, query_count))
        weights, key_span = _compute_unnormalized_weights(queries, keys, scale, mask, rows, cap)
        block = weights @ values[:, :, key_span]
        block /= weights.sum(axis=-1, keepdims=True)
        result[:, :, rows] = block.reshape(batch_size, head_count, -1, values.shape[-1])

    map_blas_work(attend_block, range(0, query_count, _QUERY_BLOCK_SIZE))
    return result


def compute_decode_attention(
    queries: Floats, caches: Sequence[tuple[Floats, Floats]], scale: float, cap: float = 0
) -> Floats:
    """Attend from one query per batch row to the keys and values in that row's entry of `caches`.

    The rows' scores are concatenated, so that a few NumPy calls compute every softmax.
    """
    lengths = [keys.shape[2] for keys, _ in caches]
    offsets = [0, *accumulate(lengths)]
    grouped = queries.reshape(len(caches), caches[0][0].shape[1], -1, queries.shape[-1])
    grouped = grouped * np.float32(scale)
    scores = np.concatenate([q @ k[0].mT for q, (k, _) in zip(grouped, caches, strict=True)], -1)
    scores = _apply_softcap(scores, cap)
    scores -= np.maximum.reduceat(scores, offsets[:-1], -1).repeat(lengths, -1)
    np.exp(scores, out=scores)
    scores /= np.add.reduceat(scores, offsets[:-1], -1).repeat(lengths, -1)
    spans = zip(pairwise(offsets), caches, strict=True)
    result = np.concatenate([scores[..., a:b] @ values for (a, b), (_, values) in spans])
    return result.reshape(*queries.shape[:3], -1)


def compute_attention_gradients(
    gradient: Floats,
    queries: Floats,
    keys: Floats,
    values: Floats,
    scale: float,
    mask: AttentionMask,
) -> tuple[Floats, Floats, Floats]:
    """Return the gradients of the queries, the keys and the values."""
    batch_size, head_count, query_count, head_dim = queries.shape
    d_queries, d_keys, d_values = (np.zeros(a.shape, a.dtype) for a in (queries, keys, values))
    for start in range(0, query_count, _QUERY_BLOCK_SIZE):
        rows = slice(start, min(start + _QUERY_BLOCK_SIZE, query_count))
        weights, key_span = _compute_unnormalized_weights(queries, keys, scale, mask, rows)
        weights /= weights.sum(axis=-1, keepdims=True)
        d_outputs = _group_query_heads(gradient[:, :, rows], keys)
        d_values[:, :, key_span] += weights.mT @ d_outputs
        d_scores = d_outputs @ values[:, :, key_span].mT
        d_scores -= (d_scores * weights).sum(axis=-1, keepdims=True)
        d_scores *= weights * scale
        d_grouped = d_scores @ keys[:, :, key_span]
        d_queries[:, :, rows] = d_grouped.reshape(batch_size, head_count, -1, head_dim)
        d_keys[:, :, key_span] += d_scores.mT @ _group_query_heads(queries[:, :, rows], keys)
    return d_queries, d_keys, d_values


def _group_query_heads(queries: Floats, keys: Floats) -> Floats:
    """Stack the query heads that share a key head, so that one matmul covers them."""
    return queries.reshape(*keys.shape[:2], -1, queries.shape[-1])


def _apply_softcap(scores: Floats, cap: float) -> Floats:
    return np.tanh(scores / cap) * cap if cap else scores


def _compute_unnormalized_weights(
    queries: Floats,
    keys: Floats,
    scale: float,
    mask: AttentionMask,
    rows: slice,
    cap: float = 0,
) -> tuple[Floats, slice]:
    """Return the softmax numerators for the queries in `rows`, and the span of keys they cover."""
    past_length = keys.shape[2] - queries.shape[2]
    positions = range(past_length + rows.start, past_length + rows.stop)
    key_span = slice(0, keys.shape[2])
    if isinstance(mask, CausalMask):
        first_key = max(0, positions.start + 1 - mask.window) if mask.window else 0
        key_span = slice(first_key, positions.stop)
    grouped = _group_query_heads(queries[:, :, rows] * np.float32(scale), keys)
    scores = _apply_softcap(grouped @ keys[:, :, key_span].mT, cap)
    head_scores = scores.reshape(*queries.shape[:2], len(positions), -1)
    if isinstance(mask, CausalMask):
        if len(positions) > 1:
            masked_keys = range(key_span.start, key_span.stop) if mask.window else positions
            is_masked = mask.compute_masked_positions(positions, masked_keys)
            np.copyto(head_scores[..., -len(masked_keys) :], -np.inf, where=is_masked)
    elif mask is not None:
        block_mask = mask[..., rows, :] if mask.shape[-2] > 1 else mask
        if block_mask.dtype == bool:
            block_mask = np.where(block_mask, 0, np.finfo(np.float32).min)
        head_scores += block_mask
    scores -= scores.max(axis=-1, keepdims=True)
    return np.exp(scores, out=scores), key_span
