"""List the files of a model directory, classify them by role, and find the shards."""

import json
import os
import posixpath
import re
from enum import Enum, auto
from pathlib import Path
from typing import Any

from finecut.formats.errors import FinecutError
from finecut.formats.io.json_text import check_size, parse_object
from finecut.formats.io.shard_names import (
    list_shard_names,
    parse_shard_count,
    require_shards,
    strip_shard_suffix,
)
from finecut.formats.tensors.raw_array import map_file

MANIFEST_FILE = "finecut-manifest.json"
INDEX_FILE = "model.safetensors.index.json"
MAX_FILES = 10_000
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


class FileRole(Enum):
    LOADED = auto()
    """Read by a loader. This is the default for unknown files, so that an audit covers them."""
    WEIGHTS = auto()
    DOCUMENTATION = auto()
    """Documentation: model card, licences, images. Copied, but not covered by a manifest."""
    IGNORED = auto()
    """Neither covered nor copied: files that would be stale in a copy, or are not the model's."""


_SKIPPED_DIRECTORIES = (".git", ".cache")
# Config keys whose values are paths that transformers or mlx-lm opens.
_PATH_KEYS = {
    "configuration_files": FileRole.LOADED,
    "fast_tokenizer_files": FileRole.LOADED,
    "model_file": FileRole.LOADED,
    "transformers_weights": FileRole.WEIGHTS,
}
# The first match determines the role.
_ROLE_PATTERNS = (
    (FileRole.LOADED, r"additional_chat_templates/[^/]*\.jinja"),
    (
        FileRole.IGNORED,
        r"(.*/)?(\.DS_Store|\._.*|training_args\.bin)|.*\.(sig|sigstore|sigstore\.json)",
    ),
    (FileRole.IGNORED, r"finecut-manifest\.json|.*\.manifest\.json"),
    (
        FileRole.WEIGHTS,
        r".*\.(safetensors|gguf|bin|pth?|ckpt|pkl|h5|msgpack|ot|tflite|onnx(_data)?)",
    ),
    (FileRole.WEIGHTS, r".*\.(safetensors|bin|h5|msgpack)\.index\.json"),
    (FileRole.LOADED, r".*\.(py|pyc|so|jinja)|(merges|vocab|tokens|requirements)\.txt"),
    (FileRole.DOCUMENTATION, r".*\.(md|rst|txt|pdf|html|png|jpe?g|gif|svg|webp|mp4|log)|\.git\w+"),
    (
        FileRole.DOCUMENTATION,
        r"(.*/)?(licen[cs]e|notice|readme)[^./]*|\w+_results\.json|trainer_state\.json",
    ),
    (FileRole.LOADED, r"\w+_tokenizer/[^/]+"),  # A processor's second tokenizer.
    (FileRole.IGNORED, r".*/.*"),
)


def get_file_role(name: str) -> FileRole:
    """Return the role of a file, given its path relative to the model directory."""
    matches = (role for role, pattern in _ROLE_PATTERNS if re.fullmatch(pattern, name, re.I | re.S))
    return next(matches, FileRole.LOADED)


def classify_files(directory: Path) -> dict[str, FileRole]:
    """Return the role of each file that a loader can reach, sorted by relative path."""
    roles = {name: get_file_role(name) for name in list_files(directory)}
    for name, role in find_referenced_files(directory).items():
        if (directory / name).is_file() and roles.get(name) not in (
            FileRole.LOADED,
            FileRole.WEIGHTS,
        ):
            roles[name] = role
    return dict(sorted(roles.items()))


def list_files(directory: Path) -> list[str]:
    """Return the relative path of every file outside `.git` and `.cache`, following symbolic links.

    A link can point to any directory on the machine, so documentation behind one is excluded.
    """
    names, entry_count = [], 0
    resolved_paths = {directory: directory.resolve()}
    for parent_name, subdirectories, files in os.walk(directory, followlinks=True):
        parent = Path(parent_name)
        relative = parent.relative_to(directory)
        resolved = resolved_paths[parent] = parent.resolve()
        ancestors = (resolved_paths[directory / ancestor] for ancestor in relative.parents)
        if any(ancestor.is_relative_to(resolved) for ancestor in ancestors):
            raise FinecutError(
                f"{parent} is a symbolic link loop: it leads back to {resolved}, which contains "
                "it. Remove the link."
            )
        subdirectories[:] = [name for name in subdirectories if name not in _SKIPPED_DIRECTORIES]
        is_linked = resolved != resolved_paths[directory] / relative
        paths = ((relative / name).as_posix() for name in files)
        names += [
            name
            for name in paths
            if not (is_linked and get_file_role(name) is FileRole.DOCUMENTATION)
        ]
        if (entry_count := entry_count + len(subdirectories) + len(files)) > MAX_FILES:
            raise FinecutError(
                f"{directory} contains over {MAX_FILES:,} files, counting those behind symbolic "
                "links. Pass the directory of a single model."
            )
    return sorted(names)


