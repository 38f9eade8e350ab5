"""Replace pieces in a serialized SentencePiece model (tokenizer.model).

Manifests store the digest of the edited file, so every other field must keep its bytes and its
position. A round trip through `ModelProto` does not guarantee that: it sorts the known fields of
each message and moves the unknown ones to its end. The top-level fields are therefore parsed
without a schema, and only the new pieces are serialized with one.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.internal import encoder, wire_format
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from sentencepiece.sentencepiece_model_pb2 import ModelProto

_PIECE_TAG = (ModelProto.PIECES_FIELD_NUMBER, wire_format.WIRETYPE_LENGTH_DELIMITED)
_ENCODER_FACTORIES = {
    wire_format.WIRETYPE_VARINT: encoder.UInt64Encoder,
    wire_format.WIRETYPE_FIXED64: encoder.Fixed64Encoder,
    wire_format.WIRETYPE_LENGTH_DELIMITED: encoder.BytesEncoder,
    wire_format.WIRETYPE_FIXED32: encoder.Fixed32Encoder,
}


def replace_pieces(content: bytes, texts_by_id: Mapping[int, str]) -> bytes:
    """Return the model `content` with a user-defined piece at each id in `texts_by_id`.

    Ids past the last piece are ignored. A file in another format is returned unchanged: Llama 3
    has a tiktoken vocabulary named tokenizer.model.
    """
    try:
        fields = UnknownFieldSet(Empty.FromString(content))
    except DecodeError:
        return content
    chunks: list[bytes] = []
    token_id = 0
    for field in fields:
        if field.wire_type not in _ENCODER_FACTORIES:  # A group, which SentencePiece never writes.
            return content
        tag, value = (field.field_number, field.wire_type), field.data
        if tag == _PIECE_TAG:
            if token_id in texts_by_id:
                value = _serialize_piece(texts_by_id[token_id])
            token_id += 1
        _build_field_encoder(*tag)(chunks.append, value, True)
    return b"".join(chunks)


def _serialize_piece(text: str) -> bytes:
    piece = ModelProto.SentencePiece(piece=text, type=ModelProto.SentencePiece.USER_DEFINED)
    return bytes(piece.SerializeToString())


@cache
def _build_field_encoder(field_number: int, wire_type: int) -> Any:
    """Return a function of `(write, value, deterministic)` that writes one tagged field."""
    return _ENCODER_FACTORIES[wire_type](field_number, is_repeated=False, is_packed=False)
