import base64

import gguf
import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest

from finecut.formats.errors import FinecutError
from finecut.formats.patch.encoded_blocks import (
    EncodedBlocks,
    FloatRows,
    record_encoding,
    replay_encoding,
)
from finecut.formats.quantization import ggml
from finecut.formats.quantization.encoders import encode, is_portable
from finecut.formats.quantization.encoding import GgmlEncoding, MlxEncoding, ScalarEncoding
from finecut.formats.tensors.dtypes import DTYPES, downcast

VALUES = np.random.default_rng(0).normal(0, 0.1, (5, 512)).astype(np.float32)
MLX_SCHEMES = [
    *(("affine", bits, size) for bits, size in [(2, 32), (3, 64), (4, 64), (5, 128), (6, 64)]),
    *(("affine", 8, 64), ("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)),
]
GGML_ONLY_TYPES = [f"Q{bits}_K" for bits in range(2, 7)] + [
    f"IQ{name}" for name in ("2_XXS", "3_XXS", "3_S", "4_NL", "4_XS")
]


def build_ggml_encoding(name):
    block_types = {block_type.name: block_type for block_type in ggml.get_block_types().values()}
    return GgmlEncoding(name, block_types[name])


def compute_relative_error(decoded):
    return np.linalg.norm(np.asarray(decoded, np.float32) - VALUES) / np.linalg.norm(VALUES)


@pytest.mark.parametrize("name", ["F16", "BF16", "F32"])
def test_floats_round_to_nearest(name):
    decoded = ScalarEncoding(name).decode(encode(ScalarEncoding(name), VALUES))
    assert np.array_equal(decoded, VALUES.astype(DTYPES[name]).astype(np.float32))


@pytest.mark.parametrize(("mode", "bits", "group_size"), MLX_SCHEMES)
def test_mlx_decodes_encoded_groups_with_no_more_error_than_its_own(mode, bits, group_size):
    is_affine = mode == "affine"
    encoding = MlxEncoding("", mode, bits, group_size, "F16" if is_affine else "U8")
    codes, *scale_parts = encode(encoding, VALUES)
    scale_parts = [mx.array(part.view(np.float16) if is_affine else part) for part in scale_parts]
    options = {"group_size": group_size, "bits": bits, "mode": mode}
    actual = mx.dequantize(mx.array(codes.view(np.uint32)), *scale_parts, **options)
    reference = mx.dequantize(*mx.quantize(mx.array(VALUES), **options), **options)
    reference_error = compute_relative_error(reference.astype(mx.float32))
    assert compute_relative_error(actual.astype(mx.float32)) < 1.05 * reference_error


def test_affine_quantization_preserves_zeros_and_constant_groups():
    encoding, values = MlxEncoding("", "affine", 4, 64, "F32"), VALUES.copy()
    values[0], values[1], values[2:, ::3] = 0, 0.5, 0
    decoded = encoding.decode(encode(encoding, values))
    assert np.array_equal(decoded[:2], values[:2])
    assert np.abs(decoded[2:, ::3]).max() < 1e-7


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"])
def test_portable_block_types_need_no_library_and_no_recording(name, monkeypatch):
    monkeypatch.setattr(ggml, "load_library", lambda: None)
    (raw_blocks,) = encode(build_ggml_encoding(name), VALUES)
    decoded = gguf.dequantize(raw_blocks, gguf.GGMLQuantizationType[name])
    assert compute_relative_error(decoded) < 0.13
    assert record_encoding(build_ggml_encoding(name), VALUES) is None


@pytest.mark.parametrize(
    ("encoding", "scale", "message"),
    [
        (ScalarEncoding("F16"), 1e7, "cannot represent"),
        (ScalarEncoding("F32"), np.nan, "cannot represent"),
        (ScalarEncoding("I8"), 1, "cannot write"),
        (build_ggml_encoding("Q4_K"), 1, "`llama` extra"),
    ],
)
def test_unencodable_values_and_types_are_rejected(encoding, scale, message, monkeypatch):
    monkeypatch.setattr(ggml, "load_library", lambda: None)
    with pytest.raises(FinecutError, match=message):
        encode(encoding, VALUES * np.float32(scale))


def test_float_rows_round_trip_and_reject_nan():
    assert np.array_equal(
        FloatRows.model_validate(FloatRows.from_values(VALUES).model_dump()).values, VALUES
    )
    with pytest.raises(ValueError, match="finite"):
        FloatRows.from_values(VALUES * np.float32("nan"))


@pytest.mark.peers
@pytest.mark.parametrize("name", GGML_ONLY_TYPES)
def test_recording_replays_without_ggml_and_forged_data_is_rejected(name, monkeypatch):
    encoding = build_ggml_encoding(name)
    assert not is_portable(encoding)
    (raw_blocks,), recording = encode(encoding, VALUES), record_encoding(encoding, VALUES)
    negated_data = base64.b64encode(encode(encoding, -VALUES)[0].tobytes()).decode()
    monkeypatch.setattr(ggml, "load_library", lambda: None)
    monkeypatch.setattr(ggml, "get_decoder", lambda type_id: None)
    assert np.array_equal(replay_encoding(encoding, VALUES, recording)[0], raw_blocks)
    for data in (negated_data, negated_data[4:]):
        forged = EncodedBlocks(encoding=name, source=recording.source, data=data)
        with pytest.raises(FinecutError, match="not a rounding"):
            replay_encoding(encoding, VALUES, forged)


def test_bfloat16_rounding_matches_ml_dtypes():
    """Combine every upper 16 bits with each lower 16 bits at or next to a rounding tie."""
    lower_bits = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    values = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | lower_bits).view(np.float32)
    with np.errstate(invalid="ignore"):
        assert downcast(values, "BF16").tobytes() == values.astype(ml_dtypes.bfloat16).tobytes()
