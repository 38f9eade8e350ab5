"""Compare all tensors of two models, each by the strictest method that its encodings allow."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from finecut.audit.results import Finding, TensorResult
from finecut.audit.tensors import low_rank
from finecut.audit.tensors.error_model import is_quantized
from finecut.audit.tensors.exact import add_token_text, compare_bytes
from finecut.audit.tensors.non_finite import NonFiniteTensor
from finecut.audit.tensors.outliers import compare_quantized
from finecut.audit.tensors.pairing import ModelPairing, pair_models
from finecut.audit.tensors.residuals import compute_residual, list_error_sources
from finecut.audit.tensors.results import label_result, merge_results
from finecut.audit.tensors.rounding import compare_up_to_rounding
from finecut.audit.tensors.views import WeightPair, view_whole_tensor
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.quantization.encoding import UndecodableError
from finecut.formats.support.parallel import iter_parallel_results, single_blas_thread
from finecut.formats.support.progress import Progress, ignore_progress
from finecut.formats.tensors.ranges import count_indices, to_ranges

_RANK_SAMPLE_ROW_COUNT = 192


def compare_tensors(
    original: Checkpoint,
    received: Checkpoint,
    progress: Progress = ignore_progress,
    only: Collection[str] | None = None,
) -> tuple[list[TensorResult], list[Finding]]:
    """Return a result for each tensor, or for those named in `only`.

    Also return a finding for each tensor whose change includes NaN or infinite values.
    """
    pairing = pair_models(original, received)
    if only is not None:
        pairing.retain_tensors(only)
    results = compare_bytes(pairing.byte_pairs, progress)
    unequal_pairs = {
        name: WeightPair(*(view_whole_tensor(name, tensor) for tensor in pairing.byte_pairs[name]))
        for name, result in results.items()
        if result.status == "changed"
    }
    # With a different importance matrix, the same weights give different bytes in nearly every row.
    has_different_imatrix = _get_imatrix_metadata(original) != _get_imatrix_metadata(received)
    requantized_pairs = {
        name: [pair]
        for name, pair in unequal_pairs.items()
        if has_different_imatrix and _is_requantized(pair, results[name])
    }
    with single_blas_thread:  # BLAS threads would oversubscribe the cores that `parallel` uses.
        ranked = iter_parallel_results(
            lambda name: _add_rank(results[name], unequal_pairs[name]), unequal_pairs
        )
        results |= {result.name: result for result in ranked}
        results |= _compare_pairs(
            pairing.weight_pairs | requantized_pairs, requantized_pairs, progress
        )
    for name, structural in pairing.structural_results.items():
        # A resized embedding matrix or LM head keeps the result for the rows that both models have.
        compared = results.get(name, structural)
        results[name] = replace(compared, status=structural.status, note=structural.note)

    all_pairs = {name: [pair] for name, pair in unequal_pairs.items()} | pairing.weight_pairs
    findings = [
        finding
        for name, pairs in all_pairs.items()
        if results[name].status == "changed" and results[name].relative_change is None
        for finding in _report_non_finite_rows(name, pairs)
    ]
    ordered_results = [
        _annotate_result(results[name], pairing, original, received)
        for name in {**original.tensors, **received.tensors, **results}
        if name in results
    ]
    return ordered_results, findings


def _get_imatrix_metadata(model: Checkpoint) -> dict[str, object]:
    return {
        key: value for key, value in model.metadata.items() if key.startswith("quantize.imatrix.")
    }


def _is_requantized(pair: WeightPair, result: TensorResult) -> bool:
    return is_quantized(pair.received.tensor.encoding) and not _is_localized(pair, result)


def _is_localized(pair: WeightPair, result: TensorResult) -> bool:
    """Whether the change is confined to at most half of the rows or half of the columns."""
    axes = zip((result.rows, result.columns), pair.shape, strict=True)
    return any(ranges and count_indices(ranges) <= size / 2 for ranges, size in axes)


def _compare_pairs(
    pairs_by_name: dict[str, list[WeightPair]],
    requantized_names: Collection[str],
    progress: Progress,
) -> dict[str, TensorResult]:
    jobs = [(name, pair) for name, pairs in pairs_by_name.items() for pair in pairs]
    jobs.sort(key=lambda job: -prod(job[1].shape))
    # glibc retains freed memory up to twice the largest block freed so far. Without this
    # allocation, each chunk's arrays would use new pages, and page faults would double the time.
    np.empty(31 << 20, np.uint8)
    result_by_pair: dict[WeightPair, TensorResult] = {}
    compared_count, total_count = 0, sum(prod(pair.shape) for _, pair in jobs)
    results = iter_parallel_results(
        lambda job: compare_pair(job[1], job[0] in requantized_names), jobs
    )
    for (_, pair), result in zip(jobs, results, strict=True):
        result_by_pair[pair] = result
        compared_count += prod(pair.shape)
        progress("Comparing weights", compared_count, total_count)
    return {
        name: merge_results(name, {pair: result_by_pair[pair] for pair in pairs})
        for name, pairs in pairs_by_name.items()
    }


def compare_pair(pair: WeightPair, is_requantized: bool = False) -> TensorResult:
    """Return an unnamed result. With `is_requantized`, equal encodings may differ by noise."""
    encodings = pair.original.tensor.encoding, pair.received.tensor.encoding
    try:
        has_same_quantization = encodings[0] == encodings[1] and not is_requantized
        if has_same_quantization or not any(map(is_quantized, encodings)):
            return _add_rank(compare_up_to_rounding(pair), pair)
        if _appears_dequantized(pair):
            result = compare_up_to_rounding(pair)
            if result.status == "converted" or _is_localized(pair, result):
                return result
        for view, error_model in list_error_sources(pair):
            if error_model is None:
                note = f"{view.tensor.encoding.name} has no error model"
                return TensorResult("", "not_compared", note=note)
        return compare_quantized(pair)
    except UndecodableError as error:
        return TensorResult("", "not_compared", note=str(error))


def _appears_dequantized(pair: WeightPair) -> bool:
    """Whether the first received row is a float copy of the quantized original's first row."""
    if is_quantized(pair.received.tensor.encoding):
        return False
    received, original = pair.received.read(range(1)), pair.original.read(range(1))
    return bool(np.allclose(received, original, rtol=2**-8, atol=1e-7))


