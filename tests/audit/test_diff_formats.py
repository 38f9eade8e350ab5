"""`audit diff` across containers, float types and quantizations."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from finecut.audit.diff.comparison import diff
from finecut.formats.opening import open_model
from finecut.formats.tensors.tensor import build_lazy_tensor
from tests.support import families, tiny

HIDDEN_SIZE = 128
LAYER_PREFIX = "model.layers.1."
parametrize_families = pytest.mark.parametrize("family", families.FAMILIES)


def get_changed_regions(result):
    return {tensor.name: (tensor.rows, tensor.columns) for tensor in result.differing}


def add_noise(values, fraction, seed=1):
    """Add Gaussian noise in place, whose norm is `fraction` of the norm of `values`."""
    noise = np.random.default_rng(seed).standard_normal(values.shape)
    values += noise * fraction * np.linalg.norm(values) / np.linalg.norm(noise)


@pytest.fixture
def diff_against_gguf(tmp_path):
    """Diff a family's tiny model against a GGUF of it that is written after `edit(tensors)`."""

    def run_diff(family, edit=lambda tensors: None, encoding="Q4_0", **options):
        tensors = families.build_weights(family, HIDDEN_SIZE)
        original = families.write_directory(
            tmp_path / "original", family, tensors, hidden_size=HIDDEN_SIZE
        )
        edit(tensors)
        path = tmp_path / "received.gguf"
        return diff(
            original,
            families.write_gguf(
                path, family, tensors, hidden_size=HIDDEN_SIZE, ggml_type=encoding, **options
            ),
        )

    return run_diff


@parametrize_families
@pytest.mark.parametrize(("encoding", "verdict"), [("F16", "converted"), ("Q4_0", "quantized")])
def test_unedited_gguf_passes_in_both_directions(
    family, encoding, verdict, diff_against_gguf, tmp_path
):
    result = diff_against_gguf(family, encoding=encoding)
    assert (result.verdict, result.findings) == (verdict, [])
    assert (result.sensitivity is None) == (verdict == "converted")
    assert diff(tmp_path / "received.gguf", tmp_path / "original").verdict == verdict


@parametrize_families
def test_changed_rows_use_original_order_in_every_matrix(family, diff_against_gguf):
    expected = {}

    def edit(tensors):
        for name, values in tensors.items():
            if values.ndim == 2 and len(values) >= 64:
                rows = [5, len(values) - 10]
                for row in rows:
                    add_noise(values[row], 0.3, seed=row)
                expected[name] = (tuple((row, row + 1) for row in rows), None)

    result = diff_against_gguf(family, edit, "Q8_0")
    assert (result.verdict, get_changed_regions(result)) == ("edited", expected)


@pytest.mark.parametrize("merged", [True, False])
def test_linear_attention_head_uses_original_column_order(merged, diff_against_gguf):
    name = "model.language_model.layers.0.linear_attn.out_proj.weight"
    result = diff_against_gguf(
        "qwen3_5", lambda tensors: tensors[name][:, 32:64].fill(0), merged=merged
    )
    assert get_changed_regions(result) == {name: (None, ((32, 64),))}


@pytest.mark.parametrize("encoding", ["BF16", "Q8_0", "Q4_0"])
def test_changed_row_and_column_in_one_tensor_are_separated(encoding, diff_against_gguf):
    name = LAYER_PREFIX + "mlp.down_proj.weight"

    def edit(tensors):
        add_noise(tensors[name][:, 77], 0.8)
        tensors[name][40] = 0

    result = diff_against_gguf("llama", edit, encoding)
    rows, columns = get_changed_regions(result)[name]
    # In an exact comparison, every row and every column contains a changed value.
    assert (rows, columns) == ((None, None) if encoding == "BF16" else (((40, 41),), ((77, 78),)))


def test_summary_names_storage_and_changed_rows(diff_against_gguf):
    def edit(tensors):
        for row in (3, 4, 90):
            add_noise(tensors[LAYER_PREFIX + "mlp.down_proj.weight"][row], 0.3, seed=row)

    result = diff_against_gguf("llama", edit)
    assert result.summary == (
        "received.gguf is Q4_0 of original, except 3 rows of layer 1's down projection."
    )
    assert result.differing[0].relative_change == pytest.approx(0.3, abs=0.02)
    assert "safe" not in str(result.sensitivity)


