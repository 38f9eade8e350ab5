"""Read a `find` report: the components to edit, and the digests of the examples it used."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from finecut.formats.errors import FinecutError
from finecut.formats.io.reports import read_report
from finecut.formats.layout.components import Component
from finecut.formats.support.parameters import check_integer, check_number
from finecut.surgery.edit import Level, parse_sites


class _ReportedComponent(BaseModel):
    layer: int
    index: int | str
    kl_mean: float


class _FindReport(BaseModel):
    report: Literal["find layers", "find heads", "find neurons"]
    sites: list[_ReportedComponent]
    examples: frozenset[str]


@dataclass(frozen=True)
class SelectedComponents:
    components: list[Component]
    seen: frozenset[str]
    """The digests of the prompts that the search used."""


def read_top_components(
    path: Path, level: Level, top: int | None = None, max_kl: float | None = None
) -> SelectedComponents:
    """Return the report's first `top` components whose KL divergence is at most `max_kl`."""
    if top is not None:
        check_integer("top", top, minimum=1)
    if max_kl is not None:
        check_number("max_kl", max_kl, minimum=0)
    try:
        report = _FindReport.model_validate(read_report(path))
    except ValidationError:
        report = None
    if report is None or report.report != f"find {level}s":
        raise FinecutError(
            f"{path} is not a report of {level}s that this version of finecut can read. "
            f"Write one with `finecut find {level}s --json FILE`."
        )
    eligible = [entry for entry in report.sites if max_kl is None or entry.kl_mean <= max_kl]
    if len(eligible) < (top or 1):
        condition = "" if max_kl is None else f" with a KL divergence of at most {max_kl:g}"
        raise FinecutError(
            f"{path} lists {len(eligible)} of the {top or 1} requested components{condition}. "
            f"Lower `top`, raise `max_kl`, or report more with `finecut find {level}s --top N`."
        )
    names = (f"{entry.layer}.{entry.index}" for entry in eligible[:top])
    return SelectedComponents(parse_sites(level, names), report.examples)
