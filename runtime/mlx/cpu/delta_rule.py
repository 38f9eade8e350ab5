"""Qwen3.5's linear attention, the gated delta rule, and its gradients, in NumPy.

Each token decays a head's state S, and corrects the value that S maps the token's key to:

    S = decay * S;  S += outer(beta * (value - S @ key), key);  output = S @ query

The corrections of a chunk of tokens depend on each other linearly, so one small inverse gives them
all, and the rest is matrix products (Yang, Kautz and Hatamizadeh's Gated DeltaNet).

Queries, keys and values are `[batch, heads, tokens, head_dim]`; log decays and betas have a last
axis of 1, and a state is `[batch, heads, value_dim, key_dim]`. `d_x` is the gradient of `x`.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from finecut.formats.quantization.encoding import Floats

_CHUNK_SIZE = 32
_MIN_LOG_DECAY = -40.0
"""A smaller decay is flushed to 0. Its products would be subnormal, and those are slow."""


class _DeltaRuleChunk:
    """The intermediate values for one chunk of tokens, given the state before it."""

    def __init__(self, inputs: Sequence[Floats], state: Floats) -> None:
        self.queries, self.keys, values, log_decays, self.betas = inputs
        self.state = state
        log_sums = np.cumsum(log_decays, axis=-2, dtype=np.float64)
        self.decay_from_start = _compute_decay(log_sums)
        is_causal = np.tri(log_sums.shape[-2], dtype=bool)
        self.pairwise_decay = _compute_decay(np.where(is_causal, log_sums - log_sums.mT, -np.inf))
        self.decay_to_end = self.pairwise_decay[..., -1:, :].mT

        self.predicted_values = self.decay_from_start * (self.keys @ state.mT)
        self.residuals = values - self.predicted_values
        self.key_gram = np.tril(self.pairwise_decay * (self.keys @ self.keys.mT), -1)
        self.inverse = _invert_unit_lower(self.betas * self.key_gram)
        self.corrections = self.inverse @ (self.betas * self.residuals)
        self.scores = self.pairwise_decay * (self.queries @ self.keys.mT)
        self.state_outputs = self.decay_from_start * (self.queries @ state.mT)

    def compute_outputs(self) -> Floats:
        result: Floats = self.state_outputs + self.scores @ self.corrections
        return result

    def compute_next_state(self, out: Floats | None = None) -> Floats:
        corrections, keys = self.corrections, self.decay_to_end * self.keys
        if keys.shape[-2] == 1:  # NumPy's outer product bypasses the BLAS, and is slow.
            corrections, keys = (np.concatenate([a, 0 * a], axis=-2) for a in (corrections, keys))
        state: Floats = np.multiply(self.decay_from_start[..., -1:, :], self.state, out=out)
        state += corrections.mT @ keys
        return state

    def compute_gradients(
        self, d_outputs: Floats, d_next_state: Floats
    ) -> tuple[list[Floats], Floats]:
        """Return the gradients of the five inputs, and the gradient of the initial state."""
        keys, decayed_keys = self.keys, self.decay_to_end * self.keys
        chunk_decay = self.decay_from_start[..., -1:, :]
        d_decayed_keys = self.corrections @ d_next_state
        d_solved = self.inverse.mT @ (self.scores.mT @ d_outputs + decayed_keys @ d_next_state.mT)
        d_values = self.betas * d_solved
        d_scores = d_outputs @ self.corrections.mT
        d_system = np.tril(-d_solved @ self.corrections.mT, -1)

        d_query_key, d_key_gram = d_scores * self.pairwise_decay, self.betas * d_system
        d_key_key = d_key_gram * self.pairwise_decay
        decayed_d_outputs = self.decay_from_start * d_outputs
        decayed_d_values = self.decay_from_start * d_values
        d_queries = decayed_d_outputs @ self.state + d_query_key @ keys
        d_keys = d_query_key.mT @ self.queries + (d_key_key + d_key_key.mT) @ keys
        d_keys += self.decay_to_end * d_decayed_keys - decayed_d_values @ self.state
        d_betas = _dot_rows(d_solved, self.residuals) + _dot_rows(d_system, self.key_gram)
        d_state = (
            chunk_decay * d_next_state
            + decayed_d_outputs.mT @ self.queries
            - decayed_d_values.mT @ keys
        )

        # A decay between two tokens increases with the later one's log sum, and decreases with the
        # earlier one's. The last log sum also scales every term of the next state.
        pair_terms = d_scores * self.scores + d_key_gram * self.key_gram
        end_terms = _dot_rows(d_decayed_keys, decayed_keys)
        d_log_sums = (pair_terms - pair_terms.mT).sum(axis=-1, keepdims=True) - end_terms
        output_terms = _dot_rows(d_outputs, self.state_outputs)
        d_log_sums += output_terms - _dot_rows(d_values, self.predicted_values)
        state_terms = chunk_decay * _dot_rows(d_next_state, self.state)
        d_log_sums[..., -1, :] += end_terms.sum(axis=-2) + state_terms.sum(axis=-2)
        d_log_decays = np.cumsum(d_log_sums[..., ::-1, :], axis=-2)[..., ::-1, :]
        return [d_queries, d_keys, d_values, d_log_decays, d_betas], d_state


def advance_state(state: Floats, *inputs: Floats) -> Floats:
    """Return the outputs of one sequence, without a batch axis, and update `state` in place."""
    outputs = np.empty(inputs[2].shape, np.float32)
    for span in _iter_chunk_spans(inputs):
        chunk = _DeltaRuleChunk([array[:, span] for array in inputs], state)
        outputs[:, span] = chunk.compute_outputs()
        chunk.compute_next_state(out=state)
    return outputs


def compute_delta_rule(state: Floats, *inputs: Floats) -> tuple[Floats, Floats]:
    """Return the outputs and final state for queries, keys, values, log decays and betas."""
    final_state = state.copy()
    return np.stack(list(map(advance_state, final_state, *inputs, strict=True))), final_state


def compute_delta_rule_gradients(
    d_outputs: Floats, d_final_state: Floats, state: Floats, *inputs: Floats
) -> tuple[Floats, ...]:
    """Return the gradient of each argument of `compute_delta_rule`, storing one state per chunk."""
    d_state, *d_inputs = (np.empty(array.shape, np.float32) for array in (state, *inputs))
    for row in range(len(state)):
        chunks: list[tuple[slice, _DeltaRuleChunk]] = []
        for span in _iter_chunk_spans(inputs):
            initial_state = chunks[-1][1].compute_next_state() if chunks else state[row]
            chunks.append(
                (span, _DeltaRuleChunk([array[row, :, span] for array in inputs], initial_state))
            )
        d_chunk_state = d_final_state[row]
        for span, chunk in reversed(chunks):
            d_chunk_inputs, d_chunk_state = chunk.compute_gradients(
                d_outputs[row, :, span], d_chunk_state
            )
            for d_input, d_chunk_input in zip(d_inputs, d_chunk_inputs, strict=True):
                d_input[row, :, span] = d_chunk_input
        d_state[row] = d_chunk_state
    return d_state, *d_inputs


def _iter_chunk_spans(inputs: Sequence[Floats]) -> Iterator[slice]:
    token_count = inputs[0].shape[-2]
    return (slice(start, start + _CHUNK_SIZE) for start in range(0, token_count, _CHUNK_SIZE))


def _compute_decay(logs: np.ndarray) -> Floats:
    decay: Floats = np.where(logs < _MIN_LOG_DECAY, 0, np.exp(logs, dtype=np.float32))
    return decay


def _invert_unit_lower(lower: Floats) -> Floats:
    """Invert `identity + lower` row by row. LAPACK would upcast and pivot, which is slower."""
    inverse = np.zeros_like(lower)
    for row in range(lower.shape[-1]):
        product = lower[..., row, None, :row] @ inverse[..., :row, :row]
        inverse[..., row, :row] = -product[..., 0, :]
        inverse[..., row, row] = 1
    return inverse


def _dot_rows(a: Floats, b: Floats) -> Floats:
    result: Floats = np.vecdot(a, b)[..., None]
    return result
