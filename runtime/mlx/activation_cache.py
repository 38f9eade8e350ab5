"""Run a model layer by layer over a few sequences, then rerun it from any layer with hooks.

Two things make a run cheap. Sequences share the computation on their common prefixes: everything
but attention itself is computed once for each node of their prefix tree. And a rerun with hooks in
one layer starts from the cached input of that layer.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from finecut.formats.architectures import load_mlx_support
from finecut.formats.quantization.encoding import Floats
from finecut.formats.tensors.raw_array import Indices
from finecut.runtime.mlx.cpu.kernels import Array, disable_gradients, to_numpy
from finecut.runtime.mlx.engine import MlxEngine
from finecut.runtime.mlx.hooks import (
    ArrayTransform,
    Module,
    override_method_in_thread,
    register_forward_hook,
)

HookPoint = Literal["head", "neuron", "attention", "mlp", "layer"]
"""The activations of the heads or the neurons, or the output of a sublayer or of the layer."""
LayerHooks = Mapping[HookPoint, ArrayTransform]
"""Each hook receives a `[1, nodes, features]` array."""


class ActivationCache:
    """The input of each layer, from a run of the unmodified model over some sequences."""

    def __init__(self, engine: MlxEngine, sequences: Sequence[Sequence[int]]) -> None:
        self.engine = engine
        self.paths, leaf_indices = _build_prefix_tree(sequences)
        """For each sequence, the prefix tree node of each of its tokens."""
        nodes = np.full((len(leaf_indices), len(sequences[leaf_indices[0]])), -1)
        tokens = np.zeros_like(nodes)
        for row, index in enumerate(leaf_indices):
            nodes[row, : len(sequences[index])] = self.paths[index]
            tokens[row, : len(sequences[index])] = sequences[index]
        unique_nodes, first_positions = np.unique(nodes, return_index=True)
        self._node_by_position = mx.array(nodes.clip(0))
        self._position_by_node = mx.array(first_positions[unique_nodes >= 0])
        suffixes = tuple(load_mlx_support().submodules.final_norm)
        self._final_norm = next(
            module for name, module in engine.network.named_modules() if name.endswith(suffixes)
        )
        self.states = [self._pack_nodes(self._embed_tokens(mx.array(tokens)))]
        """The input of each layer, followed by the output of the last layer."""
        with disable_gradients():
            for layer in range(len(engine.layers)):
                self.states.append(self._run_layer(layer, self.states[-1], {}))
                mx.eval(self.states[-1])

    def run_with_hooks(self, layer: int, hooks: LayerHooks) -> Array:
        """Return the last layer's output, with `hooks` applied in `layer`."""
        with disable_gradients():
            if hooks.keys() == {"layer"}:
                state = hooks["layer"](self.states[layer + 1])
            else:
                state = self._run_layer(layer, self.states[layer], hooks)
            for later_layer in range(layer + 1, len(self.engine.layers)):
                state = self._run_layer(later_layer, state, {})
        return state

    def compute_activations(self, layer: int, point: HookPoint) -> Floats:
        """Return the `[nodes, features]` activations at `point` of `layer`."""
        activations: dict[HookPoint, Array] = {}
        record_activation = partial(activations.setdefault, point)
        with disable_gradients():
            self._run_layer(layer, self.states[layer], {point: record_activation})
        return to_numpy(activations[point][0])

    def compute_logits(self, state: Array, nodes: Indices) -> Array:
        """Return the logits at `nodes`, given the last layer's output `state`."""
        return self.engine.compute_logits(self._final_norm(state[0][mx.array(nodes)]))

    def backward(
        self,
        gradient: Array,
        points: Sequence[HookPoint],
        count_features: Callable[[int, HookPoint], int],
        lowest_layer: int,
    ) -> Iterator[tuple[int, HookPoint, Floats, Floats]]:
        """Backpropagate `gradient` from the last layer's output down to `lowest_layer`.

        Each layer is recomputed, so only one layer's graph is in memory at a time.

        Yields:
            A layer index, one of `points`, the activations there, and their gradient.
        """
        for layer in reversed(range(lowest_layer, len(self.engine.layers))):
            activations: dict[HookPoint, Array] = {}
            state = self.states[layer]
            zeros = [mx.zeros((*state.shape[:2], count_features(layer, point))) for point in points]
            run_layer = partial(self._run_with_offsets, layer, points, activations)
            _, (gradient, *point_gradients) = mx.vjp(run_layer, [state, *zeros], [gradient])
            mx.eval(gradient, point_gradients)
            for point, point_gradient in zip(points, point_gradients, strict=True):
                yield layer, point, to_numpy(activations[point][0]), to_numpy(point_gradient[0])

    def _run_with_offsets(
        self,
        layer: int,
        points: Sequence[HookPoint],
        activations: dict[HookPoint, Array],
        state: Array,
        *offsets: Array,
    ) -> Array:
        """Run `layer`. At each of `points`, record the activations and add an offset to them."""

        def add_offset(point: HookPoint, offset: Array, values: Array) -> Array:
            return activations.setdefault(point, values) + offset.astype(values.dtype)

        hooks = {
            point: partial(add_offset, point, offset)
            for point, offset in zip(points, offsets, strict=True)
        }
        return self._run_layer(layer, state, hooks)

    def _embed_tokens(self, tokens: Array) -> Array:
        """Return the first layer's input, and record each layer's other arguments (its mask)."""
        calls: list[tuple[Array, tuple[Any, ...], dict[str, Any]]] = []

        def record_call(state: Array, *args: Any, **kwargs: Any) -> Array:
            calls.append((state, args, kwargs))
            return state

        with ExitStack() as stack, disable_gradients():
            for layer in self.engine.layers:
                stack.enter_context(override_method_in_thread(layer, "__call__", record_call))
            self.engine.run_decoder(tokens)
        self._layer_arguments = [call[1:] for call in calls]
        return calls[0][0]

    def _pack_nodes(self, by_sequence: Array) -> Array:
        return by_sequence.reshape(-1, by_sequence.shape[-1])[self._position_by_node][None]

    def _unpack_nodes(self, by_node: Array) -> Array:
        return by_node[0][self._node_by_position]

    def _run_layer(self, layer_index: int, state: Array, hooks: LayerHooks) -> Array:
        layer, names = self.engine.layers[layer_index], load_mlx_support().submodules
        args, kwargs = self._layer_arguments[layer_index]
        attention = _get_submodule(layer, names.attention)
        attention.train()  # Metal's kernel for linear attention has no gradient.
        pack, unpack = self._pack_nodes, self._unpack_nodes
        with ExitStack() as stack:
            # Hooks that are registered first run innermost, so these receive packed nodes.
            for point in hooks.keys() & {"head", "neuron"}:
                sublayer = attention if point == "head" else _get_submodule(layer, names.mlp)
                projection = _get_submodule(sublayer, names.output_projection)
                stack.enter_context(register_forward_hook(projection, before=hooks[point]))
            for module in attention.modules():
                if isinstance(module, nn.Linear | nn.QuantizedLinear):
                    stack.enter_context(register_forward_hook(module, before=pack, after=unpack))
            stack.enter_context(register_forward_hook(attention, before=unpack, after=pack))
            for point in hooks.keys() - {"head", "neuron"}:
                module = _get_output_module(layer, point)
                stack.enter_context(register_forward_hook(module, after=hooks[point]))
            return layer(state, *args, **kwargs)


