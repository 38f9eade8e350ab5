"""Convert results for weights, in canonical order, into results for the original's tensors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from finecut.audit.results import TensorResult
from finecut.audit.tensors.views import WeightPair
from finecut.formats.layout.mapping import Weight
from finecut.formats.tensors.ranges import Ranges, expand_ranges, to_ranges
from finecut.formats.tensors.raw_array import Indices

_STATUSES_BY_SEVERITY = ("identical", "converted", "quantized", "not_compared", "changed")


def merge_results(name: str, result_by_pair: Mapping[WeightPair, TensorResult]) -> TensorResult:
    """Merge the results for the weights that one fused or stacked tensor contains."""
    results = result_by_pair.values()
    worst = max(
        results,
        key=lambda result: (
            _STATUSES_BY_SEVERITY.index(result.status),
            result.relative_change or 0,
        ),
    )
    rows, columns = _locate_changes(result_by_pair)
    is_unmeasured = any(
        result.status == "changed" and result.relative_change is None for result in results
    )
    encodings = {
        (pair.original.tensor.encoding.name, pair.received.tensor.encoding.name)
        for pair in result_by_pair
    }
    new_encodings = sorted(received for original, received in encodings if received != original)
    return replace(
        worst,
        name=name,
        rows=rows,
        columns=columns,
        relative_change=None if is_unmeasured else worst.relative_change,
        encoding=", ".join(new_encodings) or None,
        noise=_find_maximum(result.noise for result in results),
        smallest_row_change=_find_maximum(result.smallest_row_change for result in results),
        smallest_column_change=_find_maximum(result.smallest_column_change for result in results),
        smallest_rank_one_change=_find_maximum(
            result.smallest_rank_one_change for result in results
        ),
    )


def label_result(result: TensorResult, weights: Sequence[Weight]) -> TensorResult:
    """Add the label, layer and role of the tensor that contains `weights`."""
    if not weights:
        return result
    first, roles = weights[0], dict.fromkeys(weight.role for weight in weights)
    role = ", ".join(roles).replace("_", " ").replace("mlp", "MLP") + " bias" * first.bias
    label = str(first)
    if len(weights) > 1:
        packing = "experts" if first.expert is not None else "fused"
        label = f"layer {first.layer}'s {role} ({packing})"
    return replace(result, label=label, layer=first.layer, role=role)


def _locate_changes(
    result_by_pair: Mapping[WeightPair, TensorResult],
) -> tuple[Ranges | None, Ranges | None]:
    """Return the changed rows and columns in the raw order of the original's tensor."""
    changed = {
        pair: result for pair, result in result_by_pair.items() if result.status == "changed"
    }
    if not changed:
        return None, None
    tensor_rows: list[Indices] = []
    tensor_columns: list[Indices] = []
    for pair, result in changed.items():
        rows, columns = (
            np.array(expand_ranges(ranges or ()), np.int64)
            for ranges in (result.rows, result.columns)
        )
        if not result.rows and not result.columns:
            if len(changed) == len(result_by_pair):
                return None, None
            rows = np.arange(pair.shape[0])  # One whole weight is still only part of the tensor.
        rows, columns = pair.original.tensor_slice.locate(rows, columns)
        tensor_rows.append(rows)
        tensor_columns.append(columns)
    return (
        to_ranges(np.concatenate(tensor_rows)) or None,
        to_ranges(np.concatenate(tensor_columns)) or None,
    )


def _find_maximum(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)
