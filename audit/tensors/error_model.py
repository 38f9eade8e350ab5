"""The error that quantizing unedited weights introduces, for each encoding.

A quantizer's step size is proportional to the largest magnitude in each block, and so is the
expected error. It is computed from the values, never from the stored scales, because a received
file could inflate those.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from finecut.formats.quantization.encoding import (
    Encoding,
    Floats,
    GgmlEncoding,
    MlxEncoding,
    ScaledEncoding,
)

# Keeps ratios finite in an all-zero block. Its square is still a normal float32.
_EPSILON = np.float32(1e-15)
_BLOCKS_PER_SUPERBLOCK = 8


@dataclass(frozen=True)
class ErrorModel:
    """The root-mean-square error of one value, in terms of the magnitudes around it."""

    block_error: float
    """Relative to the largest magnitude in the block."""
    superblock_error: float = 0.0
    """From quantizing the block scales. Relative to the largest magnitude among 256 values."""
    floor: float = 0.0
    """The absolute error from a scale that underflows its type, capped at the largest magnitude."""
    block_size: int = 32
    value_error: float = 0.0
    """Relative to the value itself, for float types, whose step size grows with the value."""
    uses_imatrix: bool = False
    """Whether an importance matrix can make the quantizer clip unimportant values."""
    has_uneven_columns: bool = False
    """Whether an importance matrix can also concentrate the error in some columns."""
    refits_scale: bool = False
    """Whether a block's scale is fitted after its codes are chosen, which rescales the block."""
    max_shift: float = 0.0
    """How far rounding the scale can shift a whole block, relative to its largest magnitude."""
    has_sign_parity: bool = False
    """Whether eight values share seven sign bits, so that one of them may be negated."""

    def compute_deviation(self, values: Floats) -> Floats:
        """Return the expected error of each of `values`, which are whole rows in raw order."""
        column_count = values.shape[1]
        block_starts = np.arange(0, column_count, self.block_size)
        # Magnitudes have the order of their bit patterns, and numpy reduces integers much faster.
        magnitudes = values.view(np.int32) & np.int32(0x7FFFFFFF)
        block_max = np.maximum.reduceat(magnitudes, block_starts, axis=1).view(np.float32)
        superblock_max = _compute_superblock_max(block_max) if self.superblock_error else block_max
        floor = np.minimum(superblock_max, self.floor)
        variance = np.square(self.block_error * block_max + _EPSILON)
        variance += np.square(self.superblock_error * superblock_max + floor + _EPSILON)
        deviation = np.repeat(np.sqrt(variance), self.block_size, axis=1)[:, :column_count]
        if self.value_error:
            deviation = np.sqrt(np.square(deviation) + np.square(self.value_error * values))
        return deviation


def _compute_superblock_max(block_max: Floats) -> Floats:
    """Return, for each block, the largest magnitude in its superblock."""
    block_count = block_max.shape[1]
    starts = np.arange(0, block_count, _BLOCKS_PER_SUPERBLOCK)
    maxima = np.maximum.reduceat(block_max.view(np.int32), starts, axis=1).view(np.float32)
    return np.repeat(maxima, _BLOCKS_PER_SUPERBLOCK, axis=1)[:, :block_count]


_build_k_quant_model = partial(ErrorModel, uses_imatrix=True)
_build_uneven_model = partial(ErrorModel, uses_imatrix=True, has_uneven_columns=True)

