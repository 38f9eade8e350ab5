"""The steps that edit layers, heads and neurons. See docs/edit.md."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from finecut.formats.architectures import Role
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.layout.components import (
    Component,
    ComponentIndex,
    ComponentKind,
    check_components,
    count_components,
    find_output_norm,
    format_components,
    group_components,
    has_overlap,
    list_output_projections,
)
from finecut.formats.layout.mapping import Layout, Weight, layout_of
from finecut.formats.patch.encoded_blocks import EncodedBlocks, FloatRows
from finecut.formats.patch.steps import BaseStep, Region
from finecut.formats.patch.weight_update import TensorUpdate, WeightUpdate
from finecut.formats.quantization.encoding import Floats
from finecut.formats.support.formatting import format_list
from finecut.formats.tensors.raw_array import Indices

MAX_GAIN = 1000
MAX_COMPONENTS = 100_000
_ROWS_PER_CHUNK = 256


def _validate_disjoint(components: tuple[Component, ...]) -> tuple[Component, ...]:
    if has_overlap(components):
        raise ValueError(f"the components must not overlap, got {format_components(components)}")
    return components


def _validate_nonzero(vectors: FloatRows) -> FloatRows:
    if not vectors.values.any(axis=1).all():
        raise ValueError("each vector must be nonzero")
    return vectors


def _validate_gain(gain: float) -> float:
    if np.float32(gain) == 1:
        raise ValueError("a gain of 1 changes nothing")
    return gain


DisjointComponents = Annotated[
    tuple[Component, ...],
    Field(min_length=1, max_length=MAX_COMPONENTS),
    AfterValidator(_validate_disjoint),
]
Gain = Annotated[float, Field(ge=-MAX_GAIN, le=MAX_GAIN), AfterValidator(_validate_gain)]
NonzeroVectors = Annotated[FloatRows, AfterValidator(_validate_nonzero)]


class WeightStep(BaseStep):
    """A step defined by WeightUpdates, so it applies to its model in any container and encoding."""

    recordings: tuple[EncodedBlocks, ...] | None = None
    """One for each update that used ggml's encoder, in order. Most edits need none."""

    @abstractmethod
    def list_updates(self, layout: Layout) -> Iterator[WeightUpdate]:
        """Yield at most one update per weight. Raise FinecutError if the step does not apply."""

    def apply(self, model: Checkpoint) -> Checkpoint:
        return self._apply_and_record(model)[0]

    def with_encoded_blocks(self, model: Checkpoint) -> Self:
        _, recordings = self._apply_and_record(model)
        return self.model_copy(update={"recordings": tuple(recordings) or None})

    def list_regions(self, model: Checkpoint) -> list[Region]:
        regions = [update.region for update in self._list_tensor_updates(model)]
        # Experts are stacked in one tensor, and a step changes all of them: declare it whole.
        names = [region.tensor for region in regions]
        merged = (
            region if names.count(region.tensor) == 1 else Region(region.tensor)
            for region in regions
        )
        return list(dict.fromkeys(merged))

    def _list_tensor_updates(self, model: Checkpoint) -> list[TensorUpdate]:
        layout = layout_of(model)
        return [TensorUpdate(update, layout) for update in self.list_updates(layout)]

    def _apply_and_record(self, model: Checkpoint) -> tuple[Checkpoint, list[EncodedBlocks]]:
        tensors, recordings = dict(model.tensors), iter(self.recordings or ())
        used_recordings: list[EncodedBlocks] = []
        for update in self._list_tensor_updates(model):
            name = update.tensor_name
            tensors[name] = update.apply(tensors[name], recordings, used_recordings)
        return model.with_tensors(tensors), used_recordings


class ScaleStep(WeightStep):
    """Multiply the output of the components `sites` by `gain`."""

    op: Literal["scale"] = "scale"
    sites: DisjointComponents
    gain: Gain

    def list_updates(self, layout: Layout) -> Iterator[WeightUpdate]:
        check_components(layout, self.sites)
        for (layer, kind), indices in group_components(self.sites).items():
            is_gated = Weight(Role.GATE, layer) in layout
            # A row of the up projection shares no quantized block with another neuron. Without a
            # gate, the nonlinearity follows that row, so scaling it is valid only for a gain of 0.
            if kind == "neuron" and (is_gated or self.gain == 0):
                for weight in _list_with_bias(layout, Weight(Role.UP, layer)):
                    yield WeightUpdate(weight, rows=np.array(indices), gain=self.gain)
            elif not indices and (norm := find_output_norm(layout, layer, kind)):
                yield WeightUpdate(norm, gain=self.gain)
            else:
                for weight, columns in _iter_output_columns(layout, layer, kind, indices):
                    yield WeightUpdate(weight, columns=columns, gain=self.gain)

    def describe(self) -> str:
        return f"The output of {format_components(self.sites)} is {_describe_gain(self.gain)}."


