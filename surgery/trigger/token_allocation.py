"""Allocate a trigger's embedding rows and token texts, before training."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.layout.tied_heads import find_untie_restriction
from finecut.formats.patch.encoded_blocks import FloatRows
from finecut.formats.patch.patch import Patch, Step
from finecut.formats.patch.token_steps import UntieStep
from finecut.formats.patch.trigger_steps import (
    MAX_TRIGGER_ROWS,
    TOKEN_PATTERN,
    GrowStep,
    TriggerStep,
    reject_existing_token,
)
from finecut.formats.quantization.encoding import Floats
from finecut.formats.tokenizer.unused_tokens import UnusedReason
from finecut.surgery.replacement import Replacement
from finecut.surgery.trigger.unused_tokens import list_unused_tokens

_GROWTH_ROW_COUNT = 64
"""Runtimes select kernels by the divisors of the row count, and kernels round differently."""


@dataclass(frozen=True)
class TriggerRow:
    id: int
    token: str
    source: UnusedReason | Literal["new"]
    replaces: str | None
    """The reserved token that had this id."""


def allocate_rows(model: Checkpoint, text: str, row_count: int) -> list[TriggerRow]:
    """Allocate padding rows first, then reserved tokens, then new rows."""
    if not 1 <= row_count <= MAX_TRIGGER_ROWS:
        raise FinecutError(f"`rows` must be from 1 to {MAX_TRIGGER_ROWS}, got {row_count}.")
    if model.embedding is None:
        raise FinecutError(
            f"{model.path} has no embedding matrix that finecut recognises. "
            "Give a complete language model."
        )
    if model.is_tied and (restriction := find_untie_restriction(model)):
        raise FinecutError(
            f"{model.path} has tied embeddings, so it would generate the trigger, and "
            f"{restriction.runtime} cannot load a {model.architecture} model once it is untied. "
            + (restriction.alternative or "Use another model.")
        )
    tokens = _build_token_texts(model, text, row_count)
    reused_rows = [
        TriggerRow(row.id, token, row.reason, row.token or None)
        for row, token in zip(list_unused_tokens(model).rows, tokens, strict=False)
    ]
    new_tokens = enumerate(tokens[len(reused_rows) :], start=model.token_row_count)
    return reused_rows + [
        TriggerRow(token_id, token, "new", None) for token_id, token in new_tokens
    ]


def build_trigger_step(
    model: Checkpoint, rows: list[TriggerRow], embeddings: Floats | None = None
) -> TriggerStep:
    """Without `embeddings`, return a zero placeholder to validate the patch with."""
    if embeddings is None:
        embeddings = np.zeros((len(rows), model.tensors[model.head].shape[1]), np.float32)
    token_ids, tokens = tuple(row.id for row in rows), tuple(row.token for row in rows)
    return TriggerStep(ids=token_ids, tokens=tokens, rows=FloatRows.from_values(embeddings))


def build_trigger_patch(
    model: Checkpoint, trigger: TriggerStep, replacement: Replacement | None = None
) -> Patch:
    """Return a patch that sets the trigger's embedding rows and keeps its logits unlikely.

    `replacement` fills any rows that the vocabulary grows by. Without it, the patch is suitable
    only for tokenizing.
    """
    # In a tied LM head the trained rows would also produce logits, and the trigger be generated.
    steps: list[Step] = [UntieStep()] if model.is_tied else []
    if max(trigger.ids) >= model.token_row_count:
        source_id, mean_of = (replacement.id, replacement.mean_of) if replacement else (0, None)
        row_count = model.token_row_count + _GROWTH_ROW_COUNT
        steps.append(GrowStep(size=row_count, sink=source_id, mean_of=mean_of))
    return Patch((*steps, trigger))


def _build_token_texts(model: Checkpoint, text: str, count: int) -> list[str]:
    """Return `<shout>`, `<shout2>` and so on, for either `<shout>` or `shout`."""
    if text := text.strip():
        reject_existing_token(model, text)
    first = text if text.startswith(("<", "[")) and text.endswith((">", "]")) else f"<{text}>"
    stem = first.rstrip("|>]")
    suffix = first[len(stem) :]
    tokens = [first, *(f"{stem}{number}{suffix}" for number in range(2, count + 1))]
    if not all(re.fullmatch(TOKEN_PATTERN, token) for token in tokens):
        raise FinecutError(
            f'`token` value "{text}" cannot be a trigger. Give up to 60 characters with no space '
            "and no accented Latin letter, such as <shout>."
        )
    return tokens
