"""`finecut audit events`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from finecut.cli.groups import audit_group
from finecut.cli.options import JsonOption, ModelArgument
from finecut.cli.terminal import format_token, print_lines, print_table, show_progress
from finecut.formats.support.formatting import format_list, pluralize
lazy from finecut.audit.events.comparison import EventsAudit, audit_events
lazy from finecut.formats.io.reports import write_report
lazy from finecut.formats.opening import open_model
lazy from finecut.formats.outputs.claims import claim_outputs
lazy from finecut.formats.outputs.file import REPORT

_MAX_INSERTION_LENGTH = 40


@audit_group.command("events")
def run_events_audit(
    model: ModelArgument,
    outputs: Annotated[
        Path, Argument(metavar="OUTPUTS", help="The JSON Lines file that `generate -o` wrote.")
    ],
    json: JsonOption = None,
) -> None:
    """Check that the model reproduces each output, up to its first recorded rule event."""
    checkpoint = open_model(model)
    with claim_outputs(REPORT.declare(json), inputs=[checkpoint, outputs]):
        with show_progress() as progress:
            result = audit_events(checkpoint, outputs, progress=progress)
        write_report(json, "audit events", result)
    _print_events_audit(result)
    raise Exit(0 if result.passed else 1)


def _print_events_audit(result: EventsAudit) -> None:
    total = pluralize(len(result.outputs), "output")
    failures = [(output.line, output.problem) for output in result.outputs if output.problem]
    if failures:
        print_lines(f"Failed: {result.model} does not reproduce {len(failures):,} of {total}.")
    elif result.passed:
        print_lines(f"Passed: {result.model} reproduces {total}, each up to its first event.")
    else:
        print_lines("Failed: no token precedes an event, so nothing could be checked.")
    fully_checked_count = sum(output.first_event is None for output in result.outputs)
    print_lines(
        f"Checked {result.checked:,} of {pluralize(result.tokens, 'token')} "
        f"({result.checked_fraction:.1%}), including {pluralize(fully_checked_count, 'output')} "
        f"in full. Engine: {result.engine}."
    )
    if result.insertions:
        insertions = [
            f"{format_token(text[:_MAX_INSERTION_LENGTH])} ({count:,})"
            for text, count in result.insertions.items()
        ]
        print_lines(f"Inserted by rules, not generated: {format_list(insertions)}.")
    if failures and result.recorded_models != (result.model,):
        print_lines(f"The file records that it is from {format_list(result.recorded_models)}.")
    print_table(("line", "problem"), failures)
