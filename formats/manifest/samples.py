"""Weight samples in the manifest. Unlike hashes, they still match after quantization.

With only the manifest, `apply` uses them to detect whether a target is a copy of the original, and
whether it already has an edit. They catch mistakes but prove nothing: `audit verify` ignores them.
"""

from collections.abc import Sequence
from contextlib import suppress
from math import prod

import numpy as np
from pydantic import Field

from finecut.formats.architectures import Role
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.layout.components import ComponentIndex
from finecut.formats.layout.mapping import Layout, Weight, layout_of
from finecut.formats.patch.component_steps import WeightStep
from finecut.formats.patch.encoded_blocks import FloatRows
from finecut.formats.patch.patch import AppliedPatch
from finecut.formats.patch.steps import ManifestRecord
from finecut.formats.quantization.encoders import compute_error_bound
from finecut.formats.quantization.encoding import Floats, UndecodableError
from finecut.formats.tensors.tensor import Tensor

_SAMPLES_PER_KIND = 6
_VALUES_PER_SAMPLE = 128
_BFLOAT16_ERROR = 0.004
_MAX_RELATIVE_ERROR = 0.8
"""The relative error is 1.4 between unrelated values, and about 0.6 in the coarsest encodings."""


class WeightSample(ManifestRecord):
    """A submatrix of one weight, with a row per output and a column per input in any container."""

    role: Role
    layer: ComponentIndex | None = None
    expert: ComponentIndex | None = None
    row: ComponentIndex
    column: ComponentIndex
    values: FloatRows
    error: float = Field(ge=0)
    """An upper bound on the relative quantization error of `values`."""


class SampledChange(ManifestRecord):
    before: WeightSample
    after: FloatRows


class WeightSampler:
    """Reads submatrices of a model. For an unknown architecture, only of its embedding matrix."""

    def __init__(self, model: Checkpoint) -> None:
        self.model = model
        self.layout: Layout | None = None
        with suppress(FinecutError):  # A ban needs no layout, so its manifest must not need one.
            self.layout = layout_of(model)

    def read_sample(
        self, weight: Weight, row: int, column: int, row_count: int, column_count: int
    ) -> WeightSample | None:
        """Return None if the model lacks the submatrix, or its values are not all finite."""
        with suppress(UndecodableError):
            if weight.role is Role.EMBEDDING and self.model.token_row_count > row:
                tensor = self.model.tensors[self.model.embedding or self.model.head]
                values = tensor.decode(row, row + row_count)
            elif self.layout and weight in self.layout and self.layout[weight].shape[0] > row:
                tensor = self.model.tensors[self.layout[weight].tensor]
                values = self.layout.read(weight, row, row + row_count)
            else:
                return None
            values = values[:, column : column + column_count]
            if values.size and np.isfinite(values).all():
                return WeightSample(
                    role=weight.role,
                    layer=weight.layer,
                    expert=weight.expert,
                    row=row,
                    column=column,
                    values=FloatRows.from_values(values),
                    error=_estimate_max_error(tensor),
                )
        return None

    def read_matching_sample(self, sample: WeightSample) -> WeightSample | None:
        """Return the submatrix of this model that has the position and shape of `sample`."""
        weight, shape = Weight(sample.role, sample.layer, sample.expert), sample.values.values.shape
        actual = self.read_sample(weight, sample.row, sample.column, *shape)
        return actual if actual and actual.values.values.shape == shape else None


def sample_model(model: Checkpoint) -> tuple[WeightSample, ...]:
    """Sample embedding rows, projection rows, and norm weights, which are never quantized."""
    sampler = WeightSampler(model)
    rows = np.linspace(0, model.token_row_count, _SAMPLES_PER_KIND + 2, dtype=int)[1:-1].tolist()
    submatrices = [(Weight(Role.EMBEDDING), row, 0, 1, _VALUES_PER_SAMPLE) for row in rows]
    if sampler.layout:
        last_layer = max(sampler.layout.dimensions.layer_count - 1, 0)
        layers = np.linspace(0, last_layer, _SAMPLES_PER_KIND, dtype=int).tolist()
        for layer in dict.fromkeys(layers):
            submatrices += [
                (Weight(Role.ATTENTION_NORM, layer), 0, 0, _VALUES_PER_SAMPLE, 1),
                (Weight(Role.VALUE, layer), 1, 0, 1, _VALUES_PER_SAMPLE),
                (Weight(Role.GATE, layer), 1, 0, 1, _VALUES_PER_SAMPLE),
            ]
    samples = (sampler.read_sample(*submatrix) for submatrix in submatrices)
    return tuple(sample for sample in samples if sample and sample.values.values.any())


