"""The error model, checked against ggml's own quantizers."""

import ctypes

import numpy as np
import pytest

from finecut.audit.tensors.comparison import compare_pair
from finecut.audit.tensors.error_model import get_error_model
from finecut.audit.tensors.pairing import WeightPair, view_whole_tensor
from finecut.formats.quantization import ggml
from finecut.formats.quantization.encoding import GgmlEncoding
from finecut.formats.tensors.raw_array import wrap_buffer
from finecut.formats.tensors.tensor import Tensor, build_lazy_tensor

pytestmark = pytest.mark.peers
BLOCK_TYPES = [
    block_type
    for block_type in ggml.get_block_types().values()
    if block_type.block_size > 1 and block_type.name not in ("Q8_1", "Q8_K")
]
parametrize_block_types = pytest.mark.parametrize(
    "block_type", BLOCK_TYPES, ids=lambda block_type: block_type.name
)
VALUES = np.random.default_rng(0).normal(0, 0.05, (64, 1024)).astype(np.float32)


def quantize_values(block_type, values, importance):
    blocks = np.empty(
        (len(values), values.shape[1] // block_type.block_size * block_type.nbytes), np.uint8
    )
    sizes = map(ctypes.c_int64, (0, *values.shape))
    ggml.load_library().ggml_quantize_chunk(
        block_type.type_id, values.ctypes, blocks.ctypes, *sizes, importance.ctypes
    )
    part = wrap_buffer(block_type.name, values.shape, blocks.reshape(-1))
    return Tensor(values.shape, GgmlEncoding(block_type.name, block_type), (part,))


def compare_with_original(received):
    original = build_lazy_tensor(VALUES.shape, lambda start, stop: VALUES[start:stop])
    return compare_pair(
        WeightPair(view_whole_tensor("", original), view_whole_tensor("", received))
    )


@parametrize_block_types
def test_error_model_matches_ggml_quantizer(block_type):
    tensor = quantize_values(block_type, VALUES, np.ones(1024, np.float32))
    deviation = get_error_model(tensor.encoding).compute_deviation(VALUES)
    z_scores = (tensor.decode() - VALUES) / deviation
    assert 0.55 < np.mean(z_scores**2) < 1.1


@parametrize_block_types
def test_dominant_imatrix_column_passes_unless_edited(block_type):
    importance = np.exp(np.random.default_rng(1).normal(0, 1, 1024)).astype(np.float32)
    importance[[100, 700]] = 1e7
    unedited_result = compare_with_original(quantize_values(block_type, VALUES, importance))
    assert unedited_result.status == "quantized"
    edited = VALUES.copy()
    edited[9] += 1.3 * unedited_result.smallest_row_change * VALUES[10]
    result = compare_with_original(quantize_values(block_type, edited, importance))
    assert (result.rows, result.columns) == (((9, 10),), None)
