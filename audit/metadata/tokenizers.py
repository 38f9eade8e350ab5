"""Compare two tokenizers' merges, scores, special tokens and pipelines, across formats."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from finecut.audit.change_messages import build_change_finding, format_value
from finecut.audit.metadata.config import load_config_tables
from finecut.audit.metadata.files import read_json_or_empty
from finecut.audit.metadata.tokenizer_spec import TokenizerSpec, read_tokenizer_spec
from finecut.audit.results import Finding
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.tokenizer.vocabulary import TokenType

# Adding or removing one of these is a change. For any other missing key, llama.cpp defaults to the
# value that a newer converter would write.
_SIGNIFICANT_GGUF_KEYS = ("model", "pre", "eot_token_id", "eom_token_id", "normalizer.lowercase")
_REDUNDANT_CHARACTER_CLASS = re.compile(r"\[(\\p\{\w+\})\]")  # [\p{L}] is equivalent to \p{L}.
_SPLITTING_COMPONENTS = ("normalizer", "pre-tokenizer")
_REBUILT_PRE_TOKENIZER_FINDING = Finding(
    "pre-tokenizer",
    "One tokenizer.json has the default pre-tokenizer of its tokenizer class: transformers 5 "
    "rebuilds that step whenever it loads or saves the tokenizer.",
    status="harmless",
)


def compare_tokenizers(original: Checkpoint, received: Checkpoint) -> Iterator[Finding]:
    original_spec, received_spec = read_tokenizer_spec(original), read_tokenizer_spec(received)
    is_cross_format = original.format != received.format
    if original_spec.merges is not None and received_spec.merges is not None:
        yield from _compare_lists("merges", original_spec.merges, received_spec.merges)
    if original_spec.scores and received_spec.scores:
        yield from _compare_scores(original, received, original_spec.scores, received_spec.scores)
    yield from _compare_special_tokens(original_spec, received_spec, is_cross_format)
    if original_spec.options and received_spec.options:
        compare = _compare_pre_tokenizer_name if is_cross_format else _compare_options
        yield from compare(original, received, original_spec, received_spec)


def _compare_lists(
    subject: str, original: Sequence[Any], received: Sequence[Any]
) -> Iterator[Finding]:
    if original == received:
        return
    item_pairs = enumerate(zip([*original, None], [*received, None], strict=False))
    index, items = next((index, pair) for index, pair in item_pairs if pair[0] != pair[1])
    change = " became ".join(map(format_value, items))
    message = f"The {subject} differ, first at index {index:,}: {change}."
    if len(original) != len(received):
        message += f" Their count changed from {len(original):,} to {len(received):,}."
    yield Finding(subject, message)


def _compare_scores(
    original: Checkpoint,
    received: Checkpoint,
    original_scores: list[float],
    received_scores: list[float],
) -> Iterator[Finding]:
    """Compare normal tokens only, because the converter assigns its own score to added tokens."""
    original_types, received_types = (
        original.vocabulary.token_types,
        received.vocabulary.token_types,
    )
    token_ids = range(
        min(len(original_scores), len(received_scores), len(original_types), len(received_types))
    )
    is_normal = [
        original_types[token_id] == received_types[token_id] == TokenType.NORMAL
        for token_id in token_ids
    ]
    masked_scores = (
        [scores[token_id] if is_normal[token_id] else None for token_id in token_ids]
        for scores in (original_scores, received_scores)
    )
    yield from _compare_lists("token scores", *masked_scores)


def _compare_special_tokens(
    original: TokenizerSpec, received: TokenizerSpec, is_cross_format: bool
) -> Iterator[Finding]:
    for name, subject in (("bos", "start token"), ("unk", "unknown token")):
        original_ids, received_ids = original.special_ids[name], received.special_ids[name]
        is_consistent = (
            bool(original_ids & received_ids) if is_cross_format else received_ids <= original_ids
        )
        if original_ids and received_ids and not is_consistent:
            yield build_change_finding(subject, sorted(original_ids), sorted(received_ids))
    for name, subject in (("bos", "adding of a start token"), ("eos", "adding of an end token")):
        original_flags, received_flags = original.add_flags[name], received.add_flags[name]
        if original_flags and received_flags and original_flags.isdisjoint(received_flags):
            yield build_change_finding(subject, min(original_flags), min(received_flags))


def _compare_options(
    original: Checkpoint,
    received: Checkpoint,
    original_spec: TokenizerSpec,
    received_spec: TokenizerSpec,
) -> Iterator[Finding]:
    for key in {**original_spec.options, **received_spec.options}:
        values = original_spec.options.get(key), received_spec.options.get(key)
        if values[0] == values[1]:
            continue
        if key in _SPLITTING_COMPONENTS and (
            _has_rebuilt_pre_tokenizer(received, received_spec, original)
            or _has_rebuilt_pre_tokenizer(original, original_spec, received)
        ):
            yield _REBUILT_PRE_TOKENIZER_FINDING
        elif original.format != "gguf" or None not in values or key in _SIGNIFICANT_GGUF_KEYS:
            subject = "pre-tokenizer" if key == "pre" else f"tokenizer's {key}"
            yield build_change_finding(subject, *values)


def _compare_pre_tokenizer_name(
    original: Checkpoint,
    received: Checkpoint,
    original_spec: TokenizerSpec,
    received_spec: TokenizerSpec,
) -> Iterator[Finding]:
    """Compare tokenizer.json's steps with those of the pre-tokenizer that the GGUF only names."""
    if original.format == "gguf":
        directory_model, directory_spec, gguf_spec = received, received_spec, original_spec
    else:
        directory_model, directory_spec, gguf_spec = original, original_spec, received_spec
    steps, steps_by_name = _list_splitting_steps(directory_spec), _load_pre_tokenizer_steps()
    gguf_name = str(gguf_spec.options.get("pre", "default"))
    gguf_steps = steps_by_name.get(gguf_name) if gguf_spec.options.get("model") == "gpt2" else []
    if gguf_steps == steps:
        return
    if gguf_steps == ["Digits", *steps] and _has_rebuilt_pre_tokenizer(
        directory_model, directory_spec, directory_model
    ):
        yield _REBUILT_PRE_TOKENIZER_FINDING
    elif gguf_steps is None and steps not in steps_by_name.values():
        message = (
            f"The GGUF's pre-tokenizer {format_value(gguf_name)} is unknown, so it cannot be "
            "compared with that of tokenizer.json."
        )
        yield Finding("pre-tokenizer", message, status="not_compared")
    else:
        matching_names = (name for name in steps_by_name if steps_by_name[name] == steps)
        directory_value = next(matching_names, steps)
        if original.format == "gguf":
            yield build_change_finding("pre-tokenizer", gguf_name, directory_value)
        else:
            yield build_change_finding("pre-tokenizer", directory_value, gguf_name)


