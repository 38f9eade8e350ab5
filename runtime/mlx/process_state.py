"""MLX's process-wide state: overridden while an engine needs it, and then restored."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import mlx.core as mx

from finecut.formats.support.process_state import SharedOverride
from finecut.runtime.mlx.cpu.kernels import Array, is_cpu_backend


def is_compile_enabled() -> bool:
    """Detect the mode, which has no getter: MLX traces a compiled function only once."""
    inputs: list[Array] = []

    def record_input(array: Array) -> Array:
        inputs.append(array)
        return array

    compiled = mx.compile(record_input)
    for _ in range(2):
        compiled(mx.array(0))
    return len(inputs) == 1


@contextmanager
def _configure_mlx() -> Iterator[None]:
    with ExitStack() as stack:
        if os.environ.get("FINECUT_MLX_DEVICE", "").lower() == "cpu":
            stack.callback(mx.set_default_device, mx.default_device())
            mx.set_default_device(mx.cpu)
        if is_cpu_backend() and is_compile_enabled():
            # Compiling for a CPU calls g++ at run time, and NumPy kernels cannot be traced.
            stack.callback(mx.enable_compile)
            mx.disable_compile()
        yield


engine_state = SharedOverride(_configure_mlx)
"""The default device and compile mode that apply while any `MlxEngine` is open."""


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the global PRNG key, which each layer's weight initialization advances."""
    high, low = mx.random.state[0].tolist()
    try:
        yield
    finally:
        mx.random.seed(high << 32 | low)
