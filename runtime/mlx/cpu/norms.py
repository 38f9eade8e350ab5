"""`mx.fast`'s norms and RoPE as NumPy kernels, with the same signatures."""

from functools import lru_cache
from typing import Any

import numpy as np

from finecut.formats.quantization.encoding import Floats
from finecut.runtime.mlx.cpu.kernels import Array, define_kernel, to_numpy


def rms_norm(x: Array, weight: Array | None, eps: float) -> Array:
    return _apply_norm(x, weight, None, eps, centred=False)


def layer_norm(x: Array, weight: Array | None, bias: Array | None, eps: float) -> Array:
    return _apply_norm(x, weight, bias, eps, centred=True)


def _apply_norm(
    x: Array, weight: Array | None, bias: Array | None, eps: float, centred: bool
) -> Array:
    gain = np.float32(1) if weight is None else to_numpy(weight)

    def subtract_mean(values: Floats) -> Floats:
        return values - values.mean(axis=-1, keepdims=True) if centred else values

    def compute_mean_product(a: Floats, b: Floats) -> Floats:
        result: Floats = np.vecdot(a, b)[..., None] / np.float32(a.shape[-1])
        return result

    def normalize(values: Floats) -> tuple[Floats, Floats]:
        values = subtract_mean(values)
        inverse_rms = 1 / np.sqrt(compute_mean_product(values, values) + np.float32(eps))
        return values * inverse_rms, inverse_rms

    def forward(values: Floats) -> Floats:
        result = normalize(values)[0]
        result *= gain
        if bias is not None:
            result += to_numpy(bias)
        return result

    def backward(gradient: Floats, values: Floats) -> Floats:
        normalized, inverse_rms = normalize(values)
        gradient = gradient * gain
        return (
            subtract_mean(gradient) - normalized * compute_mean_product(gradient, normalized)
        ) * inverse_rms

    return define_kernel(forward, backward)(x)


def rope(
    x: Array,
    dims: int,
    *,
    traditional: bool,
    base: float | None,
    scale: float,
    offset: Any,
    freqs: Array | None = None,
) -> Array:
    """`x` is `[batch, heads, tokens, head_dim]`. `offset` is a scalar, or one per batch row."""
    periods = base if freqs is None else to_numpy(freqs).tobytes()
    offsets = tuple(np.ravel(offset).tolist())
    cosines, sines = _compute_rope_tables(offsets, x.shape[-2], dims, periods, scale)
    half = dims // 2
    first = (..., slice(0, dims, 2) if traditional else slice(0, half))
    second = (..., slice(1, dims, 2) if traditional else slice(half, dims))

    def rotate(values: Floats, sines: Floats) -> Floats:
        result = np.empty(values.shape, np.float32)
        result[first] = values[first] * cosines - values[second] * sines
        result[second] = values[second] * cosines + values[first] * sines
        result[..., dims:] = values[..., dims:]
        return result

    return define_kernel(
        lambda values: rotate(values, sines), lambda gradient, _: rotate(gradient, -sines)
    )(x)


@lru_cache(maxsize=4)
def _compute_rope_tables(
    offsets: tuple[int, ...], token_count: int, dims: int, periods: float | bytes, scale: float
) -> tuple[Floats, Floats]:
    """Return the cosines and sines. They are cached, because every layer uses the same ones."""
    if isinstance(periods, bytes):
        wavelengths = np.frombuffer(periods, np.float32)
    else:
        wavelengths = (periods ** (np.arange(0, dims, 2) / dims)).astype(np.float32)
    positions = (np.array(offsets)[:, None] + np.arange(token_count)).astype(np.float32) * scale
    angles = (positions[:, None, :, None] / wavelengths).astype(np.float32)
    return np.cos(angles), np.sin(angles)
