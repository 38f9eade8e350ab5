"""The steps of a token ban: untie the LM head, overwrite its rows, and extend the suppress list."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from finecut.formats.checkpoint import Checkpoint, UntieVersion
from finecut.formats.errors import FinecutError
from finecut.formats.layout.embeddings import has_equal_token_rows, list_with_bias_and_scales
from finecut.formats.layout.tied_heads import find_untie_restriction
from finecut.formats.patch.replacement_row import (
    MeanSourceIds,
    compute_mean_row,
    compute_replacement_rows,
    describe_replacement,
    get_source_ids,
)
from finecut.formats.patch.steps import BaseStep, Region, TokenId
from finecut.formats.support.formatting import pluralize
from finecut.formats.tensors.ranges import to_ranges

_UNTIE_VERSION: UntieVersion = 2

TokenIds = Annotated[tuple[TokenId, ...], Field(min_length=1)]
ReplacementMethod = Literal["never_valid_byte", "model_run", "weights", "earlier_edit"]


class UntieStep(BaseStep):
    """Give a model with tied embeddings a separate LM head, a copy of its embedding matrix."""

    op: Literal["untie"] = "untie"
    version: UntieVersion = Field(default_factory=lambda: _UNTIE_VERSION)
    """The rules for the head's name and config.json. Absent in a manifest: those of 0.2.0."""

    @model_validator(mode="before")
    @classmethod
    def _default_stored_version(cls, data: object) -> object:
        # Only a stored step has the key `op`, so `UntieStep()` uses the current rules.
        return {"version": None} | data if isinstance(data, dict) and "op" in data else data

    def apply(self, model: Checkpoint) -> Checkpoint:
        if not model.is_tied:
            return model
        # A step without a version only reproduces files that were already written.
        if self.version and (restriction := find_untie_restriction(model)):
            raise FinecutError(
                f"{model.path} ties its LM head to its embedding matrix, and {restriction.runtime} "
                f"cannot load this {model.architecture} model once it is untied. A ban with "
                "`shared_rows` edits the shared matrix: other logits are then unchanged "
                f"only on text without the banned tokens. {restriction.alternative}".rstrip()
            )
        return model.with_untied_head(self.version)

    def with_encoded_blocks(self, model: Checkpoint) -> Self:
        """Omit `version` where it has no effect, so that finecut 0.2.0 can read the manifest."""
        if not model.is_tied:
            return self
        current, unversioned = self.apply(model), model.with_untied_head(None)
        if current.head != unversioned.head or current.config != unversioned.config:
            return self
        return self.model_copy(update={"version": None})

    def describe(self) -> str:
        return "The LM head is a separate copy of the embedding matrix."


class BanStep(BaseStep):
    """Overwrite the LM head rows `ids` with a copy of row `sink`, or the mean of rows `mean_of`."""

    op: Literal["ban"] = "ban"
    ids: TokenIds
    sink: TokenId | None = None
    mean_of: MeanSourceIds | None = None
    sink_method: ReplacementMethod
    shared_rows: bool = False
    """Whether the LM head is also the embedding matrix, so that the inputs `ids` change too."""

    @model_validator(mode="after")
    def _validate_sources(self) -> Self:
        if not set(self.ids).isdisjoint(self.source_ids) and self.sink is None:
            raise ValueError("mean_of must not contain a banned token id")
        return self

    @property
    def source_ids(self) -> tuple[int, ...]:
        return get_source_ids(self.sink, self.mean_of)

    def apply(self, model: Checkpoint) -> Checkpoint:
        if model.is_tied and not self.shared_rows:
            raise FinecutError(
                f"The ban is for an untied LM head, but {model.path} has tied embeddings. "
                "Ban the tokens in this model directly."
            )
        if (max_id := max(*self.source_ids, *self.ids)) >= model.tensors[model.head].rows:
            raise FinecutError(
                f"The ban uses token id {max_id}, but {model.path} has rows only for the ids 0 to "
                f"{model.token_row_count - 1}."
            )
        targets = np.unique(self.ids)
        rows = compute_replacement_rows(model, self._get_matrix_names(model), self.source_ids)
        return model.with_tensors(
            {name: model.tensors[name].with_rows(targets, row) for name, row in rows.items()}
        )

    def is_present_in(self, model: Checkpoint) -> bool:
        """Return whether the weights alone show this ban. Converters may drop padding rows."""
        ids = [token for token in self.ids if token < model.token_row_count and token != self.sink]
        if not ids or max(self.source_ids) >= model.token_row_count:
            return False
        reference = ids[0] if self.sink is None else self.sink
        if not has_equal_token_rows(model.tensors, model.head, reference, ids):
            return False
        if self.sink is not None:
            return True
        rows = model.tensors[model.head].decode_rows(np.array([reference, *self.source_ids]))
        distances = np.linalg.norm(rows - compute_mean_row(rows[1:]), axis=1)
        return bool(distances[0] < distances[1:].min() / 2)

    def list_regions(self, model: Checkpoint) -> list[Region]:
        names = list_with_bias_and_scales(model.tensors, self._get_matrix_names(model))
        return [Region(name, rows=to_ranges(self.ids)) for name in names]

    def describe(self) -> str:
        tokens = pluralize(len(set(self.ids)), "token")
        scope = "on text without a banned token" if self.shared_rows else "on any input"
        replacement = describe_replacement(self.source_ids)
        return f"A ban gives {tokens} {replacement}, and changes no other logit {scope}."

    def _get_matrix_names(self, model: Checkpoint) -> list[str]:
        # A tied model may store its one matrix twice, and loaders differ in which copy they read.
        embedding = model.embedding if self.shared_rows else None
        return sorted({model.head, embedding or model.head})


class SuppressStep(BaseStep):
    """Add `ids` to the list of tokens that llama.cpp and transformers never sample."""

    op: Literal["suppress"] = "suppress"
    ids: TokenIds

    def apply(self, model: Checkpoint) -> Checkpoint:
        return model.with_suppressed(sorted({*model.suppressed_ids, *self.ids}))

    def describe(self) -> str:
        return f"The suppress list gains {pluralize(len(set(self.ids)), 'token')}."
