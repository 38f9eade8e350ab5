"""The process's thread pool, for work that releases the GIL: hashing, copying, NumPy, llama.cpp.

Each caller limits its own concurrency by the number of tasks that it submits. A pool thread never
waits for a task that has not started, so nested calls cannot deadlock.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any

lazy from threadpoolctl import ThreadpoolController

from finecut.formats.support.process_state import SharedOverride

MAX_WORKERS = 8
"""For file work. Memory bandwidth saturates before more would help, and each holds buffers."""
_MAX_POOL_SIZE = 1024

_thread_state = threading.local()


@cache
def _get_pool() -> ThreadPoolExecutor:
    """The executor starts a thread only when none is idle."""
    return ThreadPoolExecutor(_MAX_POOL_SIZE, "finecut", _mark_pool_thread)


os.register_at_fork(after_in_child=_get_pool.cache_clear)  # Threads do not survive a fork.


def _mark_pool_thread() -> None:
    _thread_state.is_pool_thread = True


def _is_pool_thread() -> bool:
    return getattr(_thread_state, "is_pool_thread", False)


def submit_task[Result](function: Callable[..., Result], *arguments: Any) -> Future[Result]:
    """Schedule a call on the pool. Finish with `stop_tasks`, which cannot deadlock."""
    return _get_pool().submit(function, *arguments)


def stop_tasks(tasks: Iterable[Future[Any]]) -> None:
    """Cancel the tasks that have not started, and wait for the others to finish."""
    wait([task for task in tasks if not task.cancel()])


def call_on_pool_thread[Result](function: Callable[[], Result]) -> Result:
    """Return `function()`, computed on a pool thread, where Python runs no signal handler.

    A KeyboardInterrupt propagates only after the call has ended, so that the caller cannot free
    memory that is still in use.
    """
    if _is_pool_thread():
        return function()
    task = submit_task(function)
    try:
        return task.result()
    finally:
        stop_tasks([task])


def iter_parallel_results[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order, computed on up to `MAX_WORKERS` threads.

    When the iterator raises or is closed, it drops the items that have not started and waits for
    the others. On a pool thread it runs sequentially, so nesting adds no threads or buffers.
    """
    if _is_pool_thread():
        yield from map(function, items)
        return
    pending = deque((item, Future[Result]()) for item in items)
    results = deque(result for _, result in pending)
    worker_count = min(MAX_WORKERS, os.process_cpu_count() or 1, len(pending))
    workers: list[Future[None]] = []
    try:
        workers.extend(submit_task(_drain_queue, function, pending) for _ in range(worker_count))
        while results:
            yield results.popleft().result()
    finally:
        pending.clear()
        stop_tasks(workers)


def _drain_queue[Item, Result](
    function: Callable[[Item], Result], pending: deque[tuple[Item, Future[Result]]]
) -> None:
    while True:
        try:
            item, result = pending.popleft()
        except IndexError:
            return
        try:
            result.set_result(function(item))
        except BaseException as error:
            result.set_exception(error)


@cache
def _get_threadpool_controller() -> Any:
    return ThreadpoolController()


single_blas_thread = SharedOverride(
    lambda: _get_threadpool_controller().limit(limits=1, user_api="blas")
)
"""Limits the BLAS to one thread, so that its threads do not compete with the pool's."""
