"""Read a vocabulary from a directory's tokenizer files, or from a GGUF's metadata."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from pydantic_core import from_json
lazy from sentencepiece import SentencePieceProcessor

from finecut.formats.errors import FinecutError
from finecut.formats.gguf.metadata import (
    FLOAT32,
    INT32,
    INT64,
    STRING,
    UINT32,
    UINT64,
    MetadataValue,
)
from finecut.formats.io.json_text import flatten_object, read_object
from finecut.formats.tensors.raw_array import RawArray
from finecut.formats.tokenizer.vocabulary import (
    MAX_TOKENS,
    TokenType,
    Vocabulary,
    decode_token_pieces,
)

MAX_CLAIMED_PADDING = 500_000
_TEMPLATE_KEY_PREFIX = "tokenizer.chat_template"
_INTEGER_TYPES = (UINT32, INT32, UINT64, INT64)
_ELEMENT_TYPES_BY_KEY = {
    "tokenizer.ggml.tokens": (STRING,),
    "tokenizer.ggml.token_type": _INTEGER_TYPES,
    "tokenizer.ggml.scores": (FLOAT32, INT32),
}


def read_gguf_vocabulary(
    path: Path, metadata: Mapping[str, MetadataValue], row_count: int
) -> Vocabulary:
    """Return the vocabulary, padded with unused tokens to `row_count`."""

    def get_value(key: str, default: Any) -> Any:
        value = metadata.get(f"tokenizer.ggml.{key}")
        return value.decoded if value else default

    with translate_tokenizer_errors(path):
        for key, value in metadata.items():
            if not value.raw.startswith(_list_valid_type_tags(key)):
                raise ValueError(f"{key} has the wrong type")
        pieces = get_value("tokens", [])
        token_types = get_value("token_type", [TokenType.NORMAL] * len(pieces))
        if len(token_types) != len(pieces):
            raise ValueError(f"{len(pieces):,} tokens have {len(token_types):,} types")
        eos_candidates = [get_value(f"{name}_token_id", None) for name in ("eos", "eot", "eom")]
        values = (
            value.decoded for key, value in metadata.items() if key.startswith(_TEMPLATE_KEY_PREFIX)
        )
        templates = [value for value in values if type(value) is str]
        byte_level = get_value("model", "") == "gpt2"
        tokens = decode_token_pieces(pieces, token_types, byte_level)
        return _build_vocabulary(tokens, token_types, eos_candidates, templates, row_count)


def _list_valid_type_tags(key: str) -> tuple[bytes, ...]:
    """Return the valid type tags for `key`, if a vocabulary edit rewrites it, or an empty tag."""
    if element_types := _ELEMENT_TYPES_BY_KEY.get(key):
        return tuple(MetadataValue.from_array(type_, []).raw[:8] for type_ in element_types)
    if key.endswith(".vocab_size"):
        return tuple(MetadataValue.from_scalar(type_, 0).raw[:4] for type_ in _INTEGER_TYPES)
    return (b"",)


def read_directory_vocabulary(
    path: Path, files: Mapping[str, RawArray], row_count: int
) -> Vocabulary:
    """Return the vocabulary, padded to `row_count`, or to the config's vocab_size if that is 0."""
    read_json = partial(read_object, files, path)
    with translate_tokenizer_errors(path):
        tokenizer_config = read_json("tokenizer_config.json")
        model_config = flatten_object(read_json("config.json"))
        pieces, token_types, added_tokens, byte_level = _read_pieces(files)
        for text, token_id in read_json("added_tokens.json").items():
            added_tokens.append({"id": token_id, "content": text})
        for key, entry in tokenizer_config.get("added_tokens_decoder", {}).items():
            added_tokens.append({"id": int(key), **entry})
        for entry in added_tokens:
            token_id = entry["id"]
            _set_piece(pieces, token_types, token_id, entry["content"])
            is_control = entry.get("special") or token_types[token_id] == TokenType.CONTROL
            token_types[token_id] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED

        eos_candidates: list[Any] = []
        for source in (model_config, read_json("generation_config.json")):
            for eos in (source.get("eos_token_id"), source.get("text_config.eos_token_id")):
                eos_candidates += eos if isinstance(eos, list) else [eos]
        for source in (tokenizer_config, read_json("special_tokens_map.json")):
            eos = source.get("eos_token")
            eos = eos["content"] if isinstance(eos, dict) else eos
            eos_candidates += [pieces.index(eos)] if eos and eos in pieces else []

        templates = [files[name].tobytes().decode() for name in files if name.endswith(".jinja")]
        for source in (tokenizer_config, read_json("chat_template.json")):
            value = source.get("chat_template") or []
            templates += [value] if isinstance(value, str) else [item["template"] for item in value]

        row_count = row_count or _get_config_vocabulary_size(model_config, len(pieces))
        tokens = decode_token_pieces(pieces, token_types, byte_level)
        return _build_vocabulary(tokens, token_types, eos_candidates, templates, row_count)


