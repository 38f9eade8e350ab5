"""`manifest show`: describe the edits of a manifest in sentences."""

from dataclasses import dataclass, field

from finecut.formats.io.reports import json_key
from finecut.formats.manifest.history import read_history
from finecut.formats.manifest.schema import Edit, Manifest, TensorChange
from finecut.formats.opening import Source, open_model
from finecut.formats.patch.token_steps import BanStep
from finecut.formats.support.formatting import pluralize
from finecut.formats.support.result_repr import format_result_repr
from finecut.formats.tensors.ranges import count_indices
from finecut.formats.tokenizer.vocabulary import Vocabulary

_MAX_LISTED_TOKENS = 12


@dataclass(frozen=True)
class ExplainedEdit:
    number: int
    steps: list[str]
    """Each step's effect and guarantee. They are derived from its fields, never from free text."""
    banned_tokens: list[str] = field(metadata=json_key("banned"))
    """The first banned tokens: their text if the model is available, and otherwise their ids."""
    container: str
    modified_entries: list[str] = field(metadata=json_key("touches"))
    """The modified tensors, metadata keys and files, as the manifest lists them."""

    @property
    def sentences(self) -> list[str]:
        if not self.banned_tokens:
            return list(self.steps)
        return [*self.steps, f"Banned: {', '.join(self.banned_tokens)}."]


@dataclass(frozen=True)
class Explanation:
    original: str
    revision: str | None
    edits: list[ExplainedEdit]

    __repr__ = format_result_repr


def explain_manifest(source: Source) -> Explanation:
    """Describe the edits that a manifest declares. Unlike `verify`, this does not check them.

    Args:
        source: An edited model, or the path of a manifest file.

    Returns:
        The original's name and revision, and a description of each edit, oldest first.

    Raises:
        FinecutError: If `source` cannot be opened, or has no valid manifest.
    """
    if str(source).lower().endswith(".json"):
        return _build_explanation(read_history(source)[0], None)
    model = open_model(source, weights=False)
    return _build_explanation(read_history(model)[0], model.vocabulary)


def _build_explanation(manifest: Manifest, vocabulary: Vocabulary | None) -> Explanation:
    edits = [
        ExplainedEdit(
            number,
            [step.describe() for step in edit.steps],
            _format_banned_tokens(edit, vocabulary),
            edit.container,
            [
                *map(_format_tensor_change, edit.tensors),
                *(change.name for change in (*edit.metadata, *edit.files)),
            ],
        )
        for number, edit in enumerate(manifest.edits, 1)
    ]
    return Explanation(manifest.original.name, manifest.original.revision, edits)


def _format_banned_tokens(edit: Edit, vocabulary: Vocabulary | None) -> list[str]:
    ids = [token for step in edit.steps if isinstance(step, BanStep) for token in step.ids]
    labels = [
        f'"{text}"' if vocabulary and (text := vocabulary.format_token(token)) else f"id {token}"
        for token in ids[:_MAX_LISTED_TOKENS]
    ]
    if len(ids) > _MAX_LISTED_TOKENS:
        labels.append(f"{len(ids) - _MAX_LISTED_TOKENS:,} more")
    return labels


def _format_tensor_change(change: TensorChange) -> str:
    counts = [
        pluralize(count_indices(ranges), noun)
        for ranges, noun in ((change.rows, "row"), (change.columns, "column"))
        if ranges
    ]
    return f"{change.name} ({', '.join(counts) or ('whole tensor' if change.before else 'added')})"
