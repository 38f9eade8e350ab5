"""Tiny seeded models with a tied LM head, built and saved by transformers itself."""

import json
import shutil
from copy import deepcopy
from dataclasses import dataclass, field

lazy import torch
lazy from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support import tiny

# No padding rows: for Gemma, the converter drops them from the matrix but not the token list.
VOCAB_SIZE = tiny.build_tokenizer().get_vocab_size()
ALL_RUNTIMES = ("transformers", "mlx-lm", "llama.cpp")


@dataclass(frozen=True)
class TiedFamily:
    config: dict
    """The arguments of the config class; for a wrapper, those of its `text_config`."""
    runtimes: tuple[str, ...] = ALL_RUNTIMES
    """The runtimes that load the unedited model."""
    can_untie: bool = True
    wrapper: dict | None = None
    """The other arguments of a multimodal wrapper's config class."""
    legacy_keys: dict = field(default_factory=dict)
    """Keys of published configs that mlx-lm or the converter reads and transformers 5 omits."""
    converter_options: tuple[str, ...] = ()


_BASE = {
    "vocab_size": VOCAB_SIZE, "hidden_size": 64, "num_hidden_layers": 2, "bos_token_id": 0,
    "eos_token_id": 2, "pad_token_id": 1, "tie_word_embeddings": True,
}  # fmt: skip
_HEADS = _BASE | {"num_attention_heads": 4}
_MLP = _HEADS | {"intermediate_size": 128, "max_position_embeddings": 1024}
_LLAMA = _MLP | {"num_key_value_heads": 2, "head_dim": 16}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 512}
_GEMMA3 = _LLAMA | _ALTERNATING | {"query_pre_attn_scalar": 16, "sliding_window_pattern": 2}
_GEMMA4 = _LLAMA | _ALTERNATING | {
    "global_head_dim": 32, "hidden_size_per_layer_input": 32, "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": VOCAB_SIZE, "num_kv_shared_layers": 0,
}  # fmt: skip
_MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]}
_QWEN3_5 = _LLAMA | {
    "layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": _MROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}  # fmt: skip
_VISION = {"vision_config": {
    "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
}}  # fmt: skip
_QWEN_VISION = {"vision_config": {
    "depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64,
    "deepstack_visual_indexes": [],
}}  # fmt: skip
_ROPE = {"rope_theta": 10000.0}
_GLOBAL_HEAD = {"global_head_dim": 32}
_WITHOUT_MLX = ("transformers", "llama.cpp")

TIED_FAMILIES = {
    "llama": TiedFamily(_LLAMA),
    "qwen2": TiedFamily(_LLAMA),
    "qwen3": TiedFamily(_LLAMA, legacy_keys=_ROPE),
    "smollm3": TiedFamily(_LLAMA),
    # llama.cpp looks up Phi's special tokens in a model whose name contains "phi3".
    "phi3": TiedFamily(
        _LLAMA | {"original_max_position_embeddings": 1024}, converter_options=("--model-name", "x")
    ),
    "granite": TiedFamily(_LLAMA, legacy_keys=_ROPE),
    "starcoder2": TiedFamily(_LLAMA),
    "gemma3_text": TiedFamily(_GEMMA3),
    "gemma4_text": TiedFamily(_GEMMA4, legacy_keys=_GLOBAL_HEAD),
    "ernie4_5": TiedFamily(_LLAMA, ("transformers", "mlx-lm"), legacy_keys=_ROPE),
    "gpt_bigcode": TiedFamily(_HEADS | {"n_inner": 256}),
    "mamba": TiedFamily(_BASE, ("transformers", "mlx-lm")),
    "bloom": TiedFamily(_HEADS, _WITHOUT_MLX),
    "falcon": TiedFamily(_HEADS | {"num_kv_heads": 1}, _WITHOUT_MLX),
    "gpt_neox": TiedFamily(_MLP, ("transformers",)),
    "opt": TiedFamily(_HEADS | {"ffn_dim": 128}, ("transformers",)),
    "gemma3": TiedFamily(_GEMMA3, wrapper=_VISION | {"vocab_size": VOCAB_SIZE}),
    "mistral3": TiedFamily(_LLAMA | {"model_type": "mistral"}, wrapper=_VISION),
    "qwen3_5": TiedFamily(_QWEN3_5, wrapper=_QWEN_VISION, converter_options=("--no-mtp",)),
    "qwen3_vl": TiedFamily(
        _LLAMA | {"rope_parameters": _MROPE}, wrapper=_QWEN_VISION, legacy_keys=_ROPE
    ),
    "smolvlm": TiedFamily(
        _LLAMA | {"model_type": "llama", "architectures": ["VLlama3ForCausalLM"]},
        _WITHOUT_MLX, wrapper=_VISION,
    ),
    "gemma4": TiedFamily(
        _GEMMA4, can_untie=False, wrapper={"vocab_size": VOCAB_SIZE}, legacy_keys=_GLOBAL_HEAD
    ),
    "gemma": TiedFamily(_LLAMA, can_untie=False),
    "gemma2": TiedFamily(_GEMMA3, can_untie=False),
    "cohere": TiedFamily(_LLAMA, can_untie=False, legacy_keys={"model_max_length": 1024}),
    "gpt2": TiedFamily(_HEADS, _WITHOUT_MLX, can_untie=False, legacy_keys={"n_ctx": 1024}),
    "olmo": TiedFamily(_LLAMA, _WITHOUT_MLX, can_untie=False),
    "mpt": TiedFamily(_HEADS, ("transformers",), can_untie=False),
    "biogpt": TiedFamily(_MLP, ("transformers",), can_untie=False),
}  # fmt: skip


def get_auto_class(model_type):
    is_wrapper = TIED_FAMILIES[model_type].wrapper is not None
    return AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM


def save_tied_model(directory, model_type, tokenizer_directory):
    family = deepcopy(TIED_FAMILIES[model_type])
    arguments = family.config
    if family.wrapper is not None:
        arguments = family.wrapper | {"text_config": arguments, "tie_word_embeddings": True}
    torch.manual_seed(0)
    model = get_auto_class(model_type).from_config(AutoConfig.for_model(model_type, **arguments))
    model.save_pretrained(directory)
    config = json.loads((directory / "config.json").read_text())
    config.get("text_config", config).update(family.legacy_keys)
    tiny.write_json(directory / "config.json", config)
    for path in tokenizer_directory.glob("tokenizer*"):
        shutil.copy(path, directory)
    return directory
