"""Regular expressions from users and from rule files, with a size limit and a timeout."""

import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import regex

from finecut.formats.errors import FinecutError

MAX_SIZE = 20_000
"""The limit on characters and classes after repetitions are expanded, as `regex` compiles them."""
MATCH_SECONDS = 1.0
"""The timeout of one match."""
VOCABULARY_SECONDS = 20.0
"""The CPU timeout of a search through a whole vocabulary."""

_REGEX_TOKEN = re.compile(
    r"\\[pPN]\{[^{}()]*\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]"
    r"|\{(?P<minimum>[\d\s]{1,30}+)(?:,[\d\s]*+)?\}|.",
    re.DOTALL,
)


@dataclass(frozen=True)
class BoundedPattern:
    compiled: Any
    name: str = field(compare=False)
    """The subject of error messages about this pattern."""
    size: int

    @classmethod
    def compile(
        cls, text: str, name: str, *, reverse: bool = False, ignore_case: bool = False
    ) -> Self:
        """Compile `text`. A reverse pattern matches at the end of a string, not at its start."""
        if len(text) > MAX_SIZE or (size := _compute_expanded_size(text)) > MAX_SIZE:
            raise FinecutError(
                f"{name} exceeds {MAX_SIZE:,} characters with its repetitions expanded. "
                "Simplify it."
            )
        flags = regex.REVERSE * reverse | regex.IGNORECASE * ignore_case
        try:
            return cls(regex.compile(text, flags), name, size)
        except Exception as error:  # `regex` also raises KeyError, OverflowError, ...
            raise FinecutError(f"{name} is not valid as a pattern: {error}. Correct it.") from None

    def match(
        self, text: str, start: int = 0, stop: int | None = None, partial: bool = False
    ) -> bool:
        return self._run_with_timeout(self.compiled.match, text, start, stop, partial)

    def search(self, text: str) -> bool:
        return self._run_with_timeout(self.compiled.search, text, 0, None, False)

    def select(self, tokens: Iterable[tuple[int, str]]) -> set[int]:
        """Return the ids of the tokens whose text contains a match."""
        token_ids, deadline = set(), time.process_time() + VOCABULARY_SECONDS
        for index, (token_id, text) in enumerate(tokens):
            if self.search(text):
                token_ids.add(token_id)
            if index % 8 == 0 and time.process_time() > deadline:
                raise self._build_timeout_error()
        return token_ids

    def _run_with_timeout(
        self, method: Any, text: str, start: int, stop: int | None, partial: bool
    ) -> bool:
        try:
            return method(text, start, stop, partial=partial, timeout=MATCH_SECONDS) is not None
        except TimeoutError, MemoryError:
            raise self._build_timeout_error() from None

    def _build_timeout_error(self) -> FinecutError:
        return FinecutError(f"{self.name} backtracks too much. Simplify it.")


def _compute_expanded_size(text: str) -> int:
    group_sizes, last_size = [0], 0
    for element in _REGEX_TOKEN.finditer(text):
        if element[0] == "(":
            group_sizes.append(last_size := 0)
        elif element[0] == ")" and len(group_sizes) > 1:
            last_size = group_sizes.pop()
            group_sizes[-1] += last_size
        elif element[0] == "+" or element["minimum"]:
            minimum = element["minimum"] or "1"
            repeat_count = int("0" + "".join(minimum.split()))
            group_sizes[-1] += last_size * repeat_count
            last_size += last_size * repeat_count
        elif element[0].isspace():  # In verbose mode whitespace may precede a repetition.
            group_sizes[-1] += 1
            last_size = last_size or 1
        else:
            group_sizes[-1] += (last_size := 1)
    return sum(group_sizes)
