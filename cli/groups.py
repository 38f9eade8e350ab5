"""The command tree. Each command module registers its commands on one of these groups."""

from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from finecut import __version__

_MAX_SUMMARY_LENGTH = 200


class _CommandGroup(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Wrap long summaries, which the base class truncates in mid-sentence."""
        summaries = [
            (name, command.get_short_help_str(_MAX_SUMMARY_LENGTH))
            for name, command in self.commands.items()
        ]
        with formatter.section("Commands"):
            formatter.write_dl(summaries)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """Resolve the subcommand, and append it to the list `ctx.obj` for `cli.main`."""
        if args[0] not in self.commands:
            self._suggest_nested_command(ctx, args[0])
        name, command, remaining_args = super().resolve_command(ctx, args)
        ctx.ensure_object(list).append(command)
        return name, command, remaining_args

    def _suggest_nested_command(self, ctx: Any, name: str) -> None:
        """Fail with a suggestion if a subgroup has the command: `finecut rows ban` for `ban`."""
        for group_name, group in self.commands.items():
            if name in getattr(group, "commands", ()):
                suggestion = f"{ctx.command_path} {group_name} {name}"
                ctx.fail(f"No such command {name!r}. Did you mean {suggestion!r}?")


def _create_group(summary: str) -> typer.Typer:
    return typer.Typer(
        cls=_CommandGroup,
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        context_settings={"help_option_names": ["-h", "--help"]},
        rich_markup_mode=None,  # Formatting help with rich would double the run time of --help.
        pretty_exceptions_enable=False,
    )


app = _create_group(
    "Make small, declared edits to a language model's weights, and verify what changed."
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"finecut {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def add_subgroup(name: str, summary: str) -> typer.Typer:
    group = _create_group(summary)
    app.add_typer(group, name=name)
    return group


rows_group = add_subgroup("rows", "List or ban vocabulary tokens, and find unused ones.")
audit_group = add_subgroup("audit", "Check a received model against its original.")
