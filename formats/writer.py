"""Apply patches to a model and write the result with its manifest. Every edit is saved here."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.io.atomic_write import publish_outputs, stage_output
from finecut.formats.io.copying import FileSegments, compute_file_size, write_arrays, write_headers
from finecut.formats.manifest.digests import DigestCache
from finecut.formats.manifest.samples import sample_model
from finecut.formats.manifest.schema import MAX_EDITS, Manifest, Origin, read_manifest, record_edit
from finecut.formats.outputs.claims import claim_outputs
from finecut.formats.outputs.model import ModelOutput, ReplacementPlan
from finecut.formats.patch.patch import AppliedPatch, Patch, check_step_count
from finecut.formats.support.formatting import format_size
from finecut.formats.support.progress import Progress, ignore_progress
from finecut.formats.support.result_repr import format_result_repr


@dataclass(frozen=True)
class WriteResult:
    path: Path
    """The output directory, or the new GGUF's first shard."""
    manifest: Manifest
    added_bytes: int
    """The size of the output's tensors minus that of the input's."""
    omitted_files: list[str]
    """The input directory's other weight files, omitted because they would not contain the edit."""

    __repr__ = format_result_repr


def write_model(
    model: Checkpoint,
    patches: Patch | Sequence[Patch],
    output: Path | str,
    *,
    origin: Origin | None = None,
    force: bool = False,
    progress: Progress = ignore_progress,
) -> WriteResult:
    """Write an edited copy of `model`, with its manifest.

    Args:
        model: The input checkpoint. Its files are never modified.
        patches: The patches to apply, in order. Each adds one edit to the manifest.
        output: The output directory for a safetensors model, or the output file for a GGUF.
        origin: The original to record if `model` has no manifest yet. Defaults to `model`.
        force: Whether to replace an existing output.
        progress: A callback that receives the progress of the copy.

    Returns:
        The output's path and manifest, its growth in bytes, and the omitted weight files.

    Raises:
        FinecutError: If a patch cannot be applied, the manifest would exceed `MAX_EDITS` edits,
            `output` overlaps the input or exists without `force`, or the write fails.
    """
    model_output = ModelOutput(output, model, force)
    with claim_outputs(model_output, inputs=[model]):
        return _write_claimed_output(model, patches, model_output, origin, progress)


def _write_claimed_output(
    model: Checkpoint,
    patches: Patch | Sequence[Patch],
    output: ModelOutput,
    origin: Origin | None,
    progress: Progress,
) -> WriteResult:
    output_path = output.path
    history = read_manifest(model)
    previous_edits = history.edits if history else ()
    original = history.original if history else origin or _build_origin(model)
    applied_patches: list[AppliedPatch] = []
    check_step_count(model, patches := [patches] if isinstance(patches, Patch) else patches)
    for patch in patches:
        applied_patches.append(patch.apply(applied_patches[-1].after if applied_patches else model))
    if len(previous_edits) + len(applied_patches) > MAX_EDITS:
        raise FinecutError(
            f"{model.path} would have over {MAX_EDITS} edits. Start from its original model."
        )
    edited = applied_patches[-1].after

    def pack_output(digests: DigestCache) -> tuple[Manifest, FileSegments]:
        edits = (*previous_edits, *(record_edit(patch, digests) for patch in applied_patches))
        manifest = Manifest(original=original, edits=edits)
        return manifest, edited.pack(output_path.name, manifest.dump())

    # A GGUF header contains the digests of the tensors that follow it. Digests have a fixed length,
    # so placeholders give the final offsets, and the weights are hashed and copied in one pass.
    placeholder_digests = DigestCache(lambda array: "0" * 64)
    _, layout = pack_output(placeholder_digests)
    with stage_output(output_path) as staging_directory:
        _check_disk_space(layout, staging_directory, output_path)
        digests = write_arrays(
            layout, staging_directory, placeholder_digests.digest_by_array, progress
        )
        manifest, files = pack_output(digests)
        write_headers(files, staging_directory)
        # Plan after the copy, because the user may have changed the old output in the meantime.
        replacement = output.plan_replacement()
        _publish_model(staging_directory, output_path.parent, list(files), replacement)
    added_bytes = edited.tensor_bytes - model.tensor_bytes
    path = output_path.parent / Path(next(iter(files))).parts[0]
    return WriteResult(path, manifest, added_bytes, sorted(model.other_weights))


def _publish_model(
    staging_directory: Path, destination: Path, names: Sequence[str], replacement: ReplacementPlan
) -> None:
    new_names = [name for name in names if destination / name not in replacement.kept_files]
    for path, content in replacement.new_contents.items():
        new_names.append(name := str(path.relative_to(destination)))
        (staging_directory / name).write_bytes(content)
    publish_outputs(staging_directory, new_names, replacement.old_files)


def _build_origin(model: Checkpoint) -> Origin:
    return Origin(name=model.name, revision=model.revision, samples=sample_model(model))


def _check_disk_space(files: FileSegments, staging_directory: Path, output: Path) -> None:
    required_bytes = sum(map(compute_file_size, files.values()))
    if required_bytes > (free_bytes := shutil.disk_usage(staging_directory).free):
        raise FinecutError(
            f"{output} needs {format_size(required_bytes)}, and its disk has "
            f"{format_size(free_bytes)} free. Free disk space, or choose another output."
        )
