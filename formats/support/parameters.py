"""Validate and normalize the arguments of public functions."""

from collections.abc import Iterable
from math import inf
from numbers import Integral, Real
from typing import Any, overload

from finecut.formats.errors import FinecutError


@overload
def to_list[Item](items: Iterable[Item]) -> list[Item]: ...
@overload
def to_list[Item](items: Item | Iterable[Item]) -> list[Item]: ...
def to_list(items: object) -> list[Any]:
    """Return `items` as a list. A string, like any non-iterable value, is a single item."""
    if isinstance(items, Iterable) and not isinstance(items, str):
        return list(items)
    return [items]


def check_integer(name: str, value: object, minimum: int, maximum: float = inf) -> None:
    """Raise FinecutError unless the parameter `name` is an integer in the closed interval."""
    if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise _build_range_error(name, value, "an integer", minimum, maximum)


def check_number(name: str, value: object, minimum: float, maximum: float = inf) -> None:
    """Raise FinecutError unless the parameter `name` is finite and in the closed interval."""
    if not isinstance(value, Real) or not minimum <= float(value) <= maximum or value == inf:
        raise _build_range_error(name, value, "a finite number", minimum, maximum)


def _build_range_error(
    name: str, value: object, kind: str, minimum: float, maximum: float
) -> FinecutError:
    bounds = f"of at least {minimum}" if maximum == inf else f"from {minimum} to {maximum}"
    return FinecutError(f"{name} must be {kind} {bounds}, got {value!r}.")
