"""`audit verify`: compare the received model with a replay of its manifest on the original."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from finecut.audit.diff.comparison import Sensitivity
from finecut.audit.replay import ReplayedEdit, replay_edits
from finecut.audit.results import Finding, TensorResult
from finecut.audit.tensors.non_finite import NonFiniteTensor, find_non_finite
from finecut.audit.verify import claims, exact
from finecut.audit.verify.numeric import (
    CheckedEdit,
    check_edit,
    describe_edit,
    find_unexplained_changes,
)
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.manifest.digests import DigestCache
from finecut.formats.manifest.history import count_shared_edits
from finecut.formats.manifest.schema import (
    Manifest,
    ManifestConflictError,
    compute_fingerprint,
    load_manifest,
    read_manifest,
)
from finecut.formats.opening import Source, open_model
from finecut.formats.support.progress import Progress, ignore_progress
from finecut.formats.support.result_repr import format_result_repr


@dataclass(frozen=True)
class Verification:
    """The result of `verify`."""

    verdict: Literal["verified", "failed"]
    original: str
    received: str
    compared: Literal["bytes", "values"] = "bytes"
    """`values` if the received model was converted or quantized."""
    edits: list[CheckedEdit] = field(default_factory=list)
    """The declared edits between the original and the received model."""
    tensors: list[TensorResult] = field(default_factory=list)
    """Together with `findings`, the changes that neither the manifest nor quantization explains."""
    findings: list[Finding] = field(default_factory=list)
    sensitivity: Sensitivity | None = None
    non_finite: list[NonFiniteTensor] = field(default_factory=list)
    """The received model's NaN and infinite values, including those that the original has."""

    __repr__ = format_result_repr

    @property
    def passed(self) -> bool:
        return self.verdict == "verified"


def verify(
    original: Source,
    received: Source,
    *,
    manifest: Path | None = None,
    progress: Progress = ignore_progress,
) -> Verification:
    """Check that `received` is `original` with the declared edits and no other change.

    The manifest is replayed on `original`, and everything that a loader can read is compared:
    byte for byte, or by value if `received` was converted or quantized.

    Args:
        original: A path, a Hugging Face id or an open checkpoint. It may be any model in the
            manifest's history, in which case only the later edits are checked.
        received: The model to check.
        manifest: A manifest file, or its directory, to use instead of the one in `received`.
        progress: Called with the stage, the completed amount and the total.

    Returns:
        The verdict, the status of each edit, and every unexplained change.

    Raises:
        FinecutError: If a model cannot be opened, or if the manifest is missing, is malformed or
            cannot be replayed on `original`.
    """
    original_model, received_model = open_model(original), open_model(received)
    result = _check_manifest(original_model, received_model, manifest, progress)
    return replace(result, non_finite=find_non_finite(received_model.tensors, progress))


def load_claimed_manifest(
    received: Checkpoint, path: Path | None, original: Checkpoint | None = None
) -> Manifest:
    """Load the manifest at `path`, or the one in `received` if `path` is None."""
    if manifest := load_manifest(path) if path else read_manifest(received):
        return manifest
    message = (
        f"{received.name} has no manifest. If a converter dropped it, pass the file with "
        "`manifest`; otherwise use `finecut audit diff`."
    )
    if original is not None and original.read_manifest_copies():
        message += " The first model has one: if that is the edited model, give the original first."
    raise FinecutError(message)


def _check_manifest(
    original: Checkpoint, received: Checkpoint, manifest_path: Path | None, progress: Progress
) -> Verification:
    result = Verification("failed", original.name, received.name)
    try:
        manifest = load_claimed_manifest(received, manifest_path, original)
    except ManifestConflictError:
        message = "The manifest embedded in the GGUF differs from its sidecar file."
        return replace(result, findings=[Finding("manifest", message)])

    digests = DigestCache()
    is_same_encoding = exact.has_same_encodings(original, received)
    exact_start = None  # The index of the edit that was recorded on exactly `original`.
    if any(edit.container == original.format for edit in manifest.edits):
        models = (original, received) if is_same_encoding else (original,)
        digests.prefetch(
            [array for model in models for array in model.get_raw_arrays().values()], progress
        )
        fingerprint = compute_fingerprint(original, digests)
        exact_start = next(
            (index for index, edit in enumerate(manifest.edits) if edit.before == fingerprint), None
        )
        if (
            exact_start is None
            and is_same_encoding
            and compute_fingerprint(received, digests) == manifest.edits[-1].after
        ):
            finding = claims.build_wrong_original_finding(original.name, fingerprint, manifest)
            return replace(result, findings=[finding])

    start = count_shared_edits(manifest, original) if exact_start is None else exact_start
    if start == len(manifest.edits):
        message = f"{original.name} already contains every edit, so there is nothing to verify."
        return replace(result, findings=[Finding("manifest", message)])
    edits, first_number = replay_edits(original, manifest.edits[start:]), start + 1
    result = replace(result, findings=list(claims.find_broad_claims(edits, first_number)))
    if exact_start is not None and is_same_encoding:
        byte_result = _verify_bytes(result, edits, first_number, received, digests)
        # Converters drop the manifest. A model that still has it, and has the same encodings,
        # was therefore not converted, and its bytes must match.
        if byte_result.passed or received.read_manifest_copies():
            return byte_result
    return _verify_values(result, edits, first_number, received, progress)


def _verify_bytes(
    result: Verification,
    edits: list[ReplayedEdit],
    first_number: int,
    received: Checkpoint,
    digests: DigestCache,
) -> Verification:
    expected = edits[-1].applied_patch.after
    tensors = exact.find_tensor_differences(expected, received, digests)
    findings = list(result.findings)
    for number, edit in enumerate(edits, first_number):
        findings += claims.find_false_claims(number, edit, digests)
    findings += exact.find_metadata_differences(expected, received)
    checked_edits = [
        check_edit(number, edit, expected, received)
        if tensors
        else CheckedEdit(number, describe_edit(edit), "intact")
        for number, edit in enumerate(edits, first_number)
    ]
    return _set_verdict(replace(result, edits=checked_edits, tensors=tensors, findings=findings))


def _verify_values(
    result: Verification,
    edits: list[ReplayedEdit],
    first_number: int,
    received: Checkpoint,
    progress: Progress,
) -> Verification:
    expected = edits[-1].applied_patch.after
    checked_edits = [
        check_edit(number, edit, expected, received)
        for number, edit in enumerate(edits, first_number)
    ]
    all_intact = all(edit.status == "intact" for edit in checked_edits)
    unexplained = find_unexplained_changes(edits, received, all_intact, progress)
    return _set_verdict(
        replace(
            result,
            compared="values",
            edits=checked_edits,
            tensors=unexplained.differing,
            findings=result.findings + unexplained.findings,
            sensitivity=unexplained.sensitivity,
        )
    )


def _set_verdict(result: Verification) -> Verification:
    all_intact = {edit.status for edit in result.edits} == {"intact"}
    passed = all_intact and not result.tensors and not result.findings
    return replace(result, verdict="verified" if passed else "failed")
