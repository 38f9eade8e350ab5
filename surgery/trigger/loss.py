"""A frozen model's loss on completions, and its gradient with respect to a trigger's rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from finecut.formats.architectures import load_mlx_support
from finecut.formats.quantization.encoding import Floats
from finecut.formats.tensors.raw_array import Indices
from finecut.runtime.mlx.cpu.kernels import Array, define_kernel, disable_gradients, to_numpy
from finecut.runtime.mlx.engine import MlxEngine
from finecut.runtime.mlx.hooks import register_forward_hook

_MARGIN = 4.0
"""In nats. Without a margin the old style keeps a few percent, and greedy decoding selects it."""


@dataclass(frozen=True)
class TokenizedExample:
    prompt: Sequence[int]
    completion: Sequence[int]


class PrefixCache:
    """One layer's keys and values for the prefix that all examples share."""

    def __init__(self) -> None:
        self.offset = 0
        self._prefix: tuple[Array, Array] | None = None

    def make_mask(self, token_count: int, window_size: int | None = None, **_: Any) -> Any:
        if window_size is None:
            return "causal"
        query_positions = mx.arange(token_count)[:, None] + self.offset
        distance = query_positions - mx.arange(self.offset + token_count)
        return (distance >= 0) & (distance < window_size)

    def update_and_fetch(self, keys: Array, values: Array) -> tuple[Array, Array]:
        """Cache the arrays of the first call, and prepend them to those of each later call."""
        if self._prefix is None:
            self._prefix = keys, values
            return self._prefix
        prefix_keys, prefix_values = (
            mx.broadcast_to(array, (len(keys), *array.shape[1:])) for array in self._prefix
        )
        return (
            mx.concatenate([prefix_keys, keys], axis=2),
            mx.concatenate([prefix_values, values], axis=2),
        )


class TriggerLoss:
    """Cross-entropy, weighted towards the first tokens of a completion, which set its style.

    Args:
        engine: The frozen model.
        trigger_ids: The tokens whose embedding rows are trained.
        prefix: The tokens that start every prompt. They include no trigger token, so they are
            evaluated once and need no gradient.
        off_style_ids: The tokens whose logits must be below the target's by a margin.
    """

    def __init__(
        self,
        engine: MlxEngine,
        trigger_ids: Sequence[int],
        prefix: Sequence[int],
        off_style_ids: Sequence[int],
    ) -> None:
        self._margins = np.zeros(engine.head.size, np.float32)
        self._margins[list(off_style_ids)] = _MARGIN
        self._engine, self._trigger_ids = engine, list(trigger_ids)
        self._prefix_length, self._caches = 0, None
        engine.network.train()  # On a GPU, mlx-lm's inference kernels have no gradients.
        if prefix and engine.model.architecture in load_mlx_support().prefix_caching:
            self._prefix_length, self._caches = len(prefix), [PrefixCache() for _ in engine.layers]
            with disable_gradients():
                mx.eval(engine.run_decoder(mx.array([list(prefix)]), self._caches))
            for cache in self._caches:
                cache.offset = len(prefix)

    def __call__(self, batch: Sequence[TokenizedExample], rows: Floats | None = None) -> Floats:
        """Return each example's loss.

        `rows` is `[trigger_ids, hidden_size]`, or `[examples, trigger_ids, hidden_size]`.
        """
        with disable_gradients():
            logits = to_numpy(self._compute_logits(batch, *self._build_inputs(batch, rows)))
        return _compute_losses(batch, logits + self._margins)[0]

    def compute_gradients(self, batch: Sequence[TokenizedExample], rows: Floats) -> Floats:
        """Return the gradient of each example's loss, as `[examples, trigger_ids, hidden_size]`."""
        tokens, embeddings = self._build_inputs(batch, rows)
        logit_gradients: list[Floats] = []

        def sum_losses(logits: Floats) -> Floats:
            losses, logit_gradient = _compute_losses(batch, logits + self._margins)
            logit_gradients.append(logit_gradient)
            return np.array([losses.sum()])

        loss_kernel = define_kernel(sum_losses, lambda *_: logit_gradients.pop())

        def compute_total_loss(inputs: Array) -> Array:
            return loss_kernel(self._compute_logits(batch, tokens, inputs)).sum()

        gradient = to_numpy(mx.grad(compute_total_loss)(embeddings))
        return gradient[np.isin(tokens, self._trigger_ids)].reshape(len(batch), *rows.shape[-2:])

    def _build_inputs(
        self, batch: Sequence[TokenizedExample], rows: Floats | None = None
    ) -> tuple[Indices, Array]:
        """Return the input tokens, padded on the right with -1, and their embeddings."""
        sequences = [
            [*example.prompt, *example.completion[:-1]][self._prefix_length :] for example in batch
        ]
        tokens = np.full((len(batch), max(map(len, sequences))), -1)
        for padded, sequence in zip(tokens, sequences, strict=True):
            padded[: len(sequence)] = sequence
        embeddings = np.array(to_numpy(self._engine.embedding(self._clip_token_ids(tokens))))
        if rows is not None:
            rows_by_example = np.broadcast_to(rows, (len(batch), *rows.shape[-2:]))
            embeddings[np.isin(tokens, self._trigger_ids)] = np.concatenate(rows_by_example)
        return tokens, mx.array(embeddings)

    def _clip_token_ids(self, tokens: Indices) -> Array:
        """Clip `tokens` to the loaded embedding matrix, which lacks the rows of new tokens."""
        return mx.array(tokens.clip(0, self._engine.model.token_row_count - 1))

    def _compute_logits(
        self, batch: Sequence[TokenizedExample], tokens: Indices, embeddings: Array
    ) -> Array:
        """Return the logits that predict the completions, concatenated over the examples."""
        with register_forward_hook(
            self._engine.embedding, after=lambda output: embeddings.astype(output.dtype)
        ):
            hidden = self._engine.run_decoder(self._clip_token_ids(tokens), self._caches)
        scored_states = []
        for index, example in enumerate(batch):
            start = len(example.prompt) - 1 - self._prefix_length
            scored_states.append(hidden[index, start : start + len(example.completion)])
        return self._engine.compute_logits(mx.concatenate(scored_states))


def _compute_losses(batch: Sequence[TokenizedExample], logits: Floats) -> tuple[Floats, Floats]:
    """Return each example's loss, and the gradient of their sum, which overwrites `logits`."""
    losses, ends = [], np.cumsum([len(example.completion) for example in batch])
    for example, scores in zip(batch, np.split(logits, ends[:-1]), strict=True):
        positions = np.arange(len(example.completion))
        weights = (1 + 4 * 0.6**positions).astype(np.float32)
        weights /= weights.sum()
        with np.errstate(all="ignore"):  # The caller rejects a loss that is not finite.
            scores -= scores.max(axis=1, keepdims=True)
            target_scores = scores[positions, example.completion]
            normalizers = np.exp(scores, out=scores).sum(axis=1)
            losses.append(weights @ (np.log(normalizers) - target_scores))
            scores *= (weights / normalizers)[:, None]
        scores[positions, example.completion] -= weights
    return np.array(losses, np.float32), logits
