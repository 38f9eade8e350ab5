"""Read, validate and write one GGUF file.

`gguf.GGUFReader` takes seconds to open a large vocabulary, and supports fewer types than ggml.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path

from finecut.formats.errors import FinecutError
from finecut.formats.gguf.metadata import STRING, UINT32, Cursor, MetadataValue, pack_string
from finecut.formats.io.atomic_write import CLONE_BLOCK_BYTES, Segment
from finecut.formats.quantization.ggml import BlockType, get_block_types
from finecut.formats.safetensors.file import reject_pickle
from finecut.formats.tensors.raw_array import Bytes, RawArray, map_file, wrap_buffer

MANIFEST_KEY = "finecut.manifest"
MAX_HEADER_BYTES = 100_000_000
MAX_ENTRIES = 100_000
MAX_ALIGNMENT = 1 << 20

_TensorInfo = tuple[tuple[int, ...], BlockType, int]
"""A tensor's shape, its ggml type, and its offset from the start of the tensor data."""


@dataclass(frozen=True)
class GgufFile:
    path: Path
    version: int
    metadata: Mapping[str, MetadataValue]
    arrays: Mapping[str, RawArray]
    alignment: int
    data_start: int
    stray_byte_offset: int | None
    """The offset of the first byte that is not header, tensor data or zero padding, if any."""

    def pack(
        self,
        metadata: Mapping[str, MetadataValue],
        arrays: Mapping[str, RawArray],
        manifest: bytes | None,
    ) -> list[Segment]:
        """Serialize a file with these contents, and with this file's version and alignment."""
        type_codes = {
            block_type.name: type_code for type_code, block_type in get_block_types().items()
        }
        body: list[Segment] = []
        tensor_infos, offset = [], 0
        for name, array in arrays.items():
            dimension_count = len(array.shape)
            entry = struct.pack(
                f"<I{dimension_count}QIQ",
                dimension_count,
                *array.shape[::-1],
                type_codes[array.dtype],
                offset,
            )
            tensor_infos.append(pack_string(name) + entry)
            padding = -array.nbytes % self.alignment
            body += [array, bytes(padding)]
            offset += array.nbytes + padding

        def pack_header(entries: Mapping[str, MetadataValue]) -> bytes:
            counts = struct.pack("<4sIQQ", b"GGUF", self.version, len(arrays), len(entries))
            pairs = (pack_string(key) + value.raw for key, value in entries.items())
            return b"".join([counts, *pairs, *tensor_infos])

        if manifest is not None:
            text = manifest.decode()
            metadata = {**metadata, MANIFEST_KEY: MetadataValue.from_scalar(STRING, text)}
            # Keep the data offset modulo CLONE_BLOCK, so that unchanged tensors can be cloned.
            text += " " * ((self.data_start - len(pack_header(metadata))) % CLONE_BLOCK_BYTES)
            metadata = {**metadata, MANIFEST_KEY: MetadataValue.from_scalar(STRING, text)}
        header = pack_header(metadata)
        return [header + bytes(-len(header) % self.alignment), *body]


def read_gguf(path: Path) -> GgufFile:
    """Memory-map a file, and require unique names and contiguous tensors, as llama.cpp does."""
    content = map_file(path).data
    if content[:4].tobytes() != b"GGUF":
        reject_pickle(path, content[:9].tobytes())
        raise FinecutError(f"{path} is not a GGUF file. Pass a GGUF or a safetensors directory.")
    cursor = Cursor(content[:MAX_HEADER_BYTES].data)
    try:
        version, metadata, tensor_infos = _read_header(cursor, path)
        alignment = _get_alignment(metadata)
        data_start = cursor.position + -cursor.position % alignment
        arrays, stray_byte_offset = _map_arrays(
            path, content, tensor_infos, cursor.position, alignment
        )
    except EOFError:
        cause = f"is truncated, or its header claims a size above {len(cursor.buffer):,} bytes"
    except ValueError as error:
        cause = str(error)
    else:
        return GgufFile(path, version, metadata, arrays, alignment, data_start, stray_byte_offset)
    raise FinecutError(f"{path} {cause}. It is not a valid GGUF file: download it again.")


