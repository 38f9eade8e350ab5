"""The recurrence and the short convolution of Qwen3.5's linear attention, as NumPy kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from finecut.formats.quantization.encoding import Floats
from finecut.runtime.mlx.cpu.delta_rule import (
    advance_state,
    compute_delta_rule,
    compute_delta_rule_gradients,
)
from finecut.runtime.mlx.cpu.kernels import Array, define_kernel, evaluate_to_numpy, to_numpy

_delta_rule = define_kernel(compute_delta_rule, compute_delta_rule_gradients)


@dataclass
class RecurrentState:
    """One layer's state for one sequence. It stays in NumPy, so that it is updated in place."""

    conv_inputs: Floats | None = None
    """The convolution's last inputs."""
    state: Floats | None = None


class BatchRecurrentState:
    """Replaces a layer's mlx-lm cache during one call. The entry of an idle slot is None.

    mlx-lm stores the convolution's last inputs at index 0. It only passes the value at index 1 to
    `gated_delta_update`, so that value is this object.
    """

    lengths = None

    def __init__(self, slots: Sequence[RecurrentState | None]) -> None:
        self._slots = slots

    def __getitem__(self, index: int) -> Any:
        if index:
            return self
        arrays = [slot.conv_inputs if slot else None for slot in self._slots]
        if (example := next((array for array in arrays if array is not None), None)) is None:
            return None
        return mx.array(np.stack([np.zeros_like(example) if a is None else a for a in arrays]))

    def __setitem__(self, index: int, value: Any) -> None:
        if index == 0:
            for slot, conv_inputs in zip(self._slots, np.array(value), strict=True):
                if slot:
                    slot.conv_inputs = conv_inputs

    def advance(self, token_count: int) -> None:
        """Do nothing. mlx-lm's own cache decrements its padding count here."""

    def compute_outputs(self, inputs: Sequence[Array]) -> Array:
        arrays = evaluate_to_numpy(inputs)
        keys, values = arrays[1:3]
        outputs = np.zeros(values.shape, np.float32)
        for row, slot in enumerate(self._slots):
            if slot:
                if slot.state is None:
                    shape = (values.shape[1], values.shape[-1], keys.shape[-1])
                    slot.state = np.zeros(shape, np.float32)
                with np.errstate(all="ignore"):
                    outputs[row] = advance_state(slot.state, *(array[row] for array in arrays))
        return mx.array(outputs)


def gated_delta_update(
    queries: Array,
    keys: Array,
    values: Array,
    a: Array,
    b: Array,
    log_rates: Array,
    dt_bias: Array,
    state: Array | BatchRecurrentState | None,
    mask: None,
    **_: Any,
) -> tuple[Array, Array]:
    """Replace mlx-lm's function of this name, with the signature that the Qwen models call.

    Sequences are padded on the right here, so there is never a mask.
    """
    log_decays, betas = -mx.exp(log_rates) * nn.softplus(a + dt_bias), mx.sigmoid(b)
    batch_size, _length, head_count, head_dim = values.shape
    if (group_size := head_count // keys.shape[2]) > 1:
        queries, keys = (mx.repeat(array, group_size, axis=2) for array in (queries, keys))
    token_major = queries, keys, values, log_decays[..., None], betas[..., None]
    inputs = [array.swapaxes(1, 2) for array in token_major]
    if isinstance(state, BatchRecurrentState):
        return state.compute_outputs(inputs).swapaxes(1, 2), state
    if state is None:
        state = mx.zeros((batch_size, head_count, head_dim, keys.shape[-1]))
    outputs, state = _delta_rule(state, *inputs)
    return outputs.swapaxes(1, 2), state


def build_depthwise_convolution(module: Any) -> Callable[[Array], Array] | None:
    """Return a kernel for an unpadded depthwise Conv1d without a bias, or None for any other."""
    channel_count, kernel_size, _ = module.weight.shape
    geometry = module.groups, module.stride, module.padding, module.dilation
    if geometry != (channel_count, 1, 0, 1) or module.weight.shape[2] != 1 or "bias" in module:
        return None
    filters = np.ascontiguousarray(to_numpy(module.weight)[..., 0].T)

    def convolve(inputs: Floats, filters: Floats) -> Floats:
        windows = np.lib.stride_tricks.sliding_window_view(inputs, kernel_size, axis=1)
        result: Floats = np.einsum("btcw,wc->btc", windows, filters)
        return result

    def backward(gradient: Floats, _: Floats) -> Floats:
        padded = np.pad(gradient, ((0, 0), (kernel_size - 1, kernel_size - 1), (0, 0)))
        return convolve(padded, filters[::-1])

    return define_kernel(lambda inputs: convolve(inputs, filters), backward)
