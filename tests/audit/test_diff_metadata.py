"""`audit diff` on metadata: a safetensors directory against its GGUF or a converted copy."""

import json
from dataclasses import replace

import numpy as np
import pytest

from finecut.audit.diff.comparison import diff
from finecut.formats.gguf.metadata import INT32, STRING, UINT32, MetadataValue
from finecut.formats.opening import open_model
from finecut.formats.tensors.tensor import build_lazy_tensor
from tests.support import families, tiny

FLOAT32, BOOL = 6, 7


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    original = families.write_directory(root / "original", "llama", bos_token_id=0)
    unquantized = families.write_gguf(root / "floats.gguf", "llama")
    quantized = families.write_gguf(root / "copy.gguf", "llama", ggml_type="Q8_0")
    return tuple(map(open_model, (original, unquantized, quantized)))


def replace_key(model, key, change):
    """Set `key` to the value `change`, remove it if None, or call `change` on its list."""
    metadata = dict(model.metadata)
    old_value = metadata.pop(key, None)
    if callable(change):
        items = change(list(old_value.decoded))
        change = MetadataValue.from_array(STRING if isinstance(items[0], str) else INT32, items)
    return replace(model, metadata=metadata | ({key: change} if change else {}))


def build_item_replacer(index, item):
    return lambda items: [*items[:index], item, *items[index + 1 :]]


@pytest.mark.parametrize(
    ("key", "change", "expected_text"),
    [
        (
            "llama.rope.freq_base",
            MetadataValue.from_scalar(FLOAT32, 5e5),
            "rope base changed from 10000 to 500000",
        ),
        ("llama.rope.scaling.factor", MetadataValue.from_scalar(FLOAT32, 4), "rope scaling factor"),
        (
            "llama.rope.dimension_count",
            MetadataValue.from_scalar(UINT32, 8),
            "partial rotary factor",
        ),
        (
            "llama.context_length",
            MetadataValue.from_scalar(UINT32, 99),
            "context length changed from 1024 to 99",
        ),
        (
            "llama.attention.layer_norm_rms_epsilon",
            MetadataValue.from_scalar(FLOAT32, 0.1),
            "norm epsilon",
        ),
        ("general.sampling.temp", MetadataValue.from_scalar(FLOAT32, 2), "temperature"),
        ("tokenizer.ggml.tokens", build_item_replacer(70, "xyz"), '70 from "d" to "xyz"'),
        ("tokenizer.ggml.token_type", build_item_replacer(1, 1), "from control to normal"),
        ("tokenizer.ggml.merges", lambda merges: merges[:-1], "merges differ"),
        (
            "tokenizer.ggml.pre",
            MetadataValue.from_scalar(STRING, "qwen2"),
            'from "gpt-2" to "qwen2"',
        ),
        (
            "tokenizer.ggml.eos_token_id",
            MetadataValue.from_scalar(UINT32, 1),
            "EOS token ids changed from [2] to [1]",
        ),
        ("tokenizer.ggml.bos_token_id", MetadataValue.from_scalar(UINT32, 9), "BOS token id"),
        (
            "tokenizer.ggml.suppress_tokens",
            MetadataValue.from_array(INT32, [70]),
            'gained 1 token: 70 "d"',
        ),
        ("tokenizer.chat_template", None, "chat template was removed"),
    ],
)
def test_changed_gguf_key_is_detected_against_either_format(models, key, change, expected_text):
    *originals, quantized = models
    for original in originals:
        assert diff(original, quantized).verdict == "quantized"
        result = diff(original, replace_key(quantized, key, change))
        assert result.verdict == "edited"
        assert [expected_text in finding.message for finding in result.findings] == [True]


def test_descriptive_and_default_gguf_keys_are_ignored(models):
    *originals, copy = models
    for key, value in {
        "general.name": MetadataValue.from_scalar(STRING, "Another"),
        "general.file_type": MetadataValue.from_scalar(UINT32, 7),
        "quantize.imatrix.file": MetadataValue.from_scalar(STRING, "a.dat"),
        "llama.attention.key_length": MetadataValue.from_scalar(UINT32, 16),
        "llama.rope.freq_base": MetadataValue.from_scalar(FLOAT32, 1e4),
        "llama.feed_forward_length": None,
        "tokenizer.ggml.add_bos_token": MetadataValue.from_scalar(BOOL, False),
        "publisher.build": MetadataValue.from_scalar(STRING, "17"),
    }.items():
        copy = replace_key(copy, key, value)
    assert [diff(original, copy).verdict for original in originals] == ["quantized"] * 2


