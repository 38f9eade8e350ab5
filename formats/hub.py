"""Download a model from the Hugging Face Hub into the local cache."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy import huggingface_hub as hub
lazy from huggingface_hub import constants
lazy from huggingface_hub.utils import httpx, tqdm  # type: ignore[attr-defined]

from finecut.formats.errors import FinecutError
from finecut.formats.gguf.checkpoint import get_sidecar_path
from finecut.formats.io.shard_names import list_shard_names, strip_shard_suffix
from finecut.formats.safetensors.discovery import (
    INDEX_FILE,
    MANIFEST_FILE,
    PICKLE_SUFFIXES,
    FileRole,
    find_referenced_files,
    get_file_role,
    list_files,
    read_index,
    select_shards,
)
from finecut.formats.safetensors.file import build_pickle_error
from finecut.formats.support.formatting import format_list

_MAX_TIMEOUT_SECONDS = 24 * 60 * 60
_HUB_ID = re.compile(
    r"(?:hf://)?(?P<repository>\w[\w.-]*/\w[\w.-]*(?<!\.gguf))"
    r"(?:@(?P<revision>refs/\w+/\w+|[\w.-]+))?(?:[:/](?P<file>.+\.gguf))?"
)
_SNAPSHOT_PATH = re.compile(r"/models--(\w[\w.-]*?)--(\w[\w.-]*)/snapshots/([0-9a-f]{40})$")
# Files that mlx-lm or transformers loads even if the index does not list them.
_AUTOLOADED_WEIGHTS = re.compile(r"(model[^/]*|adapter_model)\.safetensors")


@dataclass(frozen=True)
class HubId:
    """`org/name` or `org/name@revision`, optionally followed by `/file.gguf`."""

    repository: str
    revision: str | None
    file: str | None

    @classmethod
    def parse(cls, text: str) -> HubId | None:
        return cls(**match.groupdict()) if (match := _HUB_ID.fullmatch(text)) else None

    @property
    def pinned(self) -> str:
        """The id including its revision, in the syntax that `parse` accepts."""
        revision, file = self.revision and f"@{self.revision}", self.file and f"/{self.file}"
        return self.repository + (revision or "") + (file or "")

    def __str__(self) -> str:
        return f"{self.repository}/{self.file}" if self.file else self.repository


def download_model(source: HubId, weights: bool = True) -> tuple[Path, str]:
    """Download the files that finecut reads, and return the model's cache path and its commit."""
    try:
        snapshot = _Snapshot(source)
        names = snapshot.file_names
        if gguf_name := source.file or find_single_gguf(names, str(source)):
            if gguf_name not in names:
                raise FinecutError(f"{source.repository} has no file {gguf_name}. Check its name.")
            directory = snapshot.download_files(
                [*list_shard_names(gguf_name), get_sidecar_path(Path(gguf_name)).as_posix()]
            )
            return directory / gguf_name, directory.name
        directory = snapshot.download_files(
            [*filter(_is_auxiliary_file, names), INDEX_FILE, MANIFEST_FILE]
        )
        referenced = find_referenced_files(directory)
        required = [name for name, role in referenced.items() if weights or role is FileRole.LOADED]
        if weights:
            weight_map = read_index(directory / INDEX_FILE) if INDEX_FILE in names else {}
            shard_names = select_shards(names, weight_map)
            pickle_names = [name for name in names if name.endswith(PICKLE_SUFFIXES)]
            if pickle_names and not shard_names:
                raise build_pickle_error(Path(source.repository) / pickle_names[0])
            # An audit must also see the files that a loader would merge with the shards.
            required += [*shard_names, *filter(_AUTOLOADED_WEIGHTS.fullmatch, names)]
        snapshot.download_files(required)
        return directory, directory.name
    except (OSError, ValueError, httpx.HTTPError) as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        raise FinecutError(
            f"{source} is not a local path, and downloading it from the Hugging Face Hub failed "
            f"({f'HTTP {status}' if status else type(error).__name__}). "
            "Check the name and revision; for a private or gated model, run `hf auth login`."
        ) from None


