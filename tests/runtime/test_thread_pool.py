"""The shared thread pool: ordering, concurrency limits, cancellation, nesting and forking."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from finecut.formats.support import parallel as pool_module
from finecut.formats.support.parallel import MAX_WORKERS, call_on_pool_thread, iter_parallel_results
from finecut.runtime.thread_budget import parallel_map, use_threads

FORK_SCRIPT = """
import os, signal
from finecut.formats.support.parallel import call_on_pool_thread
call_on_pool_thread(int)
if not os.fork():
    signal.alarm(20)
    os._exit(call_on_pool_thread(lambda: 7))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_results_keep_item_order(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)
    second_finished = threading.Event()

    def run_item(index):
        assert index or second_finished.wait(20)
        second_finished.set()
        return index

    assert list(iter_parallel_results(run_item, range(9))) == list(range(9))


def test_worker_count_is_limited(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    thread_ids = set(
        iter_parallel_results(lambda _: time.sleep(0.005) or threading.get_ident(), range(80))
    )
    assert 1 < len(thread_ids) <= MAX_WORKERS


@pytest.mark.parametrize("error_type", [ValueError, KeyboardInterrupt])
def test_error_cancels_pending_items_and_waits_for_running_ones(error_type):
    started, finished = [], []

    def run_item(index):
        if index == 3:
            raise error_type
        started.append(index)
        time.sleep(0.02)
        finished.append(index)

    with pytest.raises(error_type):
        list(iter_parallel_results(run_item, range(500)))
    assert sorted(started) == sorted(finished)
    assert len(started) < 499


def test_interrupt_waits_for_the_running_call():
    finished = []

    def interrupt_main_thread():
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.1)
        finished.append(True)

    with pytest.raises(KeyboardInterrupt):
        call_on_pool_thread(interrupt_main_thread)
    assert finished


def test_nested_calls_finish_on_a_pool_of_one_thread(monkeypatch):
    def sum_nested(depth):
        if not depth:
            return call_on_pool_thread(lambda: 1)
        with use_threads(4):
            return sum(
                parallel_map(
                    lambda _: sum(iter_parallel_results(sum_nested, [depth - 1] * 2)), range(2)
                )
            )

    with ThreadPoolExecutor(1, initializer=pool_module._mark_pool_thread) as pool:
        monkeypatch.setattr(pool_module, "_get_pool", lambda: pool)
        assert sum_nested(2) == 16


def test_pool_works_in_a_forked_child():
    result = subprocess.run([sys.executable, "-c", FORK_SCRIPT], capture_output=True, text=True)
    assert result.stdout == "7\n", result.stderr
