"""Select candidate components by attribution patching, and measure them by zero ablation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Literal

import mlx.core as mx
import numpy as np

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.layout.components import (
    Component,
    count_components,
    get_hidden_size,
    list_output_projections,
)
from finecut.formats.layout.mapping import Layout, layout_of
from finecut.formats.quantization.encoding import Floats
from finecut.formats.support.progress import Progress
from finecut.runtime.loading import load_mlx_engine, load_tokenizer
from finecut.runtime.mlx.activation_cache import HookPoint
from finecut.runtime.mlx.cpu.kernels import Array
from finecut.runtime.mlx.engine import MlxEngine
from finecut.runtime.tokenization.tokenizer import Tokenizer
from finecut.surgery.find.ablation import AblationScorer, Intervention
from finecut.surgery.find.contrastive_examples import ContrastiveExample, batch_examples

UnitKind = Literal["head", "neuron"]

_UNCERTAINTY_WEIGHT = 1.5


@dataclass(frozen=True, eq=False)
class Attribution:
    """Arrays with one value for each head or neuron of the searched layers, in layer order."""

    predicted_effects: np.ndarray
    """The ablation effect that the gradient predicts."""
    uncertainties: np.ndarray
    """Proportional to the magnitude of the second-order term that the prediction omits."""
    activation_signs: np.ndarray
    """The sign of a neuron's activation at the positions where it affects the score."""

    def select_candidates(self, top: int) -> list[int]:
        """Return the largest predicted effects of each sign, and the least reliable predictions.

        Ablating a component with a large output, such as an early head, moves the activations far
        from the point where the gradient was computed. Its prediction may even have the wrong sign.
        """
        magnitudes, uncertainties = np.abs(self.predicted_effects), self.uncertainties
        uncertainty_scale = (
            _UNCERTAINTY_WEIGHT
            * (magnitudes @ uncertainties)
            / ((uncertainties @ uncertainties) or 1)
        )
        by_prediction = np.argsort(-self.predicted_effects, kind="stable")
        by_upper_bound = np.argsort(
            -(magnitudes + uncertainty_scale * uncertainties), kind="stable"
        )
        candidate_count = top + max(6, top // 2)
        candidates = (
            *by_prediction[:top],
            *by_prediction[::-1][: count_opposing_components(top)],
            *by_upper_bound[:candidate_count],
        )
        return list(dict.fromkeys(map(int, candidates)))[:candidate_count]


def count_opposing_components(top: int) -> int:
    """Return how many negative effects are reported beside `top` positive ones."""
    return max(2, top // 4)


def load_search_tokenizer(model: Checkpoint) -> Tokenizer:
    """Load the tokenizer, but first reject a model that cannot be searched."""
    layout_of(model)
    if model.format == "gguf":
        load_mlx_engine(model)  # Raises an error that names the alternative.
    return load_tokenizer(model)


class ComponentSearch:
    """Computes gradients and ablation effects on a behaviour's examples, one batch at a time."""

    def __init__(
        self, engine: MlxEngine, examples: Sequence[ContrastiveExample], progress: Progress
    ) -> None:
        self.engine, self.layout, self._progress = engine, layout_of(engine.model), progress
        self._batches = list(batch_examples(examples))
        self._get_scorer = lru_cache(1)(lambda index: AblationScorer(engine, self._batches[index]))

    def iterate_gradients(
        self, *points: HookPoint, first_layer: int = 0
    ) -> Iterator[tuple[int, HookPoint, Floats, Floats]]:
        """Yield from `ActivationCache.backward` of each batch, for the sum of its scores."""
        layer_count = len(self.engine.layers) - first_layer
        # In reverse, so that the batch left cached is the first that the ablations need.
        for batch_count, index in enumerate(reversed(range(len(self._batches))), start=1):
            scorer = self._get_scorer(index)
            for layer, point, activations, gradient in scorer.cache.backward(
                scorer.compute_gradient(), points, self._get_activation_size, first_layer
            ):
                yield layer, point, activations, gradient
                completed = batch_count * layer_count - (layer - first_layer)
                self._progress("Computing gradients", completed, len(self._batches) * layer_count)

    def compute_attribution(self, kind: UnitKind, layers: range) -> Attribution:
        totals: dict[int, np.ndarray] = {}
        get_grams = cache(partial(_compute_gram_matrices, self.layout, kind))
        gradients = self.iterate_gradients("layer", kind, first_layer=layers[0])
        for layer, point, activations, gradient in gradients:
            if layer not in layers:
                continue
            if point == "layer":
                output_norms = np.linalg.norm(activations, axis=1).clip(1e-20)
                curvature = np.linalg.norm(gradient, axis=1) / output_norms
                continue
            grams = get_grams(layer)
            unit_count, unit_size, _ = grams.shape
            activations = activations.reshape(-1, unit_count, unit_size)
            effects = (activations * gradient.reshape(-1, unit_count, unit_size)).sum(axis=-1)
            by_unit = activations.swapaxes(0, 1)
            transformed = by_unit * grams if unit_size == 1 else by_unit @ grams
            squared_norms = (transformed * by_unit).sum(axis=-1)
            weighted_activations = (np.abs(effects) * activations[..., 0]).sum(axis=0)
            totals[layer] = totals.get(layer, 0) + np.stack(
                [effects.sum(axis=0), squared_norms @ curvature, weighted_activations],
                dtype=np.float64,
            )
        effect_sums, uncertainties, activation_sums = np.hstack(
            [totals[layer] for layer in sorted(totals)]
        )
        example_count = sum(map(len, self._batches))
        return Attribution(
            effect_sums / example_count, uncertainties, np.where(activation_sums < 0, -1, 1)
        )

    def compute_ablation_effects(
        self, interventions: Sequence[Intervention]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each example's baseline score, and its decrease: `[interventions, examples]`."""
        scores, effects = [], []
        for batch_index, batch in enumerate(self._batches):
            scorer = self._get_scorer(batch_index)
            batch_effects = np.empty((len(interventions), len(batch)))
            for index, intervention in enumerate(interventions):
                batch_effects[index] = scorer.compute_ablation_effects(intervention)
                completed = batch_index * len(interventions) + index + 1
                self._progress("Ablating", completed, len(self._batches) * len(interventions))
            scores.append(scorer.scores)
            effects.append(batch_effects)
        return np.concatenate(scores), np.hstack(effects)

    def build_ablation(self, component: Component) -> Intervention:
        unit_count = count_components(self.layout, component.layer, component.kind)

        def ablate(activations: Array) -> Array:
            size = activations.shape[-1]
            return activations * (mx.arange(size) // (size // unit_count) != (component.index or 0))

        return component.layer, {component.kind: ablate}

    def _get_activation_size(self, layer: int, point: HookPoint) -> int:
        if point == "head" or point == "neuron":
            return self.layout[list_output_projections(self.layout, layer, point)[0]].shape[1]
        return get_hidden_size(self.layout)


def _compute_gram_matrices(layout: Layout, kind: UnitKind, layer: int) -> Floats:
    """Return for each head or neuron the matrix G for which xᵀGx is its output's squared norm."""
    projection = layout.read(list_output_projections(layout, layer, kind)[0])
    if kind == "neuron":
        squared_norms: Floats = np.square(projection).sum(axis=0)[:, None, None]
        return squared_norms
    by_head = projection.reshape(len(projection), layout.count_heads(layer), -1).swapaxes(0, 1)
    return by_head.mT @ by_head