@pytest.mark.parametrize(
    ("encoding", "rank", "fraction"), [("Q4_0", 1, 0.04), ("Q8_0", 8, 0.1), ("BF16", 3, 0.05)]
)
def test_low_rank_update_is_reported_with_its_rank(encoding, rank, fraction, diff_against_gguf):
    def edit(tensors):
        rng, values = np.random.default_rng(2), tensors[LAYER_PREFIX + "mlp.up_proj.weight"]
        update = rng.standard_normal((len(values), rank)) @ rng.standard_normal((rank, HIDDEN_SIZE))
        values += update * fraction * np.linalg.norm(values) / np.linalg.norm(update)

    (tensor,) = diff_against_gguf("llama", edit, encoding).differing
    assert tensor.rank == rank
    assert tensor.relative_change == pytest.approx(fraction, rel=0.3)


@pytest.mark.parametrize("encoding", ["BF16", "Q4_0"])
@pytest.mark.parametrize(("fraction", "verdict"), [(0.08, "fine-tuned"), (None, "unrelated")])
def test_change_in_every_tensor_is_fine_tuned_or_unrelated(
    encoding, fraction, verdict, diff_against_gguf
):
    def edit(tensors):
        for name, values in families.build_weights("llama", HIDDEN_SIZE, seed=5).items():
            if fraction:
                add_noise(tensors[name], fraction)
            else:
                tensors[name] = values

    result = diff_against_gguf("llama", edit, encoding)
    assert result.verdict == verdict
    assert not any(tensor.rank for tensor in result.tensors)


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5"])
def test_norm_offset_applied_twice_is_an_edit(family, diff_against_gguf):
    shifted = [name for name in families.build_weights(family) if name.endswith("layernorm.weight")]
    result = diff_against_gguf(
        family, lambda tensors: tensors.update({name: tensors[name] + 1 for name in shifted})
    )
    assert (result.verdict, set(get_changed_regions(result))) == ("edited", set(shifted))


