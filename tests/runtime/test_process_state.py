"""A library call preserves the caller's process-wide state."""

import subprocess
import sys
from contextvars import Context

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from finecut.runtime.thread_budget import use_deterministic_mode
from tests.support import tiny

MLX_SCRIPT = """
import logging, os, signal, sys
import mlx.core as mx, mlx.nn as nn, numpy as np
from threadpoolctl import threadpool_info
from finecut.formats.errors import FinecutError
from finecut.runtime.generation import Settings, generate

def capture_state():
    traces = []
    compiled = mx.compile(lambda x: traces.append(x) or x)
    compiled(mx.array(0)), compiled(mx.array(0))
    return {
        "trace count": len(traces),
        "device": mx.default_device(),
        "MLX PRNG": mx.random.state[0].tolist(),
        "NumPy PRNG": np.random.get_state()[1].tolist(),
        "NumPy errors": np.geterr(),
        "functions": [dict(vars(m)) for m in (mx, mx.fast, nn, nn.Linear, nn.RMSNorm)],
        "threads": [library["num_threads"] for library in threadpool_info()],
        "environment": dict(os.environ),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "mlx_lm": "mlx_lm" in sys.modules,
    }

for set_compile_mode in (mx.enable_compile, mx.disable_compile):
    set_compile_mode()
    for model in sys.argv[1:]:
        before = capture_state()
        try:
            generate(model, ["Why?", "How?"], Settings(max_tokens=2))
        except FinecutError as error:
            print(str(error)[:15])
        after = capture_state()
        print([key for key in before if before[key] != after[key]])
"""
LLAMA_SCRIPT = """
import sys, llama_cpp
from finecut.runtime.generation import Settings, generate

lines = []
callback = llama_cpp.llama_log_callback(lambda level, text, user_data: lines.append(text))
llama_cpp.llama_log_set(callback, None)
generate(sys.argv[1], ["Why?"], Settings(max_tokens=2))
print(len(lines))
llama_cpp.llama_model_load_from_file(b"missing.gguf", llama_cpp.llama_model_default_params())
print(bool(lines))
"""


def run_script(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_mlx_run_restores_state_after_success_and_failure(model_directory, tmp_path):
    unloadable = tiny.write_directory(tmp_path / "unloadable", intermediate_size=8)
    assert (
        run_script(MLX_SCRIPT, model_directory, unloadable) == ["[]", "MLX cannot load", "[]"] * 2
    )


@pytest.mark.peers
def test_llama_run_restores_the_log_callback(gguf_file):
    assert run_script(LLAMA_SCRIPT, gguf_file) == ["0", "True"]


def test_overlapping_calls_restore_the_blas_thread_count():
    with threadpool_limits(2, "blas"):
        expected = threadpool_info()
        calls = [(Context(), use_deterministic_mode()) for _ in range(2)]
        for context, call in calls:
            context.run(call.__enter__)
        for context, call in calls:  # First in, first out, as two threads may finish.
            context.run(call.__exit__, None, None, None)
        assert threadpool_info() == expected
