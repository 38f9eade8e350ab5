"""Compare a weight that was not quantized between the two models. Only float rounding passes."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from finecut.audit.results import TensorResult
from finecut.audit.tensors.error_model import get_precision
from finecut.audit.tensors.exact import compare_bytes
from finecut.audit.tensors.views import WeightPair, WeightView
from finecut.formats.quantization.encoding import Floats, ScalarEncoding
from finecut.formats.tensors.dtypes import downcast, upcast
from finecut.formats.tensors.tensor import Tensor, build_lazy_tensor

# Below this magnitude, a subnormal float16 has fewer significant bits than a bfloat16.
_FLOAT16_PRECISION_THRESHOLD = 2.0**-17


def compare_up_to_rounding(pair: WeightPair) -> TensorResult:
    """Return `converted` or `changed`, with rows and columns in canonical order."""
    if all(
        _has_equal_bytes(pair, rows) or _compute_match_mask(pair, rows).all()
        for rows in pair.iter_row_chunks()
    ):
        return TensorResult("", "converted")

    def read_without_rounding(rows: range) -> Floats:
        """Read the received rows, with the original's value wherever only rounding differs."""
        is_match = _compute_match_mask(pair, rows)
        return np.where(is_match, pair.original.read(rows), pair.received.read(rows))

    def build_tensor(read: Callable[[range], Floats]) -> Tensor:
        return build_lazy_tensor(pair.shape, lambda start, stop: read(range(start, stop)))

    tensors = build_tensor(pair.original.read), build_tensor(read_without_rounding)
    return compare_bytes({"": tensors})[""]


def _has_equal_bytes(pair: WeightPair, rows: range) -> bool:
    if pair.original.tensor.encoding != pair.received.tensor.encoding or _is_transformed(pair):
        return False
    if any(view.tensor_slice.column_order is not None for view in pair.views):
        return False
    original, received = (view.tensor_slice.gather_rows(view.tensor, rows) for view in pair.views)
    return all(map(np.array_equal, original, received, strict=True))


def _is_transformed(pair: WeightPair) -> bool:
    """Whether a converter applied arithmetic to the values, such as a norm weight's offset."""
    original, received = pair.original.tensor_slice, pair.received.tensor_slice
    return (original.offset, original.logarithm) != (received.offset, received.logarithm)


def _compute_match_mask(pair: WeightPair, rows: range) -> NDArray[np.bool_]:
    """Return whether each received value equals the original one rounded to the received dtype."""
    original_dtype, received_dtype = map(_get_dtype, pair.views)
    with np.errstate(all="ignore"):
        if _is_transformed(pair):
            original, received = (view.read(rows) for view in pair.views)
            tolerance = max(1e-6, get_precision(received_dtype))
            # Converters compute in the original's dtype, but llama.cpp's first upcasts bfloat16.
            is_upcast = (original_dtype, received_dtype) == ("BF16", "F32")
            if not (is_upcast and pair.original.tensor_slice.offset):
                tolerance = max(tolerance, get_precision(original_dtype))
            return np.isclose(received, original, rtol=tolerance, atol=2e-7, equal_nan=True)

        original, received = (
            view.tensor_slice.reorder_columns(view.read_raw_order(rows)) for view in pair.views
        )
        if (is_match := original == received).all():
            return np.asarray(is_match)
        is_match |= (_round_to_dtype(original, received_dtype) == received) & np.isfinite(received)
        is_match |= np.isnan(original) & np.isnan(received)
        # If the original is itself a rounded copy of the received model, most values differ.
        is_reverse_match = _round_to_dtype(received, original_dtype) == original
        if is_match.mean() < 0.5 and is_reverse_match.all():
            return np.asarray(is_reverse_match)
        if original_dtype == "F16":
            is_match |= is_reverse_match & (np.abs(received) < _FLOAT16_PRECISION_THRESHOLD)
        return np.asarray(is_match)


def _get_dtype(view: WeightView) -> str:
    """Return the scalar dtype. Quantized values are decoded to float32."""
    encoding = view.tensor.encoding
    return encoding.name if isinstance(encoding, ScalarEncoding) else "F32"


def _round_to_dtype(values: Floats, dtype: str) -> Floats:
    return upcast(downcast(values, dtype), dtype) if get_precision(dtype) else values
