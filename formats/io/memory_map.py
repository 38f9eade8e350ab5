"""Memory-map files, and keep only the most recently read pages in the resident set.

Released pages stay in the page cache, and are faulted in again on the next read. Otherwise a whole
model would count towards this process's RSS, and be slower for the kernel to reclaim.
"""

import mmap
from contextlib import suppress
from threading import Lock
from typing import BinaryIO
from weakref import WeakSet

RESIDENT_BYTES = 1 << 28


class _MappingRegistry:
    def __init__(self) -> None:
        self._mappings = WeakSet[mmap.mmap]()
        self._lock = Lock()
        self._bytes_read = 0

    def open(self, file: BinaryIO) -> mmap.mmap:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            # Linux then reads ahead 2 MB at a time, which triples the speed of uncached reads.
            with suppress(OSError):  # A kernel without huge pages.
                mapping.madvise(mmap.MADV_HUGEPAGE)
        with self._lock:
            self._mappings.add(mapping)
        return mapping

    def record_read(self, nbytes: int) -> None:
        """Call before a read. A race can lose an increment, which only delays the release."""
        self._bytes_read += nbytes
        if self._bytes_read > RESIDENT_BYTES:
            self._bytes_read = 0
            with self._lock:
                for mapping in self._mappings:
                    mapping.madvise(mmap.MADV_DONTNEED)


mappings = _MappingRegistry()
