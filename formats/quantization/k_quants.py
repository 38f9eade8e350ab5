"""Decode Q4_K and Q6_K, the types of a Q4_K_M file, when ggml's library is not installed.

The results are bit-identical to the gguf package's. Its inner loops cover 16 or 32 values, which is
slow in NumPy; the loops here cover a whole chunk.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from finecut.formats.tensors.raw_array import Bytes

_Float32Array = NDArray[np.float32]


def _decode_q4_k(rows: Bytes) -> _Float32Array:
    """A block has two float16 factors, eight 6-bit scales and minimums, and 256 4-bit codes."""
    blocks = rows.reshape(-1, 144)
    factors = _slice_bytes(blocks, 0, 4).view(np.float16).astype(np.float32)
    scales, minimums, nibbles = _slice_bytes(blocks, 4, 16).view("<u4").T

    def decode_6bit_field(
        words: NDArray[np.uint32], shift: int, factor_index: int
    ) -> _Float32Array:
        last_four = (nibbles >> shift) & 0x0F0F0F0F | (words >> 2) & 0x30303030
        codes = np.stack([words & 0x3F3F3F3F, last_four], axis=1).view(np.uint8)
        return np.repeat(factors[:, factor_index, None] * codes, 32)

    values = _unpack_codes(_slice_bytes(blocks, 16, 144), bits=4, group_bytes=32).astype(np.float32)
    values *= decode_6bit_field(scales, 0, 0)
    values -= decode_6bit_field(minimums, 4, 1)
    return values.reshape(len(rows), -1)


def _decode_q6_k(rows: Bytes) -> _Float32Array:
    """A block has the low 4 and high 2 bits of 256 codes, 16 int8 scales and a float16 factor."""
    blocks = rows.reshape(-1, 210)
    codes = _unpack_codes(_slice_bytes(blocks, 0, 128), bits=4, group_bytes=64)
    codes |= _unpack_codes(_slice_bytes(blocks, 128, 192), bits=2, group_bytes=32) * np.uint8(16)
    factors = _slice_bytes(blocks, 208, 210).view(np.float16).astype(np.float32)
    values = (codes.view(np.int8) - np.int8(32)).astype(np.float32)
    values *= np.repeat(factors * _slice_bytes(blocks, 192, 208).view(np.int8), 16)
    return values.reshape(len(rows), -1)


def _slice_bytes(blocks: Bytes, start: int, stop: int) -> Bytes:
    return np.ascontiguousarray(blocks[:, start:stop])


def _unpack_codes(packed: Bytes, bits: int, group_bytes: int) -> Bytes:
    """Return one code per byte. Each group of `group_bytes` bytes yields its lowest bits first."""
    words, mask = packed.reshape(-1).view(np.uint64), ((1 << bits) - 1) * 0x0101010101010101
    planes = [((words >> shift) & mask).view(f"V{group_bytes}") for shift in range(0, 8, bits)]
    return np.stack(planes, axis=1).reshape(-1).view(np.uint8)


DECODERS: dict[str, Callable[[Bytes], _Float32Array]] = {"Q4_K": _decode_q4_k, "Q6_K": _decode_q6_k}
