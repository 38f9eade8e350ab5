"""Build one of mlx-lm's networks from a checkpoint."""

import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from finecut.formats.architectures import load_mlx_support
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.tensors.raw_array import MappedArray
from finecut.formats.tensors.tensor import Tensor
from finecut.runtime.mlx.cpu import kernels, norms
from finecut.runtime.mlx.cpu.kernels import Array, is_cpu_backend
from finecut.runtime.mlx.cpu.linear_attention import gated_delta_update
from finecut.runtime.mlx.hooks import Module
from finecut.runtime.mlx.kv_cache import scaled_dot_product_attention
from finecut.runtime.mlx.process_state import preserve_random_state

# mlx-lm's modules are imported under a private package name. finecut's kernels then patch nothing
# in the caller's mlx-lm, and its `__init__`, which imports transformers (seconds), never runs.
_PACKAGE = "_finecut_mlx_lm"


def import_model_module(model: Checkpoint) -> ModuleType:
    """Import mlx-lm's module for this architecture. Code in the model's directory never runs."""
    if _PACKAGE not in sys.modules:
        spec = find_spec("mlx_lm")
        assert spec is not None and spec.submodule_search_locations
        sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
        sys.modules[_PACKAGE].__path__ = list(spec.submodule_search_locations)
    model_type = str(model.config.get("model_type"))
    name = f"{_PACKAGE}.models.{load_mlx_support().module_aliases.get(model_type, model_type)}"
    if not (
        model_type.isidentifier() and find_spec(name) and hasattr(import_module(name), "Model")
    ):
        raise FinecutError(
            f"{model.name} has the architecture {model_type!r}, which mlx-lm cannot run. "
            "Convert it to GGUF if llama.cpp supports it."
        )
    return import_module(name)


@preserve_random_state()
def load_network(model: Checkpoint) -> tuple[Module, dict[int, Tensor]]:
    """Build the frozen network, whose weights are read lazily.

    Returns:
        The network, and the checkpoint's tensor for each module whose weight mlx-lm loads
        unmodified, keyed by the module's `id`.
    """
    model_module = import_model_module(model)
    _install_kernels()
    config = model.read_json("config.json")
    if "quantization_config" in config and "quantization" not in config:
        raise FinecutError(
            f"{model.name} is quantized in a scheme that finecut cannot run. "
            "Use a float, MLX-quantized or GGUF copy."
        )
    try:
        config = _build_config(model)
        network = model_module.Model(model_module.ModelArgs.from_dict(config))
        arrays = _load_arrays(model)
        prefix = load_mlx_support().stripped_prefixes.get(model.architecture, "")
        weights = {name.removeprefix(prefix): array for name, array in arrays.items()}
        if hasattr(network, "sanitize"):
            weights = network.sanitize(weights)
        if quantization := config.get("quantization"):
            predicate = partial(_infer_quantization, weights, quantization)
            nn.quantize(network, class_predicate=predicate)
        network.load_weights(list(weights.items()))
        tensors = {id(arrays[name]): tensor for name, tensor in model.tensors.items()}
        modules = [module for module in network.modules() if id(module.get("weight")) in tensors]
        for module in (module for module in modules if hasattr(module, "bits")):
            if module.bits != getattr(tensors[id(module["weight"])].encoding, "bits", None):
                raise ValueError("its weights have another group size than its config gives")
    except Exception as error:  # mlx-lm validates no config value, so any exception is possible.
        raise FinecutError(
            f"MLX cannot load {model.name}: {' '.join(str(error).split())[:300].rstrip('.')}. "
            "Check that its config.json matches its weights."
        ) from None
    network.eval()
    network.freeze()
    return network, {id(module): tensors[id(module["weight"])] for module in modules}


def _build_config(model: Checkpoint) -> dict[str, Any]:
    """Return config.json, with each value also under the keys that mlx-lm reads."""
    config = model.read_json("config.json")
    for section in (config, config.get("text_config") or {}):
        # With its default, mlx-lm would discard an LM head that the checkpoint contains.
        section["tie_word_embeddings"] = model.head == model.embedding
        section.setdefault("n_ctx", section.get("n_positions"))
        if "num_local_experts" in section:
            section.setdefault("num_experts", section["num_local_experts"])
        # Most of its models ignore transformers 5's `rope_parameters`, and would use defaults.
        rope = section.get("rope_parameters") or {}
        if local_rope := rope.get("sliding_attention"):
            section.setdefault("rope_local_base_freq", local_rope.get("rope_theta"))
        rope = rope.get("full_attention", rope)
        if "rope_theta" in rope:
            section.setdefault("rope_theta", rope["rope_theta"])
            section.setdefault("rotary_emb_base", rope["rope_theta"])
        if "partial_rotary_factor" in rope:
            section.setdefault("partial_rotary_factor", rope["partial_rotary_factor"])
            section.setdefault("rotary_pct", rope["partial_rotary_factor"])
        if rope.get("rope_type", "default") != "default":
            section.setdefault("rope_scaling", {"type": rope["rope_type"], **rope})
    return config


def _load_arrays(model: Checkpoint) -> dict[str, Array]:
    """Load only the checkpoint's shards. mlx-lm would also load stray files in the directory."""
    paths = {part.path for part in model.get_raw_arrays().values() if isinstance(part, MappedArray)}
    return {name: array for path in paths for name, array in mx.load(str(path)).items()}


def _infer_quantization(
    weights: dict[str, Array], quantization: Any, path: str, module: Module
) -> Any:
    """Infer a module's bits and group size from its tensor shapes. False if it is unquantized."""
    if f"{path}.scales" not in weights:
        return False
    scales, column_count = weights[f"{path}.scales"], module.weight.shape[-1]
    parameters = {
        "group_size": column_count // scales.shape[-1],
        "bits": weights[f"{path}.weight"].shape[-1] * 32 // column_count,
        "mode": quantization.get("mode", "affine") if scales.dtype == mx.uint8 else "affine",
    }
    return parameters | (quantization.get(path) or {})


def _install_kernels() -> None:
    """Patch the globals of the mlx-lm modules that are imported under `_PACKAGE`."""
    replacements: dict[str, Any] = {"scaled_dot_product_attention": scaled_dot_product_attention}
    if is_cpu_backend():
        replacements |= {
            "swiglu": kernels.swiglu,
            "mx": _overlay_module(
                mx,
                sigmoid=kernels.sigmoid,
                tanh=kernels.tanh,
                fast=_overlay_module(mx.fast, rms_norm=norms.rms_norm, rope=norms.rope),
            ),
            "nn": _overlay_module(
                nn, gelu_approx=kernels.gelu_approx, silu=lambda x: x * kernels.sigmoid(x)
            ),
        }
    gated_delta_modules = load_mlx_support().gated_delta_modules
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{_PACKAGE}.models."):
            for key in replacements.keys() & vars(module).keys():
                vars(module)[key] = replacements[key]
            if is_cpu_backend() and name.rpartition(".")[2] in gated_delta_modules:
                vars(module)["gated_delta_update"] = gated_delta_update


def _overlay_module(module: ModuleType, **overrides: Any) -> SimpleNamespace:
    return SimpleNamespace(**vars(module) | overrides)
