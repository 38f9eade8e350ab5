"""Find NaN and infinite values in one model's tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from finecut.formats.quantization.block_fields import SCALE_OFFSETS
from finecut.formats.quantization.encoding import (
    GgmlEncoding,
    MlxEncoding,
    ScalarEncoding,
    UndecodableError,
)
from finecut.formats.support.formatting import pluralize
from finecut.formats.support.parallel import iter_parallel_results
from finecut.formats.support.progress import Progress, ignore_progress
from finecut.formats.tensors.ranges import Ranges, count_indices, format_ranges, to_ranges
from finecut.formats.tensors.raw_array import Bytes, Indices
from finecut.formats.tensors.tensor import Tensor

# For each IEEE type: its size in bytes, and the bit pattern of positive infinity.
_INFINITY_BITS = {
    "F16": (2, 0x7C00),
    "BF16": (2, 0x7F80),
    "F32": (4, 0x7F80 << 16),
    "F64": (8, 0x7FF0 << 48),
}
# The attention mask's fill value in GPT-NeoX and GPT-J checkpoints: -inf in float16, by design.
_MASK_BUFFER = ".masked_bias"


@dataclass(frozen=True)
class NonFiniteTensor:
    name: str
    rows: Ranges
    """The rows that contain NaN or infinity. Each value of a vector is a row."""

    def __str__(self) -> str:
        rows = f"{pluralize(count_indices(self.rows), 'row')}: {format_ranges(self.rows)}"
        return f"{self.name} has NaN or infinite values, in {rows}."


def find_non_finite(
    tensors: Mapping[str, Tensor], progress: Progress = ignore_progress
) -> list[NonFiniteTensor]:
    """Scan every tensor, except those in an encoding that cannot be decoded."""
    jobs = [
        (name, start, stop)
        for name, tensor in tensors.items()
        if not name.endswith(_MASK_BUFFER)
        for start, stop in tensor.parts[0].iter_chunks()
    ]
    chunk_rows = iter_parallel_results(
        lambda job: _find_non_finite_rows(tensors[job[0]], *job[1:]), jobs
    )
    results = []
    scanned_bytes, total_bytes = 0, sum(tensor.nbytes for tensor in tensors.values())
    for name, group in groupby(zip(jobs, chunk_rows, strict=True), key=lambda pair: pair[0][0]):
        if rows := to_ranges(np.concatenate([indices for _, indices in group])):
            results.append(NonFiniteTensor(name, rows))
        scanned_bytes += tensors[name].nbytes
        progress("Scanning for NaN", scanned_bytes, total_bytes)
    return results


def _find_non_finite_rows(tensor: Tensor, start: int, stop: int) -> Indices:
    if _is_provably_finite(tensor, start, stop):
        return np.empty(0, np.int64)
    try:
        with np.errstate(all="ignore"):
            values = tensor.decode(start, stop)
    except UndecodableError:
        return np.empty(0, np.int64)
    return np.flatnonzero(~np.isfinite(values).all(axis=1)) + start


def _is_provably_finite(tensor: Tensor, start: int, stop: int) -> bool:
    """Check the raw floats or scales, which is many times faster than decoding the rows."""
    encoding = tensor.encoding
    if isinstance(encoding, ScalarEncoding):
        is_integer = encoding.name.startswith(("I", "U", "BOOL"))
        return is_integer or _has_finite_bits(tensor.parts[0].read(start, stop), encoding.name)
    if isinstance(encoding, MlxEncoding):
        scales = (part.read(start, stop) for part in tensor.parts[1:])
        return all(_has_finite_bits(raw, encoding.scale_dtype) for raw in scales)
    if isinstance(encoding, GgmlEncoding) and (
        offsets := SCALE_OFFSETS.get(encoding.block_type.name)
    ):
        blocks = (
            tensor.parts[0].read(start, stop).reshape(-1, encoding.block_type.nbytes).view("<u2")
        )
        block_scales = blocks.take([offset // 2 for offset in offsets], axis=1)
        return _has_finite_bits(block_scales.view(np.uint8), "F16")
    return False


def _has_finite_bits(raw: Bytes, dtype: str) -> bool:
    if dtype not in _INFINITY_BITS:
        return False
    size, infinity = _INFINITY_BITS[dtype]
    # The signed maximum is the largest positive float, the unsigned one the most negative float.
    positive, negative = (int(raw.view(f"<{signedness}{size}").max()) for signedness in "iu")
    return positive < infinity and negative < infinity | 1 << 8 * size - 1
