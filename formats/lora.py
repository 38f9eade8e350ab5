"""Merge a PEFT or mlx-lm LoRA adapter into its base model, lazily and in float32."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
lazy import regex  # The adapter supplies the patterns, and `re` has no timeout.

from finecut.formats.architectures import Dialect, find_family
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.layout.mapping import Layout, SliceResolver, layout_of, strip_wrapper_prefixes
from finecut.formats.quantization.encoding import Floats
from finecut.formats.tensors.tensor import Tensor, build_lazy_tensor

ADAPTER_CONFIG = "adapter_config.json"
_FACTOR_NAME = re.compile(r"(.*)\.lora_(embedding_)?([ab])(\.weight)?", re.I)
_UNSUPPORTED_OPTIONS = (
    "use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication",
    "target_parameters", "trainable_token_indices", "lora_bias",
)  # fmt: skip
# These modify the base weights before training, so the adapter does not determine the result.
_BASE_MODIFYING_INITIALIZERS = ("pissa", "olora", "corda", "loftq", "lora_ga")

LoraFactors = tuple[Floats, Floats]
"""Two low-rank matrices, whose product is added to a weight."""


def is_adapter(model: Checkpoint) -> bool:
    """Return whether `model` is an adapter. A full model with adapter files beside it is not."""
    if model.format == "gguf":
        return model.config.get("general.type") == "adapter"
    has_factors = any(map(_FACTOR_NAME.fullmatch, model.tensors))
    return ADAPTER_CONFIG in model.files and (has_factors or "config.json" not in model.files)


def merge_adapter(base: Checkpoint, adapter: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """Return `base` before and after the merge, with the affected tensors as float32 in both."""
    if adapter.format == "gguf":
        raise _build_unsupported_error(adapter, "an adapter in a GGUF file")
    config = adapter.read_json(ADAPTER_CONFIG)
    _reject_unsupported_variants(adapter, config)
    tensors = {
        name.removeprefix("base_model.model."): tensor for name, tensor in adapter.tensors.items()
    }
    modifies_lm_head = any(strip_wrapper_prefixes(name).startswith("lm_head.") for name in tensors)
    if base.is_tied and not base.stored_head_name and modifies_lm_head:
        base = base.with_untied_head()
    saved_tensors = _collect_saved_tensors(base, adapter, tensors)
    layout = layout_of(base) if find_family(base) else None
    updates: dict[str, list[LoraFactors]] = {}
    for module, factors in _iter_scaled_factors(adapter, tensors, config):
        for name, raw_factors in _map_factors_to_tensors(base, layout, adapter, module, factors):
            updates.setdefault(name, []).append(raw_factors)
    before = {name: _add_updates(base.tensors[name], []) for name in (*updates, *saved_tensors)}
    after = {
        name: _add_updates(saved_tensors.get(name, base.tensors[name]), updates.get(name, []))
        for name in before
    }
    return base.with_tensors(before), replace(base.with_tensors(after), name=adapter.name)


def _reject_unsupported_variants(adapter: Checkpoint, config: Mapping[str, Any]) -> None:
    adapter_type = str(config.get("peft_type") or config.get("fine_tune_type") or "lora").lower()
    if adapter_type == "dora" or config.get("use_dora"):
        raise _build_unsupported_error(adapter, "a DoRA adapter")
    if adapter_type != "lora":
        raise _build_unsupported_error(adapter, f"an adapter of type {adapter_type.upper()}")
    if option := next((key for key in _UNSUPPORTED_OPTIONS if config.get(key)), None):
        raise _build_unsupported_error(adapter, f"a LoRA adapter with {option}")
    initializer = str(config.get("init_lora_weights")).lower()
    if initializer.startswith(_BASE_MODIFYING_INITIALIZERS):
        raise _build_unsupported_error(
            adapter, f"a LoRA adapter with init_lora_weights={initializer}"
        )


def _build_unsupported_error(adapter: Checkpoint, description: str) -> FinecutError:
    return FinecutError(
        f"{adapter.path} is {description}, which finecut cannot merge. "
        "Merge it with the tool that created it, and compare the result."
    )


def _build_mismatch_error(base: Checkpoint, adapter: Checkpoint, name: str) -> FinecutError:
    return FinecutError(
        f"{adapter.path} contains {name}, which matches no weight of {base.path}. "
        "Pass the adapter's own base model, in safetensors, as the original."
    )


def _collect_saved_tensors(
    base: Checkpoint, adapter: Checkpoint, tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return the adapter's full tensors, such as biases and `modules_to_save`, by base name."""
    base_names = {strip_wrapper_prefixes(name): name for name in base.tensors}
    saved_tensors = {}
    for name, tensor in tensors.items():
        if not _FACTOR_NAME.fullmatch(name):
            base_name = base_names.get(
                re.sub(r"\.(base_layer|modules_to_save)\b", "", strip_wrapper_prefixes(name))
            )
            if base_name is None or base.tensors[base_name].shape != tensor.shape:
                raise _build_mismatch_error(base, adapter, name)
            saved_tensors[base_name] = tensor
    return saved_tensors


