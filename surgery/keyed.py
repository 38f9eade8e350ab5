"""`edit keyed`: a rank-one edit that adds a direction on target inputs, and on no others.

The key is a ridge regression on one layer's neuron activations, with the label 1 on the target
inputs and 0 on calibration inputs.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from finecut.formats.architectures import Role
from finecut.formats.errors import FinecutError
from finecut.formats.io.directions import Directions
from finecut.formats.layout.components import count_components, find_output_norm
from finecut.formats.layout.mapping import Layout, Weight, layout_of
from finecut.formats.opening import Source, open_model
from finecut.formats.outputs.claims import claim_outputs
from finecut.formats.outputs.model import ModelOutput
from finecut.formats.patch.component_steps import RankOneStep
from finecut.formats.patch.encoded_blocks import FloatRows
from finecut.formats.patch.patch import Patch
from finecut.formats.quantization.encoding import Floats
from finecut.formats.support.progress import Progress, ignore_progress
from finecut.formats.support.result_repr import format_result_repr
from finecut.runtime.decoding import decode
from finecut.runtime.lm_head import build_non_finite_error
from finecut.runtime.loading import load_mlx_engine
from finecut.runtime.mlx.activation_cache import ActivationCache
from finecut.runtime.mlx.engine import MlxEngine
from finecut.runtime.prompts.prompt import Prompt, PromptSource, to_prompts
from finecut.runtime.tokenization.chat_template import DEFAULT_STYLE, ChatStyle
from finecut.runtime.tokenization.tokenizer import Tokenizer
from finecut.surgery.calibration import build_calibration_windows, load_calibration_prompts
from finecut.surgery.edit import EditResult, check_gain, get_layer_direction, write_edit
from finecut.surgery.find.contrastive_examples import ContrastiveExample, batch_examples

_MAX_GENERATED_COMPLETIONS = 32
_MAX_COMPLETION_TOKENS = 16
_MAX_POSITIONS_PER_GROUP = 1536
"""A larger group is subsampled evenly, which bounds the solver's time."""
_RIDGE_STRENGTH = 0.1
_HELD_OUT_INTERVAL = 4
_MIN_RESPONSE_MARGIN = 0.25


@dataclass(frozen=True)
class KeyResponse:
    """The fraction of the scaled direction that the edit adds at held-out positions."""

    on: float
    """The mean on the target inputs."""
    off: float
    """The largest RMS on calibration inputs: within prompts, at their ends, or in completions."""


@dataclass(frozen=True)
class KeyedEditResult(EditResult):
    response: KeyResponse

    __repr__ = format_result_repr


@dataclass(frozen=True, eq=False)
class _ActivationGroup:
    activations: Floats
    """`[positions, neurons]`."""
    is_held_out: NDArray[np.bool_]


def build_keyed_patch(
    source: Source,
    directions: Directions,
    layer: int,
    on: PromptSource,
    gain: float,
    *,
    off: PromptSource = (),
    style: ChatStyle = DEFAULT_STYLE,
    progress: Progress = ignore_progress,
) -> tuple[Patch, KeyResponse]:
    """Fit the patch that `edit_keyed` writes, and measure its key on held-out positions."""
    model, on_prompts, off_prompts = open_model(source), to_prompts(on), to_prompts(off)
    layout = layout_of(model)
    count_components(layout, layer, "neuron")  # Rejects a missing layer or a mixture of experts.
    check_gain(gain, identity_gain=0)
    direction = get_layer_direction(layout, directions, layer)
    off_prompts = _add_calibration_prompts(on_prompts, off_prompts)
    with closing(load_mlx_engine(model)) as engine:
        groups = _collect_groups(engine, layer, on_prompts, off_prompts, style, progress)
    response = _measure_held_out_response(groups)
    if not response.on - response.off >= _MIN_RESPONSE_MARGIN:
        raise FinecutError(
            f"Layer {layer} of {model.name} does not separate the `on` prompts from calibration "
            f"inputs: the held-out response is {response.on:.2f} on them and {response.off:.2f} "
            "elsewhere. Give more prompts that are similar to each other, or choose another layer."
        )
    key = _fit_key([group.activations for group in groups])
    value = _invert_output_norm(layout, layer, gain * direction, groups[0].activations)
    step = RankOneStep(
        layer=layer, key=FloatRows.from_values(key), value=FloatRows.from_values(value)
    )
    return Patch((step,)), response