def _list_splitting_steps(spec: TokenizerSpec) -> list[str]:
    """Return the steps of tokenizer.json that split text, in the notation of config.toml."""
    return [
        _REDUNDANT_CHARACTER_CLASS.sub(
            r"\1", str(step.get("pattern", {}).get("Regex", step["type"]))
        )
        for component in _SPLITTING_COMPONENTS
        for step in spec.options[component]
        if step["type"] != "NFC" and (step["type"] != "ByteLevel" or step.get("use_regex"))
    ]


def _load_pre_tokenizer_steps() -> dict[str, list[str]]:
    return {
        name: entry["steps"]
        for entry in load_config_tables()["pre_tokenizers"]
        for name in entry["names"].split()
    }


def _has_rebuilt_pre_tokenizer(model: Checkpoint, spec: TokenizerSpec, source: Checkpoint) -> bool:
    """Whether `model` has exactly the steps that transformers builds when it loads `source`."""
    config = read_json_or_empty(model, "tokenizer_config.json")
    source_config = read_json_or_empty(source, "tokenizer_config.json")
    class_name = str(config.get("tokenizer_class"))
    if "backend" not in config or not (entry := load_config_tables()["rebuilt"].get(class_name)):
        return False
    source_class_name = str(source_config.get("tokenizer_class", class_name)).removesuffix("Fast")
    if source_class_name != class_name and not source.architecture.startswith(entry["model_type"]):
        return False
    return _list_splitting_steps(spec) == _load_pre_tokenizer_steps()[entry["name"]]
