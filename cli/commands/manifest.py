"""`finecut manifest show` and `finecut manifest card`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from finecut.cli.groups import add_subgroup
from finecut.cli.options import JsonOption, ModelArgument
from finecut.cli.terminal import print_lines, print_numbered_item
from finecut.formats.support.formatting import format_list, pluralize
lazy from finecut.formats.io.reports import write_report
lazy from finecut.formats.manifest.explanation import explain_manifest
lazy from finecut.formats.manifest.history import read_history
lazy from finecut.formats.manifest.model_card import CardOutput, get_card_path, write_card
lazy from finecut.formats.opening import open_model
lazy from finecut.formats.outputs.claims import claim_outputs
lazy from finecut.formats.outputs.file import REPORT

manifest_group = add_subgroup("manifest", "Show a model's manifest, or add it to the model card.")


@manifest_group.command("show")
def show_manifest(
    model: Annotated[str, Argument(metavar="MODEL", help="An edited model, or its manifest file.")],
    json: JsonOption = None,
) -> None:
    """Describe the edits that a manifest declares."""
    with claim_outputs(REPORT.declare(json), inputs=read_history(model)[1] if json else ()):
        result = explain_manifest(model)
        write_report(json, "manifest show", result)
    edit_count = pluralize(len(result.edits), "edit")
    revision = f" at revision {result.revision}" if result.revision else ""
    print_lines(f"The manifest declares {edit_count} of {result.original}{revision}.")
    for edit in result.edits:
        changes = f"In the {edit.container} model, it changed {format_list(edit.modified_entries)}."
        print_lines("")
        print_numbered_item(edit.number, [*edit.sentences, changes])
    print_lines("", "This is the publisher's claim. `finecut audit verify` checks it.")


@manifest_group.command("card")
def update_card(
    model: ModelArgument,
    reports: Annotated[
        list[Path],
        Option(
            "--report", metavar="FILE", help="A --json report to take metrics from. Repeatable."
        ),
    ] = [],
    base_model: Annotated[
        str | None,
        Option(metavar="ID", help="The original's hub id, if a local copy of it was edited."),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="The card. Default: the model's README.md."),
    ] = None,
    json: JsonOption = None,
) -> None:
    """Write or update the model card's section on the edits."""
    checkpoint = open_model(model, weights=False)
    outputs = CardOutput(output, checkpoint), REPORT.declare(json)
    with claim_outputs(*outputs, inputs=[checkpoint, *reports]):
        result = write_card(checkpoint, reports, output=output, base_model=base_model)
        write_report(json, "manifest card", result)
    action = "Updated" if result.refreshed else "Wrote"
    print_lines(f"{action} the section on the edits in {output or get_card_path(checkpoint)}.")
