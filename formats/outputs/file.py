"""Outputs that are one file. Each replaces only an empty file or an earlier one of its kind."""

import re
from dataclasses import dataclass
from pathlib import Path

from finecut.formats.errors import FinecutError
from finecut.formats.io.atomic_write import stage_output, sync_file, translate_write_errors
from finecut.formats.io.paths import expand_path, resolve_parent
from finecut.formats.outputs.claims import Output, claim_outputs

_HEADER_BYTES = 1 << 16
_STREAM_DIRECTORIES = (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))


@dataclass(frozen=True)
class FileKind:
    description: str
    header_pattern: bytes
    """A regular expression that matches the start of each such file that finecut has written."""

    def declare(self, path: Path | str | None) -> FileOutput | None:
        """Return the output for `claim_outputs`, or None for an option that was not given."""
        return None if path is None else FileOutput(path, self)


REPORT = FileKind("JSON report", rb'\{\s*"report":\s*"[^"]*",\s*"format_version":')
PAGE = FileKind("HTML report", rb"\s*<!doctype html>.*? \xc2\xb7 finecut</title>")
COMPLETIONS = FileKind("completions file", rb'\{"format_version": \d+, "model": ".*?", "settings":')
FITTED_RULES = FileKind("fitted rule file", rb'\{\s*"format":\s*"finecut-rules"')
DIRECTIONS = FileKind("direction file", rb"PK\x03\x04.{26}format_version\.npy.*?vectors\.npy")
CONTROL_VECTOR = FileKind("control vector", rb"GGUF.{28}general\.architecture.{12}controlvector")


class FileOutput(Output):
    def __init__(self, path: Path | str, kind: FileKind) -> None:
        path = expand_path(path)
        self.kind = kind
        # /dev/stdout is a stream even where the shell has redirected it to a regular file.
        self.is_stream = (
            path.exists()
            and not path.is_dir()
            and (path.parent in _STREAM_DIRECTORIES or not path.is_file())
        )
        self.path = path if self.is_stream else resolve_parent(path)

    def list_paths(self) -> list[Path]:
        return [] if self.is_stream and not self.path.is_file() else [self.path]

    def list_locks(self) -> list[Path]:
        return [] if self.is_stream else [self.path]

    def validate(self) -> None:
        if self.path.is_dir():
            raise FinecutError(f"{self.path} is a directory. Specify a file name.")
        if not self.is_stream and self.path.exists() and not self._is_replaceable():
            raise FinecutError(
                f"{self.path} exists and is not a finecut {self.kind.description}. "
                "Choose another output, or delete the file first."
            )

    def write(self, content: bytes) -> None:
        """Replace the file atomically. A symlink is replaced, never written through."""
        with claim_outputs(self):
            if self.is_stream:
                with translate_write_errors(self.path):
                    self.path.write_bytes(content)
                return
            with stage_output(self.path) as staging_directory:
                (staged_file := staging_directory / self.path.name).write_bytes(content)
                if self.path.exists():
                    sync_file(staged_file)
                staged_file.replace(self.path)

    def _is_replaceable(self) -> bool:
        with self.path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
        return not header or bool(re.match(self.kind.header_pattern, header, re.DOTALL))
