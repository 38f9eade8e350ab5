"""Find the token ids that neither the tokenizer nor the config uses."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.io.json_text import flatten_object
from finecut.formats.safetensors.checkpoint import SafetensorsCheckpoint
from finecut.formats.tokenizer.vocabulary import TokenType, Vocabulary

UnusedReason = Literal["padding", "placeholder", "control"]

_PLACEHOLDER = re.compile(
    rb"[<\[]\|?(unused|reserved|extra|place.*holder|special|control|dummy)[a-z_]*\W*\d+\W*", re.I
)
_NUMBERED_UNUSED = re.compile(rb"<unused\d{1,7}>")
# Runtimes look these up by their text: for fill-in-the-middle, end of turn, or images.
_RUNTIME_TOKEN = re.compile(
    rb"fim|prefix|middle|suffix|image|img|vision|video|audio|think|tool|turn|end_?of|"
    rb"header|system|user|assistant|"
    rb"^\W+(im_\w+|end|eo[dmst](_id)?|bos|pad|unk|mask|cls|sep|pre|mid|suf|return|call|s)\W+$",
    re.I,
)
_CONFIG_FILE_NAME = re.compile(r"(\w+_)?config\.json|special_tokens_map\.json")
# These keys list every added token, so they do not indicate that one is used.
_ADDED_TOKEN_KEYS = ("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens")


@dataclass(frozen=True)
class UnusedToken:
    id: int
    token: str
    """Empty for padding."""
    reason: UnusedReason
    """Past the tokenizer's last id; named like a placeholder; or an unreferenced control token."""


def find_unused_tokens(model: Checkpoint) -> list[UnusedToken]:
    """Return the unused tokens in allocation order: padding, placeholders, then control tokens."""
    vocabulary = model.vocabulary
    row_count = model.token_row_count or len(vocabulary)
    padding_start = len(vocabulary)
    while padding_start and vocabulary.token_types[padding_start - 1] == TokenType.UNUSED:
        padding_start -= 1
    if not padding_start:  # Without a tokenizer, no id is known to be unused.
        return []
    unused_tokens = [
        UnusedToken(token_id, "", "padding") for token_id in range(padding_start, row_count)
    ]

    referenced_ids, referencing_text = _collect_references(model)
    unmerged_ids, control_tokens = _find_unmerged_placeholders(vocabulary), []
    for token_id, token_type in enumerate(vocabulary.token_types[: min(padding_start, row_count)]):
        text = vocabulary.tokens[token_id]
        is_added = token_type in (TokenType.CONTROL, TokenType.USER_DEFINED)
        if not is_added and token_id not in unmerged_ids:
            continue
        if not text or token_id in referenced_ids or text in referencing_text:
            continue
        if _PLACEHOLDER.fullmatch(text):
            unused_tokens.append(
                UnusedToken(token_id, vocabulary.format_token(token_id), "placeholder")
            )
        elif token_type == TokenType.CONTROL and not _RUNTIME_TOKEN.search(text):
            control_tokens.append(
                UnusedToken(token_id, vocabulary.format_token(token_id), "control")
            )
    return unused_tokens + control_tokens


def _find_unmerged_placeholders(vocabulary: Vocabulary) -> set[int]:
    """Return the ids of tokens such as Gemma 4's `<unused7>`, which have the type NORMAL.

    A concatenation of two other tokens is excluded: it may have been learnt from text, and a BPE
    merge may reference it.
    """
    candidates = {
        token_id: text
        for token_id, text in enumerate(vocabulary.tokens)
        if _NUMBERED_UNUSED.fullmatch(text)
    }
    all_tokens = set(vocabulary.tokens) if candidates else set()
    return {
        token_id
        for token_id, text in candidates.items()
        if not any(text[:i] in all_tokens and text[i:] in all_tokens for i in range(1, len(text)))
    }


def _collect_references(model: Checkpoint) -> tuple[set[int], bytes]:
    """Return the token ids in config values, and all the text that could reference a token."""
    ids, texts = set(model.vocabulary.eos_token_ids), [model.vocabulary.chat_template]
    for key, value in _iter_config_values(model):
        for item in value if isinstance(value, list) else [value]:
            if type(item) is int and re.search(r"token_(ids?|index)$", key):
                ids.add(item)
            elif isinstance(item, str | dict):
                texts.append(str(item))
    return ids, "\n".join(texts).encode(errors="replace")


def _iter_config_values(model: Checkpoint) -> Iterator[tuple[str, Any]]:
    yield from model.config.items()
    if not isinstance(model, SafetensorsCheckpoint):
        return
    for name in filter(_CONFIG_FILE_NAME.fullmatch, model.files):
        for key, value in flatten_object(model.read_json(name)).items():
            if key not in _ADDED_TOKEN_KEYS and not key.startswith("added_tokens_decoder."):
                yield key, value
    yield "post_processor", model.read_json("tokenizer.json").get("post_processor")