def _get_config_vocabulary_size(config: Mapping[str, Any], token_count: int) -> int:
    size: int = config.get("text_config.vocab_size") or config.get("vocab_size") or 0
    # Without weights, only this check bounds the config's value.
    if size > token_count + MAX_CLAIMED_PADDING:
        raise ValueError(f"it has {token_count:,} tokens, and config.json claims {size:,}")
    return size


def _read_pieces(files: Mapping[str, RawArray]) -> tuple[list[str], list[int], list[Any], bool]:
    """Return the pieces and types by id, the added tokens, and whether pieces are byte-level."""
    if "tokenizer.json" in files:
        content = files["tokenizer.json"].tobytes()
        pieces, token_types, added_tokens, byte_level = _parse_tokenizer_json(content)
        # The caller modifies these lists, and the originals are cached.
        return list(pieces), list(token_types), list(added_tokens), byte_level
    if "tokenizer.model" in files:
        return *_parse_sentencepiece(files["tokenizer.model"].tobytes()), [], False
    vocab = from_json(files["vocab.json"].tobytes()) if "vocab.json" in files else {}
    return *_order_pieces_by_id(vocab), [], True


@lru_cache(maxsize=1)  # An original and its edited copy nearly always have the same file.
def _parse_tokenizer_json(content: bytes) -> tuple[list[str], list[int], list[Any], bool]:
    tokenizer = from_json(content, cache_strings=False)
    vocab, added_tokens = tokenizer["model"]["vocab"], tokenizer.get("added_tokens") or []
    byte_level = "'ByteLevel'" in repr([tokenizer.get("pre_tokenizer"), tokenizer.get("decoder")])
    if isinstance(vocab, list):  # Unigram: pairs of piece and score.
        pieces = [piece for piece, _ in vocab]
        return pieces, [TokenType.NORMAL] * len(pieces), added_tokens, byte_level
    return *_order_pieces_by_id(vocab), added_tokens, byte_level


def _order_pieces_by_id(vocab: Mapping[str, int]) -> tuple[list[str], list[int]]:
    pieces: list[str] = []
    token_types: list[int] = []
    for piece, token_id in vocab.items():
        if token_id == len(pieces):
            pieces.append(piece)
            token_types.append(TokenType.NORMAL)
        else:
            _set_piece(pieces, token_types, token_id, piece)
            token_types[token_id] = TokenType.NORMAL
    return pieces, token_types


def _parse_sentencepiece(content: bytes) -> tuple[list[str], list[int]]:
    model = SentencePieceProcessor(model_proto=content)
    predicates = {
        TokenType.UNKNOWN: model.is_unknown,
        TokenType.CONTROL: model.is_control,
        TokenType.UNUSED: model.is_unused,
        TokenType.BYTE: model.is_byte,
    }
    token_ids = range(model.get_piece_size())
    token_types = [
        next((int(type_) for type_, matches in predicates.items() if matches(i)), TokenType.NORMAL)
        for i in token_ids
    ]
    return [model.id_to_piece(i) for i in token_ids], token_types


def _set_piece(pieces: list[str], token_types: list[int], token_id: int, piece: str) -> None:
    """Set `pieces[token_id]`, first extending both lists with unused tokens as needed."""
    if not 0 <= token_id < MAX_TOKENS:
        raise ValueError(f"token id {token_id:,} is outside 0 to {MAX_TOKENS:,}")
    token_types += [TokenType.UNUSED] * (token_id + 1 - len(pieces))
    pieces += [""] * (token_id + 1 - len(pieces))
    pieces[token_id] = piece


def _build_vocabulary(
    tokens: list[bytes],
    token_types: list[int],
    eos_candidates: list[Any],
    templates: list[str],
    row_count: int,
) -> Vocabulary:
    if row_count > MAX_TOKENS:
        raise ValueError(f"the vocabulary size {row_count:,} exceeds {MAX_TOKENS:,}")
    padding_count = row_count - len(tokens)
    tokens = tokens + [b""] * padding_count
    token_types = token_types + [TokenType.UNUSED] * padding_count
    eos_token_ids = frozenset(i for i in eos_candidates if type(i) is int and 0 <= i < len(tokens))
    return Vocabulary(tokens, token_types, eos_token_ids, "\n".join(dict.fromkeys(templates)))


@contextmanager
def translate_tokenizer_errors(path: Path) -> Iterator[None]:
    """Report any parsing error as invalid input: tokenizer files have no schema to validate."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise FinecutError(
            f"The tokenizer of {path} is malformed ({type(error).__name__}: {error}). "
            "Download it again."
        ) from None
