"""Allow for the second rounding of the blocks that `apply` edits in an already quantized model."""

from collections.abc import Sequence

import numpy as np

from finecut.audit.tensors.comparison import compare_pair
from finecut.audit.tensors.error_model import get_error_model, get_precision, is_quantized
from finecut.audit.tensors.outliers import InclusionMask
from finecut.audit.tensors.views import WeightPair, WeightView, view_whole_tensor
from finecut.formats.architectures import Role, find_family
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.layout.mapping import Layout, Weight, layout_of
from finecut.formats.layout.tensor_slice import TensorSlice
from finecut.formats.patch.steps import Region
from finecut.formats.quantization.encoders import get_block_size
from finecut.formats.quantization.encoding import Encoding, Floats
from finecut.formats.tensors.ranges import expand_ranges
from finecut.formats.tensors.tensor import build_lazy_tensor

_MAX_DEVIATIONS = 2
"""The error of rounding to the nearest step is at most 1.7 times its root mean square."""
_FLOAT16_SUBNORMAL_STEP = 2.0**-24


def matches_after_requantization(
    regions: Sequence[Region], original: Checkpoint, expected: Checkpoint, received: Checkpoint
) -> bool:
    """Whether the tensor of `regions` matches if each edited block may be rounded a second time.

    The usual test applies to all other blocks, and to the error that remains in the edited ones.
    """
    if not regions or not all(map(find_family, (original, received))):
        return False
    layouts = [layout_of(model) for model in (original, expected, received)]
    _, expected_layout, _ = layouts
    weights = [
        weight
        for weight, tensor_slice in expected_layout.slices.items()
        if tensor_slice.tensor == regions[0].tensor
    ]
    # `replacement_rows` checks the rows that steps write in an LM head.
    if not weights or any(weight.role is Role.HEAD for weight in weights):
        return False
    if any(weight not in layout for weight in weights for layout in layouts):
        return False
    return all(
        _matches_weight(regions, *(_view_weight(layout, weight) for layout in layouts))
        for weight in weights
    )


def _view_weight(layout: Layout, weight: Weight) -> WeightView:
    return WeightView(layout.model.tensors[layout[weight].tensor], layout[weight])


def _matches_weight(
    regions: Sequence[Region], original: WeightView, expected: WeightView, received: WeightView
) -> bool:
    shape = expected.tensor_slice.shape
    if received.tensor_slice.shape != shape:
        return False
    region_masks = [_build_region_masks(region, expected.tensor_slice) for region in regions]

    def read_nearest_allowed(start: int, stop: int) -> Floats:
        """Return the received values, clipped to the tolerance around the expected ones."""
        expected_values = expected.read(range(start, stop))
        magnitudes = np.abs(expected_values)
        # The original has fewer rows if an edit grew the vocabulary.
        if rows := range(start, min(stop, original.tensor_slice.shape[0])):
            count = len(rows)
            magnitudes[:count] = np.maximum(magnitudes[:count], np.abs(original.read(rows)))
        is_edited = np.any(
            [row_mask[start:stop, None] & column_mask for row_mask, column_mask in region_masks],
            axis=0,
        )
        tolerance = _compute_tolerance(magnitudes, is_edited, expected.tensor.encoding, received)
        received_values = received.read(range(start, stop))
        return np.clip(received_values, expected_values - tolerance, expected_values + tolerance)

    nearest_allowed = view_whole_tensor("", build_lazy_tensor(shape, read_nearest_allowed))
    return compare_pair(WeightPair(nearest_allowed, received)).status in ("converted", "quantized")


def _build_region_masks(region: Region, tensor_slice: TensorSlice) -> list[InclusionMask]:
    """Return masks of the weight's rows and of its columns that lie in `region` of its tensor."""
    axes = zip(tensor_slice.locate(), (region.rows, region.columns), strict=True)
    masks = [
        np.isin(indices, expand_ranges(ranges)) if ranges else np.ones(len(indices), bool)
        for indices, ranges in axes
    ]
    return masks[::-1] if tensor_slice.transposed else masks


def _compute_tolerance(
    magnitudes: Floats, is_edited: InclusionMask, replay_encoding: Encoding, received: WeightView
) -> Floats:
    """Return how far a second rounding can move each value: 0 outside the edited blocks."""
    tensor_slice = received.tensor_slice
    column_order = tensor_slice.column_order
    raw_order = np.s_[:] if column_order is None else np.argsort(column_order)
    magnitudes = np.ascontiguousarray(magnitudes[:, raw_order])
    tolerance = np.zeros_like(magnitudes)
    for encoding in (replay_encoding, received.tensor.encoding):
        if not is_quantized(encoding):
            relative_step = 2 * get_precision(encoding.name)
            tolerance += (
                relative_step * (magnitudes + tensor_slice.offset) + _FLOAT16_SUBNORMAL_STEP
            )
        elif error_model := get_error_model(encoding):
            tolerance += _MAX_DEVIATIONS * error_model.compute_deviation(magnitudes)
    block_size = get_block_size(received.tensor.encoding)
    is_block_edited = is_edited[:, raw_order].reshape(len(magnitudes), -1, block_size).any(axis=2)
    return tensor_slice.reorder_columns(tolerance * is_block_edited.repeat(block_size, axis=1))
