"""`finecut audit measure`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from finecut.cli.groups import audit_group
from finecut.cli.options import (
    JsonOption,
    MaxTokensOption,
    OriginalArgument,
    RawOption,
    ThinkingOption,
)
from finecut.cli.ranks import run_on_ranks
from finecut.cli.terminal import format_token, print_lines, print_table, show_progress
from finecut.formats.errors import FinecutError
lazy from finecut.audit.measure.comparison import Text, measure
lazy from finecut.audit.measure.report import Limits, ModelComparison
lazy from finecut.formats.io.html_page import write_page
lazy from finecut.formats.io.reports import write_report
lazy from finecut.formats.io.text_file import read_text
lazy from finecut.formats.manifest.schema import load_manifest
lazy from finecut.formats.opening import open_model
lazy from finecut.formats.outputs.claims import claim_outputs
lazy from finecut.formats.outputs.file import PAGE, REPORT
lazy from finecut.runtime.prompts.prompt import Prompt, read_prompts
lazy from finecut.runtime.tokenization.chat_template import ChatStyle

_MAX_FLIP_ROWS = 5
_MAX_CHOICE_ROWS = 10
_MAX_EXCERPT_LENGTH = 40


@audit_group.command("measure")
def run_measure(
    original: OriginalArgument,
    received: Annotated[
        list[str], Argument(metavar="RECEIVED", help="One or more models to compare with it.")
    ],
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="The prompts to measure on. Default: built-in.")
    ] = None,
    text: Annotated[
        Path | None, Option(metavar="FILE", help="Score every next token of this text instead.")
    ] = None,
    context: Annotated[
        int | None, Option(metavar="N", help="With --text: tokens per window. Default: 512.")
    ] = None,
    score_from: Annotated[
        int, Option(metavar="N", help="With --text: skip each window's first N predictions.")
    ] = 0,
    max_tokens: MaxTokensOption = 64,
    raw: RawOption = False,
    thinking: ThinkingOption = None,
    manifest: Annotated[
        Path | None, Option(metavar="FILE", help="Use this manifest instead of RECEIVED's own.")
    ] = None,
    max_flip_rate: Annotated[
        float | None,
        Option(metavar="FRACTION", help="Fail above this top-1 flip rate; 0.02 is 2%."),
    ] = None,
    max_collateral_rate: Annotated[
        float | None,
        Option(
            metavar="FRACTION", help="Fail above this flip rate, excluding a ban's intended flips."
        ),
    ] = None,
    max_kl: Annotated[float | None, Option(metavar="NATS", help="Fail above this mean KL.")] = None,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Write an HTML report with each flip in context.")
    ] = None,
    json: JsonOption = None,
) -> None:
    """Measure the KL divergence, and how often the top-1 token changes (the flip rate)."""
    with ExitStack() as claims:
        with run_on_ranks() as ranks:
            dataset = _read_dataset(prompts, text, context, score_from)
            checkpoints = [open_model(source) for source in (original, *received)]
            if ranks.rank == 0:
                outputs = REPORT.declare(json), PAGE.declare(html)
                inputs = *checkpoints, prompts, text, manifest
                claims.enter_context(claim_outputs(*outputs, inputs=inputs))
            with show_progress() as progress:
                result = measure(
                    *checkpoints,
                    on=dataset,
                    max_tokens=max_tokens,
                    style=ChatStyle(raw, thinking),
                    manifest=load_manifest(manifest) if manifest else None,
                    limits=Limits(max_flip_rate, max_kl, max_collateral_rate),
                    progress=progress,
                    ranks=ranks,
                )
        write_report(json, "audit measure", result)
        if html:
            write_page(html, result.render_html())
    for index, comparison in enumerate(result.received):
        if index:
            print_lines("")
        print_lines(*result.format_summary(comparison), *comparison.failures, *comparison.notes)
        _print_flips(comparison)
        _print_changed_choices(comparison)
    raise Exit(0 if result.passed else 1)


def _read_dataset(
    prompts_path: Path | None, text_path: Path | None, context: int | None, score_from: int
) -> list[Prompt] | Text | None:
    """Return the `on` argument of `measure` that these options select."""
    if prompts_path and text_path:
        raise FinecutError("Give --prompts or --text, not both.")
    if not text_path:
        if context or score_from:
            raise FinecutError("--context and --score-from apply only to a text. Add --text FILE.")
        return read_prompts(prompts_path) if prompts_path else None
    text = Text(read_text(text_path), Text.context if context is None else context, score_from)
    if not text.text.strip():
        raise FinecutError(f"{text_path} is empty. Give --text a file that contains text.")
    return text


def _print_flips(comparison: ModelComparison) -> None:
    if comparison.flips:
        bucket_rows = [
            (
                f"{bucket.low:.0%} to {bucket.high:.0%}",
                f"{bucket.positions:,}",
                f"{bucket.flips:,}",
                f"{bucket.rate:.1%}",
            )
            for bucket in comparison.probability_bands
            if bucket.positions
        ]
        print_table(("original top-1 probability", "positions", "flips", "flip rate"), bucket_rows)
    flip_rows = [
        (
            flip.context[-_MAX_EXCERPT_LENGTH:],
            f"{format_token(flip.original)} {flip.original_probability:.0%}",
            f"{format_token(flip.received)} {flip.received_probability:.0%}",
            f"{flip.kl:.2f}" + (" (intended)" if flip.intended else ""),
        )
        for flip in comparison.worst_flips[:_MAX_FLIP_ROWS]
    ]
    print_table(("worst flips: context", "original", "received", "KL"), flip_rows)


def _print_changed_choices(comparison: ModelComparison) -> None:
    if comparison.choices:
        rows = [
            (transition, change.prompt[:_MAX_EXCERPT_LENGTH], change.original, change.received)
            for transition, change in comparison.choices.list_changes()
        ]
        print_table(("changed choice", "prompt", "original", "received"), rows, _MAX_CHOICE_ROWS)
