"""Decode a batch of sequences on MLX, with each batch slot independent of the others."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

import mlx.core as mx
import numpy as np

from finecut.formats.architectures import check_layer_index, load_mlx_support
from finecut.formats.quantization.encoding import Floats
from finecut.runtime.engine import ForwardHook, StepOutput
from finecut.runtime.mlx.cpu.kernels import Array, disable_gradients, is_cpu_backend, to_numpy
from finecut.runtime.mlx.cpu.linear_attention import BatchRecurrentState, RecurrentState
from finecut.runtime.mlx.hooks import override_method_in_thread, register_forward_hook
from finecut.runtime.mlx.kv_cache import BatchKvCache, SequenceKvCache, compute_softcapped_attention
lazy from finecut.runtime.mlx.engine import MlxEngine

_PREFILL_CHUNK_SIZE = 512


class MlxBatch:
    """The `Batch` of an `MlxEngine`."""

    def __init__(self, engine: MlxEngine, slot_count: int) -> None:
        self._engine = engine
        self._slot_count = slot_count
        model_type, support = engine.model.architecture, load_mlx_support()
        self._is_softcapped = model_type in support.softcapped_attention and is_cpu_backend()
        self._is_batched = model_type in support.batched_decoding or self._is_softcapped
        models_package = type(engine.network).__module__.rpartition(".")[0]
        self._cache_module = import_module(".cache", models_package)
        self._caches: dict[int, list[Any]] = {}
        self._lengths: dict[int, int] = {}
        self._hooks: dict[int, Mapping[int, ForwardHook]] = {}

    def supports_two_passes(self) -> bool:
        # An architecture without batched decoding may keep state in its layers.
        if is_supported := self._is_batched and is_cpu_backend():
            # Only the thread that loaded the model can evaluate the arrays that are still lazy.
            self.compute_hidden_states(0, [0])
        return is_supported

    def compute_hidden_states(self, slot: int, tokens: Sequence[int]) -> Floats:
        """Reset `slot`, prefill it with `tokens`, and return their hidden states."""
        self._lengths[slot] = 0
        caches = self._cache_module.make_prompt_cache(self._engine.network)
        self._caches[slot] = list(map(_replace_cache, caches)) if self._is_batched else caches
        starts = range(0, len(tokens), _PREFILL_CHUNK_SIZE)
        chunks = (list(tokens[start : start + _PREFILL_CHUNK_SIZE]) for start in starts)
        return np.concatenate([to_numpy(self._run_network([slot], [chunk])[0]) for chunk in chunks])

    def start(
        self, slot: int, tokens: Sequence[int], hooks: Mapping[int, ForwardHook]
    ) -> StepOutput:
        for layer in hooks:
            check_layer_index(self._engine.model, layer, len(self._engine.layers))
        self._hooks[slot] = hooks
        return self._compute_outputs(mx.array(self.compute_hidden_states(slot, tokens)[-1:]))[0]

    def step(self, tokens: Mapping[int, int]) -> dict[int, StepOutput]:
        if not self._is_batched:
            states = {slot: self._run_network([slot], [[token]]) for slot, token in tokens.items()}
            return {slot: self._compute_outputs(hidden[0])[0] for slot, hidden in states.items()}
        all_slots = range(self._slot_count)
        slots = [slot if slot in tokens else None for slot in all_slots]
        hidden = self._run_network(slots, [[tokens.get(slot, 0)] for slot in all_slots])
        outputs = self._compute_outputs(hidden[:, 0])
        return {slot: outputs[slot] for slot in tokens}

    def trim(self, slot: int, length: int) -> bool:
        if not all(isinstance(cache, SequenceKvCache) for cache in self._caches[slot]):
            return False
        self._lengths[slot] = length
        for cache in self._caches[slot]:
            cache.length = length
        return True

    def _compute_outputs(self, hidden: Array) -> list[StepOutput]:
        states = np.array(to_numpy(hidden))
        logits = (
            self._engine.head(states)
            if is_cpu_backend()
            else to_numpy(self._engine.compute_logits(hidden))
        )
        return list(zip(states, np.ascontiguousarray(logits), strict=True))

    def _run_network(self, slots: list[int | None], tokens: list[list[int]]) -> Array:
        """Run one forward pass. Row i of `tokens` belongs to `slots[i]`; None marks an idle row."""
        active_slots = [slot for slot in slots if slot is not None]
        caches_by_layer = [
            [None if slot is None else self._caches[slot][layer] for slot in slots]
            for layer in range(len(self._caches[active_slots[0]]))
        ]
        merged_caches = list(map(_merge_caches, caches_by_layer))
        with ExitStack() as stack:
            stack.enter_context(disable_gradients())
            for module in (layer.self_attn for layer in self._engine.layers if self._is_softcapped):
                attention = partial(compute_softcapped_attention, module)
                stack.enter_context(override_method_in_thread(module, "__call__", attention))
            for layer in {layer for slot in active_slots for layer in self._hooks.get(slot, ())}:
                hook = partial(self._apply_hooks, slots, layer)
                stack.enter_context(register_forward_hook(self._engine.layers[layer], after=hook))
            hidden = self._engine.run_decoder(mx.array(tokens), merged_caches)
        for merged_cache, slot_caches in zip(merged_caches, caches_by_layer, strict=True):
            if not isinstance(merged_cache, BatchKvCache | BatchRecurrentState):
                mx.eval(merged_cache.state)
                for row, cache in enumerate(slot_caches):
                    if cache is not None and cache is not merged_cache:
                        cache.cache = merged_cache.extract(row).cache
                        mx.eval(cache.cache)  # The next step may run on another thread.
        for slot in active_slots:
            self._lengths[slot] += len(tokens[0])
        return hidden

    def _apply_hooks(self, slots: list[int | None], layer: int, output: Array) -> Array:
        """Pass each row of a layer's `output` through the forward hook of its slot."""
        rows = np.array(to_numpy(output))
        for row, slot in enumerate(slots):
            if slot is not None and layer in self._hooks[slot]:
                replacement = self._hooks[slot][layer](rows[row].copy(), self._lengths[slot])
                if replacement is not None:
                    rows[row] = replacement
        return mx.array(rows).astype(output.dtype)


def _replace_cache(mlx_lm_cache: Any) -> Any:
    """Return the cache that batched decoding uses instead of one of mlx-lm's."""
    if hasattr(mlx_lm_cache, "update_and_fetch"):
        return SequenceKvCache()
    return RecurrentState() if is_cpu_backend() else mlx_lm_cache


def _merge_caches(slot_caches: list[Any]) -> Any:
    """Merge one layer's per-slot caches into the single cache that the network expects."""
    first_cache = next(cache for cache in slot_caches if cache is not None)
    if isinstance(first_cache, SequenceKvCache):
        return BatchKvCache(slot_caches)
    if isinstance(first_cache, RecurrentState):
        return BatchRecurrentState(slot_caches)
    if len(slot_caches) == 1:
        return first_cache
    empty_cache = type(first_cache)(len(first_cache.cache))
    return first_cache.merge([empty_cache if cache is None else cache for cache in slot_caches])
