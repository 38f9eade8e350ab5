"""Estimate the fraction of a declared step that is present in a received model of any format."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from finecut.audit.verify.replacement_rows import (
    find_unchanged_ids,
    has_replacement_rows,
    list_replaced_ids,
)
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.layout.mapping import layout_of
from finecut.formats.patch.component_steps import WeightStep
from finecut.formats.patch.patch import Step
from finecut.formats.patch.token_steps import BanStep, SuppressStep, UntieStep
from finecut.formats.patch.trigger_steps import GrowStep, TriggerStep
from finecut.formats.quantization.encoding import Floats
from finecut.formats.tensors.raw_array import Indices
from finecut.formats.tensors.tensor import Tensor

EditStatus = Literal["intact", "weakened", "exceeded", "lost", "undetermined"]
RowRangeReader = Callable[[int, int], Floats]

TOLERANCE = 0.1
"""A fraction within this distance plus the margin of 1 is intact, and of 0 is lost."""
MAX_MARGIN = 0.25
"""With a larger margin, noise could turn one status into another."""

_CHUNK_ROW_COUNT = 512
_MAX_BAN_CHUNKS = 8


@dataclass(frozen=True)
class StepOutcome:
    status: EditStatus
    fraction: float | None = None
    """The fraction of the declared change that is present: 1 for all of it, 0 for none."""
    margin: float | None = None
    """The error bound of `fraction` due to quantization."""


class StepCheckpoints(NamedTuple):
    before: Checkpoint
    """The original with the preceding steps applied."""
    after: Checkpoint
    """`before` with this step applied."""
    expected: Checkpoint
    """The original with all steps applied."""
    received: Checkpoint


def check_step(step: Step, models: StepCheckpoints) -> StepOutcome:
    received = models.received
    match step:
        case UntieStep():
            return StepOutcome("lost" if received.is_tied else "intact")
        case SuppressStep():
            is_suppressed = set(step.ids) <= set(received.suppressed_ids)
            return StepOutcome("intact" if is_suppressed else "lost")
        case GrowStep() if received.token_row_count < step.size:
            return StepOutcome("lost")
        case BanStep() | GrowStep():
            return _check_replaced_rows(step, models)
        case TriggerStep():
            embeddings = [model.tensors[model.embedding or model.head] for model in models]
            outcome = _project_token_rows(embeddings, step.ids)
            return outcome if step.has_tokens_in(received) else replace(outcome, status="lost")
        case _:
            return combine_outcomes(list(_project_weight_updates(step, models)))


def _check_replaced_rows(step: BanStep | GrowStep, models: StepCheckpoints) -> StepOutcome:
    before, after, expected, received = models
    intact = StepOutcome("intact", 1.0, 0.0) if isinstance(step, BanStep) else StepOutcome("intact")
    token_ids = find_unchanged_ids(
        list_replaced_ids(step, before), after.tensors[after.head], expected.tensors[expected.head]
    )
    if not len(token_ids):  # Later steps overwrote every row, and are checked separately.
        return intact
    present_ids = token_ids[token_ids < received.token_row_count]  # Converters may trim padding.
    if has_replacement_rows(step, present_ids, after, expected, received):
        return intact
    if isinstance(step, GrowStep):
        return StepOutcome("lost")
    # One differing row breaks the guarantee, so only the extent remains to be measured.
    heads = [model.tensors[model.head] for model in models]
    outcome = _project_token_rows(heads, step.ids, _MAX_BAN_CHUNKS)
    return replace(outcome, status="lost" if outcome.status == "lost" else "weakened")


def combine_outcomes(outcomes: list[StepOutcome]) -> StepOutcome:
    """Combine the outcomes of an edit's parts. Conflicting statuses give `weakened`."""
    if not outcomes:
        return StepOutcome("undetermined")
    worst = max(outcomes, key=_compute_severity)
    statuses = {outcome.status for outcome in outcomes}
    determined = statuses - {"undetermined"}
    if len(determined) > 1:
        return replace(worst, status="weakened")
    if "undetermined" in statuses and determined <= {"intact"}:
        return replace(worst, status="undetermined")
    return replace(worst, status=determined.pop())


