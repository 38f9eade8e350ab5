"""A tiny seeded model of every family, as transformers, llama.cpp and mlx-lm store it.

This module is independent of finecut's architecture table. Only `convert_to_gguf` needs torch.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np

from tests.support import tiny

LAYER_COUNT, HEAD_COUNT, KV_HEAD_COUNT, EXPERT_COUNT = 2, 4, 2, 3
LINEAR_KEY_HEAD_COUNT, LINEAR_VALUE_HEAD_COUNT, LINEAR_HEAD_DIM = 2, 4, 32

# model_type: transformers class prefix, GGUF architecture, family-specific config values.
_GEMMA = {"query_pre_attn_scalar": 16, "sliding_window": 512, "tie_word_embeddings": True}
_MOE = {"num_experts_per_tok": 2}
_FAMILIES = {
    "llama": ("Llama", "llama", {"tie_word_embeddings": True}),
    "mistral": ("Mistral", "llama", {"sliding_window": None}),
    "mixtral": ("Mixtral", "llama", _MOE | {"num_local_experts": EXPERT_COUNT}),
    "qwen2": ("Qwen2", "qwen2", {}),
    "qwen3": ("Qwen3", "qwen3", {"tie_word_embeddings": True}),
    "qwen3_moe": ("Qwen3Moe", "qwen3moe", _MOE | {
        "num_experts": EXPERT_COUNT, "decoder_sparse_step": 1, "mlp_only_layers": [],
        "norm_topk_prob": True}),
    "qwen3_5": ("Qwen3_5", "qwen35", {
        "full_attention_interval": 2, "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": LINEAR_KEY_HEAD_COUNT,
        "linear_num_value_heads": LINEAR_VALUE_HEAD_COUNT,
        "linear_key_head_dim": LINEAR_HEAD_DIM, "linear_value_head_dim": LINEAR_HEAD_DIM,
        "linear_conv_kernel_dim": 4, "mtp_num_hidden_layers": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0,
                            "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}}),
    "gemma2": ("Gemma2", "gemma2", _GEMMA | {
        "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}),
    "gemma3_text": ("Gemma3", "gemma3", _GEMMA | {"sliding_window_pattern": 2}),
    "phi3": ("Phi3", "phi3", {"original_max_position_embeddings": 1024, "pad_token_id": 0}),
    "gpt2": ("GPT2", "gpt2", {"tie_word_embeddings": True, "layer_norm_epsilon": 1e-5}),
    "gpt_neox": ("GPTNeoX", "gptneox", {
        "layer_norm_eps": 1e-5, "rotary_emb_base": 10000, "rotary_pct": 0.5}),
}  # fmt: skip
FAMILIES = list(_FAMILIES)


def build_config(family, hidden_size=64):
    class_prefix, _, family_config = _FAMILIES[family]
    common = {
        "architectures": [class_prefix + ("LMHeadModel" if family == "gpt2" else "ForCausalLM")],
        "model_type": family,
        "vocab_size": tiny.build_tokenizer().get_vocab_size() + tiny.PADDING_ROW_COUNT,
        "tie_word_embeddings": False,
        "eos_token_id": 2,
    }
    if family == "gpt2":
        sizes = {"n_embd": hidden_size, "n_head": HEAD_COUNT, "n_layer": LAYER_COUNT}
        return common | sizes | {"n_ctx": 1024, "n_positions": 1024} | family_config
    sizes = {
        "hidden_size": hidden_size,
        "intermediate_size": 4 * hidden_size if family == "gpt_neox" else 2 * hidden_size,
        "num_hidden_layers": LAYER_COUNT,
        "num_attention_heads": HEAD_COUNT,
        "max_position_embeddings": 1024,
    }
    if family != "gpt_neox":
        sizes |= {"num_key_value_heads": KV_HEAD_COUNT, "head_dim": hidden_size // HEAD_COUNT}
        sizes |= {"rms_norm_eps": 1e-5, "rope_theta": 10000.0}
    if family == "qwen3_moe":
        sizes["moe_intermediate_size"] = 2 * hidden_size
    if family == "qwen3_5":
        text_config = common | sizes | family_config | {"model_type": "qwen3_5_text"}
        wrapper_config = {
            "architectures": ["Qwen3_5ForConditionalGeneration"],
            "model_type": family,
        }
        return wrapper_config | {"tie_word_embeddings": False, "text_config": text_config}
    return common | sizes | family_config


def build_weights(family, hidden_size=64, seed=0):
    """Return float32 tensors, keyed by their names in transformers."""
    rng = np.random.default_rng(seed)
    tensors = {}
    for name, shape in _build_shapes(family, hidden_size).items():
        is_norm = re.search(r"(norm\w*|ln_\w)\.weight", name)
        mean = 1.0 if is_norm and not _is_zero_centered_norm(family, name) else 0.0
        tensors[name] = rng.normal(mean, 0.15, shape).astype(np.float32)
    return tensors


def write_directory(
    path, family, tensors=None, *, hidden_size=64, dtype=ml_dtypes.bfloat16, **overrides
):
    """Write a safetensors directory for transformers and mlx-lm. `tiny.write_mlx` quantizes it."""
    tiny.write_directory(path, tensors or build_weights(family, hidden_size), dtype=dtype)
    tiny.write_json(path / "config.json", build_config(family, hidden_size) | overrides)
    return path


def write_gguf(path, family, tensors=None, *, hidden_size=64, ggml_type="F32", merged=True):
    """Write the GGUF that llama.cpp's converter would produce, with only the essential metadata.

    `merged` selects the newer of Qwen3.5's two layouts.
    """
    architecture, config = _FAMILIES[family][1], build_config(family, hidden_size)
    config = config.get("text_config", config)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(LAYER_COUNT + (family == "qwen3_5"))
    writer.add_context_length(1024)
    writer.add_embedding_length(hidden_size)
    writer.add_feed_forward_length(config.get("intermediate_size", 4 * hidden_size))
    writer.add_head_count(HEAD_COUNT)
    writer.add_head_count_kv(config.get("num_key_value_heads", HEAD_COUNT))
    if "rms_norm_eps" in config:
        writer.add_layer_norm_rms_eps(1e-5)
    else:
        writer.add_layer_norm_eps(1e-5)
    for key, value in _GGUF_KEYS.get(family, {}).items():
        writer.add_key_value(f"{architecture}.{key}", value, _get_gguf_type(value))
    if family in ("qwen3_5", "gpt_neox"):
        writer.add_rope_dimension_count(hidden_size // HEAD_COUNT // 2)
    if family == "qwen3_5":
        writer.add_rope_dimension_sections([2, 1, 1, 0])
    tiny.add_tokenizer(writer)
    rounded = {
        name: values.astype(ml_dtypes.bfloat16).astype(np.float32)
        for name, values in (tensors or build_weights(family, hidden_size)).items()
    }
    for name, values in _convert_tensors(family, rounded, merged).items():
        is_unquantized = values.ndim == 1 or re.search("conv1d|gate_inp|position", name)
        tensor_type = gguf.GGMLQuantizationType["F32" if is_unquantized else ggml_type]
        writer.add_tensor(
            name, gguf.quantize(np.ascontiguousarray(values), tensor_type), raw_dtype=tensor_type
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def convert_to_gguf(jobs):
    """Run llama.cpp's converter on each `(directory, gguf_path, *options)`, in one process."""
    script = Path(__file__).with_name("run_converter.py")
    arguments = [os.environ["LLAMA_CPP_SOURCE"], json.dumps([list(map(str, job)) for job in jobs])]
    process = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]


