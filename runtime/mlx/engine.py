"""Run safetensors and MLX-quantized models, with support for gradients and forward hooks."""

import gc
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from math import prod
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from finecut.formats.architectures import load_mlx_support
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.quantization.encoding import Floats
from finecut.runtime.engine import Batch, should_run_two_passes
from finecut.runtime.lm_head import build_unknown_head_error, load_lm_head
from finecut.runtime.mlx.batch import MlxBatch
from finecut.runtime.mlx.cpu.conversion import install_numpy_kernels
from finecut.runtime.mlx.cpu.kernels import (
    Array,
    build_linear_kernel,
    is_cpu_backend,
    tanh,
    to_numpy,
)
from finecut.runtime.mlx.hooks import Module, override_method_in_thread
from finecut.runtime.mlx.model_loader import load_network
from finecut.runtime.mlx.process_state import engine_state
from finecut.runtime.resources import get_memory_size
from finecut.runtime.thread_budget import parallel_map, use_deterministic_mode
from finecut.runtime.tokenization.tokenizer import load_directory_tokenizer

_FLOAT32_MEMORY_FRACTION = 0.25
"""On a CPU, weights are cached in float32 if they need at most this fraction of the memory."""
_PROBE_LOGITS = np.array([[[-50.0, 1.0, 50.0]]], np.float32)
"""Substitute logits that reveal the scale and soft cap that a network applies after its head."""


class MlxEngine:
    """An `Engine` whose `network` is a frozen mlx-lm model.

    `run_decoder` and `compute_logits` are differentiable. To read or modify an activation, such as
    the output of `embedding` or of one of the `layers`, call them inside `register_forward_hook`.
    On a CPU, activations are float32 and linear layers have no `weight`: read the weights from
    `model`.
    """

    name = "MLX"

    def __init__(self, model: Checkpoint) -> None:
        with ExitStack() as stack:
            stack.enter_context(engine_state)
            self._load_model(model)
            self._restore_state = weakref.finalize(self, stack.pop_all().close)

    def _load_model(self, model: Checkpoint) -> None:
        self.model = model
        self.tokenizer = load_directory_tokenizer(model)
        self.network, tensors = load_network(model)
        self.layers: list[Module] = list(self.network.layers)
        modules = dict(self.network.named_modules())
        self.embedding: Module = next(
            module
            for module in modules.values()
            if isinstance(module, nn.Embedding | nn.QuantizedEmbedding)
            and tensors.get(id(module)) is model.tensors.get(model.embedding or "")
        )
        head_suffixes = tuple(load_mlx_support().submodules.lm_head)
        heads = [module for name, module in modules.items() if name.endswith(head_suffixes)]
        self._head_call = (heads[0], "__call__") if heads else (self.embedding, "as_linear")

        head = self._head_call[0]
        parameter_count = sum(prod(tensor.shape) for tensor in model.tensors.values())
        cache_float32 = (
            is_cpu_backend() and 4 * parameter_count <= _FLOAT32_MEMORY_FRACTION * get_memory_size()
        )
        if tensors.get(id(head)) is not model.tensors[model.head]:
            raise build_unknown_head_error(model)
        self.head = load_lm_head(model, cache_float32)
        self._apply_head = (
            build_linear_kernel(self.head.matrix) if is_cpu_backend() else getattr(*self._head_call)
        )
        if is_cpu_backend():
            install_numpy_kernels(self.network, head, tensors, cache_float32)
        mx.clear_cache()
        self._is_head_checked = self._allows_two_passes = False

    def run_decoder(self, tokens: Array, cache: Any = None) -> Array:
        """Return the final hidden states of `[batch, length]` tokens, padded on the right."""
        head_inputs = []

        def capture_head_input(hidden: Array) -> Array:
            head_inputs.append(hidden)
            return mx.array(_PROBE_LOGITS)

        with override_method_in_thread(*self._head_call, capture_head_input):
            probe_output = self.network(tokens, cache=cache)
        if not self._is_head_checked:
            expected = self.head.apply_scale_and_softcap(_PROBE_LOGITS.copy())
            if not (head_inputs and np.allclose(to_numpy(probe_output), expected)):
                raise build_unknown_head_error(self.model)
            self._is_head_checked = True
        return head_inputs[0]

    def compute_logits(self, hidden: Array) -> Array:
        """Return the float32 logits of `hidden`. Pass only the positions that are needed."""
        logits = self._apply_head(hidden).astype(mx.float32)
        if is_cpu_backend() and self.head.bias is not None:
            logits = logits + mx.array(self.head.bias)
        if self.head.scale != 1:
            logits = logits * self.head.scale
        if softcap := self.head.softcap:
            logits = (tanh if is_cpu_backend() else mx.tanh)(logits / softcap) * softcap
        return logits

    def compute_hidden_states(self, tokens: Sequence[int]) -> Floats:
        return MlxBatch(self, 1).compute_hidden_states(0, tokens)

    def compute_hidden_states_batch(self, sequences: Sequence[Sequence[int]]) -> list[Floats]:
        is_parallel = len(sequences) > 1 and should_run_two_passes(self, max(map(len, sequences)))
        with use_deterministic_mode():
            return parallel_map(
                self.compute_hidden_states, sequences, max_workers=2 if is_parallel else 1
            )

    def supports_two_passes(self) -> bool:
        self._allows_two_passes = self._allows_two_passes or MlxBatch(self, 1).supports_two_passes()
        return self._allows_two_passes

    @contextmanager
    def open_batch(self, slot_count: int, max_length: int) -> Iterator[Batch]:
        yield MlxBatch(self, slot_count)

    def close(self) -> None:
        for name in ("network", "layers", "embedding", "_head_call", "_apply_head"):
            vars(self).pop(name, None)
        gc.collect()  # An overridden method and its module form a reference cycle.
        mx.clear_cache()
        self._restore_state()
