"""Decode raw bytes to floats: unquantized values, ggml blocks, MLX groups and scaled FP8."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
lazy import gguf

from finecut.formats.errors import FinecutError
from finecut.formats.quantization import ggml, k_quants
from finecut.formats.tensors.dtypes import DTYPES, upcast
from finecut.formats.tensors.raw_array import Bytes

Floats = NDArray[np.float32]


class UndecodableError(FinecutError):
    """The bytes can be copied and compared, but not decoded."""


@dataclass(frozen=True)
class Encoding(ABC):
    name: str

    @abstractmethod
    def decode(self, parts: Sequence[Bytes]) -> Floats:
        """Return the values of some rows, given those rows of each of the tensor's raw parts."""


@dataclass(frozen=True)
class ScalarEncoding(Encoding):
    """Unquantized values. `name` is a key of `DTYPES`."""

    def decode(self, parts: Sequence[Bytes]) -> Floats:
        return upcast(parts[0], self.name)


@dataclass(frozen=True)
class GgmlEncoding(Encoding):
    """ggml's quantized types. A block contains its own scales, and never spans two rows."""

    block_type: ggml.BlockType

    def decode(self, parts: Sequence[Bytes]) -> Floats:
        rows = np.ascontiguousarray(parts[0])
        if to_float := ggml.get_decoder(self.block_type.type_id):
            column_count = rows.shape[1] // self.block_type.nbytes * self.block_type.block_size
            values = np.empty((len(rows), column_count), np.float32)
            to_float(rows.ctypes.data, values.ctypes.data, values.size)
            return values
        if len(rows) and (decode := k_quants.DECODERS.get(self.block_type.name)):
            with np.errstate(all="ignore"):
                return decode(rows)

        try:
            return gguf.dequantize(rows, gguf.GGMLQuantizationType(self.block_type.type_id))
        except NotImplementedError, ValueError:
            raise UndecodableError(
                f"The gguf package cannot decode {self.name}. Install finecut's `llama` extra."
            ) from None


@dataclass(frozen=True)
class MlxEncoding(Encoding):
    """MLX's quantized layers. The parts are codes, scales and, in affine mode, biases."""

    mode: str
    bits: int
    group_size: int
    scale_dtype: str

    def decode(self, parts: Sequence[Bytes]) -> Floats:
        codes = self._unpack_codes(parts[0]).reshape(len(parts[0]), -1, self.group_size)
        if self.mode == "affine":
            values = codes * upcast(parts[1], self.scale_dtype)[..., None]
            values += upcast(parts[2], self.scale_dtype)[..., None]
        else:
            code_dtype = DTYPES["F4_E2M1" if self.bits == 4 else "F8_E4M3"]
            scales = upcast(parts[1], "F8_E4M3" if self.mode == "nvfp4" else "F8_E8M0")
            values = codes.view(code_dtype).astype(np.float32) * scales[..., None]
        rows: Floats = values.reshape(len(codes), -1)
        return rows

    def _unpack_codes(self, packed: Bytes) -> Bytes:
        """Unpack a little-endian bit stream to one code per byte. 8 codes take `bits` bytes."""
        if self.bits == 8:
            return packed.copy()
        if self.bits == 4:  # A fast path for the most common size, on 16-bit words.
            pairs = packed.astype(np.uint16, order="C")
            pairs |= pairs << 4
            pairs &= 0x0F0F
            return pairs.view(np.uint8)
        chunks = packed.reshape(-1, self.bits)
        codes = np.empty((len(chunks), 8), np.uint8)
        for index in range(8):
            byte, shift = divmod(index * self.bits, 8)
            code = chunks[:, byte] >> shift
            if shift + self.bits > 8:
                code |= chunks[:, byte + 1] << (8 - shift)
            codes[:, index] = code & ((1 << self.bits) - 1)
        return codes.reshape(len(packed), -1)


@dataclass(frozen=True)
class ScaledEncoding(Encoding):
    """FP8 and similar types. The parts are codes, and a float32 scale per `block` columns."""

    codes: Encoding
    block: int

    def decode(self, parts: Sequence[Bytes]) -> Floats:
        values = self.codes.decode(parts[:1])
        with np.errstate(all="ignore"):
            values *= np.repeat(upcast(parts[1], "F32"), self.block, axis=1)[:, : values.shape[1]]
        return values
