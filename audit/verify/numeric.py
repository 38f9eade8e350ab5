"""Check declared edits by value, in a converted or quantized model whose bytes cannot match."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from finecut.audit.diff.comparison import DiffResult, compare_checkpoints
from finecut.audit.replay import ReplayedEdit
from finecut.audit.results import TensorResult
from finecut.audit.verify.projection import (
    EditStatus,
    StepCheckpoints,
    StepOutcome,
    check_step,
    combine_outcomes,
)
from finecut.audit.verify.replacement_rows import mask_mean_rows
from finecut.audit.verify.requantization import matches_after_requantization
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.io.reports import json_key
from finecut.formats.patch.steps import Region
from finecut.formats.patch.token_steps import SuppressStep, UntieStep
from finecut.formats.quantization.encoding import UndecodableError
from finecut.formats.support.progress import Progress
from finecut.formats.tensors.ranges import expand_ranges, to_ranges

_DROPPED_SUPPRESS_LIST_NOTE = (
    "The suppress list was dropped, which converters do. The ban does not depend on it."
)


@dataclass(frozen=True)
class CheckedEdit:
    number: int
    """The edit's position in the manifest, starting at 1."""
    steps: list[str]
    status: EditStatus
    fraction: float | None = field(default=None, metadata=json_key("share"))
    """The fraction of the declared change that is present, in the step that deviates most."""
    margin: float | None = None
    """The error bound of that fraction due to quantization."""
    note: str | None = None


def describe_edit(edit: ReplayedEdit) -> list[str]:
    return [step.describe() for step in edit.claim.steps]


def check_edit(
    number: int, edit: ReplayedEdit, expected: Checkpoint, received: Checkpoint
) -> CheckedEdit:
    outcomes, essential_outcomes, is_suppress_list_dropped = [], [], False
    for applied in edit.applied_steps:
        (step,) = applied.patch.steps
        try:
            outcome = check_step(
                step, StepCheckpoints(applied.before, applied.after, expected, received)
            )
        except UndecodableError:
            outcome = StepOutcome("undetermined")
        outcomes.append(outcome)
        # Converters drop the suppress list and may add an LM head, so these steps are no evidence.
        if not isinstance(step, UntieStep | SuppressStep):
            essential_outcomes.append(outcome)
        elif isinstance(step, SuppressStep) and outcome.status == "lost":
            is_suppress_list_dropped = True

    combined = combine_outcomes(essential_outcomes or outcomes)
    has_note = is_suppress_list_dropped and combined.status == "intact"
    return CheckedEdit(
        number,
        describe_edit(edit),
        combined.status,
        combined.fraction,
        combined.margin,
        _DROPPED_SUPPRESS_LIST_NOTE if has_note else None,
    )


def find_unexplained_changes(
    edits: Sequence[ReplayedEdit], received: Checkpoint, all_intact: bool, progress: Progress
) -> DiffResult:
    """Return the changes that neither `edits` nor quantization account for."""
    original, expected = edits[0].applied_patch.before, edits[-1].applied_patch.after
    edited_regions = defaultdict[str, list[Region]](list)
    for region in (region for edit in edits for region in edit.applied_patch.regions):
        edited_regions[region.tensor].append(region)
    # `check_edit` reports the additions to the suppress list that a converter dropped.
    expected_ids = set(expected.suppressed_ids)
    if dropped_ids := expected_ids - {*received.suppressed_ids, *original.suppressed_ids}:
        expected = expected.with_suppressed(sorted(expected_ids - dropped_ids))

    expected_diff = compare_checkpoints(*mask_mean_rows(edits, expected, received), progress)
    differing = [
        tensor
        for tensor in expected_diff.differing
        if not matches_after_requantization(
            edited_regions.get(tensor.name, []), original, expected, received
        )
    ]
    if all_intact or not (differing or expected_diff.findings):
        return replace(expected_diff, tensors=differing)

    # A lost edit also differs from `expected`, but `check_edit` has reported it already. Keep only
    # what differs from the original too.
    original_diff = compare_checkpoints(original, received, progress)
    changed = {_get_matching_key(tensor): tensor for tensor in original_diff.differing}
    tensors = [
        _intersect_changes(tensor, changed.get(_get_matching_key(tensor)))
        if tensor.name in edited_regions
        else tensor
        for tensor in differing
    ]
    subjects = {finding.subject for finding in original_diff.findings}
    return replace(
        expected_diff,
        tensors=[tensor for tensor in tensors if tensor],
        findings=[finding for finding in expected_diff.findings if finding.subject in subjects],
    )


def _get_matching_key(tensor: TensorResult) -> str:
    """An untied LM head has a different name in each comparison, but the same label."""
    return tensor.label or tensor.name


def _intersect_changes(tensor: TensorResult, other: TensorResult | None) -> TensorResult | None:
    """Restrict `tensor` to the rows that `other` reports too. Return None if none remain."""
    if other is None:
        return None
    if not (tensor.rows and other.rows):
        return tensor
    rows, kept_indices, _ = np.intersect1d(
        expand_ranges(tensor.rows), expand_ranges(other.rows), return_indices=True
    )
    tokens = tensor.tokens and tuple(tensor.tokens[index] for index in kept_indices)
    return replace(tensor, rows=to_ranges(rows), tokens=tokens) if len(rows) else None
