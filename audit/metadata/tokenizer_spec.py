"""Read a tokenizer's behaviour into a form that is comparable between safetensors and GGUF."""

from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json
lazy from sentencepiece import SentencePieceProcessor

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.safetensors.checkpoint import (
    CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    SafetensorsCheckpoint,
)
from finecut.formats.tokenizer.loading import translate_tokenizer_errors

_GGUF_PREFIX = "tokenizer.ggml."
_GGUF_NAME_BY_SPECIAL_TOKEN = {"bos": "bos", "eos": "eos", "unk": "unknown"}
# The vocabulary comparison covers the first three. Padding does not affect tokenization.
_GGUF_NON_OPTION_KEYS = ("tokens", "token_type", "suppress_tokens", "padding_token_id")
_ADDED_TOKEN_FLAGS = ("lstrip", "rstrip", "single_word")
_EMPTY_VALUES: tuple[Any, ...] = (None, "", False, [], {})
_METASPACE = "▁"


@dataclass(frozen=True)
class TokenizerSpec:
    """A field is None or empty if the model's files do not specify it."""

    merges: list[str] | None
    scores: list[float] | None
    special_ids: dict[str, set[int]]
    """For `bos`, `eos` and `unk`: the ids from all files that specify one."""
    add_flags: dict[str, set[bool]]
    """For `bos` and `eos`: whether encoding adds the token, from all files that specify it."""
    options: dict[str, Any]
    """The remaining values, which are comparable only within one format."""


def read_tokenizer_spec(model: Checkpoint) -> TokenizerSpec:
    with translate_tokenizer_errors(model.path):
        if isinstance(model, SafetensorsCheckpoint):
            return _read_directory_spec(model)
        return _read_gguf_spec(model)


def _read_gguf_spec(model: Checkpoint) -> TokenizerSpec:
    keys = (key for key in model.metadata if key.startswith(_GGUF_PREFIX))
    values = {key.removeprefix(_GGUF_PREFIX): model.metadata[key] for key in keys}

    def pop_value(key: str) -> Any:
        return values.pop(key).decoded if key in values else None

    merges, scores = pop_value("merges"), pop_value("scores")
    special_ids = {
        name: {pop_value(f"{gguf_name}_token_id")} - {None}
        for name, gguf_name in _GGUF_NAME_BY_SPECIAL_TOKEN.items()
    }
    add_flags = {name: {pop_value(f"add_{name}_token")} - {None} for name in ("bos", "eos")}
    options = {
        key: value.decoded for key, value in values.items() if key not in _GGUF_NON_OPTION_KEYS
    }
    if options.get("model") == "gpt2":
        return TokenizerSpec(list(merges or []), None, special_ids, add_flags, options)
    return TokenizerSpec(None, list(scores) if scores else None, special_ids, add_flags, options)


def _read_directory_spec(model: SafetensorsCheckpoint) -> TokenizerSpec:
    files, config = model.files, model.read_json("tokenizer_config.json")
    tokenizer = from_json(files["tokenizer.json"].tobytes()) if "tokenizer.json" in files else {}
    tokenizer_model = dict(tokenizer.get("model", {}))
    merges = _read_merges(model, tokenizer_model)

    added_tokens = {token["content"]: token for token in tokenizer.get("added_tokens") or []}
    id_by_text = dict(tokenizer_model.get("vocab", {}))
    id_by_text |= {text: token["id"] for text, token in added_tokens.items()}
    id_by_text |= {
        token["content"]: int(token_id)
        for token_id, token in config.get("added_tokens_decoder", {}).items()
    }
    special_ids = {
        name: _read_special_ids(model, name, config, id_by_text)
        for name in _GGUF_NAME_BY_SPECIAL_TOKEN
    }

    post_processors = _normalize_steps(tokenizer.get("post_processor"))
    templates = [step for step in post_processors if "single" in step]
    pieces = [piece for template in templates for piece in template["single"]]
    add_flags: dict[str, set[Any]] = {}
    for name, edge_pieces in (("bos", pieces[:1]), ("eos", pieces[-1:])):
        add_flags[name] = {config.get(f"add_{name}_token")} - {None}
        if tokenizer:
            add_flags[name].add(any("SpecialToken" in piece for piece in edge_pieces))

    # These keys are part of released finding subjects.
    options: dict[str, Any] = {
        "normalizer": _normalize_steps(tokenizer.get("normalizer")),
        "pre-tokenizer": _normalize_steps(tokenizer.get("pre_tokenizer")),
        "decoder": [
            step
            for step in _normalize_steps(tokenizer.get("decoder"))
            if step["type"] != "ByteLevel"
        ],
        "tokens put around a text": [
            [template["special_tokens"][piece["SpecialToken"]["id"]]["ids"], position]
            for template in templates
            for position, piece in enumerate(template["single"])
            if "SpecialToken" in piece
        ],
        "matching of added tokens": {
            text: flags
            for text, token in added_tokens.items()
            if (flags := list(filter(token.get, _ADDED_TOKEN_FLAGS)))
        },
        "split_special_tokens": config.get("split_special_tokens") or None,
        # SentencePiece classes add the space by default, and write that default when saved.
        "add_prefix_space": None
        if tokenizer_model.get("byte_fallback")
        else config.get("add_prefix_space") or None,
    }
    for key in ("dropout", "ignore_merges", "byte_fallback"):
        options[key] = tokenizer_model.get(key) or None
    scores = _read_sentencepiece_scores(model)
    return TokenizerSpec(merges, scores, special_ids, add_flags, options if tokenizer else {})


