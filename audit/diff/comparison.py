"""`audit diff`: test whether a model is a conversion of its original, and locate any changes."""

from dataclasses import dataclass, field, replace
from statistics import median

from finecut.audit.diff.summary import describe_storage, summarize_diff
from finecut.audit.diff.verdict import DIFFERING_STATUSES, Verdict, decide_verdict
from finecut.audit.metadata.comparison import compare_adapter_metadata, compare_metadata
from finecut.audit.results import Finding, TensorResult
from finecut.audit.tensors.comparison import compare_tensors
from finecut.audit.tensors.non_finite import NonFiniteTensor, find_non_finite
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.lora import is_adapter, merge_adapter
from finecut.formats.opening import Source, open_model
from finecut.formats.quantization.fp8 import attach_scales, reject_unsupported_quantization
from finecut.formats.support.progress import Progress, ignore_progress
from finecut.formats.support.result_repr import format_result_repr
lazy from finecut.audit.diff.html_report import render_diff_page
lazy from finecut.audit.replay import replay_edits
lazy from finecut.formats.io.html_page import embed_page
lazy from finecut.formats.manifest.history import count_shared_edits, read_history

_FAILING_STATUSES = (*DIFFERING_STATUSES, "not_compared")
# The sort key of a tensor without a `relative_change`, which ranks it with the largest changes.
_UNMEASURED_CHANGE = 9


@dataclass(frozen=True)
class Sensitivity:
    """The smallest detectable changes, relative to the norm of the row, column or tensor.

    Each is the median over the quantized tensors. A smaller change is indistinguishable from
    quantization error.
    """

    row: float
    column: float
    rank_one: float | None
    worst_row: float
    """The maximum of `row` over the tensors."""

    def __str__(self) -> str:
        rank_one = f", {self.rank_one:.1%} of a tensor at rank one" if self.rank_one else ""
        return (
            f"Smallest detectable change: {self.row:.1%} of a row (up to {self.worst_row:.1%}, "
            f"by tensor), {self.column:.1%} of a column{rank_one}. "
            "Quantization can hide a smaller edit."
        )


@dataclass(frozen=True)
class DiffResult:
    """The result of `diff`. A notebook displays it as the HTML report."""

    verdict: Verdict
    summary: str
    original: str
    received: str
    storage: str
    """The received model's storage type, such as Q4_K_M or BF16."""
    sensitivity: Sensitivity | None
    """None if every tensor was compared exactly."""
    tensors: list[TensorResult]
    findings: list[Finding]
    notes: list[str]
    """Harmless differences: converters introduce them, and they do not affect any loader."""
    non_finite: list[NonFiniteTensor] = field(default_factory=list)
    """The received model's NaN and infinite values, including those that the original has."""

    __repr__ = format_result_repr

    @property
    def passed(self) -> bool:
        return self.verdict in ("identical", "converted", "quantized")

    @property
    def differing(self) -> list[TensorResult]:
        """The tensors that fail the comparison: undeclared ones first, then by descending size."""
        return sorted(
            (tensor for tensor in self.tensors if tensor.status in _FAILING_STATUSES),
            key=lambda tensor: (
                bool(tensor.declared),
                -(tensor.relative_change or _UNMEASURED_CHANGE),
            ),
        )

    def render_html(self) -> str:
        """Return the report that `--html` writes: a self-contained page without scripts."""
        return render_diff_page(self)

    def _repr_html_(self) -> str:
        return embed_page(self.render_html())


def diff(original: Source, received: Source, *, progress: Progress = ignore_progress) -> DiffResult:
    """Compare the weights and metadata of two models in any formats, without running either.

    Args:
        original: The reference model: a path, a Hugging Face id or an open checkpoint.
        received: The model to check, or a LoRA adapter for `original`.
        progress: Called with the stage, the completed amount and the total.

    Returns:
        The verdict, a result for each tensor, and the findings outside the tensors. A change that
        the manifest of `received` accounts for is marked `declared`, and still fails.

    Raises:
        FinecutError: If a model cannot be opened or uses an unsupported quantization scheme, if
            `original` is an adapter, or if neither model has tensors.
    """
    original_model, received_model = open_model(original), open_model(received)
    result = compare_checkpoints(original_model, received_model, progress)
    result = replace(result, non_finite=find_non_finite(received_model.tensors, progress))
    if result.passed or not received_model.read_manifest_copies():
        return result
    return _mark_declared_changes(result, original_model, received_model, progress)


