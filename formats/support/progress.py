"""The callback through which long-running functions report progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with the stage's name, the completed unit count and the total unit count."""


def ignore_progress(stage: str, done: int, total: int) -> None:
    """The default callback, which does nothing."""
