"""Untying an LM head: its name, the config flags, the restrictions and stored manifests."""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import gemma4

from finecut.audit.verify.verification import verify
from finecut.formats.errors import FinecutError
from finecut.formats.opening import open_model
from finecut.surgery.apply import apply
from finecut.surgery.ban import ban
from finecut.surgery.selection.selectors import Selectors
from tests.support import families, tiny
from tests.support.tied_families import TIED_FAMILIES, VOCAB_SIZE
from tests.surgery.test_ban import PARIS, assert_ban_guarantee, compute_mlx_logits

MANIFEST_NAME = "finecut-manifest.json"
STORED_MANIFESTS = Path(__file__).parents[1] / "untie_manifests"
"""What `rows ban --id 7 --no-run-model` of finecut 0.2.0 wrote for each of STORED_MODELS."""
STORED_MODELS = {
    "gemma4": ("model.language_model.embed_tokens.weight", {"text_config": {}}),
    "qwen3_asr": ("thinker.model.embed_tokens.weight", {"thinker_config": {"text_config": {}}}),
}
TOKEN_7 = Selectors(ids=[7])


def write_embedding_model(directory, embedding_name, **config):
    """Write a tied model that has only an embedding matrix and a config.json."""
    matrix = np.arange(50 * 8, dtype=np.float32).reshape(50, 8) % 23
    tiny.write_directory(directory, {embedding_name: matrix}, vocab_size=50, **config)
    for path in directory.glob("tokenizer*"):
        path.unlink()
    return directory


def write_stored_model(directory, model_type):
    embedding_name, config = STORED_MODELS[model_type]
    return write_embedding_model(directory, embedding_name, model_type=model_type, **config)


def write_gemma4_wrapper(directory):
    """Write mlx-lm's seeded Gemma 4 under the tensor names that transformers saves."""
    text_config = TIED_FAMILIES["gemma4"].config | {"model_type": "gemma4_text"}
    mx.random.seed(0)
    network = gemma4.Model(gemma4.ModelArgs("gemma4", dict(text_config), VOCAB_SIZE))
    tensors = {
        name.replace("language_model.model.", "model.language_model."): np.array(values)
        for name, values in tree_flatten(network.parameters())
    }
    return tiny.write_directory(
        directory, tensors, model_type="gemma4", text_config=text_config, vocab_size=VOCAB_SIZE
    )


@pytest.mark.parametrize(
    ("embedding", "expected_head"),
    [
        ("model.embed_tokens", "lm_head"),
        ("wte", "lm_head"),
        ("transformer.wte", "lm_head"),
        ("backbone.embeddings", "lm_head"),
        ("model.decoder.embed_tokens", "lm_head"),
        ("model.language_model.embed_tokens", "lm_head"),
        ("model.text_model.embed_tokens", "lm_head"),
        ("language_model.embed_tokens", "lm_head"),
        ("language_model.model.embed_tokens", "language_model.lm_head"),
        ("language_model.model.tok_embeddings", "language_model.output"),
        ("thinker.model.embed_tokens", "thinker.lm_head"),
        ("llm.model.embed_tokens", "llm.lm_head"),
        ("gpt_neox.embed_in", "embed_out"),
        ("model.tok_embeddings", "output"),
        ("rwkv.embeddings", "head"),
    ],
)
def test_head_name_follows_wrapper_prefix(tmp_path, embedding, expected_head):
    source = write_embedding_model(tmp_path / "in", f"{embedding}.weight")
    ban(source, TOKEN_7, tmp_path / "out", run_model=False)
    banned = open_model(tmp_path / "out")
    assert set(banned.tensors) == {f"{embedding}.weight", f"{expected_head}.weight"}
    assert banned.head == f"{expected_head}.weight"
    assert verify(source, tmp_path / "out").passed


def test_nested_language_configs_are_untied(tmp_path):
    tied_config = {"tie_word_embeddings": True}
    thinker_config = tied_config | {"text_config": tied_config, "audio_config": tied_config}
    source = write_embedding_model(
        tmp_path / "in", "thinker.model.embed_tokens.weight", thinker_config=thinker_config
    )
    ban(source, TOKEN_7, tmp_path / "out", run_model=False)
    config = open_model(tmp_path / "out").config
    tied_keys = [key for key, value in config.items() if "tie_word" in key and value]
    assert tied_keys == ["thinker_config.audio_config.tie_word_embeddings"]
    assert verify(source, tmp_path / "out").passed


