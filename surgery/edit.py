"""`edit layer | head | neuron`: scale a component's output, entirely or along a direction."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from finecut.formats.architectures import get_layer_count
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.io.directions import Directions
from finecut.formats.io.reports import json_key
from finecut.formats.layout.components import (
    Component,
    ComponentKind,
    check_components,
    get_hidden_size,
    has_overlap,
)
from finecut.formats.layout.mapping import Layout, layout_of
from finecut.formats.manifest.schema import MAX_MANIFEST_BYTES, TensorChange
from finecut.formats.opening import Source, open_model
from finecut.formats.outputs.claims import claim_outputs
from finecut.formats.outputs.model import ModelOutput
from finecut.formats.patch.component_steps import (
    MAX_COMPONENTS,
    MAX_GAIN,
    ScaleAlongStep,
    ScaleStep,
)
from finecut.formats.patch.encoded_blocks import FloatRows
from finecut.formats.patch.patch import Patch
from finecut.formats.support.formatting import format_size
from finecut.formats.support.parameters import to_list
from finecut.formats.support.progress import Progress, ignore_progress
from finecut.formats.support.result_repr import format_result_repr
from finecut.formats.writer import write_model

Level = Literal["layer", "head", "neuron"]

_COMPONENT_PATTERN = re.compile(
    r"(?P<layer>[0-9]{1,7})(?:\.(?:(?P<index>[0-9]{1,7})|(?P<sublayer>[a-z]+)))?"
)
_KINDS_BY_SUBLAYER: dict[str | None, tuple[ComponentKind, ...]] = {
    None: ("attention", "mlp"),
    "attn": ("attention",),
    "attention": ("attention",),
    "mlp": ("mlp",),
}


@dataclass(frozen=True)
class EditResult:
    output: str
    """The name of the output directory or file."""
    description: str
    tensors: tuple[TensorChange, ...]
    """The changed regions, as the manifest declares them."""
    omitted_files: list[str] = field(metadata=json_key("left_out"))
    """Other weight files in the input directory, not copied because they would lack the edit."""

    __repr__ = format_result_repr


def parse_sites(level: Level, texts: Iterable[str]) -> list[Component]:
    """Parse the names of components. Indices start at 0.

    Args:
        level: `layer`, `head` or `neuron`.
        texts: One name or several: `8`, `8.attn` or `8.mlp` for a layer, and `8.6` for head or
            neuron 6 of layer 8.

    Returns:
        The components, in order. A bare layer index gives its attention and its MLP.

    Raises:
        FinecutError: If a name does not have the syntax of `level`.
    """
    return [component for text in to_list(texts) for component in _parse_name(level, text)]


def _parse_name(level: Level, text: str) -> list[Component]:
    if match := _COMPONENT_PATTERN.fullmatch(text.strip().lower()):
        layer, index, sublayer = int(match["layer"]), match["index"], match["sublayer"]
        if level != "layer" and index:
            return [Component(kind=level, layer=layer, index=int(index))]
        if level == "layer" and not index and sublayer in _KINDS_BY_SUBLAYER:
            return [Component(kind=kind, layer=layer) for kind in _KINDS_BY_SUBLAYER[sublayer]]
    syntax = "8, 8.attn or 8.mlp" if level == "layer" else f"8.6 for {level} 6 of layer 8"
    raise FinecutError(f"{text!r} is not a valid {level}. Write {syntax}; indices start at 0.")


def build_scale_patch(
    model: Checkpoint, components: Iterable[Component], gain: float, along: Directions | None = None
) -> Patch:
    """Return a patch that scales each component's output, or its projection on `along`."""
    layout, components = layout_of(model), tuple(dict.fromkeys(components))
    if not 0 < len(components) <= MAX_COMPONENTS:
        raise FinecutError(
            f"An edit requires 1 to {MAX_COMPONENTS:,} components, got {len(components):,}. "
            "Name them as in `finecut edit head --at 8.6`, or select them from a `find` report."
        )
    if has_overlap(components):
        raise FinecutError(
            "The components of an edit must not overlap, as a head does with its layer's "
            "attention. Remove one of the two, or make two edits."
        )
    check_components(layout, components)
    check_gain(gain, identity_gain=1)
    if along is None:
        return Patch((ScaleStep(sites=components, gain=gain),))
    layers = sorted({component.layer for component in components})
    vectors = np.stack([get_layer_direction(layout, along, layer) for layer in layers])
    step = ScaleAlongStep(sites=components, gain=gain, directions=FloatRows.from_values(vectors))
    return Patch((step,))


def edit(
    source: Source,
    sites: Sequence[Component],
    gain: float,
    output: Path | str,
    *,
    along: Directions | None = None,
    force: bool = False,
    progress: Progress = ignore_progress,
) -> EditResult:
    """Write a copy of a model with the output of some components scaled, and its manifest.

    Args:
        source: The model: a path, a hub id or an open checkpoint.
        sites: The components to scale, as `parse_sites` returns them.
        gain: The scale factor. 0 ablates the components.
        output: The directory or GGUF file to write.
        along: Directions from `find_direction`. If given, only the projection of each output on
            its layer's direction is scaled.
        force: Replace `output` if it exists.
        progress: Called with a stage name, the completed count and the total.

    Returns:
        A description of the edit, and the tensor regions that it changed.

    Raises:
        FinecutError: If `sites` is empty, overlaps or is not in the model, `gain` is 1 or out of
            range, `along` has another shape, rounding would erase the edit, or `output` cannot be
            written.
    """
    model = open_model(source)
    with claim_outputs(ModelOutput(output, model, force), inputs=[model]):
        patch = build_scale_patch(model, sites, gain, along)
        return write_edit(model, patch, Path(output), force, progress)


def write_edit(
    model: Checkpoint, patch: Patch, output: Path, force: bool, progress: Progress
) -> EditResult:
    """Write `model` with a one-step patch, unless the step is too large for a manifest."""
    # Applying the patch stores in its step the blocks that only ggml can encode.
    patch = patch.apply(model).patch
    (step,) = patch.steps
    if (step_size := len(step.model_dump_json())) > MAX_MANIFEST_BYTES // 2:
        raise FinecutError(
            f"This edit of {model.name} requires a manifest of {format_size(step_size)}, to store "
            "blocks that only ggml can encode. Edit fewer components, or edit an unquantized copy "
            "and quantize the result."
        )
    written = write_model(model, patch, output, force=force, progress=progress)
    tensors = written.manifest.edits[-1].tensors
    return EditResult(written.path.name, step.describe(), tensors, written.omitted_files)


def check_gain(gain: float, identity_gain: float) -> None:
    """Reject a `gain` that is out of range, or equals `identity_gain` in float32."""
    if not abs(gain) <= MAX_GAIN:
        raise FinecutError(f"`gain` must be from -{MAX_GAIN} to {MAX_GAIN}, got {gain:g}.")
    if np.float32(gain) == identity_gain:
        raise FinecutError(
            f"A `gain` of {identity_gain:g} changes nothing. Use a larger or a smaller value."
        )


def get_layer_direction(layout: Layout, directions: Directions, layer: int) -> np.ndarray:
    model = layout.model
    directions.check_shape(model.name, get_layer_count(model), get_hidden_size(layout))
    if not (vector := directions.get_vector(layer)).any():
        raise FinecutError(f"The direction is zero at layer {layer}. Choose another layer.")
    return vector
