"""Validate a manifest's claims against the effect of its steps. A manifest is untrusted input."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from finecut.audit.replay import ReplayedEdit
from finecut.audit.results import Finding
from finecut.formats.manifest.digests import DigestCache
from finecut.formats.manifest.schema import Edit, Fingerprint, Manifest, record_edit
from finecut.formats.patch.component_steps import RankOneStep, ScaleAlongStep, WeightStep
from finecut.formats.support.formatting import format_list

MAX_LAYER_RANK = 16
"""With more rank-one updates than this in one layer, the steps could encode any fine-tune."""

_TOO_BROAD = "The manifest is too broad to verify"


def find_false_claims(number: int, edit: ReplayedEdit, digests: DigestCache) -> Iterator[Finding]:
    """Compare the entry with a new recording. `edit` must be replayed on its exact source files."""
    recorded = record_edit(edit.applied_patch, digests)
    mismatched_fields = [
        name
        for name in Edit.model_fields
        if name != "samples" and getattr(edit.claim, name) != getattr(recorded, name)
    ]
    if mismatched_fields:
        yield Finding(
            "manifest",
            f"The manifest's entry for edit {number} does not match the result of its steps: "
            f"it differs in {format_list(mismatched_fields)}.",
        )


def find_broad_claims(edits: Sequence[ReplayedEdit], first_number: int) -> Iterator[Finding]:
    """Report claims that would account for arbitrary changes to the weights."""
    rank_by_layer = Counter[int]()
    for number, edit in enumerate(edits, first_number):
        whole_tensors = {
            re.sub(r"experts\.\d+", "experts", entry.name)
            for entry in edit.claim.tensors
            if entry.before and not entry.rows and not entry.columns
        }
        # Containers group weights into tensors differently, so only a large excess is reported.
        max_count, applied = 0, edit.applied_patch
        if any(isinstance(step, WeightStep) for step in edit.claim.steps):
            max_count = max(2 * len(applied.regions), len(applied.before.tensors) // 2)
        if len(whole_tensors) > max_count:
            yield Finding(
                "manifest",
                f"{_TOO_BROAD}: edit {number} declares whole tensors as changed "
                f"({format_list(sorted(whole_tensors), 3)}), which its steps do not explain.",
            )
        for step in edit.claim.steps:
            if isinstance(step, RankOneStep):
                rank_by_layer[step.layer] += 1
            elif isinstance(step, ScaleAlongStep):
                rank_by_layer.update({component.layer for component in step.sites})
    for layer, rank in rank_by_layer.most_common(1):
        if rank > MAX_LAYER_RANK:
            yield Finding(
                "manifest",
                f"{_TOO_BROAD}: it applies {rank} rank-one updates to layer {layer}, enough to "
                f"encode a fine-tune. The limit is {MAX_LAYER_RANK}.",
            )


def build_wrong_original_finding(name: str, actual: Fingerprint, manifest: Manifest) -> Finding:
    expected = manifest.edits[0].before
    differences = [
        part for part in ("weights", "metadata") if getattr(actual, part) != getattr(expected, part)
    ]
    differences += [
        file_name
        for file_name in expected.files | actual.files
        if expected.files.get(file_name) != actual.files.get(file_name)
    ]
    return Finding(
        "manifest",
        f"The manifest's original is {manifest.original.name}, and {name} is not that model: "
        f"it differs in {format_list(differences)}.",
    )
