"""Generate models of Qwen3.5's shape: seeded random weights, and Qwen's real vocabulary.

The vocabulary and the converter come from llama.cpp's source, at $LLAMA_CPP_SOURCE. It has only
Qwen's older 151,936 tokens, so synthetic words extend it to Qwen3.5's 248,320. Each model is
cached in `work_directory`.
"""

import json
import os
from pathlib import Path
from random import Random

import gguf
import ml_dtypes
import numpy as np
import regex
from safetensors.numpy import save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tests.support import programs

# name: vocab size, hidden size, layers, attention heads, KV heads, linear value heads, tied
DIMENSIONS = {
    "0.1B": (151_936, 256, 4, 4, 2, 16, False),
    "0.2B": (151_936, 768, 8, 4, 2, 16, True),
    "2B": (151_936, 2048, 32, 8, 2, 16, True),
    "9B": (248_320, 4096, 32, 16, 4, 32, False),
}
HEAD_DIM, LINEAR_HEAD_DIM, LINEAR_KEY_HEAD_COUNT = 256, 128, 16
SHARD_BYTES = 2_000_000_000
PRE_TOKENIZER_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def build_safetensors(work_directory, name):
    """Return the directory of the model `name`, a key of `DIMENSIONS`, in BF16 safetensors."""
    path = work_directory / f"qwen-{name}"
    if not (path / "config.json").exists():
        path.mkdir(parents=True, exist_ok=True)
        eos_token_id = _write_tokenizer(path, DIMENSIONS[name][0])
        _write_weights(path, _build_shapes(name))
        (path / "config.json").write_text(json.dumps(_build_config(name, eos_token_id), indent=2))
    return path


def build_bf16_gguf(work_directory, name):
    path = work_directory / f"qwen-{name}-BF16.gguf"
    if not path.exists():
        source = build_safetensors(work_directory, name)
        programs.convert_to_gguf(source, work_directory / "partial.gguf", "--no-mtp").rename(path)
    return path


def build_q4_gguf(work_directory, name):
    path = work_directory / f"qwen-{name}-Q4_K_M.gguf"
    if not path.exists():
        source = build_bf16_gguf(work_directory, name)
        programs.quantize_gguf(source, work_directory / "partial.gguf").rename(path)
    return path


def _generate_merges(vocabulary, count):
    """Return `count` new merges of Latin or of Han tokens, in about Qwen3.5's proportion."""
    decoder, rng = decoders.ByteLevel(), Random(0)
    latin_tokens = [token for token in vocabulary if regex.fullmatch("[a-z]{4,}", token)]
    han_tokens = [
        token for token in vocabulary if regex.fullmatch(r"\p{Han}{2}", decoder.decode([token]))
    ]
    merges = {}
    while len(merges) < count:
        pair = tuple(rng.choices(han_tokens if rng.random() < 0.3 else latin_tokens, k=2))
        if "".join(pair) not in vocabulary:
            merges["".join(pair)] = pair
    return merges


