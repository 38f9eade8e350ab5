"""Check that two models' logits index the same tokens, allowing for those in a manifest."""

from typing import NamedTuple

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.layout.embeddings import is_embedding
from finecut.formats.manifest.schema import Manifest
from finecut.formats.patch.token_steps import BanStep
from finecut.formats.support.formatting import pluralize
from finecut.formats.tokenizer.vocabulary import MAX_TOKENS


class DeclaredBan(NamedTuple):
    banned_ids: list[int]
    replacement_ids: list[int]


def count_compared_tokens(
    original: Checkpoint, received: Checkpoint, manifest: Manifest | None
) -> tuple[int, int]:
    """Return the number of LM head rows in each softmax: all but padding that the other lacks.

    Raises:
        FinecutError: If the vocabularies differ in anything but padding and declared tokens.
    """
    vocabularies = original.vocabulary, received.vocabulary
    declared_ids = _find_edited_embedding_rows(manifest)
    size = max(map(len, vocabularies))
    original_tokens, received_tokens = (
        vocabulary.tokens + [b""] * (size - len(vocabulary)) for vocabulary in vocabularies
    )
    differing_ids = [
        token_id
        for token_id in range(size)
        if original_tokens[token_id] != received_tokens[token_id]
        and not (received_tokens[token_id] and token_id in declared_ids)
    ]
    if differing_ids:
        first_id = differing_ids[0]
        original_text, received_text = (
            repr(text) if (text := vocabulary.format_token(first_id)) else "absent"
            for vocabulary in vocabularies
        )
        raise FinecutError(
            f"{original.name} and {received.name} have different vocabularies, so their logits "
            f"cannot be compared: they differ in {pluralize(len(differing_ids), 'token id')}, and "
            f"token {first_id} is {original_text} in the first and {received_text} in the second. "
            "Give two models with the same tokenizer."
        )
    common_count = min(original.token_row_count, received.token_row_count)
    declared_ends = [
        token_id + 1
        for token_id in declared_ids
        if token_id < received.token_row_count and received_tokens[token_id]
    ]
    return common_count, max([common_count, *declared_ends])


def _find_edited_embedding_rows(manifest: Manifest | None) -> set[int]:
    """These include every added token, because an edit writes the embedding of each one."""
    return {
        token_id
        for edit in (manifest.edits if manifest else ())
        for change in edit.tensors
        if is_embedding(change.name)
        for start, end in change.rows or ()
        for token_id in range(start, min(end, MAX_TOKENS))
    }


def list_banned_tokens(manifest: Manifest | None) -> DeclaredBan | None:
    """Return the tokens of all bans in `manifest`, or None if it declares no ban."""
    steps = manifest.list_steps(BanStep) if manifest else []
    if not steps:
        return None
    return DeclaredBan(
        banned_ids=sorted({token_id for step in steps for token_id in step.ids}),
        replacement_ids=sorted({step.sink for step in steps if step.sink is not None}),
    )
