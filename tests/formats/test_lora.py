"""Merging LoRA adapters, and diffing an adapter against its base model."""

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm import load
from mlx_lm.tuner.utils import linear_to_lora_layers
from safetensors.numpy import save_file

from finecut.audit.diff.comparison import diff
from finecut.formats.errors import FinecutError
from finecut.formats.layout.mapping import layout_of
from finecut.formats.lora import merge_adapter
from finecut.formats.opening import open_model
from tests.support import families, tiny

MODULE = "model.layers.1.self_attn.q_proj"


def write_peft_adapter(path, shapes=None, rank=4, **config):
    rng, arrays = np.random.default_rng(0), {}
    for module, (row_count, column_count) in (shapes or {MODULE: (64, 64)}).items():
        for factor, shape in (("A", (rank, column_count)), ("B", (row_count, rank))):
            name = f"base_model.model.{module}.lora_{factor}.weight"
            arrays[name] = rng.normal(0, 0.01, shape).astype(np.float32)
    path.mkdir()
    save_file(arrays, path / "adapter_model.safetensors")
    tiny.write_json(path / "adapter_config.json", {"peft_type": "LORA", "lora_alpha": 8} | config)
    return path


def assert_same_weights(actual, expected):
    actual, expected = layout_of(actual), layout_of(expected)
    for weight in actual.slices.keys() & expected.slices.keys():
        np.testing.assert_allclose(actual.read(weight), expected.read(weight), atol=1e-6)


@pytest.mark.parametrize("ggml_type", [None, "Q4_0"])
def test_adapter_below_quantization_noise_is_reported_with_its_rank(ggml_type, tmp_path):
    if ggml_type:
        base = families.write_gguf(tmp_path / "base.gguf", "llama", ggml_type=ggml_type)
    else:
        base = families.write_directory(tmp_path / "base", "llama")
    result = diff(base, write_peft_adapter(tmp_path / "adapter"))
    assert (result.verdict, result.storage, result.findings) == ("edited", "LoRA", [])
    assert [(tensor.label, tensor.rank) for tensor in result.differing] == [
        ("layer 1's query projection", 4)
    ]


def test_adapter_on_every_layer_is_reported_as_fine_tune(model_directory, tmp_path):
    shapes = {f"model.layers.{n}.self_attn.{x}_proj": (64, 64) for n in (0, 1) for x in "qv"}
    adapter = write_peft_adapter(tmp_path / "adapter", shapes)
    (adapter / "chat_template.jinja").write_text("Another template.")
    result = diff(model_directory, adapter)
    assert "fine-tuned by updates of rank 4" in result.summary
    assert [finding.subject for finding in result.findings] == ["chat template"]


@pytest.mark.parametrize(
    ("family", "module", "shape"),
    [
        ("llama", MODULE, (64, 64)),
        ("gpt2", "transformer.h.0.attn.c_attn", (192, 64)),
        ("gpt_neox", "gpt_neox.layers.0.attention.query_key_value", (192, 64)),
        ("qwen3_5", "model.language_model.layers.0.linear_attn.out_proj", (64, 128)),
    ],
)
def test_merge_gives_same_weights_in_safetensors_and_gguf(family, module, shape, tmp_path):
    adapter = open_model(write_peft_adapter(tmp_path / "adapter", {module: shape}))
    bases = (
        families.write_directory(tmp_path / "a", family),
        families.write_gguf(tmp_path / "b.gguf", family),
    )
    assert_same_weights(*(merge_adapter(open_model(base), adapter)[1] for base in bases))


def test_merge_matches_mlx_lm_fuse(tmp_path):
    base = families.write_directory(tmp_path / "base", "llama", dtype=np.float32)
    model, _ = load(str(base))
    model.freeze()
    keys = ["mlp.down_proj", "model.embed_tokens"]
    lora_parameters = {"rank": 2, "scale": 5.0, "dropout": 0.0, "keys": keys}
    linear_to_lora_layers(model, 1, lora_parameters)
    layers = {MODULE.replace("self_attn.q", "mlp.down"): model.layers[1].mlp.down_proj}
    layers["model.embed_tokens"] = model.model.embed_tokens
    for layer in layers.values():
        layer.lora_b = mx.random.normal(layer.lora_b.shape, key=mx.random.key(0))
    (adapter := tmp_path / "adapter").mkdir()
    for name in ("adapters", "0000100_adapters"):
        mx.save_safetensors(str(adapter / name), dict(tree_flatten(model.trainable_parameters())))
    tiny.write_json(adapter / "adapter_config.json", {"lora_parameters": lora_parameters})
    merged = merge_adapter(open_model(base), open_model(adapter))[1]
    for module, layer in layers.items():
        actual = merged.tensors[f"{module}.weight"].decode()
        np.testing.assert_allclose(actual, np.array(layer.fuse().weight), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"lora_alpha": "many"}, "no usable factors"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"shapes": {MODULE: (32, 64)}}, "matches no weight"),
        ({"shapes": {"model.layers.7.mlp.up_proj": (128, 64)}}, "matches no weight"),
    ],
)
def test_unsupported_or_mismatched_adapter_is_rejected(
    options, expected_message, model_directory, tmp_path
):
    with pytest.raises(FinecutError, match=expected_message):
        diff(model_directory, write_peft_adapter(tmp_path / "adapter", **options))


def test_adapter_is_rejected_as_original(model_directory, tmp_path):
    with pytest.raises(FinecutError, match="base model first"):
        diff(write_peft_adapter(tmp_path / "adapter"), model_directory)


@pytest.mark.peers
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mistral", {"target_modules": ["k_proj", "embed_tokens"], "modules_to_save": ["norm"]}),
        ("phi3", {"target_modules": "all-linear", "use_rslora": True}),
        ("qwen2", {"target_modules": ["q_proj", "up_proj"], "bias": "lora_only",
                   "rank_pattern": {"up_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 3}}),
        ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
    ],
)  # fmt: skip
def test_merge_matches_peft(family, options, tmp_path):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    base = families.write_directory(tmp_path / "base", family, dtype=np.float32)
    config = peft.LoraConfig(r=4, lora_alpha=6, **options)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    torch.manual_seed(0)
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = merge_adapter(open_model(base), open_model(tmp_path / "adapter"))[1]
    assert_same_weights(merged, open_model(tmp_path / "merged"))
    assert not diff(base, tmp_path / "adapter").passed
