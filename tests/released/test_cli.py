"""Commands, arguments, flags, defaults and choices. Help text is free to change."""

from enum import EnumType
from typing import Literal, get_args, get_origin

import typer

from tests.released.entry_point import collect_commands
from tests.released.snapshot import assert_matches_snapshot


def describe_parameter(parameter):
    """Yield one line per property, so that a new alias or choice only adds a line."""
    value_type = parameter.type_descriptor.annotation
    if get_origin(value_type) is list:
        yield "repeatable"
        (value_type,) = get_args(value_type)
    if isinstance(value_type, EnumType):
        yield from (f"choice {member.value}" for member in value_type)
    elif get_origin(value_type) is Literal:
        yield from (f"choice {choice}" for choice in get_args(value_type))
    else:
        yield f"type {value_type.__name__}"
    yield "required" if parameter.required else f"default {parameter.default}"
    if getattr(parameter, "is_flag", False):
        yield "takes no value"


def describe_command(command):
    yield "exists"
    arguments = [p for p in command.params if isinstance(p, typer.core.TyperArgument)]
    options = [p for p in command.params if p not in arguments]
    for index, argument in enumerate(arguments):
        yield from (f"argument {index} {line}" for line in describe_parameter(argument))
    for option in options:
        flag, *aliases = option.opts
        yield from (f"{flag} {line}" for line in describe_parameter(option))
        yield from (f"{flag} alias {alias}" for alias in aliases)
        yield from (f"{flag} negation {negation}" for negation in option.secondary_opts)
    for flag in command.context_settings.get("help_option_names", ()):
        yield f"{flag} prints help"


def test_cli_matches_snapshot():
    commands = collect_commands().items()
    lines = [f"{name}: {line}" for name, command in commands for line in describe_command(command)]
    assert_matches_snapshot("cli.txt", lines)