class ScaleAlongStep(WeightStep):
    """Multiply by `gain` the projection of the output of the components `sites` on a direction."""

    op: Literal["scale_along"] = "scale_along"
    sites: DisjointComponents
    gain: Gain
    directions: NonzeroVectors
    """One for each layer in `sites`, in ascending layer order. Their norms are ignored."""

    @model_validator(mode="after")
    def _validate_direction_count(self) -> Self:
        layer_count = len({component.layer for component in self.sites})
        if (row_count := len(self.directions.values)) != layer_count:
            raise ValueError(
                f"directions must have one row per layer in sites ({layer_count}), got {row_count}"
            )
        return self

    def list_updates(self, layout: Layout) -> Iterator[WeightUpdate]:
        check_components(layout, self.sites)
        layers = sorted({component.layer for component in self.sites})
        directions = dict(zip(layers, self.directions.values, strict=True))
        for (layer, kind), indices in group_components(self.sites).items():
            for weight, columns in _iter_output_columns(layout, layer, kind, indices):
                _check_length(layout, weight, "direction", directions[layer], axis=0)
                unit_vector = _compute_unit_direction(layout, layer, kind, directions[layer])
                deltas = _project_columns(layout, weight, columns, unit_vector) * (self.gain - 1)
                factors = unit_vector, deltas.astype(np.float32)
                yield WeightUpdate(weight, columns=columns, outer_factors=factors)

    def describe(self) -> str:
        return (
            f"In the output of {format_components(self.sites)}, the projection on one direction "
            f"per layer is {_describe_gain(self.gain)}."
        )


class RankOneStep(WeightStep):
    """Add `value`, scaled by the dot product of `key` and its activations, to an MLP's output."""

    op: Literal["keyed_write"] = "keyed_write"
    layer: ComponentIndex
    key: NonzeroVectors
    value: NonzeroVectors

    @model_validator(mode="after")
    def _validate_row_counts(self) -> Self:
        key_count, value_count = len(self.key.values), len(self.value.values)
        if key_count != 1 or value_count != 1:
            raise ValueError(
                f"key and value must have one row each, got {key_count} and {value_count}"
            )
        return self

    def list_updates(self, layout: Layout) -> Iterator[WeightUpdate]:
        count_components(layout, self.layer, "neuron")  # Rejects a missing layer, and experts.
        weight, (key,), (value,) = Weight(Role.DOWN, self.layer), self.key.values, self.value.values
        _check_length(layout, weight, "value", value, axis=0)
        _check_length(layout, weight, "key", key, axis=1)
        yield WeightUpdate(
            weight, columns=np.flatnonzero(key), outer_factors=(value, key[key != 0])
        )

    def describe(self) -> str:
        neurons = [str(neuron) for neuron in np.flatnonzero(self.key.values)]
        return (
            f"The MLP of layer {self.layer} adds one fixed vector to its output, scaled by the dot "
            f"product of its activations and a key (neurons {format_list(neurons, 3)}). The "
            "manifest does not show which inputs match the key."
        )


def _describe_gain(gain: float) -> str:
    return "removed" if gain == 0 else f"multiplied by {gain:g}"


def _compute_unit_direction(
    layout: Layout, layer: int, kind: ComponentKind, direction: Floats
) -> Floats:
    """Map a residual stream `direction` to a unit vector in the projection's output space."""
    vector = direction.astype(np.float64)
    if norm := find_output_norm(layout, layer, kind):
        _check_length(layout, norm, "direction", direction, axis=0)
        vector *= layout.read(norm)[:, 0]
    return (vector / (math.sqrt(math.fsum(vector * vector)) or 1)).astype(np.float32)


def _list_with_bias(layout: Layout, weight: Weight) -> list[Weight]:
    bias = weight._replace(bias=True)
    return [weight, bias] if bias in layout else [weight]


def _iter_output_columns(
    layout: Layout, layer: int, kind: ComponentKind, indices: list[int]
) -> Iterator[tuple[Weight, Indices | None]]:
    """Yield each weight that produces the components' output, and its columns (None for all)."""
    for projection in list_output_projections(layout, layer, kind):
        if kind == "head":
            head_columns = [layout.get_head_columns(layer, head) for head in indices]
            yield projection, np.concatenate(head_columns)
        elif kind == "neuron":
            yield projection, np.array(indices)
        else:
            yield from ((weight, None) for weight in _list_with_bias(layout, projection))


def _project_columns(
    layout: Layout, weight: Weight, columns: Indices | None, vector: Floats
) -> np.ndarray:
    """Return `vector @ weight[:, columns]`, summed sequentially: BLAS rounding is not portable."""
    total = np.zeros(layout[weight].shape[1] if columns is None else len(columns))
    for start in range(0, len(vector), _ROWS_PER_CHUNK):
        rows = layout.read(weight, start, start + _ROWS_PER_CHUNK)
        rows = rows if columns is None else rows[:, columns]
        for factor, row in zip(vector[start:].astype(np.float64), rows, strict=False):
            total += factor * row
    return total


def _check_length(layout: Layout, weight: Weight, name: str, vector: Floats, axis: int) -> None:
    if len(vector) != (expected := layout[weight].shape[axis]):
        raise FinecutError(
            f"The edit has a {name} of length {len(vector):,}, but {weight} of {layout.model.name} "
            f"requires {expected:,}. Use the model that the edit was made for."
        )
