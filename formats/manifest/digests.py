"""BLAKE3 hashes of a model's arrays, tensors and metadata."""

from collections.abc import Callable, Iterable, Mapping

from blake3 import blake3

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.support.parallel import iter_parallel_results
from finecut.formats.support.progress import Progress, ignore_progress
from finecut.formats.tensors.raw_array import RawArray
from finecut.formats.tensors.tensor import Tensor


def hash_bytes(content: bytes) -> str:
    return blake3(content).hexdigest()


def hash_array(array: RawArray) -> str:
    hasher = blake3()
    for start, stop in array.iter_chunks():
        hasher.update(array.read(start, stop).reshape(-1).data)
    return hasher.hexdigest()


class DigestCache:
    """Hashes each array once. The digests do not depend on sharding or on tensor order."""

    def __init__(self, hash_function: Callable[[RawArray], str] = hash_array) -> None:
        self.digest_by_array: dict[RawArray, str] = {}
        self._hash_function = hash_function

    def prefetch(self, arrays: Iterable[RawArray], progress: Progress = ignore_progress) -> None:
        """Hash `arrays` in parallel, the largest first."""
        pending = sorted(set(arrays) - self.digest_by_array.keys(), key=lambda array: -array.nbytes)
        done_bytes, total_bytes = 0, sum(array.nbytes for array in pending)
        for array, digest in zip(
            pending, iter_parallel_results(self._hash_function, pending), strict=True
        ):
            self.digest_by_array[array] = digest
            progress("Hashing", done_bytes := done_bytes + array.nbytes, total_bytes)

    def hash_array(self, array: RawArray) -> str:
        if array not in self.digest_by_array:
            self.digest_by_array[array] = self._hash_function(array)
        return self.digest_by_array[array]

    def hash_tensor(self, tensor: Tensor) -> str:
        lines = (
            f"{part.dtype} {','.join(map(str, part.shape))} {self.hash_array(part)}\n"
            for part in tensor.parts
        )
        return hash_bytes("".join(lines).encode())

    def hash_weights(self, model: Checkpoint) -> str:
        return _hash_named_digests(
            {name: self.hash_tensor(tensor) for name, tensor in model.tensors.items()}
        )

    def hash_metadata(self, model: Checkpoint) -> str:
        return _hash_named_digests(
            {key: hash_bytes(value.raw) for key, value in model.metadata.items()}
        )


def _hash_named_digests(digests: Mapping[str, str]) -> str:
    entries = sorted(
        (name.encode(errors="surrogatepass"), digest.encode()) for name, digest in digests.items()
    )
    return hash_bytes(
        b"".join(b"%d %b %b\n" % (len(name), name, digest) for name, digest in entries)
    )
