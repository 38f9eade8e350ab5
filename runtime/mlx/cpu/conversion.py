"""Replace a loaded network's layers with NumPy kernels that read weights in their encoding."""

from collections.abc import Callable, Mapping

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from finecut.formats.quantization.encoding import Floats, ScalarEncoding
from finecut.formats.tensors.tensor import Tensor
from finecut.runtime.matrix import WeightMatrix
from finecut.runtime.mlx.cpu.kernels import Array, apply_experts, build_linear_kernel, to_numpy
from finecut.runtime.mlx.cpu.linear_attention import build_depthwise_convolution
from finecut.runtime.mlx.cpu.norms import layer_norm, rms_norm, rope
from finecut.runtime.mlx.hooks import ArrayTransform, Module, override_method

_FLOAT_ENCODINGS = {
    mx.bfloat16: ScalarEncoding("BF16"),
    mx.float16: ScalarEncoding("F16"),
    mx.float32: ScalarEncoding("F32"),
}


def install_numpy_kernels(
    network: Module, head: Module, tensors: Mapping[int, Tensor], cache_float32: bool
) -> None:
    """Make `network` compute in float32. With `cache_float32`, weights are decoded only once.

    `tensors` is keyed by `id(module)`. A layer with an entry reads its weight from the
    memory-mapped file, so MLX never loads it.
    """
    for module in network.modules():
        tensor = tensors.get(id(module))
        if isinstance(module, nn.Embedding | nn.QuantizedEmbedding):
            override_method(module, "__call__", _build_embedding_kernel(module, tensor))
        elif module is head:
            continue
        elif type(module) in (nn.Linear, nn.QuantizedLinear):
            matrix = (
                WeightMatrix.from_tensor(tensor, cache_float32)
                if tensor
                else _extract_matrices(module, cache_float32)[0]
            )
            override_method(module, "__call__", _build_projection_kernel(module, matrix))
        elif type(module).__name__ in ("SwitchLinear", "QuantizedSwitchLinear"):
            matrices = _extract_matrices(module, cache_float32)
            override_method(module, "__call__", _build_experts_kernel(module, matrices))
        else:
            for name, value in module.items():
                if isinstance(value, mx.array) and value.dtype in (mx.bfloat16, mx.float16):
                    module[name] = value.astype(mx.float32)
            if kernel := _find_replacement_kernel(module):
                override_method(module, "__call__", kernel)


def _extract_matrices(module: Module, cache_float32: bool) -> list[WeightMatrix]:
    """Wrap a weight that mlx-lm has transposed or stacked: one matrix, or one for each expert."""
    weight = module["weight"]
    *_, row_count, column_count = weight.shape
    if "scales" in module:
        names = [name for name in ("weight", "scales", "biases") if module.get(name) is not None]
        raw_arrays = [mx.flatten(module[name], 0, -2) for name in names]
        mx.eval(raw_arrays)  # Any thread may decode them, but only this one can evaluate them.
        quantization = {"group_size": module.group_size, "bits": module.bits, "mode": module.mode}
        column_count = column_count * 32 // module.bits

        def decode(start: int, stop: int) -> Floats:
            codes, *scales = (array[start:stop] for array in raw_arrays)
            if quantization["mode"] == "affine":  # Upcast first, or each value is rounded.
                scales = [array.astype(mx.float32) for array in scales]
            return to_numpy(mx.dequantize(codes, *scales, **quantization))

    else:
        rows = np.asarray(mx.contiguous(mx.flatten(weight, 0, -2)).view(mx.uint8))
        encoding = _FLOAT_ENCODINGS[weight.dtype]

        def decode(start: int, stop: int) -> Floats:
            return encoding.decode([rows[start:stop]])

    def build_matrix(first_row: int) -> WeightMatrix:
        return WeightMatrix(
            lambda start, stop: decode(first_row + start, first_row + stop),
            (row_count, column_count),
            cache_float32,
        )

    return [
        build_matrix(first_row)
        for first_row in range(0, weight.size // weight.shape[-1], row_count)
    ]


def _find_replacement_kernel(module: Module) -> Callable[..., Array] | None:
    if type(module) is nn.RMSNorm:
        return lambda x: rms_norm(x, module["weight"], module.eps)
    if type(module) is nn.LayerNorm:
        return lambda x: layer_norm(x, module.get("weight"), module.get("bias"), module.eps)
    if type(module) is nn.RoPE:
        options = {name: getattr(module, name) for name in ("traditional", "base", "scale")}
        return lambda x, offset=0: rope(x, module.dims, offset=offset, **options)
    return build_depthwise_convolution(module) if type(module) is nn.Conv1d else None


def _build_embedding_kernel(module: Module, tensor: Tensor | None) -> ArrayTransform:
    if tensor is None:
        original_call = module.__call__
        return lambda tokens: original_call(tokens).astype(mx.float32)

    def embed_tokens(tokens: Array) -> Array:
        token_ids = np.asarray(tokens).ravel()
        rows = tensor.encoding.decode([part.take(token_ids) for part in tensor.parts])
        return mx.array(rows).reshape(*tokens.shape, -1)

    return embed_tokens


def _build_projection_kernel(module: Module, matrix: WeightMatrix) -> ArrayTransform:
    multiply = build_linear_kernel(matrix)
    del module["weight"]  # `matrix` now has the only copy.
    if "bias" not in module:
        return multiply
    bias = module["bias"].astype(mx.float32)
    return lambda inputs: multiply(inputs) + bias


def _build_experts_kernel(module: Module, matrices: list[WeightMatrix]) -> Callable[..., Array]:
    bias = module.get("bias")
    del module["weight"]

    def run_experts(inputs: Array, indices: Array, sorted_indices: bool = False) -> Array:
        rows = mx.broadcast_to(inputs, (*indices.shape, *inputs.shape[-2:]))
        expert_indices = np.asarray(indices).ravel().astype(np.int64)
        outputs = apply_experts(matrices, rows.reshape(-1, inputs.shape[-1]), expert_indices)
        outputs = outputs.reshape(*indices.shape, 1, -1)
        return outputs if bias is None else outputs + bias[indices][..., None, :]

    return run_experts
