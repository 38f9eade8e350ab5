"""ggml's block types, and the ggml library that the `llama` extra installs."""

import ctypes
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

lazy from gguf import GGML_QUANT_SIZES  # Slow to import, and not needed for safetensors.


class BlockType(NamedTuple):
    """A ggml tensor type: its id in a GGUF, its name, and the values and bytes per block."""

    type_id: int
    name: str
    block_size: int
    nbytes: int


@cache
def get_block_types() -> dict[int, BlockType]:
    """Return every ggml type, by its id in a GGUF."""
    block_types = [
        BlockType(int(ggml_type), ggml_type.name, *sizes)
        for ggml_type, sizes in GGML_QUANT_SIZES.items()
    ]
    # These are outdated or missing in the gguf package.
    block_types += [
        BlockType(9, "Q8_1", 32, 36),
        BlockType(42, "Q2_0", 64, 18),
        BlockType(43, "F8_E4M3", 1, 1),
    ]
    return {block_type.type_id: block_type for block_type in block_types}


@cache
def load_library() -> ctypes.CDLL | None:
    """Load libggml-base without importing llama_cpp. Return None if it is not installed."""
    package = find_spec("llama_cpp")
    if package is None or package.origin is None:
        return None
    for suffix in (".so", ".dylib"):
        path = Path(package.origin).parent / "lib" / f"libggml-base{suffix}"
        if path.exists():
            return ctypes.CDLL(str(path))
    return None


class _GgmlTypeTraits(ctypes.Structure):
    _fields_ = (
        ("type_name", ctypes.c_char_p),
        ("block_size", ctypes.c_int64),
        ("block_size_interleave", ctypes.c_int64),
        ("type_size", ctypes.c_size_t),
        ("is_quantized", ctypes.c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)),
    )


@cache
def get_decoder(type_id: int) -> Callable[[int, int, int], None] | None:
    """Return ggml's `to_float(source_address, target_address, count)` for a type, if available."""
    if (library := load_library()) is None:
        return None
    library.ggml_get_type_traits.restype = ctypes.POINTER(_GgmlTypeTraits)
    return library.ggml_get_type_traits(type_id).contents.to_float or None
