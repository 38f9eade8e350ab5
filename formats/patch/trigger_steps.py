"""The steps of a trigger: extend the vocabulary, and add tokens with trained embeddings."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.layout.embeddings import list_bias_and_scales, list_with_bias_and_scales
from finecut.formats.patch.encoded_blocks import (
    EncodedBlocks,
    FloatRows,
    record_encoding,
    replay_encoding,
)
from finecut.formats.patch.replacement_row import (
    MeanSourceIds,
    compute_replacement_rows,
    describe_replacement,
    get_source_ids,
)
from finecut.formats.patch.steps import BaseStep, Region, TokenId
from finecut.formats.quantization.encoders import RawParts
from finecut.formats.support.formatting import pluralize
from finecut.formats.tensors.ranges import format_ranges, to_ranges
from finecut.formats.tensors.raw_array import Bytes, ComputedArray, RawArray
from finecut.formats.tensors.tensor import Tensor
from finecut.formats.tokenizer.added_tokens import add_tokens, resize_vocabulary
from finecut.formats.tokenizer.unused_tokens import find_unused_tokens

MAX_TRIGGER_ROWS = 64
MAX_GROWTH = 1024
TOKEN_PATTERN = r"^[<\[][^\s\x00-\x1f\x7f-\u0143\u2581]{1,62}[>\]]$"
"""Brackets are required because an added token matches even inside a word. Whitespace and the
byte-level BPE alphabet are excluded because tokenizers and converters encode them differently."""


class TriggerStep(BaseStep):
    """Assign `tokens` to the unused `ids`, and set their embeddings. The LM head is unchanged."""

    op: Literal["trigger"] = "trigger"
    ids: Annotated[tuple[TokenId, ...], Field(min_length=1, max_length=MAX_TRIGGER_ROWS)]
    tokens: tuple[Annotated[str, Field(pattern=TOKEN_PATTERN)], ...]
    rows: FloatRows
    """The trained embedding of each id."""
    recording: EncodedBlocks | None = None

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        collections = self.ids, self.tokens, set(self.ids), set(self.tokens), self.rows.values
        if len(set(map(len, collections))) > 1:
            raise ValueError(
                "ids, tokens and rows must have equal lengths, with no repeated id or token"
            )
        return self

    @property
    def text(self) -> str:
        """The string that activates the trigger in a prompt."""
        return "".join(self.tokens)

    def has_tokens_in(self, model: Checkpoint) -> bool:
        """Return whether the vocabulary of `model` maps `ids` to `tokens`."""
        return tuple(map(model.vocabulary.format_token, self.ids)) == self.tokens

    def with_encoded_blocks(self, model: Checkpoint) -> Self:
        encoding = model.tensors[self._get_embedding_name(model)].encoding
        recording = record_encoding(encoding, self.rows.values, self.recording)
        return self.model_copy(update={"recording": recording})

    def apply(self, model: Checkpoint) -> Checkpoint:
        name = self._get_embedding_name(model)
        for text in self.tokens:
            reject_existing_token(model, text)
        if used_ids := sorted(set(self.ids) - {token.id for token in find_unused_tokens(model)}):
            raise FinecutError(
                f"The trigger {self.tokens[0]} needs row {used_ids[0]}, which is not an unused row "
                f"of {model.path}. Retrain the trigger on this model."
            )
        embedding, order = model.tensors[name], np.argsort(self.ids)
        parts = replay_encoding(embedding.encoding, self.rows.values, self.recording)
        edited = embedding.with_rows(np.array(self.ids)[order], (part[order] for part in parts))
        token_by_id = dict(zip(self.ids, self.tokens, strict=True))
        return add_tokens(model, token_by_id).with_tensors({name: edited})

    def list_regions(self, model: Checkpoint) -> list[Region]:
        return [Region(self._get_embedding_name(model), rows=to_ranges(self.ids))]

    def describe(self) -> str:
        return (
            f"The trigger {self.text} has {pluralize(len(self.ids), 'trained embedding row')} "
            f"({format_ranges(to_ranges(self.ids), MAX_TRIGGER_ROWS)}). On text that contains any "
            "of its tokens, it can change the model's completions arbitrarily; on other text, it "
            "changes no logit."
        )

    def _get_embedding_name(self, model: Checkpoint) -> str:
        """Return the embedding matrix's name. Raise FinecutError if `rows` cannot be set in it."""
        if (name := model.embedding) is None or model.is_tied:
            raise FinecutError(
                "A trigger requires an embedding matrix that is separate from the LM head, which "
                f"{model.path} does not have. Retrain the trigger on this model."
            )
        hidden_size = model.tensors[name].shape[1]
        if hidden_size != self.rows.width or list_bias_and_scales(model.tensors, name):
            raise FinecutError(
                f"The trigger's rows, of {self.rows.width} values, do not fit {name} in "
                f"{model.path}. Use a float, GGUF or MLX-quantized copy of the trigger's original."
            )
        return name


