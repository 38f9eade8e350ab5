"""Parse and write the JSON files of a model."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from finecut.formats.errors import FinecutError
from finecut.formats.tensors.raw_array import RawArray

MAX_BYTES = 256_000_000
MAX_DEPTH = 64

_INTEGER_ARRAY = re.compile(r"(?<=: )\[\n[\d\s,\[\]]*\]")


def parse_object(text: bytes, origin: Path | str) -> dict[str, Any]:
    """Parse a JSON object. Duplicate keys are rejected, since loaders differ in which they use."""

    def build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise FinecutError(f"{origin} has the duplicate key {key!r}. Get a clean copy.")
        return result

    try:
        value = json.loads(text, object_pairs_hook=build_unique_dict)
    except (ValueError, RecursionError) as error:
        raise FinecutError(f"{origin} is not valid JSON ({error}). Get a clean copy.") from None
    if not isinstance(value, dict):
        raise FinecutError(f"{origin} is not a JSON object. Get a clean copy.")
    if _is_too_deep(value):
        raise FinecutError(f"{origin} is nested over {MAX_DEPTH} levels deep. Get a clean copy.")
    return value


def _is_too_deep(value: dict[str, Any]) -> bool:
    """Nesting that the parser accepts can still overflow the stack of a later traversal."""
    nodes: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        child_lists = (node.values() if type(node) is dict else node for node in nodes)
        nodes = [
            child for children in child_lists for child in children if type(child) in (dict, list)
        ]
        if not nodes:
            return False
    return True


def check_size(file: RawArray, origin: Path) -> RawArray:
    """Return `file`, or reject it as too large: parsing takes many times its size in memory."""
    if file.nbytes > MAX_BYTES:
        raise FinecutError(f"{origin} is larger than {MAX_BYTES:,} bytes. Get a clean copy.")
    return file


def read_object(files: Mapping[str, RawArray], directory: Path, name: str) -> dict[str, Any]:
    """Parse the JSON file `name` of a model. Return an empty dict if it is absent."""
    if name not in files:
        return {}
    return parse_object(check_size(files[name], directory / name).tobytes(), directory / name)


def dump_json(value: Any) -> bytes:
    """Return indented JSON with each integer array on one line, so long lists stay compact."""
    text = json.dumps(value, indent=2, ensure_ascii=False)
    text = _INTEGER_ARRAY.sub(lambda match: "".join(match[0].split()), text)
    # A lone surrogate can only occur inside a string, where its backslash escape is valid JSON.
    return (text + "\n").encode(errors="backslashreplace")


def flatten_object(value: dict[str, Any], depth: int = 8) -> dict[str, Any]:
    """Flatten up to `depth` levels of nested objects into one, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, item in value.items():
        if isinstance(item, dict) and item and depth:
            flat |= {
                f"{key}.{child_key}": leaf
                for child_key, leaf in flatten_object(item, depth - 1).items()
            }
        else:
            flat[key] = item
    return flat
