"""Claim the outputs of a job: lock them, and validate them against each other and its inputs."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.io.atomic_write import lock_output, translate_write_errors
from finecut.formats.io.paths import resolve_parent

Input = Checkpoint | Path | str | None
"""A Checkpoint means all of its files. None is an option that was not given."""


class Output(ABC):
    """A file or directory that a job writes. Each subclass defines what it may replace."""

    path: Path
    """Absolute, with symlinks in its parents resolved."""
    updated_inputs: Collection[Path] = ()
    """The input paths that this output may overlap, because its purpose is to update them."""

    def list_paths(self) -> list[Path]:
        """Return every file or directory that writing this output creates, changes or removes."""
        return [self.path]

    def list_locks(self) -> list[Path]:
        return [self.path]

    @abstractmethod
    def validate(self) -> None:
        """Raise FinecutError if what exists at the output's paths may not be replaced."""


@dataclass(frozen=True)
class _Claim:
    outputs: tuple[Output, ...] = ()
    inputs: tuple[Path, ...] = ()


_EMPTY_CLAIM = _Claim()
_active_claim = ContextVar("active_claim", default=_EMPTY_CLAIM)


@contextmanager
def claim_outputs(*outputs: Output | None, inputs: Iterable[Input] = ()) -> Iterator[None]:
    """Lock and validate `outputs`, and hold the locks until the block ends. None is skipped.

    Claims nest: an inner one shares the locks of the outer ones, and respects their inputs and
    outputs. So a command claims everything before its work, and each function that it calls claims
    its own part again.

    Raises:
        FinecutError: If an output overlaps an input or another output, is locked by another run,
            cannot be written, or would replace something that finecut did not write.
    """
    outer = _active_claim.get()
    declared = [output for output in outputs if output is not None]
    input_paths = (*outer.inputs, *_expand_inputs(inputs))
    identities = {(type(output), output.path) for output in declared}
    outer_outputs = [
        output for output in outer.outputs if (type(output), output.path) not in identities
    ]
    held_locks = {path for output in outer.outputs for path in output.list_locks()}
    required_locks = {path for output in declared for path in output.list_locks()}
    # A lock is a directory next to the output. It must not be created inside an input.
    _reject_overlaps(declared, outer_outputs, input_paths)
    with ExitStack() as stack:
        for path in sorted(required_locks - held_locks):
            stack.enter_context(lock_output(path))
        # Check again: locking rolls back an interrupted run, and another run may have added files.
        _reject_overlaps(declared, outer_outputs, input_paths)
        for output in declared:
            with translate_write_errors(output.path):
                output.validate()
        stack.enter_context(_active_claim.set(_Claim((*outer_outputs, *declared), input_paths)))
        yield


def _expand_inputs(inputs: Iterable[Input]) -> Iterator[Path]:
    for source in inputs:
        if isinstance(source, Checkpoint):
            yield from map(resolve_parent, (source.path, *source.inputs))
        elif source is not None:
            yield resolve_parent(source)


def _reject_overlaps(
    declared: Sequence[Output], outer_outputs: Sequence[Output], inputs: Sequence[Path]
) -> None:
    locations = {
        output: list(map(_PathIdentity, output.list_paths()))
        for output in (*outer_outputs, *declared)
    }
    input_locations = list(map(_PathIdentity, dict.fromkeys(inputs) if declared else ()))
    for output in declared:
        for target, source in product(locations[output], input_locations):
            if target.overlaps(source) and source.path not in output.updated_inputs:
                raise FinecutError(
                    f"Writing {target.path} would change the input {source.path}. "
                    "Choose another output."
                )
    for first, second in (*combinations(declared, 2), *product(outer_outputs, declared)):
        for other, target in product(locations[first], locations[second]):
            if target.overlaps(other):
                raise FinecutError(
                    f"Writing {target.path} would change another output, {other.path}. "
                    "Give each output its own path, outside the others."
                )


class _PathIdentity:
    """A path with its aliases looked up once, since a model can have thousands of files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.aliases = {path.parts, path.resolve().parts}
        status = path.stat() if path.exists() else None
        self.file_id = (status.st_dev, status.st_ino) if status else None

    def overlaps(self, other: _PathIdentity) -> bool:
        """Return whether one is or contains the other, also through a symlink or hard link."""
        if self.file_id is not None and self.file_id == other.file_id:
            return True
        return any(
            left[: len(right)] == right[: len(left)]
            for left, right in product(self.aliases, other.aliases)
        )
