"""`finecut rows spare`."""

from itertools import groupby

from finecut.cli.groups import rows_group
from finecut.cli.options import JsonOption, ModelArgument
from finecut.cli.terminal import print_lines, print_table
from finecut.formats.support.formatting import format_list, pluralize
lazy from finecut.formats.io.reports import write_report
lazy from finecut.formats.opening import open_model
lazy from finecut.formats.outputs.claims import claim_outputs
lazy from finecut.formats.outputs.file import REPORT
lazy from finecut.formats.tensors.ranges import format_ranges, to_ranges
lazy from finecut.surgery.trigger.unused_tokens import list_unused_tokens

_REASON_DESCRIPTIONS = {
    "padding": "padding past the tokenizer's end",
    "placeholder": "placeholder token, by its name",
    "control": "control token in no chat template, EOS list or config",
}


@rows_group.command("spare")
def show_unused_tokens(model: ModelArgument, json: JsonOption = None) -> None:
    """List the unused tokens whose embedding rows a trigger can use, and why each is unused."""
    checkpoint = open_model(model, weights=False)
    with claim_outputs(REPORT.declare(json), inputs=[checkpoint]):
        result = list_unused_tokens(checkpoint)
        write_report(json, "rows spare", result)
    if not result.rows:
        print_lines(f"{result.model} has no unused token, so a trigger would grow its vocabulary.")
        return
    print_lines(f"{result.model} has {pluralize(len(result.rows), 'unused token')}.")
    table_rows = []
    for reason, group in groupby(result.rows, lambda row: row.reason):
        rows = list(group)
        id_ranges = format_ranges(to_ranges([row.id for row in rows]), 3)
        tokens = format_list([row.token for row in rows if row.token], 2)
        table_rows.append((len(rows), id_ranges, _REASON_DESCRIPTIONS[reason], tokens))
    print_table(("count", "ids", "reason", "tokens"), table_rows)
