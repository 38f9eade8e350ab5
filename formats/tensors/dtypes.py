"""The scalar dtypes of safetensors and GGUF by name, and conversion to and from float32."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import ml_dtypes  # It takes half a second to import, and only narrow floats need it.

_NUMPY_CODES = {
    "BOOL": "u1",
    **{f"U{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    **{f"I{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
}
_ML_DTYPE_NAMES = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4_E2M1": "float4_e2m1fn",  # One code per byte, as in unpacked MLX groups.
}

ITEM_BYTES = dict.fromkeys(_ML_DTYPE_NAMES, 1)
ITEM_BYTES |= {name: int(code[-1]) for name, code in _NUMPY_CODES.items()}
ITEM_BYTES["BF16"] = 2


class _LazyDtypes(dict[str, np.dtype[Any]]):
    """NumPy dtypes by name. It imports ml_dtypes only for a dtype that NumPy lacks."""

    def __missing__(self, name: str) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, _ML_DTYPE_NAMES[name]))
        return dtype


DTYPES = _LazyDtypes({name: np.dtype(code) for name, code in _NUMPY_CODES.items()})


def upcast(raw: NDArray[np.uint8], dtype: str) -> NDArray[np.float32]:
    """Convert raw bytes of `dtype` to float32."""
    raw = np.ascontiguousarray(raw)
    if dtype == "BF16":
        return _upcast_bfloat16(raw.view(np.uint16))
    if dtype == "F16" or dtype.startswith("F8"):  # NumPy's casts of these are not vectorized.
        bit_patterns = raw.view(np.uint16) if dtype == "F16" else raw
        return _build_lookup_table(dtype).take(bit_patterns, mode="wrap")
    with np.errstate(all="ignore"):  # The audit reports NaN and overflow.
        return raw.view(DTYPES[dtype]).astype(np.float32)


def downcast(values: NDArray[np.float32], dtype: str) -> NDArray[np.uint8]:
    """Convert `values` to raw bytes of the float type `dtype`, rounding to nearest even."""
    values = np.ascontiguousarray(values, np.float32)
    if dtype != "BF16":
        return values.astype(DTYPES[dtype]).view(np.uint8)
    bits = values.view(np.uint32)
    upper_halves = ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(np.uint16)
    if (is_nan := np.isnan(values)).any():  # The rounding carry could turn NaN into infinity or 0.
        upper_halves[is_nan] = bits[is_nan] >> 16 & 0x8000 | 0x7FC0
    return upper_halves.view(np.uint8)


def _upcast_bfloat16(upper_halves: NDArray[np.uint16]) -> NDArray[np.float32]:
    """Convert bfloat16 bit patterns in one pass, twice as fast as a cast followed by a shift.

    Each pattern is zero-extended to uint32 and written at an offset of two bytes. It thus fills the
    upper half of one float32, and its zeros fill the lower half of the next.
    """
    words = np.empty(2 * upper_halves.size + 1, np.uint16)
    words[0] = 0
    words[1:].view(np.uint32)[:] = upper_halves.ravel()
    return words[:-1].view(np.float32).reshape(upper_halves.shape)


@cache
def _build_lookup_table(dtype: str) -> NDArray[np.float32]:
    """Return the float32 value of every bit pattern of `dtype`."""
    size = DTYPES[dtype].itemsize
    with np.errstate(all="ignore"):
        return np.arange(256**size, dtype=f"u{size}").view(DTYPES[dtype]).astype(np.float32)
