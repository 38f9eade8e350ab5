"""The text of a partial completion, and the rule inputs that are computed from it."""

import codecs
import re
from bisect import bisect_right

from finecut.recipes.net import Signal
from finecut.recipes.rules import Rules

_OPENING_TAGS = ("<think>", "[THINK]")
_CLOSING_TAGS = ("</think>", "[/THINK]")
_THINKING_TAG = re.compile("|".join(map(re.escape, _OPENING_TAGS + _CLOSING_TAGS)))


class TokenByteBuffer:
    """A byte buffer that grows by one token at a time, and can be truncated to a token count."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.token_offsets: list[int] = []

    def append(self, piece: bytes) -> None:
        self.token_offsets.append(len(self.data))
        self.data += piece

    def truncate(self, token_count: int) -> None:
        if token_count < len(self.token_offsets):
            del self.data[self.token_offsets[token_count] :], self.token_offsets[token_count:]

    def find_token_index(self, byte_offset: int) -> int:
        return bisect_right(self.token_offsets, byte_offset) - 1


def decode_complete_characters(data: bytes | bytearray) -> tuple[str, bool]:
    """Return the text up to the last complete UTF-8 character, and whether no bytes remain."""
    text, byte_count = codecs.utf_8_decode(data, "replace", False)
    return text, byte_count == len(data)


def ends_with_thinking_tag(rendered_prompt: str) -> bool:
    """Return whether the chat template has already opened a thinking block, as some do."""
    return rendered_prompt.rstrip().endswith(_OPENING_TAGS)


def compute_text_signals(
    rules: Rules, data: bytes | bytearray, starts_in_thinking: bool
) -> frozenset[Signal]:
    """Return the signals of the exact inputs that depend only on `data`, the completion so far."""
    text, is_complete = decode_complete_characters(data)
    signals = set()
    for name, exact_input in rules.exact_inputs.items():
        if exact_input.kind == "thinking":
            tags = _THINKING_TAG.findall(text)
            signals.add(Signal(name, tags[-1] in _OPENING_TAGS if tags else starts_in_thinking))
        elif exact_input.kind == "after":
            signals.add(Signal(name, bool(exact_input.pattern.search(text))))
        elif exact_input.kind == "text":
            signals.add(Signal(name, is_complete and bool(exact_input.pattern.match(text))))
    return frozenset(signals)


def compute_next_token_signals(rules: Rules, next_piece: bytes) -> set[Signal]:
    """Return the signals of the `next` inputs. `next_piece` is empty for an EOS token."""
    text = next_piece.decode(errors="replace")
    return {
        Signal(name, bool(exact_input.pattern.match(text)))
        for name, exact_input in rules.exact_inputs.items()
        if exact_input.kind == "next"
    }


def list_active_probes(
    rules: Rules, data: bytes | bytearray, next_piece: bytes | None
) -> list[str]:
    """Return the probes whose patterns could match between `data` and the unsteered next token.

    Only these are evaluated. The text alone excludes most of a linear probe's errors, which leaves
    it to predict how the text continues. `next_piece` is None for an EOS token.
    """
    text, is_complete = decode_complete_characters(data)
    if not is_complete:
        return []
    extended_text = text + decode_complete_characters(next_piece or b"")[0]
    return [
        name
        for name, probe in rules.probes.items()
        if probe.matches(extended_text, len(text), partial=next_piece is not None)
    ]
