"""`finecut edit layer | head | neuron | keyed`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from finecut.cli.groups import add_subgroup
from finecut.cli.options import (
    ForceOption,
    JsonOption,
    ModelArgument,
    OutputOption,
    RawOption,
    ThinkingOption,
    VerifyOption,
)
from finecut.cli.terminal import (
    print_lines,
    print_omitted_files,
    print_table,
    show_progress,
)
from finecut.formats.errors import FinecutError
from finecut.formats.support.formatting import pluralize
from finecut.formats.support.progress import Progress
lazy from finecut.cli.verification import verify_and_exit
lazy from finecut.edit_evaluation import EditEvaluation, evaluate_edit, validate_evaluation_inputs
lazy from finecut.formats.checkpoint import Checkpoint
lazy from finecut.formats.io.directions import load_directions
lazy from finecut.formats.io.reports import serialize_result, write_report
lazy from finecut.formats.io.text_file import read_text
lazy from finecut.formats.opening import open_model
lazy from finecut.formats.outputs.claims import Input, claim_outputs
lazy from finecut.formats.outputs.file import REPORT
lazy from finecut.formats.outputs.model import ModelOutput
lazy from finecut.formats.tensors.ranges import format_ranges
lazy from finecut.runtime.prompts.prompt import read_prompts
lazy from finecut.runtime.tokenization.chat_template import ChatStyle
lazy from finecut.surgery.edit import EditResult, Level, edit, parse_sites
lazy from finecut.surgery.find.contrastive_examples import hash_example
lazy from finecut.surgery.find.report import read_top_components
lazy from finecut.surgery.keyed import KeyedEditResult, edit_keyed

edit_group = add_subgroup("edit", "Scale layers, heads and neurons, or make a rank-one edit.")

HeldOutDataOption = Annotated[
    Path | None,
    Option(metavar="FILE", help="Held-out examples: measure the score change, flip rate and KL."),
]
EvaluationTextOption = Annotated[
    Path | None,
    Option(metavar="FILE", help="With --data: the text to measure flip rate and KL on."),
]


@dataclass(frozen=True)
class _SharedEditOptions:
    model: str
    output: Path
    data: Path | None
    text: Path | None
    raw: bool
    thinking: bool | None
    verify: bool
    force: bool
    json: Path | None

    @property
    def style(self) -> ChatStyle:
        return ChatStyle(self.raw, self.thinking)


def _add_scale_command(level: Level, summary: str) -> None:
    @edit_group.command(level, help=summary)
    def run_scale_edit(
        model: ModelArgument,
        output: OutputOption,
        gain: Annotated[
            float, Option(metavar="G", help="The scale factor; 0 ablates the component.")
        ],
        at: Annotated[
            list[str], Option(metavar="COMPONENT", help="A component to scale. Repeatable.")
        ] = [],
        report: Annotated[
            Path | None,
            Option("--from", metavar="FILE", help="Scale the components of a `find` report."),
        ] = None,
        top: Annotated[
            int | None, Option(metavar="N", help="With --from: only the top N components.")
        ] = None,
        max_kl: Annotated[
            float | None,
            Option(metavar="NATS", help="With --from: skip components with a higher mean KL."),
        ] = None,
        along: Annotated[
            Path | None,
            Option(
                metavar="FILE",
                help="Scale only the output's projection onto a direction from `find direction`. "
                "With --gain 0, this is directional ablation.",
            ),
        ] = None,
        data: HeldOutDataOption = None,
        text: EvaluationTextOption = None,
        raw: RawOption = False,
        thinking: ThinkingOption = None,
        verify: VerifyOption = False,
        force: ForceOption = False,
        json: JsonOption = None,
    ) -> None:
        options = _SharedEditOptions(model, output, data, text, raw, thinking, verify, force, json)
        components, seen_digests = parse_sites(level, at), frozenset[str]()
        if report:
            selected = read_top_components(report, level, top, max_kl)
            components, seen_digests = components + selected.components, selected.seen
        elif top or max_kl is not None:
            raise FinecutError("--top and --max-kl filter a `find` report. Add --from FILE.")
        directions = load_directions(along) if along else None

        def write_edit(checkpoint: Checkpoint, progress: Progress) -> EditResult:
            return edit(
                checkpoint,
                components,
                gain,
                output,
                along=directions,
                force=force,
                progress=progress,
            )

        _run_edit(f"edit {level}", options, write_edit, [report, along], seen_digests)


_add_scale_command("layer", "Scale a layer's attention (8.attn), its MLP (8.mlp) or both (8).")
_add_scale_command("head", "Scale attention heads: 8.6 is head 6 of layer 8, counted from 0.")
_add_scale_command("neuron", "Scale MLP neurons: 8.6 is neuron 6 of layer 8, counted from 0.")


@edit_group.command("keyed")
def run_keyed_edit(
    model: ModelArgument,
    output: OutputOption,
    direction: Annotated[
        Path, Option(metavar="FILE", help="The steering vectors that `find direction` wrote.")
    ],
    layer: Annotated[int, Option(metavar="N", help="The layer whose MLP adds the direction.")],
    on: Annotated[
        Path, Option(metavar="FILE", help="Target prompts: examples that must activate the edit.")
    ],
    off: Annotated[
        Path | None,
        Option(metavar="FILE", help="Negative prompts, which must not, besides the built-in ones."),
    ] = None,
    gain: Annotated[
        float, Option(metavar="G", help="The multiple of the direction to add; may be negative.")
    ] = 1,
    fit_on: Annotated[
        str | None,
        Option(metavar="MODEL", help="For a GGUF: its safetensors or MLX copy, to fit the key on."),
    ] = None,
    data: HeldOutDataOption = None,
    text: EvaluationTextOption = None,
    raw: RawOption = False,
    thinking: ThinkingOption = None,
    verify: VerifyOption = False,
    force: ForceOption = False,
    json: JsonOption = None,
) -> None:
    """Make a rank-one edit that adds a direction only on inputs similar to the target prompts."""
    options = _SharedEditOptions(model, output, data, text, raw, thinking, verify, force, json)
    target_prompts, negative_prompts = read_prompts(on), read_prompts(off) if off else []
    directions = load_directions(direction)
    fit_checkpoint = open_model(fit_on) if fit_on else None

    def write_edit(checkpoint: Checkpoint, progress: Progress) -> KeyedEditResult:
        return edit_keyed(
            checkpoint,
            directions,
            layer,
            target_prompts,
            gain,
            output,
            off=negative_prompts,
            fit_on=fit_checkpoint,
            style=options.style,
            force=force,
            progress=progress,
        )

    inputs = direction, on, off, fit_checkpoint
    seen_digests = set(map(hash_example, target_prompts))
    _run_edit("edit keyed", options, write_edit, inputs, seen_digests, _print_key_response)


def _run_edit[Result: EditResult](
    report_kind: str,
    options: _SharedEditOptions,
    write_edit: Callable[[Checkpoint, Progress], Result],
    other_inputs: Sequence[Input],
    seen_digests: Collection[str],
    print_details: Callable[[Result], None] | None = None,
) -> None:
    """Call `write_edit`, then evaluate, report and verify its output as `options` request."""
    if options.text and not options.data:
        raise FinecutError("--text is only used to evaluate the edit. Add --data FILE.")
    examples = read_prompts(options.data, ("positive", "negative")) if options.data else []
    text = read_text(options.text) if options.text else None
    checkpoint = open_model(options.model)
    if examples:  # Invalid evaluation inputs must fail before the model is written.
        validate_evaluation_inputs(checkpoint, examples, text=text, style=options.style)

    outputs = ModelOutput(options.output, checkpoint, options.force), REPORT.declare(options.json)
    with claim_outputs(*outputs, inputs=[checkpoint, options.data, options.text, *other_inputs]):
        with show_progress() as progress:
            result = write_edit(checkpoint, progress)
        print_lines(f"Wrote {result.output}. {result.description}")
        if print_details:
            print_details(result)
        _print_changed_tensors(result)
        report = serialize_result(result)
        if examples:
            with show_progress() as progress:
                evaluation = evaluate_edit(
                    checkpoint,
                    options.output,
                    examples,
                    text=text,
                    seen=seen_digests,
                    style=options.style,
                    progress=progress,
                )
            _print_evaluation(evaluation)
            report |= serialize_result(evaluation)
        write_report(options.json, report_kind, report)
        if options.verify:
            verify_and_exit(checkpoint, options.output)


def _print_key_response(result: KeyedEditResult) -> None:
    print_lines(
        f"At held-out positions, it adds {result.response.on:.0%} of that vector on target "
        f"prompts and {result.response.off:.0%} on other inputs."
    )


def _print_changed_tensors(result: EditResult) -> None:
    rows = [
        (
            tensor.name,
            format_ranges(tensor.rows) if tensor.rows else "all",
            format_ranges(tensor.columns) if tensor.columns else "all",
        )
        for tensor in result.tensors
    ]
    print_table(("tensor", "rows", "columns"), rows, limit=10)
    print_omitted_files(result.omitted_files)


def _print_evaluation(evaluation: EditEvaluation) -> None:
    score = evaluation.score
    example_count = pluralize(score.examples, "held-out example" if score.held_out else "example")
    change = score.change.describe()
    print_lines(
        "",
        f"On {example_count}, the score changes from {score.before.mean:+.2f} to "
        f"{score.after.mean:+.2f} ({change}).",
        f"The positive completion is more likely in {score.preferred_before:.0%} of them before "
        f"the edit, and in {score.preferred_after:.0%} after.",
    )
    if not score.held_out:
        print_lines("None is held out, so the effect on new examples may be smaller.")
    elif score.seen:
        print_lines(f"Excluded {pluralize(score.seen, 'example')} that the edit was derived from.")
    print_lines(
        f"On {pluralize(evaluation.positions, 'position')} of general text, the top-1 flip rate "
        f"is {evaluation.flip_rate:.2%} and the mean KL is {evaluation.kl_mean:.4f}."
    )
