"""`finecut rows list` and `finecut rows ban`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from finecut.cli.groups import rows_group
from finecut.cli.options import ForceOption, JsonOption, ModelArgument, OutputOption, VerifyOption
from finecut.cli.terminal import (
    format_token,
    print_lines,
    print_omitted_files,
    print_table,
    show_progress,
)
from finecut.formats.support.formatting import format_list, format_size, pluralize
lazy from finecut.cli.verification import verify_and_exit
lazy from finecut.formats.io.reports import write_report
lazy from finecut.formats.opening import open_model
lazy from finecut.formats.outputs.claims import claim_outputs
lazy from finecut.formats.outputs.file import REPORT
lazy from finecut.formats.outputs.model import ModelOutput
lazy from finecut.surgery.ban import BanResult, ban
lazy from finecut.surgery.selection.selectors import Selection, Selectors, select

ScriptsOption = Annotated[
    list[str], Option("--script", metavar="NAME", help="Tokens in a Unicode script, such as Han.")
]
KeepCharsetsOption = Annotated[
    list[str],
    Option("--keep-charset", metavar="NAME", help="Exclude this character set from --script."),
]
WordsOption = Annotated[
    list[str],
    Option("--word", metavar="WORD", help="The single-token forms of a word, ignoring case."),
]
ContainsOption = Annotated[
    list[str], Option("--contains", metavar="TEXT", help="Tokens that contain this substring.")
]
RegexesOption = Annotated[
    list[str], Option("--regex", metavar="R", help="Tokens that contain a match of this pattern.")
]
IdsOption = Annotated[list[int], Option("--id", metavar="N", help="The token with this id.")]
ListsOption = Annotated[
    list[Path], Option("--list", metavar="FILE", help="A file with one substring or id:N per line.")
]

# Each sentence follows the ban's guarantee, which refers to the replacement tokens.
_REPLACEMENT_DESCRIPTIONS = {
    "never_valid_byte": "The replacement token is {token}, a byte that is never valid in UTF-8.",
    "model_run": "Most replacement tokens are the least likely ones on built-in calibration text.",
    "weights": "The replacement tokens were chosen from the weights alone, which leaks more "
    "probability than choosing them by running the model.",
    "earlier_edit": "The replacement tokens are those of the earlier ban.",
}


@rows_group.command("list")
def list_tokens(
    model: ModelArgument,
    scripts: ScriptsOption = [],
    keep_charsets: KeepCharsetsOption = [],
    words: WordsOption = [],
    contains: ContainsOption = [],
    regexes: RegexesOption = [],
    ids: IdsOption = [],
    lists: ListsOption = [],
    json: JsonOption = None,
) -> None:
    """List the tokens that match any selector. Each selector is repeatable."""
    checkpoint = open_model(model, weights=False)
    with claim_outputs(REPORT.declare(json), inputs=[checkpoint, *lists]):
        selectors = Selectors(scripts, keep_charsets, words, contains, regexes, ids, lists)
        selection = select(checkpoint, selectors)
        write_report(json, "rows list", selection)
    print_lines(
        f"Selected {len(selection.ids):,} of {len(checkpoint.vocabulary):,} tokens "
        f"in {checkpoint.name}."
    )
    _print_selection(selection, has_words=bool(words), limit=40)


@rows_group.command("ban")
def ban_tokens(
    model: ModelArgument,
    output: OutputOption,
    scripts: ScriptsOption = [],
    keep_charsets: KeepCharsetsOption = [],
    words: WordsOption = [],
    contains: ContainsOption = [],
    regexes: RegexesOption = [],
    ids: IdsOption = [],
    lists: ListsOption = [],
    shared_rows: Annotated[
        bool,
        Option(
            "--shared-rows",
            help="Keep tied embeddings tied. This also overwrites the banned tokens' input "
            "embeddings.",
        ),
    ] = False,
    suppress_list: Annotated[
        bool, Option(help="Also add the tokens to suppress_tokens, which samplers apply.")
    ] = True,
    run_model: Annotated[
        bool, Option(help="Run the model, if needed, to choose unlikely replacement tokens.")
    ] = True,
    verify: VerifyOption = False,
    force: ForceOption = False,
    json: JsonOption = None,
) -> None:
    """Write a copy of the model whose LM head does not generate the selected tokens."""
    checkpoint = open_model(model)
    outputs = ModelOutput(output, checkpoint, force), REPORT.declare(json)
    with claim_outputs(*outputs, inputs=[checkpoint, *lists]):
        with show_progress() as progress:
            result = ban(
                checkpoint,
                Selectors(scripts, keep_charsets, words, contains, regexes, ids, lists),
                output,
                shared_rows=shared_rows,
                suppress_list=suppress_list,
                run_model=run_model,
                force=force,
                progress=progress,
            )
        write_report(json, "rows ban", result)
    print_lines(f"Banned {pluralize(len(result.selection.ids), 'token')} in {result.output}.")
    _print_selection(result.selection, has_words=bool(words), limit=10)
    _print_ban(result, suppress_list)
    if verify:
        verify_and_exit(checkpoint, output)


def _print_selection(selection: Selection, has_words: bool, limit: int) -> None:
    token_rows = list(zip(selection.ids, map(format_token, selection.tokens), strict=True))
    print_table(("id", "token"), token_rows, limit)
    if notes := _list_selection_notes(selection, has_words):
        print_lines("", *notes)
    if selection.scripts:
        route_rows = [
            (route.first_byte, f"{route.characters:,}", route.example, route.needed_for)
            for route in selection.scripts.open_routes
        ]
        print_table(("first byte", "characters", "example", "needed for"), route_rows)


def _list_selection_notes(selection: Selection, has_words: bool) -> list[str]:
    notes = []
    if selection.skipped_forms:
        forms = format_list([format_token(form) for form in selection.skipped_forms], 16)
        notes.append(f"Skipped {forms}: each is several tokens, which occur in other words.")
    if has_words:
        notes.append("The model can still spell a word out from shorter tokens.")
    if selection.protected:
        notes.append(f"Excluded the EOS and template tokens {format_list(selection.protected)}.")
    if selection.unmatched:
        notes.append(f"No token matches {format_list(selection.unmatched)}.")
    if scripts := selection.scripts:
        kept = f", and {scripts.kept:,} are kept" if scripts.kept else ""
        lost_characters = format_list(list(scripts.lost_characters), 12) or "none"
        notes += [
            f"{pluralize(scripts.closed, 'character')} can no longer be generated{kept}.",
            f"Other characters that become unreachable: {lost_characters}.",
            "These characters remain reachable through partial UTF-8 tokens:"
            if scripts.open_routes
            else "No selected character remains reachable through partial UTF-8 tokens.",
        ]
    return notes


def _print_ban(result: BanResult, suppress_list: bool) -> None:
    replacement = result.replacement
    description = _REPLACEMENT_DESCRIPTIONS[replacement.method]
    print_lines(
        "", result.guarantee, description.format(token=format_token(replacement.token or ""))
    )
    if replacement.run_error:
        print_lines(f"The model was not run: {replacement.run_error}")
    if result.shared_rows:
        print_lines("The embeddings are tied, so these tokens' input embeddings changed too.")
    if result.added_bytes:
        print_lines(
            "The LM head was untied to preserve the input embeddings, which adds "
            f"{format_size(result.added_bytes)}."
        )
    if suppress_list:
        print_lines(
            "The tokens are also in suppress_tokens. Converters may drop that list; "
            "the ban does not depend on it."
        )
    print_omitted_files(result.omitted_files)
