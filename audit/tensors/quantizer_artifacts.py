"""Model the structured errors that quantizers introduce in addition to rounding.

If one input dominates the importance matrix, the quantizer fits a block's scale to that value
alone, and the block's other values have up to 60 times the usual error. A limit that high would
hide edits, so each kind of artifact is fitted and removed instead.
"""

import numpy as np
from numpy.typing import NDArray

from finecut.audit.tensors.error_model import ErrorModel
from finecut.formats.quantization.encoding import Floats

_SIGN_GROUP_SIZE = 8
_REFITTED_BLOCK_SIZE = 32
_CLIPPING_GROUP_SIZE = 16


def apply_quantizer_artifacts(error_model: ErrorModel, source: Floats, quantized: Floats) -> Floats:
    """Return `source` with the artifacts that best explain `quantized`. Both are in raw order."""
    if error_model.has_sign_parity:
        source = _flip_parity_signs(source, quantized)
    if error_model.max_shift:
        source = _shift_blocks(source, quantized, error_model)
    if error_model.refits_scale:
        source = _rescale_blocks(source, quantized)
    return _clip_groups(source, quantized, error_model) if error_model.uses_imatrix else source


def _flip_parity_signs(source: Floats, quantized: Floats) -> Floats:
    """Negate at most one value in each group of eight: the one with the largest sign mismatch."""
    products = (source * quantized).reshape(-1)
    group_starts = np.arange(0, source.size, _SIGN_GROUP_SIZE)
    candidates = group_starts + products.reshape(-1, _SIGN_GROUP_SIZE).argmin(axis=1)
    source = source.copy()
    source.reshape(-1)[candidates[products[candidates] < 0]] *= -1
    return source


def _shift_blocks(source: Floats, quantized: Floats, error_model: ErrorModel) -> Floats:
    source_blocks, quantized_blocks = (
        values.reshape(len(values), -1, error_model.block_size) for values in (source, quantized)
    )
    limit = error_model.max_shift * np.abs(source_blocks).max(axis=2, keepdims=True)
    shifts = (quantized_blocks - source_blocks).mean(axis=2, keepdims=True).clip(-limit, limit)
    return np.asarray(source_blocks + shifts).reshape(source.shape)


def _rescale_blocks(source: Floats, quantized: Floats) -> Floats:
    """Fit a bounded gain and offset to each block."""
    blocks, quantized_blocks = (
        values.reshape(len(values), -1, _REFITTED_BLOCK_SIZE) for values in (source, quantized)
    )
    centered = blocks - blocks.mean(axis=2, keepdims=True)
    slopes = np.vecdot(centered, quantized_blocks) / np.vecdot(centered, centered)
    blocks = blocks * (1 + _subtract_medians(slopes - 1).clip(-0.6, 1.5))
    block_max = np.abs(blocks).max(axis=2)
    offsets = _subtract_medians((quantized_blocks - blocks).mean(axis=2) / block_max)
    return np.asarray(blocks + offsets.clip(-0.5, 0.5) * block_max[..., None]).reshape(source.shape)


def _subtract_medians(block_values: Floats) -> Floats:
    """Remove what a whole row or column of blocks has in common, which only an edit produces."""
    block_values = np.nan_to_num(block_values, posinf=0, neginf=0)
    block_values -= np.median(block_values, axis=1, keepdims=True)
    return np.asarray(block_values - np.median(block_values, axis=0), np.float32)[..., None]


def _clip_groups(source: Floats, quantized: Floats, error_model: ErrorModel) -> Floats:
    """Clip each group of 16 values to the range of its quantized values, unless it was edited."""
    source_groups, quantized_groups = (
        values.reshape(-1, _CLIPPING_GROUP_SIZE).T.copy() for values in (source, quantized)
    )
    lower, upper = quantized_groups.min(axis=0, initial=0), quantized_groups.max(axis=0, initial=0)
    group_max = np.maximum(upper, -lower).reshape(len(source), -1)
    is_collapsed = group_max < 0.35 * np.abs(source_groups).max(axis=0).reshape(group_max.shape)
    is_edited = is_collapsed
    if error_model.has_uneven_columns:
        is_edited = _find_edited_groups(is_collapsed, group_max == 0)
    lower[is_edited.reshape(-1)], upper[is_edited.reshape(-1)] = -np.inf, np.inf
    return np.asarray(np.clip(source_groups, lower, upper).T.reshape(source.shape))


def _find_edited_groups(
    is_collapsed: NDArray[np.bool_], is_zero: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Select the collapsed groups that a quantizer cannot explain.

    The IQ types can collapse the one block that contains an important input. An edit collapses
    much of a row, or four adjacent groups (the columns of a head), or leaves exact zeros.
    """
    window = np.ones(4, int)
    is_run_start = np.convolve(is_collapsed.mean(axis=0) > 0.5, window)[3:] == 4
    is_in_run = np.convolve(is_run_start, window)[: len(is_run_start)] > 0
    is_edited_column = is_in_run | (is_zero.mean(axis=0) > 0.9)
    is_edited_row = is_collapsed.mean(axis=1, keepdims=True) > 0.25
    return np.asarray(is_collapsed & (is_edited_column | is_edited_row))
