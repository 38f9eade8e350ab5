"""`rows ban`, checked by loading its output in stock mlx-lm, which ignores the suppress list."""

import json

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model
from safetensors.numpy import load_file

from finecut.formats.errors import FinecutError
from finecut.formats.opening import open_model
from finecut.runtime import loading
from finecut.surgery.ban import ban
from finecut.surgery.replacement import NEVER_VALID_BYTES, choose_replacement
from finecut.surgery.selection.selectors import Selectors
from tests.support import tiny

PARIS = Selectors(words=["Paris"])
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def compute_mlx_logits(directory, tokens):
    model, _ = load_model(directory)
    return np.array(model(mx.array([tokens]))[0].astype(mx.float32))


def assert_ban_guarantee(before, after, result):
    banned_ids = result.selection.ids
    assert np.array_equal(
        np.delete(before, banned_ids, axis=1), np.delete(after, banned_ids, axis=1)
    )
    if result.replacement.mean_of:
        mean_logits = after[:, result.replacement.mean_of].mean(axis=1, keepdims=True)
        rounding_bound = (after.max(axis=1, keepdims=True) - mean_logits) / 4
        assert (np.abs(after[:, banned_ids] - mean_logits) < rounding_bound).all()
    else:
        assert (after[:, banned_ids] == after[:, [result.replacement.id]]).all()
    assert not np.array_equal(before[:, banned_ids], after[:, banned_ids])


def list_never_valid_ids(model):
    tokens = open_model(model).vocabulary.tokens
    return [tokens.index(bytes([byte])) for byte in NEVER_VALID_BYTES]


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("quantization", [None, {"bits": 4}, {"bits": 3}, {"mode": "mxfp4"}])
def test_ban_preserves_other_logits_even_after_a_banned_token(tmp_path, tied, quantization):
    source = tiny.write_directory(tmp_path / "float", tied=tied, shards=2)
    if quantization:
        source = tiny.write_mlx(tmp_path / "mlx", source, **quantization)
    result = ban(source, PARIS, tmp_path / "out")
    tokens = tiny.build_tokenizer().encode("Paris, and Paris lies on").ids
    assert_ban_guarantee(
        compute_mlx_logits(source, tokens), compute_mlx_logits(tmp_path / "out", tokens), result
    )
    assert (result.added_bytes > 0) == tied


def test_serialized_copy_of_tied_head_is_untied_without_added_bytes(tmp_path):
    tensors = tiny.build_weights()
    source = tiny.write_directory(tmp_path / "in", tensors | {HEAD: tensors[EMBEDDING]})
    result = ban(source, PARIS, tmp_path / "out")
    tokens = tiny.build_tokenizer().encode("Paris is").ids
    assert_ban_guarantee(
        compute_mlx_logits(source, tokens), compute_mlx_logits(tmp_path / "out", tokens), result
    )
    assert result.added_bytes == 0


def test_tied_config_with_a_different_head_is_rejected(tmp_path):
    source = tiny.write_directory(tmp_path / "in", tiny.build_weights(tied=False), tied=True)
    with pytest.raises(FinecutError, match="transformers reads one"):
        ban(source, PARIS, tmp_path / "out")


def test_result_repr_does_not_list_every_token(model_directory, tmp_path):
    result = ban(model_directory, Selectors(ids=range(40, 300)), tmp_path / "out", run_model=False)
    assert "ids=<260 items>" in repr(result.selection)
    assert repr(result).startswith("BanResult(output='out', ") and len(repr(result)) < 800


def test_shared_rows_preserve_logits_on_text_without_banned_tokens(model_directory, tmp_path):
    result = ban(model_directory, PARIS, tmp_path / "out", shared_rows=True)
    tokens = tiny.build_tokenizer().encode("The capital of France").ids
    assert_ban_guarantee(
        compute_mlx_logits(model_directory, tokens),
        compute_mlx_logits(tmp_path / "out", tokens),
        result,
    )
    assert result.added_bytes == 0
    assert "without a banned token" in result.guarantee


def test_model_that_cannot_be_untied_requires_shared_rows(tmp_path, finecut):
    for source in (
        tiny.write_directory(tmp_path / "directory", model_type="gemma2"),
        tiny.write_gguf(tmp_path / "file.gguf", architecture="gemma2"),
    ):
        command = "rows", "ban", source, "--word", "Paris", "-o", tmp_path / f"out-{source.name}"
        rejection = finecut(*command)
        assert (rejection.code, "--shared-rows" in rejection.err) == (2, True)
        assert finecut(*command, "--shared-rows", "--verify").code == 0


