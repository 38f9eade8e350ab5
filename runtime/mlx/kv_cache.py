"""Attention for mlx-lm's networks, over mlx-lm's KV caches or over one for each batch slot."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from finecut.runtime.mlx.cpu import kernels
from finecut.runtime.mlx.cpu.attention import (
    AttentionMask,
    CausalMask,
    compute_attention,
    compute_decode_attention,
)
from finecut.runtime.mlx.cpu.kernels import Array, evaluate_to_numpy, is_cpu_backend, to_numpy

_MIN_CAPACITY_INCREMENT = 128


class SequenceKvCache:
    """One layer's keys and values for one sequence. A CPU uses NumPy arrays, to write in place."""

    def __init__(self) -> None:
        self.length = 0
        self._buffers: list[Any] = []

    def extend(self, keys: Any, values: Any) -> tuple[Any, Any]:
        """Append `[1, heads, tokens, head_dim]` arrays, and return all cached keys and values."""
        start, stop = self.length, self.length + keys.shape[2]
        if not self._buffers or stop > self._buffers[0].shape[2]:
            zeros = np.zeros if isinstance(keys, np.ndarray) else mx.zeros
            capacity = stop + max(_MIN_CAPACITY_INCREMENT, stop // 4)
            new_buffers = [
                zeros((*array.shape[:2], capacity, array.shape[3]), array.dtype)
                for array in (keys, values)
            ]
            for new_buffer, old_buffer in zip(new_buffers, self._buffers, strict=False):
                new_buffer[:, :, :start] = old_buffer[:, :, :start]
            self._buffers = new_buffers
        self._buffers[0][:, :, start:stop] = keys
        self._buffers[1][:, :, start:stop] = values
        self.length = stop
        return self._buffers[0][:, :, :stop], self._buffers[1][:, :, :stop]


class BatchKvCache:
    """Replaces a layer's KV cache during one forward pass. An idle slot's cache is None."""

    def __init__(self, slot_caches: Sequence[SequenceKvCache | None]) -> None:
        self._slot_caches = slot_caches
        lengths = [cache.length if cache else 0 for cache in slot_caches]
        self.offset = lengths[0] if len(slot_caches) == 1 else mx.array(lengths)

    def make_mask(self, token_count: int, window_size: int | None = None, **_: Any) -> CausalMask:
        return CausalMask(window_size)

    def update_and_fetch(self, keys: Array, values: Array) -> tuple[Array, Array]:
        """Return the new entries only. Slots differ in length, so `attend` caches them."""
        return keys, values

    def attend(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        scale: float,
        mask: CausalMask,
        softcap: float = 0,
    ) -> Array:
        """Cache `keys` and `values`, and compute each slot's attention. `softcap` is CPU-only."""
        if is_cpu_backend():
            queries, keys, values = evaluate_to_numpy([queries, keys, values])
        cached_by_row = {
            row: cache.extend(keys[row : row + 1], values[row : row + 1])
            for row, cache in enumerate(self._slot_caches)
            if cache is not None
        }
        result = (np if is_cpu_backend() else mx).zeros(
            (*queries.shape[:3], values.shape[3]), keys.dtype
        )
        if is_cpu_backend() and queries.shape[2] == 1:
            rows, visible = list(cached_by_row), list(cached_by_row.values())
            if window := mask.window:
                visible = [(k[:, :, -window:], v[:, :, -window:]) for k, v in visible]
            result[rows] = compute_decode_attention(queries[rows], visible, scale, softcap)
        else:
            attention = (
                partial(compute_attention, cap=softcap)
                if is_cpu_backend()
                else _compute_gpu_attention
            )
            for row, (k, v) in cached_by_row.items():
                result[row : row + 1] = attention(queries[row : row + 1], k, v, scale, mask)
        return mx.array(result)


def compute_softcapped_attention(
    module: Any, x: Array, mask: CausalMask, cache: BatchKvCache
) -> Array:
    """Run Gemma 2's attention layer. mlx-lm inlines it in a form that needs its own cache type."""
    queries, keys, values = (
        projection(x).reshape(*x.shape[:2], -1, module.head_dim).swapaxes(1, 2)
        for projection in (module.q_proj, module.k_proj, module.v_proj)
    )
    queries, keys = (module.rope(array, offset=cache.offset) for array in (queries, keys))
    output = cache.attend(queries, keys, values, module.scale, mask, module.attn_logit_softcapping)
    return module.o_proj(output.swapaxes(1, 2).reshape(*x.shape[:2], -1))


def _compute_gpu_attention(queries: Any, keys: Any, values: Any, scale: float, mask: Any) -> Any:
    mlx_mask: Any = "causal"
    if mask.window:
        key_count = keys.shape[2]
        query_positions = range(key_count - queries.shape[2], key_count)
        mlx_mask = mx.array(~mask.compute_masked_positions(query_positions, range(key_count)))
    return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mlx_mask)


def scaled_dot_product_attention(
    queries: Array,
    keys: Array,
    values: Array,
    cache: Any,
    scale: float,
    mask: Any,
    sinks: Array | None = None,
) -> Array:
    """Replace mlx-lm's function of the same name and signature."""
    if isinstance(cache, BatchKvCache):
        return cache.attend(queries, keys, values, scale, mask)
    if is_cpu_backend() and sinks is None:
        cpu_mask: AttentionMask = CausalMask() if isinstance(mask, str) else None
        if isinstance(mask, mx.array):
            cpu_mask = np.asarray(mask) if mask.dtype == mx.bool_ else to_numpy(mask)
        return kernels.apply_attention(queries, keys, values, scale, cpu_mask)
    return mx.fast.scaled_dot_product_attention(
        queries, keys, values, scale=scale, mask=mask, sinks=sinks
    )
