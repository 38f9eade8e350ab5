"""`audit diff` and `audit verify` report NaN and infinite values."""

import gguf
import ml_dtypes
import numpy as np
import pytest
lazy import mlx.core as mx

from finecut.audit.diff.comparison import diff
from finecut.audit.tensors.non_finite import find_non_finite
from finecut.formats.quantization import ggml
from finecut.formats.quantization.block_fields import SCALE_OFFSETS
from finecut.formats.quantization.encoding import GgmlEncoding
from finecut.formats.tensors.ranges import expand_ranges
from finecut.formats.tensors.raw_array import wrap_buffer
from finecut.formats.tensors.tensor import Tensor
from tests.support import tiny
lazy from tests.support.commands import write_mlx_quantized

TENSOR_NAME = "model.layers.0.mlp.up_proj.weight"


def write_model_with_value(path, value, **options):
    tensors = tiny.build_weights()
    tensors[TENSOR_NAME][17, 3] = value
    return tiny.write_directory(path, tensors, **options)


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_self_comparison_reports_the_row(tmp_path, value, dtype):
    model = write_model_with_value(tmp_path / "model", value, dtype=dtype)
    result = diff(model, model)
    assert result.verdict == "identical"
    assert [(tensor.name, list(expand_ranges(tensor.rows))) for tensor in result.non_finite] == [
        (TENSOR_NAME, [17])
    ]


def test_finite_extremes_and_mask_buffers_are_not_reported(tmp_path):
    tensors = tiny.build_weights() | {"model.layers.0.attention.masked_bias": np.array([-np.inf])}
    tensors[TENSOR_NAME][0, :2] = 65504, -65504
    model = tiny.write_directory(tmp_path / "model", tensors, dtype=np.float16)
    assert diff(model, model).non_finite == []


def test_commands_report_values_that_both_models_have(finecut, tmp_path):
    model, banned = write_model_with_value(tmp_path / "model", np.nan), tmp_path / "banned"
    assert finecut("rows", "ban", model, "--id", 300, "--no-run-model", "-o", banned).code == 0
    page = tmp_path / "page.html"
    message = f"{TENSOR_NAME} has NaN or infinite values, in 1 row: 17."
    for arguments in (("diff", model, model, "--html", page), ("verify", model, banned)):
        outcome = finecut("audit", *arguments)
        assert outcome.code == 0 and f"Warning: {message}" in outcome.out
        assert outcome.report["non_finite"] == [{"name": TENSOR_NAME, "rows": [[17, 18]]}]
    assert message in page.read_text()


def test_mlx_quantized_scale_is_reported(tmp_path):
    write_mlx_quantized(model := tmp_path / "model")
    arrays = mx.load(str(model / "model.safetensors"))
    arrays[TENSOR_NAME.replace("weight", "scales")][17, 0] = np.inf
    mx.eval(arrays)
    mx.save_safetensors(str(model / "model.safetensors"), arrays)
    assert [
        (tensor.name, list(expand_ranges(tensor.rows))) for tensor in diff(model, model).non_finite
    ] == [(TENSOR_NAME, [17])]


@pytest.mark.parametrize("type_name", SCALE_OFFSETS)
def test_ggml_scan_agrees_with_the_gguf_package(type_name):
    quantization = gguf.GGMLQuantizationType[type_name]
    block_type = ggml.get_block_types()[quantization]
    # Row n has a float16 NaN in its nth pair of bytes, so every field gets one.
    blocks = (np.eye(block_type.nbytes // 2, dtype="<u2") * 0x7E00).view(np.uint8)
    with np.errstate(all="ignore"):
        expected = ~np.isfinite(gguf.dequantize(blocks, quantization)).all(axis=1)
    shape = (1, block_type.block_size)
    tensors = {
        str(index): Tensor(
            shape, GgmlEncoding(type_name, block_type), (wrap_buffer(type_name, shape, block),)
        )
        for index, block in enumerate(blocks)
    }
    assert expected.any()
    assert [int(tensor.name) for tensor in find_non_finite(tensors)] == np.flatnonzero(
        expected
    ).tolist()
