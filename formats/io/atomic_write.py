"""Lock an output path, stage its content next to it, and publish that by renaming."""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from finecut.formats.errors import FinecutError
from finecut.formats.io.paths import resolve_parent
from finecut.formats.tensors.raw_array import RawArray

Segment = bytes | RawArray
"""A file is a sequence of these."""

CLONE_BLOCK_BYTES = 4096
"""A file system shares bytes between files only if their offset within a block is unchanged.
A header that changes is therefore padded to grow by a multiple of this size."""

_NEW, _RETIRED, _JOURNAL = "new", "retired", "journal.json"
_REMEDY_BY_ERRNO = {
    errno.ENOSPC: "Free disk space",
    errno.EDQUOT: "Free space within your disk quota",
    errno.EFBIG: "Raise the file size limit",
    errno.EACCES: "Get write permission for its directory",
    errno.EPERM: "Get write permission for its directory",
    errno.EROFS: "Mount the file system read-write",
    errno.ENAMETOOLONG: "Shorten the name",
    **dict.fromkeys(
        (errno.EEXIST, errno.ENOTDIR, errno.ELOOP), "Check that each parent is a directory"
    ),
}


@contextmanager
def translate_write_errors(target: Path) -> Iterator[None]:
    """Turn an OSError into a FinecutError that names `target`, with a remedy for its errno."""
    try:
        yield
    except OSError as error:
        remedy = _REMEDY_BY_ERRNO.get(error.errno or 0, "Try again")
        raise FinecutError(
            f"{target} cannot be written: {error.strerror or error}. "
            f"{remedy}, or choose another output."
        ) from None


@contextmanager
def lock_output(target: Path) -> Iterator[None]:
    """Hold an exclusive lock on `target`, after rolling back any interrupted write to it.

    The lock is the directory `.NAME.partial`. Missing parents are created, and removed again if
    nothing is written to them.

    Raises:
        FinecutError: If another process or thread holds the lock, or it cannot be created.
    """
    missing_parents = list(takewhile(lambda path: not os.path.lexists(path), target.parents))
    try:
        with _hold_lock(target):
            yield
    except KeyboardInterrupt:
        # The signal may have arrived while the lock directory was being created or removed.
        with suppress(FinecutError), _hold_lock(target):
            pass
        raise
    finally:
        with suppress(OSError):
            for directory in missing_parents:
                directory.rmdir()


@contextmanager
def stage_output(target: Path) -> Iterator[Path]:
    """Yield an empty directory that is the staged parent of `target`, which must be locked."""
    lock_directory = _get_lock_directory(target)
    with translate_write_errors(target):
        try:
            (lock_directory / _NEW).mkdir()
            yield lock_directory / _NEW
        finally:
            _clear_lock_directory(lock_directory)


def publish_outputs(
    staging_directory: Path, names: Sequence[str], old_files: Sequence[Path] = ()
) -> None:
    """Move `old_files` away in order, then move the staged files `names` in, the first one last.

    No loader can open a model without that first file, so none reads a partial one. Until it has
    moved, the journal allows a rollback. No other file is moved, not even temporarily.
    """
    lock_directory, destination = staging_directory.parent, staging_directory.parent.parent
    (lock_directory / _RETIRED).mkdir()
    moves = [(path, lock_directory / _RETIRED / str(index)) for index, path in enumerate(old_files)]
    entries = dict.fromkeys(_find_new_ancestor(destination, Path(name)) for name in names)
    moves += [(staging_directory / entry, destination / entry) for entry in reversed(entries)]
    journal = [
        [*(str(path.relative_to(destination)) for path in move), move[0].lstat().st_mtime_ns]
        for move in moves
    ]
    (lock_directory / _RETIRED / _JOURNAL).write_text(json.dumps(journal), "ascii")
    if old_files:  # A power failure can lose existing data only if files are replaced.
        for path in lock_directory.rglob("*"):
            sync_file(path)
    (lock_directory / _RETIRED / _JOURNAL).rename(lock_directory / _JOURNAL)
    for source, target in moves:
        source.rename(target)


def sync_file(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _find_new_ancestor(destination: Path, name: Path) -> Path:
    """Return the outermost directory of `name` that `destination` lacks, or else `name`."""
    missing = (parent for parent in reversed(name.parents) if not (destination / parent).exists())
    return next(missing, name)


@contextmanager
def _hold_lock(target: Path) -> Iterator[None]:
    directory = _get_lock_directory(target)
    with ExitStack() as stack:
        with translate_write_errors(target):
            while True:
                directory.mkdir(parents=True, exist_ok=True)
                # The previous holder removes the directory, possibly after it was opened here.
                with suppress(FileNotFoundError):
                    descriptor = os.open(directory, os.O_RDONLY | os.O_NOFOLLOW)
                    stack.callback(os.close, descriptor)
                    try:
                        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    except BlockingIOError:
                        raise FinecutError(
                            f"Another run is writing {target}. Wait for it to finish."
                        ) from None
                    if os.path.samestat(os.fstat(descriptor), directory.lstat()):
                        break
            _clear_lock_directory(directory)
        try:
            yield
        finally:
            # The directory is not empty after a failed rollback, which the next run retries.
            with suppress(OSError):
                directory.rmdir()


def _clear_lock_directory(directory: Path) -> None:
    """Roll back an unfinished `publish_outputs`, and empty `directory`."""
    if (directory / _JOURNAL).exists():
        moves = _read_journal(directory)
        is_unfinished = moves and moves[-1][0].exists()
        for source, target, mtime in reversed(moves) if is_unfinished else ():
            # A different mtime means that the user has written the file since.
            is_moved = os.path.lexists(target) and target.lstat().st_mtime_ns == mtime
            if is_moved and not os.path.lexists(source):
                target.rename(source)
        (directory / _JOURNAL).unlink()
    for entry in directory.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry, ignore_errors=True)
        else:
            entry.unlink()


def _read_journal(directory: Path) -> list[tuple[Path, Path, int]]:
    """Return each move's source, target and mtime. A journal may come from an untrusted source."""
    root = directory.parent
    with suppress(ValueError, TypeError, RecursionError):
        moves = [
            (resolve_parent(root / source), resolve_parent(root / target), mtime)
            for source, target, mtime in json.loads((directory / _JOURNAL).read_bytes())
        ]
        if all(path.is_relative_to(root) for move in moves for path in move[:2]):
            return moves
    raise FinecutError(
        f"{directory / _JOURNAL} is not a valid journal of an interrupted run. "
        f"Inspect {directory}, and delete it."
    )


def _get_lock_directory(target: Path) -> Path:
    return target.parent / f".{target.name}.partial"
