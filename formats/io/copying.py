"""Write raw arrays to new files, and hash them in the same pass."""

import os
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

from blake3 import blake3

from finecut.formats.io import reflink
from finecut.formats.io.atomic_write import CLONE_BLOCK_BYTES, Segment
from finecut.formats.io.memory_map import mappings
from finecut.formats.manifest.digests import DigestCache, hash_array
from finecut.formats.support.parallel import iter_parallel_results
from finecut.formats.support.progress import Progress
from finecut.formats.tensors.raw_array import CHUNK_BYTES, MappedArray, RawArray

FileSegments = Mapping[str, Sequence[Segment]]
"""The segments of each output file, by its relative path."""
_ArrayTask = tuple[RawArray, Callable[[RawArray], str]]
"""An array, and a function that writes it if necessary and returns its digest."""


def compute_file_size(segments: Iterable[Segment]) -> int:
    return sum(map(_get_segment_size, segments))


def write_arrays(
    files: FileSegments, directory: Path, arrays_to_hash: Iterable[RawArray], progress: Progress
) -> DigestCache:
    """Create `files` and write their arrays. Return their digests and those of `arrays_to_hash`."""
    tasks = [
        task
        for name, segments in files.items()
        for task in _create_file(directory / name, segments)
    ]
    tasks += [(array, hash_array) for array in set(arrays_to_hash) - {array for array, _ in tasks}]
    tasks.sort(key=lambda task: -task[0].nbytes)
    digests, done_bytes, total_bytes = DigestCache(), 0, sum(array.nbytes for array, _ in tasks)
    results = iter_parallel_results(lambda task: task[1](task[0]), tasks)
    for (array, _), digest in zip(tasks, results, strict=True):
        digests.digest_by_array[array] = digest
        progress("Writing", done_bytes := done_bytes + array.nbytes, total_bytes)
    return digests


def write_headers(files: FileSegments, directory: Path) -> None:
    """Write the segments that are not arrays: headers and padding."""
    for name, segments in files.items():
        with (directory / name).open("r+b", buffering=0) as file:
            for offset, segment in _pair_with_offsets(segments):
                if isinstance(segment, bytes):
                    write_at(file.fileno(), segment, offset)


def write_at(descriptor: int, data: memoryview | bytes, offset: int) -> None:
    view = memoryview(data)
    while len(view):
        written_bytes = os.pwrite(descriptor, view, offset)
        view, offset = view[written_bytes:], offset + written_bytes


def _create_file(path: Path, segments: Sequence[Segment]) -> list[_ArrayTask]:
    """Create `path` at its final size, and return a task for each of its arrays.

    If possible, it starts as a clone of the input file with the most bytes at unchanged offsets.
    """
    arrays = [
        (offset, segment)
        for offset, segment in _pair_with_offsets(segments)
        if isinstance(segment, RawArray)
    ]
    # For each array, the file that already has it at the same offset.
    source_paths = [
        array.path if isinstance(array, MappedArray) and array.offset == offset else None
        for offset, array in arrays
    ]
    reusable_bytes = Counter[Path | None]()
    for source_path, (_, array) in zip(source_paths, arrays, strict=True):
        reusable_bytes[source_path] += array.nbytes
    clone_source = max(filter(None, reusable_bytes), key=reusable_bytes.__getitem__, default=None)

    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    clone_path = path.with_name(f".{path.name}.clone")
    is_clone = clone_source is not None and reflink.clone_file(clone_source, clone_path)
    if is_clone:
        # The source may be read-only, or private.
        clone_path.chmod(stat.S_IMODE(path.stat().st_mode))
        clone_path.replace(path)
    with path.open("r+b", buffering=0) as file:
        file.truncate(compute_file_size(segments))
        reflink.preallocate_file(file.fileno(), compute_file_size(segments))
    tasks: list[_ArrayTask] = []
    for source_path, (offset, array) in zip(source_paths, arrays, strict=True):
        is_written = is_clone and source_path == clone_source
        tasks.append((array, hash_array if is_written else partial(_copy_array, path, offset)))
    return tasks


def _copy_array(target: Path, offset: int, array: RawArray) -> str:
    """Write `array` to `target` at `offset`, and return its digest."""
    hasher = blake3()
    with target.open("r+b", buffering=0) as file:
        if isinstance(array, MappedArray) and array.path:
            with array.path.open("rb", buffering=0) as source:
                for start, stop in _split_aligned_ranges(offset, array.nbytes):
                    mappings.record_read(stop - start)
                    data, position = array.data[start:stop].data, offset + start
                    hasher.update(data)
                    cloned_bytes = reflink.clone_range(
                        source.fileno(), array.offset + start, file.fileno(), position, len(data)
                    )
                    write_at(file.fileno(), data[cloned_bytes:], position + cloned_bytes)
        else:
            for start, stop in array.iter_chunks():
                data = array.read(start, stop).reshape(-1).data
                hasher.update(data)
                write_at(file.fileno(), data, offset + start * array.row_bytes)
    return hasher.hexdigest()


def _split_aligned_ranges(offset: int, size: int) -> list[tuple[int, int]]:
    """Split `size` bytes that start at `offset` of the target file into aligned ranges.

    Alignment lets the file system share blocks, and the page cache use large pages.
    """
    first = min(-offset % CLONE_BLOCK_BYTES, size)
    last = first + (size - first) // CLONE_BLOCK_BYTES * CLONE_BLOCK_BYTES
    boundaries = sorted({0, first, *range(-offset % CHUNK_BYTES, last, CHUNK_BYTES), last, size})
    return list(pairwise(boundaries))


def _pair_with_offsets(segments: Sequence[Segment]) -> Iterable[tuple[int, Segment]]:
    return zip(accumulate(map(_get_segment_size, segments), initial=0), segments, strict=False)


def _get_segment_size(segment: Segment) -> int:
    return len(segment) if isinstance(segment, bytes) else segment.nbytes