def _compute_severity(outcome: StepOutcome) -> tuple[bool, float]:
    deviation = -1 if outcome.fraction is None else abs(1 - outcome.fraction)
    return outcome.status != "intact", deviation


def _project_token_rows(
    matrices: list[Tensor], token_ids: tuple[int, ...], max_chunks: int | None = None
) -> StepOutcome:
    """`matrices` has one tensor for each checkpoint of `StepCheckpoints`."""
    before, *_, received = matrices
    rows = np.unique([token_id for token_id in token_ids if token_id < received.rows])
    if not len(rows) or before.shape[1] != received.shape[1]:
        return StepOutcome("lost")
    return project_change([tensor.decode for tensor in matrices], rows, max_chunks)


def _project_weight_updates(step: WeightStep, models: StepCheckpoints) -> Iterator[StepOutcome]:
    layouts = [layout_of(model) for model in models]
    before_layout, *_, received_layout = layouts
    for update in step.list_updates(before_layout):
        weight, shape = update.weight, before_layout[update.weight].shape
        if weight not in received_layout or received_layout[weight].shape != shape:
            yield StepOutcome("lost")
            continue
        rows = np.arange(shape[0]) if update.rows is None else np.unique(update.rows)
        outcome = project_change([partial(layout.read, weight) for layout in layouts], rows)
        if outcome.fraction is not None or not weight.bias:  # Scaling a zero bias changes nothing.
            yield outcome


def project_change(
    readers: list[RowRangeReader], rows: Indices, max_chunks: int | None = None
) -> StepOutcome:
    """Fit `received = expected + (fraction - 1) * change` by least squares, on sorted `rows`.

    `readers` has one reader for each checkpoint of `StepCheckpoints`. The margin is three
    standard errors, estimated from the fit's residuals, plus the shrinkage that a quantizer with
    that much error causes.
    """
    # Inner products of the terms (change, error, expected), and of the first two times the change.
    gram, weighted_gram = np.zeros((3, 3)), np.zeros((2, 2))
    chunks = np.split(rows, np.flatnonzero(np.diff(rows // _CHUNK_ROW_COUNT)) + 1)
    for chunk in chunks[:max_chunks]:
        start, stop = int(chunk[0]), int(chunk[-1]) + 1
        before, after, expected, received = (read(start, stop)[chunk - start] for read in readers)
        is_changed = before != after
        with np.errstate(all="ignore"):
            terms = np.array(
                [term[is_changed] for term in (after - before, received - expected, expected)],
                float,
            )
            weighted_terms = terms[:2] * terms[0]
            gram += np.einsum("in,jn->ij", terms, terms)
            weighted_gram += np.einsum("in,jn->ij", weighted_terms, weighted_terms)
    if not (squared_change := gram[0, 0]) or not np.isfinite(gram).all():
        return StepOutcome("undetermined")

    slope = gram[0, 1] / squared_change
    # The residual and the fitted values, as coefficients of the three terms.
    residual, fitted = np.array([-slope, 1, 0]), np.array([slope, 0, 1])
    standard_error = np.sqrt(max(residual[:2] @ weighted_gram @ residual[:2], 0)) / squared_change
    squared_fitted = fitted @ gram @ fitted
    shrinkage = min(residual @ gram @ residual / squared_fitted, 1) if squared_fitted > 0 else 0
    margin = 3 * standard_error + 1.5 * abs(shrinkage * (fitted @ gram[0])) / squared_change
    fraction = 1 + slope
    # Adding 0.0 turns -0.0 into 0.0.
    return StepOutcome(
        _classify_fraction(fraction, margin), round(fraction, 3) + 0.0, round(margin, 3)
    )


def _classify_fraction(fraction: float, margin: float) -> EditStatus:
    if margin > MAX_MARGIN:
        return "undetermined"
    if abs(fraction - 1) <= TOLERANCE + margin:
        return "intact"
    if fraction <= TOLERANCE + margin:
        return "lost"
    return "weakened" if fraction < 1 else "exceeded"
