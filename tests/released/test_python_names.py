"""Documented import paths, with their parameters, enum members and methods."""

import inspect
from enum import EnumType
from pkgutil import resolve_name

from tests.released.snapshot import assert_matches_snapshot

RELEASED_NAMES = {
    "audit.diff": ["diff"],
    "audit.events": ["audit_events"],
    "audit.measure": ["Text", "measure"],
    "audit.promises": ["verify_by_running"],
    "audit.verify": ["verify"],
    "formats.architectures": ["Role"],
    "formats.errors": ["FinecutError"],
    "formats.layout": ["Weight", "layout_of"],
    "formats.opening": ["open_model"],
    "recipes.fitting": ["fit_rules"],
    "recipes.generation": ["generate_with_rules"],
    "runtime.decoding": ["decode", "Hook", "Hook.start", "Hook.before", "Hook.after", "Hook.taps"],
    "runtime.generation": ["Settings", "generate"],
    "runtime.prompts": ["read_prompts"],
    "runtime.ranks": ["join_ranks"],
    "runtime.sampling": ["Sampling"],
    "surgery.ban": ["ban"],
    "surgery.direction": ["find_direction"],
    "surgery.edit": ["edit", "parse_sites"],
    "surgery.find": ["find"],
    "surgery.held_out": ["score_change"],
    "surgery.keyed": ["edit_keyed"],
    "surgery.selection": ["Selectors", "select"],
    "surgery.trigger": ["Training", "train"],
}


def describe_parameters(function):
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        name, default = parameter.name, parameter.default
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            yield f"{name} by keyword"
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.POSITIONAL_ONLY):
            yield f"{name} at index {index}"
        if parameter.kind == parameter.VAR_POSITIONAL:
            yield f"variadic from index {index}"
        elif default is parameter.empty:
            yield f"{name} required"
        elif isinstance(default, int | float | str | tuple | None):
            yield f"{name} default {default!r}"
        else:  # The repr of any other default contains an undocumented name.
            yield f"{name} optional"


def describe_object(value):
    yield "exists"
    if isinstance(value, EnumType):
        yield from (f"{member.name} = {member.value!r}" for member in value)
    elif isinstance(value, type) and issubclass(value, BaseException):
        yield from (f"subclass of {t.__name__}" for t in value.mro() if t.__module__ == "builtins")
    elif callable(value):
        yield from describe_parameters(value)


def test_python_names_match_snapshot():
    names = [f"finecut.{module}:{name}" for module, ns in RELEASED_NAMES.items() for name in ns]
    lines = [f"{name}: {line}" for name in names for line in describe_object(resolve_name(name))]
    assert_matches_snapshot("python_names.txt", lines)
