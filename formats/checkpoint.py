"""The container-independent interface to a model's tensors, config and vocabulary."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from finecut.formats.errors import FinecutError
from finecut.formats.gguf.metadata import MetadataValue
from finecut.formats.io import json_text
from finecut.formats.io.atomic_write import Segment
from finecut.formats.layout import embeddings
from finecut.formats.tensors.raw_array import RawArray
from finecut.formats.tensors.tensor import Tensor, list_part_names
from finecut.formats.tokenizer.vocabulary import Vocabulary

UntieVersion = Literal[2] | None
"""The version of the rules that name a new LM head and update config.json; None for 0.2.0's."""


@dataclass(frozen=True, eq=False)
class Checkpoint(ABC):
    """An immutable, memory-mapped model. An edit returns a copy that shares unchanged tensors."""

    format: ClassVar[Literal["safetensors", "gguf"]]

    path: Path
    """The model directory, or the first shard of a GGUF."""
    name: str
    """The name in reports: the hub id, or the last component of the path."""
    revision: str | None
    tensors: Mapping[str, Tensor]
    metadata: Mapping[str, MetadataValue]
    """A GGUF's metadata, without the `split.*` keys and the embedded manifest."""
    files: Mapping[str, RawArray]
    """A directory's other loaded files: config, tokenizer, chat template and custom code."""
    other_weights: Mapping[str, Path]
    """A directory's weight files other than the shards. Some loaders may read them instead."""

    @property
    @abstractmethod
    def architecture(self) -> str:
        """`model_type` or `general.architecture`."""

    @property
    @abstractmethod
    def config(self) -> Mapping[str, Any]:
        """config.json with dotted keys, or a GGUF's metadata without the tokenizer's arrays."""

    @property
    @abstractmethod
    def vocabulary(self) -> Vocabulary: ...

    @property
    @abstractmethod
    def is_tied(self) -> bool:
        """Whether any loader uses the embedding matrix as the LM head."""

    @property
    @abstractmethod
    def suppressed_ids(self) -> list[int]:
        """The token ids in `suppress_tokens`, which llama.cpp or transformers never samples."""

    @property
    @abstractmethod
    def inputs(self) -> list[Path]:
        """Every file that belongs to the model. No output may overwrite one."""

    @property
    @abstractmethod
    def container_headers(self) -> Mapping[str, object]:
        """Container-level metadata, by description of its location. Resharding may change it."""

    @property
    @abstractmethod
    def stray_bytes(self) -> Mapping[str, int]:
        """By file name, the offset of the first byte outside the header and tensors, if any."""

    @abstractmethod
    def read_manifest_copies(self) -> dict[str, bytes]:
        """Return each copy of the model's manifest, by description of its location."""

    @abstractmethod
    def list_shard_arrays(self) -> list[dict[str, RawArray]]:
        """Return the raw arrays of each shard, in file order."""

    @abstractmethod
    def with_untied_head(self, version: UntieVersion = 2) -> Self:
        """Return this model with an LM head that is separate from the embedding matrix."""

    @abstractmethod
    def with_suppressed(self, ids: Sequence[int]) -> Self:
        """Return this model with `suppress_tokens` set to `ids`."""

    @abstractmethod
    def pack(self, name: str, manifest: bytes) -> dict[str, list[Segment]]:
        """Serialize a copy called `name`, by relative path. The file to open comes first."""

    def read_json(self, name: str) -> dict[str, Any]:
        """Parse the JSON file `name` into a new dict, which is empty if the file is absent."""
        return json_text.read_object(self.files, self.path, name)

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Self:
        return replace(self, tensors={**self.tensors, **tensors})

    @cached_property
    def embedding(self) -> str | None:
        """The tensor name of the embedding matrix."""
        return embeddings.find_embedding(self.tensors)

    @cached_property
    def stored_head_name(self) -> str | None:
        """The tensor name of the LM head, if the files contain a separate one."""
        return embeddings.find_head(self.tensors)

    @property
    def head(self) -> str:
        """The name of the tensor that produces the logits: the LM head, or the tied embeddings."""
        if name := self.stored_head_name or self.embedding:
            return name
        raise FinecutError(
            f"{self.path} has no LM head that finecut recognises, such as lm_head.weight or "
            "output.weight. Pass a complete language model."
        )

    @property
    def token_row_count(self) -> int:
        """The row count of the LM head, or 0 if there is no LM head and no embedding matrix."""
        return self.tensors[self.head].rows if self.stored_head_name or self.embedding else 0

    @property
    def tensor_bytes(self) -> int:
        """The total size of the tensor data."""
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def get_raw_arrays(self) -> dict[str, RawArray]:
        """Return every raw array, by its name in the container."""
        return {
            part_name: part
            for name, tensor in self.tensors.items()
            for part_name, part in zip(list_part_names(name, tensor), tensor.parts, strict=True)
        }

    def _assign_to_shards(
        self, shards: Sequence[Mapping[str, RawArray]]
    ) -> list[dict[str, RawArray]]:
        """Keep each array in its original shard. New arrays go last, so that no offset changes."""
        arrays = self.get_raw_arrays()
        shard_arrays = [{name: arrays.pop(name) for name in shard} for shard in shards]
        if arrays:
            shard_arrays[-1] |= arrays
        return shard_arrays


def merge_shards(shards: Mapping[Path, Mapping[str, RawArray]]) -> dict[str, RawArray]:
    """Return the arrays of all shards, and reject a name that occurs in more than one."""
    shard_paths: dict[str, Path] = {}
    for path, arrays in shards.items():
        for name in arrays:
            if shard_paths.setdefault(name, path) != path:
                raise FinecutError(
                    f"{shard_paths[name]} and {path.name} both contain {name}, a duplicate tensor. "
                    "Keep the shards of one model only."
                )
    return {name: shards[path][name] for name, path in shard_paths.items()}
