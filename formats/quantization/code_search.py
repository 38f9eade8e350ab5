"""Encode one row in any type that can be decoded, by coordinate descent, with no encoder.

The search starts from existing blocks of the same tensor, and tries every value of each bit field
(a code or a scale) in turn. The result is part of the manifest format: a replay must give the same
bytes on every machine, so sums are sequential and ties go to the first candidate.
"""

from dataclasses import dataclass
from itertools import batched

import numpy as np
from numpy.typing import NDArray

from finecut.formats.quantization.encoders import get_block_size
from finecut.formats.quantization.encoding import Encoding, Floats
from finecut.formats.tensors.raw_array import Bytes, Indices

_MAX_FIELD_BITS = 8
_PROBE_COUNT = 16
_START_COUNT = 8
_REFINEMENT_PASSES = 3


@dataclass(frozen=True, eq=False)
class _FieldSet:
    """Bit fields of one size that affect disjoint columns, so one decode tries all of them."""

    flip_masks: Bytes
    """`[value, field, byte]`: the masks to XOR a block with."""
    columns: Indices
    """`[field, n]`: the columns of a block that each field affects."""


def search_codes(encoding: Encoding, target: Floats, candidate_rows: Bytes) -> Bytes:
    """Return one raw row that decodes close to `target`, starting from `candidate_rows`."""
    target = target.reshape(-1, get_block_size(encoding))
    candidates = candidate_rows.reshape(len(candidate_rows), len(target), -1)
    field_sets = _find_field_sets(encoding, np.concatenate(candidates)[:_PROBE_COUNT])
    # The nearest block may clip the target, so the starts range from the nearest to the farthest.
    stride = -(-len(candidates) // _START_COUNT)
    blocks = _sort_by_error(encoding, candidates, target)[::stride]
    for _ in range(1 + _REFINEMENT_PASSES):
        for field_set in field_sets:
            blocks = np.stack(
                [_optimize_fields(encoding, row, target, field_set) for row in blocks]
            )
        blocks = _sort_by_error(encoding, blocks, target)[:1]
    return blocks.reshape(1, -1)


def _find_field_sets(encoding: Encoding, probes: Bytes) -> list[_FieldSet]:
    """Group a block's bits by the columns that change when each is flipped in `probes`.

    Codes come before scales, since they affect fewer columns.
    """
    bit_masks = np.packbits(np.eye(8 * probes.shape[1], dtype=np.uint8), axis=1, bitorder="little")
    flipped = _decode_blocks(encoding, probes ^ bit_masks[:, None])
    affected = (flipped != _decode_blocks(encoding, probes[None])).any(axis=1)
    bits_by_columns: dict[tuple[int, ...], list[int]] = {}
    for bit in np.flatnonzero(affected.any(axis=1)).tolist():
        bits_by_columns.setdefault(tuple(np.flatnonzero(affected[bit]).tolist()), []).append(bit)

    # The key is a field's column count, its bit count, and the number of fields that it overlaps.
    groups: dict[tuple[int, int, int], list[tuple[tuple[int, ...], tuple[int, ...]]]] = {}
    for columns, all_bits in bits_by_columns.items():
        for bits in batched(all_bits, _MAX_FIELD_BITS, strict=False):
            key, column_set = (len(columns), len(bits), 0), set(columns)
            while any(not column_set.isdisjoint(other) for other, _ in groups.get(key, ())):
                key = key[0], key[1], key[2] + 1
            groups.setdefault(key, []).append((columns, bits))

    field_sets = []
    for _, fields in sorted(groups.items()):
        field_columns, field_bits = map(np.array, zip(*fields, strict=True))
        flip_masks = np.zeros((1, len(fields), probes.shape[1]), np.uint8)
        for bit_indices in field_bits.T:
            flip_masks = np.concatenate([flip_masks, flip_masks | bit_masks[bit_indices]])
        field_sets.append(_FieldSet(flip_masks, field_columns))
    return field_sets


def _optimize_fields(
    encoding: Encoding, blocks: Bytes, target: Floats, field_set: _FieldSet
) -> Bytes:
    """Set each field of `blocks`, `[block, byte]`, to the value with the least squared error."""
    candidates = blocks ^ np.bitwise_or.reduce(field_set.flip_masks, axis=1)[:, None]
    differences = _decode_blocks(encoding, candidates) - target
    best_indices = _sum_squares(differences[..., field_set.columns]).argmin(axis=0)
    best_masks = field_set.flip_masks[best_indices, np.arange(len(field_set.columns))]
    return np.asarray(blocks ^ np.bitwise_or.reduce(best_masks, axis=1))


def _sort_by_error(encoding: Encoding, candidates: Bytes, target: Floats) -> Bytes:
    """Sort `[candidate, block, byte]` along its first axis, for each block separately."""
    errors = _sum_squares(_decode_blocks(encoding, candidates) - target)
    return np.take_along_axis(candidates, errors.argsort(axis=0, kind="stable")[..., None], axis=0)


def _sum_squares(differences: Floats) -> NDArray[np.float64]:
    with np.errstate(all="ignore"):
        sums = np.square(differences, dtype=np.float64).cumsum(axis=-1)[..., -1]
    return np.where(np.isnan(sums), np.inf, sums)


def _decode_blocks(encoding: Encoding, blocks: Bytes) -> Floats:
    with np.errstate(all="ignore"):  # A flipped bit can make a scale infinite.
        values = encoding.decode([blocks.reshape(len(blocks), -1)])
    return values.reshape(*blocks.shape[:2], -1)
