"""Group the raw arrays of a safetensors model into tensors."""

from collections.abc import Mapping
from math import prod
from typing import Any

from finecut.formats.quantization.encoding import MlxEncoding, ScalarEncoding
from finecut.formats.tensors.raw_array import RawArray
from finecut.formats.tensors.tensor import Tensor, list_part_names

# The bits per value and the group size of each of MLX's floating-point modes.
_FLOAT_MODES = {"mxfp4": (4, 32), "mxfp8": (8, 32), "nvfp4": (4, 16)}


def join_tensors(arrays: Mapping[str, RawArray], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return one tensor per array, or per MLX-quantized layer's codes, scales and biases."""
    tensors = {
        name: Tensor(array.shape, ScalarEncoding(array.dtype), (array,))
        for name, array in arrays.items()
    }
    if isinstance(quantization := config.get("quantization"), dict):
        for name in arrays:
            if name.endswith(".weight") and (tensor := _join_mlx_parts(name, arrays, quantization)):
                tensors[name] = tensor
                for part_name in list_part_names(name, tensor)[1:]:
                    del tensors[part_name]
    return tensors


def _join_mlx_parts(
    name: str, arrays: Mapping[str, RawArray], defaults: Mapping[str, Any]
) -> Tensor | None:
    """Return the quantized tensor whose codes are `arrays[name]`, or None if it is not one."""
    module = name.removesuffix(".weight")
    codes, scales = arrays[name], arrays.get(f"{module}.scales")
    if scales is None or codes.dtype != "U32" or len(codes.shape) < 2:
        return None
    if scales.shape[:-1] != codes.shape[:-1] or not scales.nbytes:
        return None
    options = defaults[module] if isinstance(defaults.get(module), dict) else defaults
    # The shapes determine bits * group_size. The config or the mode determines the two factors.
    group_bits, remainder = divmod(32 * codes.shape[-1], scales.shape[-1])
    biases = arrays.get(f"{module}.biases")
    parts: tuple[RawArray, ...]
    if biases and (biases.dtype, biases.shape) == (scales.dtype, scales.shape):
        mode, group_size, parts = "affine", options.get("group_size", 64), (codes, scales, biases)
        if group_size not in (32, 64, 128):
            return None
        if (bits := group_bits // group_size) not in (1, 2, 3, 4, 5, 6, 8):
            return None
        label = f"MLX {bits}-bit"
    else:
        modes = (mode for mode, factors in _FLOAT_MODES.items() if prod(factors) == group_bits)
        if scales.dtype != "U8" or not (mode := next(modes, "")):
            return None
        (bits, group_size), parts, label = _FLOAT_MODES[mode], (codes, scales), f"MLX {mode}"
    if remainder or bits * group_size != group_bits:
        return None
    shape = (*codes.shape[:-1], scales.shape[-1] * int(group_size))
    return Tensor(shape, MlxEncoding(label, mode, int(bits), int(group_size), scales.dtype), parts)
