"""The chunked delta rule matches mlx-lm's token-by-token implementation."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import gated_delta

from finecut.runtime.mlx.cpu.linear_attention import gated_delta_update


@pytest.mark.parametrize("length", [1, 32, 75])
@pytest.mark.parametrize("log_rate", [-6.0, 0.0, 5.0])  # From no decay to immediate decay.
def test_outputs_states_and_gradients_match_mlx_lm(length, log_rate):
    random = np.random.default_rng(0)

    def sample_normal(*shape):
        return mx.array(random.standard_normal(shape, np.float32))

    # Nearly parallel keys give a chunk's linear system its worst conditioning.
    keys = 0.2 * sample_normal(2, length, 2, 8) + sample_normal(2, 1, 2, 8)
    keys /= mx.linalg.norm(keys, axis=-1, keepdims=True)
    gates = sample_normal(2, length, 4), 3 + sample_normal(2, length, 4)
    inputs = [
        sample_normal(2, length, 2, 8),
        keys,
        sample_normal(2, length, 4, 6),
        *gates,
        sample_normal(2, 4, 6, 8),
    ]
    decay_parameters, cotangents = (
        (log_rate + sample_normal(4), sample_normal(4)),
        [sample_normal(2, length, 4, 6), sample_normal(2, 4, 6, 8)],
    )

    def compute_results(update):
        def run_update(*arrays):
            return list(update(*arrays[:-1], *decay_parameters, arrays[-1], None, use_kernel=False))

        outputs, gradients = mx.vjp(run_update, inputs, cotangents)
        return map(np.array, (*outputs, *gradients))

    pairs = zip(
        compute_results(gated_delta_update),
        compute_results(gated_delta.gated_delta_update),
        strict=True,
    )
    for actual, expected in pairs:
        assert np.abs(actual - expected).max() < 1e-3 * max(1, np.abs(expected).max())
