"""GGUF metadata values. They are decoded on demand, and written back from their raw bytes."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

UINT16, UINT32, INT32, FLOAT32, STRING, ARRAY, UINT64, INT64 = 2, 4, 5, 6, 8, 9, 10, 11
# The `struct` format character of each scalar value type.
_STRUCT_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")


class Cursor:
    """A sequential reader. Raises EOFError past the buffer's end, and ValueError on a bad type."""

    def __init__(self, buffer: memoryview | bytes) -> None:
        self.buffer = buffer
        self.position = 0

    def read_bytes(self, count: int) -> bytes:
        start = self.position
        self._skip_bytes(count)
        return bytes(self.buffer[start : self.position])

    def read_numbers(self, struct_code: str, count: int) -> tuple[Any, ...]:
        data = self.read_bytes(count * struct.calcsize(struct_code))
        return struct.unpack(f"<{count}{struct_code}", data)

    def read_number(self, struct_code: str) -> Any:
        return self.read_numbers(struct_code, 1)[0]

    def read_string(self) -> str:
        return self.read_bytes(self.read_number("Q")).decode(errors="surrogateescape")

    def read_value(self) -> MetadataValue:
        start = self.position
        element_type, count, _ = self.read_value_header()
        if element_type == STRING:
            self._skip_strings(count)
        else:
            self._skip_bytes(count * struct.calcsize(_STRUCT_CODES[element_type]))
        return MetadataValue(bytes(self.buffer[start : self.position]))

    def read_value_header(self) -> tuple[int, int, bool]:
        """Return the next value's element type, its element count, and whether it is an array."""
        element_type, count = self.read_number("I"), 1
        if is_array := element_type == ARRAY:
            element_type, count = self.read_number("I"), self.read_number("Q")
        if element_type != STRING and element_type not in _STRUCT_CODES:
            raise ValueError(f"has a metadata value of the unknown type {element_type}")
        return element_type, count, is_array

    def _skip_bytes(self, count: int) -> None:
        self.position += count
        if self.position > len(self.buffer):
            raise EOFError

    def _skip_strings(self, count: int) -> None:
        # The hot loop of opening a GGUF: a vocabulary and its merges are half a million strings.
        buffer, position, unpack_length = self.buffer, self.position, _LENGTH.unpack_from
        if count * 8 > len(buffer):
            raise EOFError
        try:
            for _ in range(count):
                position += unpack_length(buffer, position)[0] + 8
        except struct.error, OverflowError:
            raise EOFError from None
        self._skip_bytes(position - self.position)


@dataclass(frozen=True)
class MetadataValue:
    """A serialized value: its type tag, then its payload."""

    raw: bytes

    @property
    def value_type(self) -> int:
        return int.from_bytes(self.raw[:4], "little")

    @cached_property
    def decoded(self) -> Any:
        cursor = Cursor(self.raw)
        element_type, count, is_array = cursor.read_value_header()
        if element_type != STRING:
            elements = list(cursor.read_numbers(_STRUCT_CODES[element_type], count))
        else:
            elements, raw, end = [], self.raw, cursor.position
            unpack_length = _LENGTH.unpack_from
            for _ in range(count):
                start = end + 8
                end = start + unpack_length(raw, end)[0]
                elements.append(raw[start:end].decode("utf-8", "surrogateescape"))
        return elements if is_array else elements[0]

    @classmethod
    def from_scalar(cls, value_type: int, value: Any) -> MetadataValue:
        return cls(struct.pack("<I", value_type) + _pack_elements(value_type, [value]))

    @classmethod
    def from_array(cls, element_type: int, elements: Sequence[Any]) -> MetadataValue:
        header = struct.pack("<IIQ", ARRAY, element_type, len(elements))
        return cls(header + _pack_elements(element_type, elements))


def pack_string(text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    return _LENGTH.pack(len(data)) + data


def _pack_elements(element_type: int, elements: Sequence[Any]) -> bytes:
    if element_type == STRING:
        return b"".join(map(pack_string, elements))
    return struct.pack(f"<{len(elements)}{_STRUCT_CODES[element_type]}", *elements)
