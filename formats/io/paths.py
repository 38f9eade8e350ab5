"""Normalize the paths that users pass."""

import os
from pathlib import Path


def expand_path(path: Path | str) -> Path:
    """Expand a leading `~` or `~user`. As in a shell, an unknown user is left unexpanded."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path's raises on an unknown user.


def resolve_parent(path: Path | str) -> Path:
    """Return the absolute path, with every symlink resolved except one in the last component."""
    path = expand_path(path)
    return path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name
