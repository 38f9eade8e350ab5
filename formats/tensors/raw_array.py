"""Undecoded arrays: rows of bytes that are memory-mapped or computed on demand."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from finecut.formats.errors import FinecutError
from finecut.formats.io.memory_map import mappings
from finecut.formats.tensors.ranges import to_ranges

Bytes = NDArray[np.uint8]
Indices = NDArray[np.int64]

CHUNK_BYTES = 1 << 22


@dataclass(frozen=True, eq=False)
class RawArray(ABC):
    """One named array of a container. `shape` has the fastest axis last, as in numpy."""

    dtype: str
    shape: tuple[int, ...]
    rows: int
    row_bytes: int

    @abstractmethod
    def read(self, start: int, stop: int) -> Bytes:
        """Return rows `start` to `stop` with shape (row count, `row_bytes`). Do not modify them."""

    def take(self, rows: Indices) -> Bytes:
        """Return the rows at the indices `rows`, without reading or computing any others."""
        unique_rows, inverse = np.unique(rows, return_inverse=True)
        return np.concatenate([self.read(*bounds) for bounds in to_ranges(unique_rows)])[inverse]

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def iter_chunks(self, size: int = CHUNK_BYTES) -> Iterator[tuple[int, int]]:
        """Yield `(start, stop)` row ranges of about `size` bytes each."""
        rows_per_chunk = max(1, size // max(1, self.row_bytes))
        for start in range(0, self.rows if self.row_bytes else 0, rows_per_chunk):
            yield start, min(start + rows_per_chunk, self.rows)

    def tobytes(self) -> bytes:
        return self.read(0, self.rows).tobytes()


@dataclass(frozen=True, eq=False)
class MappedArray(RawArray):
    """An array over a buffer: mapped from `offset` in the file `path`, or in memory if no path."""

    data: Bytes
    path: Path | None = None
    offset: int = 0

    def read(self, start: int, stop: int) -> Bytes:
        rows = self.data.reshape(self.rows, self.row_bytes)[start:stop]
        mappings.record_read(rows.nbytes)
        return rows

    def take(self, rows: Indices) -> Bytes:
        mappings.record_read(len(rows) * self.row_bytes)
        return self.data.reshape(self.rows, self.row_bytes)[rows]


@dataclass(frozen=True, eq=False)
class ComputedArray(RawArray):
    """An array whose rows are computed on each read, so that an edit is never fully in memory."""

    compute: Callable[[int, int], Bytes]

    def read(self, start: int, stop: int) -> Bytes:
        return self.compute(start, min(stop, self.rows))


def wrap_buffer(
    dtype: str,
    shape: tuple[int, ...],
    data: Bytes,
    path: Path | None = None,
    offset: int = 0,
    *,
    packed: bool = False,
) -> MappedArray:
    """Return an array over `data`. A vector has one value per row, or one row if it is `packed`."""
    row_count = prod(shape[:-1]) if len(shape) > 1 or packed else prod(shape)
    return MappedArray(dtype, shape, row_count, len(data) // max(row_count, 1), data, path, offset)


def wrap_bytes(content: bytes) -> MappedArray:
    """Return an in-memory U8 vector over `content`, such as the new content of a file."""
    return wrap_buffer("U8", (len(content),), np.frombuffer(content, np.uint8))


def map_file(path: Path) -> MappedArray:
    """Memory-map a whole file, read-only, as a U8 vector."""
    try:
        if not path.is_file():
            raise FinecutError(f"{path} is missing, or not a regular file. Download it again.")
        with path.open("rb") as file:
            size = path.stat().st_size
            buffer = mappings.open(file) if size else b""
    except OSError as error:
        raise FinecutError(f"{path} cannot be read: {error.strerror}.") from None
    if buffer[:32].startswith(b"version https://git-lfs"):
        raise FinecutError(
            f"{path} is a Git LFS pointer, not the file itself. "
            "Run `git lfs pull` in its directory."
        )
    return wrap_buffer("U8", (size,), np.frombuffer(buffer, np.uint8), path)


def replace_rows(base: RawArray, targets: Indices, values: Bytes) -> ComputedArray:
    """Return `base` with `values` at the sorted row indices `targets`. One row is broadcast."""
    values = np.broadcast_to(values, (len(targets), base.row_bytes))

    def compute_rows(start: int, stop: int) -> Bytes:
        rows = base.read(start, stop)
        first, last = np.searchsorted(targets, (start, stop))
        if first < last:
            rows = rows.copy()
            rows[targets[first:last] - start] = values[first:last]
        return rows

    return ComputedArray(base.dtype, base.shape, base.rows, base.row_bytes, compute_rows)


def are_rows_equal(a: RawArray, b: RawArray, start: int, stop: int) -> bool:
    """Return whether rows `start` to `stop` are equal in two arrays with the same `row_bytes`."""
    left, right = a.read(start, stop).reshape(-1), b.read(start, stop).reshape(-1)
    # Compare eight bytes at a time, then the remainder.
    aligned_size = len(left) // 8 * 8
    return bool(
        np.array_equal(left[:aligned_size].view(np.uint64), right[:aligned_size].view(np.uint64))
        and np.array_equal(left[aligned_size:], right[aligned_size:])
    )


def are_arrays_equal(a: RawArray, b: RawArray) -> bool:
    """Return whether two arrays have the same dtype, shape and bytes."""
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return a is b or all(are_rows_equal(a, b, start, stop) for start, stop in a.iter_chunks())
