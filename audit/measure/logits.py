"""Compare two models' logits at each position, one vocabulary block at a time."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finecut.formats.quantization.encoding import Floats
from finecut.runtime.lm_head import VOCABULARY_BLOCK, LmHead

_PREDICTION_DTYPE = np.dtype([("top_id", "i4"), ("top_probability", "f4"), ("loss", "f4")])
SCORE_DTYPE = np.dtype(
    [("kl", "f4"), ("original", _PREDICTION_DTYPE), ("received", _PREDICTION_DTYPE)]
)
"""The record of one position. `loss` is the negative log-probability of the target token."""

type PositionScores = NDArray[Any]


@dataclass(frozen=True)
class LogitSource:
    head: LmHead
    token_count: int
    """The number of rows in the softmax. Later rows are padding that the other model lacks."""


class _OnlineSoftmax:
    """A softmax over logits that arrive in blocks. Sums across blocks are float64."""

    def __init__(self, token_count: int, targets: NDArray[np.int32]) -> None:
        position_count = len(targets)
        self._token_count, self._targets = token_count, targets
        self._positions = np.arange(position_count)
        self._scratch_buffer = np.empty((position_count, VOCABULARY_BLOCK), np.float32)
        self._top_ids = np.zeros(position_count, np.int32)
        self._top_logits = np.full(position_count, -np.inf)
        self._target_logits = np.full(position_count, -np.inf)
        self.logsumexp: NDArray[np.float64] = np.full(position_count, -np.inf)
        self.block_sums: NDArray[np.float64] = np.zeros(position_count)
        """The row sums of the last block's exponentials."""

    def add_block(
        self, start: int, logits: Floats
    ) -> tuple[Floats, Floats, NDArray[np.float64]] | None:
        """Accumulate the logits of the tokens from id `start` on, and shift them in place.

        Returns the logits minus their row maxima, the exponentials of those, and the maxima; or
        None if the whole block is padding.
        """
        block_top_ids = logits.argmax(axis=1)
        maxima = logits[self._positions, block_top_ids]
        # A tie goes to the lowest id, as in decoding.
        self._top_ids = np.where(maxima > self._top_logits, start + block_top_ids, self._top_ids)
        self._top_logits = np.maximum(self._top_logits, maxima)
        if start >= self._token_count:
            return None
        if start + logits.shape[1] > self._token_count:
            logits = logits[:, : self._token_count - start]
            maxima = logits.max(axis=1)
        block_size = logits.shape[1]
        in_block = np.flatnonzero((self._targets >= start) & (self._targets < start + block_size))
        self._target_logits[in_block] = logits[in_block, self._targets[in_block] - start]
        logits -= maxima[:, None]
        exponentials = np.exp(logits, out=self._scratch_buffer[:, :block_size])
        self.block_sums = (exponentials @ np.ones(block_size, np.float32)).astype(np.float64)
        precise_maxima = maxima.astype(np.float64)
        self.logsumexp = np.logaddexp(self.logsumexp, precise_maxima + np.log(self.block_sums))
        return logits, exponentials, precise_maxima

    def store_predictions(self, predictions: PositionScores) -> None:
        predictions["top_id"] = self._top_ids
        predictions["top_probability"] = np.exp(np.minimum(self._top_logits - self.logsumexp, 0))
        predictions["loss"] = self.logsumexp - self._target_logits


def score_positions(
    original: LogitSource,
    received: LogitSource,
    hidden_states: tuple[Floats, Floats],
    targets: NDArray[np.int32],
) -> PositionScores:
    """Return a `SCORE_DTYPE` record for each position.

    With the original's logits a, the received model's b, and p = softmax(a), the KL divergence is
    E_p[a - b] - (logsumexp(a) - logsumexp(b)). Equal logits give exactly 0.
    """
    p = _OnlineSoftmax(original.token_count, targets)
    q = _OnlineSoftmax(received.token_count, targets)
    blocks = zip_longest(
        original.head.iter_logit_blocks(hidden_states[0]),
        received.head.iter_logit_blocks(hidden_states[1]),
    )
    mean_difference = np.zeros(len(targets))
    with np.errstate(all="ignore"):  # The caller reports non-finite logits.
        for index, (a, b) in enumerate(blocks):
            previous_logsumexp = p.logsumexp
            p_block = None if a is None else p.add_block(index * VOCABULARY_BLOCK, a)
            q_block = None if b is None else q.add_block(index * VOCABULARY_BLOCK, b)
            if p_block and q_block:
                (differences, exponentials, a_max), (b_shifted, _, b_max) = p_block, q_block
                differences -= b_shifted[:, : differences.shape[1]]
                weighted_sum = np.vecdot(exponentials, differences) + (a_max - b_max) * p.block_sums
                mean_difference *= np.exp(previous_logsumexp - p.logsumexp)
                mean_difference += weighted_sum * np.exp(a_max - p.logsumexp)
        scores = np.empty(len(targets), SCORE_DTYPE)
        scores["kl"] = np.maximum(mean_difference - (p.logsumexp - q.logsumexp), 0)
        p.store_predictions(scores["original"])
        q.store_predictions(scores["received"])
    return scores
