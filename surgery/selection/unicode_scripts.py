"""Select a Unicode script's tokens, and the partial UTF-8 tokens that only its characters need."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import regex

from finecut.formats.errors import FinecutError
from finecut.surgery.selection.utf8_coverage import (
    CharacterSet,
    find_encodable_characters,
    format_character_set,
    get_code_point_range,
    get_incomplete_suffix,
    match_characters,
    to_character_set,
    to_code_points,
)

# Outside the banned scripts, these characters must stay encodable. Not included are symbols such
# as the Yijing hexagrams, which share their lead byte with the most common Han characters.
_PROTECTED_PATTERN = r"[\p{L}\p{M}\p{N}\p{P}\p{Z}\p{Sc}\p{Sm}\p{Cf}\p{Emoji}]"
_ASSIGNED_PATTERN = r"[^\p{Cn}\p{Co}\p{Cs}]"
_LEAD_BYTES = range(0xC2, 0xF5)


@dataclass(frozen=True)
class ByteRoute:
    """A UTF-8 lead byte through which partial tokens can still encode banned characters."""

    first_byte: str
    characters: int
    """The number of those characters."""
    example: str
    needed_for: str
    """A sample of the protected characters that need this lead byte."""


@dataclass(frozen=True)
class ScriptOutcome:
    closed: int
    """The number of characters of the scripts that are no longer encodable."""
    kept: int
    """The number of characters of the scripts that `keep_charsets` leaves encodable."""
    open_routes: list[ByteRoute]
    lost_characters: str
    """Other characters that were encodable before the ban, and are not after it."""


@dataclass(frozen=True)
class ScriptSelector:
    banned: CharacterSet
    exempt: CharacterSet
    """The characters of the scripts that are in `keep_charsets`."""
    protected: CharacterSet
    """The characters that must stay encodable, including `exempt`."""

    @classmethod
    def from_names(cls, names: Sequence[str], keep_charsets: Sequence[str]) -> ScriptSelector:
        in_scripts = np.logical_or.reduce([_match_script(name) for name in names])
        exempt = np.zeros_like(in_scripts)
        for charset in keep_charsets:
            exempt |= in_scripts & _filter_by_charset(format_character_set(in_scripts), charset)
        banned = in_scripts & ~exempt
        return cls(banned, exempt, (match_characters(_PROTECTED_PATTERN) | exempt) & ~banned)

    def select_tokens(self, tokens: Sequence[bytes]) -> set[int]:
        """Return the ids of the tokens that contain a banned character, or end in a prefix of one.

        A prefix that a protected character also needs is not selected.
        """
        texts = [token.decode(errors="surrogateescape") for token in tokens]
        id_by_character = np.repeat(np.arange(len(texts)), list(map(len, texts)))
        selected_ids = set(id_by_character[self.banned[to_code_points("".join(texts))]].tolist())
        for token_id, token in enumerate(tokens):
            if suffix := get_incomplete_suffix(token):
                span = get_code_point_range(suffix)
                if self.banned[span].any() and not self.protected[span].any():
                    selected_ids.add(token_id)
        return selected_ids

    def compute_outcome(
        self, tokens: Sequence[bytes], banned_ids: Collection[int]
    ) -> ScriptOutcome:
        """Compare the encodable characters with and without the tokens in `banned_ids`."""
        before = find_encodable_characters(tokens, match_characters(_ASSIGNED_PATTERN))
        remaining = [token for token_id, token in enumerate(tokens) if token_id not in banned_ids]
        after = find_encodable_characters(remaining, before)
        routes, still_encodable = [], after & self.banned
        for byte in _LEAD_BYTES:
            span = get_code_point_range(bytes([byte]))
            if len(code_points := np.flatnonzero(still_encodable[span]) + span.start):
                route = ByteRoute(
                    first_byte=f"0x{byte:02X}",
                    characters=len(code_points),
                    example=chr(code_points[0]),
                    needed_for=_sample_characters(self.protected & after, span),
                )
                routes.append(route)
        return ScriptOutcome(
            closed=int((before & ~after & self.banned).sum()),
            kept=int((after & self.exempt).sum()),
            open_routes=routes,
            lost_characters=format_character_set(before & ~after & ~self.banned),
        )


def _match_script(name: str) -> CharacterSet:
    try:
        if re.fullmatch(r"[A-Za-z_ -]+", name):
            return match_characters(rf"\p{{Script={name}}}")
    except regex.error:
        pass
    raise FinecutError(
        f"`scripts` value {name!r} is not a Unicode script. Give one such as Han, Hangul, "
        "Hiragana, Katakana, Cyrillic or Arabic."
    )


def _filter_by_charset(text: str, charset: str) -> CharacterSet:
    """Return the characters of `text` that the codec `charset` can encode."""
    try:
        return to_character_set(text.encode(charset, "ignore").decode(charset))
    except LookupError, ValueError:
        raise FinecutError(
            f"`keep_charsets` value {charset!r} is not a character set that Python supports. "
            "Give one such as shift_jis_2004, euc_kr or big5."
        ) from None


def _sample_characters(characters: CharacterSet, span: slice, count: int = 3) -> str:
    """Return the first visible characters in `span`, preferring emoji and then caseless letters."""
    text = "".join(map(chr, np.flatnonzero(characters[span]) + span.start))
    preferred = regex.findall(r"\p{Emoji_Presentation}", text) or regex.findall(r"\p{Lo}", text)
    return "".join((preferred or regex.findall(r"[\p{L}\p{P}\p{S}]", text))[:count])
