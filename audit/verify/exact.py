"""Compare the received model byte for byte with the result of replaying the manifest."""

from collections.abc import Iterator, Mapping

from finecut.audit.change_messages import describe_shape_change
from finecut.audit.metadata.files import find_stray_bytes
from finecut.audit.metadata.same_format import compare_files, compare_metadata_keys
from finecut.audit.results import Finding, TensorResult
from finecut.audit.tensors.exact import TensorPair, add_token_text, compare_bytes
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.manifest.digests import DigestCache
from finecut.formats.tensors.tensor import Tensor


def has_same_encodings(original: Checkpoint, received: Checkpoint) -> bool:
    """Whether the container and all encodings match, which rules out conversion or quantization."""
    shared_names = original.tensors.keys() & received.tensors.keys()
    return original.format == received.format and all(
        original.tensors[name].encoding == received.tensors[name].encoding for name in shared_names
    )


def find_tensor_differences(
    expected: Checkpoint, received: Checkpoint, digests: DigestCache
) -> list[TensorResult]:
    pairs, unpaired_results = _pair_by_name(expected.tensors, received.tensors)
    unequal_pairs = {
        name: pair
        for name, pair in pairs.items()
        if digests.hash_tensor(pair[0]) != digests.hash_tensor(pair[1])
    }
    results = *compare_bytes(unequal_pairs).values(), *unpaired_results
    return [add_token_text(result, received) for result in results]


def _pair_by_name(
    expected: Mapping[str, Tensor], received: Mapping[str, Tensor]
) -> tuple[dict[str, TensorPair], list[TensorResult]]:
    """Return the pairs whose bytes are comparable, and a result for every other tensor."""
    pairs, results = {}, []
    for name, tensor in expected.items():
        if (received_tensor := received.get(name)) is None:
            results.append(TensorResult(name, "removed"))
        elif tensor.has_same_shape_and_encoding(received_tensor):
            pairs[name] = tensor, received_tensor
        elif tensor.shape != received_tensor.shape:
            note = describe_shape_change(tensor.shape, received_tensor.shape)
            results.append(TensorResult(name, "changed", note=note))
        else:
            note = (
                f"encoding changed from {tensor.encoding.name} to {received_tensor.encoding.name}"
            )
            results.append(TensorResult(name, "not_compared", note=note))
    results += [TensorResult(name, "added") for name in received if name not in expected]
    return pairs, results


def find_metadata_differences(expected: Checkpoint, received: Checkpoint) -> Iterator[Finding]:
    yield from compare_metadata_keys(expected, received)
    yield from compare_files(expected, received, exact=True)
    yield from find_stray_bytes(received)
    for name in received.other_weights:
        yield Finding(name, f"{name} is an undeclared weight file, which a loader may read.")
    expected_shards, received_shards = (
        [set(shard) for shard in model.list_shard_arrays()] for model in (expected, received)
    )
    # Resharding is allowed, and it changes the headers and the index.
    if expected_shards == received_shards:
        expected_headers = expected.container_headers
        for name, header in received.container_headers.items():
            if header != expected_headers.get(name):
                yield Finding(name, f"There are undeclared changes in {name}.")
