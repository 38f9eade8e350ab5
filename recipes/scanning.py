"""Scan the names, strings, patterns and sums on one line of a rule file."""

import json
import math
import re

from finecut.formats.support.bounded_regex import BoundedPattern
from finecut.recipes.net import ALWAYS, Signal
from finecut.recipes.rules import Term

COLON = "[:：]"
_STRING = r'"(?:[^"\\]|\\.)*"'
_PATTERN = r"/(?:[^/\\\[]|\\.|\[(?:[^\]\\]|\\.)*\])+/i?"
_WORD = r'[^\s:：#"/][^\s:：#]*'
_NAME = r"[^\W\d]\w*"
_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_MAX_GAIN = 1e6
MAX_LINE_LENGTH = 20_000


class RuleSyntaxError(Exception):
    """An error in one line. `parse_rules` adds the file and the line number.

    Quote the file's text with single quotes: the CLI prints a backticked word such as `thinking`
    as a flag.
    """


class Scanner:
    """Consumes a line from left to right.

    Args:
        line: The text of the line.
        location: The line number and file, for a pattern that fails later, during a match.
        pattern_budget: The remaining total size that the file's patterns may have.
    """

    def __init__(self, line: str, location: str, pattern_budget: int) -> None:
        if len(line) > MAX_LINE_LENGTH:
            raise RuleSyntaxError(
                f"the line has more than {MAX_LINE_LENGTH:,} characters. Split it."
            )
        self._remaining = line.strip()
        self._location = location
        self.pattern_budget = pattern_budget

    @property
    def at_end(self) -> bool:
        return not self._remaining or self._remaining.startswith("#")

    def peek(self, regex: str) -> bool:
        return re.match(regex, self._remaining) is not None

    def accept(self, regex: str) -> str | None:
        """Consume and return a case-insensitive match of `regex`, if one comes next."""
        match = re.match(regex, self._remaining, re.IGNORECASE)
        if match is None:
            return None
        self._remaining = self._remaining[match.end() :].lstrip()
        return match[0]

    def accept_keyword(self, keyword: str) -> bool:
        return self.accept(rf"{keyword}\b") is not None

    def expect(self, regex: str, description: str) -> str:
        if (lexeme := self.accept(regex)) is None:
            raise self.build_expected_error(description)
        return lexeme

    def expect_colon(self) -> None:
        self.expect(COLON, "a colon")

    def build_expected_error(self, expected: str) -> RuleSyntaxError:
        actual = "the end of the line" if self.at_end else f"'{self._remaining[:30]}'"
        return RuleSyntaxError(f"expected {expected}, got {actual}.")

    def read_name(self) -> str:
        return self.expect(_NAME, "a name")

    def read_integer(self, description: str) -> int:
        return int(self.expect(r"[0-9]{1,9}(?![\w.])", description))

    def read_text(self, description: str = "a word or a string") -> str:
        """Read a bare word, or a quoted string with JSON escapes."""
        if self.peek("[“”„]"):
            raise RuleSyntaxError('the string has curly quotes. Use straight ones: "like these".')
        if word := self.accept(_WORD):
            return word
        quoted = self.expect(_STRING, "a closing quote" if self.peek('"') else description)
        try:
            text: str = json.loads(quoted, strict=False)
            text.encode()  # Raises for a lone surrogate.
        except ValueError:
            raise RuleSyntaxError(
                f"{quoted} has an invalid escape sequence. Write a backslash as \\\\."
            ) from None
        if not text:
            raise RuleSyntaxError("the string is empty. Put text between the quotes.")
        return text

    def read_file_name(self) -> str:
        name = self.accept(r'/[^\s:#"]+') or self.read_text("a file name")
        if "\0" in name:
            raise RuleSyntaxError("the file name contains a null character. Remove it.")
        return name

    def read_pattern(self, reverse: bool = False) -> BoundedPattern:
        """Read `/PATTERN/`, or the case-insensitive `/PATTERN/i`.

        With `backwards`, the pattern matches at the end of a text instead of at its start.
        """
        lexeme = self.expect(_PATTERN, "a pattern between slashes, such as /[.!]/")
        regex, _, flags = lexeme[1:].rpartition("/")
        name = f"{self._location}: {lexeme}"
        pattern = BoundedPattern.compile(regex, name, reverse=reverse, ignore_case=bool(flags))
        self.pattern_budget -= pattern.size
        if self.pattern_budget < 0:
            raise RuleSyntaxError(
                "the file's patterns, taken together, exceed the size limit. Simplify them."
            )
        return pattern

    def read_literal_pattern(self) -> BoundedPattern:
        """Read a word or a string, as a pattern that matches it literally."""
        return BoundedPattern.compile(re.escape(self.read_text()), f"{self._location}: the text")

    def read_signal(self) -> Signal:
        is_negated = self.accept("!")
        return Signal(self.read_name(), not is_negated)

    def read_optional_signal(self) -> Signal:
        """Read `: name` or `: !name`. Return ALWAYS at the end of the line."""
        if self.at_end:
            return ALWAYS
        self.expect_colon()
        return self.read_signal()

    def read_terms(self) -> tuple[Term, ...]:
        """Read a sum such as `4*a - 2*!b + 1`."""
        terms = [self._read_term(self.accept("[-+]"))]
        while sign := self.accept("[-+]"):
            terms.append(self._read_term(sign))
        return tuple(terms)

    def _read_term(self, sign: str | None) -> Term:
        number = self.accept(_NUMBER)
        magnitude = float(number or 1)
        if not math.isfinite(magnitude) or magnitude > _MAX_GAIN:
            raise RuleSyntaxError(f"a gain must be at most {_MAX_GAIN:,.0f}, got {number}.")
        if not (number or self.peek(f"!|{_NAME}")):
            raise self.build_expected_error("a gain and a name, such as 4*end")
        signal = self.read_signal() if not number or self.accept(r"\*") else ALWAYS
        return Term(-magnitude if sign == "-" else magnitude, signal)
