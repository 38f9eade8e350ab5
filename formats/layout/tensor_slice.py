"""The slice of a tensor that stores one weight, and how to read it in the canonical order.

The canonical order is that of a linear layer in transformers: a row for each output and a column
for each input, with fused weights split. A norm is its multiplier, and a vector is one column.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from finecut.formats.quantization.encoding import Floats
from finecut.formats.tensors.raw_array import Bytes, Indices
from finecut.formats.tensors.tensor import Tensor


@dataclass(frozen=True, eq=False)
class TensorSlice:
    """The mapping from a weight's canonical rows and columns to those of a tensor."""

    tensor: str
    """The tensor's name."""
    shape: tuple[int, int]
    """The weight's row count and column count."""
    start_row: int = 0
    """The offset of the weight's rows, in a tensor that contains several weights."""
    row_order: Indices | None = None
    """The storage index of each row, relative to `start_row`. None is the identity."""
    column_order: Indices | None = None
    """The storage index of each column. None is the identity."""
    transposed: bool = False
    """Whether the weight's rows are the tensor's columns. Never true of a quantized tensor."""
    offset: float = 0.0
    """The constant that the model adds to each raw value: 1 for Gemma's norms."""
    logarithm: bool = False
    """Whether the model uses `-exp` of the raw value."""

    def map_row_indices(self, rows: ArrayLike) -> Indices:
        """Return the tensor's row indices for `rows`, or its column indices if `transposed`."""
        indices = np.asarray(rows, np.int64)
        return self.start_row + (indices if self.row_order is None else self.row_order[indices])

    def map_column_indices(self, columns: ArrayLike) -> Indices:
        """Return the tensor's column indices for `columns`, or its row indices if `transposed`."""
        indices = np.asarray(columns, np.int64)
        return indices if self.column_order is None else self.column_order[indices]

    def locate(
        self, rows: ArrayLike | None = None, columns: ArrayLike | None = None
    ) -> tuple[Indices, Indices]:
        """Find the part of the tensor that stores a part of the weight.

        Args:
            rows: Row indices in the canonical order, or None for all rows.
            columns: Column indices in the canonical order, or None for all columns.

        Returns:
            The tensor's row indices and column indices.
        """
        rows = np.arange(self.shape[0]) if rows is None else rows
        columns = np.arange(self.shape[1]) if columns is None else columns
        row_indices, column_indices = self.map_row_indices(rows), self.map_column_indices(columns)
        return (column_indices, row_indices) if self.transposed else (row_indices, column_indices)

    def read(self, tensor: Tensor, start: int = 0, stop: int | None = None) -> Floats:
        """Decode the weight's rows from `start` to `stop`, in the canonical order."""
        rows = range(start, self.shape[0] if stop is None else min(stop, self.shape[0]))
        return self.to_effective_values(
            self.reorder_columns(tensor.encoding.decode(self.gather_rows(tensor, rows)))
        )

    def gather_rows(self, tensor: Tensor, rows: range | Indices) -> list[Bytes]:
        """Return the raw bytes of `rows` from each part of `tensor`, ready for its decoder."""
        span = None
        if isinstance(rows, range) and self.row_order is None:
            span = slice(self.start_row + rows.start, self.start_row + rows.stop)
        if self.transposed:
            (part,) = tensor.parts
            values = part.read(0, part.rows).view(f"u{part.row_bytes // tensor.shape[-1]}")
            return [
                np.ascontiguousarray(values.T[span or self.map_row_indices(rows)]).view(np.uint8)
            ]
        # mlx-lm gives a convolution a last axis of size 1, so each value is a separate raw row.
        stride = self.shape[1] if tensor.shape[-1:] == (1,) else 1
        if span:
            raw_parts = [
                part.read(span.start * stride, span.stop * stride) for part in tensor.parts
            ]
        else:
            raw_rows = (self.map_row_indices(rows)[:, None] * stride + np.arange(stride)).ravel()
            raw_parts = [part.take(raw_rows) for part in tensor.parts]
        return [part.reshape(len(rows), -1) for part in raw_parts]

    def reorder_columns(self, values: Floats) -> Floats:
        """Permute the columns of decoded rows from the storage order to the canonical order."""
        order = self.column_order
        return values if order is None else values.take(order, axis=1, mode="wrap")

    def restore_column_order(self, values: Floats) -> Floats:
        """Permute the columns of `values` from the canonical order to the storage order."""
        if self.column_order is None:
            return np.ascontiguousarray(values)
        return values.take(np.argsort(self.column_order, kind="stable"), axis=1, mode="wrap")

    def to_effective_values(self, values: Floats) -> Floats:
        """Apply `logarithm` or `offset` to raw values, as the model does before it uses them."""
        if self.logarithm:
            with np.errstate(over="ignore"):
                return -np.exp(values)
        return values + np.float32(self.offset) if self.offset else values


@lru_cache(maxsize=64)
def build_axis_swap_order(
    start: int, outer_size: int, first_size: int, second_size: int, inner_size: int
) -> Indices:
    """Return the storage indices of a 4-D grid that is stored with its middle axes swapped.

    The grid begins at the index `start`. The indices before it map to themselves.
    """
    grid = np.arange(outer_size * first_size * second_size * inner_size)
    swapped = grid.reshape(outer_size, second_size, first_size, inner_size).swapaxes(1, 2)
    return np.concatenate([np.arange(start), start + swapped.reshape(-1)])
