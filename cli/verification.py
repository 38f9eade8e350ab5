"""Print a verification, for `audit verify` and for the `--verify` option of other commands."""

from pathlib import Path
from typing import NoReturn

from typer import Exit

from finecut.cli.differences import print_differences, print_non_finite
from finecut.cli.terminal import print_lines, print_numbered_item, show_progress
from finecut.formats.support.formatting import pluralize
lazy from finecut.audit.verify.verification import Verification, verify
lazy from finecut.formats.checkpoint import Checkpoint


def verify_and_exit(original: Checkpoint, output: Path) -> NoReturn:
    """Verify the model at `output`, print the result, and exit with code 1 if it failed."""
    print_lines("")
    with show_progress() as progress:
        result = verify(original, output, progress=progress)
    print_verification(result)
    raise Exit(0 if result.passed else 1)


def print_verification(result: Verification) -> None:
    print_lines(_format_verdict(result))
    is_exact_match = result.passed and result.compared == "bytes"
    for edit in result.edits:
        status = edit.status.capitalize()
        if edit.fraction is not None:
            status += f": {edit.fraction:.0%} ± {edit.margin:.0%} of the edit is present"
        lines = [*edit.steps] if is_exact_match else [f"{status}.", *edit.steps]
        if edit.note:
            lines.append(edit.note)
        print_numbered_item(edit.number, lines)
    if result.edits and (result.tensors or result.findings):
        print_lines("", "Not explained by the manifest:")
    print_differences(result.tensors, result.findings)
    print_non_finite(result.non_finite, result.findings)
    if result.sensitivity:
        print_lines("", str(result.sensitivity))


def _format_verdict(result: Verification) -> str:
    received, original = result.received, result.original
    if not result.passed:
        return f"Failed: {received} is not {original} with the declared edits and nothing else."
    edit_count = pluralize(len(result.edits), "declared edit")
    precision = (
        "byte for byte" if result.compared == "bytes" else "within the precision of its encoding"
    )
    return f"Verified: {received} is {original} with {edit_count}, {precision}."