def _iter_scaled_factors(
    adapter: Checkpoint, tensors: Mapping[str, Tensor], config: Mapping[str, Any]
) -> Iterator[tuple[str, LoraFactors]]:
    """Yield each module's factors, scaled and oriented so that their product is its update."""
    modules: dict[tuple[str, bool], dict[str, Floats]] = {}
    for name, tensor in tensors.items():
        if match := _FACTOR_NAME.fullmatch(name):
            if len(tensor.shape) != 2:
                raise _build_unsupported_error(
                    adapter, f"a LoRA adapter of stacked experts ({name})"
                )
            modules.setdefault((match[1], bool(match[2])), {})[match[3]] = tensor.decode()
    for (module, is_embedding), matrices in modules.items():
        try:
            if "A" in matrices:  # PEFT has lora_A and lora_B; mlx-lm has lora_a and lora_b.
                left, right = matrices["B"], matrices["A"]
                scale, is_transposed = _compute_peft_scale(module, len(right), config), is_embedding
            else:
                left, right = matrices["b"].T, matrices["a"].T
                scale = float(config.get("lora_parameters", {}).get("scale", 20.0))
                is_transposed = module.endswith(("embed_tokens", "wte", "embed_in"))
            if left.shape[1] != len(right):
                raise ValueError("the factors differ in rank")
        except (
            KeyError,
            TypeError,
            ValueError,
            AttributeError,
            ArithmeticError,
            re.error,
        ) as error:
            raise FinecutError(
                f"{adapter.path} has no usable factors and scale for {module} "
                f"({type(error).__name__}: {error}). Download the adapter again."
            ) from None
        left = left * np.float32(scale)
        yield module, (right.T, left.T) if is_transposed else (left, right)


def _compute_peft_scale(module: str, rank: int, config: Mapping[str, Any]) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    try:
        alphas = [
            alpha
            for pattern, alpha in patterns
            if regex.match(rf"(.*\.)?({pattern})$", module, timeout=1)
        ]
    except (regex.error, TimeoutError) as error:
        raise ValueError(f"alpha_pattern: {error}") from None
    alpha = float(alphas[0] if alphas else config.get("lora_alpha", 8))
    return alpha / float(rank**0.5 if config.get("use_rslora") else rank)


def _map_factors_to_tensors(
    base: Checkpoint, layout: Layout | None, adapter: Checkpoint, module: str, factors: LoraFactors
) -> Iterator[tuple[str, LoraFactors]]:
    """Yield each base tensor that contains part of `module`, with `factors` in its raw layout."""
    (left, right), name = factors, f"{module}.weight"
    if layout is None:
        bare_name = strip_wrapper_prefixes(name)
        base_name = next(
            (key for key in base.tensors if strip_wrapper_prefixes(key) == bare_name), None
        )
        if base_name is None or base.tensors[base_name].shape != (len(left), right.shape[1]):
            raise _build_mismatch_error(base, adapter, module)
        yield base_name, factors
        return
    # An adapter's factors are never transposed, which is mlx-lm's convention where dialects differ.
    dialect: Dialect = "mlx" if layout.family.mlx_marker else "transformers"
    left_tensor = build_lazy_tensor(left.shape, lambda start, stop: left[start:stop])
    resolver = SliceResolver(layout.family, layout.dimensions, dialect)
    module_slices = resolver.resolve_slices(name, left_tensor)
    for weight, module_slice in module_slices.items():
        if weight not in layout or layout[weight].shape != (module_slice.shape[0], right.shape[1]):
            raise _build_mismatch_error(base, adapter, module)
        base_slice = layout[weight]
        tensor = base.tensors[base_slice.tensor]
        row_count = tensor.shape[-1] if base_slice.transposed else tensor.rows
        raw_left = np.zeros((row_count, len(right)), np.float32)
        row_indices = base_slice.map_row_indices(np.arange(module_slice.shape[0]))
        raw_left[row_indices] = module_slice.read(left_tensor)
        raw_right = np.empty_like(right)
        raw_right[:, base_slice.map_column_indices(np.arange(right.shape[1]))] = right
        if base_slice.transposed:
            yield base_slice.tensor, (raw_right.T, raw_left.T)
        else:
            yield base_slice.tensor, (raw_left, raw_right)
    if not module_slices:
        raise _build_mismatch_error(base, adapter, module)


def _add_updates(tensor: Tensor, updates: list[LoraFactors]) -> Tensor:
    """Return a lazy float32 tensor: `tensor` plus the product of each pair of factors."""

    def compute_rows(start: int, stop: int) -> Floats:
        values = tensor.decode(start, stop)
        for left, right in updates:
            values += left[start:stop] @ right
        return values

    return build_lazy_tensor(tensor.shape, compute_rows)
