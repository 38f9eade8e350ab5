"""Change process-wide state of a library temporarily."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from threading import RLock


class SharedOverride:
    """A reference-counted context manager: the first entry applies it, the last exit reverts it.

    Two overlapping save-and-restore contexts would leave the override in effect permanently,
    because the second one saves the value that the first one set.
    """

    def __init__(self, override: Callable[[], AbstractContextManager[object]]) -> None:
        self._override = override
        self._stack = ExitStack()
        self._entry_count = 0
        self._lock = RLock()  # A finalizer may enter while its own thread holds the lock.

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._stack.enter_context(self._override())
            self._entry_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._stack.close()
