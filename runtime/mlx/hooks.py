"""Override a method of one module of a loaded network, or register a forward hook on it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from threading import Lock
from typing import Any

from finecut.runtime.mlx.cpu.kernels import Array

Module = Any
"""An `mlx.nn.Module`."""

ArrayTransform = Callable[[Array], Array]

_thread_overrides: ContextVar[Mapping[tuple[int, str], Callable[..., Any]]] = ContextVar(
    "thread_overrides"
)
"""The temporary overrides, by the module's `id` and the method's name."""
_subclass_lock = Lock()


def override_method(module: Module, method: str, function: Callable[..., Any]) -> None:
    """Make this instance call `function`, without `self`, instead of `method`."""
    object.__setattr__(module, f"_new_{method}", function)
    module.__class__ = _build_overridable_class(module.__class__, method)


@cache
def _build_overridable_class(base_class: type, method: str) -> type:
    """Python looks up `__call__` on the class, so overriding it on an instance needs a subclass."""

    def dispatch_call(self: Module, *args: Any, **kwargs: Any) -> Any:
        return _resolve_method(self, method)(*args, **kwargs)

    return type(base_class.__name__, (base_class,), {method: dispatch_call})


def _resolve_method(module: Module, method: str) -> Any:
    """Return this thread's override, or else the permanent override, or else the method."""
    default = vars(module).get(f"_new_{method}") or getattr(module, method)
    return _thread_overrides.get({}).get((id(module), method)) or default


@contextmanager
def override_method_in_thread(
    module: Module, method: str, function: Callable[..., Any]
) -> Iterator[None]:
    """Override `method` for this thread only, because another may be running the same network."""
    with _subclass_lock:
        if f"_new_{method}" not in vars(module):
            override_method(module, method, getattr(module, method))
    token = _thread_overrides.set({**_thread_overrides.get({}), (id(module), method): function})
    try:
        yield
    finally:
        _thread_overrides.reset(token)


@contextmanager
def register_forward_hook(
    module: Module, *, before: ArrayTransform | None = None, after: ArrayTransform | None = None
) -> Iterator[None]:
    """Pass a module's first input through `before`, and its output through `after`.

    Hooks nest and are differentiable. A read-only hook returns its argument.
    """
    inner_call = _resolve_method(module, "__call__")

    def call_with_hooks(inputs: Array, *args: Any, **kwargs: Any) -> Array:
        output = inner_call(before(inputs) if before else inputs, *args, **kwargs)
        return after(output) if after else output

    with override_method_in_thread(module, "__call__", call_with_hooks):
        yield
