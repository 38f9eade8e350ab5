"""The base class of a Patch's steps: small, replayable values, independent of the file format."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.tensors.ranges import Ranges
from finecut.formats.tokenizer.vocabulary import MAX_TOKENS

TokenId = Annotated[int, Field(ge=0, lt=MAX_TOKENS)]


class ManifestRecord(BaseModel):
    """An object in a manifest. Manifests are untrusted, so unknown keys are rejected."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)


@dataclass(frozen=True)
class Region:
    """The part of one tensor that a step writes. None means all rows, or all columns."""

    tensor: str
    rows: Ranges | None = None
    columns: Ranges | None = None


class BaseStep(ManifestRecord, ABC):
    @abstractmethod
    def apply(self, model: Checkpoint) -> Checkpoint:
        """Return the edited model, whose bytes are computed lazily. No file is written."""

    @abstractmethod
    def describe(self) -> str:
        """Return a description of the step's effect, derived only from its fields."""

    def list_regions(self, model: Checkpoint) -> list[Region]:
        """Return the regions that `apply` writes in the existing tensors of `model`."""
        return []

    def with_encoded_blocks(self, model: Checkpoint) -> Self:
        """Return this step with the data that a replay on `model` cannot compute portably."""
        return self
