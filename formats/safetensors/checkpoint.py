"""A model in a directory of safetensors files, as transformers and mlx-lm save it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from finecut.formats.checkpoint import Checkpoint, UntieVersion, merge_shards
from finecut.formats.errors import FinecutError
from finecut.formats.io import json_text
from finecut.formats.io.atomic_write import Segment
from finecut.formats.layout.embeddings import list_bias_and_scales
from finecut.formats.layout.tied_heads import TIE_KEY, clear_tie_flags, derive_head_name
from finecut.formats.safetensors.discovery import (
    INDEX_FILE,
    MANIFEST_FILE,
    PICKLE_SUFFIXES,
    FileRole,
    classify_files,
    find_shards,
    get_file_role,
)
from finecut.formats.safetensors.file import SafetensorsFile, build_pickle_error, read_safetensors
from finecut.formats.safetensors.quantized_tensors import join_tensors
from finecut.formats.tensors.raw_array import RawArray, map_file, wrap_bytes
from finecut.formats.tokenizer.loading import read_directory_vocabulary
from finecut.formats.tokenizer.vocabulary import Vocabulary

CONFIG_FILE, GENERATION_CONFIG_FILE = "config.json", "generation_config.json"
_TOKENIZER_FILES = {"tokenizer.json", "tokenizer.model", "vocab.json", "chat_template.jinja"}
_GENERATION_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True, eq=False)
class SafetensorsCheckpoint(Checkpoint):
    format = "safetensors"

    shards: tuple[SafetensorsFile, ...]
    file_names: tuple[str, ...]
    """The relative path of every file that a loader can reach, sorted."""

    def with_json(self, name: str, value: Mapping[str, Any]) -> Self:
        """Return this model with `value` in the JSON file `name`. An equal file keeps its bytes."""
        if value == self.read_json(name):
            return self
        return replace(self, files={**self.files, name: wrap_bytes(json_text.dump_json(value))})

    @property
    def architecture(self) -> str:
        return str(self.config.get("model_type", ""))

    @cached_property
    def config(self) -> Mapping[str, Any]:
        return json_text.flatten_object(self.read_json(CONFIG_FILE))

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return read_directory_vocabulary(self.path, self.files, self.token_row_count)

    @property
    def is_tied(self) -> bool:
        if self.stored_head_name is None:
            return True
        keys = (TIE_KEY, f"text_config.{TIE_KEY}")
        flags = [self.config[key] for key in keys if key in self.config]
        # Loaders have different defaults for the flag. A copy of the embeddings counts as tied.
        if not flags and self.embedding:
            return self.tensors[self.head].equals(self.tensors[self.embedding])
        return any(flags)

    @property
    def suppressed_ids(self) -> list[int]:
        ids = self.read_json(GENERATION_CONFIG_FILE).get("suppress_tokens")
        return [i for i in ids if type(i) is int] if isinstance(ids, list) else []

    @property
    def inputs(self) -> list[Path]:
        return [self.path / name for name in self.file_names]

    @property
    def container_headers(self) -> Mapping[str, object]:
        headers = {
            f"the header of shard {number}": shard.metadata
            for number, shard in enumerate(self.shards, 1)
        }
        return headers | {INDEX_FILE: self._build_index()}

    @property
    def stray_bytes(self) -> Mapping[str, int]:
        return {}  # `read_safetensors` rejects such a file.

    def read_manifest_copies(self) -> dict[str, bytes]:
        path = self.path / MANIFEST_FILE
        if MANIFEST_FILE not in self.file_names:
            return {}
        return {str(path): json_text.check_size(map_file(path), path).tobytes()}

    def list_shard_arrays(self) -> list[dict[str, RawArray]]:
        return self._assign_to_shards([shard.arrays for shard in self.shards])

    def with_untied_head(self, version: UntieVersion = 2) -> Self:
        if self.embedding is None:
            raise FinecutError(
                f"{self.path} cannot be untied: it has the LM head {self.head} but no embedding "
                "matrix. Use `shared_rows`."
            )
        embedding = self.embedding
        head = self.stored_head_name or derive_head_name(embedding, version)
        if self.stored_head_name and not self.tensors[head].equals(self.tensors[embedding]):
            raise FinecutError(
                f"{self.path / CONFIG_FILE} ties the LM head, but {head} differs from {embedding}: "
                f"transformers reads one and mlx-lm the other. Set {TIE_KEY} to false."
            )
        source, target = embedding.removesuffix(".weight"), head.removesuffix(".weight")
        config = self.read_json(CONFIG_FILE)
        clear_tie_flags(config, version)
        for key in ("quantization", "quantization_config"):
            if isinstance(config.get(key), dict) and source in config[key]:
                config[key][target] = config[key][source]
        names = (
            []
            if self.stored_head_name
            else [embedding, *list_bias_and_scales(self.tensors, embedding)]
        )
        copies = {name.replace(source, target): self.tensors[name] for name in names}
        return self.with_tensors(copies).with_json(CONFIG_FILE, config)

    def with_suppressed(self, ids: Sequence[int]) -> Self:
        generation_config = self.read_json(GENERATION_CONFIG_FILE)
        if GENERATION_CONFIG_FILE not in self.files:
            # Once this file exists, transformers no longer reads these keys from config.json.
            config = self.read_json(CONFIG_FILE)
            for source in (config.get("text_config"), config):
                if isinstance(source, dict):
                    generation_config |= {
                        key: source[key] for key in _GENERATION_KEYS if source.get(key) is not None
                    }
        return self.with_json(
            GENERATION_CONFIG_FILE, generation_config | {"suppress_tokens": list(ids)}
        )

    def pack(self, name: str, manifest: bytes) -> dict[str, list[Segment]]:
        self._reject_conflicting_weights()
        files: dict[str, list[Segment]] = {
            shard.path.name: shard.pack(arrays)
            for shard, arrays in zip(self.shards, self.list_shard_arrays(), strict=True)
        }
        files |= {file: [content] for file, content in self.files.items()}
        files |= {file: [map_file(self.path / file)] for file in self._list_documentation_files()}
        if index := self._build_index():
            files[INDEX_FILE] = [index]
        files[MANIFEST_FILE] = [manifest]
        return {f"{name}/{file}": segments for file, segments in files.items()}

    def _list_documentation_files(self) -> list[str]:
        return [name for name in self.file_names if get_file_role(name) is FileRole.DOCUMENTATION]

    def _build_index(self) -> bytes | None:
        """Return the content of the index file, regenerated only if the total size has changed."""
        if INDEX_FILE not in self.file_names:
            return None
        original_index = map_file(self.path / INDEX_FILE).tobytes()
        original_arrays = (array for shard in self.shards for array in shard.arrays.values())
        if self.tensor_bytes == sum(array.nbytes for array in original_arrays):
            return original_index
        shards = zip(self.shards, self.list_shard_arrays(), strict=True)
        weight_map = {name: shard.path.name for shard, arrays in shards for name in arrays}
        index = {
            "metadata": {"total_size": self.tensor_bytes},
            "weight_map": dict(sorted(weight_map.items())),
        }
        return json_text.dump_json(index)

    def _reject_conflicting_weights(self) -> None:
        """A copy omits the other weight files, which is safe only if no loader reads them."""
        for name in self.other_weights:
            is_read_by_mlx_lm = (
                name.startswith("model") and name.endswith(".safetensors") and "/" not in name
            )
            is_read_by_transformers = name in (
                "adapter_model.safetensors",
                self.config.get("transformers_weights"),
            )
            if is_read_by_mlx_lm or is_read_by_transformers:
                raise FinecutError(
                    f"{self.path / name} is not among the model's shards, but some loaders read "
                    "it, so the weights depend on the loader. Move it out of the directory."
                )


def open_safetensors_directory(path: Path, weights: bool = True) -> SafetensorsCheckpoint:
    """Open a model directory. If `weights` is false, open only its config and tokenizer files."""
    roles = classify_files(path)
    names = list(roles)
    shard_paths, weight_map = find_shards(path, names) if weights else ([], {})
    if weights and not shard_paths:
        for name in names:
            if name.endswith(PICKLE_SUFFIXES) and get_file_role(name) is FileRole.WEIGHTS:
                raise build_pickle_error(path / name)
        raise FinecutError(f"{path} has no safetensors or GGUF weights. Pass a model directory.")
    shards = tuple(map(read_safetensors, shard_paths))
    arrays = merge_shards({shard.path: shard.arrays for shard in shards})
    if missing := next((name for name in weight_map if name not in arrays), None):
        raise FinecutError(
            f"{path / INDEX_FILE} lists {missing}, which is in no shard. Download the model again."
        )
    files = {name: map_file(path / name) for name in names if roles[name] is FileRole.LOADED}
    for name in files.keys() & _TOKENIZER_FILES:  # Several callers load these into memory.
        json_text.check_size(files[name], path / name)
    config = json_text.read_object(files, path, CONFIG_FILE)
    checkpoint_files = {INDEX_FILE, *(shard.name for shard in shard_paths)}
    return SafetensorsCheckpoint(
        path=path,
        name=path.resolve().name,
        revision=None,
        tensors=join_tensors(arrays, config),
        metadata={},
        files=files,
        other_weights={
            name: path / name
            for name in names
            if roles[name] is FileRole.WEIGHTS and name not in checkpoint_files
        },
        shards=shards,
        file_names=tuple(names),
    )
