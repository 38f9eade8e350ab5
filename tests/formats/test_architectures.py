"""The architecture table is the only source of per-architecture facts."""

import ast
import re
from pathlib import Path

import pytest

from finecut.formats.architectures import (
    check_layer_index,
    find_family,
    get_layer_count,
    has_inverse_logit_scale,
    load_families,
    load_inverse_scale_prefixes,
    load_mlx_support,
)
from finecut.formats.errors import FinecutError
from finecut.formats.layout.tied_heads import derive_head_name, list_untie_restrictions
from finecut.formats.opening import open_model
from tests.support import families, tiny

ROOT = Path(__file__).parents[2]
SOURCE_DIRECTORIES = ("api", "formats", "runtime", "surgery", "audit", "recipes", "cli")
ALLOWED_NAMES = {
    # GGUF's name for any byte-level BPE tokenizer, not the architecture.
    ("formats/tokenizer", "gpt2"),
    ("audit/metadata", "gpt2"),
}


def list_architecture_names():
    support = load_mlx_support()
    return {
        *(name for family in load_families().values() for name in family.model_types),
        *(family.gguf for family in load_families().values()),
        *(name for entry in list_untie_restrictions() for name in entry.architectures),
        *support.batched_decoding,
        *support.softcapped_attention,
        *support.prefix_caching,
        *support.gated_delta_modules,
        *support.module_aliases,
        *support.stripped_prefixes,
        *load_inverse_scale_prefixes(),
    }


def find_quoted_names(source, names):
    """Return the `names` that are a string literal in `source`, or one of its alternatives."""
    literals = (
        node.value
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    words = {word for text in literals for word in re.split("[|()]", text)}
    words.discard(".git")  # A directory, not the architecture `git`.
    return names & {word.strip(".^$\\") for word in words}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("model_type == 'phi3'", {"phi3"}),
        ("name.endswith(('.qwen3_5', '.qwen3_next'))", {"qwen3_5", "qwen3_next"}),
        (r"re.compile(r'^((model|gpt_neox)\.)+')", {"gpt_neox"}),
        ("print('Convert it for llama.cpp.')  # 'llama'", set()),
    ],
)
def test_quoted_architecture_names_are_detected(source, expected):
    assert find_quoted_names(source, list_architecture_names()) == expected


def test_source_code_quotes_no_architecture_name():
    names = list_architecture_names()
    paths = [path for name in SOURCE_DIRECTORIES for path in (ROOT / name).rglob("*.py")]
    violations = [
        f"{path.relative_to(ROOT)}: {name}"
        for path in paths
        for name in find_quoted_names(path.read_text("utf-8"), names)
        if (path.parent.relative_to(ROOT).as_posix(), name) not in ALLOWED_NAMES
    ]
    assert paths
    assert not violations, "Move these facts to formats/data/architectures.toml."


@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "qwen3_next", "granite"])
def test_runtime_entry_does_not_add_a_layout(tmp_path, model_type):
    assert model_type in list_architecture_names()
    model = open_model(tiny.write_directory(tmp_path / "model", model_type=model_type))
    assert find_family(model) is None


@pytest.mark.parametrize(
    ("model_type", "expected"), [("granitemoe", True), ("minicpm3", True), ("cohere", False)]
)
def test_inverse_logit_scale_matches_by_prefix(tmp_path, model_type, expected):
    model = open_model(tiny.write_directory(tmp_path / "model", model_type=model_type))
    assert has_inverse_logit_scale(model) == expected


@pytest.mark.parametrize(
    ("embedding", "expected_head"),
    [
        ("gpt_neox.embed_in", "embed_out"),
        ("language_model.embed_tokens", "language_model.lm_head"),
        ("thinker.model.embed_tokens", "lm_head"),
    ],
)
def test_unversioned_untie_step_keeps_its_head_names(embedding, expected_head):
    assert derive_head_name(f"{embedding}.weight", None) == f"{expected_head}.weight"


def test_layer_range_excludes_draft_layers(tmp_path):
    model = open_model(families.write_gguf(tmp_path / "model.gguf", "qwen3_5"))
    assert get_layer_count(model) == 2
    check_layer_index(model, 1)
    for layer in (-1, 2):
        with pytest.raises(FinecutError, match=f"no layer {layer}. Choose a layer from 0 to 1"):
            check_layer_index(model, layer)


def test_layer_count_argument_replaces_a_missing_config_value(tmp_path):
    model = open_model(tiny.write_directory(tmp_path / "model", num_hidden_layers=None))
    assert get_layer_count(model) == 0
    check_layer_index(model, 1, layer_count=2)
    with pytest.raises(FinecutError, match="from 0 to 1"):
        check_layer_index(model, 2, layer_count=2)
