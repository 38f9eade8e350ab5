"""Reduce the tensor results and the findings of a comparison to one verdict."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

from finecut.audit.results import Finding, TensorResult
from finecut.formats.tensors.ranges import count_indices
from finecut.formats.tensors.tensor import Tensor

Verdict = Literal[
    "identical", "converted", "quantized", "edited", "fine-tuned", "unrelated", "inconclusive"
]

DIFFERING_STATUSES = ("changed", "added", "removed")
# Two independent tensors of equal norm differ by 141% of it. Fine-tuning changes far less.
_UNRELATED_CHANGE = 0.8
# The verdicts `unrelated` and `fine-tuned` each require at least this many tensors.
_MIN_TENSOR_COUNT = 4


def decide_verdict(
    results: Sequence[TensorResult], findings: Sequence[Finding], tensors: Mapping[str, Tensor]
) -> Verdict:
    matrices = {name for name, tensor in tensors.items() if len(tensor.shape) > 1}
    broad_changes = [
        result
        for result in results
        if result.status in DIFFERING_STATUSES and _is_broad(result, tensors.get(result.name))
    ]
    original_matrices = {result.name for result in results if result.status != "added"} & matrices
    unrelated_matrices = original_matrices & {
        result.name for result in broad_changes if _is_unrelated(result)
    }
    matrix_count = len(original_matrices)
    if matrix_count >= _MIN_TENSOR_COUNT and len(unrelated_matrices) > 0.75 * matrix_count:
        return "unrelated"

    # A rank-one change in every layer is an edit, and so is a change of the norm weights alone,
    # as when a converter applies their offset twice.
    trained = [
        result
        for result in broad_changes
        if result.relative_change is not None and result.rank != 1
    ]
    if (
        len(trained) >= _MIN_TENSOR_COUNT
        and _count_distinct_layers(trained) > _count_distinct_layers(results) / 2
        and any(result.name in matrices for result in trained)
    ):
        return "fine-tuned"

    statuses = {result.status for result in results} | {finding.status for finding in findings}
    if statuses.intersection(DIFFERING_STATUSES):
        return "edited"
    if "not_compared" in statuses:
        return "inconclusive"
    if "quantized" in statuses:
        return "quantized"
    return "converted" if statuses & {"converted", "harmless"} else "identical"


def get_layer_and_role(result: TensorResult) -> tuple[int | None, str]:
    """Return the layer and role from the layout, or from the name of an unmapped tensor."""
    if result.role:
        return result.layer, result.role
    layer_match = re.search(r"\.(\d{1,4})\.", result.name)
    return int(layer_match[1]) if layer_match else None, re.sub(r"\.\d+\.", ".*.", result.name)


def _is_broad(result: TensorResult, tensor: Tensor | None) -> bool:
    """Whether the change is not confined to specific columns or to at most half of the rows."""
    if result.rows and tensor:
        return bool(result.rank) or count_indices(result.rows) > tensor.rows / 2
    return bool(result.rank) or not result.columns


def _is_unrelated(result: TensorResult) -> bool:
    change = result.relative_change
    return not result.rank and (change is None or change > _UNRELATED_CHANGE)


def _count_distinct_layers(results: Sequence[TensorResult]) -> int:
    return len({get_layer_and_role(result)[0] for result in results} - {None})
