"""Measure an intervention in one layer: on a behaviour's score, and on calibration text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from finecut.formats.support.progress import Progress
from finecut.runtime import lm_head
from finecut.runtime.mlx.activation_cache import ActivationCache, LayerHooks
from finecut.runtime.mlx.cpu import kernels
from finecut.runtime.mlx.cpu.kernels import Array, disable_gradients, to_numpy
from finecut.runtime.mlx.engine import MlxEngine
from finecut.surgery.find.contrastive_examples import (
    MAX_BATCH_POSITIONS,
    ContrastiveExample,
    list_completion_pairs,
    sum_scores,
)

Intervention = tuple[int, LayerHooks]
"""A layer index, and the forward hooks to run in that layer."""


@dataclass(frozen=True)
class SideEffects:
    flip_rate: float
    """The fraction of calibration positions at which the top token changes."""
    kl_mean: float


class AblationScorer:
    """Caches the forward pass of a batch of examples, and rescores it under interventions."""

    def __init__(self, engine: MlxEngine, batch: Sequence[ContrastiveExample]) -> None:
        pairs = list_completion_pairs(batch)
        self.batch = batch
        self.cache = ActivationCache(engine, [prompt + tokens[:-1] for prompt, tokens in pairs])
        paths = zip(self.cache.paths, pairs, strict=True)
        nodes = np.concatenate([path[len(prompt) - 1 :] for path, (prompt, _) in paths])
        # Completions with a common prefix share nodes, whose logits are computed once.
        self._nodes, self._node_indices = np.unique(nodes, return_inverse=True)
        self._targets = np.concatenate([tokens for _, tokens in pairs])
        self._signs = np.repeat([1.0, -1.0] * len(batch), [len(tokens) for _, tokens in pairs])
        self.scores = self._compute_scores(self.cache.states[-1])

    def compute_ablation_effects(self, intervention: Intervention) -> np.ndarray:
        """Return the decrease in each example's score."""
        final_state = self.cache.run_with_hooks(*intervention)
        effects: np.ndarray = self.scores - self._compute_scores(final_state)
        return effects

    def compute_gradient(self) -> Array:
        """Return the gradient of the summed scores with respect to the last layer's output."""

        def sum_chunk(state: Array, start: int, target_mask: np.ndarray) -> Array:
            log_probs = self._gather_log_probs(state, start, target_mask)
            return (log_probs * mx.array(self._signs[target_mask])).sum()

        final_state = self.cache.states[-1]
        return sum(mx.grad(sum_chunk)(final_state, *chunk) for chunk in self._iterate_chunks())

    def _compute_scores(self, state: Array) -> np.ndarray:
        log_probs = np.empty(len(self._targets))
        with disable_gradients():
            for start, target_mask in self._iterate_chunks():
                log_probs[target_mask] = to_numpy(self._gather_log_probs(state, start, target_mask))
        return sum_scores(self.batch, log_probs, self.cache.engine.model.name)

    def _iterate_chunks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the offset of each chunk of nodes, and a mask of the targets that it predicts."""
        for start in range(0, len(self._nodes), MAX_BATCH_POSITIONS):
            yield start, self._node_indices // MAX_BATCH_POSITIONS == start // MAX_BATCH_POSITIONS

    def _gather_log_probs(self, state: Array, start: int, target_mask: np.ndarray) -> Array:
        logits = self.cache.compute_logits(state, self._nodes[start : start + MAX_BATCH_POSITIONS])
        rows = mx.array(self._node_indices[target_mask] - start)
        return kernels.log_softmax(logits)[rows, mx.array(self._targets[target_mask])]


def measure_side_effects(
    engine: MlxEngine,
    windows: Sequence[Sequence[int]],
    interventions: Sequence[Intervention],
    progress: Progress,
) -> list[SideEffects]:
    """Return each intervention's flip rate and mean KL divergence over the token windows."""
    totals = np.zeros((len(interventions), 2))
    for window_index, window in enumerate(windows):
        cache = ActivationCache(engine, [window])
        with disable_gradients():
            before = lm_head.log_softmax(
                to_numpy(cache.compute_logits(cache.states[-1], cache.paths[0]))
            )
            top_ids, probabilities = before.argmax(axis=1), np.exp(before)
            for index, intervention in enumerate(interventions):
                logits = cache.compute_logits(cache.run_with_hooks(*intervention), cache.paths[0])
                after = lm_head.log_softmax(to_numpy(logits))
                flip_count = (after.argmax(axis=1) != top_ids).sum()
                totals[index] += flip_count, np.vecdot(probabilities, before - after).clip(0).sum()
                completed = window_index * len(interventions) + index + 1
                progress("Measuring side effects", completed, len(windows) * len(interventions))
    return [SideEffects(*map(float, row)) for row in totals / sum(map(len, windows))]
