"""The model components that `find` ranks and `edit` changes: sublayers, heads and neurons."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from finecut.formats.architectures import Role, check_layer_index
from finecut.formats.errors import FinecutError
from finecut.formats.layout.mapping import Layout, Weight
from finecut.formats.patch.steps import ManifestRecord
from finecut.formats.support.formatting import format_list

ComponentKind = Literal["attention", "mlp", "head", "neuron"]
ComponentIndex = Annotated[int, Field(ge=0, lt=1 << 24)]
ComponentGroups = dict[tuple[int, ComponentKind], list[int]]
"""The head or neuron indices by layer and kind. The list is empty for a whole sublayer."""


class Component(ManifestRecord):
    """A layer's whole attention or MLP, or one head or neuron in it. Indices start at 0."""

    kind: ComponentKind
    layer: ComponentIndex
    index: ComponentIndex | None = None

    @model_validator(mode="after")
    def _validate_index(self) -> Self:
        if (self.index is None) != (self.kind in ("attention", "mlp")):
            raise ValueError(
                "index must be set for a head or a neuron and unset for a sublayer, "
                f"got kind {self.kind!r} and index {self.index}"
            )
        return self

    def __str__(self) -> str:
        """Format the component in the syntax of `--at`."""
        suffix = {"attention": "attn", "mlp": "mlp"}.get(self.kind, self.index)
        return f"{self.layer}.{suffix}"


def _get_sublayer(kind: ComponentKind) -> ComponentKind:
    return "attention" if kind in ("attention", "head") else "mlp"


def group_components(components: Iterable[Component]) -> ComponentGroups:
    groups: ComponentGroups = {}
    for component in sorted(components, key=lambda item: (item.layer, item.kind, item.index)):
        indices = groups.setdefault((component.layer, component.kind), [])
        indices += [] if component.index is None else [component.index]
    return groups


def has_overlap(components: Sequence[Component]) -> bool:
    """Return whether a component is listed twice, or together with its enclosing sublayer."""
    groups = group_components(components)
    return len(set(components)) < len(components) or any(
        kind != _get_sublayer(kind) and (layer, _get_sublayer(kind)) in groups
        for layer, kind in groups
    )


def format_components(components: Sequence[Component]) -> str:
    """Format `components` for use in a sentence, such as `heads 8.6, 9.1`."""
    labels_by_noun: dict[str, list[str]] = {}
    for component in components:
        noun = "sublayer" if component.index is None else component.kind
        labels_by_noun.setdefault(noun, []).append(str(component))
    return " and ".join(
        f"{noun}{'s' * (len(labels) > 1)} {format_list(labels)}"
        for noun, labels in labels_by_noun.items()
    )


def count_components(layout: Layout, layer: int, kind: ComponentKind) -> int:
    """Return the number of heads or neurons in `layer`, or 1 if `kind` is a sublayer."""
    check_layer_index(layout.model, layer)
    if kind != "neuron":
        return layout.count_heads(layer) if kind == "head" else 1
    if neuron_count := layout.count_neurons(layer):
        return neuron_count
    raise FinecutError(
        f"Layer {layer} of {layout.model.name} is a mixture of experts, and finecut does not "
        f"support neurons inside experts. Use its heads, or its whole MLP as {layer}.mlp."
    )


def check_components(layout: Layout, components: Iterable[Component]) -> None:
    """Raise FinecutError, with the valid range, if the model lacks one of `components`."""
    for (layer, kind), indices in group_components(components).items():
        component_count = count_components(layout, layer, kind)
        if (max_index := max(indices, default=0)) >= component_count:
            raise FinecutError(
                f"Layer {layer} of {layout.model.name} has no {kind} {max_index}. "
                f"Choose a {kind} from 0 to {component_count - 1}."
            )


def list_output_projections(layout: Layout, layer: int, kind: ComponentKind) -> list[Weight]:
    """Return the output projection of a component's sublayer, or that of each expert."""
    if _get_sublayer(kind) == "attention":
        return [layout.get_attention_output(layer)]
    projections = (
        weight
        for weight in layout.slices
        if (weight.role, weight.layer, weight.bias) == (Role.DOWN, layer, False)
    )
    return sorted(projections, key=lambda weight: weight.expert or 0) or [Weight(Role.DOWN, layer)]


def find_output_norm(layout: Layout, layer: int, kind: ComponentKind) -> Weight | None:
    """Return the norm between a component's output and the residual stream, as in Gemma."""
    is_attention = _get_sublayer(kind) == "attention"
    norm = Weight(Role.POST_ATTENTION_NORM if is_attention else Role.POST_MLP_NORM, layer)
    return norm if norm in layout else None


def get_hidden_size(layout: Layout) -> int:
    return layout[layout.get_attention_output(0)].shape[0]
