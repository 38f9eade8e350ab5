"""The entries of an audit report: a result for each tensor, and findings for everything else."""

from dataclasses import dataclass
from math import isfinite
from typing import Literal

from finecut.formats.tensors.ranges import Ranges

TensorStatus = Literal[
    "identical", "converted", "quantized", "changed", "added", "removed", "not_compared"
]


@dataclass(frozen=True)
class TensorResult:
    name: str
    status: TensorStatus
    rows: Ranges | None = None
    """The changed rows, if the change is confined to rows. Each value of a vector is a row."""
    columns: Ranges | None = None
    tokens: tuple[str, ...] | None = None
    """The token text of each of `rows`, in the embedding matrix or the LM head."""
    relative_change: float | None = None
    """The norm of the difference divided by the original's norm, both in the changed region."""
    largest_change: float | None = None
    note: str | None = None
    label: str | None = None
    """The tensor's function in the model, such as "layer 12's down projection"."""
    layer: int | None = None
    role: str | None = None
    encoding: str | None = None
    """The encoding in the received model, if it differs from the original's."""
    rank: int | None = None
    """For a low-rank change, the number of singular values above the noise level."""
    noise: float | None = None
    """The expected quantization error of the median row, relative to that row's norm."""
    smallest_row_change: float | None = None
    """The smallest detectable change of the median row, relative to that row's norm."""
    smallest_column_change: float | None = None
    smallest_rank_one_change: float | None = None
    """The smallest detectable rank-one change, relative to the tensor's norm."""
    declared: bool | None = None
    """Whether the received model's manifest accounts for the whole change."""


@dataclass(frozen=True)
class Finding:
    """A difference outside the tensors."""

    subject: str
    """The config value, metadata key or file that differs. Unlike `message`, it is stable."""
    message: str
    text_diff: str | None = None
    status: Literal["changed", "not_compared", "harmless"] = "changed"
    declared: bool | None = None


def round_significant(value: float, digits: int = 3) -> float | None:
    """Drop the digits that floating-point error makes machine-dependent. None if not finite."""
    return float(f"{value:.{digits}g}") if isfinite(value) else None
