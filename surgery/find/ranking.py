"""`find layers | heads | neurons`: rank components by their ablation effect on a behaviour."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from finecut.formats.architectures import Role, check_layer_index, get_layer_count
from finecut.formats.errors import FinecutError
from finecut.formats.io.html_page import embed_page, render_page
from finecut.formats.io.reports import json_key
from finecut.formats.layout.components import Component, count_components, find_output_norm
from finecut.formats.layout.mapping import Weight, layout_of
from finecut.formats.opening import Source, open_model
from finecut.formats.support.parameters import check_integer
from finecut.formats.support.progress import Progress, ignore_progress
from finecut.formats.support.result_repr import format_result_repr
from finecut.runtime.loading import load_mlx_engine
from finecut.runtime.prompts.prompt import PromptSource, to_prompts
from finecut.runtime.tokenization.chat_template import DEFAULT_STYLE, ChatStyle
from finecut.surgery.calibration import build_calibration_windows
from finecut.surgery.edit import Level
from finecut.surgery.find.ablation import SideEffects, measure_side_effects
from finecut.surgery.find.attribution import (
    Attribution,
    ComponentSearch,
    count_opposing_components,
    load_search_tokenizer,
)
from finecut.surgery.find.contrastive_examples import Estimate, hash_example, tokenize_examples

_PROMOTED_TOKEN_COUNT = 5


@dataclass(frozen=True)
class RankedComponent:
    """A component, and what was measured with it zero-ablated."""

    layer: int
    index: int | str
    """A head or neuron index, or `attn` or `mlp`. `parse_sites` accepts `LAYER.INDEX`."""
    effect: float
    """The ablation effect: the mean decrease in the score, in nats."""
    standard_error: float | None
    flip_rate: float
    """The fraction of calibration positions at which the top token changes."""
    kl_mean: float
    """The mean KL divergence on the calibration text, in nats."""
    promoted_tokens: tuple[str, ...] | None = field(default=None, metadata=json_key("writes"))
    """For a neuron, the tokens whose logits it raises most, ignoring later layers (logit lens)."""


@dataclass(frozen=True)
class FindResult:
    """The ranking that `find` returns. A notebook displays it as its HTML report."""

    model: str
    level: Level
    score: Estimate
    """The baseline score, log p(positive) - log p(negative)."""
    component_count: int = field(metadata=json_key("screened"))
    """The number of components in the searched layers."""
    ablated_count: int = field(metadata=json_key("zeroed"))
    """The number of components that were ablated."""
    calibration_position_count: int = field(metadata=json_key("ordinary_positions"))
    """The number of tokens in the calibration text."""
    sites: tuple[RankedComponent, ...]
    """Components with a positive ablation effect, by descending effect."""
    opposing: tuple[RankedComponent, ...]
    """Components with a negative ablation effect, by descending magnitude."""
    controls: tuple[RankedComponent, ...]
    """A uniform random sample of the searched components."""
    effects: tuple[tuple[float | None, ...], ...] | None
    """Ablation effects by layer, and then by head or sublayer; None for neurons. An entry is None
    if its component was not ablated, and a layer that was not searched is empty."""
    examples: tuple[str, ...]
    """The digest of each prompt."""

    __repr__ = format_result_repr

    @property
    def summary(self) -> str:
        """The verdict in one sentence."""
        score = self.score.describe()
        if not self.sites:
            return f"No {self.level} that was zeroed lowers the score of {score}."
        best = self.sites[0]
        name = f"{self.level} {best.layer}.{best.index}"
        return f"Ablating {name} lowers the score by {best.effect:.2f}, from {score}."

    def render_html(self) -> str:
        """Return the report as one self-contained HTML page."""
        return render_page("finecut.surgery", "find.html.jinja", result=self, verdict=self.summary)

    def _repr_html_(self) -> str:
        return embed_page(self.render_html())


@dataclass(frozen=True, eq=False)
class Ranking:
    scores: np.ndarray
    effects: dict[int, Estimate]
    """The effect of each ablated component by its `ComponentCatalogue` index, largest first."""
    attribution: Attribution | None


class ComponentCatalogue(Sequence[Component]):
    """The components of one level in layer order, created on access: there may be millions."""

    def __init__(self, source: Source, level: Level, layers: range | None = None) -> None:
        model = open_model(source)
        layout, layer_count = layout_of(model), get_layer_count(model)
        self.layers = range(layer_count) if layers is None else layers
        if not self.layers or self.layers.start < 0 or self.layers.step < 0:
            raise FinecutError(f"layers must be a non-empty ascending range from 0, got {layers}.")
        check_layer_index(model, self.layers[-1])
        counts = [0] * layer_count
        for layer in self.layers:
            counts[layer] = 2 if level == "layer" else count_components(layout, layer, level)
        self.level, self.layer_offsets = level, np.cumsum([0, *counts]).tolist()

    def __len__(self) -> int:
        return int(self.layer_offsets[-1])

    def __getitem__(self, index: int) -> Component:  # type: ignore[override]
        if not 0 <= index < len(self):
            raise IndexError(index)
        layer = int(np.searchsorted(self.layer_offsets, index, "right")) - 1
        index_in_layer = index - self.layer_offsets[layer]
        if self.level == "layer":
            return Component(kind="mlp" if index_in_layer else "attention", layer=layer)
        return Component(kind=self.level, layer=layer, index=index_in_layer)


def rank_components(
    search: ComponentSearch,
    catalogue: ComponentCatalogue,
    top: int,
    exhaustive: bool = False,
    control_indices: Sequence[int] = (),
) -> Ranking:
    """Ablate the controls and the candidates from attribution patching, and sort them by effect.

    With `exhaustive`, or for sublayers, which are few, every component is a candidate.
    """
    attribution = None
    if catalogue.level != "layer" and not exhaustive:
        attribution = search.compute_attribution(catalogue.level, catalogue.layers)
    candidates = attribution.select_candidates(top) if attribution else range(len(catalogue))
    indices = sorted({*candidates, *control_indices})
    scores, effects = search.compute_ablation_effects(
        [search.build_ablation(catalogue[index]) for index in indices]
    )
    estimates = zip(indices, map(Estimate.from_samples, effects), strict=True)
    return Ranking(scores, dict(sorted(estimates, key=lambda pair: -pair[1].mean)), attribution)


def find(
    source: Source,
    level: Level,
    examples: PromptSource,
    *,
    top: int = 10,
    layers: range | None = None,
    controls: int = 4,
    exhaustive: bool = False,
    text: str | None = None,
    style: ChatStyle = DEFAULT_STYLE,
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> FindResult:
    """Rank a model's sublayers, heads or neurons by their ablation effect on a behaviour.

    Attribution patching selects the candidates. Every reported effect is then measured by zero
    ablation, as the decrease in log p(positive) - log p(negative).

    Args:
        source: A safetensors or MLX model: a path, a hub id or an open checkpoint.
        level: `layer`, `head` or `neuron`.
        examples: Prompts, each with a `positive` and a `negative` completion: a list of dicts or
            of `Prompt`s, or the `Path` of a prompt file.
        top: The maximum number of components with a positive effect to report.
        layers: The layers to search. None searches all.
        controls: The number of random components to measure for comparison.
        exhaustive: Ablate every head, without attribution patching. Not available for neurons.
        text: The calibration text for flips and KL divergence. None uses the built-in text.
        style: How the chat template is applied to the prompts.
        seed: The random seed for the controls.
        progress: Called with a stage name, the completed count and the total.

    Returns:
        The top, opposing and control components, each with its effect and side effects.

    Raises:
        FinecutError: If the model is a GGUF file or produces non-finite values, an argument is
            out of range, or the examples are empty or invalid.
    """
    check_integer("top", top, minimum=1)
    check_integer("controls", controls, minimum=0)
    check_integer("seed", seed, minimum=0)
    model, prompts = open_model(source), to_prompts(examples)
    catalogue = ComponentCatalogue(model, level, layers)
    if exhaustive and level == "neuron":
        raise FinecutError(
            f"`exhaustive` is not available for neurons: {len(catalogue):,} are too many to ablate "
            "one at a time. Increase `top` instead."
        )
    tokenizer = load_search_tokenizer(model)
    tokenized = tokenize_examples(tokenizer, prompts, style)
    windows = build_calibration_windows(tokenizer, text)
    control_indices = np.random.default_rng(seed).permutation(len(catalogue))[:controls].tolist()
    with closing(load_mlx_engine(model)) as engine:
        search = ComponentSearch(engine, tokenized, progress)
        ranking = rank_components(search, catalogue, top, exhaustive, control_indices)
        effects = ranking.effects
        top_indices = [index for index in effects if effects[index].mean > 0][:top]
        negative_indices = [index for index in reversed(effects) if effects[index].mean < 0]
        opposing_indices = negative_indices[: count_opposing_components(top)]
        reported_indices = sorted({*top_indices, *opposing_indices, *control_indices})
        ablations = [search.build_ablation(catalogue[index]) for index in reported_indices]
        side_effects = measure_side_effects(engine, windows, ablations, progress)
        reported = {
            index: _build_ranked_component(search, catalogue[index], index, ranking, side_effect)
            for index, side_effect in zip(reported_indices, side_effects, strict=True)
        }
    return FindResult(
        model=model.name,
        level=level,
        score=Estimate.from_samples(ranking.scores),
        component_count=len(catalogue),
        ablated_count=len(effects),
        calibration_position_count=sum(map(len, windows)),
        sites=tuple(reported[index] for index in top_indices),
        opposing=tuple(reported[index] for index in opposing_indices),
        controls=tuple(reported[index] for index in control_indices),
        effects=None if level == "neuron" else _group_effects_by_layer(catalogue, effects),
        examples=tuple(map(hash_example, prompts)),
    )


def _build_ranked_component(
    search: ComponentSearch,
    component: Component,
    catalogue_index: int,
    ranking: Ranking,
    side_effects: SideEffects,
) -> RankedComponent:
    effect, promoted_tokens = ranking.effects[catalogue_index], None
    if ranking.attribution and component.kind == "neuron":
        sign = ranking.attribution.activation_signs[catalogue_index]
        promoted_tokens = _find_promoted_tokens(search, component, sign)
    return RankedComponent(
        layer=component.layer,
        index=str(component).partition(".")[2] if component.index is None else component.index,
        effect=effect.mean,
        standard_error=effect.standard_error,
        flip_rate=side_effects.flip_rate,
        kl_mean=side_effects.kl_mean,
        promoted_tokens=promoted_tokens,
    )


def _group_effects_by_layer(
    catalogue: ComponentCatalogue, effects: dict[int, Estimate]
) -> tuple[tuple[float | None, ...], ...]:
    return tuple(
        tuple(effects[index].mean if index in effects else None for index in range(start, stop))
        for start, stop in pairwise(catalogue.layer_offsets)
    )


def _find_promoted_tokens(search: ComponentSearch, neuron: Component, sign: int) -> tuple[str, ...]:
    layout, engine, final_norm = search.layout, search.engine, Weight(Role.FINAL_NORM)
    vector = sign * layout.read(Weight(Role.DOWN, neuron.layer))[:, neuron.index]
    if output_norm := find_output_norm(layout, neuron.layer, "neuron"):
        vector *= layout.read(output_norm)[:, 0]
    if final_norm._replace(bias=True) in layout:  # A LayerNorm, which subtracts the mean.
        vector -= vector.mean()
    vector = (vector * layout.read(final_norm)[:, 0]).astype(np.float32)
    logits = engine.head.matrix.forward(vector[None])[0, : len(engine.model.vocabulary)]
    token_ids = np.argsort(-logits, kind="stable")[:_PROMOTED_TOKEN_COUNT]
    return tuple(engine.tokenizer.decode([token_id]) for token_id in token_ids)
