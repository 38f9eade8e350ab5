"""Find the token rows that edits write by replaying their steps, not by trusting the manifest."""

from collections.abc import Sequence
from dataclasses import dataclass

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.layout.embeddings import list_bias_and_scales
from finecut.formats.manifest.schema import Edit
from finecut.formats.patch.token_steps import BanStep
from finecut.formats.tensors.ranges import expand_ranges


@dataclass(frozen=True)
class DeclaredRows:
    embedding_ids: frozenset[int]
    """The ids of the tokens whose embedding changes."""
    head_ids: frozenset[int]
    """The ids of the tokens whose logit changes."""
    banned_ids: frozenset[int]
    """The ids of the banned tokens and of their replacement tokens."""


def find_declared_rows(original: Checkpoint, edits: Sequence[Edit]) -> DeclaredRows:
    """Return the token rows that `edits` write in `original`.

    Raises:
        FinecutError: If a step writes anything else, since that can change every logit.
    """
    model = original
    embedding_ids, head_ids, banned_ids = set[int](), set[int](), set[int]()
    for step in (step for edit in edits for step in edit.steps):
        edited = step.apply(model)
        head_names = {edited.head, *list_bias_and_scales(edited.tensors, edited.head)}
        for region in step.list_regions(model):
            if region.rows is None or region.tensor not in {edited.embedding, *head_names}:
                raise FinecutError(
                    f"The manifest edits {region.tensor}, which can change every logit, so there "
                    "is no guarantee to check on `prompts`. Run `finecut audit verify` without "
                    "prompts, and `finecut audit measure` for the effect on the logits."
                )
            token_ids = expand_ranges(region.rows)
            if region.tensor == edited.embedding:
                embedding_ids.update(token_ids)
            if region.tensor in head_names:
                head_ids.update(token_ids)
        if isinstance(step, BanStep):
            banned_ids |= {*step.ids} if step.sink is None else {step.sink, *step.ids}
        model = edited
    added_ids = set(range(original.token_row_count, model.token_row_count))
    return DeclaredRows(
        frozenset(embedding_ids | added_ids), frozenset(head_ids | added_ids), frozenset(banned_ids)
    )
