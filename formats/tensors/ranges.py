"""Sets of row or column indices, as sorted `[start, end)` pairs."""

import numpy as np
from numpy.typing import ArrayLike

Ranges = tuple[tuple[int, int], ...]


def to_ranges(indices: ArrayLike) -> Ranges:
    """Return the ranges of consecutive values in `indices`."""
    values = np.unique(np.asarray(indices, np.int64))
    if not len(values):
        return ()
    breaks = np.flatnonzero(np.diff(values) > 1)
    starts, ends = values[np.r_[0, breaks + 1]], values[np.r_[breaks, -1]] + 1
    return tuple(zip(starts.tolist(), ends.tolist(), strict=True))


def expand_ranges(ranges: Ranges) -> list[int]:
    return [index for start, end in ranges for index in range(start, end)]


def count_indices(ranges: Ranges) -> int:
    return sum(end - start for start, end in ranges)


def format_ranges(ranges: Ranges, limit: int = 6) -> str:
    """Format the first `limit` ranges for display, with inclusive ends: `3, 7-9, …`."""
    parts = [
        f"{start}" if end == start + 1 else f"{start}-{end - 1}" for start, end in ranges[:limit]
    ]
    return ", ".join(parts + ["…"] * (len(ranges) > limit))
