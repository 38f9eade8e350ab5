"""Find the smallest edit that `audit diff` detects under each encoding.

    python -m benchmarks.quality.diff_sensitivity DIR [ENCODING …]

One trained tensor is edited, quantized by ggml or MLX, and compared with the original.
"""

import ctypes
import sys
from bisect import bisect_left
from functools import partial
from pathlib import Path

import ml_dtypes
import mlx.core as mx
import numpy as np

from benchmarks.support.real_copies import HUB_IDS, compute_importance_matrix
from benchmarks.support.timing import print_table
from finecut.audit.tensors.comparison import compare_tensors
from finecut.formats.opening import open_model
from finecut.formats.quantization import ggml
from finecut.formats.quantization.encoding import (
    GgmlEncoding,
    MlxEncoding,
    ScalarEncoding,
    ScaledEncoding,
)
from finecut.formats.tensors.ranges import to_ranges
from finecut.formats.tensors.raw_array import wrap_buffer
from finecut.formats.tensors.tensor import Tensor

TENSOR_NAME, GGUF_TENSOR_NAME = "model.layers.12.mlp.down_proj.weight", "blk.12.ffn_down.weight"
EDITED_ROWS, EDITED_COLUMNS = [17, 130, 301], [5, 700, 1400]
RELATIVE_SIZES = 0.0003 * 1.1 ** np.arange(104)
IMATRIX_TYPES = ("IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S")


def quantize_with_ggml(block_type, importance, values):
    quantize, pointer = ggml.load_library().ggml_quantize_chunk, ctypes.c_void_p
    quantize.argtypes = [ctypes.c_int, pointer, pointer, *[ctypes.c_int64] * 3, pointer]
    row_bytes = values.shape[1] // block_type.block_size * block_type.nbytes
    blocks = np.empty((len(values), row_bytes), np.uint8)
    imatrix = importance.ctypes.data if block_type.name in IMATRIX_TYPES else None
    quantize(block_type.type_id, values.ctypes.data, blocks.ctypes.data, 0, *values.shape, imatrix)
    return [blocks]


def quantize_with_mlx(encoding, values):
    array = mx.array(values).astype(mx.bfloat16)
    parts = mx.quantize(array, encoding.group_size, encoding.bits, mode=encoding.mode)
    return [np.array(part.view(mx.uint8)) for part in parts]


def quantize_to_fp8(values):
    scales = np.abs(values).max(axis=1, keepdims=True) / 448
    return [(values / scales).astype(ml_dtypes.float8_e4m3fn).view(np.uint8), scales.view(np.uint8)]


def build_quantizers(work_directory):
    """Map each encoding to a function from float32 rows to that encoding's byte arrays."""
    imatrix = open_model(compute_importance_matrix(work_directory, "smol"))
    importance = imatrix.tensors[f"{GGUF_TENSOR_NAME}.in_sum2"].decode().ravel() / 2048
    quantizers = {
        GgmlEncoding(block_type.name, block_type): partial(
            quantize_with_ggml, block_type, importance
        )
        for block_type in ggml.get_block_types().values()
        if block_type.block_size > 1 and block_type.name not in ("Q8_1", "Q8_K")
    }
    mlx_encodings = [
        MlxEncoding(f"MLX {bits}-bit", "affine", bits, 64, "BF16") for bits in (8, 6, 5, 4, 3, 2)
    ]
    mlx_encodings += [
        MlxEncoding(f"MLX {mode}", mode, bits, group_size, "U8")
        for mode, bits, group_size in (("mxfp8", 8, 32), ("mxfp4", 4, 32), ("nvfp4", 4, 16))
    ]
    quantizers |= {encoding: partial(quantize_with_mlx, encoding) for encoding in mlx_encodings}
    return quantizers | {ScaledEncoding("FP8", ScalarEncoding("F8_E4M3"), 1536): quantize_to_fp8}


def build_deltas(values):
    """Return a row edit, a column edit and a rank-one edit, each of relative size 1."""
    noise = np.random.default_rng(0).standard_normal(values.shape)
    row_delta, column_delta = 0 * values, 0 * values
    for delta, axis, index in (
        (row_delta, 1, np.s_[EDITED_ROWS]),
        (column_delta, 0, np.s_[:, EDITED_COLUMNS]),
    ):
        norms = (np.linalg.norm(array, axis=axis, keepdims=True) for array in (values, noise))
        delta[index] = (noise * np.divide(*norms))[index]
    rank_one = np.outer(noise[:, 0], noise[1]).astype(np.float32)
    return row_delta, column_delta, rank_one * np.linalg.norm(values) / np.linalg.norm(rank_one)


def measure_sensitivity(model, encoding, quantize):
    """Return a table row of measured thresholds, with the reported ones in parentheses."""
    values = model.tensors[TENSOR_NAME].decode()
    unedited_parts = quantize(values)

    def compare_edited(delta):
        parts = [part.copy() for part in unedited_parts]
        if len(row_indices := np.flatnonzero(delta.any(axis=1))):
            edited_parts = quantize((values + delta)[row_indices].astype(np.float32))
            for part, rows in zip(parts, edited_parts, strict=True):
                part[row_indices] = rows
        raw_arrays = tuple(wrap_buffer("U8", part.shape, part.reshape(-1)) for part in parts)
        received = model.with_tensors({TENSOR_NAME: Tensor(values.shape, encoding, raw_arrays)})
        return compare_tensors(model, received, only=[TENSOR_NAME])[0][0]

    def find_threshold(delta, reported, expected):
        def is_detected(size):
            result = compare_edited(delta * size)
            return (result.rows, result.columns, result.rank) == expected

        sizes = RELATIVE_SIZES[(reported / 3 < RELATIVE_SIZES) & (3 * reported > RELATIVE_SIZES)]
        index = bisect_left(sizes, True, key=is_detected)
        measured = f"{sizes[index]:.1%}" if index < len(sizes) else "none"
        return f"{measured} ({reported:.1%})"

    baseline = compare_edited(0 * values)
    row_delta, column_delta, rank_one_delta = build_deltas(values)
    rows, columns = to_ranges(EDITED_ROWS), to_ranges(EDITED_COLUMNS)
    return (
        encoding.name,
        f"{baseline.noise:.1%}" if baseline.status == "quantized" else "false positive",
        find_threshold(row_delta, baseline.smallest_row_change, (rows, None, None)),
        find_threshold(column_delta, baseline.smallest_column_change, (None, columns, None)),
        find_threshold(rank_one_delta, baseline.smallest_rank_one_change, (None, None, 1)),
    )


def main(work_directory, *encoding_names):
    model = open_model(HUB_IDS["smol"])
    rows = [
        measure_sensitivity(model, encoding, quantize)
        for encoding, quantize in build_quantizers(Path(work_directory)).items()
        if not encoding_names or encoding.name in encoding_names
    ]
    rows.sort(key=lambda row: (len(row[1]), row[1]))  # By noise, which is a formatted percentage.
    print_table(("Encoding", "Noise", "Rows", "Columns", "Rank one"), rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