def test_ban_supports_unknown_architecture_with_bias_and_no_tokenizer(tmp_path):
    rng = np.random.default_rng(0)
    tensors = {HEAD: rng.normal(size=(50, 8)), "lm_head.bias": rng.normal(size=50)}
    source = tiny.write_directory(
        tmp_path / "in", tensors, tied=False, dtype="f", model_type="novel"
    )
    for file in source.glob("tokenizer*"):
        file.unlink()
    result = ban(source, Selectors(ids=[7]), tmp_path / "out")
    for values in load_file(tmp_path / "out/model.safetensors").values():
        assert values[7] == pytest.approx(
            values[[*result.replacement.mean_of]].mean(axis=0), abs=1e-6
        )
    assert (result.replacement.method, "novel" in result.replacement.run_error) == ("weights", True)


@pytest.mark.parametrize(
    "config", [{}, {"model_type": "llama"}, {"model_type": "qwen3", "vocab_size": "x"}]
)
def test_ban_supports_incomplete_config(tmp_path, finecut, config):
    source, output = tiny.write_directory(tmp_path / "in", tied=False), tmp_path / "out"
    tiny.write_json(source / "config.json", config)
    assert finecut("rows", "ban", source, "--word", "Paris", "-o", output, "--verify").code == 0
    assert finecut("audit", "diff", source, output).report["verdict"] == "edited"


def test_replacement_is_first_nonzero_never_valid_byte_without_model_run(
    model_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr("finecut.surgery.replacement.load_engine", None)
    first, second, *_ = list_never_valid_ids(model_directory)
    assert choose_replacement(open_model(model_directory)).id == first
    tensors = tiny.build_weights()
    tensors[EMBEDDING][first] = 0
    replacement = choose_replacement(open_model(tiny.write_directory(tmp_path / "zero", tensors)))
    assert (replacement.id, replacement.method) == (second, "never_valid_byte")


def test_model_run_selects_least_likely_normal_token(tmp_path):
    tensors = tiny.build_weights(tied=False)
    tensors[EMBEDDING][:, 0] = 9  # Every hidden state now points along the first axis.
    tensors[HEAD][[2, 366, 200], 0] = -9, -9, -5  # An EOS token, padding and a normal token.
    source = tiny.write_directory(tmp_path / "in", tensors, tied=False)
    replacement = choose_replacement(open_model(source), list_never_valid_ids(source))
    assert ({2, 366, 200} & set(replacement.mean_of), replacement.method) == ({200}, "model_run")


def test_replacement_is_chosen_from_weights_without_llama_cpp(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "find_spec", lambda name: None)
    tensors = tiny.build_weights()
    tensors[EMBEDDING][200:210] *= 0.05  # A cluster of untrained rows.
    source = tiny.write_gguf(tmp_path / "in.gguf", tensors)
    result = ban(source, Selectors(ids=list_never_valid_ids(source)), tmp_path / "out.gguf")
    assert set(range(200, 210)) <= set(result.replacement.mean_of)
    assert "`llama` extra" in result.replacement.run_error
    steps = json.loads((tmp_path / "out.manifest.json").read_text())["edits"][0]["steps"]
    assert steps[1]["sink_method"] == "weights"


def test_later_ban_reuses_replacement_and_extends_suppress_list(model_directory, tmp_path):
    first = ban(
        model_directory,
        Selectors(ids=list_never_valid_ids(model_directory)),
        tmp_path / "first",
        run_model=False,
    )
    second = ban(tmp_path / "first", PARIS, tmp_path / "second")
    assert (second.replacement.mean_of, second.replacement.method) == (
        first.replacement.mean_of,
        "earlier_edit",
    )
    assert json.loads((tmp_path / "second/generation_config.json").read_text()) == {
        "eos_token_id": 2,
        "suppress_tokens": sorted(first.selection.ids + second.selection.ids),
    }


def test_output_is_deterministic_and_contains_no_absolute_path(gguf_file, tmp_path, finecut):
    outputs = [tmp_path / name / "out.gguf" for name in "ab"]
    reports = [
        finecut("rows", "ban", gguf_file, "--script", "Han", "-o", output).report
        for output in outputs
    ]
    assert reports[0] == reports[1]
    assert outputs[0].read_bytes() == outputs[1].read_bytes()
    assert str(tmp_path).encode() not in json.dumps(reports).encode() + outputs[0].read_bytes()
