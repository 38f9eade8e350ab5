"""Separate edits from quantization noise by testing each row and column against the error model.

The score of a row or column is its mean squared z-score, which is about 1 for unedited weights.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from finecut.audit.results import TensorResult, round_significant
from finecut.audit.tensors import low_rank
from finecut.audit.tensors.residuals import Residual, compute_residual, list_error_sources
from finecut.audit.tensors.views import WeightPair
from finecut.formats.tensors.ranges import to_ranges

AxisScores = NDArray[np.float64]
InclusionMask = NDArray[np.bool_]

# Score limits for large samples. `_adjust_limit` raises them for small ones.
TENSOR_LIMIT, ROW_LIMIT, COLUMN_LIMIT, UNEVEN_COLUMN_LIMIT = 1.3, 2.0, 3.0, 8.0
_MAX_PASSES = 5
_MAX_OUTLIER_FRACTION = 0.9


@dataclass(frozen=True)
class _ErrorScores:
    """The score of each row, of each column and of the whole weight, with their limits."""

    row_scores: AxisScores
    column_scores: AxisScores
    row_limit: float
    column_limit: float
    mean_score: float
    mean_limit: float

    @property
    def is_within_limits(self) -> bool:
        return bool(
            self.row_scores.max() <= self.row_limit
            and self.column_scores.max() <= self.column_limit
            and self.mean_score <= self.mean_limit
        )

    def compute_outlier_ratios(
        self, row_mask: InclusionMask, column_mask: InclusionMask
    ) -> tuple[AxisScores, AxisScores]:
        """Return a ratio for each row and each column. A ratio above 1 marks an outlier."""
        return (
            _divide_by_limit(self.row_scores, self.row_limit, row_mask),
            _divide_by_limit(self.column_scores, self.column_limit, column_mask),
        )

    def is_diffuse(
        self, row_mask: InclusionMask, column_mask: InclusionMask, limit_factor: float
    ) -> bool:
        """Whether the mean score would remain high without the outlier rows and columns."""
        row_ratios, column_ratios = self.compute_outlier_ratios(row_mask, column_mask)
        inlier_score = self.row_scores[row_mask & (row_ratios <= 1)].mean() - self.mean_score
        inlier_score += self.column_scores[column_mask & (column_ratios <= 1)].mean()
        return bool(inlier_score > max(limit_factor * self.mean_limit, 0.3 * self.mean_score))


def compare_quantized(pair: WeightPair) -> TensorResult:
    """Return `quantized` or `changed`, with rows and columns in canonical order."""
    with np.errstate(all="ignore"):  # An overflow or a NaN correctly makes its row an outlier.
        row_mask, column_mask = (np.ones(size, bool) for size in pair.shape)
        scores = _compute_scores(pair, row_mask, column_mask, correct_artifacts=False)
        distinct_rows = _find_distinct_rows(scores)
        sampled_rows = low_rank.sample_rows(np.flatnonzero(distinct_rows))
        sample = compute_residual(pair, sampled_rows)
        result = _build_quantized_result(pair, scores, sample)
        if scores.is_within_limits and not low_rank.has_spike(sample):
            return result

        is_localized = not scores.is_diffuse(row_mask, column_mask, limit_factor=1.2)
        if is_localized and scores.is_within_limits:
            corrected_sample = compute_residual(pair, sampled_rows, correct_artifacts=True)
            is_localized = not low_rank.has_spike(corrected_sample)
        elif is_localized:
            row_mask, column_mask, is_localized = _exclude_outliers(pair, distinct_rows)

        if not is_localized:
            # The correction removes a quantizer's spikes but distorts a large update, so try both.
            samples = sample, compute_residual(pair, sampled_rows, correct_artifacts=True)
            updates = list(filter(None, map(low_rank.find_low_rank_update, samples)))
            return replace(
                result,
                status="changed",
                rank=min((update.rank for update in updates), default=None),
                relative_change=round_significant(updates[0].relative_norm)
                if updates
                else _compute_relative_change(pair),
            )
        if row_mask.all() and column_mask.all():
            return result
        return replace(
            result,
            status="changed",
            rows=to_ranges(np.flatnonzero(~row_mask)) or None,
            columns=to_ranges(np.flatnonzero(~column_mask)) or None,
            relative_change=_compute_relative_change(pair, (row_mask, column_mask)),
        )


def _compute_scores(
    pair: WeightPair, row_mask: InclusionMask, column_mask: InclusionMask, correct_artifacts: bool
) -> _ErrorScores:
    """Score every row over the included columns, and every column over the included rows."""
    row_sums, column_sums = np.empty(len(row_mask)), np.zeros(len(column_mask))
    excluded_columns = np.flatnonzero(~column_mask)
    for chunk in pair.iter_row_chunks():
        residual = compute_residual(pair, chunk, correct_artifacts)
        z_scores = np.divide(residual.error, residual.deviation, out=residual.error)
        z_scores[:, excluded_columns] = 0
        row_sums[chunk.start : chunk.stop] = np.vecdot(z_scores, z_scores)
        z_scores[~row_mask[chunk.start : chunk.stop]] = 0
        column_sums += np.einsum("ij,ij->j", z_scores, z_scores)
    row_count, column_count = max(1, int(row_mask.sum())), max(1, int(column_mask.sum()))
    is_uneven = any(model and model.has_uneven_columns for _, model in list_error_sources(pair))
    return _ErrorScores(
        row_scores=np.nan_to_num(row_sums / column_count, nan=np.inf, posinf=np.inf),
        column_scores=np.nan_to_num(column_sums / row_count, nan=np.inf, posinf=np.inf),
        row_limit=_adjust_limit(ROW_LIMIT, column_count),
        column_limit=_adjust_limit(UNEVEN_COLUMN_LIMIT if is_uneven else COLUMN_LIMIT, row_count),
        mean_score=column_sums.sum() / (row_count * column_count),
        mean_limit=_adjust_limit(TENSOR_LIMIT, row_count * column_count),
    )


def _adjust_limit(base_limit: float, sample_size: int) -> float:
    """Allow for the sampling variance of a mean of `sample_size` squares."""
    return float(base_limit + 8 / np.sqrt(sample_size) + 20 / sample_size)


def _divide_by_limit(scores: AxisScores, limit: float, mask: InclusionMask) -> AxisScores:
    """Divide by `limit`, scaled up if even the first decile is elevated, as after fine-tuning."""
    included_scores = np.sort(scores[mask])
    first_decile = min(float(included_scores[len(included_scores) // 10]), 1e30)
    ratios: AxisScores = scores * mask / limit / max(1.0, first_decile / TENSOR_LIMIT)
    return np.nan_to_num(ratios)


def _find_distinct_rows(scores: _ErrorScores) -> InclusionMask:
    """Exclude repeats of a row, as a ban writes them: their errors are not independent samples.

    Equal scores identify the repeats. Rows with no error and outlier rows are always included.
    """
    mask = np.zeros(len(scores.row_scores), bool)
    mask[np.unique(scores.row_scores, return_index=True)[1]] = True
    mask |= (scores.row_scores == 0) | ~(scores.row_scores <= scores.row_limit)
    return mask


def _exclude_outliers(
    pair: WeightPair, distinct_rows: InclusionMask
) -> tuple[InclusionMask, InclusionMask, bool]:
    """Return masks of the unchanged rows and columns, and whether their error is only noise.

    A changed row also raises every column's score slightly. Each pass therefore excludes the
    outliers of the axis with the larger ratio, and then rescores the other axis without them.
    """
    row_mask, column_mask = (np.ones(size, bool) for size in pair.shape)
    for _ in range(_MAX_PASSES):
        included_rows = row_mask & distinct_rows
        scores = _compute_scores(pair, included_rows, column_mask, correct_artifacts=True)
        scores.row_scores[~row_mask] = 0
        if scores.is_within_limits:
            sampled_rows = low_rank.sample_rows(np.flatnonzero(included_rows))
            sample = compute_residual(pair, sampled_rows, correct_artifacts=True)
            sample.error[:, ~column_mask] = 0
            return row_mask, column_mask, not low_rank.has_spike(sample)
        row_ratios, column_ratios = scores.compute_outlier_ratios(row_mask, column_mask)
        max_ratios = float(row_ratios.max()), float(column_ratios.max())
        if max(max_ratios) <= 1 or scores.is_diffuse(row_mask, column_mask, limit_factor=1):
            break
        if _compute_axis_priority(column_ratios) > _compute_axis_priority(row_ratios):
            mask, ratios = column_mask, column_ratios
        else:
            mask, ratios = row_mask, row_ratios
        mask &= ~((ratios > 1) & (ratios >= min(max_ratios) / 2))
        if mask.mean() < 1 - _MAX_OUTLIER_FRACTION:
            break
    return row_mask, column_mask, False


def _compute_axis_priority(ratios: AxisScores) -> tuple[float, float]:
    # A NaN gives both axes the same maximum. The axis with fewer entries at it takes priority.
    return float(ratios.max()), -float(np.mean(ratios == ratios.max()))


def _compute_relative_change(
    pair: WeightPair, unchanged_masks: tuple[InclusionMask, InclusionMask] | None = None
) -> float | None:
    """Return the norm of the change net of the expected noise, relative to the original's norm.

    With `unchanged_masks`, both norms cover only the rows and columns that the masks exclude.
    """
    squared_change = squared_norm = 0.0
    for chunk in pair.iter_row_chunks():
        region = None
        if unchanged_masks:
            row_mask, column_mask = unchanged_masks
            region = ~(row_mask[chunk.start : chunk.stop, None] & column_mask)
            if not region.any():
                continue
        residual = compute_residual(pair, chunk)
        squared_error, squared_noise, squared_original = (
            float(np.square(values if region is None else values[region]).sum())
            for values in (residual.error, residual.deviation, residual.original)
        )
        squared_change = squared_change + squared_error - squared_noise
        squared_norm += squared_original
    return round_significant(np.sqrt(np.maximum(squared_change, 0) / squared_norm))


def _build_quantized_result(
    pair: WeightPair, scores: _ErrorScores, sample: Residual
) -> TensorResult:
    """Return a `quantized` result with the noise level and the smallest detectable changes."""
    row_norms = np.linalg.norm(sample.original, axis=1)
    is_nonzero = row_norms > 0
    row_noise = np.linalg.norm(sample.deviation, axis=1)[is_nonzero] / row_norms[is_nonzero]
    noise = float(np.median(row_noise)) if len(row_noise) else 0.0
    # A sign that an edit flips is indistinguishable from one that the quantizer flips for parity.
    has_parity = any(model and model.has_sign_parity for _, model in list_error_sources(pair))
    parity_factor = 1.25 if has_parity else 1

    def compute_smallest_change(limit: float) -> float | None:
        # Artifact correction removes up to a quarter of the error, and the step size grows with
        # the changed row's norm.
        fraction = parity_factor * noise * np.sqrt(1.25 * limit - 1)
        return round_significant(fraction * np.sqrt(1 + fraction**2))

    smallest_rank_one_change = None
    if min(sample.error.shape) >= low_rank.MIN_DIMENSION:
        threshold = low_rank.compute_spike_threshold(*sample.error.shape)
        smallest_rank_one_change = round_significant(1.3 * noise * (1 + noise**2) * threshold)
    return TensorResult(
        "",
        "quantized",
        noise=round_significant(noise),
        smallest_row_change=compute_smallest_change(scores.row_limit),
        smallest_column_change=compute_smallest_change(scores.column_limit),
        smallest_rank_one_change=smallest_rank_one_change,
    )
