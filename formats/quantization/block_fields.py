"""Change the scales or the codes of quantized blocks directly, without an encoder.

An encoder chooses a new grid, which changes every weight in a block. These functions change only
the selected weights, and give the same bytes on every machine. Each array has one block per row.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from finecut.formats.quantization.encoders import RawParts
from finecut.formats.quantization.encoding import Encoding, Floats, MlxEncoding
from finecut.formats.tensors.dtypes import downcast, upcast
from finecut.formats.tensors.raw_array import Bytes, Indices

WeightMask = NDArray[np.bool_]

# The byte offsets of the float16 scales to which all of a block's weights are proportional.
SCALE_OFFSETS = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS"), (0,)),
    **dict.fromkeys(("IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    **{"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "TQ1_0": (52,), "TQ2_0": (64,)},
}


@dataclass(frozen=True, eq=False)
class _PackedField:
    """An array of integers whose bits are scattered over a block."""

    bit_offsets: Indices
    """`[integer, bit]`: the offset of each bit in the block, least significant first."""
    signed: bool = False

    def read(self, blocks: Bytes) -> Floats:
        bits = np.unpackbits(blocks, axis=1, bitorder="little")
        integers = np.zeros((len(blocks), len(self.bit_offsets)), np.uint8)
        for shift, offsets in enumerate(self.bit_offsets.T):
            integers |= bits[:, offsets] << shift
        return integers.view(np.int8 if self.signed else np.uint8).astype(np.float32)

    def write(self, blocks: Bytes, values: Floats) -> Bytes:
        """Return a copy of `blocks` in which this field is set to `values`."""
        bits = np.unpackbits(blocks, axis=1, bitorder="little")
        integers = values.astype(np.int16).astype(np.uint8)
        for shift, offsets in enumerate(self.bit_offsets.T):
            bits[:, offsets] = integers >> shift & 1
        return np.packbits(bits, axis=1, bitorder="little")

    @property
    def value_range(self) -> tuple[int, int]:
        return (-127, 127) if self.signed else (0, 2 ** self.bit_offsets.shape[1] - 1)


def _build_field(
    *bit_ranges: tuple[Indices, Indices | int, int], signed: bool = False
) -> _PackedField:
    """Each bit range is each integer's byte offset, its first bit in that byte, and a bit count."""
    offsets = [(8 * byte + first)[:, None] + np.arange(count) for byte, first, count in bit_ranges]
    return _PackedField(np.hstack(offsets), signed)


def _is_affine(encoding: Encoding) -> bool:
    return isinstance(encoding, MlxEncoding) and encoding.mode == "affine"


