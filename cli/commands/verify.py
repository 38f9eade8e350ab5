"""`finecut audit verify`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from finecut.cli.groups import audit_group
from finecut.cli.options import (
    JsonOption,
    MaxTokensOption,
    OriginalArgument,
    RawOption,
    ReceivedArgument,
    ThinkingOption,
)
from finecut.cli.terminal import print_lines, print_table, show_progress
from finecut.cli.verification import print_verification
from finecut.formats.support.formatting import pluralize
lazy from finecut.audit.promises import Guarantee, RunVerification, verify_by_running
lazy from finecut.audit.verify.verification import verify
lazy from finecut.formats.io.reports import write_report
lazy from finecut.formats.opening import open_model
lazy from finecut.formats.outputs.claims import claim_outputs
lazy from finecut.formats.outputs.file import REPORT
lazy from finecut.runtime.prompts.prompt import read_prompts
lazy from finecut.runtime.tokenization.chat_template import ChatStyle


@audit_group.command("verify")
def run_verify(
    original: OriginalArgument,
    received: ReceivedArgument,
    manifest: Annotated[
        Path | None, Option(metavar="FILE", help="Use this manifest instead of RECEIVED's own.")
    ] = None,
    prompts: Annotated[
        Path | None,
        Option(metavar="FILE", help="Also run both models, and check the edit's guarantees."),
    ] = None,
    max_tokens: MaxTokensOption = 64,
    raw: RawOption = False,
    thinking: ThinkingOption = None,
    json: JsonOption = None,
) -> None:
    """Check that a model is its original with the declared edits, and nothing else."""
    checkpoints = open_model(original), open_model(received)
    with claim_outputs(REPORT.declare(json), inputs=[*checkpoints, manifest, prompts]):
        if prompts:
            with show_progress() as progress:
                run_result = verify_by_running(
                    *checkpoints,
                    read_prompts(prompts),
                    manifest=manifest,
                    max_tokens=max_tokens,
                    style=ChatStyle(raw, thinking),
                    progress=progress,
                )
            write_report(json, "audit verify", run_result)
            _print_guarantees(run_result)
            raise Exit(0 if run_result.passed else 1)
        with show_progress() as progress:
            result = verify(*checkpoints, manifest=manifest, progress=progress)
        write_report(json, "audit verify", result)
    print_verification(result)
    raise Exit(0 if result.passed else 1)


def _print_guarantees(result: RunVerification) -> None:
    if result.passed or result.tensors or result.findings or not result.edits:
        print_verification(result)
    else:
        print_lines(
            f"Failed: {result.received} has the declared bytes, but a guarantee check did not pass."
        )
    header = f"guarantee, on {pluralize(result.prompts, 'prompt')}", "positions", "result"
    rows = [
        (guarantee.statement, f"{guarantee.positions:,}", _format_outcome(guarantee))
        for guarantee in result.guarantees
    ]
    print_table(header, rows)
    if result.skipped_prompts:
        skipped_count = pluralize(len(result.skipped_prompts), "prompt")
        print_lines("", f"Skipped {skipped_count} with a token whose input embedding is edited.")


def _format_outcome(guarantee: Guarantee) -> str:
    if not guarantee.violations:
        return "passed" if guarantee.passed else "nothing to check"
    violation = guarantee.violations[0]
    return (
        f"violated on {pluralize(len(guarantee.violations), 'prompt')}, first on prompt "
        f"{violation.prompt + 1} at token {violation.position + 1}"
    )
