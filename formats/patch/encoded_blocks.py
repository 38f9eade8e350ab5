"""The binary data of a step in the manifest: float matrices, and blocks that ggml encoded."""

import base64
from typing import Annotated, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from finecut.formats.errors import FinecutError
from finecut.formats.manifest.digests import hash_bytes
from finecut.formats.patch.steps import ManifestRecord
from finecut.formats.quantization.encoders import (
    RawParts,
    compute_error_bound,
    encode,
    get_block_size,
    is_portable,
)
from finecut.formats.quantization.encoding import Encoding, Floats, GgmlEncoding

Base64 = Annotated[str, Field(pattern=r"^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?$")]

_OUTLIER_MARGIN = 1.5
"""Widens the error bound: every row must pass, and rows with outliers quantize worse."""
_MIN_QUANTIZATION_STEP = 2e-4
"""A block's scale is a float16, so weights much smaller than this round to zero."""


class FloatRows(ManifestRecord):
    """A matrix of finite values with `width` columns, as base64 of little-endian float32."""

    width: PositiveInt
    data: Base64

    @classmethod
    def from_values(cls, values: Floats) -> Self:
        data = base64.b64encode(values.astype("<f4").tobytes())
        return cls(width=values.shape[-1], data=data.decode())

    @property
    def values(self) -> Floats:
        return np.frombuffer(base64.b64decode(self.data), "<f4").reshape(-1, self.width)

    @model_validator(mode="after")
    def _validate_finite(self) -> Self:
        if not self.data or not np.isfinite(self.values).all():
            raise ValueError("data must be a non-empty matrix of finite values")
        return self


class EncodedBlocks(ManifestRecord):
    """The output of ggml's encoder for some values, stored so that a replay needs no encoder."""

    encoding: str
    source: str
    """The hash of the input values. If a replay computes other values, it re-encodes them."""
    data: Base64


def record_encoding(
    encoding: Encoding, values: Floats, previous: EncodedBlocks | None = None
) -> EncodedBlocks | None:
    """Return the blocks that a step must store to replay `values`, or None for a portable encoder.

    `previous` is reused if it was recorded for the same encoding and values.
    """
    if is_portable(encoding):
        return None
    digest = hash_bytes(values.astype("<f4").tobytes())
    if previous and (previous.encoding, previous.source) == (encoding.name, digest):
        return previous
    data = base64.b64encode(encode(encoding, values)[0].tobytes())
    return EncodedBlocks(encoding=encoding.name, source=digest, data=data.decode())


def replay_encoding(
    encoding: Encoding, values: Floats, recording: EncodedBlocks | None
) -> RawParts:
    """Return the raw parts for `values`, from `recording` if it applies to them.

    Raises:
        FinecutError: If the recorded blocks differ from `values` by more than quantization error.
    """
    recording = record_encoding(encoding, values, recording)
    if recording is None or not isinstance(encoding, GgmlEncoding):
        return encode(encoding, values)
    blocks = np.frombuffer(base64.b64decode(recording.data), np.uint8)
    block_size = get_block_size(encoding)
    if len(blocks) == values.size // block_size * encoding.block_type.nbytes:
        parts = (blocks.reshape(len(values), -1),)
        with np.errstate(all="ignore"):
            errors = np.linalg.norm(encoding.decode(parts) - values, axis=1)
        error_bound = compute_error_bound(encoding.block_type.nbytes, block_size)
        relative_tolerance = min(0.95, _OUTLIER_MARGIN * error_bound)
        absolute_tolerance = _MIN_QUANTIZATION_STEP * np.sqrt(values.shape[1])
        tolerances = relative_tolerance * np.linalg.norm(values, axis=1) + absolute_tolerance
        if (errors <= tolerances).all():
            return parts
    raise FinecutError(
        f"The {encoding.name} blocks in the manifest are not a rounding of the values that it "
        "declares. Ask the publisher for a clean copy."
    )
