"""NumPy replacements for MLX's slow CPU operations, with their gradients.

On Linux, MLX links a reference BLAS, multiplies only float32 with it, and computes exponentials
one value at a time. NumPy has OpenBLAS and SIMD loops, and reads MLX's memory in place.
Each kernel evaluates its input, so none can run under `mx.compile` or `mx.vmap`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import mlx.core as mx
import numpy as np

from finecut.formats.quantization.encoding import Floats
from finecut.formats.tensors.raw_array import Indices
from finecut.runtime import lm_head, thread_budget
from finecut.runtime.matrix import WeightMatrix
from finecut.runtime.mlx.cpu.attention import (
    AttentionMask,
    compute_attention,
    compute_attention_gradients,
)

Array = Any
"""An `mx.array`."""

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
_gradients_enabled = ContextVar("need_gradients", default=True)


def is_cpu_backend() -> bool:
    return bool(mx.default_device() == mx.cpu)


def to_numpy(array: Array) -> Floats:
    """Return the array in float32: a view, if it already has that dtype."""
    return np.asarray(array if array.dtype == mx.float32 else array.astype(mx.float32))


@contextmanager
def disable_gradients() -> Iterator[None]:
    """Skip the graph nodes that only gradients need. Each costs a wait for MLX's own thread."""
    token = _gradients_enabled.set(False)
    try:
        yield
    finally:
        _gradients_enabled.reset(token)


def define_kernel(
    forward: Callable[..., Any], backward: Callable[..., Any]
) -> Callable[..., Array]:
    """Wrap two NumPy functions as one differentiable MLX function.

    `forward` returns an array or a tuple of arrays. `backward` takes the gradient of each output
    and then the inputs, and returns the gradients of the inputs.
    """

    def call_with_numpy(function: Callable[..., Any], arrays: Sequence[Array]) -> Any:
        with np.errstate(all="ignore"):
            result = function(*evaluate_to_numpy(arrays))
        return tuple(map(_to_mlx, result)) if isinstance(result, tuple) else _to_mlx(result)

    def run_forward(*inputs: Array) -> Array:
        return call_with_numpy(forward, inputs)

    def run_backward(inputs: Any, cotangents: Any, _: Any) -> Any:
        return call_with_numpy(backward, [*_to_sequence(cotangents), *_to_sequence(inputs)])

    def call_kernel(*inputs: Array) -> Array:
        if not _gradients_enabled.get():
            return run_forward(*inputs)
        function = mx.custom_function(run_forward)
        function.vjp(run_backward)
        return function(*inputs)

    return call_kernel


def _to_mlx(values: Floats) -> Array:
    return mx.array(np.ascontiguousarray(values))


def _to_sequence(arrays: Any) -> Sequence[Array]:
    return arrays if isinstance(arrays, tuple | list) else [arrays]


def evaluate_to_numpy(arrays: Sequence[Array]) -> list[Floats]:
    """Apply `to_numpy` to several arrays, with a single `mx.eval`."""
    mx.eval(arrays)
    return [to_numpy(array) for array in arrays]


def build_linear_kernel(matrix: WeightMatrix) -> Callable[[Array], Array]:
    """Return a kernel that multiplies the last axis of its input by a frozen weight."""

    def apply_to_last_axis(function: Callable[[Floats], Floats], values: Floats) -> Floats:
        flat = np.ascontiguousarray(values.reshape(-1, values.shape[-1]))
        return function(flat).reshape(*values.shape[:-1], -1)

    return define_kernel(
        lambda inputs: apply_to_last_axis(matrix.forward, inputs),
        lambda gradient, _: apply_to_last_axis(matrix.backward, gradient),
    )


def apply_experts(matrices: Sequence[WeightMatrix], rows: Array, expert_indices: Indices) -> Array:
    """Multiply row `i` by the frozen weight `matrices[expert_indices[i]]`."""
    order = np.argsort(expert_indices, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(expert_indices[order])) + 1)

    def apply_per_expert(
        matmul: Callable[[WeightMatrix, Floats], Floats], values: Floats
    ) -> Floats:
        parts = [matmul(matrices[expert_indices[group[0]]], values[group]) for group in groups]
        result: Floats = np.concatenate(parts)[np.argsort(order)]
        return result

    # In a decoding step, how many tokens share an expert depends on the other sequences.
    forward = (
        WeightMatrix.forward_rowwise if thread_budget.is_row_invariant() else WeightMatrix.forward
    )
    return define_kernel(
        lambda values: apply_per_expert(forward, values),
        lambda gradient, _: apply_per_expert(WeightMatrix.backward, gradient),
    )(rows)


def apply_attention(
    queries: Array, keys: Array, values: Array, scale: float, mask: AttentionMask
) -> Array:
    return define_kernel(
        lambda q, k, v: compute_attention(q, k, v, scale, mask),
        lambda gradient, q, k, v: compute_attention_gradients(gradient, q, k, v, scale, mask),
    )(queries, keys, values)


def _compute_sigmoid(x: Floats) -> Floats:
    result: Floats = np.negative(x)
    np.exp(result, out=result)
    result += 1
    return np.reciprocal(result, out=result)


def _compute_swiglu(gate: Floats, up: Floats) -> Floats:
    result = _compute_sigmoid(gate)
    result *= gate
    result *= up
    return result


def _compute_swiglu_gradients(gradient: Floats, gate: Floats, up: Floats) -> tuple[Floats, Floats]:
    activation = _compute_sigmoid(gate)
    gated_gradient = gradient * activation
    return gated_gradient * up * (1 + gate * (1 - activation)), gated_gradient * gate


def _compute_gelu_gate(x: Floats) -> Floats:
    """(1 + tanh(u)) / 2 is sigmoid(2u)."""
    inner = x * x
    inner *= 2 * _GELU_SCALE * _GELU_CUBIC
    inner += 2 * _GELU_SCALE
    inner *= x
    return _compute_sigmoid(inner)


def _compute_gelu_gradient(gradient: Floats, x: Floats) -> Floats:
    activation = _compute_gelu_gate(x)
    inner_derivative = 2 * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)
    result: Floats = gradient * activation * (1 + x * (1 - activation) * inner_derivative)
    return result


sigmoid = define_kernel(
    _compute_sigmoid, lambda gradient, x: gradient * (s := _compute_sigmoid(x)) * (1 - s)
)
tanh = define_kernel(np.tanh, lambda gradient, x: gradient * (1 - np.tanh(x) ** 2))
swiglu = define_kernel(_compute_swiglu, _compute_swiglu_gradients)
gelu_approx = define_kernel(lambda x: x * _compute_gelu_gate(x), _compute_gelu_gradient)


def log_softmax(logits: Array) -> Array:
    """Return the log-softmax over the last axis, on any device."""
    if not is_cpu_backend():
        return logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    return _log_softmax(logits)


_log_softmax = define_kernel(
    lm_head.log_softmax,
    lambda gradient, x: gradient - np.exp(lm_head.log_softmax(x)) * gradient.sum(-1, keepdims=True),
)
