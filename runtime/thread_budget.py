"""Run on several cores with results that are bit-identical for any thread count.

A BLAS partitions a matmul by its thread count, and each partition rounds differently. In
deterministic mode the BLAS has one thread, the partition depends only on the shapes, and
`parallel_map` distributes the parts over the cores.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context

import numpy as np

from finecut.formats.quantization.encoding import Floats
from finecut.formats.support.parallel import single_blas_thread, stop_tasks, submit_task
from finecut.runtime.resources import get_thread_count

ROW_BLOCK = 16
"""BLAS kernels round all input rows alike in a block of this size, or of a smaller power of two."""
SMALL_BATCH_ROWS = 64
"""Up to this many input rows, OpenBLAS is faster with the weights as the left operand."""
_SMALL_MATMUL_SIZE = 10**6
"""Up to this many multiplications, OpenBLAS with AVX-512 reads the weights without a copy."""
_MULTIPLICATIONS_PER_THREAD = 4 * 10**6

_thread_budget = ContextVar("thread_budget", default=0)
_worker_errors = ContextVar[list[BaseException]]("worker_errors")
_deterministic = ContextVar("deterministic", default=False)
_row_invariant = ContextVar("row_invariant", default=False)


def get_thread_budget() -> int:
    """Return how many threads the caller may use. `parallel_map` divides it among its workers."""
    return _thread_budget.get() or get_thread_count()


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], max_workers: int = 0
) -> list[Result]:
    """Return `function(item)` for each item, computed on the calling thread and pool threads.

    The worker count is limited by the thread budget and, unless it is 0, by `max_workers`.
    After an error or an interrupt, each worker stops at its next item or nested `parallel_map`.
    """
    errors, thread_count = _worker_errors.get([]), get_thread_budget()
    worker_count = min(thread_count, len(items), max_workers or thread_count)
    if errors:
        raise errors[0]
    if worker_count < 2:
        return list(map(function, items))
    indices, results = iter(range(len(items))), dict[int, Result]()

    def run_worker() -> None:
        _thread_budget.set(thread_count // worker_count)
        _worker_errors.set(errors)
        try:
            while not errors and (index := next(indices, None)) is not None:
                results[index] = function(items[index])
        except BaseException as error:
            errors.append(error)

    tasks = [submit_task(copy_context().run, run_worker) for _ in range(worker_count - 1)]
    try:
        copy_context().run(run_worker)
        stop_tasks(tasks)  # A task that has not started has no items left.
    except KeyboardInterrupt as interrupt:
        errors.append(interrupt)
        stop_tasks(tasks)  # The caller must not free memory that a worker still uses.
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]


def use_threads(thread_count: int) -> AbstractContextManager[None]:
    """Set the thread budget for the duration of the block."""
    return _override_variable(_thread_budget, thread_count)


@contextmanager
def use_deterministic_mode() -> Iterator[None]:
    with _override_variable(_deterministic, True), single_blas_thread:
        yield


def use_row_invariant_mode() -> AbstractContextManager[None]:
    """Make the rounding of `deterministic_matmul` independent of a row's index. This is slower."""
    return _override_variable(_row_invariant, True)


def is_row_invariant() -> bool:
    return _row_invariant.get()


def is_deterministic() -> bool:
    return _deterministic.get()


def map_blas_work[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Map a function that calls the BLAS, which is multithreaded outside deterministic mode."""
    return parallel_map(function, items) if is_deterministic() else list(map(function, items))


def deterministic_matmul(inputs: Floats, weights: Floats) -> Floats:
    """Return `inputs @ weights.T`. Call it in deterministic mode."""
    row_count = len(inputs)
    if row_count > ROW_BLOCK and _row_invariant.get():
        blocks = np.split(inputs, range(ROW_BLOCK, row_count, ROW_BLOCK))
        return np.concatenate([deterministic_matmul(block, weights) for block in blocks])
    max_parts = row_count * weights.size // _MULTIPLICATIONS_PER_THREAD
    tile_size = next((size for size in (24, 12) if size * inputs.size <= _SMALL_MATMUL_SIZE), 0)
    if tile_size and row_count <= ROW_BLOCK:
        return _multiply_tiles(inputs, weights, tile_size, min(max_parts, get_thread_budget()))
    is_small_batch = row_count <= SMALL_BATCH_ROWS
    outputs = np.empty((row_count, len(weights)), np.float32, "F" if is_small_batch else "C")

    def multiply_span(span: slice) -> None:
        if is_small_batch:
            np.matmul(weights[span], inputs.T, out=outputs.T[span])
        else:
            np.matmul(inputs, weights[span].T, out=outputs[:, span])

    parallel_map(multiply_span, _split_range(len(weights), min(max_parts, 2)))
    return outputs


def _multiply_tiles(inputs: Floats, weights: Floats, tile_size: int, part_count: int) -> Floats:
    """Each tile of weight rows is a separate matmul, so `part_count` does not affect rounding."""
    columns, tiled_rows = np.ascontiguousarray(inputs.T), len(weights) // tile_size * tile_size
    outputs = np.empty((len(weights), len(inputs)), np.float32)
    tiles = weights[:tiled_rows].reshape(-1, tile_size, weights.shape[1])
    tile_outputs = outputs[:tiled_rows].reshape(-1, tile_size, len(inputs))
    parallel_map(
        lambda span: np.matmul(tiles[span], columns, out=tile_outputs[span]),
        _split_range(len(tiles), part_count),
    )
    np.matmul(weights[tiled_rows:], columns, out=outputs[tiled_rows:])
    return outputs.T


def _split_range(length: int, part_count: int) -> list[slice]:
    part_count = max(part_count, 1)
    return [
        slice(length * index // part_count, length * (index + 1) // part_count)
        for index in range(part_count)
    ]


@contextmanager
def _override_variable[Value](variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
