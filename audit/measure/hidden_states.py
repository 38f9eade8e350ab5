"""Compute the models' final hidden states on the sequences, and score them.

The original's hidden states are stored in a temporary file. Each received model then runs on the
same tokens, and both LM heads are applied one vocabulary block at a time.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO

import numpy as np
from numpy.typing import NDArray

from finecut.audit.measure.logits import LogitSource, PositionScores, score_positions
from finecut.audit.measure.sequences import TokenSequence
from finecut.formats.errors import FinecutError
from finecut.formats.quantization.encoding import Floats
from finecut.formats.support.parallel import single_blas_thread
from finecut.formats.support.progress import Progress
from finecut.runtime.engine import Engine
from finecut.runtime.thread_budget import parallel_map

type SequenceGroup = Sequence[TokenSequence]
type _ScoringTask = tuple[Floats, Floats, NDArray[np.int32]]
"""The original's hidden states, the received model's, and the target token ids."""

_TOKENS_PER_BATCH = 4096
_TOKENS_PER_GROUP = 2048
_POSITIONS_PER_TASK = 500


def group_sequences(sequences: Sequence[TokenSequence]) -> list[SequenceGroup]:
    """Split `sequences` into consecutive groups that are scored together.

    The shape of a matmul determines its rounding, so ranks and threads take whole groups.
    """

    def is_full(group: SequenceGroup) -> bool:
        position_count = sum(len(sequence.targets) for sequence in group)
        return position_count >= _POSITIONS_PER_TASK or _count_tokens(group) >= _TOKENS_PER_GROUP

    return list(_iter_chunks(sequences, is_full))


def store_hidden_states(
    engine: Engine, groups: Sequence[SequenceGroup], states_file: IO[bytes], progress: Progress
) -> None:
    for batch in _iter_hidden_states(engine, groups, progress):
        for hidden_states, _ in batch:
            try:
                states_file.write(hidden_states.data)
                states_file.flush()
            except OSError as error:
                raise FinecutError(
                    f"The original's hidden states cannot be written to {tempfile.gettempdir()}: "
                    f"{error.strerror}. Free disk space there, or set TMPDIR to another directory."
                ) from None


def score_groups(
    engine: Engine,
    groups: Sequence[SequenceGroup],
    states_file: IO[bytes],
    logit_sources: tuple[LogitSource, LogitSource],
    progress: Progress,
) -> list[PositionScores]:
    """Score the hidden states of `engine` against those that `store_hidden_states` wrote.

    `logit_sources` is the original's, then the received model's. The result has one array for each
    group.
    """
    states_file.seek(0)
    hidden_size = logit_sources[0].head.matrix.shape[1]

    def build_tasks(received_states: Floats, targets: NDArray[np.int32]) -> list[_ScoringTask]:
        data = states_file.read(4 * hidden_size * len(targets))
        original_states = np.frombuffer(data, np.float32).reshape(-1, hidden_size)
        task_count = max(1, len(targets) // _POSITIONS_PER_TASK)
        arrays = original_states, received_states, targets
        return list(zip(*(np.array_split(array, task_count) for array in arrays), strict=True))

    def run_task(task: _ScoringTask) -> PositionScores:
        return score_positions(*logit_sources, task[:2], task[2])

    scores: list[PositionScores] = []
    for batch in _iter_hidden_states(engine, groups, progress):
        tasks_by_group = [build_tasks(*group) for group in batch]
        all_tasks = [task for tasks in tasks_by_group for task in tasks]
        # One thread per task, instead of a multithreaded matmul, parallelizes the softmax too.
        with single_blas_thread:
            results = iter(parallel_map(run_task, all_tasks))
        scores += [np.concatenate([next(results) for _ in tasks]) for tasks in tasks_by_group]
    return scores


def _iter_hidden_states(
    engine: Engine, groups: Sequence[SequenceGroup], progress: Progress
) -> Iterator[list[tuple[Floats, NDArray[np.int32]]]]:
    """Yield batches of groups, each as the hidden states and target ids of its scored positions."""

    def is_full(batch: list[SequenceGroup]) -> bool:
        # An even number of groups keeps two concurrent forward passes busy.
        return sum(map(_count_tokens, batch)) >= _TOKENS_PER_BATCH and len(batch) % 2 == 0

    stage, done_count, total_count = f"Running {engine.model.name}", 0, sum(map(len, groups))
    progress(stage, 0, total_count)
    for batch in _iter_chunks(groups, is_full):
        # The single-token choices of a question have the same input.
        inputs = list(dict.fromkeys(_get_input_ids(seq) for group in batch for seq in group))
        states = dict(zip(inputs, engine.compute_hidden_states_batch(inputs), strict=True))
        yield [
            (
                np.concatenate([states[_get_input_ids(seq)][seq.start - 1 :] for seq in group]),
                np.concatenate([seq.targets for seq in group]),
            )
            for group in batch
        ]
        done_count += sum(map(len, batch))
        progress(stage, done_count, total_count)


def _get_input_ids(sequence: TokenSequence) -> tuple[int, ...]:
    return tuple(sequence.tokens[:-1].tolist())


def _count_tokens(group: SequenceGroup) -> int:
    return sum(len(sequence.tokens) for sequence in group)


def _iter_chunks[Item](
    items: Sequence[Item], is_full: Callable[[list[Item]], bool]
) -> Iterator[list[Item]]:
    chunk: list[Item] = []
    for item in items:
        chunk.append(item)
        if is_full(chunk):
            yield chunk
            chunk = []
    if chunk:
        yield chunk