def _read_header(
    cursor: Cursor, path: Path
) -> tuple[int, dict[str, MetadataValue], dict[str, _TensorInfo]]:
    _, version = cursor.read_numbers("I", 2)
    if version and version & 0xFFFF == 0:
        raise FinecutError(
            f"{path} is a big-endian GGUF. Make a little-endian copy with gguf-convert-endian."
        )
    if version not in (2, 3):
        raise FinecutError(f"{path} is GGUF version {version}. Convert the model to version 3.")
    tensor_count, key_count = cursor.read_numbers("Q", 2)
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise ValueError(
            f"claims {tensor_count:,} tensors and {key_count:,} keys, above {MAX_ENTRIES:,}"
        )
    metadata: dict[str, MetadataValue] = {}
    for _ in range(key_count):
        if (key := cursor.read_string()) in metadata:
            raise ValueError(f"has the duplicate key {key!r}")
        metadata[key] = cursor.read_value()
    tensor_infos: dict[str, _TensorInfo] = {}
    for _ in range(tensor_count):
        if (name := cursor.read_string()) in tensor_infos:
            raise ValueError(f"has the duplicate tensor {name}")
        if not 1 <= (dimension_count := cursor.read_number("I")) <= 4:
            raise ValueError(f"claims {dimension_count:,} dimensions for {name}")
        shape = cursor.read_numbers("Q", dimension_count)[::-1]
        if (type_code := cursor.read_number("I")) not in get_block_types():
            raise ValueError(f"stores {name} in the unknown ggml type {type_code}")
        tensor_infos[name] = shape, get_block_types()[type_code], cursor.read_number("Q")
    return version, metadata, tensor_infos


def _get_alignment(metadata: Mapping[str, MetadataValue]) -> int:
    value = metadata.get("general.alignment", MetadataValue.from_scalar(UINT32, 32))
    if (
        value.value_type != UINT32
        or value.decoded.bit_count() != 1
        or value.decoded > MAX_ALIGNMENT
    ):
        raise ValueError(
            f"has a general.alignment that is not a uint32 power of two up to {MAX_ALIGNMENT}"
        )
    return int(value.decoded)


def _map_arrays(
    path: Path,
    content: Bytes,
    tensor_infos: Mapping[str, _TensorInfo],
    header_end: int,
    alignment: int,
) -> tuple[dict[str, RawArray], int | None]:
    """Return the arrays, and the offset of the first stray byte, if any."""
    data_start = header_end + -header_end % alignment
    arrays: dict[str, RawArray] = {}
    padding_ranges = [(header_end, data_start)]
    for name, (shape, block_type, offset) in tensor_infos.items():
        if shape[-1] % block_type.block_size or prod(n or 1 for n in shape) >= 1 << 48:
            raise ValueError(
                f"claims the invalid shape {list(shape)} for {name} in {block_type.name}"
            )
        start, expected_start = data_start + offset, padding_ranges[-1][1]
        if start != expected_start:
            cause = "overlaps the tensor before it" if start < expected_start else "follows a gap"
            raise ValueError(f"stores {name} at an offset that {cause}")
        end = start + prod(shape) // block_type.block_size * block_type.nbytes
        if end > len(content):
            raise ValueError(f"is truncated: {name} ends past its {len(content):,} bytes")
        data = content[start:end]
        arrays[name] = wrap_buffer(
            block_type.name, shape, data, path, start, packed=block_type.block_size > 1
        )
        padding_ranges.append((end, end + -end % alignment))
    for start, stop in padding_ranges:
        if content[start:stop].any():
            return arrays, start + int(content[start:stop].nonzero()[0][0])
    return arrays, padding_ranges[-1][1] if len(content) > padding_ranges[-1][1] else None