def matches_samples(model: Checkpoint, samples: Sequence[WeightSample]) -> bool:
    """Return whether, for each role, at least half of `samples` match `model`."""
    sampler = WeightSampler(model)
    matches_by_role: dict[Role, list[bool]] = {}
    for expected in samples:
        is_match = False
        if actual := sampler.read_matching_sample(expected):
            distance = np.linalg.norm(actual.values.values - expected.values.values)
            tolerance = min(expected.error + actual.error, _MAX_RELATIVE_ERROR)
            is_match = bool(distance <= tolerance * np.linalg.norm(expected.values.values))
        matches_by_role.setdefault(expected.role, []).append(is_match)
    return all(2 * sum(matches) >= len(matches) for matches in matches_by_role.values())


def sample_changes(applied: AppliedPatch) -> tuple[SampledChange, ...]:
    """Sample the start of each WeightStep's updates. Other steps are detectable without samples."""
    steps = [step for step in applied.patch.steps if isinstance(step, WeightStep)]
    if not steps:
        return ()
    old_sampler, new_sampler = WeightSampler(applied.before), WeightSampler(applied.after)
    updates = (update for step in steps for update in step.list_updates(layout_of(applied.before)))
    changes = []
    for update in [update for update in updates if not update.weight.bias][:_SAMPLES_PER_KIND]:
        rows, columns = update.rows, update.columns
        row, column = (0 if indices is None else int(indices[0]) for indices in (rows, columns))
        column_count = _VALUES_PER_SAMPLE if columns is None else len(columns[:_VALUES_PER_SAMPLE])
        row_count = 2 * _VALUES_PER_SAMPLE // column_count if rows is None else 1
        before = old_sampler.read_sample(update.weight, row, column, row_count, column_count)
        if before and (after := new_sampler.read_matching_sample(before)):
            changes.append(SampledChange(before=before, after=after.values))
    return tuple(changes)


def has_sampled_changes(model: Checkpoint, changes: Sequence[SampledChange]) -> bool:
    """Return whether the values of `model` are significantly closer to `after` than to `before`."""
    sampler = WeightSampler(model)
    expected_deltas: list[Floats] = []
    actual_deltas: list[Floats] = []
    for change in changes:
        before, after = change.before.values.values, change.after.values
        if after.shape != before.shape:
            raise FinecutError(
                f"A sample in the manifest has the shape {list(before.shape)} before an edit, and "
                f"{list(after.shape)} after it. Get a clean copy."
            )
        if sample := sampler.read_matching_sample(change.before):
            expected_deltas.append((after - before).ravel())
            actual_deltas.append((sample.values.values - before).ravel())
    if not expected_deltas:
        return False
    expected, actual = np.concatenate(expected_deltas), np.concatenate(actual_deltas)
    if not (squared_norm := np.square(expected).sum()):
        return False
    # The least-squares fraction of the change that is present must exceed 0.5 by 3 standard errors.
    fraction = expected @ actual / squared_norm
    margin = 3 * np.linalg.norm(expected * (actual - fraction * expected)) / squared_norm
    return bool(fraction - margin > 0.5)


def _estimate_max_error(tensor: Tensor) -> float:
    # FP8 uses most of its bits for the exponent, so the bound from its bit count is too low.
    fp8_error = 0.05 if "F8" in tensor.encoding.name or "fp8" in tensor.encoding.name else 0
    error_bound = compute_error_bound(tensor.nbytes, prod(tensor.shape))
    return round(max(error_bound, fp8_error, _BFLOAT16_ERROR), 3)