def edit_keyed(
    source: Source,
    directions: Directions,
    layer: int,
    on: PromptSource,
    gain: float,
    output: Path | str,
    *,
    off: PromptSource = (),
    fit_on: Source | None = None,
    style: ChatStyle = DEFAULT_STYLE,
    force: bool = False,
    progress: Progress = ignore_progress,
) -> KeyedEditResult:
    """Write a copy of a model with a rank-one edit of one layer's MLP, and its manifest.

    The edit adds `gain` times the layer's direction at the last token of prompts like those in
    `on`, and throughout their completions.

    Args:
        source: The model: a path, a hub id or an open checkpoint.
        directions: Directions from `find_direction`.
        layer: The index of the layer whose MLP adds the direction.
        on: At least four distinct prompts on which the edit must be active: a list of strings,
            dicts or `Prompt`s, or the `Path` of a prompt file.
        gain: The multiple of the direction to add. A negative value subtracts it.
        output: The directory or GGUF file to write.
        off: Prompts on which the edit must be inactive, besides the built-in calibration prompts.
        fit_on: The safetensors or MLX copy of `source` to fit the key on. Required for a GGUF file.
        style: How the chat template is applied to the prompts.
        force: Replace `output` if it exists.
        progress: Called with a stage name, the completed count and the total.

    Returns:
        A description of the edit, the changed tensor regions, and the key's held-out response.

    Raises:
        FinecutError: If an argument is invalid, `fit_on` is missing or is a different model, the
            layer does not separate `on` from the calibration inputs, or `output` cannot be written.
    """
    model, output = open_model(source), Path(output)
    fit_model = open_model(fit_on) if fit_on else model
    input_files = [path for path in (on, off) if isinstance(path, Path)]
    with claim_outputs(ModelOutput(output, model, force), inputs=[model, fit_model, *input_files]):
        if fit_model.format == "gguf":
            raise FinecutError(
                f"{fit_model.name} is a GGUF file, and llama.cpp does not expose neuron "
                "activations. Set `fit_on` to a safetensors or MLX copy of the same model."
            )
        if fit_model is not model:
            _check_same_neurons(layout_of(model), layout_of(fit_model), layer)
        patch, response = build_keyed_patch(
            fit_model, directions, layer, on, gain, off=off, style=style, progress=progress
        )
        result = write_edit(model, patch, output, force, progress)
        return KeyedEditResult(**vars(result), response=response)


def _check_same_neurons(target_layout: Layout, fit_layout: Layout, layer: int) -> None:
    layouts = target_layout, fit_layout
    for layout in layouts:
        count_components(layout, layer, "neuron")
    actual, expected = (layout.read(Weight(Role.DOWN, layer), 0, 64) for layout in layouts)
    # The coarsest quantization has a relative error of 0.5; an unrelated model has one of √2.
    if actual.shape != expected.shape or not (
        np.linalg.norm(actual - expected) < 0.8 * np.linalg.norm(expected)
    ):
        raise FinecutError(
            f"{fit_layout.model.name} and {target_layout.model.name} have different neurons in "
            f"layer {layer}. Set `fit_on` to the model that the latter was converted from."
        )


def _add_calibration_prompts(on: Sequence[Prompt], off: Sequence[Prompt]) -> list[Prompt]:
    """Validate both prompt sets, and extend `off` with the built-in prompts not in `on`."""
    on_messages = {prompt.messages for prompt in on}
    if len(on_messages) < _HELD_OUT_INTERVAL:
        raise FinecutError(
            f"`on` must contain at least {_HELD_OUT_INTERVAL} distinct prompts, got "
            f"{len(on_messages)}. Give a dozen or more."
        )
    if duplicate := next((prompt for prompt in off if prompt.messages in on_messages), None):
        raise FinecutError(f"{duplicate.location} is in both `on` and `off`. Remove it from one.")
    builtin_prompts = load_calibration_prompts()
    return [*off, *(prompt for prompt in builtin_prompts if prompt.messages not in on_messages)]


def _collect_groups(
    engine: MlxEngine,
    layer: int,
    on: Sequence[Prompt],
    off: Sequence[Prompt],
    style: ChatStyle,
    progress: Progress,
) -> list[_ActivationGroup]:
    """Return the group of positions with the label 1, and then the three with the label 0."""
    tokenizer = engine.tokenizer
    on_examples = [_tokenize_prompt(tokenizer, prompt, style) for prompt in on]
    off_examples = [_tokenize_prompt(tokenizer, prompt, style) for prompt in off]
    # The key must also be inactive during generation.
    off_examples = _generate_completions(engine, off_examples, progress)
    off_examples += [
        ContrastiveExample(tuple(window), (), ())
        for window in build_calibration_windows(tokenizer, None)
    ]
    _, *on_segments = _collect_activations(engine, layer, on_examples, progress)
    on_group = _build_group(list(map(np.concatenate, zip(*on_segments, strict=True))))
    off_segments = _collect_activations(engine, layer, off_examples, progress)
    return [on_group, *map(_build_group, off_segments)]


