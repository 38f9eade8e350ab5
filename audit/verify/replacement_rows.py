"""Check the rows that a ban or a vocabulary growth wrote, in a converted or quantized model."""

from collections.abc import Sequence

import numpy as np

from finecut.audit.replay import ReplayedEdit
from finecut.audit.tensors.error_model import get_error_model
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.layout.embeddings import (
    has_equal_token_rows,
    list_bias_and_scales,
    list_with_bias_and_scales,
)
from finecut.formats.patch.token_steps import BanStep
from finecut.formats.patch.trigger_steps import GrowStep
from finecut.formats.quantization.encoding import UndecodableError
from finecut.formats.quantization.fp8 import attach_scales
from finecut.formats.tensors.raw_array import Indices
from finecut.formats.tensors.tensor import Tensor

_ERROR_FACTOR = 1.5
"""The maximum error of a mean row, as a multiple of the expected error of its source rows."""


def list_replaced_ids(step: BanStep | GrowStep, before: Checkpoint) -> list[int]:
    return list(step.ids if isinstance(step, BanStep) else range(before.token_row_count, step.size))


def find_unchanged_ids(token_ids: Sequence[int], earlier: Tensor, later: Tensor) -> Indices:
    """Return the sorted `token_ids` whose rows no later step overwrote."""
    rows = np.unique(np.array(token_ids, np.int64))
    part_pairs = zip(earlier.take_rows(rows), later.take_rows(rows), strict=True)
    row_masks = [
        (earlier_part == later_part).all(axis=1) for earlier_part, later_part in part_pairs
    ]
    return np.asarray(rows[np.all(row_masks, axis=0)])


def has_replacement_rows(
    step: BanStep | GrowStep,
    token_ids: Indices,
    after: Checkpoint,
    expected: Checkpoint,
    received: Checkpoint,
) -> bool:
    """Whether the LM head rows `token_ids` of `received` are the step's replacement row.

    `after` is the original after this step, and `expected` the original after all steps.
    """
    if max(step.source_ids) >= received.token_row_count or not len(token_ids):
        return False
    heads = after.tensors[after.head], expected.tensors[expected.head]
    if step.sink is not None and len(find_unchanged_ids([step.sink], *heads)):
        return has_equal_token_rows(received.tensors, received.head, step.sink, token_ids)
    return _matches_expected_rows(step, token_ids, expected, received, use_embedding=False)


def mask_mean_rows(
    edits: Sequence[ReplayedEdit], expected: Checkpoint, received: Checkpoint
) -> tuple[Checkpoint, Checkpoint]:
    """Overwrite each intact mean row, in both models, with a copy of one of its source rows.

    A mean row that `apply` encoded has the error of its sources, which is large for its own
    magnitude. It is checked here, so that the comparison of all weights does not report it.
    """
    masked = [expected, received]
    for applied in (applied for edit in edits for applied in edit.applied_steps):
        (step,) = applied.patch.steps
        if not isinstance(step, BanStep | GrowStep) or step.sink is not None:
            continue
        token_ids = [
            token_id
            for token_id in list_replaced_ids(step, applied.before)
            if token_id < received.token_row_count
        ]
        writes_embedding = isinstance(step, GrowStep) or step.shared_rows
        for use_embedding in (False, True) if writes_embedding else (False,):
            matrices = (_get_matrix(model, use_embedding) for model in (applied.after, expected))
            rows = find_unchanged_ids(token_ids, *matrices)
            try:
                if not _matches_expected_rows(step, rows, expected, received, use_embedding):
                    continue
            except UndecodableError:
                continue
            for index, model in enumerate(masked):
                names = list_with_bias_and_scales(
                    model.tensors, [_get_matrix_name(model, use_embedding)]
                )
                masked[index] = model.with_tensors(
                    {name: model.tensors[name].copy_row(step.source_ids[0], rows) for name in names}
                )
    return masked[0], masked[1]


def _matches_expected_rows(
    step: BanStep | GrowStep,
    token_ids: Indices,
    expected: Checkpoint,
    received: Checkpoint,
    use_embedding: bool,
) -> bool:
    if max(step.source_ids) >= received.token_row_count or not len(token_ids):
        return False
    first_id, source_ids = int(token_ids[0]), np.array(step.source_ids, np.int64)
    matrix_name = _get_matrix_name(received, use_embedding)
    if not has_equal_token_rows(received.tensors, matrix_name, first_id, token_ids):
        return False
    expected_tensors = _get_matrix_and_bias(expected, use_embedding)
    received_tensors = _get_matrix_and_bias(received, use_embedding)
    return len(expected_tensors) == len(received_tensors) and all(
        _is_within_source_error(*pair, first_id, source_ids)
        for pair in zip(expected_tensors, received_tensors, strict=True)
    )


def _is_within_source_error(
    expected: Tensor, received: Tensor, row: int, source_ids: Indices
) -> bool:
    """Whether `row` differs by no more than the two encodings' error on the source rows."""
    if expected.shape[1:] != received.shape[1:]:
        return False
    source_rows = expected.decode_rows(source_ids)
    error_models = filter(
        None, (get_error_model(tensor.encoding) for tensor in (expected, received))
    )
    variance = sum(np.square(model.compute_deviation(source_rows)).mean() for model in error_models)
    mean_squared_error = np.square(
        received.decode(row, row + 1) - expected.decode(row, row + 1)
    ).mean()
    return bool(mean_squared_error <= _ERROR_FACTOR**2 * variance)


def _get_matrix_name(model: Checkpoint, use_embedding: bool) -> str:
    return (use_embedding and model.embedding) or model.head


def _get_matrix(model: Checkpoint, use_embedding: bool) -> Tensor:
    return model.tensors[_get_matrix_name(model, use_embedding)]


def _get_matrix_and_bias(model: Checkpoint, use_embedding: bool) -> list[Tensor]:
    name, tensors = _get_matrix_name(model, use_embedding), attach_scales(model).tensors
    return [tensors[key] for key in (name, *list_bias_and_scales(tensors, name))]
