"""The interface that the MLX and llama.cpp engines implement. Its arrays are NumPy float32."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.quantization.encoding import Floats
from finecut.runtime.lm_head import LmHead
from finecut.runtime.resources import can_fit_kv_caches
from finecut.runtime.thread_budget import get_thread_budget
from finecut.runtime.tokenization.tokenizer import Tokenizer

ForwardHook = Callable[[Floats, int], Floats | None]
"""Receives a layer's `[tokens, hidden_size]` output for one sequence, and its first position.

It returns a replacement for the output, or None. After a rewind it may receive a position again.
"""

StepOutput = tuple[Floats, Floats]
"""The final hidden state at one position, and the logits of the next token."""


class Batch(Protocol):
    """A fixed number of slots, each with one sequence and its cache, that advance together.

    Every step has the same shape, whichever slots are in use, and no sequence is padded to the
    length of another. A slot's outputs therefore depend only on its tokens and the slot count.
    """

    def start(
        self, slot: int, tokens: Sequence[int], forward_hooks: Mapping[int, ForwardHook], /
    ) -> StepOutput:
        """Clear the slot and prefill it with `tokens`. `forward_hooks` is keyed by layer index."""

    def step(self, tokens: Mapping[int, int], /) -> dict[int, StepOutput]:
        """Append one token to each slot in `tokens`. An omitted slot must be started again."""

    def trim(self, slot: int, length: int, /) -> bool:
        """Truncate the slot to `length` tokens. Return False if its cache does not support that."""


class Engine(Protocol):
    """A loaded model."""

    name: str
    model: Checkpoint
    tokenizer: Tokenizer

    @property
    def head(self) -> LmHead:
        """The LM head. It remains valid after `close`, and references no other weights."""

    def compute_hidden_states(self, tokens: Sequence[int]) -> Floats:
        """Return the final hidden state, the LM head's input, at each position of one sequence."""

    def compute_hidden_states_batch(self, sequences: Sequence[Sequence[int]]) -> list[Floats]:
        """Run `compute_hidden_states` on each sequence, concurrently where that is faster.

        The result is bit-identical for any thread count.
        """

    def open_batch(self, slot_count: int, max_length: int, /) -> AbstractContextManager[Batch]:
        """Allocate caches to decode `slot_count` sequences of up to `max_length` tokens each."""

    def supports_two_passes(self) -> bool:
        """Return whether two threads may run the model concurrently after this call."""

    def close(self) -> None:
        """Free the weights."""


def should_run_two_passes(engine: Engine, token_count: int) -> bool:
    """Return whether to run two concurrent forward passes, each caching `token_count` tokens.

    They share the weights and have half of the thread budget each, so they spend less time on
    synchronization than the threads of a single pass.
    """
    return (
        get_thread_budget() % 2 == 0
        and can_fit_kv_caches(engine.model, 2 * token_count)
        and engine.supports_two_passes()
    )
