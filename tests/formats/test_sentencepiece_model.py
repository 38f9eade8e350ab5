"""Editing tokenizer.model gives the bytes that finecut 0.2.0 wrote, since manifests hash them."""

import base64
import hashlib
from pathlib import Path

import pytest
from sentencepiece import SentencePieceProcessor

from finecut.formats.tokenizer.sentencepiece_model import replace_pieces

# `tiny.train_sentencepiece(360)`, stored because training may differ between library versions.
MODEL = (Path(__file__).parent / "data/tokenizer.model").read_bytes()
# The second text needs a two-byte length, and the last id is past the end of the model.
TEXTS_BY_ID = {300: "<a>", 301: "<" + "说" * 60 + ">", 359: "<c>", 400: "<d>"}

UNKNOWN_FIELD = b"\xc2\x0c\x03abc"  # Field 200, length-delimited.
UNKNOWN_VARINT = b"\xc0\x0c\x2a"  # Field 200, with the value 42.
# A piece whose fields are an unknown one, its type, and its text, in that order.
UNSORTED_PIECE = b"\x0a\x08" + UNKNOWN_VARINT + b"\x18\x01\x0a\x01x"
# A second trainer_spec, which a parser would merge with the first.
REPEATED_TRAINER_SPEC = b"\x12\x05" + UNKNOWN_VARINT + b"\x18\x02"

VARIANTS = {
    "trained": MODEL,
    "unknown_field_first": UNKNOWN_FIELD + MODEL,
    "unknown_field_last": MODEL + UNKNOWN_FIELD,
    "empty_unknown_field": MODEL + b"\xc2\x0c\x00",
    "unsorted_piece_first": UNSORTED_PIECE + MODEL,
    "pieces_after_specs": MODEL + UNSORTED_PIECE * 50,
    "repeated_trainer_spec": MODEL + REPEATED_TRAINER_SPEC,
}
RELEASED_DIGESTS = {
    "trained": "50101bcb32eb41240142a7f0da563bd3",
    "unknown_field_first": "5cb14006165ea0e234a0eb83004a0ad8",
    "unknown_field_last": "9c4d9b98b949a36d6ee63382def9f0a3",
    "empty_unknown_field": "0e685800f9b97ec55e3ed42b86b71b56",
    "unsorted_piece_first": "273888fa2e4950eeeb2456fd9adce8f4",
    "pieces_after_specs": "c9d5a772f906c31dbb7df7d5d16b589c",
    "repeated_trainer_spec": "5560a9f4efe232746842ada0fbd9d7b0",
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_output_matches_released_digest(variant):
    edited = replace_pieces(VARIANTS[variant], TEXTS_BY_ID)
    assert hashlib.sha256(edited).hexdigest()[:32] == RELEASED_DIGESTS[variant]


def test_sentencepiece_tokenizes_new_texts_to_their_ids():
    processor = SentencePieceProcessor(model_proto=replace_pieces(MODEL, TEXTS_BY_ID))
    assert processor.get_piece_size() == 360
    for token_id in (300, 301, 359):
        assert processor.encode(TEXTS_BY_ID[token_id])[-1] == token_id


@pytest.mark.parametrize("field", [UNKNOWN_VARINT, b"\xc1\x0c" + b"\xff" * 8, b"\xc5\x0c1234"])
def test_unknown_scalar_field_is_preserved(field):
    expected = field + replace_pieces(MODEL, TEXTS_BY_ID) + field
    assert replace_pieces(field + MODEL + field, TEXTS_BY_ID) == expected


def test_tiktoken_vocabulary_is_unchanged():
    content = b"".join(b"%s %d\n" % (base64.b64encode(b"%d" % rank), rank) for rank in range(1000))
    assert replace_pieces(content, TEXTS_BY_ID) == content
