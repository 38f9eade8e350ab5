"""Compare two models' config values semantically, since converters rename the keys."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.resources import files
from math import isclose, log, sqrt
from typing import Any

from finecut.audit.change_messages import build_change_finding, format_value
from finecut.audit.results import Finding
from finecut.formats.architectures import find_family
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.safetensors.checkpoint import GENERATION_CONFIG_FILE, SafetensorsCheckpoint

_CONFIG_KEY_PREFIX = re.compile(
    r"^(text_config\.)?(rope_(parameters|scaling)\.(full_attention\.)?)?"
)
_GGUF_SAMPLING_PREFIX = "general.sampling."


@cache
def load_config_tables() -> dict[str, Any]:
    return tomllib.loads((files("finecut.audit") / "data/config.toml").read_text())


def compare_configs(original: Checkpoint, received: Checkpoint) -> Iterator[Finding]:
    if _has_different_architecture(original, received):
        yield build_change_finding("architecture", original.architecture, received.architecture)

    original_shared, original_other = _normalize_config(original)
    received_shared, received_other = _normalize_config(received)
    if original.format != received.format:
        original_shared = _drop_precomputed_rope_scaling(original_shared)
        received_shared = _drop_precomputed_rope_scaling(received_shared)
    for name in original_shared:
        values = original_shared[name], received_shared[name]
        if None not in values and _is_different(*values):
            yield build_change_finding(name, *values)

    if original.format == received.format:
        yield from _compare_other_values(original_other, received_other, received)
    elif received.format == "gguf":
        for key in sorted(received_other.keys() & _list_architecture_keys(received)):
            message = (
                f"{received.architecture}.{key} is {format_value(received_other[key])}, and has "
                "no known counterpart in config.json to compare it with."
            )
            yield Finding(key, message, status="not_compared")

    yield from _compare_generation_configs(original, received)
    if received.stored_head_name and received.is_tied and not original.is_tied:
        yield build_change_finding("tie of the head to the input table", False, True)
    if _is_head_missing(received) and not _is_head_missing(original):
        message = "config.json sets tie_word_embeddings to false, but the LM head is missing."
        yield Finding("head", message)


def _has_different_architecture(original: Checkpoint, received: Checkpoint) -> bool:
    models, is_same_format = (original, received), original.format == received.format
    distinct_types = load_config_tables()["model_types"]["distinct_in_family"]
    if is_same_format and any(model.architecture in distinct_types for model in models):
        return original.architecture != received.architecture
    families = {getattr(find_family(model), "name", model.architecture) for model in models}
    return len(families) > 1 and (is_same_format or all(map(find_family, models)))


def _is_head_missing(model: Checkpoint) -> bool:
    return not model.stored_head_name and model.config.get("tie_word_embeddings") is False


def _list_architecture_keys(model: Checkpoint) -> set[str]:
    """Return the GGUF keys in the architecture's namespace, without that prefix."""
    prefix = f"{model.architecture}."
    return {key.removeprefix(prefix) for key in model.config if key.startswith(prefix)}


