"""The rules in data/tied_heads.toml: how to untie an LM head, and where a runtime prevents it."""

import re
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from finecut.formats.checkpoint import Checkpoint, UntieVersion

TIE_KEY = "tie_word_embeddings"


@dataclass(frozen=True)
class UntieRestriction:
    """A runtime that rejects or misreads these architectures once they are untied."""

    container: str
    runtime: str
    architectures: list[str]
    embedding: str = ".*"
    """A pattern for the name of the embedding matrix, if only one tensor layout is affected."""
    alternative: str = ""
    """A sentence for the error message, on how to get a copy that can be untied."""


@cache
def _load_rules() -> dict[str, Any]:
    return tomllib.loads((files("finecut.formats") / "data/tied_heads.toml").read_text())


def list_untie_restrictions() -> list[UntieRestriction]:
    return [UntieRestriction(**entry) for entry in _load_rules()["restrictions"]]


def find_untie_restriction(model: Checkpoint) -> UntieRestriction | None:
    """Return the restriction on untying `model`, or on the language model that it wraps."""
    configs = _walk_configs(model.read_json("config.json"))
    architectures = [model.architecture, *(config.get("model_type") for config in configs)]
    for restriction in list_untie_restrictions():
        if (
            restriction.container == model.format
            and any(name in restriction.architectures for name in architectures)
            and re.fullmatch(restriction.embedding, model.embedding or "", re.DOTALL)
        ):
            return restriction
    return None


def derive_head_name(embedding_name: str, version: UntieVersion) -> str:
    """Return the safetensors name of the LM head that belongs to this embedding matrix."""
    rules = _load_rules()["unversioned_head_names" if version is None else "head_names"]
    return next(
        match.expand(rule["head"])
        for rule in rules
        if (match := re.fullmatch(rule["embedding"], embedding_name, re.DOTALL))
    )


def clear_tie_flags(config: dict[str, Any], version: UntieVersion) -> None:
    """Set `tie_word_embeddings` to false in `config` and in its language model's config."""
    sections: Iterable[object]
    sections = [config, config.get("text_config")] if version is None else _walk_configs(config)
    for section in sections:
        if isinstance(section, dict):
            section[TIE_KEY] = False


def _walk_configs(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield `config` and each nested config on the path to the language model's."""
    pending = [config]
    while pending:
        yield (section := pending.pop())
        children = (section.get(key) for key in _load_rules()["nested_config_keys"])
        pending += [child for child in children if isinstance(child, dict)]