_GGUF_KEYS = {
    "mixtral": {"expert_count": EXPERT_COUNT, "expert_used_count": 2},
    "qwen3_moe": {"expert_count": EXPERT_COUNT, "expert_used_count": 2},
    "qwen3_5": {
        "nextn_predict_layers": 1,
        "full_attention_interval": 2,
        "ssm.conv_kernel": 4,
        "ssm.state_size": LINEAR_HEAD_DIM,
        "ssm.group_count": LINEAR_KEY_HEAD_COUNT,
        "ssm.time_step_rank": LINEAR_VALUE_HEAD_COUNT,
        "ssm.inner_size": LINEAR_VALUE_HEAD_COUNT * LINEAR_HEAD_DIM,
    },
    "gemma2": {
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "attention.sliding_window": 512,
    },
    "gemma3_text": {"attention.sliding_window": 512},
}


def _get_gguf_type(value):
    return gguf.GGUFValueType.FLOAT32 if isinstance(value, float) else gguf.GGUFValueType.UINT32


def _is_zero_centered_norm(family, name):
    """Return whether transformers stores this norm weight minus one."""
    is_norm = re.search(r"norm\w*\.weight", name) and "linear_attn" not in name
    return family.startswith(("gemma", "qwen3_5")) and is_norm


def _build_shapes(family, hidden_size):
    vocab_size = tiny.build_tokenizer().get_vocab_size() + tiny.PADDING_ROW_COUNT
    vector, square = (hidden_size,), (hidden_size, hidden_size)
    embedding = (vocab_size, hidden_size)
    if family == "gpt2":
        block = {
            "ln_1": vector,
            "attn.c_attn": (hidden_size, 3 * hidden_size),
            "attn.c_proj": square,
            "ln_2": vector,
            "mlp.c_fc": (hidden_size, 4 * hidden_size),
            "mlp.c_proj": (4 * hidden_size, hidden_size),
        }
        modules = _index_blocks("h", [block] * LAYER_COUNT) | {"ln_f": vector}
        shapes = {"wte.weight": embedding, "wpe.weight": (1024, hidden_size)}
        biases = {f"{module}.bias": shape[-1:] for module, shape in modules.items()}
        return shapes | _add_weight_suffixes(modules) | biases
    if family == "gpt_neox":
        block = {
            "input_layernorm": vector,
            "post_attention_layernorm": vector,
            "attention.query_key_value": (3 * hidden_size, hidden_size),
            "attention.dense": square,
            "mlp.dense_h_to_4h": (4 * hidden_size, hidden_size),
            "mlp.dense_4h_to_h": (hidden_size, 4 * hidden_size),
        }
        modules = _index_blocks("gpt_neox.layers", [block] * LAYER_COUNT)
        modules["gpt_neox.final_layer_norm"] = vector
        shapes = {"gpt_neox.embed_in.weight": embedding, "embed_out.weight": embedding}
        biases = {f"{module}.bias": shape[:1] for module, shape in modules.items()}
        return shapes | _add_weight_suffixes(modules) | biases
    blocks = [
        _build_block_shapes(family, hidden_size, family == "qwen3_5" and index == 0)
        for index in range(LAYER_COUNT)
    ]
    modules = {"model.embed_tokens": embedding, **_index_blocks("model.layers", blocks)}
    modules["model.norm"] = vector
    if not build_config(family)["tie_word_embeddings"]:
        modules["lm_head"] = embedding
    if family == "qwen3_5":
        modules |= _index_blocks("mtp.layers", blocks[1:])
        modules["mtp.fc"] = (hidden_size, 2 * hidden_size)
        norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        modules |= {f"mtp.{name}": vector for name in norms}
        modules = {
            re.sub("^model", "model.language_model", module): shape
            for module, shape in modules.items()
        }
    return _add_weight_suffixes(modules)


