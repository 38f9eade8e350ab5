"""Detect a low-rank change, in which no single row or column is an outlier.

The singular values of an m-by-n matrix of unit-variance noise end near √m + √n, the
Marchenko-Pastur edge. A low-rank update concentrates its energy in a few singular values above
that edge, called spikes. A sample of the rows is enough to detect them.
"""

from typing import NamedTuple

import numpy as np

from finecut.audit.tensors.residuals import Residual
from finecut.formats.tensors.raw_array import Indices

SPIKE_THRESHOLD = 1.6
"""The smallest spike, as a multiple of the noise edge. Unedited weights reach about 1.2."""
MAX_RANK = 128
MIN_DIMENSION = 16
"""A matrix with fewer rows or columns is not tested."""


class LowRankUpdate(NamedTuple):
    rank: int
    relative_norm: float
    """The update's norm divided by the original's."""


def sample_rows(rows: Indices, sample_size: int | None = None) -> Indices:
    """Draw a seeded random sample. A fixed stride could alias with the attention heads."""
    sample_size = sample_size or min(max(256, len(rows) // 16), 512)
    if len(rows) <= sample_size:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, sample_size, replace=False))


def has_spike(sample: Residual) -> bool:
    """Whether the top singular value of the standardized error is too large for noise."""
    z_scores = sample.z_scores
    if min(z_scores.shape) < MIN_DIMENSION:
        return False
    # Subspace iteration, starting from four evenly spaced rows.
    basis = np.linalg.qr(z_scores @ z_scores[:: len(z_scores) // 4][:4].T)[0]
    for _ in range(2):
        basis = np.linalg.qr(z_scores @ (basis.T @ z_scores).T)[0]
    projected = basis.T @ z_scores
    eigenvalues, eigenvectors = np.linalg.eigh(projected @ projected.T)
    singular_value, top_eigenvector = np.sqrt(eigenvalues[-1]), eigenvectors[:, -1]
    if not singular_value > SPIKE_THRESHOLD * _compute_noise_edge(z_scores.shape):
        return False
    # Similar rows have similar rounding errors. If the weights have a dominant direction, their
    # quantization error can therefore have a spike along it.
    weights = sample.original / sample.deviation
    weight_projections = (
        basis @ top_eigenvector @ weights,
        weights @ (top_eigenvector @ projected) / singular_value,
    )
    weight_spike = max(float(np.linalg.norm(projection)) for projection in weight_projections)
    return bool(singular_value * np.sqrt(np.mean(weights**2)) > SPIKE_THRESHOLD * weight_spike)


def find_low_rank_update(sample: Residual) -> LowRankUpdate | None:
    """Return the update that the spikes form, if the remaining error is only noise."""
    if min(sample.error.shape) < MIN_DIMENSION:
        return None
    # Scaling whole rows and columns equalizes the noise variance and preserves the rank.
    variance = np.square(sample.deviation)
    row_variance = variance.mean(axis=1, keepdims=True)
    column_factor = (variance / row_variance).mean(axis=0)
    row_variance = np.maximum(row_variance, 0.01 * np.median(row_variance))
    whitened = sample.error / np.sqrt(row_variance * column_factor).astype(np.float64)
    if not np.isfinite(whitened).all():
        return None
    min_dim, max_dim = sorted(whitened.shape)
    gram = whitened @ whitened.T if len(whitened) == min_dim else whitened.T @ whitened
    eigenvalues = np.linalg.eigvalsh(gram)
    # A large update scales the rounding error with the values, and adds floating-point error.
    norm_ratio = np.linalg.norm(sample.original + sample.error) / np.linalg.norm(sample.original)
    noise_variance = max(1.0, float(norm_ratio) ** 2, 1e-13 * eigenvalues[-1])
    threshold = 1.5 * noise_variance * _compute_noise_edge(whitened.shape) ** 2
    rank = int(np.sum(eigenvalues > threshold))
    if not 0 < rank <= min(MAX_RANK, 2 * min_dim // 3):
        return None
    # A full fine-tune has spikes too, but much of its energy is in the rest of the spectrum.
    bulk_variance = eigenvalues[:-rank].sum() / ((min_dim - rank) * (max_dim - rank))
    spike_variance = (eigenvalues[-rank:].sum() - rank * (min_dim + max_dim)) / whitened.size
    if bulk_variance - noise_variance > min(noise_variance, 0.15 * spike_variance):
        return None
    relative_norm = np.sqrt(spike_variance * variance.sum() / np.sum(sample.original**2))
    return LowRankUpdate(rank, float(relative_norm))


def compute_spike_threshold(row_count: int, column_count: int) -> float:
    """Return the smallest detectable rank-one change, in standard deviations per value."""
    # A spike of norm s gives a squared singular value of (s² + m)(s² + n) / s². Solve for s².
    singular_value = SPIKE_THRESHOLD * _compute_noise_edge((row_count, column_count))
    gap, value_count = singular_value**2 - row_count - column_count, row_count * column_count
    return float(np.sqrt((gap + np.sqrt(gap**2 - 4 * value_count)) / (2 * value_count)))


def _compute_noise_edge(shape: tuple[int, ...]) -> float:
    return float(np.sqrt(shape).sum())
