"""A GGUF file's LM head, applied as in ggml, which quantizes the input first."""

import ctypes
from collections.abc import Callable
from math import prod
from typing import Any

import llama_cpp as llama
import numpy as np
from gguf import GGMLQuantizationType as Type

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.quantization.encoding import Floats
from finecut.formats.quantization.ggml import get_block_types
from finecut.runtime.llama_cpp.bindings import bind_c_function
from finecut.runtime.lm_head import LmHead, load_lm_head
from finecut.runtime.resources import get_memory_size

_MAX_FLOAT32_FRACTION = 0.05
"""The LM head is cached in float32 if that takes at most this fraction of the memory."""
_ACTIVATION_BLOCK_DTYPES: dict[int, np.dtype[Any]] = {
    Type.F16: np.dtype([("codes", "<f2", (1,))]),
    Type.BF16: np.dtype([("codes", "<u2", (1,))]),
    Type.Q8_0: np.dtype([("scale", "<f2"), ("codes", "i1", 32)]),
    Type.Q8_1: np.dtype([("scale", "<f2"), ("sum", "<f2"), ("codes", "i1", 32)]),
    Type.Q8_K: np.dtype([("scale", "<f4"), ("codes", "i1", 256), ("sums", "<i2", 16)]),
}


class _CpuTypeTraits(ctypes.Structure):
    _fields_ = (
        ("from_float", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)),
        ("vec_dot", ctypes.c_void_p),
        ("vec_dot_type", ctypes.c_int),
    )


def load_gguf_head(model: Checkpoint) -> LmHead:
    tensor = model.tensors[model.head]
    cache_float32 = 4 * prod(tensor.shape) <= _MAX_FLOAT32_FRACTION * get_memory_size()
    return load_lm_head(model, cache_float32, _build_input_rounder(tensor.encoding.name))


def _build_input_rounder(weight_type: str) -> Callable[[Floats], Floats]:
    """ggml's CPU backend converts the input to the `vec_dot_type` of the weight's type."""
    if llama.llama_supports_gpu_offload():
        return np.ascontiguousarray
    get_traits = bind_c_function(
        "ggml_get_type_traits_cpu", ctypes.POINTER(_CpuTypeTraits), ctypes.c_int
    )
    type_code = next(
        block_type.type_id
        for block_type in get_block_types().values()
        if block_type.name == weight_type
    )
    activation_type = get_traits(type_code).contents.vec_dot_type
    if activation_type not in _ACTIVATION_BLOCK_DTYPES:
        return np.ascontiguousarray
    block_dtype = _ACTIVATION_BLOCK_DTYPES[activation_type]

    def round_trip(hidden: Floats) -> Floats:
        values = np.ascontiguousarray(hidden)
        blocks = np.empty(values.size // block_dtype["codes"].shape[0], block_dtype)
        quantize = get_traits(activation_type).contents.from_float
        quantize(values.ctypes.data, blocks.ctypes.data, values.size)
        if activation_type == Type.BF16:
            rounded: Floats = (blocks["codes"].astype(np.uint32) << 16).view(np.float32)
        elif activation_type == Type.F16:
            rounded = blocks["codes"].astype(np.float32)
        else:
            rounded = blocks["codes"] * blocks["scale"].astype(np.float32)[:, None]
        return rounded.reshape(hidden.shape)

    return round_trip