@pytest.mark.parametrize(
    ("config", "runtime"),
    [
        ({"model_type": "granite_switch"}, "llama.cpp's converter"),
        ({"model_type": "gemma4_assistant"}, "llama.cpp's converter"),
        ({"model_type": "mpt"}, "vLLM"),
        ({"model_type": "olmo"}, "mlx-lm"),
        ({"model_type": "lfm2-vl"}, "mlx-lm"),
        ({"model_type": "lfm2_vl"}, "mlx-lm"),
        ({"model_type": "biogpt"}, "transformers"),
        ({"model_type": "paligemma", "text_config": {"model_type": "gemma2"}}, "mlx-lm"),
    ],
)
def test_restricted_architecture_is_rejected(tmp_path, config, runtime):
    source = write_embedding_model(tmp_path / "in", "model.embed_tokens.weight", **config)
    with pytest.raises(FinecutError, match=f"{runtime} cannot load .*`shared_rows`"):
        ban(source, TOKEN_7, tmp_path / "out", run_model=False)
    assert not (tmp_path / "out").exists()


def test_restricted_gguf_architecture_is_rejected(tmp_path):
    source = tiny.write_gguf(tmp_path / "in.gguf", architecture="gemma4-assistant")
    with pytest.raises(FinecutError, match=r"llama\.cpp cannot load"):
        ban(source, PARIS, tmp_path / "out.gguf", run_model=False)


def test_gemma4_in_transformers_layout_needs_shared_rows(tmp_path, finecut):
    source, output = write_gemma4_wrapper(tmp_path / "in"), tmp_path / "out"
    rejection = finecut("rows", "ban", source, "--word", "Paris", "-o", output)
    assert rejection.code == 2
    assert "--shared-rows" in rejection.err and "mlx_lm.convert" in rejection.err
    result = ban(source, PARIS, output, shared_rows=True)
    token_ids = tiny.build_tokenizer().encode("The capital of France").ids
    assert_ban_guarantee(
        compute_mlx_logits(source, token_ids), compute_mlx_logits(output, token_ids), result
    )
    assert finecut("generate", output, "--prompt", "Hello", "--max-tokens", 2).code == 0


def test_gemma4_converted_by_mlx_lm_is_untied(tmp_path, finecut):
    original = write_gemma4_wrapper(tmp_path / "in")
    source, output = tiny.write_mlx(tmp_path / "mlx", original), tmp_path / "out"
    result = ban(source, PARIS, output)
    token_ids = tiny.build_tokenizer().encode("Paris, and Paris lies on").ids
    assert_ban_guarantee(
        compute_mlx_logits(source, token_ids), compute_mlx_logits(output, token_ids), result
    )
    assert finecut("generate", output, "--prompt", "Hello", "--max-tokens", 2).code == 0


@pytest.mark.parametrize("model_type", STORED_MODELS)
def test_stored_manifest_replays_and_verifies_byte_for_byte(tmp_path, model_type):
    source = write_stored_model(tmp_path / "original", model_type)
    manifest_path = STORED_MANIFESTS / f"{model_type}.json"
    apply(source, manifest_path, tmp_path / "out")
    # The manifest has the hash of every tensor and file that 0.2.0 wrote.
    assert (tmp_path / "out" / MANIFEST_NAME).read_bytes() == manifest_path.read_bytes()
    assert open_model(tmp_path / "out").head == "lm_head.weight"
    assert verify(source, tmp_path / "out", manifest=manifest_path).passed


def test_stored_manifest_uses_current_rules_on_another_target(tmp_path):
    embedding_name, config = STORED_MODELS["qwen3_asr"]
    target = write_embedding_model(tmp_path / "copy", embedding_name, use_cache=False, **config)
    apply(target, STORED_MANIFESTS / "qwen3_asr.json", tmp_path / "out")
    assert open_model(tmp_path / "out").head == "thinker.lm_head.weight"


def test_manifest_of_gguf_is_rejected_on_restricted_target(tmp_path):
    source = families.write_gguf(tmp_path / "in.gguf", "gpt2")
    ban(source, PARIS, tmp_path / "out.gguf", run_model=False)
    target = families.write_directory(tmp_path / "target", "gpt2")
    with pytest.raises(FinecutError, match="mlx-lm cannot load"):
        apply(target, tmp_path / "out.gguf", tmp_path / "applied")


@pytest.mark.parametrize(
    ("embedding", "expected_step"),
    [
        ("model.embed_tokens.weight", {"op": "untie"}),
        ("llm.model.embed_tokens.weight", {"op": "untie", "version": 2}),
    ],
)
def test_version_is_recorded_only_where_it_has_an_effect(tmp_path, embedding, expected_step):
    source = write_embedding_model(tmp_path / "in", embedding)
    ban(source, TOKEN_7, tmp_path / "out", run_model=False)
    manifest = json.loads((tmp_path / "out" / MANIFEST_NAME).read_text())
    assert manifest["edits"][0]["steps"][0] == expected_step
