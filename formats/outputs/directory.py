"""An output directory that must be new or empty."""

import errno
import os
from pathlib import Path

from finecut.formats.errors import FinecutError
from finecut.formats.io.paths import expand_path
from finecut.formats.outputs.claims import Output


class DirectoryOutput(Output):
    def __init__(self, path: Path | str) -> None:
        self.path = expand_path(path).resolve()

    def validate(self) -> None:
        if os.path.lexists(self.path):
            if not self.path.is_dir() or any(self.path.iterdir()):
                raise FinecutError(
                    f"{self.path} exists and is not an empty directory. Choose a new directory."
                )
            require_writable_directory(self.path)


def require_writable_directory(directory: Path) -> None:
    """Fail before the job if staged files could not be renamed into the existing `directory`."""
    if directory.is_mount():
        raise FinecutError(
            f"{directory} is a mount point, so files cannot be renamed into it. "
            "Choose a new directory inside it."
        )
    if not os.access(directory, os.W_OK | os.X_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