def compare_checkpoints(
    original: Checkpoint, received: Checkpoint, progress: Progress = ignore_progress
) -> DiffResult:
    """Compare two checkpoints, ignoring any manifest. Either may be patched in memory."""
    if is_adapter(original):
        raise FinecutError(
            f"The original model, {original.path}, is an adapter. "
            "Pass its base model first, and the adapter second."
        )
    if not original.tensors and not received.tensors:
        raise FinecutError(
            f"The original model, {original.path}, has no tensors to compare. "
            "Pass a model that includes its weights."
        )
    original, received = _prepare_for_decoding(original), _prepare_for_decoding(received)
    if is_adapter(received):
        tensors, findings = compare_tensors(*merge_adapter(original, received), progress)
        findings += compare_adapter_metadata(original, received)
        storage, received = "LoRA", replace(original, name=received.name)
    else:
        tensors, findings = compare_tensors(original, received, progress)
        is_converted = any(
            tensor.status in ("converted", "quantized") or tensor.encoding for tensor in tensors
        )
        findings += compare_metadata(original, received, is_converted)
        storage = describe_storage(received)
    verdict = decide_verdict(tensors, findings, {**received.tensors, **original.tensors})
    return DiffResult(
        verdict=verdict,
        summary=summarize_diff(verdict, original, received, tensors, findings),
        original=original.name,
        received=received.name,
        storage=storage,
        sensitivity=_compute_sensitivity(tensors),
        tensors=tensors,
        findings=[finding for finding in findings if finding.status != "harmless"],
        notes=[finding.message for finding in findings if finding.status == "harmless"],
    )


def _prepare_for_decoding(model: Checkpoint) -> Checkpoint:
    reject_unsupported_quantization(model)
    return attach_scales(model)


def _compute_sensitivity(tensors: list[TensorResult]) -> Sensitivity | None:
    row_limits = [limit for tensor in tensors if (limit := tensor.smallest_row_change)]
    column_limits = [limit for tensor in tensors if (limit := tensor.smallest_column_change)]
    rank_one_limits = [limit for tensor in tensors if (limit := tensor.smallest_rank_one_change)]
    if not row_limits or not column_limits:
        return None
    return Sensitivity(
        row=median(row_limits),
        column=median(column_limits),
        rank_one=median(rank_one_limits) if rank_one_limits else None,
        worst_row=max(row_limits),
    )


def _mark_declared_changes(
    result: DiffResult, original: Checkpoint, received: Checkpoint, progress: Progress
) -> DiffResult:
    """Mark a change as declared if replaying the manifest on `original` reproduces it."""
    try:
        expected = _replay_manifest(original, received)
    except FinecutError:
        note = (
            f"The manifest of {received.name} does not apply to {original.name}: "
            "see `finecut audit verify`."
        )
        return replace(result, notes=[*result.notes, note])

    # An LM head that an edit unties has a different tensor name in each container.
    head_names = (
        {} if original.stored_head_name else {received.stored_head_name: expected.stored_head_name}
    )
    expected_names = {
        tensor.name: head_names.get(tensor.name) or tensor.name
        for tensor in result.tensors
        if tensor.status in DIFFERING_STATUSES
    }
    replay_tensors, replay_findings = compare_tensors(
        _prepare_for_decoding(expected),
        _prepare_for_decoding(received),
        progress,
        only=set(expected_names.values()),
    )
    replay_findings += compare_metadata(
        expected, received, is_converted=result.storage != describe_storage(original)
    )
    declared_names = {
        tensor.name for tensor in replay_tensors if tensor.status not in _FAILING_STATUSES
    }
    undeclared_subjects = {finding.subject for finding in replay_findings}
    return replace(
        result,
        tensors=[
            replace(tensor, declared=expected_names[tensor.name] in declared_names)
            if tensor.name in expected_names
            else tensor
            for tensor in result.tensors
        ],
        findings=[
            replace(finding, declared=finding.subject not in undeclared_subjects)
            for finding in result.findings
        ],
    )


def _replay_manifest(original: Checkpoint, received: Checkpoint) -> Checkpoint:
    """Return `original` with those edits in the manifest of `received` that it lacks."""
    manifest, _ = read_history(received)
    edits = replay_edits(original, manifest.edits[count_shared_edits(manifest, original) :])
    return edits[-1].applied_patch.after if edits else original