def _read_merges(model: Checkpoint, tokenizer_model: dict[str, Any]) -> list[str] | None:
    merges: list[Any] | None = tokenizer_model.get("merges")
    if merges is None and "merges.txt" in model.files:
        lines = model.files["merges.txt"].tobytes().decode("utf-8-sig").splitlines()
        return [line for line in lines if line and not line.startswith("#version")]
    if merges and not isinstance(merges[0], str):
        return [f"{left} {right}" for left, right in merges]
    return merges


def _read_special_ids(
    model: SafetensorsCheckpoint,
    name: str,
    tokenizer_config: dict[str, Any],
    id_by_text: dict[Any, Any],
) -> set[int]:
    """Return every id that the tokenizer and config files assign to the special token `name`."""
    candidates = set()
    for config in (tokenizer_config, model.read_json("special_tokens_map.json")):
        token = config.get(f"{name}_token")
        candidates.add(id_by_text.get(token["content"] if isinstance(token, dict) else token, -1))
    for config in map(model.read_json, (CONFIG_FILE, GENERATION_CONFIG_FILE)):
        for section in (config.get("text_config") or {}, config):
            value = section.get(f"{name}_token_id", -1)
            candidates |= set(value) if isinstance(value, list) else {value}
    return {token_id for token_id in candidates if type(token_id) is int and token_id >= 0}


def _normalize_steps(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Flatten a tokenizer.json component, dropping what transformers rewrites when it saves it."""
    if not step:
        return []
    if step["type"] == "Sequence":
        (children,) = (value for value in step.values() if isinstance(value, list))
        return [leaf for child in children for leaf in _normalize_steps(child)]
    if _is_metaspace_step(step):
        return []
    if step["type"] == "ByteLevel":
        step = {"use_regex": True, **step, "trim_offsets": None}
    return [
        {
            key: value
            for key, value in step.items()
            if value not in _EMPTY_VALUES or key == "content"
        }
    ]


def _is_metaspace_step(step: dict[str, Any]) -> bool:
    """Whether `step` is one of the equivalent ways to encode spaces as SentencePiece does."""
    operands = {step.get("pattern", {}).get("String"), step.get("content", _METASPACE)}
    replacement = step.get("pattern"), step.get("content")
    return (
        operands == {" ", _METASPACE}
        or replacement == ({"Regex": rf"\A{_METASPACE}"}, 2 * _METASPACE)
        or step["type"] == "Metaspace"
        or step.get("prepend") == _METASPACE
    )


def _read_sentencepiece_scores(model: SafetensorsCheckpoint) -> list[float] | None:
    if "tokenizer.model" not in model.files:
        return None
    try:
        processor = SentencePieceProcessor(model_proto=model.files["tokenizer.model"].tobytes())
    except RuntimeError:  # Llama 3's tokenizer.model is not a SentencePiece model.
        return None
    return [processor.get_score(token_id) for token_id in range(processor.get_piece_size())]