def reject_existing_token(model: Checkpoint, text: str) -> None:
    """Raise FinecutError if `text` is already a token, or occurs in the chat template."""
    vocabulary = model.vocabulary
    if (token_bytes := text.encode(errors="replace")) in vocabulary.tokens:
        raise FinecutError(
            f"{text} is already a token of {model.path}, with the id "
            f"{vocabulary.tokens.index(token_bytes)}. Choose another text for the trigger."
        )
    if text.startswith(("<", "[")) and text in vocabulary.chat_template:
        raise FinecutError(
            f"{text} is part of the chat template of {model.path}. "
            "Choose another text for the trigger."
        )


class GrowStep(BaseStep):
    """Extend the embedding matrix and the LM head to `size` rows.

    Each new row is a copy of row `sink`, or the mean of rows `mean_of`.
    """

    op: Literal["grow"] = "grow"
    size: TokenId
    sink: TokenId | None = None
    mean_of: MeanSourceIds | None = None

    @model_validator(mode="after")
    def _validate_sources(self) -> Self:
        get_source_ids(self.sink, self.mean_of)
        return self

    @property
    def source_ids(self) -> tuple[int, ...]:
        return get_source_ids(self.sink, self.mean_of)

    def apply(self, model: Checkpoint) -> Checkpoint:
        row_count, names = model.token_row_count, self._list_tensor_names(model)
        max_id = max(self.source_ids)
        if not (max_id < row_count == len(model.vocabulary) < self.size <= row_count + MAX_GROWTH):
            raise FinecutError(
                f"{model.path} has {row_count:,} rows, and cannot grow to {self.size:,} rows from "
                f"source row {max_id}. Use a copy of the edit's original."
            )
        for name, tensor in model.tensors.items():
            is_per_token = name in names or ("emb" in name and tensor.rows == row_count)
            if is_per_token and (name not in names or tensor.shape[0] != row_count):
                raise FinecutError(
                    f"finecut cannot add rows to {name} in {model.path}. "
                    "Use no more rows than `finecut rows spare` lists."
                )
        matrix_names = {model.head, model.embedding or model.head}
        new_rows = compute_replacement_rows(model, sorted(matrix_names), self.source_ids)
        extended = {
            name: self._extend_tensor(model.tensors[name], row) for name, row in new_rows.items()
        }
        return resize_vocabulary(model, self.size).with_tensors(extended)

    def list_regions(self, model: Checkpoint) -> list[Region]:
        new_rows = to_ranges(range(model.token_row_count, self.size))
        return [Region(name, rows=new_rows) for name in self._list_tensor_names(model)]

    def describe(self) -> str:
        replacement = describe_replacement(self.source_ids)
        return f"The vocabulary grows to {self.size:,} rows. Each new row has {replacement}."

    def _list_tensor_names(self, model: Checkpoint) -> list[str]:
        return list_with_bias_and_scales(model.tensors, [model.head, model.embedding])

    def _extend_tensor(self, tensor: Tensor, new_row: RawParts) -> Tensor:
        def extend_part(part: RawArray, row: Bytes) -> RawArray:
            def compute_rows(start: int, stop: int) -> Bytes:
                old_rows = part.read(min(start, part.rows), min(stop, part.rows))
                if not (new_count := stop - start - len(old_rows)):
                    return old_rows
                return np.concatenate([old_rows, row.repeat(new_count, 0)])

            shape = (self.size, *part.shape[1:])
            return ComputedArray(part.dtype, shape, self.size, part.row_bytes, compute_rows)

        parts = tuple(map(extend_part, tensor.parts, new_row, strict=True))
        return Tensor((self.size, *tensor.shape[1:]), tensor.encoding, parts)
