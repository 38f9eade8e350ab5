"""Compute which characters a set of tokens can encode, whole or from partial UTF-8 sequences."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np
import regex
from numpy.typing import NDArray

CharacterSet = NDArray[np.bool_]
"""A set of characters, as a mask over all code points."""

CODE_POINT_COUNT = 0x110000

_CONTINUATION_BYTES = re.compile(rb"[\x80-\xbf]*")
_INCOMPLETE_SUFFIX = re.compile(
    rb"(?:[\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf4][\x80-\xbf]{0,2})\Z"
)
_FIRST_CODE_POINT_BY_LENGTH = {2: 0x80, 3: 0x800, 4: 0x10000, 5: CODE_POINT_COUNT}


def match_characters(pattern: str) -> CharacterSet:
    """Return the characters that match a one-character pattern, such as `\\p{Script=Han}`."""
    mask = np.zeros(CODE_POINT_COUNT, bool)
    for match in regex.finditer(f"(?:{pattern})+", _get_all_characters()):
        mask[match.start() : match.end()] = True
    return mask


def to_character_set(text: str) -> CharacterSet:
    mask = np.zeros(CODE_POINT_COUNT, bool)
    mask[to_code_points(text)] = True
    return mask


def to_code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def format_character_set(characters: CharacterSet) -> str:
    return np.flatnonzero(characters).astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")


def get_incomplete_suffix(token: bytes) -> bytes:
    """Return the trailing bytes that start a UTF-8 sequence without completing it."""
    match = _INCOMPLETE_SUFFIX.search(token[-3:]) if token and token[-1] >= 0x80 else None
    return match[0] if match else b""


def get_code_point_range(prefix: bytes) -> slice:
    """Return the code points whose UTF-8 encoding starts with `prefix`."""
    length = 2 if prefix[0] < 0xE0 else 3 if prefix[0] < 0xF0 else 4
    high_bits = prefix[0] & (0x7F >> length)
    for byte in prefix[1:]:
        high_bits = high_bits << 6 | byte & 0x3F
    free_bit_count = 6 * (length - len(prefix))
    return slice(
        max(high_bits << free_bit_count, _FIRST_CODE_POINT_BY_LENGTH[length]),
        min((high_bits + 1) << free_bit_count, _FIRST_CODE_POINT_BY_LENGTH[length + 1]),
    )


def find_encodable_characters(tokens: Sequence[bytes], candidates: CharacterSet) -> CharacterSet:
    """Return the `candidates` that occur in some concatenation of `tokens`.

    A split character requires a token that ends with its first bytes, zero or more tokens that
    consist of its middle bytes, and a token that starts with the remaining bytes.
    """
    # 0xFF never occurs in UTF-8, so as a separator it keeps adjacent tokens from combining.
    encodable = to_character_set(b"\xff".join(tokens).decode(errors="surrogateescape")) & candidates
    # Each maps a length in bytes to the fragments of that length, as big-endian integers.
    leading, middle, trailing = (defaultdict[int, set[int]](set) for _ in range(3))
    for token in (token for token in tokens if not token.isascii()):
        continuation = match[0] if (match := _CONTINUATION_BYTES.match(token)) else b""
        for fragments, fragment in (
            (leading, get_incomplete_suffix(token)),
            (trailing, continuation),
            (middle, continuation if continuation == token else b""),
        ):
            if 0 < len(fragment) < 4:
                fragments[len(fragment)].add(int.from_bytes(fragment))

    for length in (2, 3, 4):
        start, stop = _FIRST_CODE_POINT_BY_LENGTH[length], _FIRST_CODE_POINT_BY_LENGTH[length + 1]
        code_points = np.flatnonzero((candidates & ~encodable)[start:stop]) + start
        text = code_points.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")
        utf8 = np.frombuffer(text.encode(errors="surrogatepass"), np.uint8).reshape(-1, length)
        # For each byte offset: whether tokens can produce each character's bytes before it.
        reachable: dict[int, NDArray[np.bool_]] = {}
        for offset in range(1, length):
            reachable[offset] = _match_fragments(utf8[:, :offset], leading)
            for previous in range(1, offset):
                has_middle = _match_fragments(utf8[:, previous:offset], middle)
                reachable[offset] |= reachable[previous] & has_middle
            has_trailing = _match_fragments(utf8[:, offset:], trailing)
            encodable[code_points[reachable[offset] & has_trailing]] = True
    return encodable


def _match_fragments(rows: NDArray[np.uint8], fragments: dict[int, set[int]]) -> NDArray[np.bool_]:
    """Return whether each row of bytes is one of the `fragments` of its length."""
    length = rows.shape[1]
    return np.isin(rows @ 256 ** np.arange(length)[::-1], list(fragments[length]))


@cache
def _get_all_characters() -> str:
    return format_character_set(np.ones(CODE_POINT_COUNT, bool))