def _add_rank(result: TensorResult, pair: WeightPair) -> TensorResult:
    """Add the rank of a change that an exact comparison found, unless the change is localized."""
    if result.relative_change is None or _is_localized(pair, result):
        return result
    if min(pair.shape) < low_rank.MIN_DIMENSION:
        return result
    if not all(error_model for _, error_model in list_error_sources(pair)):
        return result
    with np.errstate(all="ignore"):
        rows = low_rank.sample_rows(np.arange(pair.shape[0]), _RANK_SAMPLE_ROW_COUNT)
        update = low_rank.find_low_rank_update(compute_residual(pair, rows))
    return replace(result, rank=update.rank if update else None)


def _report_non_finite_rows(name: str, pairs: Sequence[WeightPair]) -> Iterator[Finding]:
    tensor_rows = []
    try:
        for pair in pairs:
            for chunk in pair.iter_row_chunks():
                with np.errstate(all="ignore"):
                    rows, columns = np.nonzero(~np.isfinite(pair.received.read(chunk)))
                rows, _ = pair.original.tensor_slice.locate(rows + chunk.start, columns)
                tensor_rows.append(rows)
    except UndecodableError:
        return
    if ranges := to_ranges(np.concatenate(tensor_rows)):
        yield Finding(name, str(NonFiniteTensor(name, ranges)))


def _annotate_result(
    result: TensorResult, pairing: ModelPairing, original: Checkpoint, received: Checkpoint
) -> TensorResult:
    """Add the pairing's note, the tensor's label, and the token text of the changed rows."""
    if note := pairing.notes.get(result.name):
        status = "converted" if result.status == "identical" else result.status
        result = replace(result, status=status, note=result.note or note)
    result = label_result(result, pairing.weights.get(result.name, []))
    return add_token_text(result, received if result.name in received.tensors else original)
