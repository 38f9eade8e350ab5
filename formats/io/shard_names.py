"""The `-00001-of-00003` naming that split GGUFs and safetensors shards share."""

import re
from pathlib import Path

from finecut.formats.errors import FinecutError

_SHARD_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.\w+)")


def format_shard_name(name: str, number: int, count: int) -> str:
    """Return the name of shard `number` (1-based) of the model whose unsharded name is `name`."""
    path = Path(name)
    return f"{path.stem}-{number:05}-of-{count:05}{path.suffix}"


def strip_shard_suffix(name: str) -> str:
    """Return `name` without its shard number and shard count."""
    return match[1] + match[4] if (match := _SHARD_NAME.fullmatch(name)) else name


def parse_shard_count(name: str) -> int:
    """Return the shard count in `name`, or 0 if it is not a valid shard name."""
    match = _SHARD_NAME.fullmatch(name)
    return int(match[3]) if match and 1 <= int(match[2]) <= int(match[3]) else 0


def list_shard_names(name: str) -> list[str]:
    """Return the names of all shards of the set that `name` belongs to, in order."""
    count, base_name = parse_shard_count(name), strip_shard_suffix(name)
    return [format_shard_name(base_name, number, count) for number in range(1, count + 1)] or [name]


def require_shards(directory: Path, names: list[str]) -> list[Path]:
    for name in names:
        if not (directory / name).exists():
            required = f"all {len(names)} shards into one directory" if len(names) > 1 else "it"
            raise FinecutError(f"{name} is missing from {directory}. Download {required}.")
    return [directory / name for name in names]