def _write_tokenizer(path, vocab_size):
    source = Path(os.environ["LLAMA_CPP_SOURCE"]) / "models" / "ggml-vocab-qwen2.gguf"
    fields = gguf.GGUFReader(source).fields
    tokens, token_types, merges = (
        fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type", "merges")
    )
    vocabulary = {token: index for index, token in enumerate(tokens) if token_types[index] == 1}
    synthetic_merges = _generate_merges(vocabulary, vocab_size - len(tokens))
    vocabulary |= {
        token: index for index, token in enumerate(synthetic_merges, start=len(vocabulary))
    }
    merges = [*(tuple(merge.split(" ")) for merge in merges), *synthetic_merges.values()]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PRE_TOKENIZER_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    special_tokens = [
        token
        for index, token in enumerate(tokens)
        if token_types[index] != 1 and not token.startswith("[PAD")
    ]
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.save(str(path / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (path / "tokenizer_config.json").write_text(
        json.dumps(config | {"chat_template": CHAT_TEMPLATE})
    )
    return tokenizer.token_to_id("<|im_end|>")


def _build_config(name, eos_token_id):
    vocab_size, hidden_size, layer_count, head_count, kv_head_count, value_head_count, tied = (
        DIMENSIONS[name]
    )
    text_config = {
        "model_type": "qwen3_5_text",
        "vocab_size": vocab_size,
        "eos_token_id": eos_token_id,
        "tie_word_embeddings": tied,
        "hidden_size": hidden_size,
        "intermediate_size": 3 * hidden_size,
        "num_hidden_layers": layer_count,
        "num_attention_heads": head_count,
        "num_key_value_heads": kv_head_count,
        "head_dim": HEAD_DIM,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-6,
        "full_attention_interval": 4,
        "layer_types": (3 * ["linear_attention"] + ["full_attention"]) * (layer_count // 4),
        "linear_num_key_heads": LINEAR_KEY_HEAD_COUNT,
        "linear_num_value_heads": value_head_count,
        "linear_key_head_dim": LINEAR_HEAD_DIM,
        "linear_value_head_dim": LINEAR_HEAD_DIM,
        "linear_conv_kernel_dim": 4,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
        },
    }
    wrapper_config = {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5"}
    return wrapper_config | {"tie_word_embeddings": tied, "text_config": text_config}


def _build_shapes(name):
    vocab_size, hidden_size, layer_count, head_count, kv_head_count, value_head_count, tied = (
        DIMENSIONS[name]
    )
    value_dim = value_head_count * LINEAR_HEAD_DIM
    qkv_dim = 2 * LINEAR_KEY_HEAD_COUNT * LINEAR_HEAD_DIM + value_dim
    linear_attention = {
        "in_proj_qkv.weight": (qkv_dim, hidden_size),
        "in_proj_z.weight": (value_dim, hidden_size),
        **{f"in_proj_{x}.weight": (value_head_count, hidden_size) for x in "ab"},
        "conv1d.weight": (qkv_dim, 1, 4),
        "norm.weight": (LINEAR_HEAD_DIM,),
        "out_proj.weight": (hidden_size, value_dim),
        **dict.fromkeys(("A_log", "dt_bias"), (value_head_count,)),
    }
    full_attention = {
        "q_proj.weight": (2 * head_count * HEAD_DIM, hidden_size),
        **{f"{x}_proj.weight": (kv_head_count * HEAD_DIM, hidden_size) for x in "kv"},
        "o_proj.weight": (hidden_size, head_count * HEAD_DIM),
        **{f"{x}_norm.weight": (HEAD_DIM,) for x in "qk"},
    }
    common = {
        **{f"{x}_layernorm.weight": (hidden_size,) for x in ("input", "post_attention")},
        **{f"mlp.{x}_proj.weight": (3 * hidden_size, hidden_size) for x in ("gate", "up")},
        "mlp.down_proj.weight": (hidden_size, 3 * hidden_size),
    }
    shapes = {"embed_tokens.weight": (vocab_size, hidden_size), "norm.weight": (hidden_size,)}
    for layer in range(layer_count):
        module, attention = (
            ("self_attn", full_attention) if layer % 4 == 3 else ("linear_attn", linear_attention)
        )
        block = common | {f"{module}.{key}": shape for key, shape in attention.items()}
        shapes |= {f"layers.{layer}.{key}": shape for key, shape in block.items()}
    shapes = {f"model.language_model.{key}": shape for key, shape in shapes.items()}
    return shapes if tied else shapes | {"lm_head.weight": (vocab_size, hidden_size)}


def _write_weights(path, shapes):
    rng = np.random.default_rng(0)
    # Sampling billions of values is slow. Tiling a pool of prime length keeps all rows distinct.
    pool = (0.02 * rng.standard_normal(16_777_213, np.float32)).astype(ml_dtypes.bfloat16)
    shards, size = [[]], 0
    for key, shape in shapes.items():
        if size and size + 2 * np.prod(shape) > SHARD_BYTES:
            shards, size = [*shards, []], 0
        shards[-1].append(key)
        size += 2 * np.prod(shape)
    weight_map = {}
    for number, keys in enumerate(shards, start=1):
        file_name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {}
        for key in keys:
            start, count = rng.integers(len(pool)), np.prod(shapes[key])
            tensors[key] = np.resize(np.roll(pool, start), count).reshape(shapes[key])
            if key.endswith(("A_log", "linear_attn.norm.weight")):  # In Qwen: float32, near 1.
                tensors[key] = 1 + tensors[key].astype(np.float32)
        save_file(tensors, path / file_name, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(keys, file_name)
    index = {"metadata": {}, "weight_map": weight_map}
    (path / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