def _get_submodule(module: Module, names: Sequence[str]) -> Module:
    return next(module[name] for name in names if name in module)


def _get_output_module(layer: Module, point: HookPoint) -> Module:
    """Return the module whose output enters the residual stream. In Gemma that is a norm."""
    if point == "layer":
        return layer
    names, is_attention = load_mlx_support().submodules, point == "attention"
    if names.mlp_output_norm in layer:
        return layer[names.attention_output_norm if is_attention else names.mlp_output_norm]
    return _get_submodule(layer, names.attention if is_attention else names.mlp)


def _build_prefix_tree(sequences: Sequence[Sequence[int]]) -> tuple[list[Indices], list[int]]:
    """Return each sequence's nodes, and the indices of the leaf sequences, longest first.

    A leaf sequence is not a prefix of another one.
    """
    children: dict[tuple[int, int], int] = {}
    paths, leaf_indices = {}, []
    for index in sorted(range(len(sequences)), key=lambda index: -len(sequences[index])):
        previous_node_count, node, path = len(children), -1, []
        for token in sequences[index]:
            path.append(node := children.setdefault((node, token), len(children)))
        paths[index] = np.array(path)
        if len(children) > previous_node_count:
            leaf_indices.append(index)
    return [paths[index] for index in range(len(sequences))], leaf_indices
