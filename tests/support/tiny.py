"""Tiny seeded models, written by the safetensors, gguf and tokenizers libraries."""

import io
import json
from functools import cache

import gguf
import ml_dtypes
import numpy as np
import sentencepiece
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
lazy from mlx_lm import convert

HIDDEN_SIZE, LAYER_COUNT, PADDING_ROW_COUNT = 64, 2, 6
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT = (
    "Paris is the capital of France, and Paris lies on the Seine. The user asks the assistant. "
    "中文 的 的 了 说 说 日本語 です です ます 한국어 입니다 😀 end"
)


@cache
def build_tokenizer():
    """Return a byte-level BPE with whole and partial tokens in several scripts."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=378,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer


def train_sentencepiece(vocab_size):
    """Return the bytes of a tokenizer.model: a BPE with byte fallback."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT] * 9),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


def get_token_id(text):
    (token,) = build_tokenizer().encode(text).ids
    return token


def build_weights(tied=True, seed=0):
    """Return a llama's float32 tensors, keyed by their names in transformers."""
    rng = np.random.default_rng(seed)
    vocab_size = build_tokenizer().get_vocab_size() + PADDING_ROW_COUNT
    shapes = {"model.embed_tokens": (vocab_size, HIDDEN_SIZE), "model.norm": (HIDDEN_SIZE,)}
    for layer in range(LAYER_COUNT):
        block = {f"self_attn.{x}_proj": (HIDDEN_SIZE, HIDDEN_SIZE) for x in "qkvo"}
        block |= {f"mlp.{x}_proj": (2 * HIDDEN_SIZE, HIDDEN_SIZE) for x in ("gate", "up")}
        block |= {"mlp.down_proj": (HIDDEN_SIZE, 2 * HIDDEN_SIZE)}
        block |= {"input_layernorm": (HIDDEN_SIZE,), "post_attention_layernorm": (HIDDEN_SIZE,)}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    if not tied:
        shapes["lm_head"] = (vocab_size, HIDDEN_SIZE)
    return {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.15, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_directory(path, tensors=None, *, tied=True, dtype=ml_dtypes.bfloat16, shards=1, **config):
    tensors = build_weights(tied) if tensors is None else tensors
    path.mkdir(parents=True)
    weight_map = {}
    for number, names in enumerate(np.array_split(list(tensors), shards), start=1):
        file_name = (
            f"model-{number:05}-of-{shards:05}.safetensors" if shards > 1 else "model.safetensors"
        )
        arrays = {str(name): tensors[name].astype(dtype) for name in names}
        save_file(arrays, path / file_name, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(arrays, file_name)
    if shards > 1:
        write_json(
            path / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map}
        )
    defaults = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": 2 * HIDDEN_SIZE,
        "num_hidden_layers": LAYER_COUNT,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "vocab_size": build_tokenizer().get_vocab_size() + PADDING_ROW_COUNT,
        "tie_word_embeddings": tied,
        "eos_token_id": 2,
    }
    write_json(path / "config.json", defaults | config)
    build_tokenizer().save(str(path / "tokenizer.json"))
    write_json(
        path / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": SPECIAL_TOKENS[2],
            "chat_template": CHAT_TEMPLATE,
        },
    )
    return path


def write_gguf(
    path, tensors=None, *, tied=True, kind="Q8_0", architecture="llama", shards=1, keys=None
):
    """Write the model as a GGUF. Unlike llama.cpp's converter, this does not permute Q and K."""
    tensors = build_weights(tied) if tensors is None else tensors
    tensors_per_shard = -(-len(tensors) // shards) if shards > 1 else 0
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_shard)
    writer.add_block_count(LAYER_COUNT)
    writer.add_context_length(1024)
    writer.add_embedding_length(HIDDEN_SIZE)
    writer.add_feed_forward_length(2 * HIDDEN_SIZE)
    writer.add_head_count(4)
    writer.add_head_count_kv(4)
    writer.add_layer_norm_rms_eps(1e-5)
    add_tokenizer(writer)
    for key, text in (keys or {}).items():
        writer.add_string(key, text)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYER_COUNT)
    for name, values in tensors.items():
        ggml_type = gguf.GGMLQuantizationType[kind if values.ndim > 1 else "F32"]
        name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(name, gguf.quantize(values, ggml_type), raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path if shards == 1 else path.with_name(f"{path.stem}-00001-of-{shards:05}.gguf")


def add_tokenizer(writer):
    vocabulary = build_tokenizer().get_vocab()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(
        sorted(vocabulary, key=vocabulary.get)
        + [f"[PAD{index}]" for index in range(PADDING_ROW_COUNT)]
    )
    writer.add_token_types(
        [3] * len(SPECIAL_TOKENS)
        + [1] * (len(vocabulary) - len(SPECIAL_TOKENS))
        + [5] * PADDING_ROW_COUNT
    )
    writer.add_token_merges(
        [" ".join(merge) for merge in json.loads(build_tokenizer().to_str())["model"]["merges"]]
    )
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(2)
    writer.add_chat_template(CHAT_TEMPLATE)


def write_mlx(path, source, bits=4, group_size=32, mode="affine"):
    """Write a copy of the model directory `source`, quantized by mlx-lm."""
    convert(
        str(source), str(path), quantize=True, q_bits=bits, q_group_size=group_size, q_mode=mode
    )
    return path


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def flip_byte(path, offset, mask=1):
    content = bytearray(path.read_bytes())
    content[offset] ^= mask
    path.write_bytes(content)
