"""Updates of quantized blocks through their scales and codes."""

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from finecut.formats.quantization import block_fields, ggml
from finecut.formats.quantization.encoders import encode
from finecut.formats.quantization.encoding import GgmlEncoding, MlxEncoding

BLOCK_TYPES = {block_type.name: block_type for block_type in ggml.get_block_types().values()}
UNIFORM_GRID_TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"]


def generate_blocks(name, seed, count=24):
    """Any bytes are a valid block. Keep those whose largest magnitude is from 1 to 100."""
    raw = np.random.default_rng(seed).integers(0, 256, (4000, BLOCK_TYPES[name].nbytes), np.uint8)
    with np.errstate(all="ignore"):
        magnitudes = np.abs(decode_blocks(name, raw)).max(axis=1)
    return raw[(magnitudes > 1) & (magnitudes < 100)][:count]


def decode_blocks(name, blocks):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])


@pytest.mark.parametrize("name", block_fields.SCALE_OFFSETS)
@pytest.mark.parametrize("gain", [0, -2, 4])
def test_whole_blocks_scale_exactly_in_every_type(name, gain):
    blocks = generate_blocks(name, 0)
    mask = np.ones((len(blocks), BLOCK_TYPES[name].block_size), bool)
    (scaled,) = block_fields.scale_blocks(
        GgmlEncoding(name, BLOCK_TYPES[name]), (blocks,), mask, gain
    )
    assert np.array_equal(decode_blocks(name, scaled), gain * decode_blocks(name, blocks))


@pytest.mark.parametrize("name", ["Q4_K", "Q5_K", "Q6_K"])
@pytest.mark.parametrize("start", range(0, 256, 64))
def test_scaling_a_head_inside_a_k_quant_block_preserves_other_weights(name, start):
    blocks, encoding = generate_blocks(name, 1), GgmlEncoding(name, BLOCK_TYPES[name])
    before, mask = decode_blocks(name, blocks), np.zeros((len(blocks), 256), bool)
    mask[:, start : start + 64] = True
    for gain in (0, 0.5):
        after = decode_blocks(name, block_fields.scale_blocks(encoding, (blocks,), mask, gain)[0])
        assert np.array_equal(after[~mask], before[~mask])
        error = np.linalg.norm(after[mask] - gain * before[mask])
        assert error <= 0.05 * gain * np.linalg.norm(before[mask])
    assert block_fields.scale_blocks(encoding, (blocks,), mask, 2) is None


@given(st.sampled_from(UNIFORM_GRID_TYPES), st.integers(0, 99))
def test_add_on_grid_changes_only_the_target_weight(name, seed):
    blocks, rng = generate_blocks(name, seed % 5), np.random.default_rng(seed)
    before, column = decode_blocks(name, blocks), rng.integers(BLOCK_TYPES[name].block_size)
    delta = np.zeros_like(before)
    # The adjacent weight is on the same grid, so this delta is whole steps and stays in range.
    delta[:, column] = before[:, column ^ 1] - before[:, column]
    dither = np.full_like(delta, 0.5)
    (updated,), needs_encoding = block_fields.add_on_grid(
        GgmlEncoding(name, BLOCK_TYPES[name]), (blocks,), delta, dither
    )
    after = decode_blocks(name, updated)
    is_close = np.isclose(after, before + delta, rtol=1e-4, atol=1e-5).all(axis=1)
    # Not every block matches, because Q8_0 never changes a code to -128.
    assert is_close.mean() > 0.9 and not needs_encoding.any()


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_dither_preserves_a_delta_far_below_one_step_on_average(bits):
    rng, encoding = np.random.default_rng(0), MlxEncoding("affine", "affine", bits, 64, "BF16")
    parts = encode(encoding, rng.normal(size=(2000, 64)))
    before = encoding.decode(parts)
    delta = rng.normal(0, 0.4 / 2**bits, before.shape).astype(np.float32)
    updated, needs_encoding = block_fields.add_on_grid(
        encoding, parts, delta, rng.random(delta.shape, np.float32)
    )
    nearest = encoding.decode(encode(encoding, before + delta))
    assert not needs_encoding.any()
    assert np.vdot(encoding.decode(updated) - before, delta) / np.vdot(delta, delta) > 0.9
    assert np.vdot(nearest - before, delta) / np.vdot(delta, delta) < 0.5