def test_added_bos_token_or_unknown_key_fails(models):
    original, _, copy = models
    added = replace_key(copy, "tokenizer.ggml.add_bos_token", MetadataValue.from_scalar(BOOL, True))
    assert diff(original, added).verdict == "edited"
    scaled = replace_key(copy, "llama.logit_scale", MetadataValue.from_scalar(FLOAT32, 3))
    assert diff(original, scaled).verdict == "inconclusive"


def test_finding_keeps_released_subject_and_uses_standard_term_in_prose(models):
    original, _, quantized = models
    eos_token_id = MetadataValue.from_scalar(UINT32, 1)
    result = diff(original, replace_key(quantized, "tokenizer.ggml.eos_token_id", eos_token_id))
    assert [finding.subject for finding in result.findings] == ["stop ids"]
    assert result.summary.endswith("but the EOS token ids differ.")


def test_chat_template_change_has_a_text_diff(models):
    template = MetadataValue.from_scalar(STRING, tiny.CHAT_TEMPLATE.replace("assistant", "pirate"))
    result = diff(models[0], replace_key(models[2], "tokenizer.chat_template", template))
    lines = result.findings[0].text_diff.splitlines()
    assert [line for line in lines if line[0] in "+-"] == [
        "-<|im_start|>assistant↵",
        "+<|im_start|>pirate↵",
    ]
    assert result.summary.endswith("of original, but the chat template differs.")


def test_rope_factors_must_match_the_config(models):
    original, _, copy = models
    scaling = {"rope_type": "longrope", "long_factor": [2.0] * 8, "short_factor": [1.0] * 8}
    original = original.with_json(
        "config.json", original.read_json("config.json") | {"rope_scaling": scaling}
    )

    def add_rope_factors(long_factor):
        factors = {"long": np.full((8, 1), long_factor), "short": np.ones((8, 1))}
        return copy.with_tensors(
            {
                f"rope_factors_{name}.weight": build_lazy_tensor(
                    (8,), lambda start, stop, values=values: values[start:stop]
                )
                for name, values in factors.items()
            }
        )

    verdicts = [
        diff(original, model).verdict for model in (add_rope_factors(2), add_rope_factors(3), copy)
    ]
    assert verdicts == ["quantized", "edited", "edited"]


def edit_tokenizer(directory, **changes):
    tiny.edit_json(directory / "tokenizer.json", **changes)


@pytest.mark.parametrize(
    ("edit", "expected_text"),
    [
        (lambda path: tiny.edit_json(path / "config.json", rope_theta=5), "rope base"),
        (lambda path: tiny.edit_json(path / "config.json", hidden_act="relu"), "hidden_act"),
        (
            lambda path: tiny.edit_json(path / "config.json", model_file="m.py"),
            "code that a loader",
        ),
        (
            lambda path: tiny.edit_json(path / "tokenizer_config.json", auto_map={"a": "b"}),
            "code that",
        ),
        (lambda path: (path / "modeling.py").touch(), "code that a loader"),
        (lambda path: (path / "system_prompt.json").write_text("{}"), "a loader may read"),
        (lambda path: (path / "chat_template.jinja").write_text("x"), "chat template differs"),
        (
            lambda path: tiny.write_json(path / "generation_config.json", {"eos_token_id": 5}),
            "EOS token ids",
        ),
        (
            lambda path: tiny.write_json(path / "generation_config.json", {"bad_words_ids": [[5]]}),
            "bad_",
        ),
        (lambda path: edit_tokenizer(path, normalizer={"type": "Lowercase"}), "normalizer"),
        (lambda path: (path / "tokenizer.json").write_text("{"), "malformed"),
    ],
)
def test_converted_directory_is_compared_semantically(
    edit, expected_text, model_directory, tmp_path
):
    copy = tiny.write_directory(
        tmp_path / "copy", dtype=np.float32, transformers_version="9", head_dim=16
    )
    config = json.loads((copy / "config.json").read_text())
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    del config["max_position_embeddings"]
    tiny.write_json(copy / "config.json", config)
    assert diff(model_directory, copy).verdict == "converted"
    if "rope" in expected_text:
        tiny.edit_json(copy / "config.json", rope_parameters=None)
    edit(copy)
    result = diff(model_directory, copy)
    assert not result.passed
    assert expected_text in " ".join(finding.message for finding in result.findings)
