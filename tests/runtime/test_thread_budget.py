"""Results are bit-identical for any thread count."""

import threading
import time
from contextlib import closing, contextmanager

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from finecut.formats.opening import open_model
from finecut.runtime import resources, thread_budget
from finecut.runtime.decoding import decode
from finecut.runtime.loading import load_engine
from finecut.runtime.mlx import engine as mlx_engine
from tests.runtime.test_decoding import PROMPTS, Recorder
from tests.support import families


@contextmanager
def limit_threads(count):
    with pytest.MonkeyPatch.context() as patch, threadpool_limits(count, "blas"):
        patch.setenv("OMP_NUM_THREADS", str(count))
        yield


class ThreadRecorder(Recorder):
    """Also records the threads that its sequence runs on."""

    def __init__(self, thread_ids):
        super().__init__(2)
        self.taps = {0: lambda rows, _: thread_ids.add(threading.get_ident()) or rows * 1.5}


def capture_output_bytes(engine, build_hook=Recorder):
    hooks = [build_hook() for _ in PROMPTS]
    decode(engine, PROMPTS, 7, hooks=hooks, batch=2)
    states = engine.compute_hidden_states_batch([range(9, 266), *PROMPTS])
    return [hook.visits for hook in hooks], [state.tobytes() for state in states]


@pytest.mark.parametrize("count", [2, 16, 40, 100])
def test_matmul_is_bit_identical_for_any_thread_count(count):
    random, results = np.random.default_rng(0), set()
    inputs, rows = (random.standard_normal((n, 1000), np.float32) for n in (count, 1030))
    for thread_count in (1, 2, 3):
        with limit_threads(thread_count), thread_budget.use_deterministic_mode():
            results.add((product := thread_budget.deterministic_matmul(inputs, rows)).tobytes())
    assert len(results) == 1
    assert np.allclose(product, inputs.astype(float) @ rows.T, atol=1e-3)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_concurrent_passes_are_bit_identical_to_sequential_ones(family, tmp_path, monkeypatch):
    monkeypatch.setattr(
        mlx_engine, "_FLOAT32_MEMORY_FRACTION", 0
    )  # Weights are then decoded on threads.
    engine = load_engine(open_model(families.write_directory(tmp_path / family, family)))
    thread_ids = set()
    with limit_threads(2):
        concurrent = capture_output_bytes(engine, lambda: ThreadRecorder(thread_ids))
    with limit_threads(1):
        assert capture_output_bytes(engine, lambda: ThreadRecorder(set())) == concurrent
    assert len(thread_ids) > 1


def test_second_pass_requires_memory_for_its_kv_cache(model_directory, monkeypatch):
    engine, thread_ids = load_engine(open_model(model_directory)), set()
    monkeypatch.setattr(resources, "get_memory_size", lambda: 10**6)
    with limit_threads(2):
        capture_output_bytes(engine, lambda: ThreadRecorder(thread_ids))
    assert len(thread_ids) == 1


@pytest.mark.peers
def test_llama_cpp_is_bit_identical_for_any_thread_count_and_slot(smol_q4):
    with closing(load_engine(open_model(smol_q4))) as engine:
        with limit_threads(2):
            concurrent = capture_output_bytes(engine)
        with limit_threads(1):
            assert capture_output_bytes(engine) == concurrent
            hooks = [Recorder() for _ in range(6)]
            decode(engine, PROMPTS[:1] * 6, 2, hooks=hooks, batch=6)
        with limit_threads(2):
            assert engine.compute_hidden_states(range(9, 266)).tobytes() == concurrent[1][0]
    assert all(hook.visits == hooks[0].visits for hook in hooks)


@pytest.mark.parametrize("failing_item", [0, 1])
def test_error_in_one_worker_stops_another_mid_item(failing_item):
    barrier, steps = threading.Barrier(2, timeout=20), []

    def run_item(item):
        barrier.wait()
        if item == failing_item:
            raise KeyboardInterrupt
        for _ in range(500):
            steps.extend(thread_budget.parallel_map(time.sleep, [0.01]))

    with limit_threads(2), pytest.raises(KeyboardInterrupt):
        thread_budget.parallel_map(run_item, range(2))
    assert len(steps) < 500


def test_every_slot_of_a_large_batch_rounds_identically(model_directory):
    hooks = [Recorder() for _ in range(20)]
    decode(load_engine(open_model(model_directory)), PROMPTS[:1] * 20, 3, hooks=hooks, batch=20)
    assert all(hook.visits == hooks[0].visits for hook in hooks)
