"""A model in a single or sharded GGUF file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from finecut.formats.checkpoint import Checkpoint, UntieVersion, merge_shards
from finecut.formats.errors import FinecutError
from finecut.formats.gguf.file import MANIFEST_KEY, GgufFile, read_gguf
from finecut.formats.gguf.metadata import ARRAY, INT32, STRING, UINT16, MetadataValue
from finecut.formats.io.atomic_write import Segment
from finecut.formats.io.json_text import check_size
from finecut.formats.io.shard_names import (
    format_shard_name,
    list_shard_names,
    require_shards,
    strip_shard_suffix,
)
from finecut.formats.layout.embeddings import list_bias_and_scales
from finecut.formats.quantization.encoding import Encoding, GgmlEncoding, ScalarEncoding
from finecut.formats.quantization.ggml import get_block_types
from finecut.formats.tensors.raw_array import RawArray, map_file
from finecut.formats.tensors.tensor import Tensor
from finecut.formats.tokenizer.loading import read_gguf_vocabulary
from finecut.formats.tokenizer.vocabulary import Vocabulary

SUPPRESS_KEY = "tokenizer.ggml.suppress_tokens"
_SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")


@dataclass(frozen=True, eq=False)
class GgufCheckpoint(Checkpoint):
    format = "gguf"

    shards: tuple[GgufFile, ...]

    @property
    def architecture(self) -> str:
        return str(self.config.get("general.architecture", ""))

    @cached_property
    def config(self) -> Mapping[str, Any]:
        return {
            key: value.decoded
            for key, value in self.metadata.items()
            if not (key.startswith("tokenizer.") and value.value_type == ARRAY)
        }

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return read_gguf_vocabulary(self.path, self.metadata, self.token_row_count)

    @property
    def is_tied(self) -> bool:
        return self.stored_head_name is None

    @property
    def suppressed_ids(self) -> list[int]:
        ids = self.metadata[SUPPRESS_KEY].decoded if SUPPRESS_KEY in self.metadata else []
        return [i for i in ids if type(i) is int] if isinstance(ids, list) else []

    @property
    def inputs(self) -> list[Path]:
        return [*(shard.path for shard in self.shards), get_sidecar_path(self.path)]

    @property
    def container_headers(self) -> Mapping[str, object]:
        # llama.cpp reads metadata from the first shard only, so other shards' keys belong here.
        return {
            f"the header of shard {shard_index + 1}": (
                shard.version,
                _get_model_metadata(shard) if shard_index else None,
            )
            for shard_index, shard in enumerate(self.shards)
        }

    @property
    def stray_bytes(self) -> Mapping[str, int]:
        offsets = {shard.path.name: shard.stray_byte_offset for shard in self.shards}
        return {name: offset for name, offset in offsets.items() if offset is not None}

    def read_manifest_copies(self) -> dict[str, bytes]:
        copies = {}
        if value := self.shards[0].metadata.get(MANIFEST_KEY):
            text = value.decoded if value.value_type == STRING else ""
            copies[f"{MANIFEST_KEY} in {self.path}"] = text.encode(errors="surrogateescape")
        if (sidecar := get_sidecar_path(self.path)).exists():
            copies[str(sidecar)] = check_size(map_file(sidecar), sidecar).tobytes()
        return copies

    def list_shard_arrays(self) -> list[dict[str, RawArray]]:
        return self._assign_to_shards([shard.arrays for shard in self.shards])

    def with_untied_head(self, version: UntieVersion = 2) -> Self:
        module = self.head.removesuffix("weight")
        names = [self.head, *list_bias_and_scales(self.tensors, self.head)]
        return self.with_tensors(
            {"output." + name.removeprefix(module): self.tensors[name] for name in names}
        )

    def with_suppressed(self, ids: Sequence[int]) -> Self:
        return replace(
            self, metadata={**self.metadata, SUPPRESS_KEY: MetadataValue.from_array(INT32, ids)}
        )

    def pack(self, name: str, manifest: bytes) -> dict[str, list[Segment]]:
        files: dict[str, list[Segment]] = {}
        shard_count = len(self.shards)
        for shard_index, arrays in enumerate(self.list_shard_arrays()):
            shard = self.shards[shard_index]
            metadata = dict(_get_model_metadata(shard) if shard_index else self.metadata)
            if "split.count" in shard.metadata:
                metadata |= _build_split_metadata(shard_index, shard_count, len(self.tensors))
            file_name = (
                format_shard_name(strip_shard_suffix(name), shard_index + 1, shard_count)
                if shard_count > 1
                else name
            )
            files[file_name] = shard.pack(metadata, arrays, None if shard_index else manifest)
        return files | {get_sidecar_path(Path(name)).name: [manifest]}


def get_sidecar_path(path: Path) -> Path:
    """Return `NAME.manifest.json` for `NAME.gguf` or for any of its shards."""
    return path.with_name(strip_shard_suffix(path.name).removesuffix(".gguf") + ".manifest.json")


def open_gguf(path: Path) -> GgufCheckpoint:
    """Open a GGUF model from its only file, or from any of its shards."""
    shards = [read_gguf(path)]
    split_count = shards[0].metadata.get("split.count")
    if split_count and split_count.decoded not in (0, 1):
        if len(names := list_shard_names(path.name)) != split_count.decoded:
            raise FinecutError(
                f"{path} is one of {split_count.decoded} shards, but its name has no matching "
                "suffix. Restore the file names, as in NAME-00001-of-00003.gguf."
            )
        opened_shard, shard_paths = shards[0], require_shards(path.parent, names)
        shards = [
            opened_shard if shard_path == path else read_gguf(shard_path)
            for shard_path in shard_paths
        ]
    arrays = merge_shards({shard.path: shard.arrays for shard in shards})
    for shard_index, shard in enumerate(shards if len(shards) > 1 else []):
        for key, value in _build_split_metadata(shard_index, len(shards), len(arrays)).items():
            if shard.metadata.get(key) != value:
                raise FinecutError(
                    f"{shard.path} does not match the other shards: its {key} should be "
                    f"{value.decoded}. Download all {len(shards)} shards again."
                )
    encodings: dict[str, Encoding] = {
        block_type.name: GgmlEncoding(block_type.name, block_type)
        if block_type.block_size > 1
        else ScalarEncoding(block_type.name)
        for block_type in get_block_types().values()
    }
    return GgufCheckpoint(
        path=shards[0].path,
        name=strip_shard_suffix(path.name) if len(shards) > 1 else path.name,
        revision=None,
        tensors={
            name: Tensor(array.shape, encodings[array.dtype], (array,))
            for name, array in arrays.items()
        },
        metadata=_get_model_metadata(shards[0]),
        files={},
        other_weights={},
        shards=tuple(shards),
    )


def _get_model_metadata(shard: GgufFile) -> dict[str, MetadataValue]:
    container_keys = (*_SPLIT_KEYS, MANIFEST_KEY)
    return {key: value for key, value in shard.metadata.items() if key not in container_keys}


def _build_split_metadata(
    shard_index: int, shard_count: int, tensor_count: int
) -> dict[str, MetadataValue]:
    values = (
        MetadataValue.from_scalar(UINT16, shard_index),
        MetadataValue.from_scalar(UINT16, shard_count),
        MetadataValue.from_scalar(INT32, tensor_count),
    )
    return dict(zip(_SPLIT_KEYS, values, strict=True))
