"""`finecut generate`."""

from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from finecut.cli.groups import app
from finecut.cli.options import (
    JsonOption,
    MaxTokensOption,
    ModelArgument,
    RawOption,
    ThinkingOption,
)
from finecut.cli.ranks import run_on_ranks
from finecut.cli.terminal import print_lines, show_progress
from finecut.formats.errors import FinecutError
from finecut.formats.support.formatting import escape_unprintable, pluralize
lazy from finecut.formats.io.reports import write_report
lazy from finecut.formats.opening import open_model
lazy from finecut.formats.outputs.claims import claim_outputs
lazy from finecut.formats.outputs.file import COMPLETIONS, REPORT, FileOutput
lazy from finecut.recipes.fitted import load_rules
lazy from finecut.recipes.generation import generate_with_rules
lazy from finecut.runtime.generation import Generation, Settings, generate
lazy from finecut.runtime.prompts.prompt import Prompt, read_prompts
lazy from finecut.runtime.sampling import Sampling
lazy from finecut.runtime.tokenization.chat_template import ChatStyle


@app.command("generate")
def run_generate(
    model: ModelArgument,
    prompt: Annotated[
        str | None, Option(metavar="TEXT", help="One prompt. Its completion is streamed.")
    ] = None,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="One prompt per line, or JSON, CSV or TSV.")
    ] = None,
    rules: Annotated[
        Path | None,
        Option(metavar="FILE", help="Steer decoding with a rule file, or a `rules fit` output."),
    ] = None,
    max_tokens: MaxTokensOption = 256,
    temperature: Annotated[
        float, Option(metavar="T", help="The sampling temperature; 0 is greedy.")
    ] = 0.0,
    top_k: Annotated[int, Option(metavar="K", help="Sample from the K most likely tokens.")] = 0,
    top_p: Annotated[
        float, Option(metavar="P", help="Nucleus sampling, with cumulative probability P.")
    ] = 1.0,
    seed: Annotated[int, Option(metavar="N", help="The random seed for sampling.")] = 0,
    raw: RawOption = False,
    thinking: ThinkingOption = None,
    batch: Annotated[
        int | None,
        Option(metavar="N", help="The batch size. Default: 16, or 1 for a single prompt."),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Write the completions as JSON Lines."),
    ] = None,
    json: JsonOption = None,
) -> None:
    """Generate completions for prompts."""
    with ExitStack() as claims:
        with run_on_ranks() as ranks:
            if (prompt is None) == (prompts is None):
                raise FinecutError("Give either --prompt TEXT or --prompts FILE.")
            prompt_list = read_prompts(prompts) if prompts else [Prompt.from_text(prompt or "")]
            sampling = Sampling(temperature, top_k, top_p, seed)
            settings = Settings(max_tokens, sampling, ChatStyle(raw, thinking), batch)
            rule_file = load_rules(rules) if rules else None
            if rule_file:
                rule_file.check_fitted()
            checkpoint = open_model(model)
            if ranks.rank == 0:
                outputs = COMPLETIONS.declare(output), REPORT.declare(json)
                inputs = checkpoint, prompts, *(rule_file.inputs if rule_file else ())
                claims.enter_context(claim_outputs(*outputs, inputs=inputs))
            generate_completions = (
                partial(generate_with_rules, checkpoint, rule_file)
                if rule_file
                else partial(generate, checkpoint)
            )
            is_streamed = len(prompt_list) == 1
            if is_streamed:
                result = generate_completions(
                    prompt_list, settings, stream=_print_text, ranks=ranks
                )
            else:
                with show_progress() as progress:
                    result = generate_completions(
                        prompt_list, settings, progress=progress, ranks=ranks
                    )
        if is_streamed:
            _print_text("\n\n")
        elif not output:
            for completion in result.outputs:
                _print_text(f"> {completion.messages[-1].content}\n{completion.text}\n\n")
        if output:
            FileOutput(output, COMPLETIONS).write(result.json_lines())
        write_report(json, "generate", result)
    _print_summary(result)
    if rule_file:
        _print_rule_events(result)


def _print_text(text: str) -> None:
    print(escape_unprintable(text, keep="\n\t"), end="", flush=True)


def _print_summary(result: Generation) -> None:
    token_count = sum(len(output.tokens) for output in result.outputs)
    truncated_count = sum(output.finish == "length" for output in result.outputs)
    truncation = f"; {truncated_count:,} stopped at --max-tokens" if truncated_count else ""
    print_lines(
        f"Generated {pluralize(len(result.outputs), 'completion')} with "
        f"{pluralize(token_count, 'token')}{truncation}.",
        f"Engine: {result.engine}. Repeated 4-grams: {result.repeated_fraction:.1%}. "
        f"Mean surprisal: {result.mean_surprisal:.2f} nats.",
    )


def _print_rule_events(result: Generation) -> None:
    kind_counts = Counter(event["kind"] for output in result.outputs for event in output.events)
    if kind_counts:
        steered_count = sum(bool(output.events) for output in result.outputs)
        totals = ", ".join(f"{count:,} {kind}" for kind, count in sorted(kind_counts.items()))
        print_lines(f"Rules fired in {pluralize(steered_count, 'completion')}: {totals}.")
    else:
        print_lines("No rule fired.")
    if blocked_count := sum(output.finish == "hook" for output in result.outputs):
        print_lines(f"{pluralize(blocked_count, 'completion')} ended with no allowed token left.")
