"""A weight tensor: its raw arrays, and the encoding that decodes them to floats."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from finecut.formats.quantization.encoding import Encoding, Floats, ScalarEncoding
from finecut.formats.tensors.raw_array import (
    Bytes,
    ComputedArray,
    Indices,
    RawArray,
    are_arrays_equal,
    replace_rows,
)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor viewed as a matrix: leading axes are flattened, and a vector has one value per row.

    All parts have the same row count, so in any encoding a row is edited by replacing its bytes.
    """

    shape: tuple[int, ...]
    encoding: Encoding
    parts: tuple[RawArray, ...]

    @property
    def rows(self) -> int:
        return self.parts[0].rows

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def decode(self, start: int = 0, stop: int | None = None) -> Floats:
        stop = self.rows if stop is None else stop
        return self.encoding.decode([part.read(start, stop) for part in self.parts])

    def has_same_shape_and_encoding(self, other: Tensor) -> bool:
        """Return whether the two tensors can be compared byte by byte."""
        return (self.shape, self.encoding) == (other.shape, other.encoding)

    def equals(self, other: Tensor) -> bool:
        return self.has_same_shape_and_encoding(other) and all(
            map(are_arrays_equal, self.parts, other.parts, strict=True)
        )

    def take_rows(self, rows: Indices) -> tuple[Bytes, ...]:
        """Return each part's raw bytes at the row indices `rows`."""
        return tuple(part.take(rows) for part in self.parts)

    def decode_rows(self, rows: Indices) -> Floats:
        return self.encoding.decode(self.take_rows(rows))

    def repeats_row(self, source: int, targets: Iterable[int]) -> bool:
        """Return whether each of the rows `targets` has the raw bytes of the row `source`."""
        expected = [(part, part.read(source, source + 1).tobytes()) for part in self.parts]
        return all(
            part.read(row, row + 1).tobytes() == data for row in targets for part, data in expected
        )

    def with_rows(self, targets: Indices, rows: Iterable[Bytes]) -> Tensor:
        """Return this tensor with each part's raw `rows` at the sorted indices `targets`."""
        pairs = zip(self.parts, rows, strict=True)
        return replace(self, parts=tuple(replace_rows(part, targets, data) for part, data in pairs))

    def copy_row(self, source: int, targets: Indices) -> Tensor:
        """Return this tensor with the raw bytes of one row at the sorted indices `targets`."""
        return self.with_rows(targets, self.take_rows(np.array([source])))


def build_lazy_tensor(shape: tuple[int, ...], get_rows: Callable[[int, int], Floats]) -> Tensor:
    """Return a float32 tensor whose rows are computed on each read by `get_rows(start, stop)`."""
    row_count = prod(shape[:-1]) if len(shape) > 1 else prod(shape)

    def compute_raw_rows(start: int, stop: int) -> Bytes:
        return np.ascontiguousarray(get_rows(start, stop), np.float32).view(np.uint8)

    part = ComputedArray(
        "F32", shape, row_count, 4 * prod(shape) // max(row_count, 1), compute_raw_rows
    )
    return Tensor(shape, ScalarEncoding("F32"), (part,))


def list_part_names(name: str, tensor: Tensor) -> tuple[str, ...]:
    """Return the name of each of the tensor's parts in its container."""
    module = name.removesuffix("weight")
    return (name, f"{module}scales", f"{module}biases")[: len(tensor.parts)]
