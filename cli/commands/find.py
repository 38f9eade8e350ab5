"""`finecut find layers | heads | neurons | direction`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from finecut.cli.groups import add_subgroup
from finecut.cli.options import JsonOption, ModelArgument, RawOption, ThinkingOption
from finecut.cli.terminal import (
    format_token,
    print_lines,
    print_table,
    show_progress,
)
from finecut.formats.errors import FinecutError
from finecut.formats.support.formatting import pluralize
lazy from finecut.formats.gguf.control_vector import (
    check_control_vector_layers,
    save_control_vector,
)
lazy from finecut.formats.io.directions import save_directions
lazy from finecut.formats.io.html_page import write_page
lazy from finecut.formats.io.reports import write_report
lazy from finecut.formats.io.text_file import read_text
lazy from finecut.formats.opening import open_model
lazy from finecut.formats.outputs.claims import claim_outputs
lazy from finecut.formats.outputs.file import CONTROL_VECTOR, DIRECTIONS, PAGE, REPORT
lazy from finecut.runtime.prompts.prompt import read_prompts
lazy from finecut.runtime.tokenization.chat_template import ChatStyle
lazy from finecut.surgery.direction import DirectionFindings, find_direction
lazy from finecut.surgery.edit import Level
lazy from finecut.surgery.find.contrastive_examples import Estimate
lazy from finecut.surgery.find.ranking import FindResult, RankedComponent, find

find_group = add_subgroup(
    "find", "Find the layers, heads, neurons or direction that cause a behaviour."
)

ContrastiveDataOption = Annotated[
    Path,
    Option(
        metavar="FILE",
        help='Contrastive examples: JSON or CSV with "prompt", "positive" and "negative".',
    ),
]
CalibrationTextOption = Annotated[
    Path | None,
    Option(metavar="FILE", help="Calibration text for flip rate and KL. Default: built-in."),
]

_MAX_EFFECT_DIGIT = 9


def _add_ranking_command(level: Level, summary: str) -> None:
    @find_group.command(f"{level}s", help=summary)
    def run_ranking(
        model: ModelArgument,
        data: ContrastiveDataOption,
        top: Annotated[int, Option(metavar="N", help="The number of components to report.")] = 10,
        layers: Annotated[
            str | None, Option(metavar="A-B", help="Search these layers only, such as 20-29.")
        ] = None,
        controls: Annotated[
            int,
            Option(metavar="N", help="The number of random components to ablate as a baseline."),
        ] = 4,
        seed: Annotated[int, Option(metavar="N", help="The random seed for --controls.")] = 0,
        exhaustive: Annotated[
            bool,
            Option("--exhaustive", help="For heads: ablate all, without attribution patching."),
        ] = False,
        text: CalibrationTextOption = None,
        raw: RawOption = False,
        thinking: ThinkingOption = None,
        html: Annotated[Path | None, Option(metavar="FILE", help="Write an HTML report.")] = None,
        json: JsonOption = None,
    ) -> None:
        examples, checkpoint = read_prompts(data, ("positive", "negative")), open_model(model)
        outputs = REPORT.declare(json), PAGE.declare(html)
        with claim_outputs(*outputs, inputs=[checkpoint, data, text]):
            with show_progress() as progress:
                result = find(
                    checkpoint,
                    level,
                    examples,
                    top=top,
                    layers=_parse_layer_range(layers) if layers else None,
                    controls=controls,
                    exhaustive=exhaustive,
                    text=read_text(text) if text else None,
                    style=ChatStyle(raw, thinking),
                    seed=seed,
                    progress=progress,
                )
            write_report(json, f"find {level}s", result)
            if html:
                write_page(html, result.render_html())
        _print_ranking(result)


_add_ranking_command("layer", "Rank each layer's attention and MLP by zero ablation.")
_add_ranking_command("head", "Rank attention heads by attribution patching, then zero ablation.")
_add_ranking_command("neuron", "Rank MLP neurons by attribution patching, then zero ablation.")


@find_group.command("direction")
def run_find_direction(
    model: ModelArgument,
    data: ContrastiveDataOption,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Write a .npz file for `edit` and rules."),
    ] = None,
    control_vector: Annotated[
        Path | None, Option(metavar="FILE", help="Write a control vector for llama.cpp.")
    ] = None,
    layers: Annotated[
        list[int],
        Option(
            "--layer",
            metavar="N",
            help="A layer of the control vector. Repeatable. Default: the most effective.",
        ),
    ] = [],
    top: Annotated[int, Option(metavar="N", help="The number of layers to test steering at.")] = 5,
    text: CalibrationTextOption = None,
    raw: RawOption = False,
    thinking: ThinkingOption = None,
    json: JsonOption = None,
) -> None:
    """Compute each layer's steering vector, by difference of means (positive minus negative)."""
    examples, checkpoint = read_prompts(data, ("positive", "negative")), open_model(model)
    if layers and not control_vector:
        raise FinecutError("--layer selects the layers of a control vector. Add --control-vector.")
    check_control_vector_layers(checkpoint, layers)
    calibration_text, style = read_text(text) if text else None, ChatStyle(raw, thinking)
    outputs = DIRECTIONS.declare(output), CONTROL_VECTOR.declare(control_vector)
    with claim_outputs(*outputs, REPORT.declare(json), inputs=[checkpoint, data, text]):
        with show_progress() as progress:
            directions, result = find_direction(
                checkpoint, examples, top=top, text=calibration_text, style=style, progress=progress
            )
        if output:
            save_directions(output, directions)
        if control_vector:
            # llama.cpp cannot apply a control vector at layer 0.
            layers = layers or [result.control_vector_layer]
            save_control_vector(control_vector, checkpoint, directions, layers)
        write_report(json, "find direction", result)
    _print_directions(result)
    print_lines(
        "",
        f"Saved the directions to {output}." if output else "Add -o FILE to save the directions.",
    )
    if control_vector:
        layer_list = " and ".join(map(str, sorted(set(layers))))
        print_lines(f"{control_vector} steers at layer {layer_list}.")


