"""`apply`: replay a model's edits on another format or quantization of its original."""

from dataclasses import dataclass, field
from pathlib import Path

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.io.reports import json_key
from finecut.formats.manifest.history import (
    build_untying_patch,
    count_shared_edits,
    is_same_edit,
    read_history,
    requires_untied_head,
)
from finecut.formats.manifest.samples import has_sampled_changes, matches_samples
from finecut.formats.manifest.schema import Edit, Manifest, read_manifest
from finecut.formats.opening import Source, open_model
from finecut.formats.outputs.claims import claim_outputs
from finecut.formats.outputs.model import ModelOutput
from finecut.formats.patch.token_steps import BanStep
from finecut.formats.patch.trigger_steps import TriggerStep
from finecut.formats.support.progress import Progress, ignore_progress
from finecut.formats.support.result_repr import format_result_repr
from finecut.formats.writer import write_model


@dataclass(frozen=True)
class ApplyResult:
    target: str
    output: str
    """The name of the output directory or file."""
    edits: list[list[str]]
    """For each replayed edit, the description of each of its steps."""
    skipped_edits: int
    """The number of leading edits that the target's manifest already lists."""
    added_bytes: int
    omitted_files: list[str] = field(metadata=json_key("left_out"))
    """Other weight files in the target directory, not copied because they would lack the edits."""

    __repr__ = format_result_repr


def apply(
    target: Source,
    edits: Source,
    output: Path | str,
    *,
    force: bool = False,
    progress: Progress = ignore_progress,
) -> ApplyResult:
    """Write a copy of `target` with the edit history of another model replayed on it.

    On the files that the edits were first made on, this reproduces the edited model byte for byte.

    Args:
        target: The original of the edits, in any format or quantization.
        edits: An edited model, or its manifest.
        output: The directory or GGUF file to write.
        force: Replace `output` if it exists.
        progress: Called with a stage name, the completed count and the total.

    Returns:
        The output's name and a description of each replayed edit.

    Raises:
        FinecutError: If `edits` has no manifest, `target` is a different model or already has
            one of the edits, or `output` cannot be written.
    """
    model, output = open_model(target), Path(output)
    manifest, inputs = read_history(edits)
    with claim_outputs(ModelOutput(output, model, force), inputs=[model, *inputs]):
        skipped_count = count_shared_edits(manifest, model)
        _validate_target(model, manifest, skipped_count)
        patches, is_tied = [], model.is_tied
        for edit in manifest.edits[skipped_count:]:
            must_untie = is_tied and requires_untied_head(edit)
            is_tied &= not must_untie
            patches.append(build_untying_patch(edit, model) if must_untie else edit.patch)
        written = write_model(
            model, patches, output, origin=manifest.original, force=force, progress=progress
        )
    return ApplyResult(
        target=model.name,
        output=written.path.name,
        edits=[[step.describe() for step in patch.steps] for patch in patches],
        skipped_edits=skipped_count,
        added_bytes=written.added_bytes,
        omitted_files=written.omitted_files,
    )


def _validate_target(model: Checkpoint, manifest: Manifest, skipped_count: int) -> None:
    original = manifest.original
    if skipped_count == len(manifest.edits):
        raise FinecutError(
            f"{model.path} already has all of these edits. Use the unedited {original.name}."
        )
    target_manifest = read_manifest(model)
    # An edited target's weights differ from the samples, but its manifest records its original.
    has_same_original = (
        target_manifest and target_manifest.original.samples == original.samples != ()
    )
    if not has_same_original and not matches_samples(model, original.samples):
        raise FinecutError(
            f"{model.path} is not the model that these edits were made for, {original.name}: "
            "the weights differ by more than quantization error. "
            "Use a copy of that model, or recompute the edits on this one."
        )
    declared_edits = target_manifest.edits[skipped_count:] if target_manifest else ()
    for number, edit in enumerate(manifest.edits[skipped_count:], skipped_count + 1):
        is_declared = any(is_same_edit(edit, declared) for declared in declared_edits)
        if is_declared or _is_edit_present(model, edit):
            raise FinecutError(
                f"{model.path} already has edit {number}. Use the unedited {original.name}."
            )


def _is_edit_present(model: Checkpoint, edit: Edit) -> bool:
    """Detect an edit without the manifest, which a converter may have dropped."""
    if triggers := [step for step in edit.steps if isinstance(step, TriggerStep)]:
        return any(step.has_tokens_in(model) for step in triggers)
    if bans := [step for step in edit.steps if isinstance(step, BanStep)]:
        return all(step.is_present_in(model) for step in bans)
    return has_sampled_changes(model, edit.samples)
