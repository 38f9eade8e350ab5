"""The tensors that llama.cpp's converter computes from the RoPE values in config.json."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finecut.formats.architectures import get_text_config_value
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.tensors.tensor import Tensor

_CONFIG_PREFIXES = ("rope_parameters.full_attention.", "rope_parameters.", "rope_scaling.", "")
"""The sections in which versions of transformers store RoPE values, in order of precedence."""


@dataclass(frozen=True, eq=False)
class RopeTable:
    """The expected scaling factor of each RoPE frequency."""

    factors: NDArray[np.float64]

    def matches(self, tensor: Tensor) -> bool:
        """Return whether `tensor` equals the factors, up to the converter's float32 rounding."""
        if tensor.shape != self.factors.shape:
            return False
        return bool(np.allclose(tensor.decode().reshape(-1), self.factors, rtol=1e-4, atol=0))


def compute_rope_tables(model: Checkpoint) -> dict[str, RopeTable]:
    """Return the RoPE tensors expected in a GGUF of the safetensors `model`, by name."""
    if model.format == "gguf":
        return {}
    try:
        if _get_rope_value(model, "rope_type", "type") == "llama3":
            return {"rope_freqs.weight": RopeTable(_compute_llama3_factors(model))}
        return {
            f"rope_factors_{kind}.weight": RopeTable(np.array(factors, np.float64))
            for kind in ("long", "short")
            if (factors := _get_rope_value(model, f"{kind}_factor"))
        }
    except TypeError, ValueError, ArithmeticError:  # The GGUF's tensor is then unexplained.
        return {}


def _get_rope_value(model: Checkpoint, *keys: str) -> Any:
    paths = (prefix + key for prefix in _CONFIG_PREFIXES for key in keys)
    return get_text_config_value(model, *paths)


def _compute_llama3_factors(model: Checkpoint) -> NDArray[np.float64]:
    """Scale low frequencies by `factor`, keep high ones, and interpolate those in between."""
    head_dim = get_text_config_value(model, "head_dim") or (
        get_text_config_value(model, "hidden_size")
        // get_text_config_value(model, "num_attention_heads")
    )
    defaults = {"rope_theta": 1e4, "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    theta, factor, low, high = (
        float(_get_rope_value(model, key) or default) for key, default in defaults.items()
    )
    context_length = float(_get_rope_value(model, "original_max_position_embeddings") or 8192)
    with np.errstate(all="ignore"):
        exponents = np.arange(0, min(head_dim, 1 << 16), 2) / head_dim
        rotations = context_length / (2 * np.pi * theta**exponents)
        blend = np.clip((rotations - low) / (high - low), 0, 1) if high != low else rotations > high
        return np.asarray(1 / ((1 - blend) / factor + blend))
