"""`finecut audit diff`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from finecut.cli.differences import print_differences, print_non_finite
from finecut.cli.groups import audit_group
from finecut.cli.options import JsonOption, OriginalArgument, ReceivedArgument
from finecut.cli.terminal import print_lines, show_progress
lazy from finecut.audit.diff.comparison import DiffResult, diff
lazy from finecut.formats.io.html_page import write_page
lazy from finecut.formats.io.reports import write_report
lazy from finecut.formats.opening import open_model
lazy from finecut.formats.outputs.claims import claim_outputs
lazy from finecut.formats.outputs.file import PAGE, REPORT

_MAX_DIFF_LINES = 20
_MAX_DIFF_LINE_LENGTH = 200
_MAX_NOTES = 5


@audit_group.command("diff")
def run_diff(
    original: OriginalArgument,
    received: ReceivedArgument,
    json: JsonOption = None,
    html: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write an HTML report with a heat map of the changes."),
    ] = None,
) -> None:
    """Check whether a model is a converted or quantized copy of the original, and list changes.

    The two models may be in different formats. RECEIVED may also be a LoRA adapter.
    """
    checkpoints = open_model(original), open_model(received)
    with claim_outputs(REPORT.declare(json), PAGE.declare(html), inputs=checkpoints):
        with show_progress() as progress:
            result = diff(*checkpoints, progress=progress)
        write_report(json, "audit diff", result)
        if html:
            write_page(html, result.render_html())
    _print_diff(result)
    raise Exit(0 if result.passed else 1)


def _print_diff(result: DiffResult) -> None:
    print_lines(f"{result.verdict.capitalize()}: {result.summary}")
    print_differences(result.differing, result.findings)
    for finding in result.findings:
        _print_text_diff(finding.text_diff or "")
    if result.verdict != "identical":
        status_counts = Counter(tensor.status.replace("_", " ") for tensor in result.tensors)
        totals = ", ".join(f"{count:,} {status}" for status, count in status_counts.most_common())
        print_lines("", f"Tensors: {totals}.")
    print_non_finite(result.non_finite, result.findings)
    print_lines(*(f"Note: {note}" for note in result.notes[:_MAX_NOTES]))
    if result.sensitivity and result.verdict != "unrelated":
        print_lines(str(result.sensitivity))


def _print_text_diff(text_diff: str) -> None:
    _, *lines = text_diff.split("\n")
    if lines:
        print_lines("")
    for line in lines[:_MAX_DIFF_LINES]:
        print_lines(f"    {line[:_MAX_DIFF_LINE_LENGTH]}")
    if len(lines) > _MAX_DIFF_LINES:
        print_lines("    … --json has the full diff.")