# Measured with ggml's quantizers on Gaussian values. test_error_model_peers.py checks them.
_GGML_MODELS = {
    "Q8_0": ErrorModel(0.0023, floor=2e-6),
    "Q5_1": _build_uneven_model(0.0161, floor=1e-6, refits_scale=True),
    "Q5_0": _build_uneven_model(0.0178, floor=1e-6, refits_scale=True),
    "Q4_1": _build_uneven_model(0.0331, floor=1e-6, refits_scale=True),
    "Q4_0": _build_uneven_model(0.0361, floor=1e-6, refits_scale=True),
    "Q6_K": _build_k_quant_model(0.0075, 0.001, 4e-5),
    "Q5_K": _build_k_quant_model(0.0140, 0.005, 2e-5),
    "Q4_K": _build_k_quant_model(0.0295, 0.006, 1e-5),
    "Q3_K": _build_k_quant_model(0.0640, 0.006, 2e-6),
    "Q2_K": _build_k_quant_model(0.1230, 0.022, 2e-6),
    "IQ4_NL": _build_uneven_model(0.0324, floor=2e-6),
    "IQ4_XS": _build_uneven_model(0.0322, 0.005, 4e-5),
    "IQ3_S": _build_uneven_model(0.0690, 0.012, 5e-6),
    "IQ3_XXS": _build_uneven_model(0.0900, 0.012, 5e-6, has_sign_parity=True),
    "IQ2_S": _build_uneven_model(0.1110, 0.016, 2e-6),
    "IQ2_XS": _build_uneven_model(0.1280, 0.016, 2e-6, has_sign_parity=True),
    "IQ2_XXS": _build_uneven_model(0.1460, 0.016, 2e-6, has_sign_parity=True),
    "IQ1_M": _build_uneven_model(0.2300, 0.040, 2e-6),
    "IQ1_S": _build_uneven_model(0.2000, 0.040, 2e-6),
    "TQ2_0": ErrorModel(0.2650, floor=1e-7, block_size=256),
    "TQ1_0": ErrorModel(0.2650, floor=1e-7, block_size=256),
    "Q2_0": ErrorModel(0.2770, floor=1e-7, block_size=64),
    "Q1_0": ErrorModel(0.2150, floor=1e-7, block_size=128),
    "MXFP4": ErrorModel(0.0300, value_error=0.13),
    "NVFP4": ErrorModel(0.0300, floor=1e-3, block_size=16, value_error=0.1),
}
_MLX_FLOAT_MODELS = {
    "mxfp4": _GGML_MODELS["MXFP4"],
    "mxfp8": ErrorModel(0.005, value_error=0.035),
    "nvfp4": _GGML_MODELS["NVFP4"],
}

# For each float type: its mantissa bit count, and the base-2 exponent of its smallest value.
_FLOAT_FORMATS = {
    "F64": (23, -100),  # Compared as float32.
    "F32": (23, -100),
    "F16": (10, -24),
    "BF16": (7, -100),
    "F8_E4M3": (3, -9),
    "F8_E4M3FNUZ": (3, -10),
    "F8_E5M2": (2, -16),
    "F8_E5M2FNUZ": (2, -17),
}


def get_precision(dtype: str) -> float:
    """Return the largest relative error of rounding to `dtype`, or 0 for an integer type."""
    return 2.0 ** -(_FLOAT_FORMATS[dtype][0] + 1) if dtype in _FLOAT_FORMATS else 0.0


def is_quantized(encoding: Encoding) -> bool:
    has_scales = isinstance(encoding, GgmlEncoding | MlxEncoding | ScaledEncoding)
    return has_scales or encoding.name.startswith("F8")


def get_error_model(encoding: Encoding) -> ErrorModel | None:
    """Return None for a ggml block type whose error has not been measured."""
    if isinstance(encoding, ScaledEncoding):
        if isinstance(encoding.codes, GgmlEncoding):
            return _GGML_MODELS.get(encoding.codes.name)
        return _build_float_model(encoding.codes.name, floor=2e-5)
    if isinstance(encoding, GgmlEncoding):
        return _GGML_MODELS.get(encoding.name)
    if isinstance(encoding, MlxEncoding):
        if encoding.mode != "affine":
            return _MLX_FLOAT_MODELS[encoding.mode]
        # MLX chooses the codes before it rounds the scale. At 8 bits that error is significant.
        max_shift = get_precision(encoding.scale_dtype)
        block_error = float(np.hypot(0.55 / (2**encoding.bits - 1), 0.6 * max_shift))
        return ErrorModel(
            block_error, floor=3e-6, block_size=encoding.group_size, max_shift=max_shift
        )
    if not get_precision(encoding.name):
        return ErrorModel(0.0)
    _, min_exponent = _FLOAT_FORMATS[encoding.name]
    return _build_float_model(encoding.name, floor=0.3 * 2.0**min_exponent)


def _build_float_model(dtype: str, floor: float) -> ErrorModel:
    precision = get_precision(dtype)
    return ErrorModel(0.08 * precision, floor=floor, value_error=0.55 * precision)
