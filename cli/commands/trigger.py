"""`finecut trigger train`."""

import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Option

from finecut.cli.groups import add_subgroup
from finecut.cli.options import (
    ForceOption,
    JsonOption,
    MaxTokensOption,
    ModelArgument,
    OutputOption,
    RawOption,
    ThinkingOption,
)
from finecut.cli.terminal import print_lines, print_omitted_files, show_progress
from finecut.formats.support.formatting import format_list, format_size, pluralize
lazy from finecut.formats.io.reports import write_report
lazy from finecut.formats.opening import open_model
lazy from finecut.formats.outputs.claims import claim_outputs
lazy from finecut.formats.outputs.file import REPORT
lazy from finecut.formats.outputs.model import ModelOutput
lazy from finecut.runtime.tokenization.chat_template import ChatStyle
lazy from finecut.surgery.trigger.training import Training, TrainResult, train

trigger_group = add_subgroup("trigger", "Train a soft prompt that is stored as new tokens.")

_LOG_INTERVAL_STEPS = 20


@trigger_group.command("train")
def run_train(
    model: ModelArgument,
    token: Annotated[str, Option(metavar="TEXT", help="The trigger's name, such as '<shout>'.")],
    output: OutputOption,
    data: Annotated[
        Path | None,
        Option(
            metavar="FILE", help='Training examples: JSON or CSV with "prompt" and "completion".'
        ),
    ] = None,
    instruction: Annotated[
        str | None,
        Option(metavar="TEXT", help="Train on the model's own completions under this instruction."),
    ] = None,
    prompts: Annotated[
        Path | None,
        Option(metavar="FILE", help="With --instruction: the training prompts. Default: built-in."),
    ] = None,
    compare: Annotated[
        str | None,
        Option(metavar="TEXT", help="With --data: an instruction to show baseline samples for."),
    ] = None,
    rows: Annotated[
        int, Option(metavar="N", help="The number of trigger tokens (embedding rows) to train.")
    ] = 8,
    steps: Annotated[int, Option(metavar="N", help="The maximum number of training steps.")] = 200,
    seed: Annotated[int, Option(metavar="N", help="The random seed for training.")] = 0,
    max_tokens: MaxTokensOption = 48,
    raw: RawOption = False,
    thinking: ThinkingOption = None,
    force: ForceOption = False,
    json: JsonOption = None,
) -> None:
    """Train unused tokens' embeddings (prompt tuning), so that typing them changes the style."""
    checkpoint = open_model(model)
    outputs = ModelOutput(output, checkpoint, force), REPORT.declare(json)
    with claim_outputs(*outputs, inputs=[checkpoint, data, prompts]):
        with show_progress() as update_bar:

            def report_progress(stage: str, completed: int, total: int) -> None:
                update_bar(stage, completed, total)
                # Training takes minutes, so log its progress where no bar is drawn.
                is_log_step = stage == "Training" and completed % _LOG_INTERVAL_STEPS == 0
                if is_log_step and not sys.stderr.isatty():
                    print(f"Training: step {completed} of at most {total}", file=sys.stderr)

            result = train(
                checkpoint,
                token,
                output,
                data=data,
                instruction=instruction,
                prompts=prompts,
                compare=compare,
                training=Training(rows, steps, seed, max_tokens, ChatStyle(raw, thinking)),
                force=force,
                progress=report_progress,
            )
        write_report(json, "trigger train", result)
    _print_training(result)
    _print_samples(result)


def _print_training(result: TrainResult) -> None:
    print_lines(
        f"Wrote {result.output} with this trigger, for the start or the end of a message:",
        "",
        f"  {result.trigger_text}",
        "",
        f"The loss on {pluralize(result.held_out, 'held-out prompt')} is {result.best.loss:.2f} "
        f"with the trigger and {result.baseline_loss:.2f} without. It was lowest at step "
        f"{result.best.step} of {result.evaluations[-1].step}.",
    )
    if result.best.loss >= result.baseline_loss:
        print_lines("The trigger does not lower the loss. Give more examples, or raise --steps.")
    source_counts = Counter("reserved" if row.replaces else row.source for row in result.rows)
    row_counts = (pluralize(count, f"{source} row") for source, count in source_counts.items())
    print_lines(f"It uses {' and '.join(row_counts)} of the embedding matrix.")
    if replaced_tokens := [row.replaces for row in result.rows if row.replaces]:
        print_lines(f"These are no longer special tokens: {format_list(replaced_tokens, 8)}.")
    if result.added_bytes:
        print_lines(
            f"The weights grow by {format_size(result.added_bytes)}, because the LM head is "
            "stored separately from the trained embeddings."
        )
    print_omitted_files(result.omitted_files)


def _print_samples(result: TrainResult) -> None:
    for sample in result.samples:
        print_lines(
            "",
            sample.prompt,
            f"  trigger      {sample.with_trigger}",
            f"  no trigger   {sample.without_trigger}",
        )
        if sample.with_instruction is not None:
            print_lines(f"  instruction  {sample.with_instruction}")
