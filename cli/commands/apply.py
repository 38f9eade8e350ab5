"""`finecut apply`."""

from typing import Annotated

from typer import Argument, Option

from finecut.cli.groups import app
from finecut.cli.options import ForceOption, JsonOption, OutputOption
from finecut.cli.terminal import (
    print_lines,
    print_numbered_item,
    print_omitted_files,
    show_progress,
)
from finecut.formats.support.formatting import format_size, pluralize
lazy from finecut.formats.io.reports import write_report
lazy from finecut.formats.manifest.history import read_history
lazy from finecut.formats.opening import open_model
lazy from finecut.formats.outputs.claims import claim_outputs
lazy from finecut.formats.outputs.file import REPORT
lazy from finecut.formats.outputs.model import ModelOutput
lazy from finecut.surgery.apply import apply


@app.command("apply")
def run_apply(
    target: Annotated[
        str, Argument(metavar="TARGET", help="The original model, in any format or quantization.")
    ],
    edits: Annotated[
        str, Option("--from", metavar="EDITED", help="An edited model, or its manifest.")
    ],
    output: OutputOption,
    force: ForceOption = False,
    json: JsonOption = None,
) -> None:
    """Replay a model's edits on another copy of its original, such as a GGUF."""
    checkpoint = open_model(target)
    outputs = ModelOutput(output, checkpoint, force), REPORT.declare(json)
    _, history_inputs = read_history(edits)
    with claim_outputs(*outputs, inputs=[checkpoint, *history_inputs]):
        with show_progress() as progress:
            result = apply(checkpoint, edits, output, force=force, progress=progress)
        write_report(json, "apply", result)
    print_lines(
        f"Wrote {result.output}: {result.target} with {pluralize(len(result.edits), 'edit')}."
    )
    for number, steps in enumerate(result.edits, result.skipped_edits + 1):
        print_numbered_item(number, steps)
    if result.skipped_edits:
        print_lines(f"The target already had the first {pluralize(result.skipped_edits, 'edit')}.")
    if result.added_bytes:
        print_lines(f"The weights grow by {format_size(result.added_bytes)}.")
    print_omitted_files(result.omitted_files)
