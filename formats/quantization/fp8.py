"""Decode FP8 models, and reject the quantization schemes that finecut cannot decode.

A Checkpoint keeps FP8 codes and their scales as separate tensors, as the file does, since many
rows can share one scale. `attach_scales` combines them, for reading only.
"""

import re
from dataclasses import replace
from math import prod

import numpy as np

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.quantization.encoding import Floats, GgmlEncoding, ScaledEncoding
from finecut.formats.tensors.tensor import Tensor, build_lazy_tensor

_TENSOR_PATTERN_BY_SCHEME = {
    "GPTQ": r"\.g_idx$",
    "AWQ or GPTQ": r"\.(qweight|qzeros)$",
    "bitsandbytes": r"\.(absmax|quant_map|SCB)$",
    "compressed-tensors": r"\.weight_packed$",
    "EXL2 or EXL3": r"\.(q_weight|trellis)$",
    "HQQ": r"\.W_q$",
}
_SCHEME_BY_METHOD = {"gptq": "GPTQ", "awq": "AWQ", "hqq": "HQQ", "aqlm": "AQLM"}


def reject_unsupported_quantization(model: Checkpoint) -> None:
    """Raise FinecutError if the decoded tensors would differ from the model's effective weights."""
    method = model.config.get("quantization_config.quant_method")
    names, patterns = "\n".join(model.tensors), _TENSOR_PATTERN_BY_SCHEME.items()
    scheme = next((name for name, pattern in patterns if re.search(pattern, names, re.M)), None)
    # A method such as compressed-tensors can mean FP8 or integers, so the dtypes decide.
    dtypes = {tensor.encoding.name for tensor in model.tensors.values() if len(tensor.shape) > 1}
    is_fp8 = method == "fp8" or any(dtype.startswith("F8") for dtype in dtypes)
    if method is not None and (scheme or not is_fp8 or dtypes & {"I8", "U8", "I32", "U32"}):
        scheme = _SCHEME_BY_METHOD.get(str(method), str(method))
    elif any(key.startswith("prism.hadamard.") for key in model.config):
        scheme = "Hadamard-rotated weights (prism.hadamard)"
    if scheme:
        raise FinecutError(
            f"{model.path} is quantized with {scheme}, which finecut cannot decode. "
            "Compare a float, FP8, GGUF or MLX-quantized copy."
        )


def attach_scales(model: Checkpoint) -> Checkpoint:
    """Return `model` with the codes and the scales of each weight combined into one tensor."""
    tensors = dict(model.tensors)
    for name, tensor in model.tensors.items():
        if not tensor.encoding.name.startswith(("F8", "NVFP4")) or len(tensor.shape) < 2:
            continue
        suffixes = (".scale",) if model.format == "gguf" else (".weight_scale_inv", ".weight_scale")
        candidates = [name.removesuffix(".weight") + suffix for suffix in suffixes]
        candidates += [name + "_scale_inv", name + "_scale"]
        scale_name = next((candidate for candidate in candidates if candidate in tensors), None)
        if scale_name and name in tensors:
            tensors[name] = _build_scaled_tensor(model, name, tensors.pop(scale_name))
    return model if len(tensors) == len(model.tensors) else replace(model, tensors=tensors)


def _build_scaled_tensor(model: Checkpoint, name: str, scales: Tensor) -> Tensor:
    """`scales` has one value per tensor, per expert, per row or per two-dimensional block."""
    codes = model.tensors[name]
    expert_count, (row_count, column_count) = prod(codes.shape[:-2]), codes.shape[-2:]
    values = scales.decode()
    grid_columns = scales.shape[-1] if len(scales.shape) == len(codes.shape) else 1
    if values.size == 1:
        values = np.repeat(values, expert_count)
    grid_rows = values.size // max(1, expert_count * grid_columns)
    block_shape = model.config.get("quantization_config.weight_block_size")
    if grid_rows * grid_columns == 1 or not (
        isinstance(block_shape, list) and [type(size) for size in block_shape] == [int] * 2
    ):
        block_shape = [-(-row_count // max(1, grid_rows)), -(-column_count // max(1, grid_columns))]
    block_rows, block_columns = block_shape
    if (
        min(block_shape) < 1
        or values.size != expert_count * -(-row_count // block_rows) * grid_columns
        or grid_columns != -(-column_count // block_columns)
    ):
        raise FinecutError(
            f"{model.path} has scales of shape {list(scales.shape)} for {name}, which do not match "
            f"its shape {list(codes.shape)}. Download the model again."
        )
    grid = values.reshape(expert_count, grid_rows, grid_columns)

    def read_row_scales(start: int, stop: int) -> Floats:
        experts, rows = np.divmod(np.arange(start, stop), row_count)
        return np.asarray(grid[experts, rows // block_rows])

    type_name = codes.encoding.name if isinstance(codes.encoding, GgmlEncoding) else "FP8"
    encoding = ScaledEncoding(type_name, codes.encoding, min(block_columns, column_count))
    parts = codes.parts + build_lazy_tensor((codes.rows, grid_columns), read_row_scales).parts
    return Tensor(codes.shape, encoding, parts)
