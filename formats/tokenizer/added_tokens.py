"""Assign text to token ids, in every file and metadata key that a loader reads it from."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.gguf.metadata import INT32, STRING, MetadataValue
from finecut.formats.safetensors.checkpoint import CONFIG_FILE, SafetensorsCheckpoint
from finecut.formats.tensors.raw_array import wrap_bytes
from finecut.formats.tokenizer.vocabulary import TokenType
lazy from finecut.formats.tokenizer.sentencepiece_model import replace_pieces

_TOKENS_KEY = "tokenizer.ggml.tokens"
_TYPES_KEY = "tokenizer.ggml.token_type"
_SCORES_KEY = "tokenizer.ggml.scores"
# Not special, so that it is matched whether or not a runtime parses special tokens in user text.
_TOKEN_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)


def add_tokens(model: Checkpoint, texts_by_id: Mapping[int, str]) -> Checkpoint:
    """Return `model` with these ids as added tokens. Their previous texts are no longer tokens."""
    if isinstance(model, SafetensorsCheckpoint):
        return _add_tokens_to_files(model, texts_by_id)
    tokens = list(model.metadata[_TOKENS_KEY].decoded)
    token_types = list(model.vocabulary.token_types[: len(tokens)])
    for token_id, text in texts_by_id.items():
        tokens[token_id], token_types[token_id] = text, TokenType.USER_DEFINED
    updates = {
        _TOKENS_KEY: MetadataValue.from_array(STRING, tokens),
        _TYPES_KEY: MetadataValue.from_array(INT32, token_types),
    }
    return replace(model, metadata={**model.metadata, **updates})


def resize_vocabulary(model: Checkpoint, size: int) -> Checkpoint:
    """Return `model` with its config or metadata grown to `size` tokens, the new ones padding."""
    if isinstance(model, SafetensorsCheckpoint):
        config = model.read_json(CONFIG_FILE)
        levels = [level for level in (config.get("text_config"), config) if isinstance(level, dict)]
        for level in [level for level in levels if "vocab_size" in level] or levels[:1]:
            level["vocab_size"] = size
        return model.with_json(CONFIG_FILE, config)
    # The values that llama.cpp's converter writes for padding tokens.
    new_ids = range(len(model.metadata[_TOKENS_KEY].decoded), size)
    padding: dict[str, list[Any]] = {
        _TOKENS_KEY: [f"[PAD{token_id}]" for token_id in new_ids],
        _TYPES_KEY: [TokenType.UNUSED] * len(new_ids),
        _SCORES_KEY: [-10000] * len(new_ids),
    }
    metadata = dict(model.metadata)
    for key in padding.keys() & metadata.keys():
        element_type = int.from_bytes(metadata[key].raw[4:8], "little")
        metadata[key] = MetadataValue.from_array(element_type, metadata[key].decoded + padding[key])
    if (key := f"{model.architecture}.vocab_size") in metadata:
        metadata[key] = MetadataValue.from_scalar(metadata[key].value_type, size)
    return replace(model, metadata=metadata)


def _add_tokens_to_files(
    model: SafetensorsCheckpoint, texts_by_id: Mapping[int, str]
) -> SafetensorsCheckpoint:
    old_texts = {model.vocabulary.format_token(token_id) for token_id in texts_by_id} - {""}
    new_entries = {
        token_id: {"content": text, **_TOKEN_FLAGS} for token_id, text in texts_by_id.items()
    }

    def rename_tokens(ids_by_text: dict[str, int]) -> dict[str, int]:
        return {texts_by_id.get(token_id, text): token_id for text, token_id in ids_by_text.items()}

    files = {
        name: model.read_json(name)
        for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
        if name in model.files
    }
    # A loader would add an old text in these lists again, with an id past the embedding matrix.
    for content in files.values():
        for key in ("additional_special_tokens", "extra_special_tokens"):
            if isinstance(tokens := content.get(key), list):
                content[key] = [token for token in tokens if _get_text(token) not in old_texts]
    # If added_tokens_decoder is absent, a partial one would hide the other added tokens.
    decoder = files.get("tokenizer_config.json", {}).get("added_tokens_decoder") or {}
    if decoder:
        decoder |= {str(token_id): entry for token_id, entry in new_entries.items()}
    if tokenizer := files.get("tokenizer.json"):
        # `tokenizers` assigns ids in list order, so no added token with a lower id may be missing.
        added = {
            int(key): {"id": int(key), **_TOKEN_FLAGS, **entry} for key, entry in decoder.items()
        }
        added |= {entry["id"]: entry for entry in tokenizer.get("added_tokens") or []}
        added |= {token_id: {"id": token_id, **entry} for token_id, entry in new_entries.items()}
        tokenizer["added_tokens"] = [added[token_id] for token_id in sorted(added)]
        vocab = tokenizer["model"]["vocab"]
        tokenizer["model"]["vocab"] = (
            rename_tokens(vocab)
            if isinstance(vocab, dict)
            else [[texts_by_id.get(i, text), score] for i, (text, score) in enumerate(vocab)]
        )
    if "vocab.json" in model.files:
        files["vocab.json"] = rename_tokens(model.read_json("vocab.json"))
    # For a SentencePiece model, llama.cpp's converter does not read tokenizer.json.
    if not tokenizer or model.files.keys() & {"added_tokens.json", "tokenizer.model"}:
        new_ids = {text: token_id for token_id, text in texts_by_id.items()}
        files["added_tokens.json"] = rename_tokens(model.read_json("added_tokens.json")) | new_ids
    for name, content in files.items():
        model = model.with_json(name, content)
    if old_texts and (original_file := model.files.get("tokenizer.model")):
        edited_file = wrap_bytes(replace_pieces(original_file.tobytes(), texts_by_id))
        model = replace(model, files={**model.files, "tokenizer.model": edited_file})
    return model


def _get_text(token: Any) -> Any:
    """Return the text of a token that is serialized as a string or as an `AddedToken` object."""
    return token.get("content") if isinstance(token, dict) else token
