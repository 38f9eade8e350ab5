"""An update of one weight, independent of the file format, and its bytes in any encoding.

The bytes depend only on elementwise arithmetic, so a replay is identical on every machine.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from finecut.formats.errors import FinecutError
from finecut.formats.layout.mapping import Layout, Weight
from finecut.formats.patch.encoded_blocks import EncodedBlocks, record_encoding, replay_encoding
from finecut.formats.patch.steps import Region
from finecut.formats.quantization.block_fields import add_on_grid, scale_blocks
from finecut.formats.quantization.encoders import RawParts, encode, get_block_size, is_portable
from finecut.formats.quantization.encoding import Floats, ScalarEncoding
from finecut.formats.tensors.ranges import to_ranges
from finecut.formats.tensors.raw_array import Bytes, ComputedArray, Indices, replace_rows
from finecut.formats.tensors.tensor import Tensor

Encoder = Callable[[Floats], RawParts]

_MIN_RETAINED_FRACTION = 0.5
"""The fraction of an update that must remain after rounding."""
_SAMPLE_VALUE_COUNT = 1 << 18


@dataclass(frozen=True, eq=False)
class WeightUpdate:
    """Multiply a part of a weight by `gain`, or add the outer product of two vectors to it.

    `rows` and `columns` are in the canonical order of `layout.tensor_slice`. None selects all.
    """

    weight: Weight
    rows: Indices | None = None
    columns: Indices | None = None
    gain: float = 1.0
    outer_factors: tuple[Floats, Floats] | None = None
    """One factor for each of the rows, and one for each of the columns."""


class TensorUpdate:
    """A WeightUpdate mapped to the rows and the quantization blocks of its tensor.

    A `selection` parameter is an array of indices into the sorted list of updated rows.
    """

    def __init__(self, update: WeightUpdate, layout: Layout) -> None:
        self._update, self._model, tensor_slice = update, layout.model, layout[update.weight]
        self.tensor_name, self._offset = tensor_slice.tensor, np.float32(tensor_slice.offset)
        self._tensor = tensor = layout.model.tensors[self.tensor_name]
        self._encoding = tensor.encoding
        self._block_size = block_size = get_block_size(tensor.encoding)
        rows, columns = tensor_slice.locate(update.rows, update.columns)
        self._blocks_per_row = (tensor.shape[-1] if len(tensor.shape) > 1 else 1) // block_size
        self._row_indices, self._block_indices = np.sort(rows), np.unique(columns // block_size)
        # The mask and the column factors index a compacted row, which has only the updated blocks.
        compact_columns = np.searchsorted(self._block_indices, columns // block_size) * block_size
        compact_columns += columns % block_size
        self._column_mask = np.zeros(len(self._block_indices) * block_size, bool)
        self._column_mask[compact_columns] = True
        if update.outer_factors:
            factors = (
                update.outer_factors[::-1] if tensor_slice.transposed else update.outer_factors
            )
            self._row_factors = factors[0][np.argsort(rows)]
            self._column_factors = np.zeros(len(self._column_mask), np.float32)
            self._column_factors[compact_columns] = factors[1]

    @property
    def region(self) -> Region:
        rows, blocks = self._row_indices, self._block_indices
        columns = (blocks[:, None] * self._block_size + np.arange(self._block_size)).ravel()
        return Region(
            self.tensor_name,
            rows=to_ranges(rows) if len(rows) < self._tensor.rows else None,
            columns=to_ranges(columns) if len(blocks) < self._blocks_per_row else None,
        )

    def apply(
        self,
        tensor: Tensor,
        recordings: Iterator[EncodedBlocks],
        used_recordings: list[EncodedBlocks],
    ) -> Tensor:
        """Return the updated tensor.

        Where ggml's encoder is needed, the next of `recordings` replaces it if it matches the
        values. The recording that was used, old or new, is appended to `used_recordings`.

        Raises:
            FinecutError: If the update has no effect, or rounding would erase most of it.
        """

        def encode_with_recording(values: Floats) -> RawParts:
            recording = record_encoding(self._encoding, values, next(recordings, None))
            used_recordings.extend([recording] if recording else [])
            return replay_encoding(self._encoding, values, recording)

        if is_portable(self._encoding):
            parts = self._build_lazy_parts(tensor)
        else:
            selection = np.arange(len(self._row_indices))
            old_rows = self._copy_rows(tensor, selection)
            (rows,) = self._update_rows(old_rows, selection, encode_with_recording)
            parts = (replace_rows(tensor.parts[0], self._row_indices, rows),)
        updated = replace(tensor, parts=parts)
        self._check_retained_fraction(tensor, updated)
        return updated

    def _build_lazy_parts(self, tensor: Tensor) -> tuple[ComputedArray, ...]:
        def compute_parts(start: int, stop: int) -> RawParts:
            parts = _read_parts(tensor, start, stop)
            if len(selection := np.arange(*np.searchsorted(self._row_indices, (start, stop)))):
                local_indices = self._row_indices[selection] - start
                parts = tuple(part.copy() for part in parts)
                before = tuple(part[local_indices] for part in parts)
                after = self._update_rows(before, selection, partial(encode, self._encoding))
                for part, rows in zip(parts, after, strict=True):
                    part[local_indices] = rows
            return parts

        def build_part(index: int) -> _JointlyComputedArray:
            part = tensor.parts[index]
            return _JointlyComputedArray(
                part.dtype,
                part.shape,
                part.rows,
                part.row_bytes,
                lambda start, stop: compute_parts(start, stop)[index],
                compute_parts,
            )

        return tuple(map(build_part, range(len(tensor.parts))))

    def _copy_rows(self, tensor: Tensor, selection: Indices) -> RawParts:
        rows = self._row_indices[selection]
        return tuple(part[rows - rows[0]] for part in _read_parts(tensor, rows[0], rows[-1] + 1))

    def _view_as_blocks(self, rows: Bytes) -> np.ndarray:
        """Return a view with one element per block, so that NumPy copies whole blocks."""
        return rows.view(f"V{rows.shape[1] // self._blocks_per_row}")

    def _gather_blocks(self, rows: RawParts) -> RawParts:
        """Return the updated blocks of `rows`, as `[block, byte]` for each part."""
        parts = (self._view_as_blocks(part).take(self._block_indices, axis=1) for part in rows)
        return tuple(blocks.reshape(-1, 1).view(np.uint8) for blocks in parts)

    def _compute_targets(self, values: Floats, selection: Indices) -> Floats:
        """Return the decoded blocks `values` after the update, before any quantization."""
        values, gain = values.reshape(len(selection), -1), np.float32(self._update.gain)
        with np.errstate(all="ignore"):  # The encoder rejects an overflow.
            if self._update.outer_factors:
                updated = values + self._row_factors[selection, None] * self._column_factors
            else:
                updated = (values + self._offset) * gain - self._offset
        return np.where(self._column_mask, updated, values).reshape(-1, self._block_size)

    def _update_rows(self, rows: RawParts, selection: Indices, encoder: Encoder) -> RawParts:
        """Apply the update to `rows` in place, and return them."""
        new_blocks = self._update_blocks(self._gather_blocks(rows), selection, encoder)
        for part, blocks in zip(rows, new_blocks, strict=True):
            view = self._view_as_blocks(part)
            view[:, self._block_indices] = (
                np.ascontiguousarray(blocks).view(view.dtype).reshape(len(part), -1)
            )
        return rows

    def _update_blocks(self, blocks: RawParts, selection: Indices, encoder: Encoder) -> RawParts:
        """Change only scales or only codes where possible, since re-encoding moves every weight."""
        encoding, update = self._encoding, self._update
        is_quantized = not isinstance(encoding, ScalarEncoding)
        if is_quantized and not update.outer_factors:
            mask = np.tile(self._column_mask, len(selection)).reshape(-1, self._block_size)
            if (scaled := scale_blocks(encoding, blocks, mask, update.gain)) is not None:
                return scaled
        values = encoding.decode(blocks)
        targets = self._compute_targets(values, selection)
        if not (is_quantized and update.outer_factors):
            return encoder(targets)
        dither = _compute_dither(self._row_indices[selection], len(self._column_mask))
        blocks, needs_encoding = add_on_grid(
            encoding, blocks, targets - values, dither.reshape(values.shape)
        )
        if needs_encoding.any():
            for part, encoded in zip(blocks, encoder(targets[needs_encoding]), strict=True):
                part[needs_encoding] = encoded
        return blocks

    def _check_retained_fraction(self, before: Tensor, after: Tensor) -> None:
        # Sample the first rows, because a lazy tensor computes a contiguous range cheaply.
        max_row_count = 1 + _SAMPLE_VALUE_COUNT // len(self._column_mask)
        selection = np.arange(min(len(self._row_indices), max_row_count))
        old_values, new_values = (
            self._encoding.decode(self._gather_blocks(self._copy_rows(tensor, selection)))
            for tensor in (before, after)
        )
        delta = (self._compute_targets(old_values, selection) - old_values).astype(np.float64)
        weight, squared_norm = self._update.weight, np.square(delta).sum()
        if not squared_norm and not (weight.bias or self._update.outer_factors):
            raise FinecutError(
                f"The edit changes nothing in {weight} of {self._model.name}: those weights are "
                "zero already. Start from the original model."
            )
        if not squared_norm or weight.bias:
            return
        retained_fraction = (delta * (new_values - old_values)).sum() / squared_norm
        if retained_fraction < _MIN_RETAINED_FRACTION:
            raise FinecutError(
                f"Rounding to {self._encoding.name} would erase the edit: "
                f"{max(retained_fraction, 0):.0%} of it would remain in {weight} of "
                f"{self._model.name}. Make a larger change, or edit a higher-precision copy of the "
                "model and quantize that."
            )


@dataclass(frozen=True, eq=False)
class _JointlyComputedArray(ComputedArray):
    """One part of a tensor whose parts are computed together, each from all of the old parts."""

    compute_parts: Callable[[int, int], RawParts]


def _read_parts(tensor: Tensor, start: int, stop: int) -> RawParts:
    """Read all parts at once. After N updates, reading each separately costs 3**N computations."""
    if isinstance(first_part := tensor.parts[0], _JointlyComputedArray):
        return first_part.compute_parts(start, stop)
    return tuple(part.read(start, stop) for part in tensor.parts)


def _compute_dither(row_indices: Indices, column_count: int) -> Floats:
    """Return pseudorandom values in [0, 1), from a hash of the row and column index."""
    hashes = (row_indices[:, None] * column_count + np.arange(column_count)).astype(np.uint32)
    for multiplier in (0x7FEB352D, 0x846CA68B):
        hashes = (hashes ^ hashes >> 16) * np.uint32(multiplier)
    return (hashes >> 16).astype(np.float32) / np.float32(1 << 16)