@cache
def _get_code_field(encoding: Encoding) -> _PackedField | None:
    """Return the field of a block's codes, for the supported types with a uniform grid."""
    if isinstance(encoding, MlxEncoding) and _is_affine(encoding):
        return _PackedField(
            np.arange(encoding.group_size * encoding.bits).reshape(encoding.group_size, -1)
        )
    # The weight indices in a 32-weight block, and in a K-quant block.
    i, k = np.arange(32), np.arange(256)
    k_nibbles = (k // 64 * 32 + k % 32, k // 32 % 2 * 4)
    return {
        "Q4_0": _build_field((2 + i % 16, i // 16 * 4, 4)),
        "Q4_1": _build_field((4 + i % 16, i // 16 * 4, 4)),
        "Q5_0": _build_field((6 + i % 16, i // 16 * 4, 4), (2 + i // 8, i % 8, 1)),
        "Q5_1": _build_field((8 + i % 16, i // 16 * 4, 4), (4 + i // 8, i % 8, 1)),
        "Q8_0": _build_field((2 + i, 0, 8), signed=True),
        "Q4_K": _build_field((16 + k_nibbles[0], k_nibbles[1], 4)),
        "Q5_K": _build_field((48 + k_nibbles[0], k_nibbles[1], 4), (16 + k % 32, k // 32, 1)),
        "Q6_K": _build_field(
            (k // 128 * 64 + k % 64, k // 64 % 2 * 4, 4),
            (128 + k // 128 * 32 + k % 32, k // 32 % 4 * 2, 2),
        ),
    }.get(encoding.name)


@cache
def _get_sub_block_scale_fields(encoding: Encoding) -> list[_PackedField]:
    """Return the fields to which the weights of each K-quant sub-block are proportional."""
    if encoding.name == "Q6_K":
        return [_build_field((192 + np.arange(16), 0, 8), signed=True)]
    if encoding.name not in ("Q4_K", "Q5_K"):
        return []
    i = np.arange(4)
    halves = (
        (_build_field((start + i, 0, 6)), _build_field((12 + i, nibble, 4), (start + i, 6, 2)))
        for start, nibble in ((4, 0), (8, 4))
    )
    return [_PackedField(np.vstack([half.bit_offsets for half in pair])) for pair in halves]


def scale_blocks(
    encoding: Encoding, parts: RawParts, mask: WeightMask, gain: float
) -> RawParts | None:
    """Multiply the weights in `mask` by `gain`, by changing only their scales.

    Return None if they share a scale with other weights, or if a scale would overflow.
    """
    if mask.all() and _is_affine(encoding):
        assert isinstance(encoding, MlxEncoding)
        scales = [_multiply_raw(part, encoding.scale_dtype, gain) for part in parts[1:]]
        return _keep_if_finite(encoding, (parts[0], *scales))
    if mask.all() and encoding.name in SCALE_OFFSETS:
        blocks = parts[0].copy()
        for offset in SCALE_OFFSETS[encoding.name]:
            scale_bytes = slice(offset, offset + 2)
            blocks[:, scale_bytes] = _multiply_raw(blocks[:, scale_bytes], "F16", gain)
        return _keep_if_finite(encoding, (blocks,))
    if not (fields := _get_sub_block_scale_fields(encoding)) or not 0 <= gain <= 1:
        return None
    sub_block_masks = mask.reshape(len(mask), len(fields[0].bit_offsets), -1)
    if (sub_block_masks != sub_block_masks[..., :1]).any():
        return None
    blocks, gains = parts[0], np.where(sub_block_masks[..., 0], np.float32(gain), np.float32(1))
    for field in fields:
        blocks = field.write(blocks, np.rint(field.read(blocks) * gains))
    return (blocks,)


def add_on_grid(
    encoding: Encoding, parts: RawParts, delta: Floats, dither: Floats
) -> tuple[RawParts, WeightMask]:
    """Add `delta` to the weights by changing only their codes.

    The weights already lie on the grid, so rounding to nearest would drop any change under half a
    step. `dither`, from 0 to 1, makes the rounding stochastic: a tenth of a step moves one weight
    in ten.

    Returns:
        The new parts, and a mask of the blocks that must be re-encoded: those whose grid does not
        cover the result, or every changed block if the type's codes are not supported.
    """
    if (field := _get_code_field(encoding)) is None:
        return parts, np.asarray((delta != 0).any(axis=1))
    empty_block, shape = np.zeros_like(parts[0][:1]), (1, len(field.bit_offsets))
    zero_codes = parts[0] & ~field.write(empty_block, np.full(shape, -1, np.float32))
    unit_codes = zero_codes | field.write(empty_block, np.ones(shape, np.float32))
    step = encoding.decode((unit_codes, *parts[1:])) - encoding.decode((zero_codes, *parts[1:]))
    with np.errstate(all="ignore"):
        code_deltas = np.where(delta == 0, np.float32(0), delta / step)
    codes, (low, high) = field.read(parts[0]), field.value_range
    in_range = (low - 1 <= codes + code_deltas) & (codes + code_deltas <= high + 1)
    increments = np.floor(np.where(in_range, code_deltas, 0) + dither)
    codes = (codes + increments).clip(codes.clip(max=low), high)
    return (field.write(parts[0], codes), *parts[1:]), np.asarray(~in_range.all(axis=1))


def _multiply_raw(raw: Bytes, dtype: str, gain: float) -> Bytes:
    with np.errstate(all="ignore"):
        return downcast(upcast(raw, dtype) * np.float32(gain), dtype)


def _keep_if_finite(encoding: Encoding, parts: RawParts) -> RawParts | None:
    with np.errstate(all="ignore"):
        return parts if np.isfinite(encoding.decode(parts)).all() else None