def _build_block_shapes(family, hidden_size, is_linear):
    head_dim, kv_dim = hidden_size // HEAD_COUNT, hidden_size // HEAD_COUNT * KV_HEAD_COUNT
    block = {"input_layernorm": (hidden_size,), "post_attention_layernorm": (hidden_size,)}
    if is_linear:
        value_dim = LINEAR_VALUE_HEAD_COUNT * LINEAR_HEAD_DIM
        qkv_dim = 2 * LINEAR_KEY_HEAD_COUNT * LINEAR_HEAD_DIM + value_dim
        linear = {"in_proj_qkv": (qkv_dim, hidden_size), "in_proj_z": (value_dim, hidden_size)}
        linear |= {f"in_proj_{x}": (LINEAR_VALUE_HEAD_COUNT, hidden_size) for x in "ab"}
        linear |= {
            "conv1d": (qkv_dim, 1, 4),
            "norm": (LINEAR_HEAD_DIM,),
            "out_proj": (hidden_size, value_dim),
        }
        linear |= dict.fromkeys(("A_log", "dt_bias"), (LINEAR_VALUE_HEAD_COUNT,))
        block |= {f"linear_attn.{name}": shape for name, shape in linear.items()}
    else:
        sizes = {"q": hidden_size * (1 + (family == "qwen3_5")), "k": kv_dim, "v": kv_dim}
        sizes = {"qkv": hidden_size + 2 * kv_dim} if family == "phi3" else sizes
        block |= {
            f"self_attn.{x}_proj": (size, hidden_size)
            for x, size in (sizes | {"o": hidden_size}).items()
        }
        if family == "qwen2":
            block |= {f"self_attn.{x}_proj.bias": (size,) for x, size in sizes.items()}
        if family.startswith(("qwen3", "gemma3")):
            block |= {f"self_attn.{x}_norm": (head_dim,) for x in "qk"}
    if family.startswith("gemma"):
        block |= {f"{x}_feedforward_layernorm": (hidden_size,) for x in ("pre", "post")}
    up, down = (2 * hidden_size, hidden_size), (hidden_size, 2 * hidden_size)
    if family == "phi3":
        mlp = {"gate_up_proj": (4 * hidden_size, hidden_size), "down_proj": down}
    elif family == "mixtral":
        mlp = {"w1": up, "w3": up, "w2": down}
    else:
        mlp = {"gate_proj": up, "up_proj": up, "down_proj": down}
    if family in ("mixtral", "qwen3_moe"):
        mlp = _index_blocks("experts", [mlp] * EXPERT_COUNT) | {"gate": (EXPERT_COUNT, hidden_size)}
    module = "block_sparse_moe" if family == "mixtral" else "mlp"
    return block | {f"{module}.{name}": shape for name, shape in mlp.items()}


