"""Print the differences between two models' tensors and metadata."""

from collections.abc import Sequence

from finecut.cli.terminal import format_token, print_lines, print_table, print_truncation_notice
from finecut.formats.support.formatting import format_list, pluralize
lazy from finecut.audit.results import Finding, TensorResult
lazy from finecut.audit.tensors.non_finite import NonFiniteTensor
lazy from finecut.formats.tensors.ranges import count_indices, format_ranges

_MAX_FINDINGS = 20


def print_differences(tensors: Sequence[TensorResult], findings: Sequence[Finding]) -> None:
    rows = [
        (
            tensor.name,
            tensor.status + _format_declared_suffix(tensor),
            "" if tensor.relative_change is None else f"{100 * tensor.relative_change:.3g}%",
            _format_location(tensor),
        )
        for tensor in tensors
    ]
    print_table(("tensor", "status", "change", "location"), rows)
    if findings:
        print_lines("")
    for finding in findings[:_MAX_FINDINGS]:
        print_lines(f"  {finding.message}{_format_declared_suffix(finding)}")
    print_truncation_notice(len(findings), _MAX_FINDINGS)


def print_non_finite(tensors: Sequence[NonFiniteTensor], findings: Sequence[Finding]) -> None:
    """Warn of the NaN and infinite values that `findings` does not already report."""
    reported_messages = {finding.message for finding in findings}
    warnings = [f"Warning: {tensor}" for tensor in tensors if str(tensor) not in reported_messages]
    print_lines(*warnings[:_MAX_FINDINGS])
    print_truncation_notice(len(warnings), _MAX_FINDINGS)


def _format_declared_suffix(difference: TensorResult | Finding) -> str:
    return " (declared)" if difference.declared else ""


def _format_location(tensor: TensorResult) -> str:
    parts = [f"rank-{tensor.rank} update"] if tensor.rank else []
    if tensor.rows:
        row_labels = (
            format_list([format_token(token) for token in tensor.tokens], 4)
            if tensor.tokens
            else format_ranges(tensor.rows)
        )
        parts.append(f"{pluralize(count_indices(tensor.rows), 'row')}: {row_labels}")
    if tensor.columns:
        column_count = count_indices(tensor.columns)
        parts.append(f"{pluralize(column_count, 'column')}: {format_ranges(tensor.columns)}")
    if tensor.note:
        parts.append(tensor.note)
    if tensor.status == "changed" and not parts:
        return "whole tensor"
    return "; ".join(parts)
