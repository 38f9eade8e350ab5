"""Find added or modified files that can change what a loader reads or executes."""

import re
from collections.abc import Iterator
from typing import Any

from finecut.audit.change_messages import format_value
from finecut.audit.results import Finding
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.safetensors.checkpoint import SafetensorsCheckpoint
from finecut.formats.tensors.raw_array import are_arrays_equal, map_file

_CODE_FILE = re.compile(r".*\.(py|pyc|so)", re.I | re.S)
# Files that other checks compare semantically, and that a converter may rewrite or omit.
_RECOGNIZED_FILE = re.compile(
    r"(generation_|tokenizer_)?config\.json|tokenizer\.(json|model)|vocab\.json|merges\.txt"
    r"|(special_tokens_map|added_tokens|chat_template)\.json|.*\.jinja"
)
# Quantizers add these files, and the loader of a text model does not read them.
_HARMLESS_FILE = re.compile(
    r"(video_)?(pre)?processor_config\.json|recipe\.yaml|hf_quant_config\.json"
)
# Config keys that redirect a loader to another file.
_TARGET_BY_REDIRECT_KEY = {
    **dict.fromkeys(("auto_map", "model_file", "custom_pipelines"), "code that a loader would run"),
    "transformers_weights": "other weights to load",
    "configuration_files": "another config to load",
    "fast_tokenizer_files": "another tokenizer to load",
}


def read_json_or_empty(model: Checkpoint, name: str) -> dict[str, Any]:
    """Return the JSON file `name`, or an empty dict for a GGUF, which has no such files."""
    return model.read_json(name) if isinstance(model, SafetensorsCheckpoint) else {}


def find_custom_code(original: Checkpoint, received: Checkpoint) -> Iterator[Finding]:
    """Report new or modified code files, and config keys that redirect a loader."""
    for name in filter(_CODE_FILE.fullmatch, received.files):
        if change := _describe_file_change(original, received, name):
            yield Finding(name, f"{name} {change}: code that a loader may run.")
    for name in ("config.json", "tokenizer_config.json"):
        original_config = read_json_or_empty(original, name)
        received_config = read_json_or_empty(received, name)
        for key, target in _TARGET_BY_REDIRECT_KEY.items():
            if (value := received_config.get(key)) and value != original_config.get(key):
                yield Finding(key, f"{key} in {name} refers to {target}: {format_value(value)}.")


def find_unrecognized_files(original: Checkpoint, received: Checkpoint) -> Iterator[Finding]:
    for name in received.files:
        is_recognized = _RECOGNIZED_FILE.fullmatch(name) or _CODE_FILE.fullmatch(name)
        if not is_recognized and (change := _describe_file_change(original, received, name)):
            is_harmless = _HARMLESS_FILE.fullmatch(name) and name not in original.files
            message = f"{name} {change}, and a loader may read it."
            yield Finding(name, message, status="harmless" if is_harmless else "changed")


def find_extra_weight_data(original: Checkpoint, received: Checkpoint) -> Iterator[Finding]:
    """Report weight files besides the shards, and stray bytes. Removing either is harmless."""
    for name, path in received.other_weights.items():
        original_path = original.other_weights.get(name)
        if original_path is None or not are_arrays_equal(map_file(original_path), map_file(path)):
            change = "was modified" if original_path else "was added"
            yield Finding(name, f"{name} {change}: a weight file that a loader may read.")
    if received.stray_bytes and not _has_identical_files(original, received):
        yield from find_stray_bytes(received)


def find_stray_bytes(model: Checkpoint) -> Iterator[Finding]:
    for name, offset in model.stray_bytes.items():
        yield Finding(name, f"{name} contains data outside its tensors, at byte {offset:,}.")


def _describe_file_change(original: Checkpoint, received: Checkpoint, name: str) -> str | None:
    if name not in original.files:
        return "was added"
    return None if are_arrays_equal(original.files[name], received.files[name]) else "was modified"


def _has_identical_files(original: Checkpoint, received: Checkpoint) -> bool:
    original_paths, received_paths = (
        [path for path in model.inputs if path.exists()] for model in (original, received)
    )
    return len(original_paths) == len(received_paths) and all(
        are_arrays_equal(map_file(original_path), map_file(received_path))
        for original_path, received_path in zip(original_paths, received_paths, strict=True)
    )
