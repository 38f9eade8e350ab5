"""Detect repetition loops in a completion, and locate where they start."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

MAX_LOOP_REWINDS = 4
"""A model can re-enter a loop indefinitely. After this many rewinds, repeats are masked before
they are generated."""
_LOOP_LENGTH = 12
"""A loop is the third occurrence of a run of this many tokens."""
_REPEATED_LOOP_LENGTH = 8
"""A completion that has looped tends to loop again with small variations. After the first loop,
the second occurrence of a run of this many tokens is enough."""
_NGRAM_LENGTH = 4
_MIN_REPEATED_FRACTION = 0.6
_ITEM_NUMBER = re.compile(r"(?<![^\n]) *1+(?=\.[^1])")
"""Matches the number of a list item in a string of `_classify_piece` results."""


class LoopFinder:
    """Searches the last `window` tokens. `get_piece` returns the bytes of a token id."""

    def __init__(self, window: int, get_piece: Callable[[int], bytes]) -> None:
        self._window = window
        self._get_piece = get_piece
        self._classify_token = cache(lambda token_id: _classify_piece(get_piece(token_id)))

    def find_rewind_position(self, tokens: Sequence[int], has_looped: bool) -> int | None:
        """If the last tokens complete a loop, return the position whose token should change."""
        positions, window = self._encode_window(tokens)
        run = window[-(_REPEATED_LOOP_LENGTH if has_looped else _LOOP_LENGTH) :]
        previous_start = window.rfind(run, 0, len(window) - len(run))
        if not run or previous_start < 0:
            return None
        if not has_looped and (
            window.find(run, 0, previous_start) < 0 or _has_novel_text(window, previous_start)
        ):
            return None
        second_start = window.find(run, window.find(run) + 1)
        repeat = positions[second_start : second_start + len(run)]
        # Masking a bullet or part of a word would only corrupt the repeat, not end it.
        word_starts = (position for position in repeat if self._is_word_start(tokens, position))
        return next(word_starts, repeat[0])

    def list_repeating_tokens(self, tokens: Sequence[int]) -> list[int]:
        """Return the next tokens that would extend a repeated run.

        A token that starts a word counts after a shorter run than any other token.
        """
        positions, window = self._encode_window(tokens)
        token_ids = set()
        for length in (_NGRAM_LENGTH, _REPEATED_LOOP_LENGTH - 1):
            run, start = window[-length:], -1
            while (start := window.find(run, start + 1, len(window) - 1)) >= 0:
                position = positions[start + len(run)]
                if length > _NGRAM_LENGTH or self._is_word_start(tokens, position):
                    token_ids.add(tokens[position])
        return sorted(token_ids)

    def list_duplicate_item_tokens(self, tokens: Sequence[int]) -> list[int]:
        """After a list's bullet or number, return the first token of each item that occurs twice.

        Items can be too short to form a repeated run, and can recur in any order.
        """
        item_counts = Counter[tuple[int, bytes]]()
        marker, first_id, content = b"", None, b""
        for token_id in tokens[-self._window :]:
            piece = self._get_piece(token_id)
            if first_id is None and any(map(str.isalpha, piece.decode(errors="ignore"))):
                first_id = token_id
            if first_id is None:
                marker += piece
            else:
                content += piece
            if b"\n" in piece:
                if first_id is not None and marker.strip():
                    item_counts[first_id, content.strip()] += 1
                marker, first_id, content = b"", None, b""
        if first_id is not None or not marker.strip():
            return []
        return [token_id for (token_id, _), count in item_counts.items() if count > 1]

    def _encode_window(self, tokens: Sequence[int]) -> tuple[list[int], str]:
        """Return the window's positions, and its tokens as one character each for fast search.

        The numbers of list items are omitted, because they keep increasing in a looping list.
        """
        offset = max(len(tokens) - self._window, 0)
        positions = list(range(offset, len(tokens)))
        classes = "".join(map(self._classify_token, tokens[offset:]))
        for match in reversed(list(_ITEM_NUMBER.finditer(classes))):
            del positions[match.start() : match.end()]
        return positions, "".join([chr(tokens[index] % sys.maxunicode) for index in positions])

    def _is_word_start(self, tokens: Sequence[int], position: int) -> bool:
        text = self._get_piece(tokens[position]).decode(errors="ignore")
        is_inside_word = text[:1].isalpha() and self._get_piece(tokens[position - 1])[-1:].isalpha()
        return text.strip()[:1].isalpha() and not is_inside_word


def _classify_piece(piece: bytes) -> str:
    """Return one character for a line end, whitespace, digits, "." or ")", or anything else."""
    if piece.rstrip(b" \t").endswith(b"\n"):
        return "\n"
    if piece.isspace():
        return " "
    if piece.strip().isdigit():
        return "1"
    return "." if piece.startswith((b".", b")")) else "x"


def _has_novel_text(window: str, start: int) -> bool:
    """Return whether enough n-grams from `start` on are new, as between refrains or in a table."""
    indices = range(start, len(window) - _NGRAM_LENGTH + 1)
    repeated_count = sum(
        window.find(window[index : index + _NGRAM_LENGTH]) < index for index in indices
    )
    return repeated_count < _MIN_REPEATED_FRACTION * len(indices)