def _parse_layer_range(text: str) -> range:
    match = re.fullmatch(r"\s*([0-9]{1,7})\s*(?:[-–]\s*([0-9]{1,7})\s*)?", text)
    if match and (layers := range(int(match[1]), int(match[2] or match[1]) + 1)):
        return layers
    raise FinecutError(
        f"--layers must be a layer index or an ascending range such as 20-29, got {text!r}."
    )


def _print_ranking(result: FindResult) -> None:
    print_lines(
        result.summary,
        f"Ablated {result.ablated_count:,} of {result.component_count:,} components on "
        f"{pluralize(len(result.examples), 'example')}. Flip rate and KL: "
        f"{pluralize(result.calibration_position_count, 'token')} of calibration text.",
    )
    _print_components("promoting", result.sites)
    _print_components("suppressing", result.opposing)
    _print_components("random", result.controls)
    if result.effects:
        _print_effect_map(result.effects, ("attn", "mlp") if result.level == "layer" else ())


def _print_components(title: str, components: Sequence[RankedComponent]) -> None:
    has_tokens = any(component.promoted_tokens for component in components)
    header = title, "ablation effect", "flip rate", "KL", "promoted tokens" if has_tokens else ""
    rows = [
        (
            f"{component.layer}.{component.index}",
            Estimate(component.effect, component.standard_error).describe(),
            f"{component.flip_rate:.1%}",
            f"{component.kl_mean:.4f}",
            " ".join(map(format_token, component.promoted_tokens or ())),
        )
        for component in components
    ]
    print_table(header, rows, limit=40)


def _print_effect_map(
    effects: Sequence[Sequence[float | None]], column_names: Sequence[str]
) -> None:
    """Print each effect as one signed digit. Columns are numbered if `column_names` is empty."""
    max_effect = max(abs(effect or 0) for row in effects for effect in row) or 1
    column_names = column_names or list(map(str, range(max(map(len, effects)))))
    column_width = 1 + max(2, *map(len, column_names))
    print_lines("", "  layer" + "".join(name.rjust(column_width) for name in column_names))
    for layer, row in enumerate(effects):
        if any(effect is not None for effect in row):
            cells = (_format_effect_digit(effect, max_effect) for effect in row)
            print_lines(f"  {layer:5}" + "".join(cell.rjust(column_width) for cell in cells))
    print_lines(
        f"  Scale: {_MAX_EFFECT_DIGIT} = ablation effect of {max_effect:.2f} nats; · = not ablated."
    )


def _format_effect_digit(effect: float | None, max_effect: float) -> str:
    if effect is None:
        return "·"
    digit = round(_MAX_EFFECT_DIGIT * effect / max_effect)
    return f"{digit:+}" if digit else "0"


def _print_directions(result: DirectionFindings) -> None:
    best, score = result.sites[0], result.score.describe()
    accuracy = result.layers[best.layer].accuracy
    print_lines(
        f"Subtracting layer {best.layer}'s direction changes the score by {-best.effect:+.2f}, "
        f"from {score}.",
        f"It classifies {accuracy:.0%} of held-out completions correctly.",
    )
    steering_cells = {
        steering.layer: (
            Estimate(steering.effect, steering.standard_error).describe(),
            f"{steering.flip_rate:.1%}",
        )
        for steering in result.sites
    }
    rows = [
        (
            layer,
            f"{metrics.accuracy:.0%}",
            f"{metrics.separation:.1f}",
            f"{metrics.length:.1f}",
            *steering_cells.get(layer, ("", "")),
        )
        for layer, metrics in enumerate(result.layers)
    ]
    header = "layer", "accuracy", "separation", "norm", "effect", "flip rate"
    print_table(header, rows, limit=len(rows))
