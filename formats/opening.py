"""Open a model from a local path or a Hugging Face Hub id."""

from dataclasses import replace
from glob import escape
from pathlib import Path

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.gguf.checkpoint import open_gguf
from finecut.formats.hub import HubId, download_model, find_single_gguf, parse_snapshot_path
from finecut.formats.io.paths import expand_path
from finecut.formats.safetensors.checkpoint import open_safetensors_directory

Source = str | Path | Checkpoint
"""A model directory, a GGUF file or any of its shards, a hub id, or an open checkpoint."""


def open_model(source: Source, *, weights: bool = True) -> Checkpoint:
    """Memory-map a model's files and validate their headers.

    Args:
        source: A model directory, a GGUF file or any of its shards, or a hub id such as
            `org/name`, `org/name@revision` or `org/name/file.gguf`. An existing path takes
            precedence over a hub id. A `Checkpoint` is returned unchanged.
        weights: If false, a safetensors model requires and downloads only its config and
            tokenizer files, and has no tensors. A GGUF is always opened in full.

    Returns:
        An immutable checkpoint whose tensors are read on demand.

    Raises:
        FinecutError: If `source` does not exist, cannot be read or downloaded, is malformed, or
            is in an unsupported format such as a pickle checkpoint.
    """
    if isinstance(source, Checkpoint):
        return source
    path = expand_path(source)
    try:
        if path.is_dir() and (hub_id := parse_snapshot_path(path)):
            return replace(_open_path(path, weights), name=str(hub_id), revision=hub_id.revision)
        if path.exists():
            return _open_path(path, weights)
        if first_shards := sorted(path.parent.glob(f"{escape(path.stem)}-00001-of-?????.gguf")):
            return open_gguf(first_shards[0])
    except OSError as error:
        raise FinecutError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    if isinstance(source, str) and (hub_id := HubId.parse(source)):
        path, commit = download_model(hub_id, weights)
        return replace(_open_path(path, weights), name=str(hub_id), revision=commit)
    raise FinecutError(
        f"{source} does not exist. Pass a model directory, a GGUF file, or a hub id like org/name."
    )


def _open_path(path: Path, weights: bool) -> Checkpoint:
    if path.is_dir():
        if gguf_name := find_single_gguf([entry.name for entry in path.iterdir()], str(path)):
            return open_gguf(path / gguf_name)
        return open_safetensors_directory(path, weights)
    if path.suffix == ".safetensors":
        raise FinecutError(f"{path} is only part of a model. Pass its directory, {path.parent}.")
    return open_gguf(path)
