"""Compare the metadata keys and files of two models of the same format literally."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from finecut.audit.change_messages import format_value
from finecut.audit.results import Finding
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.io.json_text import flatten_object, read_object
from finecut.formats.support.formatting import format_list, pluralize
from finecut.formats.tensors.raw_array import RawArray, are_arrays_equal

_ABSENT = object()
# Messages show longer lists and strings from their first difference, instead of in full.
_MAX_LIST_LENGTH = 8
_MAX_STRING_LENGTH = 60


def compare_metadata_keys(original: Checkpoint, received: Checkpoint) -> Iterator[Finding]:
    for key in {**original.metadata, **received.metadata}:
        values = original.metadata.get(key), received.metadata.get(key)
        if values[0] != values[1]:
            decoded_values = (value.decoded if value else _ABSENT for value in values)
            yield Finding(key, f"{key} {_describe_change(*decoded_values)}.")


def compare_files(original: Checkpoint, received: Checkpoint, exact: bool) -> Iterator[Finding]:
    """Unless `exact` is set, ignore differences in JSON formatting and key order."""
    for name in sorted({*original.files, *received.files}):
        original_file, received_file = original.files.get(name), received.files.get(name)
        if original_file is None or received_file is None:
            yield Finding(name, f"{name} was {'removed' if original_file else 'added'}.")
        elif not are_arrays_equal(original_file, received_file):
            changes = _list_json_changes(name, original_file, received_file)
            if changes:
                yield Finding(name, f"In {name}, {format_list(changes)}.")
            elif changes is None or exact:
                yield Finding(name, f"{name} was modified.")


def _list_json_changes(name: str, *contents: RawArray) -> list[str] | None:
    """Describe each key that differs. Return None unless both files contain a JSON object."""
    if not name.endswith(".json"):
        return None
    try:
        original, received = (
            flatten_object(read_object({name: content}, Path(), name)) for content in contents
        )
    except FinecutError:
        return None
    changes = []
    for key in {**original, **received}:
        values = original.get(key, _ABSENT), received.get(key, _ABSENT)
        if _is_different(*values):
            changes.append(f"{key} {_describe_change(*values)}")
    return changes


def _is_different(original: Any, received: Any) -> bool:
    # Comparing the reprs too makes NaN equal to NaN.
    return bool(original != received) and repr(original) != repr(received)


def _describe_change(original: Any, received: Any) -> str:
    if original is _ABSENT:
        return f"was added: {_summarize_value(received)}"
    if received is _ABSENT:
        return "was removed"
    if _is_long_list(original) and isinstance(received, list) and len(original) == len(received):
        item_pairs = enumerate(zip(original, received, strict=True))
        if indices := [index for index, pair in item_pairs if _is_different(*pair)]:
            first_change = _describe_change(original[indices[0]], received[indices[0]])
            return f"differs in {pluralize(len(indices), 'item')}; item {indices[0]} {first_change}"
    elif _is_long_string(original) and isinstance(received, str):
        character_pairs = enumerate(zip(original, received, strict=False))
        offset = next(
            (index for index, pair in character_pairs if pair[0] != pair[1]),
            min(len(original), len(received)),
        )
        return (
            f"differs from character {offset}: {format_value(original[offset:])} became "
            f"{format_value(received[offset:])}"
        )
    if not _is_different(original, received):
        return "changed its type"
    return f"changed from {_summarize_value(original)} to {_summarize_value(received)}"


def _is_long_list(value: Any) -> bool:
    return isinstance(value, list) and len(value) > _MAX_LIST_LENGTH


def _is_long_string(value: Any) -> bool:
    return isinstance(value, str) and len(value) > _MAX_STRING_LENGTH


def _summarize_value(value: Any) -> str:
    return f"a list of {len(value):,} items" if _is_long_list(value) else format_value(value)
