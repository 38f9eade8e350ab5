"""Read, validate and write one safetensors file.

The `safetensors` package is not used here, because it cannot do the following:

- Give each tensor's file offset and raw bytes. Edits and audits read memory-mapped rows of any
  dtype, and the writer clones unchanged byte ranges. `safe_open` returns framework arrays, and
  cannot load FP8 into NumPy.
- Reject duplicate header keys. It keeps the last of two entries with the same byte range, so an
  audit would not see the first.
- Write in a streaming pass that preserves the layout. Its serializer needs every tensor's buffer at
  once, sorts the tensors, and pads the header to 8 bytes. Cloning requires each tensor to keep its
  offset modulo the file system's block size.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

from finecut.formats.errors import FinecutError
from finecut.formats.io.atomic_write import CLONE_BLOCK_BYTES, Segment
from finecut.formats.io.json_text import parse_object
from finecut.formats.tensors.dtypes import ITEM_BYTES
from finecut.formats.tensors.raw_array import RawArray, map_file, wrap_buffer

MAX_HEADER_BYTES = 100_000_000
MAX_DIMENSIONS = 8
# A ZIP archive, and pickle protocols 2 to 5.
_PICKLE_MAGICS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


@dataclass(frozen=True)
class SafetensorsFile:
    path: Path
    header: bytes
    """The JSON header, including its padding."""
    metadata: Mapping[str, str]
    arrays: Mapping[str, RawArray]
    """In order of file offset."""

    def pack(self, arrays: Mapping[str, RawArray]) -> list[Segment]:
        """Serialize this file with `arrays` as its tensors, reusing the header if it still fits."""
        has_same_layout = _describe_layout(arrays) == _describe_layout(self.arrays)
        header = self.header if has_same_layout else self._build_header(arrays)
        return [len(header).to_bytes(8, "little") + header, *arrays.values()]

    def _build_header(self, arrays: Mapping[str, RawArray]) -> bytes:
        entries: dict[str, Any] = {"__metadata__": self.metadata} if self.metadata else {}
        end = 0
        for name, array in arrays.items():
            start, end = end, end + array.nbytes
            entries[name] = {"dtype": array.dtype, "shape": array.shape}
            entries[name]["data_offsets"] = [start, end]
        text = json.dumps(entries, separators=(",", ":")).encode()
        # Keep the data offset modulo CLONE_BLOCK, so that unchanged tensors can be cloned.
        return text + b" " * ((len(self.header) - len(text)) % CLONE_BLOCK_BYTES)


def read_safetensors(path: Path) -> SafetensorsFile:
    """Memory-map a file, and validate that it has no gaps, overlaps or trailing bytes."""
    content = map_file(path).data
    reject_pickle(path, content[:9].tobytes())
    header_size = int.from_bytes(content[:8].tobytes(), "little")
    if header_size > MAX_HEADER_BYTES:
        raise _build_format_error(
            path, f"claims a header of {header_size:,} bytes, above {MAX_HEADER_BYTES:,}"
        )
    if 8 + header_size > len(content):
        raise _build_format_error(path, "is truncated inside its header")
    header = content[8 : 8 + header_size].tobytes()
    entries = parse_object(header, f"The header of {path}")
    metadata = entries.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise _build_format_error(path, "has __metadata__ that is not a map of strings")

    byte_ranges = sorted(
        (*_parse_offsets(path, name, entry), name) for name, entry in entries.items()
    )
    data_start = 8 + header_size
    arrays, position, previous_name = {}, 0, ""
    for start, end, name in byte_ranges:
        if start < position:
            raise _build_format_error(path, f"has overlapping tensors, {previous_name} and {name}")
        if data_start + end > len(content):
            raise _build_format_error(
                path, f"is truncated: {name} ends past its {len(content):,} bytes"
            )
        if start > position:
            raise _build_format_error(path, f"has a gap before {name}")
        dtype, shape = entries[name]["dtype"], tuple(entries[name]["shape"])
        arrays[name] = wrap_buffer(
            dtype, shape, content[data_start + start : data_start + end], path, data_start + start
        )
        position, previous_name = end, name
    if data_start + position < len(content):
        raise _build_format_error(
            path, f"has {len(content) - data_start - position:,} bytes after its last tensor"
        )
    return SafetensorsFile(path, header, metadata, arrays)


def reject_pickle(path: Path, prefix: bytes) -> None:
    """Raise FinecutError if `prefix`, a file's first nine bytes, is that of `torch.save` output."""
    # The header length of a safetensors file can start with the same bytes.
    if prefix.startswith(_PICKLE_MAGICS) and prefix[4:] != b"\0\0\0\0{":
        raise build_pickle_error(path)


def build_pickle_error(path: Path) -> FinecutError:
    return FinecutError(
        f"{path} is a pickle checkpoint, and opening one can run code. "
        "Use the model's safetensors or GGUF version."
    )


def _parse_offsets(path: Path, name: str, entry: Any) -> tuple[int, int]:
    """Validate the header entry of tensor `name`, and return its `data_offsets`."""
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, end]} if (
            len(shape) <= MAX_DIMENSIONS
            and all(type(n) is int and 0 <= n < 1 << 48 for n in (*shape, start, end))
            and prod(n or 1 for n in shape) < 1 << 48
        ):
            if dtype not in ITEM_BYTES:
                raise FinecutError(
                    f"{path} stores {name} as {dtype}, which finecut cannot read. "
                    "Use a float or MLX-quantized copy."
                )
            if prod(shape) * ITEM_BYTES[dtype] != end - start:
                raise _build_format_error(
                    path, f"claims a size for {name} that does not match {dtype} {shape}"
                )
            return start, end
    raise _build_format_error(path, f"has an invalid dtype, shape or data_offsets for {name}")


def _describe_layout(arrays: Mapping[str, RawArray]) -> list[tuple[str, str, tuple[int, ...]]]:
    return [(name, array.dtype, array.shape) for name, array in arrays.items()]


def _build_format_error(path: Path, cause: str) -> FinecutError:
    return FinecutError(f"{path} {cause}. It is not a valid safetensors file: download it again.")
