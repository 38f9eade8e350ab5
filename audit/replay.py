"""Replay a manifest's edits on the original in memory, keeping the checkpoint after each step."""

from collections.abc import Sequence
from dataclasses import dataclass

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.manifest.history import requires_untied_head
from finecut.formats.manifest.schema import Edit
from finecut.formats.patch.patch import AppliedPatch, Patch, check_step_count
from finecut.formats.patch.steps import Region
from finecut.formats.patch.token_steps import UntieStep


@dataclass(frozen=True)
class ReplayedEdit:
    claim: Edit
    """The manifest's entry, which is untrusted."""
    applied_steps: list[AppliedPatch]
    """One single-step patch for each step."""
    applied_patch: AppliedPatch
    """All steps as one patch."""


def replay_edits(model: Checkpoint, edits: Sequence[Edit]) -> list[ReplayedEdit]:
    check_step_count(model, (edit.patch for edit in edits))
    replayed_edits = []
    for edit in edits:
        initial_model, applied_steps = model, []
        # Nothing is written, so it is irrelevant whether a runtime can load the untied model.
        if model.is_tied and requires_untied_head(edit):
            untie = next((step for step in edit.steps if isinstance(step, UntieStep)), UntieStep())
            model = model.with_untied_head(untie.version)
        regions = [Region(name) for name in model.tensors if name not in initial_model.tensors]
        for step in edit.steps:
            applied = Patch((step,)).apply(model)
            applied_steps.append(applied)
            model, regions = applied.after, regions + applied.regions
        patch = Patch(tuple(applied.patch.steps[0] for applied in applied_steps))
        applied_patch = AppliedPatch(patch, initial_model, model, regions)
        replayed_edits.append(ReplayedEdit(edit, applied_steps, applied_patch))
    return replayed_edits
