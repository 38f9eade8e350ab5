"""The entry point. Exit codes: 0 passed, 1 a check failed or found a change, 2 could not run."""

import io
import os
import pkgutil
import re
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import typer
from typer.core import TyperCommand, TyperOption

from finecut.cli import commands
from finecut.cli.groups import app
from finecut.formats.errors import FinecutError
from finecut.formats.support.formatting import escape_unprintable, truncate_middle

_MAX_MESSAGE_LENGTH = 1500
_QUOTED_TEXT_OR_PARAMETER = r"""(?x)
    (?<!\w) (?: "[^"]*" | '[^']*' )
    | (?<![^\s(]) `(?P<name>\w+)` (?= [.,:;)]* (?:\s|$) )
"""


def build_app() -> typer.Typer:
    """Import every command module, and return the complete command tree."""
    for module in pkgutil.iter_modules(commands.__path__):
        import_module(f"finecut.cli.commands.{module.name}")
    return app


def main(arguments: list[str] | None = None) -> None:
    """Run the command line `arguments`, by default `sys.argv[1:]`, and exit with its code."""
    _configure_process()
    command_path: list[TyperCommand] = []  # Each group appends the subcommand that it resolves.
    try:
        exit_code = build_app()(
            arguments, prog_name="finecut", standalone_mode=False, obj=command_path
        )
        sys.stdout.flush()  # A full disk must raise here, not during interpreter shutdown.
    except typer.TyperException as error:  # A usage error. Its message quotes the arguments.
        error.show(usage := io.StringIO())  # type: ignore[attr-defined]
        _exit_with_error(escape_unprintable(usage.getvalue().rstrip(), keep="\n"))
    except (FinecutError, OSError) as error:
        message = str(error)
        if isinstance(error, FinecutError) and command_path:
            message = _replace_parameter_names(message, command_path[-1], arguments or sys.argv)
        message = escape_unprintable(truncate_middle(message, _MAX_MESSAGE_LENGTH))
        _exit_with_error(f"error: {message}")
    except MemoryError:
        _exit_with_error(
            "error: finecut ran out of memory. Give a smaller input, or use a larger machine."
        )
    except KeyboardInterrupt:
        exit_code = 130
    except SystemExit:
        raise
    except BaseException:  # A panic in a Rust extension is not an Exception.
        # Print the traceback of a bug, but avoid Python's exit code 1, which means "changed".
        _exit_with_error(escape_unprintable(traceback.format_exc().rstrip(), keep="\n"))
    sys.exit(exit_code or 0)


def _configure_process() -> None:
    # SIGTERM unwinds the stack as Ctrl-C does, so that partial outputs are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Tokens can contain characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _replace_parameter_names(message: str, command: TyperCommand, arguments: Sequence[str]) -> str:
    """Rewrite each backticked Python parameter in a library error as the flag of `command`.

    `max_tokens` becomes --max-tokens. Messages also include paths and text from models, so a name
    is left unchanged if it is inside quotes or a longer word, or occurs in `arguments`.
    """
    flags: dict[str | None, str] = {}
    for option in command.params:
        if isinstance(option, TyperOption):
            flag = option.opts[0]
            flags[option.name] = flags[flag.removeprefix("--").replace("-", "_")] = flag

    def replace_match(match: re.Match[str]) -> str:
        if any(match[0] in argument for argument in arguments):
            return match[0]
        return flags.get(match["name"], match[0])

    return re.sub(_QUOTED_TEXT_OR_PARAMETER, replace_match, message)


def _exit_with_error(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(2)
