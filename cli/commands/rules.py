"""`finecut rules fit` and `finecut rules examples`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from finecut.cli.groups import add_subgroup
from finecut.cli.options import (
    JsonOption,
    MaxTokensOption,
    ModelArgument,
    RawOption,
    ThinkingOption,
)
from finecut.cli.terminal import print_lines, print_table, show_progress
from finecut.formats.support.formatting import pluralize
lazy from finecut.formats.io.reports import write_report
lazy from finecut.formats.opening import open_model
lazy from finecut.formats.outputs.claims import claim_outputs
lazy from finecut.formats.outputs.directory import DirectoryOutput
lazy from finecut.formats.outputs.file import FITTED_RULES, REPORT
lazy from finecut.recipes.examples import copy_examples
lazy from finecut.recipes.fitted import load_rules
lazy from finecut.recipes.fitting import fit_rules
lazy from finecut.runtime.prompts.prompt import read_prompts
lazy from finecut.runtime.tokenization.chat_template import ChatStyle

rules_group = add_subgroup("rules", "Prepare decoding-time steering rules for `generate --rules`.")


@rules_group.command("fit")
def run_fit(
    model: ModelArgument,
    rules: Annotated[Path, Argument(metavar="RULES", help="The rule file.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FITTED", help="The fitted rule file to write.")
    ],
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="Train the probes on these prompts' completions.")
    ] = None,
    max_tokens: MaxTokensOption = 128,
    raw: RawOption = False,
    thinking: ThinkingOption = None,
    json: JsonOption = None,
) -> None:
    """Fit a rule file's linear probes and prompt classifiers to a model."""
    rule_file, prompt_list = load_rules(rules), read_prompts(prompts) if prompts else []
    checkpoint = open_model(model)
    inputs = checkpoint, prompts, *rule_file.inputs
    with claim_outputs(FITTED_RULES.declare(output), REPORT.declare(json), inputs=inputs):
        with show_progress() as progress:
            result = fit_rules(
                checkpoint,
                rule_file,
                prompt_list,
                output,
                max_tokens=max_tokens,
                style=ChatStyle(raw, thinking),
                progress=progress,
            )
        write_report(json, "rules fit", result)
    print_lines(
        f"Fitted {pluralize(len(result.inputs), 'input')} on {result.model}, and wrote {output}."
    )
    header = "input", "line", "positives", "negatives", "held-out precision", "held-out recall"
    rows = [
        (
            probe.name,
            probe.line,
            probe.positives,
            probe.negatives,
            f"{probe.precision:.1%}",
            f"{probe.recall:.1%}",
        )
        for probe in result.inputs
    ]
    print_table(header, rows)


@rules_group.command("examples")
def write_examples(
    directory: Annotated[Path, Argument(metavar="DIRECTORY", help="The directory to create.")],
    json: JsonOption = None,
) -> None:
    """Copy the bundled example rule files and their prompts into a directory."""
    with claim_outputs(DirectoryOutput(directory), REPORT.declare(json)):
        result = copy_examples(directory)
        write_report(json, "rules examples", result)
    file_count = pluralize(len(result.rules), "rule file")
    print_lines(f"Wrote {file_count} and their prompts to {directory}.")
    print_table(("file", "description"), list(result.rules.items()))
