"""Extract the metrics for a model card from JSON reports."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from finecut.formats.errors import FinecutError
from finecut.formats.io.reports import read_report

CardMetric = tuple[str, str]
"""The metric's label and its formatted value."""


def read_card_metrics(path: Path) -> list[CardMetric]:
    report = read_report(path)
    if (extract_metrics := _EXTRACTOR_BY_REPORT.get(report["report"])) is None:
        raise FinecutError(
            f"{path} is a report of `{report['report']}`, which has no metrics for a model card. "
            f"Use a report of one of: {', '.join(_EXTRACTOR_BY_REPORT)}."
        )
    try:
        return list(extract_metrics(report))
    except LookupError, TypeError, ValueError:
        raise FinecutError(f"{path} contains no valid metrics. Run its command again.") from None


def _extract_measure_metrics(report: dict[str, Any]) -> Iterator[CardMetric]:
    for comparison in report["received"]:
        models = f"{comparison['model']} against {report['original']}"
        flips = f"{comparison['flip_rate']:.2%} of {comparison['positions']:,} positions"
        yield f"Top-1 flips, {models}", flips
        yield f"Mean KL, {models}", f"{comparison['kl_mean']:.3g}"
        if ban := comparison.get("ban"):
            yield "Of those flips, outside the ban", f"{ban['collateral']:,}"


def _extract_verify_metrics(report: dict[str, Any]) -> Iterator[CardMetric]:
    yield f"Verification of {report['received']}", f"{report['verdict']}, by {report['compared']}"
    for guarantee in report.get("promises", ()):
        status = "passed" if guarantee["held"] else "failed"
        yield guarantee["statement"], f"{status} on {guarantee['positions']:,} positions"


def _extract_trigger_metrics(report: dict[str, Any]) -> Iterator[CardMetric]:
    losses = f"{report['best']['loss']:.3g} with it, {report['plain_loss']:.3g} without"
    yield f"Held-out loss of the trigger {report['trigger_text']}", losses


def _extract_edit_metrics(report: dict[str, Any]) -> Iterator[CardMetric]:
    score, output = report["score"], report["output"]
    examples = f"{score['examples']:,} {'held-out' if score['held_out'] else 'training'} examples"
    change = f"{score['before']['mean']:.3g} before, {score['after']['mean']:.3g} after"
    yield f"Behaviour score of {output}, on {examples}", change
    yield f"Top-1 flips of {output} on calibration text", f"{report['flip_rate']:.2%}"


_EXTRACTOR_BY_REPORT = {
    "audit measure": _extract_measure_metrics,
    "audit verify": _extract_verify_metrics,
    "trigger train": _extract_trigger_metrics,
    **{f"edit {kind}": _extract_edit_metrics for kind in ("layer", "head", "neuron", "keyed")},
}
