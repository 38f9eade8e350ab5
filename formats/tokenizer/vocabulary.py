"""A tokenizer-independent vocabulary: the bytes that each token decodes to, and its type."""

import codecs
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import accumulate, pairwise

MAX_TOKENS = 1 << 22


class TokenType(IntEnum):
    """A token's type, numbered as in GGUF and SentencePiece."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Vocabulary:
    """One entry per token id. An LM head row without a token is empty and has the type UNUSED."""

    tokens: list[bytes]
    token_types: list[int]
    """The `TokenType` of each token."""
    eos_token_ids: frozenset[int]
    chat_template: str
    """All of the model's chat templates, joined by newlines; empty if it has none."""

    def __len__(self) -> int:
        return len(self.tokens)

    def format_token(self, token_id: int) -> str:
        """Return a token's text for display, with `\\xNN` for each byte that is invalid UTF-8."""
        return (
            self.tokens[token_id].decode(errors="backslashreplace") if token_id < len(self) else ""
        )

    @cached_property
    def structural_ids(self) -> frozenset[int]:
        """The ids that delimit a conversation: EOS, control and chat template tokens."""
        template = self.chat_template.encode(errors="replace")
        # Older conversions gave tags such as <start_of_turn> the type NORMAL.
        tags = set(re.findall(rb"<[^<>\s]{2,64}>|\[/?[A-Z_]{2,64}\]", template))
        control_types = (int(TokenType.UNKNOWN), int(TokenType.CONTROL))
        user_defined_type = int(TokenType.USER_DEFINED)
        return self.eos_token_ids | {
            token_id
            for token_id, (text, token_type) in enumerate(
                zip(self.tokens, self.token_types, strict=True)
            )
            if token_type in control_types
            or text in tags
            or (token_type == user_defined_type and text.strip() and text in template)
        }


def _build_byte_alphabet() -> str:
    """Return the character that represents each byte in byte-level BPE."""
    printable_bytes = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    substitute_code_points = iter(range(0x100, 0x200))
    return "".join(
        chr(byte if byte in printable_bytes else next(substitute_code_points))
        for byte in range(256)
    )


_BYTE_LEVEL_CHARMAP = codecs.charmap_build(_build_byte_alphabet())
_OUTSIDE_ALPHABET = re.compile(f"[^{re.escape(_build_byte_alphabet())}]")
_BYTE_PIECES = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}


def decode_token_pieces(
    pieces: Sequence[str], token_types: Sequence[int], byte_level: bool
) -> list[bytes]:
    """Decode pieces to bytes, from the byte-level BPE alphabet or SentencePiece's ▁ and <0xNN>."""
    if byte_level:
        tokens = _decode_byte_level(pieces)
    else:
        tokens = [
            _BYTE_PIECES.get(piece) or _encode_utf8(piece.replace("▁", " ")) for piece in pieces
        ]
    normal_type = int(TokenType.NORMAL)
    for token_id in [
        token_id for token_id, token_type in enumerate(token_types) if token_type != normal_type
    ]:
        if token_types[token_id] == TokenType.UNUSED:
            tokens[token_id] = b""
        elif byte_level:
            tokens[token_id] = _encode_utf8(pieces[token_id])
    return tokens


def _decode_byte_level(pieces: Sequence[str]) -> list[bytes]:
    """Decode all pieces in one codec call, which is several times as fast as one per piece."""
    text, offsets = "".join(pieces), list(accumulate(map(len, pieces), initial=0))
    joined = codecs.charmap_encode(text, "replace", _BYTE_LEVEL_CHARMAP)[0]
    tokens = [joined[start:stop] for start, stop in pairwise(offsets)]
    # A piece with a character outside the alphabet is literal text.
    for token_id in {
        bisect_right(offsets, match.start()) - 1 for match in _OUTSIDE_ALPHABET.finditer(text)
    }:
        tokens[token_id] = _encode_utf8(pieces[token_id])
    return tokens


def _encode_utf8(piece: str) -> bytes:
    return piece.encode("utf-8", "surrogateescape")
