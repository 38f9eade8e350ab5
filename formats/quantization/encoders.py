"""Encode rows of floats as the raw parts of any Encoding.

`audit verify` replays an edit on another machine and must get the same bytes, so each type has
exactly one encoder. The NumPy encoders are deterministic across machines. ggml's are not, and
require the `llama` extra, so a step that uses one stores its output in the manifest (see
`patch.encoded_blocks`).
"""

import ctypes

import numpy as np
lazy import gguf

from finecut.formats.errors import FinecutError
from finecut.formats.quantization import ggml
from finecut.formats.quantization.encoding import Encoding, Floats, GgmlEncoding, MlxEncoding
from finecut.formats.tensors.dtypes import DTYPES, downcast, upcast
from finecut.formats.tensors.raw_array import Bytes

RawParts = tuple[Bytes, ...]

_FLOAT_TYPES = {"F16", "BF16", "F32", "F64"}
_GGUF_PACKAGE_TYPES = {"Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "TQ1_0", "TQ2_0", "MXFP4"}
_ACTIVATION_TYPES = {"Q8_1", "Q8_K"}


def is_portable(encoding: Encoding) -> bool:
    """Return whether `encode` gives the same bytes on every machine, with or without ggml."""
    return not isinstance(encoding, GgmlEncoding) or encoding.name in _GGUF_PACKAGE_TYPES


def has_numpy_encoder(encoding: Encoding) -> bool:
    """Return whether `encode` supports the type without ggml's library."""
    return isinstance(encoding, MlxEncoding) or encoding.name in _FLOAT_TYPES | _GGUF_PACKAGE_TYPES


def get_block_size(encoding: Encoding) -> int:
    """Return the number of consecutive values in a row that are encoded together."""
    if isinstance(encoding, GgmlEncoding):
        return encoding.block_type.block_size
    return encoding.group_size if isinstance(encoding, MlxEncoding) else 1


def compute_error_bound(nbytes: int, value_count: int) -> float:
    """Return a bound on the relative error of a row, where `value_count` values take `nbytes`.

    The typical error of a quantizer is about 1.7 / 2**bits.
    """
    return float(4 / 2 ** (8 * nbytes / value_count))


def encode(encoding: Encoding, values: Floats) -> RawParts:
    """Invert `encoding.decode`. The column count must be a multiple of the block size.

    Raises:
        FinecutError: If a value is out of the type's range, or the type has no available encoder.
    """
    values = np.ascontiguousarray(values, np.float32)
    if values.shape[1] % (block_size := get_block_size(encoding)):
        raise ValueError(
            f"values must have a multiple of {block_size} columns for {encoding.name}, "
            f"got {values.shape[1]}"
        )
    with np.errstate(all="ignore"):  # An overflow is rejected below.
        if np.isfinite(values).all():
            parts = tuple(part.view(np.uint8) for part in _encode_parts(encoding, values))
            if np.isfinite(encoding.decode(parts)).all():
                return parts
    raise FinecutError(
        f"The edit produces a weight of magnitude {np.abs(values).max():.3g}, which "
        f"{encoding.name} cannot represent. Make a smaller change."
    )


def _encode_parts(encoding: Encoding, values: Floats) -> tuple[np.ndarray, ...]:
    if isinstance(encoding, MlxEncoding):
        groups = values.reshape(len(values), -1, encoding.group_size)
        quantize = _quantize_affine if encoding.mode == "affine" else _quantize_minifloat
        codes, *scale_parts = quantize(encoding, groups)
        bits = np.unpackbits(codes[..., None], axis=-1, count=encoding.bits, bitorder="little")
        return np.packbits(bits.reshape(len(values), -1), axis=1, bitorder="little"), *scale_parts
    if encoding.name in _FLOAT_TYPES:
        return (downcast(values, encoding.name),)
    if not isinstance(encoding, GgmlEncoding) or encoding.name in _ACTIVATION_TYPES:
        raise FinecutError(
            f"finecut cannot write weights as {encoding.name}. "
            "Use a float, GGUF or MLX-quantized copy of the model."
        )
    if is_portable(encoding):
        return (gguf.quantize(values, gguf.GGMLQuantizationType(encoding.block_type.type_id)),)
    return (_quantize_with_ggml(encoding.block_type, values),)


def _quantize_affine(encoding: MlxEncoding, groups: Floats) -> tuple[np.ndarray, ...]:
    """Return codes, scales and biases. Codes are chosen after scale and bias are downcast."""
    dtype, max_code = encoding.scale_dtype, np.float32(2**encoding.bits - 1)
    low, high = groups.min(axis=-1), groups.max(axis=-1)
    # As in MLX, the grid starts at the value of largest magnitude, and zero is a grid point.
    edge = np.where(-low > high, low, high)
    zero_point = np.rint(_divide_or_zero(np.abs(edge) * max_code, high - low))
    scales, biases = downcast(_divide_or_zero(-edge, zero_point), dtype), downcast(edge, dtype)
    offsets = groups - upcast(biases, dtype)[..., None]
    codes = np.rint(_divide_or_zero(offsets, upcast(scales, dtype)[..., None]))
    return codes.clip(0, max_code).astype(np.uint8), scales, biases


def _quantize_minifloat(encoding: MlxEncoding, groups: Floats) -> tuple[np.ndarray, ...]:
    """Return FP4 or FP8 codes, and one 8-bit scale per group."""
    code_dtype = DTYPES["F4_E2M1" if encoding.bits == 4 else "F8_E4M3"]
    max_code = np.float32(6 if encoding.bits == 4 else 448)
    exact_scales = np.abs(groups).max(axis=-1) / max_code
    if encoding.mode == "nvfp4":
        scales = exact_scales.astype(DTYPES["F8_E4M3"])
    else:  # The smallest power of two that clips no value.
        mantissa, exponent = np.frexp(exact_scales)
        exponent = (exponent - (mantissa == 0.5)).clip(-126, 127)
        scales = (exponent + 127).astype(np.uint8).view(DTYPES["F8_E8M0"])
    codes = _divide_or_zero(groups, scales.astype(np.float32)[..., None])
    return codes.clip(-max_code, max_code).astype(code_dtype).view(np.uint8), scales


def _divide_or_zero(values: Floats, divisors: Floats) -> Floats:
    return np.where(divisors == 0, np.float32(0), values / divisors)


def _quantize_with_ggml(block_type: ggml.BlockType, values: Floats) -> Bytes:
    if (library := ggml.load_library()) is None:
        raise FinecutError(
            f"Writing {block_type.name} weights requires ggml's library. Install finecut's "
            "`llama` extra, or make the edit before quantizing."
        )
    row_count, column_count = values.shape
    blocks = np.empty(
        (row_count, column_count // block_type.block_size * block_type.nbytes), np.uint8
    )
    library.ggml_quantize_requires_imatrix.restype = ctypes.c_bool
    # The smallest types abort without an importance matrix, so they get a uniform one.
    importance = np.ones(column_count, np.float32)
    library.ggml_quantize_chunk(
        block_type.type_id,
        values.ctypes,
        blocks.ctypes,
        *map(ctypes.c_int64, (0, row_count, column_count)),
        importance.ctypes if library.ggml_quantize_requires_imatrix(block_type.type_id) else None,
    )
    return blocks