class _Snapshot:
    """One commit of a repository. Falls back to the cache if the Hub is unreachable."""

    def __init__(self, source: HubId) -> None:
        # The HTTP client raises OverflowError for a timeout of weeks, which users set to mean none.
        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
        self._source = source
        self._directory: Path | None = None
        try:
            info = hub.model_info(source.repository, revision=source.revision)
        except hub.errors.OfflineModeIsEnabled, httpx.TransportError:
            self._is_offline = True
            self._open_cache()
        else:
            self._is_offline, self._commit = False, info.sha
            self.file_names: list[str] = [sibling.rfilename for sibling in info.siblings or []]

    def _open_cache(self) -> None:
        repository, revision = self._source.repository, self._source.revision
        try:
            # With no pattern to match, a partially downloaded snapshot counts as complete.
            path = hub.snapshot_download(
                repository, revision=revision, local_files_only=True, allow_patterns=[]
            )
        except hub.errors.LocalEntryNotFoundError:
            raise self._build_offline_error("it") from None
        self._directory = Path(path)
        self._commit = self._directory.name
        try:
            tree = hub.get_cached_repo_tree(repository, revision=self._commit)
            self.file_names = [file.path for file in tree]
        except hub.errors.CachedRepoTreeNotFoundError:  # The files were downloaded singly.
            self.file_names = list_files(self._directory)

    def download_files(self, requested_names: list[str]) -> Path:
        """Download those of `requested_names` that exist, and return the snapshot directory."""

        class HiddenProgressBar(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

        repository, names = self._source.repository, sorted({*requested_names} & {*self.file_names})
        missing = [
            name
            for name in names
            if not isinstance(
                hub.try_to_load_from_cache(repository, name, revision=self._commit), str
            )
        ]
        if missing and self._is_offline:
            raise self._build_offline_error(format_list(missing))
        if missing or self._directory is None:
            path = hub.snapshot_download(
                repository,
                # The first call records the branch's commit, which offline use depends on.
                revision=self._directory.name if self._directory else self._source.revision,
                allow_patterns=[re.sub(r"([*?[])", r"[\1]", name) for name in names],
                tqdm_class=None if missing else HiddenProgressBar,
            )
            self._directory = Path(path)
        return self._directory

    def _build_offline_error(self, missing: str) -> FinecutError:
        return FinecutError(
            f"{self._source} is not a local path, the Hugging Face Hub is unreachable, and the "
            f"cache lacks {missing}. Run the command once online, with HF_HUB_OFFLINE unset."
        )


def parse_snapshot_path(directory: Path) -> HubId | None:
    """Return the hub id of a snapshot directory in the cache, which is named after its commit."""
    match = _SNAPSHOT_PATH.search(directory.resolve().as_posix())
    return match and HubId(f"{match[1]}/{match[2]}", match[3], None)


def find_single_gguf(names: list[str], location: str) -> str | None:
    """Return the first shard of the only GGUF model among the files `names` in `location`.

    Return None if there is no GGUF, or if there is a safetensors model, which takes precedence.
    """
    if any(name.endswith(".safetensors") and "/" not in name for name in names):
        return None
    first_shards = {
        strip_shard_suffix(name): name for name in sorted(names)[::-1] if name.endswith(".gguf")
    }
    if len(first_shards) > 1:
        choices = sorted(first_shards.values())
        raise FinecutError(
            f"{location} contains several GGUF models ({format_list(choices)}). "
            f"Select one, as in {location}/{choices[0]}."
        )
    return next(iter(first_shards.values()), None)


def _is_auxiliary_file(name: str) -> bool:
    """Return whether `name` is a loaded file other than weights, or top-level documentation."""
    role = get_file_role(name)
    return role is FileRole.LOADED or (role is FileRole.DOCUMENTATION and "/" not in name)
