"""The HTML report of `audit diff`: a layer-by-tensor heat map, and the changed rows."""

from dataclasses import dataclass
from math import log10

from finecut.audit.diff.comparison import DiffResult
from finecut.audit.diff.verdict import DIFFERING_STATUSES, get_layer_and_role
from finecut.audit.results import TensorResult
from finecut.formats.architectures import Role
from finecut.formats.io.html_page import render_page
from finecut.formats.tensors.ranges import count_indices, format_ranges

_MAX_LISTED_TENSORS = 300
_ROLE_ORDER = {role.replace("_", " "): index for index, role in enumerate(Role)}


@dataclass(frozen=True)
class HeatMapCell:
    css_class: str
    """Selects the hue."""
    intensity: int
    """The percentage of that hue in the cell's colour."""
    tooltip: str


def render_diff_page(result: DiffResult) -> str:
    heat_map = _build_heat_map(result.tensors)
    differing = result.differing
    return render_page(
        "finecut.audit",
        "diff.html.jinja",
        result=result,
        tone="good" if result.passed else "unsure" if result.verdict == "inconclusive" else "bad",
        layers=sorted({layer for row in heat_map.values() for layer in row if layer is not None}),
        layer_cells={role: row for role, row in heat_map.items() if row.keys() - {None}},
        non_layer_cells={role: row[None] for role, row in heat_map.items() if None in row},
        differing=differing[:_MAX_LISTED_TENSORS],
        omitted_count=max(0, len(differing) - _MAX_LISTED_TENSORS),
        count_indices=count_indices,
        format_ranges=format_ranges,
    )


def _build_heat_map(tensors: list[TensorResult]) -> dict[str, dict[int | None, HeatMapCell]]:
    """Return the cells by role and layer. The layer is None for a tensor outside the layers."""
    groups: dict[str, dict[int | None, list[TensorResult]]] = {}
    for tensor in tensors:
        layer, role = get_layer_and_role(tensor)
        groups.setdefault(role, {}).setdefault(layer, []).append(tensor)
    return {
        role: {layer: _build_cell(group) for layer, group in groups[role].items()}
        for role in sorted(groups, key=_get_role_index)
    }


def _get_role_index(role: str) -> int:
    first_role = role.lower().removesuffix(" bias").split(",")[0]
    return _ROLE_ORDER.get(first_role, len(_ROLE_ORDER))


def _build_cell(tensors: list[TensorResult]) -> HeatMapCell:
    """Represent the most severe of the tensors in one cell, such as the experts of a layer."""
    worst = max(
        tensors,
        key=lambda tensor: (
            tensor.status in DIFFERING_STATUSES,
            tensor.status == "not_compared",
            tensor.relative_change or 0,
        ),
    )
    tooltip = f"{worst.name}: {worst.status.replace('_', ' ')}"
    if worst.status in DIFFERING_STATUSES:
        change = worst.relative_change
        tooltip += f" by {100 * change:.3g}%" if change else ""
        css_class = "declared" if worst.declared else "changed"
        return HeatMapCell(css_class, 50 + _compute_intensity(change or 1) // 2, tooltip)
    if worst.noise:
        tooltip += f", {worst.encoding or 'with'} noise {worst.noise:.1%}"
        return HeatMapCell("noise", 12 + _compute_intensity(worst.noise) * 45 // 100, tooltip)
    return HeatMapCell("unknown" if worst.status == "not_compared" else "exact", 100, tooltip)


def _compute_intensity(fraction: float) -> int:
    """Map the range from 0.3% to 100% logarithmically onto 0 to 100."""
    return round(40 * min(2.5, max(0.0, log10(fraction) + 2.5)))
