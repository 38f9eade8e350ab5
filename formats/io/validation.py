"""Validate the format version and the fields of the files that finecut writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic_core import ValidationError

from finecut.formats.errors import FinecutError


def check_version(origin: Path | str, actual: object, expected: int) -> None:
    if actual != expected:
        is_newer = type(actual) is int and actual > expected
        remedy = "Upgrade finecut" if is_newer else "Get a clean copy"
        raise FinecutError(
            f"{origin} has format version {actual!r}, and this finecut reads version {expected}. "
            f"{remedy}."
        )


@contextmanager
def translate_validation_errors(origin: Path | str, problem: str, remedy: str) -> Iterator[None]:
    """Turn a pydantic ValidationError into a FinecutError that names its first invalid field."""
    try:
        yield
    except ValidationError as error:
        first_error = error.errors()[0]
        field = ".".join(map(str, first_error["loc"]))
        cause = f"{field}: {first_error['msg']}" if field else first_error["msg"]
        raise FinecutError(f"{origin} {problem} ({cause}). {remedy}.") from None