@pytest.mark.parametrize("encoding", ["F32", "Q8_0"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_value_is_reported_with_its_row(encoding, value, diff_against_gguf):
    name = LAYER_PREFIX + "self_attn.q_proj.weight"
    with np.errstate(all="ignore"):
        result = diff_against_gguf(
            "llama", lambda tensors: np.put(tensors[name][17], 3, value), encoding
        )
    assert get_changed_regions(result)[name][0] == ((17, 18),)
    assert [finding.message for finding in result.findings] == [
        f"{name} has NaN or infinite values, in 1 row: 17."
    ]


def test_duplicate_zero_and_tiny_rows_pass_unless_edited(tmp_path):
    tensors = families.build_weights("llama", HIDDEN_SIZE)
    embedding = tensors["model.embed_tokens.weight"]
    embedding[20:300], embedding[300:320] = embedding[7], 0
    embedding[320:340] *= np.logspace(-2, -12, 20)[:, None]
    original = families.write_directory(
        tmp_path / "original", "llama", tensors, hidden_size=HIDDEN_SIZE
    )
    for encoding in ("Q8_0", "Q5_1", "Q4_0", "MXFP4"):
        copy = families.write_gguf(
            tmp_path / "a.gguf", "llama", tensors, hidden_size=HIDDEN_SIZE, ggml_type=encoding
        )
        assert diff(original, copy).verdict == "quantized", encoding
    embedding[25], embedding[305] = embedding[8], 1e-4
    copy = families.write_gguf(
        tmp_path / "b.gguf", "llama", tensors, hidden_size=HIDDEN_SIZE, ggml_type="Q4_0"
    )
    assert list(get_changed_regions(diff(original, copy)).values()) == [
        (((25, 26), (305, 306)), None)
    ]


def test_two_quantized_models_are_comparable(tmp_path):
    tensors = families.build_weights("llama", HIDDEN_SIZE)
    fine = families.write_gguf(
        tmp_path / "a.gguf", "llama", tensors, hidden_size=HIDDEN_SIZE, ggml_type="Q5_0"
    )
    coarse = families.write_gguf(
        tmp_path / "b.gguf", "llama", tensors, hidden_size=HIDDEN_SIZE, ggml_type="Q4_1"
    )
    assert diff(fine, coarse).verdict == diff(coarse, fine).verdict == "quantized"
    add_noise(tensors[LAYER_PREFIX + "mlp.up_proj.weight"][9], 0.3)
    edited = families.write_gguf(
        tmp_path / "c.gguf", "llama", tensors, hidden_size=HIDDEN_SIZE, ggml_type="Q4_1"
    )
    assert get_changed_regions(diff(fine, edited)) == {"blk.1.ffn_up.weight": (((9, 10),), None)}


@pytest.mark.parametrize(
    ("bits", "group_size", "mode"),
    [
        *((bits, 64, "affine") for bits in (2, 3, 4, 5, 6, 8)),
        (4, 32, "mxfp4"),
        (8, 32, "mxfp8"),
        (4, 16, "nvfp4"),
    ],
)
def test_mlx_quantization_passes_unless_edited(bits, group_size, mode, tmp_path):
    tensors, name = (
        families.build_weights("qwen3", HIDDEN_SIZE),
        LAYER_PREFIX + "mlp.down_proj.weight",
    )
    original = families.write_directory(
        tmp_path / "original", "qwen3", tensors, hidden_size=HIDDEN_SIZE
    )
    add_noise(tensors[name][11], 1.5 if bits == 2 else 0.5)
    edited = families.write_directory(
        tmp_path / "edited", "qwen3", tensors, hidden_size=HIDDEN_SIZE
    )
    copy = tiny.write_mlx(tmp_path / "copy", edited, bits, group_size, mode)
    assert diff(edited, copy).verdict == "quantized"
    assert get_changed_regions(diff(original, copy)) == {name: (((11, 12),), None)}


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5", "gpt2", "gpt_neox"])
def test_tensors_renamed_or_dropped_by_mlx_lm_pass(family, tmp_path):
    tensors = families.build_weights(family)
    if family == "qwen3_5":
        tensors["model.visual.blocks.0.attn.proj.weight"] = np.ones((8, 8))
    original = families.write_directory(tmp_path / "original", family, tensors)
    result = diff(original, tiny.write_mlx(tmp_path / "copy", original))
    assert result.verdict == "quantized", result.summary


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_change_of_one_ulp_beyond_rounding_is_detected(dtype, tmp_path):
    original = tiny.write_directory(tmp_path / "original", dtype=np.float32)
    copy = tiny.write_directory(tmp_path / "copy", dtype=dtype)
    assert diff(original, copy).verdict == diff(copy, original).verdict == "converted"
    array = open_model(copy).get_raw_arrays()[LAYER_PREFIX + "mlp.up_proj.weight"]
    tiny.flip_byte(copy / "model.safetensors", array.offset + 5 * array.row_bytes + 14)
    assert list(get_changed_regions(diff(original, copy)).values()) == [(((5, 6),), ((7, 8),))]


def write_fp8(path, tensors, block_shape):
    arrays = {}
    for name, values in tensors.items():
        arrays[name] = values.astype(ml_dtypes.bfloat16)
        if name.endswith("proj.weight"):
            block_rows, block_columns = map(min, block_shape, values.shape, strict=True)
            grid_shape = -1, block_rows, values.shape[1] // block_columns, block_columns
            grid = arrays[name].astype(np.float32).reshape(grid_shape)
            scales = np.abs(grid).max(axis=(1, 3), keepdims=True) / 448
            arrays[name] = (grid / scales).astype(ml_dtypes.float8_e4m3fn).reshape(values.shape)
            arrays[name + "_scale_inv"] = np.ascontiguousarray(scales[:, 0, :, 0])
            arrays[name.replace("weight", "input_scale")] = np.ones(1, np.float32)
    tiny.write_directory(path, quantization_config={"quant_method": "fp8"})
    save_file(arrays, path / "model.safetensors")
    return path


@pytest.mark.parametrize("block_shape", [(32, 32), (1, 999), (999, 999)])
def test_fp8_is_decoded_with_its_scales(block_shape, model_directory, tmp_path):
    tensors, name = tiny.build_weights(), LAYER_PREFIX + "mlp.up_proj.weight"
    result = diff(model_directory, write_fp8(tmp_path / "unedited", tensors, block_shape))
    assert (result.verdict, result.storage) == ("quantized", "FP8")
    add_noise(tensors[name][70], 0.1)
    result = diff(model_directory, write_fp8(tmp_path / "edited", tensors, block_shape))
    assert get_changed_regions(result) == {name: (((70, 71),), None)}


@pytest.mark.parametrize(
    ("method", "expected_name"), [("gptq", "GPTQ"), ("awq", "AWQ"), (None, "GPTQ")]
)
def test_unsupported_quantization_is_rejected_by_name(
    method, expected_name, model_directory, tmp_path, finecut
):
    tensors = tiny.build_weights() | {LAYER_PREFIX + "mlp.up_proj.qweight": np.zeros((8, 128))}
    packed = tiny.write_directory(
        tmp_path / "packed", tensors, quantization_config={"quant_method": method}
    )
    outcome = finecut("audit", "diff", model_directory, packed)
    assert (outcome.code, expected_name in outcome.err) == (2, True)


def test_unpaired_tensor_makes_verdict_inconclusive(tmp_path):
    tensors = families.build_weights("llama") | {LAYER_PREFIX + "mlp.extra.weight": np.ones((4, 4))}
    original = families.write_directory(tmp_path / "original", "llama", tensors)
    result = diff(original, families.write_gguf(tmp_path / "copy.gguf", "llama"))
    assert (result.verdict, result.passed) == ("inconclusive", False)
    assert [(tensor.name, tensor.status) for tensor in result.differing] == [
        (LAYER_PREFIX + "mlp.extra.weight", "not_compared")
    ]


def test_duplicate_weight_in_fused_tensor_fails(tmp_path):
    original = open_model(families.write_gguf(tmp_path / "a.gguf", "llama"))
    fused = {"blk.0.attn_qkv.weight": original.tensors["blk.0.ffn_up.weight"]}
    for tensors in ({**fused, **original.tensors}, {**original.tensors, **fused}):
        result = diff(original, replace(original, tensors=tensors))
        assert list(get_changed_regions(result)) == list(fused)


def test_dequantized_copy_is_compared_exactly(tmp_path):
    original = open_model(families.write_gguf(tmp_path / "a.gguf", "llama", ggml_type="Q4_0"))
    values = original.tensors[name := "blk.0.ffn_up.weight"].decode()
    copy = original.with_tensors(
        {name: build_lazy_tensor(values.shape, lambda start, stop: values[start:stop].copy())}
    )
    assert diff(original, copy).verdict == "converted"
    values[9] *= 1.001
    assert get_changed_regions(diff(original, copy)) == {name: (((9, 10),), None)}


def test_unknown_family_is_inconclusive_across_containers(tmp_path):
    original = tiny.write_directory(tmp_path / "original", model_type="odd")
    assert (
        diff(original, tiny.write_gguf(tmp_path / "a.gguf", architecture="odd")).verdict
        == "inconclusive"
    )


def test_duplicated_lm_head_passes_and_dropped_lm_head_fails(tmp_path):
    tensors = families.build_weights("llama")
    original = families.write_directory(tmp_path / "original", "llama", tensors)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    copy = families.write_gguf(tmp_path / "copy.gguf", "llama", tensors, ggml_type="Q8_0")
    assert diff(original, copy).verdict == "quantized"
    tensors["lm_head.weight"][9] *= 2
    untied = families.write_directory(
        tmp_path / "untied", "llama", tensors, tie_word_embeddings=False
    )
    tied = families.write_gguf(tmp_path / "tied.gguf", "llama")
    assert get_changed_regions(diff(untied, tied)) == {"lm_head.weight": (((9, 10),), None)}