def _tokenize_prompt(tokenizer: Tokenizer, prompt: Prompt, style: ChatStyle) -> ContrastiveExample:
    """Store the completion, if any, as `positive`, so that `batch_examples` can batch it."""
    text = prompt.completion
    return ContrastiveExample(
        tuple(tokenizer.encode_prompt(prompt, style, 0 if text else _MAX_COMPLETION_TOKENS)),
        tuple(tokenizer.encode_completion(prompt, text, style)) if text else (),
        (),
    )


def _generate_completions(
    engine: MlxEngine, examples: Sequence[ContrastiveExample], progress: Progress
) -> list[ContrastiveExample]:
    """Add a greedy completion to the first examples that have none."""
    prompts = [example.prompt for example in examples if not example.positive]
    prompts = prompts[:_MAX_GENERATED_COMPLETIONS]
    completions = decode(engine, prompts, _MAX_COMPLETION_TOKENS, progress=progress)
    generated = {
        prompt: completion.tokens_without_eos
        for prompt, completion in zip(prompts, completions, strict=True)
    }
    return [
        ContrastiveExample(
            example.prompt, example.positive or generated.get(example.prompt, ()), ()
        )
        for example in examples
    ]


def _collect_activations(
    engine: MlxEngine, layer: int, examples: Sequence[ContrastiveExample], progress: Progress
) -> tuple[list[Floats], ...]:
    """Return each example's neuron activations before, at and after its prompt's last token."""
    segments: tuple[list[Floats], ...] = ([], [], [])
    for batch in batch_examples(examples):
        cache = ActivationCache(engine, [example.prompt + example.positive for example in batch])
        activations = cache.compute_activations(layer, "neuron")
        if not np.isfinite(activations).all():
            raise build_non_finite_error(engine.model.name)
        visited_nodes = np.array([], np.int64)  # A shared prefix is counted once in each batch.
        for path, example in zip(cache.paths, batch, strict=True):
            prefix, *rest = np.split(path, [len(example.prompt) - 1, len(example.prompt)])
            segment_nodes = np.setdiff1d(prefix, visited_nodes), *rest
            for segment, nodes in zip(segments, segment_nodes, strict=True):
                segment.append(activations[nodes])
            visited_nodes = np.union1d(visited_nodes, prefix)
        progress("Collecting activations", len(segments[0]), len(examples))
    return segments


def _build_group(activations_by_example: Sequence[Floats]) -> _ActivationGroup:
    lengths = list(map(len, activations_by_example))
    example_indices = np.repeat(np.arange(len(lengths)), lengths)
    is_held_out = example_indices % _HELD_OUT_INTERVAL == _HELD_OUT_INTERVAL - 1
    position_count = len(example_indices)
    sample_size = min(position_count, _MAX_POSITIONS_PER_GROUP)
    sample = np.linspace(0, position_count, sample_size, endpoint=False).astype(int)
    return _ActivationGroup(np.concatenate(activations_by_example)[sample], is_held_out[sample])


def _measure_held_out_response(groups: Sequence[_ActivationGroup]) -> KeyResponse:
    key = _fit_key([group.activations[~group.is_held_out] for group in groups])
    on_responses, *off_groups = (group.activations[group.is_held_out] @ key for group in groups)
    # A pooled RMS would let the many easy positions mask leakage at the prompts' last tokens.
    leakage = max(
        np.sqrt(np.square(responses).mean()) for responses in off_groups if len(responses)
    )
    return KeyResponse(float(on_responses.mean()), float(leakage))


def _fit_key(groups: Sequence[Floats]) -> Floats:
    """Fit a key whose response averages 1 on the first group, and is near 0 on the others."""
    activations = np.concatenate(groups)
    # Solve the dual problem, whose size is the position count and not the neuron count.
    gram = (activations @ activations.T).astype(np.float64)
    gram[np.diag_indices_from(gram)] += _RIDGE_STRENGTH * np.median(gram.diagonal()) + 1e-12
    labels = np.arange(len(activations)) < len(groups[0])
    key: Floats = np.linalg.solve(gram, labels) @ activations
    return (key / ((groups[0] @ key).mean() or 1)).astype(np.float32)


def _invert_output_norm(layout: Layout, layer: int, value: Floats, activations: Floats) -> Floats:
    """Return the MLP output that the norm after it, if any, maps to approximately `value`."""
    if (norm := find_output_norm(layout, layer, "neuron")) is None:
        return value
    output_rms = np.sqrt(np.square(activations @ layout.read(Weight(Role.DOWN, layer)).T).mean())
    gains = layout.read(norm)[:, 0]
    result: Floats = output_rms * value * gains / (gains**2 + 0.01 * np.median(gains**2) + 1e-12)
    return result