def _index_blocks(prefix, blocks):
    return {
        f"{prefix}.{index}.{module}": shape
        for index, block in enumerate(blocks)
        for module, shape in block.items()
    }


def _add_weight_suffixes(modules):
    return {
        module if module.endswith(("bias", "A_log")) else f"{module}.weight": shape
        for module, shape in modules.items()
    }


def _convert_tensors(family, tensors, merged):
    """Return `tensors` with GGUF's names and layouts, following llama.cpp's converter."""
    (architecture,) = (
        candidate
        for candidate, name in gguf.MODEL_ARCH_NAMES.items()
        if name == _FAMILIES[family][1]
    )
    name_map, converted = gguf.get_tensor_name_map(architecture, LAYER_COUNT + 1), {}
    mtp_names = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
    for name, values in tensors.items():
        values = _convert_layout(
            family, name, values + 1 if _is_zero_centered_norm(family, name) else values
        )
        if expert := re.search(r"experts\.(\d+)\.", name):
            if expert[1] != "0":
                continue
            values = np.stack(
                [
                    tensors[name.replace(expert[0], f"experts.{index}.")]
                    for index in range(EXPERT_COUNT)
                ]
            )
        name = name.replace("experts.0.", "experts.").replace("dt_bias", "dt_proj.bias")
        name = name.replace("language_model.", "").replace(
            "mtp.layers.0", f"model.layers.{LAYER_COUNT}"
        )
        if name.startswith("mtp."):
            part = mtp_names.get(name.split(".")[1], "shared_head_norm")
            converted[f"blk.{LAYER_COUNT}.nextn.{part}.weight"] = values
        else:
            converted[name_map.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    if family == "qwen3_5" and merged:
        for merged_name, *parts in (
            ("attn_qkv_gate", "attn_qkv", "attn_gate"),
            ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
        ):
            halves = [converted.pop(f"blk.0.{part}.weight") for part in parts]
            converted[f"blk.0.{merged_name}.weight"] = np.concatenate(halves)
    return converted


def _convert_layout(family, name, values):
    def swap_axes(array, *grid):
        return array.reshape(*grid, -1).swapaxes(-3, -2).reshape(array.shape)

    def tile_value_heads(array):
        return swap_axes(
            array, LINEAR_KEY_HEAD_COUNT, LINEAR_VALUE_HEAD_COUNT // LINEAR_KEY_HEAD_COUNT
        )

    if _FAMILIES[family][1] == "llama" and re.search("[qk]_proj", name):
        head_count = HEAD_COUNT if "q_proj" in name else KV_HEAD_COUNT
        return swap_axes(values, head_count, 2, len(values) // head_count // 2)
    if "query_key_value" in name:
        return swap_axes(values, HEAD_COUNT, 3)
    if re.search(r"\.c_\w+\.weight", name):
        return values.T
    if re.search("in_proj_qkv|conv1d", name):
        query_keys, values = np.split(
            values.squeeze(), [2 * LINEAR_KEY_HEAD_COUNT * LINEAR_HEAD_DIM]
        )
        return np.concatenate([query_keys, tile_value_heads(values)])
    if re.search("in_proj_[zab]|dt_bias|A_log", name):
        return tile_value_heads(-np.exp(values) if "A_log" in name else values)
    return tile_value_heads(values.T).T if "out_proj" in name else values
