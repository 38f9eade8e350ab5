"""Compare tensors of the same encoding exactly. Only rows whose bytes differ are decoded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from finecut.audit.results import TensorResult, round_significant
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.quantization.encoding import UndecodableError
from finecut.formats.support.parallel import iter_parallel_results
from finecut.formats.support.progress import Progress, ignore_progress
from finecut.formats.tensors.ranges import expand_ranges, to_ranges
from finecut.formats.tensors.raw_array import Indices, are_rows_equal
from finecut.formats.tensors.tensor import Tensor

TensorPair = tuple[Tensor, Tensor]

_DECODE_BYTES = 1 << 18  # Raw bytes per decode call: the decoded floats fit in a core's cache.
_JOB_BYTES = 1 << 24


@dataclass
class _DifferenceStatistics:
    """Statistics of the changed rows in a row range. Adding two merges their ranges."""

    changed_rows: Indices
    changed_column_mask: NDArray[np.bool_] | None = None
    """None if no row was decoded."""
    squared_change: float = 0.0
    squared_column_norms: NDArray[np.float64] | None = None
    """Of the original, over the changed rows only."""
    largest_change: float = 0.0

    def __add__(self, other: _DifferenceStatistics) -> _DifferenceStatistics:
        rows = np.concatenate([self.changed_rows, other.changed_rows])
        if self.changed_column_mask is None or other.changed_column_mask is None:
            return replace(other if self.changed_column_mask is None else self, changed_rows=rows)
        assert self.squared_column_norms is not None and other.squared_column_norms is not None
        return _DifferenceStatistics(
            rows,
            self.changed_column_mask | other.changed_column_mask,
            self.squared_change + other.squared_change,
            self.squared_column_norms + other.squared_column_norms,
            float(np.maximum(self.largest_change, other.largest_change)),
        )


def compare_bytes(
    pairs: Mapping[str, TensorPair], progress: Progress = ignore_progress
) -> dict[str, TensorResult]:
    """Return `identical` or `changed` for each pair of tensors of equal shape and encoding."""
    jobs = [
        (name, start, stop)
        for name, (original, _) in pairs.items()
        for start, stop in original.parts[0].iter_chunks(_JOB_BYTES)
    ]
    job_statistics = iter_parallel_results(
        lambda job: _compare_row_range(pairs[job[0]], *job[1:]), jobs
    )
    results = {name: TensorResult(name, "identical") for name in pairs}
    compared_bytes, total_bytes = 0, sum(original.nbytes for original, _ in pairs.values())
    for name, group in groupby(zip(jobs, job_statistics, strict=True), key=lambda item: item[0][0]):
        original, _ = pairs[name]
        if chunks := [statistics for _, statistics in group if statistics]:
            results[name] = _build_changed_result(name, original, sum(chunks[1:], chunks[0]))
        compared_bytes += original.nbytes
        progress("Comparing", compared_bytes, total_bytes)
    return results


def add_token_text(result: TensorResult, model: Checkpoint) -> TensorResult:
    """Add the token text of the changed rows of `model`'s embedding matrix or LM head."""
    prefixes = tuple(
        name.removesuffix("weight") for name in (model.embedding, model.stored_head_name) if name
    )
    if not result.rows or not result.name.startswith(prefixes):
        return result
    try:
        format_token = model.vocabulary.format_token
    except FinecutError:  # A malformed tokenizer is reported separately and must not hide `result`.
        return result
    return replace(result, tokens=tuple(map(format_token, expand_ranges(result.rows))))


def _compare_row_range(pair: TensorPair, start: int, stop: int) -> _DifferenceStatistics | None:
    part_pairs = list(zip(pair[0].parts, pair[1].parts, strict=True))
    if all(are_rows_equal(original, received, start, stop) for original, received in part_pairs):
        return None
    chunk_row_count = max(1, _DECODE_BYTES // pair[0].parts[0].row_bytes)
    chunks = [
        _measure_difference(pair, chunk_start, min(chunk_start + chunk_row_count, stop))
        for chunk_start in range(start, stop, chunk_row_count)
    ]
    return sum(chunks[1:], chunks[0])


def _measure_difference(pair: TensorPair, start: int, stop: int) -> _DifferenceStatistics:
    original_parts, received_parts = (
        [part.read(start, stop) for part in tensor.parts] for tensor in pair
    )
    part_pairs = zip(original_parts, received_parts, strict=True)
    row_masks = [(original != received).any(axis=1) for original, received in part_pairs]
    rows = np.flatnonzero(np.any(row_masks, axis=0))
    if not len(rows):
        return _DifferenceStatistics(rows)
    if len(rows) < stop - start:
        original_parts = [part[rows] for part in original_parts]
        received_parts = [part[rows] for part in received_parts]
    try:
        original_values = pair[0].encoding.decode(original_parts)
        change = pair[1].encoding.decode(received_parts)
    except UndecodableError:
        return _DifferenceStatistics(rows + start)
    with np.errstate(all="ignore"):  # A NaN or an overflow only makes the magnitude unknown.
        change -= original_values
        return _DifferenceStatistics(
            rows + start,
            np.asarray(change.any(axis=0)),
            float(np.einsum("ij,ij->i", change, change).sum(dtype=np.float64)),
            np.einsum("ij,ij->j", original_values, original_values).astype(np.float64),
            float(np.maximum(change.max(), -change.min())),
        )


def _build_changed_result(
    name: str, tensor: Tensor, statistics: _DifferenceStatistics
) -> TensorResult:
    rows, column_mask = statistics.changed_rows, statistics.changed_column_mask
    row_fraction = len(rows) / tensor.rows
    column_fraction = 1.0 if column_mask is None else float(column_mask.mean()) or 1.0
    # An edit of a few rows leaves some columns equal by chance, so report the more selective axis.
    report_rows = row_fraction < 1 and row_fraction <= max(column_fraction, 0.5)
    report_columns = column_fraction < 1 and column_fraction <= max(row_fraction, 0.5)
    result = TensorResult(name, "changed", rows=to_ranges(rows) if report_rows else None)
    if column_mask is None or statistics.squared_column_norms is None:
        note = f"{tensor.encoding.name} cannot be decoded to measure the change"
        return replace(result, note=note)
    squared_norm = statistics.squared_column_norms[column_mask if report_columns else ...].sum()
    with np.errstate(all="ignore"):
        relative_change = np.sqrt(statistics.squared_change / squared_norm)
    return replace(
        result,
        columns=to_ranges(np.flatnonzero(column_mask)) if report_columns else None,
        relative_change=round_significant(relative_change, digits=4),
        largest_change=round_significant(statistics.largest_change, digits=4),
    )
