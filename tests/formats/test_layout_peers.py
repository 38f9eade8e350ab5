"""The layouts and `diff`, tested against llama.cpp's converter and transformers."""

import pytest
lazy import torch
lazy from transformers import AutoModelForCausalLM, AutoTokenizer

from finecut.audit.diff.comparison import diff
from finecut.formats.opening import open_model
from tests.formats.test_layout import assert_same_weights, parametrize_families
from tests.support import families, tiny

pytestmark = pytest.mark.peers
FUSABLE_FAMILIES = ["llama", "qwen2", "qwen3_moe", "qwen3_5"]

_ORIGINAL_CONTEXT = {"original_max_position_embeddings": 256}
ROPE_CONFIGS = {
    "llama3": ("llama", {"rope_scaling": _ORIGINAL_CONTEXT | {
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}}),
    "yarn": ("qwen2", {"rope_scaling": _ORIGINAL_CONTEXT | {"type": "yarn", "factor": 4.0}}),
    "longrope": ("phi3", _ORIGINAL_CONTEXT | {"rope_scaling": {
        "type": "longrope", "long_factor": [1.5] * 8, "short_factor": [1.1] * 8}}),
}  # fmt: skip


@pytest.fixture(scope="module")
def converted_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    jobs = [
        (families.write_directory(root / family, family), root / f"{family}.gguf")
        for family in families.FAMILIES
    ]
    for name, (family, config) in ROPE_CONFIGS.items():
        jobs.append(
            (families.write_directory(root / name, family, **config), root / f"{name}.gguf")
        )
    jobs += [
        (root / family, root / f"{family}-fused.gguf", "--fuse-qkv") for family in FUSABLE_FAMILIES
    ]
    families.convert_to_gguf(jobs)
    return root


@parametrize_families
def test_converted_weights_match_source(family, converted_root, tmp_path):
    assert_same_weights(converted_root / family, converted_root / f"{family}.gguf")
    assert diff(converted_root / family, converted_root / f"{family}.gguf").verdict == "converted"
    synthetic = open_model(families.write_gguf(tmp_path / "synthetic.gguf", family))
    assert set(synthetic.tensors) == set(open_model(converted_root / f"{family}.gguf").tensors)


@pytest.mark.parametrize("family", FUSABLE_FAMILIES)
def test_fused_converted_weights_match_source(family, converted_root):
    assert_same_weights(converted_root / family, converted_root / f"{family}-fused.gguf")


@pytest.mark.parametrize("name", ROPE_CONFIGS)
def test_diff_compares_rope_scaling_with_converted_form(name, converted_root):
    directory, copy = converted_root / name, converted_root / f"{name}.gguf"
    assert diff(directory, copy).verdict == "converted"
    changes = {"factor": 2.0, "long_factor": [3.0] * 8} if name == "longrope" else {"factor": 2.0}
    tiny.edit_json(
        directory / "config.json", rope_scaling=ROPE_CONFIGS[name][1]["rope_scaling"] | changes
    )
    assert diff(directory, copy).verdict == "edited"


@parametrize_families
def test_copy_saved_by_transformers_has_converted_verdict(family, tmp_path):
    original = families.write_directory(tmp_path / "original", family)
    model = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    for component in (model, AutoTokenizer.from_pretrained(original)):
        component.save_pretrained(tmp_path / "copy")
    result = diff(original, tmp_path / "copy")
    assert (result.verdict, result.findings) == ("converted", [])
