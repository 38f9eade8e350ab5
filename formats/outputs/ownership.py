"""Find the files of an earlier output that are still exactly as finecut wrote them.

The manifest's last edit contains the hashes of what was written, so no other record is needed.
"""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.gguf.checkpoint import open_gguf
from finecut.formats.gguf.file import MANIFEST_KEY
from finecut.formats.manifest.digests import DigestCache, hash_array
from finecut.formats.manifest.schema import Manifest, load_manifest, parse_manifest
from finecut.formats.safetensors.checkpoint import open_safetensors_directory
from finecut.formats.safetensors.discovery import INDEX_FILE, MANIFEST_FILE
from finecut.formats.tensors.raw_array import map_file

_FileStates = tuple[tuple[Path, int, int, int], ...]


def find_manifest(path: Path) -> Manifest | None:
    """Return the manifest in the file `path`, or None if it is missing or not a manifest."""
    with suppress(FinecutError):
        if path.is_file():
            return load_manifest(path)
    return None


def list_owned_files(directory: Path, manifest: Manifest) -> list[Path]:
    """Return the unmodified files of the safetensors model in `directory`, its shards first."""
    expected = manifest.edits[-1].after
    names = []
    with suppress(FinecutError):
        shards = [shard.path for shard in open_safetensors_directory(directory).shards]
        if _hash_weights(directory, _get_file_states(shards)) == expected.weights:
            names += [*(shard.name for shard in shards), INDEX_FILE]
    for name, digest in expected.files.items():
        with suppress(FinecutError):
            if hash_array(map_file(directory / name)) == digest:
                names.append(name)
    paths = (directory / name for name in (*names, MANIFEST_FILE))
    return [path for path in paths if path.is_file() and not path.is_symlink()]


def list_owned_shards(path: Path) -> list[Path]:
    """Return all shards of the GGUF that `path` belongs to, if it is an unmodified output.

    Having a manifest is not enough: llama-quantize copies that key into its own output.
    """
    with suppress(FinecutError):
        model = open_gguf(path)
        if MANIFEST_KEY in model.shards[0].metadata:
            embedded_text = next(iter(model.read_manifest_copies().values()))
            expected = parse_manifest(embedded_text, str(path)).edits[-1].after
            shards = [shard.path for shard in model.shards]
            if (
                DigestCache().hash_metadata(model) == expected.metadata
                and _hash_weights(model.path, _get_file_states(shards)) == expected.weights
            ):
                return shards
    return []


def _get_file_states(paths: list[Path]) -> _FileStates:
    statuses = {path: path.stat() for path in paths}
    return tuple(
        (path, status.st_ino, status.st_size, status.st_ctime_ns)
        for path, status in statuses.items()
    )


@lru_cache(maxsize=4)
def _hash_weights(path: Path, file_states: _FileStates) -> str:
    """Nested claims validate one output several times. `file_states` is only the cache key."""
    model: Checkpoint = open_safetensors_directory(path) if path.is_dir() else open_gguf(path)
    digests = DigestCache()
    digests.prefetch(model.get_raw_arrays().values())
    return digests.hash_weights(model)
