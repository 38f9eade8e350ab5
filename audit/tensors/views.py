"""Read a weight in canonical order, regardless of the tensor layout that stores it."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from finecut.formats.layout.tensor_slice import TensorSlice
from finecut.formats.quantization.encoding import Floats
from finecut.formats.tensors.raw_array import Indices
from finecut.formats.tensors.tensor import Tensor

RowIndices = range | Indices

# This many float32 values fit in a core's cache.
_CHUNK_VALUE_COUNT = 1 << 18


@dataclass(frozen=True, eq=False)
class WeightView:
    tensor: Tensor
    tensor_slice: TensorSlice

    def read_raw_order(self, rows: RowIndices) -> Floats:
        """Decode `rows`, leaving the columns in raw order."""
        return self.tensor.encoding.decode(self.tensor_slice.gather_rows(self.tensor, rows))

    def read(self, rows: RowIndices) -> Floats:
        return self.tensor_slice.to_effective_values(
            self.tensor_slice.reorder_columns(self.read_raw_order(rows))
        )


@dataclass(frozen=True, eq=False)
class WeightPair:
    """The same weight in two models. Both views have the same shape."""

    original: WeightView
    received: WeightView

    @property
    def shape(self) -> tuple[int, int]:
        return self.original.tensor_slice.shape

    @property
    def views(self) -> tuple[WeightView, WeightView]:
        return self.original, self.received

    def iter_row_chunks(self) -> Iterator[range]:
        row_count = self.shape[0]
        chunk_count = min(row_count, -(-prod(self.shape) // _CHUNK_VALUE_COUNT))
        return (
            range(row_count * index // chunk_count, row_count * (index + 1) // chunk_count)
            for index in range(chunk_count)
        )


def view_whole_tensor(name: str, tensor: Tensor) -> WeightView:
    """View `tensor` as a single weight, in raw order."""
    column_count = prod(tensor.shape) // max(1, tensor.rows)
    return WeightView(tensor, TensorSlice(name, (tensor.rows, column_count)))
