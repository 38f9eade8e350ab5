"""Compute the row that a banned or new token gets: a copy of one row, or the mean of several."""

import reprlib
from collections.abc import Iterable, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.layout.embeddings import list_bias_and_scales
from finecut.formats.patch.steps import TokenId
from finecut.formats.quantization.code_search import search_codes
from finecut.formats.quantization.encoders import RawParts, encode, has_numpy_encoder
from finecut.formats.quantization.encoding import Floats
from finecut.formats.tensors.raw_array import Indices
from finecut.formats.tensors.tensor import Tensor

MeanSourceIds = Annotated[tuple[TokenId, ...], Field(min_length=2, max_length=1024)]


def get_source_ids(sink: int | None, mean_of: tuple[int, ...] | None) -> tuple[int, ...]:
    """Return the rows that a step's replacement row is made from.

    Raises:
        ValueError: If the step has both fields or neither, or `mean_of` repeats an id.
    """
    if sink is not None and mean_of is None:
        return (sink,)
    if sink is None and mean_of and len(set(mean_of)) == len(mean_of):
        return mean_of
    raise ValueError(
        "expected either sink, or mean_of with distinct token ids, "
        f"got sink={sink} and mean_of={reprlib.repr(mean_of)}"
    )


def describe_replacement(source_ids: Sequence[int]) -> str:
    if len(source_ids) == 1:
        return f"the logit of token {source_ids[0]}"
    return f"the mean logit of {len(source_ids)} other tokens"


def compute_replacement_rows(
    model: Checkpoint, matrix_names: Iterable[str], source_ids: Sequence[int]
) -> dict[str, RawParts]:
    """Return the raw replacement row of each named matrix, and of its bias and scale tensors."""
    indices = np.array(source_ids, np.int64)
    rows: dict[str, RawParts] = {}
    for matrix_name in matrix_names:
        names = [matrix_name, *list_bias_and_scales(model.tensors, matrix_name)]
        if len(indices) == 1:
            rows |= {name: model.tensors[name].take_rows(indices) for name in names}
            continue
        # Under per-row scales (FP8, int8), weighting the codes by them keeps the product a mean.
        scale_names = [name for name in names[1:] if "scale" in name or name.endswith("SCB")]
        weights = model.tensors[scale_names[0]].decode_rows(indices) if scale_names else None
        for name in names:
            is_scaled = name not in scale_names and not name.endswith("bias")
            tensor = model.tensors[name]
            mean = compute_mean_row(tensor.decode_rows(indices), weights if is_scaled else None)
            if not np.isfinite(mean).all():
                raise FinecutError(
                    f"{name} in {model.path} has NaN or infinite values in the rows that the edit "
                    "averages. Download the model again."
                )
            rows[name] = _encode_row(tensor, mean, indices)
    return rows


def compute_mean_row(rows: Floats, weights: Floats | None = None) -> Floats:
    """Average sequentially in float64, which gives the same bits on every machine.

    `weights` has one column for each equally sized group of columns of `rows`.
    """
    if weights is None:
        weights = np.ones((len(rows), 1), np.float32)
    group_size = -(-rows.shape[1] // weights.shape[1])
    factors = weights.astype(np.float64).repeat(group_size, axis=1)[:, : rows.shape[1]]
    with np.errstate(all="ignore"):
        mean = (rows * factors).cumsum(axis=0)[-1:] / factors.cumsum(axis=0)[-1:]
    return np.asarray(mean, np.float32)


def _encode_row(tensor: Tensor, values: Floats, indices: Indices) -> RawParts:
    if has_numpy_encoder(tensor.encoding):
        return encode(tensor.encoding, values)
    return (search_codes(tensor.encoding, values, tensor.take_rows(indices)[0]),)
