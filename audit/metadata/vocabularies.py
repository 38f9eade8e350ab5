"""Compare two models' tokens, token types, EOS token ids and suppress lists."""

import re
from collections.abc import Iterator

from finecut.audit.change_messages import build_change_finding, format_value
from finecut.audit.results import Finding
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.support.formatting import format_list, pluralize
from finecut.formats.tokenizer.vocabulary import TokenType, Vocabulary

# llama.cpp's converter marks any added token that matches this pattern as a control token.
_CONTROL_TOKEN = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]", re.S)
_PADDING_TOKEN = re.compile(rb"(\[PAD\d+\])?")
_TOKEN_TYPE_NAMES = {int(member): member.name.lower().replace("_", "-") for member in TokenType}
_MAX_LISTED_TOKENS = 4


def compare_vocabularies(original: Checkpoint, received: Checkpoint) -> Iterator[Finding]:
    original_vocabulary, received_vocabulary = original.vocabulary, received.vocabulary
    if (
        original_vocabulary.tokens != received_vocabulary.tokens
        or original_vocabulary.token_types != received_vocabulary.token_types
    ):
        is_cross_format = original.format != received.format
        yield from _compare_tokens(original_vocabulary, received_vocabulary, is_cross_format)
    yield from _compare_eos_token_ids(original, received)
    yield from _compare_suppress_lists(original, received)


def _compare_eos_token_ids(original: Checkpoint, received: Checkpoint) -> Iterator[Finding]:
    original_ids = original.vocabulary.eos_token_ids
    received_ids = received.vocabulary.eos_token_ids
    if original.format != received.format:
        # A GGUF has keys for fewer EOS token ids than a safetensors directory can list.
        ids_by_format = {original.format: original_ids, received.format: received_ids}
        if frozenset() < ids_by_format["gguf"] <= ids_by_format["safetensors"]:
            return
    if original_ids != received_ids:
        yield build_change_finding("stop ids", sorted(original_ids), sorted(received_ids))


def _compare_suppress_lists(original: Checkpoint, received: Checkpoint) -> Iterator[Finding]:
    original_ids, received_ids = set(original.suppressed_ids), set(received.suppressed_ids)
    is_dropped_by_converter = original.format != received.format and not received_ids
    changes = {"gained": received_ids - original_ids, "lost": original_ids - received_ids}
    for verb, token_ids in changes.items():
        if token_ids:
            tokens = [
                _describe_token(received.vocabulary, token_id) for token_id in sorted(token_ids)
            ]
            count = pluralize(len(tokens), "token")
            yield Finding(
                f"suppress list {verb}",
                f"The suppress list {verb} {count}: {format_list(tokens)}.",
                status="harmless" if is_dropped_by_converter else "changed",
            )


def _compare_tokens(
    original_vocabulary: Vocabulary, received_vocabulary: Vocabulary, is_cross_format: bool
) -> Iterator[Finding]:
    vocabularies = original_vocabulary, received_vocabulary
    size = max(map(len, vocabularies))
    padded_tokens = [
        vocabulary.tokens + [b""] * (size - len(vocabulary)) for vocabulary in vocabularies
    ]
    renamed_ids = [
        token_id
        for token_id, texts in enumerate(zip(*padded_tokens, strict=True))
        if texts[0] != texts[1] and not all(map(_PADDING_TOKEN.fullmatch, texts))
    ]
    if renamed_ids:
        text_changes = [
            f"{token_id} from {format_value(original_vocabulary.format_token(token_id))} "
            f"to {format_value(received_vocabulary.format_token(token_id))}"
            for token_id in renamed_ids[:_MAX_LISTED_TOKENS]
        ]
        if len(renamed_ids) > _MAX_LISTED_TOKENS:
            text_changes.append("…")
        count = pluralize(len(renamed_ids), "token")
        yield Finding("vocabulary", f"The text of {count} changed: {', '.join(text_changes)}.")

    reported_ids, type_changes = set(renamed_ids), []
    type_pairs = zip(original_vocabulary.token_types, received_vocabulary.token_types, strict=False)
    for token_id, token_types in enumerate(type_pairs):
        if token_types[0] == token_types[1] or token_id in reported_ids:
            continue
        if _PADDING_TOKEN.fullmatch(original_vocabulary.tokens[token_id]):
            continue
        original_type, received_type = (
            _normalize_token_type(vocabulary, token_id, is_cross_format)
            for vocabulary in vocabularies
        )
        if original_type != received_type:
            token = _describe_token(received_vocabulary, token_id)
            type_changes.append(f"{token} from {original_type} to {received_type}")
    if type_changes:
        count = pluralize(len(type_changes), "token")
        listing = format_list(type_changes, _MAX_LISTED_TOKENS)
        yield Finding("token types", f"The type of {count} changed: {listing}.")


def _normalize_token_type(vocabulary: Vocabulary, token_id: int, is_cross_format: bool) -> str:
    """Name the token's type, merging the types that tokenizer.json cannot distinguish."""
    token_type = vocabulary.token_types[token_id]
    is_control_like = token_type == TokenType.USER_DEFINED and _CONTROL_TOKEN.fullmatch(
        vocabulary.format_token(token_id)
    )
    if token_type == TokenType.UNKNOWN or (is_control_like and is_cross_format):
        return "control"
    if token_type == TokenType.BYTE:
        return "normal"
    return _TOKEN_TYPE_NAMES.get(token_type, str(token_type))


def _describe_token(vocabulary: Vocabulary, token_id: int) -> str:
    if token_id < 0:
        return str(token_id)
    return f"{token_id} {format_value(vocabulary.format_token(token_id))}"
