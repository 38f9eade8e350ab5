"""The manifest: a replayable declaration of a model's edits. See docs/manifest.md."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.io import json_text
from finecut.formats.io.paths import expand_path
from finecut.formats.io.validation import check_version, translate_validation_errors
from finecut.formats.manifest.digests import DigestCache, hash_bytes
from finecut.formats.manifest.samples import SampledChange, WeightSample, sample_changes
from finecut.formats.patch.patch import AppliedPatch, Patch, Step
from finecut.formats.patch.steps import BaseStep, ManifestRecord
from finecut.formats.safetensors.discovery import MANIFEST_FILE
from finecut.formats.tensors.raw_array import map_file

FORMAT_VERSION = 1
MAX_MANIFEST_BYTES = 64_000_000
MAX_EDITS = MAX_STEPS = MAX_SAMPLES = 100

Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
IndexRanges = tuple[tuple[NonNegativeInt, NonNegativeInt], ...]


class Fingerprint(ManifestRecord):
    """The hashes of everything that a loader reads from a model."""

    weights: Digest
    metadata: Digest
    files: dict[str, Digest]


class EntryChange(ManifestRecord):
    """A modified metadata key or file. An added one has no `before`."""

    name: str
    before: Digest | None = None
    after: Digest


class TensorChange(EntryChange):
    """A modified region of a tensor. The hashes cover the whole tensor."""

    rows: IndexRanges | None = None
    columns: IndexRanges | None = None


class Edit(ManifestRecord):
    """One Patch, and the changes that it made to the files that it was applied to."""

    steps: Annotated[tuple[Step, ...], Field(min_length=1, max_length=MAX_STEPS)]
    container: Literal["safetensors", "gguf"]
    before: Fingerprint
    after: Fingerprint
    tensors: tuple[TensorChange, ...]
    metadata: tuple[EntryChange, ...]
    files: tuple[EntryChange, ...]
    samples: Annotated[tuple[SampledChange, ...], Field(max_length=MAX_SAMPLES)] = ()

    @property
    def patch(self) -> Patch:
        return Patch(self.steps)


class Origin(ManifestRecord):
    """The input model of the first edit. `name` is for display only, and is never opened."""

    name: str
    revision: str | None = None
    samples: Annotated[tuple[WeightSample, ...], Field(max_length=MAX_SAMPLES)] = ()


class Manifest(ManifestRecord):
    """The edits of a model, oldest first."""

    format: Literal["finecut-manifest"] = "finecut-manifest"
    format_version: Literal[1] = 1
    original: Origin
    edits: Annotated[tuple[Edit, ...], Field(min_length=1, max_length=MAX_EDITS)]

    def list_steps[StepType: BaseStep](self, step_type: type[StepType]) -> list[StepType]:
        """Return the steps of one type, from all edits."""
        return [step for edit in self.edits for step in edit.steps if isinstance(step, step_type)]

    def dump(self) -> bytes:
        return json_text.dump_json(self.model_dump(mode="json", exclude_none=True))


def compute_fingerprint(model: Checkpoint, digests: DigestCache) -> Fingerprint:
    files = {name: digests.hash_array(content) for name, content in sorted(model.files.items())}
    return Fingerprint(
        weights=digests.hash_weights(model), metadata=digests.hash_metadata(model), files=files
    )


def record_edit(applied: AppliedPatch, digests: DigestCache) -> Edit:
    """Return the manifest entry for an applied Patch."""
    before, after = applied.before, applied.after
    return Edit(
        steps=applied.patch.steps,
        container=before.format,
        before=compute_fingerprint(before, digests),
        after=compute_fingerprint(after, digests),
        tensors=tuple(
            TensorChange(
                name=region.tensor,
                before=(
                    digests.hash_tensor(old_tensor)
                    if (old_tensor := before.tensors.get(region.tensor))
                    else None
                ),
                after=digests.hash_tensor(after.tensors[region.tensor]),
                rows=region.rows,
                columns=region.columns,
            )
            for region in applied.regions
        ),
        metadata=tuple(
            EntryChange(
                name=key,
                before=hash_bytes(old_value.raw) if old_value else None,
                after=hash_bytes(new_value.raw),
            )
            for key, new_value in after.metadata.items()
            if (old_value := before.metadata.get(key)) is not new_value
        ),
        files=tuple(
            EntryChange(
                name=name,
                before=digests.hash_array(old_file) if old_file else None,
                after=digests.hash_array(new_file),
            )
            for name, new_file in sorted(after.files.items())
            if (old_file := before.files.get(name)) is not new_file
        ),
        samples=sample_changes(applied),
    )


def parse_manifest(text: bytes, origin: str) -> Manifest:
    if len(text) > MAX_MANIFEST_BYTES:
        raise FinecutError(
            f"{origin} exceeds the maximum size of a manifest, {MAX_MANIFEST_BYTES:,} bytes."
        )
    data = json_text.parse_object(text, origin)
    if data.get("format") != "finecut-manifest":
        raise FinecutError(f"{origin} is not a finecut manifest. Ask the publisher for it.")
    check_version(origin, data.get("format_version"), FORMAT_VERSION)
    with translate_validation_errors(
        origin, "is not a valid manifest", "Ask the publisher for a clean copy"
    ):
        return Manifest.model_validate(data)


def load_manifest(path: Path) -> Manifest:
    path = expand_path(path)
    path = path / MANIFEST_FILE if path.is_dir() else path
    return parse_manifest(map_file(path).read(0, MAX_MANIFEST_BYTES + 1).tobytes(), str(path))


class ManifestConflictError(FinecutError):
    """The manifest in a GGUF's metadata differs from the one in its sidecar file."""


def read_manifest(model: Checkpoint) -> Manifest | None:
    """Return the manifest of `model`, or None if it has none."""
    copies = {
        origin: parse_manifest(text, origin)
        for origin, text in model.read_manifest_copies().items()
    }
    first = next(iter(copies.values()), None)
    if any(copy != first for copy in copies.values()):
        raise ManifestConflictError(
            f"{' and '.join(copies)} disagree. Remove the sidecar if it belongs to another model."
        )
    return first