def find_referenced_files(directory: Path) -> dict[str, FileRole]:
    """Return the role of each file that the index or a config references, even if it is absent."""
    roles: dict[str, FileRole] = {}
    weight_map = _read_config(directory / INDEX_FILE).get("weight_map")
    if isinstance(weight_map, dict):  # `read_index` rejects paths with a directory.
        shards = (name for name in weight_map.values() if isinstance(name, str))
        roles = {name: FileRole.WEIGHTS for name in shards if "/" not in name}
    config_names = ["config.json", "tokenizer_config.json"]
    for config_name in config_names:
        config = _read_config(directory / config_name)
        for key, role in _PATH_KEYS.items():
            value = config.get(key)
            for reference in value if isinstance(value, list | dict) else [value]:
                if not isinstance(reference, str):
                    continue
                if posixpath.isabs(reference) or ".." in reference.split("/"):
                    raise FinecutError(
                        f"{key} in {directory / config_name} names {reference!r}, which may be "
                        "outside the model's directory. Use a relative path without `..`."
                    )
                name = posixpath.normpath(reference)
                if key == "configuration_files" and config_name == "config.json":
                    config_names += [name] if name not in roles and name != config_name else []
                roles[name] = role
    return roles


def _read_config(path: Path) -> dict[str, Any]:
    """Return an empty dict for a missing or malformed file: the code that requires it raises."""
    try:
        config = json.loads(check_size(map_file(path), path).tobytes())
    except FinecutError, ValueError, RecursionError:
        return {}
    return config if isinstance(config, dict) else {}


def select_shards(names: list[str], weight_map: dict[str, str]) -> list[str]:
    """Return the file names of the model's shards, including expected ones that are not in `names`.

    `weight_map` takes precedence unless it is stale: mlx-lm ignores the index, and can leave an
    outdated one in its output.
    """
    indexed = sorted(set(weight_map.values()))
    present = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    if indexed and set(indexed) <= set(present):
        return indexed
    if "model.safetensors" in present:
        return ["model.safetensors"]
    # mlx-lm leaves numbered checkpoints beside the adapter that it loads.
    adapter = [name for name in present if name == "adapters.safetensors"]
    present = [name for name in present if name.startswith("model")] or adapter or present
    shard_sets: dict[tuple[str, int], list[str]] = {}
    for name in present:
        shard_sets.setdefault((strip_shard_suffix(name), parse_shard_count(name)), []).append(name)
    for (_, shard_count), shards in shard_sets.items():
        if len(shards) == shard_count > 1:
            return sorted(shards)
    # No shard set is complete. The first incomplete one suffices to report a missing shard.
    incomplete = next(
        (shards[0] for (_, shard_count), shards in shard_sets.items() if shard_count > 1), None
    )
    return indexed or (list_shard_names(incomplete) if incomplete else sorted(present))


def find_shards(directory: Path, names: list[str]) -> tuple[list[Path], dict[str, str]]:
    """Return the shard paths and the index's `weight_map`, which is empty if the index is stale."""
    weight_map = read_index(directory / INDEX_FILE) if INDEX_FILE in names else {}
    shards = select_shards(names, weight_map)
    is_current = set(weight_map.values()) == set(shards)
    return require_shards(directory, shards), weight_map if is_current else {}


def read_index(path: Path) -> dict[str, str]:
    weight_map = parse_object(check_size(map_file(path), path).tobytes(), path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(shard, str) and shard.isprintable() and "/" not in shard
        for shard in weight_map.values()
    ):
        raise FinecutError(
            f"weight_map in {path} must map each tensor to a file in the same directory. "
            "Download the model again."
        )
    return weight_map
