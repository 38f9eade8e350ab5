"""The machine's threads and memory, and whether a model fits in that memory."""

import os
from pathlib import Path

from finecut.formats.architectures import get_layer_count
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError

_CGROUP_MEMORY_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")
_WORKING_MEMORY_BYTES = 2**30
_MAX_KV_CACHE_FRACTION = 0.1


def get_requested_thread_count() -> int:
    """Return OMP_NUM_THREADS, or 0 where it is not set."""
    value = os.environ.get("OMP_NUM_THREADS", "")
    return int(value) if value.isdecimal() else 0


def get_thread_count() -> int:
    """Return the requested thread count, else the number of CPUs that this process may use."""
    return get_requested_thread_count() or os.process_cpu_count() or 1


def get_memory_size() -> int:
    """Return the machine's memory in bytes, or the container's limit if that is lower."""
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = (
        _CGROUP_MEMORY_LIMIT_PATH.read_text().strip() if _CGROUP_MEMORY_LIMIT_PATH.exists() else ""
    )
    return min(physical_bytes, int(limit)) if limit.isdecimal() else physical_bytes


def check_memory(model: Checkpoint) -> None:
    """Reject a model that could only run by swapping."""
    required_bytes = sum(tensor.nbytes for tensor in model.tensors.values()) + _WORKING_MEMORY_BYTES
    if required_bytes > get_memory_size():
        raise FinecutError(
            f"{model.name} needs about {required_bytes / 1e9:.1f} GB of memory to run, and this "
            f"machine has {get_memory_size() / 1e9:.1f} GB. Use a quantized copy, or a larger "
            "machine."
        )


def can_fit_kv_caches(model: Checkpoint, token_count: int) -> bool:
    """Return whether an upper bound on the KV cache size is a small fraction of the memory."""
    layer_count = get_layer_count(model) or len(model.tensors)
    hidden_size = model.tensors[model.head].shape[-1]
    cache_bytes = 2 * 4 * hidden_size * layer_count * token_count  # Keys and values, in float32.
    return cache_bytes <= _MAX_KV_CACHE_FRACTION * get_memory_size()
