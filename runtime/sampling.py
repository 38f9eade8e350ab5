"""Sample the next token from its logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from finecut.formats.errors import FinecutError
from finecut.formats.quantization.encoding import Floats
from finecut.formats.support.parameters import check_integer, check_number


@dataclass(frozen=True)
class Sampling:
    """Sampling parameters. Top-k applies first, then top-p.

    Args:
        temperature: The softmax temperature. 0 selects greedy decoding.
        top_k: Sample from this many of the most likely tokens. 0 disables the limit.
        top_p: Sample from the most likely tokens whose probabilities sum to this value.
        seed: The random seed.

    Raises:
        FinecutError: If a value is out of range, or `top_k` or `top_p` is set at temperature 0.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, minimum=0)
        check_integer("top_k", self.top_k, minimum=0)
        check_integer("seed", self.seed, minimum=0)
        if not 0 < self.top_p <= 1:
            raise FinecutError(f"top_p must be above 0 and at most 1, got {self.top_p!r}.")
        if not self.temperature and (self.top_k or self.top_p < 1):
            raise FinecutError(
                f"`top_k` ({self.top_k}) and `top_p` ({self.top_p}) have no effect in greedy "
                "decoding. Set `temperature` above 0."
            )

    def sample_token(self, logits: Floats, seed_key: Sequence[int]) -> int:
        """Return a token id. `seed_key` identifies the sequence and position, and seeds the RNG."""
        if not self.temperature:
            return int(logits.argmax())
        token_ids = np.arange(len(logits))
        if 0 < self.top_k < len(logits):
            token_ids = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
        with np.errstate(over="ignore"):  # A tiny temperature gives -inf, and so a weight of 0.
            shifted_logits = logits[token_ids].astype(np.float64) - logits.max()
            weights = np.exp(shifted_logits / self.temperature)
        if self.top_p < 1:
            descending = np.sort(weights)[::-1]
            cumulative = descending.cumsum()
            min_weight = descending[cumulative.searchsorted(self.top_p * cumulative[-1])]
            weights[weights < min_weight] = 0
        cumulative = weights.cumsum()
        threshold = np.random.default_rng([self.seed, *seed_key]).random() * cumulative[-1]
        return int(token_ids[cumulative.searchsorted(threshold, side="right")])


GREEDY = Sampling()
