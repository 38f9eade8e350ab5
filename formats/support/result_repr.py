"""A `repr` of bounded length for result dataclasses, which can hold thousands of entries."""

from dataclasses import fields, is_dataclass
from typing import Any

from finecut.formats.support.formatting import pluralize, truncate_middle

_MAX_VALUE_LENGTH = 120


def format_result_repr(result: Any) -> str:
    """Show each field that is set: a short value in full, and a long one by its size or type.

    Assign it to `__repr__` in the class body.
    """
    values = ((field.name, getattr(result, field.name)) for field in fields(result) if field.repr)
    entries = (f"{name}={_format_value(value)}" for name, value in values if value is not None)
    return f"{type(result).__name__}({', '.join(entries)})"


def _format_value(value: Any) -> str:
    if len(text := repr(value)) <= _MAX_VALUE_LENGTH:
        return text
    if isinstance(value, list | tuple | dict | set | frozenset):
        return f"<{pluralize(len(value), 'item')}>"
    if is_dataclass(value):
        return f"{type(value).__name__}(...)"
    return truncate_middle(text, _MAX_VALUE_LENGTH)
