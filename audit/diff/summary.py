"""Summarize a diff in one sentence."""

import re
from collections import Counter
from collections.abc import Sequence
from math import prod

lazy from gguf import LlamaFileType

from finecut.audit.change_messages import format_subject
from finecut.audit.diff.verdict import DIFFERING_STATUSES, Verdict
from finecut.audit.results import Finding, TensorResult
from finecut.audit.tensors.error_model import is_quantized
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.support.formatting import pluralize
from finecut.formats.tensors.ranges import count_indices


def describe_storage(model: Checkpoint) -> str:
    """Name the storage type. A GGUF's `general.file_type` is used only if a tensor matches it."""
    parameter_counts: Counter[str] = Counter()
    quantized = [tensor for tensor in model.tensors.values() if is_quantized(tensor.encoding)]
    for tensor in quantized or model.tensors.values():
        parameter_counts[tensor.encoding.name] += prod(tensor.shape)
    main_encoding = max(parameter_counts, key=parameter_counts.__getitem__, default="empty")
    if model.format == "gguf" and quantized:
        file_type = model.config.get("general.file_type")
        type_name = next((member.name for member in LlamaFileType if member == file_type), "")
        if label := type_name.removeprefix("MOSTLY_"):
            is_consistent = any(encoding[:3] == label[:3] for encoding in parameter_counts)
            return label if is_consistent else f"{main_encoding} (labelled {label})"
    return main_encoding


def summarize_diff(
    verdict: Verdict,
    original: Checkpoint,
    received: Checkpoint,
    tensors: Sequence[TensorResult],
    findings: Sequence[Finding],
) -> str:
    """Return a sentence such as "b is Q4_K_M of a, except 3 rows of layer 2's down projection"."""
    if verdict == "identical":
        return f"{received.name} has the same tensors and metadata as {original.name}."
    if verdict == "unrelated":
        return f"{received.name} is not derived from {original.name}: most weights are unrelated."
    not_compared = _describe_not_compared(tensors, findings)
    if verdict == "inconclusive":
        return f"{not_compared} of {received.name} could not be compared with {original.name}."

    storage = describe_storage(received)
    is_reencoded = storage != describe_storage(original)
    was_quantized = is_reencoded and any(
        is_quantized(tensor.encoding) for tensor in received.tensors.values()
    )
    changed = [tensor for tensor in tensors if tensor.status in DIFFERING_STATUSES]
    if verdict == "fine-tuned":
        description = f"{original.name} fine-tuned{_describe_lora_rank(changed)}"
        if was_quantized:
            description += f" and quantized to {storage}"
        description += f": {len(changed):,} of {pluralize(len(tensors), 'tensor')} changed"
    else:
        description = f"{storage} of {original.name}" if was_quantized else original.name
        if not was_quantized and (is_reencoded or original.format != received.format):
            container = "a GGUF" if received.format == "gguf" else "safetensors"
            description += f" as {container} in {storage}"
        if changed:
            changes = [_describe_tensor_change(tensor) for tensor in changed]
            description += f", except {_join_abbreviated(changes, 'more tensor')}"
    if clause := _describe_changed_subjects(findings):
        description += f"; {clause} too" if changed else f", but {clause}"
    if not_compared:
        description += f"; {not_compared} could not be compared"
    return f"{received.name} is {description}."


def _describe_not_compared(tensors: Sequence[TensorResult], findings: Sequence[Finding]) -> str:
    counts = {
        "tensor": sum(tensor.status == "not_compared" for tensor in tensors),
        "metadata item": sum(finding.status == "not_compared" for finding in findings),
    }
    return " and ".join(pluralize(count, noun) for noun, count in counts.items() if count)


def _describe_lora_rank(changed: Sequence[TensorResult]) -> str:
    """State the most common rank if over 80% of the changes are low-rank, as a LoRA's are."""
    rank_counts = Counter(tensor.rank for tensor in changed if tensor.rank)
    if rank_counts.total() <= 0.8 * len(changed):
        return ""
    return f" by updates of rank {rank_counts.most_common(1)[0][0]}"


def _describe_tensor_change(result: TensorResult) -> str:
    name = result.label or result.name
    if result.status != "changed":
        return f"{name} ({result.status})"
    if result.rank:
        return f"an update of rank {result.rank} in {name}"
    extents = [
        pluralize(count_indices(ranges), axis)
        for ranges, axis in ((result.rows, "row"), (result.columns, "column"))
        if ranges
    ]
    return f"{' and '.join(extents)} of {name}" if extents else name


def _describe_changed_subjects(findings: Sequence[Finding]) -> str:
    changed = (finding for finding in findings if finding.status == "changed")
    subjects = list(dict.fromkeys(map(_format_noun_phrase, changed)))
    if not subjects:
        return ""
    verb = "differs" if len(subjects) == 1 and not subjects[0].endswith("s") else "differ"
    return f"{_join_abbreviated(subjects, 'more metadata item')} {verb}"


def _format_noun_phrase(finding: Finding) -> str:
    """Return the finding's subject with an article, unless it is a file name or a key."""
    subject = finding.subject.removesuffix(" gained").removesuffix(" lost")
    return subject if re.search(r"^\S*[._]", subject) else f"the {format_subject(subject)}"


def _join_abbreviated(items: Sequence[str], remainder_noun: str) -> str:
    """Join up to three items. Of a longer list, show two items and count the remainder."""
    if len(items) > 3:
        items = [*items[:2], pluralize(len(items) - 2, remainder_noun)]
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
