"""A model as an output: the paths that it writes, and the existing files that it replaces."""

import filecmp
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from glob import escape
from pathlib import Path

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.gguf.checkpoint import get_sidecar_path
from finecut.formats.io.paths import expand_path, resolve_parent
from finecut.formats.io.shard_names import format_shard_name, strip_shard_suffix
from finecut.formats.manifest.model_card import CARD_FILE, remove_section
from finecut.formats.manifest.samples import matches_samples
from finecut.formats.outputs.claims import Output
from finecut.formats.outputs.directory import require_writable_directory
from finecut.formats.outputs.ownership import find_manifest, list_owned_files, list_owned_shards
from finecut.formats.safetensors.discovery import MANIFEST_FILE, FileRole, get_file_role
from finecut.formats.support.formatting import format_list


@dataclass(frozen=True)
class ReplacementPlan:
    """What writing a model does with the files that are already at its path."""

    old_files: Sequence[Path] = ()
    """The files to remove, starting with the first shard."""
    kept_files: frozenset[Path] = frozenset()
    """The files to keep. An input file of the same name does not overwrite them."""
    new_contents: dict[Path, bytes] = field(default_factory=dict)


class ModelOutput(Output):
    """An edited copy of `model`. With `force`, it may replace an earlier output of finecut."""

    def __init__(self, path: Path | str, model: Checkpoint, force: bool) -> None:
        self._model, self._force, self._is_gguf = model, force, model.format == "gguf"
        self.path = resolve_parent(path) if self._is_gguf else expand_path(path).resolve()
        if self._is_gguf and self.path.is_dir():
            raise FinecutError(
                f"{self.path} exists, and the output of a gguf model is a file name."
            )

    def list_paths(self) -> list[Path]:
        if not self._is_gguf:
            return [self.path]
        name, count = Path(strip_shard_suffix(self.path.name)), self._count_shards()
        pattern = f"{escape(name.stem)}-?????-of-?????{escape(name.suffix)}"
        shards = {*self.path.parent.glob(pattern)}
        if count > 1:
            shards |= {
                self.path.parent / format_shard_name(name.name, number, count)
                for number in range(1, count + 1)
            }
        return list(dict.fromkeys([self.path, *sorted(shards), get_sidecar_path(self.path)]))

    def list_locks(self) -> list[Path]:
        # Every name of one GGUF (unsharded, or any shard's) has the same sidecar.
        return [self.path, get_sidecar_path(self.path)] if self._is_gguf else [self.path]

    def validate(self) -> None:
        self.plan_replacement()

    def plan_replacement(self) -> ReplacementPlan:
        """Decide on each existing file. The output must be locked.

        Raises:
            FinecutError: If the name is invalid for the format, or a file may not be replaced.
        """
        self._validate_name()
        existing = [path for path in self.list_paths() if os.path.lexists(path)]
        if self.path.is_dir():
            require_writable_directory(self.path)
            existing = existing if any(self.path.iterdir()) else []
        if not existing:
            return ReplacementPlan()
        if not self._force:
            raise FinecutError(
                f"{existing[0]} already exists. Choose another output, or set `force`."
            )
        return self._plan_gguf(existing) if self._is_gguf else self._plan_directory()

    def _count_shards(self) -> int:
        return len(self._model.list_shard_arrays())

    def _validate_name(self) -> None:
        path = self.path
        if self._is_gguf:
            if self._count_shards() > 1 and path.suffix != ".gguf":
                raise FinecutError(
                    f"No loader would find the shards of {path.name}. End it in .gguf."
                )
        elif os.path.lexists(path) and not path.is_dir():
            raise FinecutError(
                f"{path} exists, and the output of a safetensors model is a directory."
            )
        elif path.suffix.lower() == ".gguf":
            raise FinecutError(
                f"{path.name} is a GGUF file name, but the output of a safetensors model is a "
                "directory. Choose a directory name, then apply the edit to a GGUF of the original "
                "with `finecut apply`."
            )

    def _plan_gguf(self, existing: Sequence[Path]) -> ReplacementPlan:
        owned: set[Path] = set()
        for path in filter(Path.is_file, existing):
            if not path.stat().st_size or (
                path == get_sidecar_path(self.path) and find_manifest(path)
            ):
                owned.add(path)
            elif path not in owned:
                owned.update(list_owned_shards(path))
        self._reject_unowned_files(
            self.path.parent, [path for path in existing if path not in owned]
        )
        return ReplacementPlan(existing)

    def _plan_directory(self) -> ReplacementPlan:
        if (manifest := find_manifest(self.path / MANIFEST_FILE)) is None:
            self._reject_unowned_files(self.path, sorted(self.path.iterdir()))
            return ReplacementPlan()
        files = set(_walk_files(self.path))
        # A manifest is not trusted to name only paths inside its directory.
        old_files = [path for path in list_owned_files(self.path, manifest) if path in files]
        kept_files = frozenset(files.difference(old_files))
        samples, name = manifest.original.samples, manifest.original.name
        is_same_original = (
            matches_samples(self._model, samples) if samples else name == self._model.name
        )
        self._reject_unowned_files(
            self.path,
            sorted(path for path in kept_files if not self._can_keep(path, is_same_original)),
        )
        # The card's section on the edits describes the model that is being replaced.
        card = self.path / CARD_FILE
        if card in kept_files and card.is_file() and not card.is_symlink():
            content = card.read_bytes()
            if (new_content := remove_section(content)) != content:
                return ReplacementPlan([*old_files, card], kept_files, {card: new_content})
        return ReplacementPlan(old_files, kept_files)

    def _can_keep(self, path: Path, is_same_original: bool) -> bool:
        """Return whether the new model is still what its manifest declares with `path` in it."""
        name = path.relative_to(self.path).as_posix()
        role, source = get_file_role(name), self._model.path / name
        if role not in (FileRole.DOCUMENTATION, FileRole.IGNORED) or name == MANIFEST_FILE:
            return False
        if source.is_dir():  # Its files would be copied through a symlink, or into a file.
            return False
        if role is FileRole.IGNORED or is_same_original or not source.is_file():
            return True
        # This may be the user's edit, or the card or license of the previous input.
        return filecmp.cmp(source, path, shallow=False)

    def _reject_unowned_files(self, directory: Path, paths: Sequence[Path]) -> None:
        if paths:
            names = format_list([path.relative_to(directory).as_posix() for path in paths], 10)
            raise FinecutError(
                f"`force` replaces only an unmodified output of finecut, but {directory} contains "
                f"{names}. Choose another output, or move or delete these first."
            )


def _walk_files(directory: Path) -> Iterator[Path]:
    """Yield each file and symlink, outside the directories of git and of caches."""
    for parent, subdirectories, names in directory.walk():
        subdirectories[:] = [name for name in subdirectories if name not in (".git", ".cache")]
        yield from (parent / name for name in names)
