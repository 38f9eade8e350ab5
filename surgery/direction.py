"""`find direction`: each layer's difference of means between positive and negative completions."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from finecut.formats.errors import FinecutError
from finecut.formats.io.directions import Directions
from finecut.formats.io.reports import json_key
from finecut.formats.opening import Source, open_model
from finecut.formats.quantization.encoding import Floats
from finecut.formats.support.parameters import check_integer
from finecut.formats.support.progress import Progress, ignore_progress
from finecut.formats.support.result_repr import format_result_repr
from finecut.runtime.lm_head import build_non_finite_error
from finecut.runtime.loading import load_mlx_engine
from finecut.runtime.mlx.activation_cache import ActivationCache
from finecut.runtime.mlx.cpu.kernels import to_numpy
from finecut.runtime.mlx.engine import MlxEngine
from finecut.runtime.prompts.prompt import PromptSource, to_prompts
from finecut.runtime.tokenization.chat_template import DEFAULT_STYLE, ChatStyle
from finecut.surgery.calibration import build_calibration_windows
from finecut.surgery.find.ablation import Intervention, measure_side_effects
from finecut.surgery.find.attribution import ComponentSearch, load_search_tokenizer
from finecut.surgery.find.contrastive_examples import (
    ContrastiveExample,
    Estimate,
    batch_examples,
    hash_example,
    list_completion_pairs,
    tokenize_examples,
)


@dataclass(frozen=True)
class Separation:
    """How well a layer's direction classifies completions, by leave-one-out cross-validation."""

    layer: int
    accuracy: float
    """The fraction of completions on the correct side of the midpoint between the class means."""
    separation: float
    """The distance between the class means along the direction, in standard deviations."""
    length: float
    """The L2 norm of the direction."""


@dataclass(frozen=True)
class SteeringEffect:
    layer: int
    index: int
    """Always 0: a layer has one direction."""
    effect: float
    """The mean score decrease when the direction is subtracted from every output of the layer."""
    standard_error: float | None
    flip_rate: float
    kl_mean: float


@dataclass(frozen=True)
class DirectionFindings:
    model: str
    score: Estimate
    calibration_position_count: int = field(metadata=json_key("ordinary_positions"))
    sites: tuple[SteeringEffect, ...]
    """The layers at which steering was measured, by descending effect."""
    layers: tuple[Separation, ...]
    examples: tuple[str, ...]
    """The digest of each prompt."""

    __repr__ = format_result_repr

    @property
    def control_vector_layer(self) -> int:
        """The measured layer with the largest effect, except layer 0, which llama.cpp lacks."""
        return next((effect.layer for effect in self.sites if effect.layer), 1)


def find_direction(
    source: Source,
    examples: PromptSource,
    *,
    top: int = 5,
    text: str | None = None,
    style: ChatStyle = DEFAULT_STYLE,
    progress: Progress = ignore_progress,
) -> tuple[Directions, DirectionFindings]:
    """Compute each layer's direction from the negative completions to the positive ones.

    Args:
        source: A safetensors or MLX model: a path, a hub id or an open checkpoint.
        examples: At least two prompts, each with a `positive` and a `negative` completion: a list
            of dicts or of `Prompt`s, or the `Path` of a prompt file.
        top: The number of layers at which to measure steering. The gradient selects them.
        text: The calibration text for flips and KL divergence. None uses the built-in text.
        style: How the chat template is applied to the prompts.
        progress: Called with a stage name, the completed count and the total.

    Returns:
        The directions, and each layer's separation with the measured steering effects.

    Raises:
        FinecutError: If the model is a GGUF file or produces non-finite values, an argument is
            out of range, or the examples are invalid or fewer than two.
    """
    check_integer("top", top, minimum=1)
    model, prompts = open_model(source), to_prompts(examples)
    tokenizer = load_search_tokenizer(model)
    tokenized = tokenize_examples(tokenizer, prompts, style)
    windows = build_calibration_windows(tokenizer, text)
    if len(tokenized) < 2:
        raise FinecutError(
            "A direction requires at least two examples, so that one can be held out; "
            f"got {len(tokenized)}. Give a few dozen."
        )
    with closing(load_mlx_engine(model)) as engine:
        means = _compute_completion_means(engine, tokenized, progress)
        vectors = (means[:, :, 0] - means[:, :, 1]).mean(axis=1)
        search = ComponentSearch(engine, tokenized, progress)
        predicted_effects = np.zeros(len(vectors))
        for layer, _, _, gradient in search.iterate_gradients("layer"):
            predicted_effects[layer] += gradient.sum(axis=0) @ vectors[layer]
        top_layers = np.argsort(-predicted_effects, kind="stable")[:top].tolist()
        interventions = [_build_subtraction(layer, vectors[layer]) for layer in top_layers]
        scores, effects = search.compute_ablation_effects(interventions)
        side_effects = measure_side_effects(engine, windows, interventions, progress)
    steering_effects = (
        SteeringEffect(layer, 0, effect.mean, effect.standard_error, **vars(side_effect))
        for layer, effect, side_effect in zip(
            top_layers, map(Estimate.from_samples, effects), side_effects, strict=True
        )
    )
    return Directions(model.name, vectors), DirectionFindings(
        model=model.name,
        score=Estimate.from_samples(scores),
        calibration_position_count=sum(map(len, windows)),
        sites=tuple(sorted(steering_effects, key=lambda steering: -steering.effect)),
        layers=tuple(_measure_separation(layer, means[layer]) for layer in range(len(means))),
        examples=tuple(map(hash_example, prompts)),
    )


def _compute_completion_means(
    engine: MlxEngine, examples: Sequence[ContrastiveExample], progress: Progress
) -> Floats:
    """Average each layer's output over each completion: `[layers, examples, 2, hidden_size]`."""
    completion_means = []
    for batch in batch_examples(examples):
        pairs = list_completion_pairs(batch)
        cache = ActivationCache(engine, [prompt + completion for prompt, completion in pairs])
        outputs = np.stack([to_numpy(state[0]) for state in cache.states[1:]])
        for path, (prompt, _) in zip(cache.paths, pairs, strict=True):
            completion_means.append(outputs[:, path[len(prompt) :]].mean(axis=1))
        progress("Collecting activations", len(completion_means) // 2, len(examples))
    means = np.stack(completion_means, axis=1)
    if not np.isfinite(means).all():
        raise build_non_finite_error(engine.model.name)
    return means.reshape(len(means), len(examples), 2, -1)


def _measure_separation(layer: int, means: Floats) -> Separation:
    """Cross-validate by leaving each example out. `means` is `[examples, 2, hidden_size]`."""
    samples = means.astype(np.float64)
    class_means = (samples.sum(axis=0) - samples) / (len(samples) - 1)
    directions = class_means[:, 0] - class_means[:, 1]
    directions /= np.linalg.norm(directions, axis=1, keepdims=True).clip(1e-20)
    projections = np.vecdot(samples - class_means.mean(axis=1, keepdims=True), directions[:, None])
    distance = (projections[:, 0] - projections[:, 1]).mean()
    pooled_std = np.sqrt(projections.var(axis=0, ddof=1).mean())
    return Separation(
        layer,
        accuracy=float((projections * [1, -1] > 0).mean()),
        separation=float(distance / max(pooled_std, 1e-6 * abs(distance), 1e-20)),
        length=float(np.linalg.norm((samples[:, 0] - samples[:, 1]).mean(axis=0))),
    )


def _build_subtraction(layer: int, vector: Floats) -> Intervention:
    return layer, {"layer": lambda output: output - mx.array(vector).astype(output.dtype)}