def _normalize_config(model: Checkpoint) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the `shared` values of config.toml by name (None if unknown), and the other keys."""
    is_gguf = model.format == "gguf"
    section = "gguf" if is_gguf else "config"
    prefix = re.compile(f"^{re.escape(model.architecture)}\\.") if is_gguf else _CONFIG_KEY_PREFIX
    # The most deeply nested key takes precedence, as in transformers.
    values = {
        prefix.sub("", key): model.config[key]
        for key in sorted(model.config, key=lambda key: key.count("."))
        if model.config[key] is not None
    }
    family_name = getattr(find_family(model), "name", "")
    shared, defaults, shared_keys = {}, {}, set[str]()
    for name, entry in load_config_tables()["shared"].items():
        keys = entry[section].split()
        shared[name] = next((values[key] for key in keys if key in values), None)
        default = entry.get(f"{section}_default", entry.get("default"))
        defaults[name] = entry.get(f"{section}_defaults", {}).get(family_name, default)
        shared_keys.update(keys)
    with suppress(TypeError, ArithmeticError, ValueError):  # Invalid values are compared as is.
        _fill_derived_values(shared, values, is_gguf)

    harmless_key = _compile_harmless_pattern(section)
    return (
        {name: defaults[name] if value is None else value for name, value in shared.items()},
        {
            key: value
            for key, value in values.items()
            if key not in shared_keys
            and not harmless_key.fullmatch(key)
            and not key.startswith(_GGUF_SAMPLING_PREFIX)
        },
    )


def _compile_harmless_pattern(section: str) -> re.Pattern[str]:
    return re.compile(load_config_tables()[section]["harmless"], re.VERBOSE)


def _fill_derived_values(shared: dict[str, Any], values: Mapping[str, Any], is_gguf: bool) -> None:
    """Derive values as a loader does, so that an explicit default equals an omitted one."""
    if shared["rope scaling"] in ("default", "mrope"):
        shared["rope scaling"] = None
    if values.get("use_sliding_window") is False:
        shared["sliding window"] = None
    if sections := shared["rope sections"]:
        shared["rope sections"] = sections[:3] if sections[3:] == [0] else sections
    shared["number of layers"] -= values.get("nextn_predict_layers", 0)
    if linear_flags := shared["linear attention layers"]:
        shared["linear attention layers"] = [
            layer for layer, is_linear in enumerate(linear_flags) if is_linear
        ]
    elif layer_types := values.get("layer_types"):
        shared["linear attention layers"] = [
            layer for layer, layer_type in enumerate(layer_types) if "linear" in layer_type
        ]
    head_count = shared["number of heads"]
    fixed_default_types = load_config_tables()["model_types"]["fixed_head_defaults"]
    if not any(name in values.get("model_type", "") for name in fixed_default_types):
        shared["number of key-value heads"] = shared["number of key-value heads"] or head_count
        shared["head width"] = shared["head width"] or shared["width"] // head_count
        shared["value head width"] = shared["value head width"] or shared["head width"]
    if is_gguf and shared["rotated share of a head"]:
        shared["rotated share of a head"] /= shared["head width"]
    if "long_factor" in values and not shared["rope attention factor"]:
        base_length = shared["context length before rope scaling"]
        shared["rope attention factor"] = sqrt(
            1 + log(max(1, shared["context length"] / base_length), base_length)
        )


def _drop_precomputed_rope_scaling(shared: dict[str, Any]) -> dict[str, Any]:
    """A GGUF stores these scaling types as factor tensors, which are compared as tensors."""
    if shared["rope scaling"] in ("llama3", "longrope", "su", "dynamic"):
        return shared | {"rope scaling": "none", "rope scaling factor": 1.0}
    return shared


def _compare_other_values(
    original_values: Mapping[str, Any], received_values: Mapping[str, Any], received: Checkpoint
) -> Iterator[Finding]:
    tables = load_config_tables()["config"]
    defaults = tables["defaults"] | tables["family_defaults"].get(received.architecture, {})
    for key in {**original_values, **received_values}:
        default = defaults.get(key)
        values = original_values.get(key, default), received_values.get(key, default)
        if _is_different(*values):
            # llama.cpp ignores keys outside its namespaces.
            is_ignored = (
                received.format == "gguf"
                and key in received_values
                and key not in _list_architecture_keys(received)
            )
            finding = build_change_finding(f"setting {key}", *values)
            is_harmless = is_ignored or _is_layer_pattern_expansion(key, *values)
            yield replace(finding, status="harmless") if is_harmless else finding


def _is_layer_pattern_expansion(key: str, original: Any, received: Any) -> bool:
    """Whether transformers replaced an implicit layer pattern with periodic `layer_types`."""
    if key == "sliding_window_pattern":
        return received is None
    if key != "layer_types" or original is not None or not isinstance(received, list):
        return False
    return any(received[period:] == received[:-period] for period in (1, 2, 4, 6))


def _compare_generation_configs(original: Checkpoint, received: Checkpoint) -> Iterator[Finding]:
    original_config, received_config = map(_read_generation_config, (original, received))
    is_from_gguf = original.format == "gguf" and received.format != "gguf"
    for key in {**original_config, **received_config}:
        # A GGUF has no key for most of these values, and older converters copy none of them.
        is_dropped = key not in received_config and received.format == "gguf"
        is_restored = key not in original_config and is_from_gguf
        values = original_config.get(key), received_config.get(key)
        if not is_dropped and not is_restored and _is_different(*values):
            yield build_change_finding(f"generation setting {key}", *values)


def _read_generation_config(model: Checkpoint) -> dict[str, Any]:
    """Return the values under their keys in generation_config.json, for either format."""
    if isinstance(model, SafetensorsCheckpoint):
        harmless_key = _compile_harmless_pattern("config")
        config = model.read_json(GENERATION_CONFIG_FILE)
        return {key: value for key, value in config.items() if not harmless_key.fullmatch(key)}
    names = {gguf_name: name for name, gguf_name in load_config_tables()["sampling"].items()}
    gguf_values = {
        key.removeprefix(_GGUF_SAMPLING_PREFIX): model.config[key]
        for key in model.config
        if key.startswith(_GGUF_SAMPLING_PREFIX)
    }
    return {names.get(gguf_name, gguf_name): value for gguf_name, value in gguf_values.items()}


def _is_different(original: Any, received: Any) -> bool:
    if isinstance(original, int | float) and isinstance(received, int | float):
        with suppress(OverflowError):
            if float in (type(original), type(received)):  # A GGUF stores float32.
                return not isclose(original, received, rel_tol=1e-6)
    return bool(original != received)
