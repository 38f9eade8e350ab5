"""Data parallelism over the processes that `mlx.launch` started, with round-robin sharding."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
lazy import mlx.core as mx
lazy from pydantic_core import to_json

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.support.formatting import format_list
from finecut.runtime.resources import get_requested_thread_count, get_thread_count
from finecut.runtime.thread_budget import use_threads
lazy from finecut.formats.manifest.digests import DigestCache, hash_bytes


class SharedError(FinecutError):
    """An error that every rank raises, with the same message."""


@dataclass
class Ranks:
    """This process's rank and the world size. All ranks must make the same calls, in order."""

    rank: int = 0
    size: int = 1
    _handshake_done: bool = False

    def __str__(self) -> str:
        return f"Rank {self.rank} of {self.size}"

    def get_shard[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.size]

    def all_gather[Item](
        self,
        results: Sequence[Item],
        serialize: Callable[[Item], Any],
        deserialize: Callable[[Any], Item],
    ) -> list[Item]:
        """Gather the results for each rank's shard, as JSON, and return them in item order."""
        if self.size == 1:
            return list(results)
        shards = self._exchange_json(list(map(serialize, results)))
        total = sum(map(len, shards))
        return [deserialize(shards[i % self.size][i // self.size]) for i in range(total)]

    def check_same_inputs(self, models: Sequence[Checkpoint], **inputs: object) -> None:
        """Raise SharedError unless all ranks have the same code, inputs and model bytes."""
        if self.size == 1:
            return
        inputs = {
            "finecut versions": _read_source_files(),
            "models": _hash_models(models),
            **inputs,
        }
        digests = {name: _hash_value(value) for name, value in inputs.items()}
        expected, *other_digests = self._exchange_handshake(digests)
        for rank, actual in enumerate(other_digests, start=1):
            names = expected | actual
            if differing_names := [n for n in names if expected.get(n) != actual.get(n)]:
                raise SharedError(
                    f"Ranks 0 and {rank} have different {format_list(differing_names)}. "
                    "Give every machine the same files and the same version of finecut."
                )

    def _exchange_handshake(self, message: dict[str, str] | str) -> list[dict[str, str]]:
        """Run the first exchange, in which each rank sends its input digests or its error."""
        self._handshake_done = True
        messages = self._exchange_json(message)
        for rank, received in enumerate(messages):
            if isinstance(received, str):
                is_unanimous = messages.count(received) == self.size
                prefix = "" if is_unanimous else f"{Ranks(rank, self.size)} failed. "
                raise SharedError(prefix + received)
        return messages

    def _exchange_json(self, value: object) -> list[Any]:
        def gather_arrays(array: Any) -> Any:
            return np.array(mx.distributed.all_gather(mx.array(array)[None]))

        content = np.frombuffer(json.dumps(value).encode(), np.uint8)
        try:
            lengths = gather_arrays(np.array([len(content)], np.int32))[:, 0]
            rows = gather_arrays(np.pad(content, (0, lengths.max() - len(content))))
        except RuntimeError:
            raise ConnectionLostError(self) from None
        return [json.loads(row[:end].tobytes()) for row, end in zip(rows, lengths, strict=True)]


class ConnectionLostError(FinecutError):
    def __init__(self, ranks: Ranks) -> None:
        super().__init__(
            f"{ranks} has stopped, because another rank died or the run was interrupted. "
            "Nothing was written. mlx.launch names the rank that ended first."
        )


SINGLE_PROCESS = Ranks()


def is_launched() -> bool:
    """Return whether this is one of several ranks. For one, `mlx.launch` writes no hosts."""
    if hosts := os.environ.get("MLX_HOSTFILE"):
        return bool(Path(hosts).read_text().strip())
    return "MLX_RANK" in os.environ


@contextmanager
def join_ranks() -> Iterator[Ranks]:
    """Join the process group of `mlx.launch` for the duration of the block.

    Open the inputs inside the block, so that an error on one rank reaches the others. Ranks on
    one machine divide its CPUs, unless OMP_NUM_THREADS is set.

    Yields:
        The value for the `ranks` parameter of other functions. Without `mlx.launch`, it describes
        a single process.

    Raises:
        FinecutError: If the other ranks are unreachable, or any rank fails or is interrupted.
    """
    if not is_launched():
        yield SINGLE_PROCESS
        return

    try:
        group = mx.distributed.init(strict=True)
    except RuntimeError as error:
        raise FinecutError(
            f"Rank {os.environ.get('MLX_RANK')} cannot reach the others: {error}. Check the hosts, "
            "or give mlx.launch another --starting-port."
        ) from None
    ranks = Ranks(group.rank(), group.size())
    try:
        hosts = ranks._exchange_json(os.uname().nodename)
        with use_threads(
            get_requested_thread_count()
            or max(1, get_thread_count() // hosts.count(hosts[ranks.rank]))
        ):
            yield ranks
    except KeyboardInterrupt:
        raise ConnectionLostError(ranks) from None
    except SharedError, ConnectionLostError:
        raise
    except (FinecutError, OSError) as error:
        if not ranks._handshake_done:
            ranks._exchange_handshake(str(error))
        # The others may be hours from their next exchange. mlx.launch stops them on this exit.
        raise FinecutError(f"{ranks} failed. {error}") from None


def _read_source_files() -> list[str]:
    """Return the code that ranks must agree on. Installs from git share a version number."""
    root = Path(__file__).parents[1]
    directories = (root / name for name in ("formats", "runtime", "audit", "recipes"))
    return [
        file.read_text("utf-8")
        for directory in directories
        for file in sorted(directory.rglob("*.py"))
    ]


def _hash_models(models: Sequence[Checkpoint]) -> list[object]:
    digests = DigestCache()
    digests.prefetch(array for model in models for array in model.get_raw_arrays().values())
    return [
        (
            digests.hash_weights(model),
            digests.hash_metadata(model),
            sorted(map(digests.hash_array, model.files.values())),
        )
        for model in models
    ]


def _hash_value(value: object) -> str:
    return hash_bytes(to_json(value, fallback=lambda array: array.tolist()))
