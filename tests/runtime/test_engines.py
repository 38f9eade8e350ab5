"""The engines compute the same logits as mlx-lm, transformers and llama.cpp for each family."""

import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest
lazy from mlx_lm.utils import load_model

from finecut.formats.errors import FinecutError
from finecut.formats.opening import open_model
from finecut.runtime import loading, resources
from finecut.runtime.decoding import decode
from finecut.runtime.loading import load_engine
from finecut.runtime.mlx import batch, kv_cache
from finecut.runtime.mlx import engine as mlx_engine
from finecut.runtime.mlx.cpu import kernels
from finecut.runtime.mlx.hooks import register_forward_hook
from tests.formats.test_writer import build_test_ban_patch
from tests.runtime.test_decoding import PROMPTS, Recorder
from tests.support import families, tiny

TOKENS = list(range(20, 110))
SLIDING_WINDOW_CONFIGS = {"gemma3_text": {"sliding_window": 16}}


def compute_logits(path):
    engine = load_engine(open_model(path))
    return engine.head(engine.compute_hidden_states(TOKENS))


def load_reference_network(path):
    network, _ = load_model(path)
    network.set_dtype(mx.float32)
    return network


def assert_slots_are_independent_and_rewind(engine, tolerance):
    batch_recorders, single_recorder = [Recorder(), Recorder(0, 4, 1), Recorder()], Recorder()
    completion = decode(engine, PROMPTS[:3], 7, hooks=batch_recorders, batch=3)[1]
    decode(engine, PROMPTS[1:2], 7, hooks=[single_recorder], batch=3)
    assert batch_recorders[1].distinct == single_recorder.distinct
    expected = engine.head(
        engine.compute_hidden_states([*PROMPTS[1], *completion.tokens[:-1]])[-1:]
    )[0]
    assert np.allclose(single_recorder.last[1], expected, atol=tolerance)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_logits_and_gradients_match_mlx_lm(family, tmp_path):
    path = families.write_directory(
        tmp_path / family, family, **SLIDING_WINDOW_CONFIGS.get(family, {})
    )
    engine, reference = load_engine(open_model(path)), load_reference_network(path)
    tokens = mx.array([TOKENS])
    assert np.allclose(
        engine.head(engine.compute_hidden_states(TOKENS)), reference(tokens)[0], atol=2e-3
    )
    assert_slots_are_independent_and_rewind(engine, 2e-3)

    def compute_gradient(embedding, compute_output, log_softmax):
        def compute_loss(offset):
            with register_forward_hook(embedding, after=lambda rows: rows + offset):
                return log_softmax(compute_output())[0, :, 5].sum()

        return np.array(mx.grad(compute_loss)(mx.zeros((1, len(TOKENS), 64))))

    actual_gradient = compute_gradient(
        engine.embedding,
        lambda: engine.compute_logits(engine.run_decoder(tokens)),
        kernels.log_softmax,
    )
    embedding_name = next(
        name for name, module in engine.network.named_modules() if module is engine.embedding
    )
    reference.train()  # Qwen3.5 is differentiable only in training mode.
    expected_gradient = compute_gradient(
        dict(reference.named_modules())[embedding_name],
        lambda: reference(tokens),
        lambda logits: logits - mx.logsumexp(logits, axis=-1, keepdims=True),
    )
    assert (
        np.abs(actual_gradient - expected_gradient).max() < 2e-3 * np.abs(expected_gradient).max()
    )


@pytest.mark.parametrize(("bits", "mode"), [(4, "affine"), (3, "affine"), (4, "mxfp4")])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_quantized_logits_match_mlx_lm(family, bits, mode, tmp_path):
    source = families.write_directory(tmp_path / "float", family, dtype=np.float32)
    path = tiny.write_mlx(tmp_path / "quantized", source, bits, mode=mode)
    expected = load_reference_network(path)(mx.array([TOKENS]))[0].astype(mx.float32)
    assert np.median(np.abs(compute_logits(path) - expected)) < (0.03 if mode == "mxfp4" else 1e-4)


def test_logits_are_bit_identical_without_float32_cache(model_directory, monkeypatch):
    expected = compute_logits(model_directory)
    monkeypatch.setattr(mlx_engine, "_FLOAT32_MEMORY_FRACTION", 0)
    assert np.array_equal(compute_logits(model_directory), expected)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5"])
def test_gpu_code_path_matches_cpu_logits(family, tmp_path, monkeypatch):
    path = families.write_directory(
        tmp_path / "m", family, dtype=np.float32, **SLIDING_WINDOW_CONFIGS.get(family, {})
    )
    expected = compute_logits(path)
    for module in (kv_cache, mlx_engine, batch):
        monkeypatch.setattr(module, "is_cpu_backend", lambda: False)
    assert np.allclose(compute_logits(path), expected, atol=1e-3)
    assert_slots_are_independent_and_rewind(load_engine(open_model(path)), 1e-3)


def test_rope_parameters_of_transformers_5_are_applied(tmp_path):
    old = tiny.write_directory(tmp_path / "old", rope_theta=50.0)
    new = tiny.write_directory(tmp_path / "new", rope_parameters={"rope_theta": 50.0})
    config = new / "config.json"
    config.write_text(config.read_text().replace('"rope_theta": 10000.0,', ""))
    assert np.array_equal(compute_logits(new), compute_logits(old))
    assert not np.allclose(
        compute_logits(new), compute_logits(tiny.write_directory(tmp_path / "default"))
    )


def test_generate_imports_neither_transformers_nor_model_code(model_directory):
    (model_directory / "model_code.py").write_text("raise SystemExit('ran')")
    tiny.edit_json(model_directory / "config.json", model_file="model_code.py")
    script = (
        "import sys; from finecut.runtime.generation import Settings, generate;"
        f"generate({str(model_directory)!r}, ['Paris'], Settings(2));"
        "assert not {'transformers', 'mlx_lm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("corrupt_model", "cause"),
    [
        (lambda path: tiny.edit_json(path / "config.json", model_type="novel"), "'novel'"),
        (lambda path: tiny.edit_json(path / "config.json", model_type="cache"), "'cache'"),
        (lambda path: tiny.edit_json(path / "config.json", hidden_size=32), "config.json matches"),
        (lambda path: tiny.edit_json(path / "config.json", logit_scale=2.0), "computes its logits"),
        (lambda path: (path / "tokenizer.json").unlink(), "tokenizer"),
    ],
)
def test_unrunnable_model_is_rejected_with_cause(model_directory, corrupt_model, cause):
    corrupt_model(model_directory)
    with pytest.raises(FinecutError, match=cause):
        compute_logits(model_directory)


def test_load_rejects_unwritten_edits_missing_extra_and_insufficient_memory(
    model_directory, gguf_file, monkeypatch
):
    with pytest.raises(FinecutError, match="Write it first"):
        load_engine(build_test_ban_patch().apply(open_model(model_directory)).after)
    monkeypatch.setattr(loading, "find_spec", lambda name: None)
    with pytest.raises(FinecutError, match="`llama` extra"):
        load_engine(open_model(gguf_file))
    monkeypatch.setattr(resources, "get_memory_size", lambda: 10**9)
    with pytest.raises(FinecutError, match=r"needs about 1\.1 GB .* has 1\.0 GB"):
        load_engine(open_model(model_directory))


@pytest.mark.peers
def test_engines_agree_on_every_converted_family(tmp_path):
    directories = [
        families.write_directory(tmp_path / family, family) for family in families.FAMILIES
    ]
    options = ("--outtype", "f32", "--model-name", "tiny")
    families.convert_to_gguf([(path, path.with_suffix(".gguf"), *options) for path in directories])
    # The converter drops Gemma 3's padding rows, but not their entries in a BPE's token list.
    families.write_gguf(tmp_path / "gemma3_text.gguf", "gemma3_text")
    for directory in directories:
        engine = load_engine(open_model(directory.with_suffix(".gguf")))
        error = np.abs(
            engine.head(engine.compute_hidden_states(TOKENS)) - compute_logits(directory)
        )
        assert np.median(error) < 0.01, directory.name
        assert_slots_are_independent_and_rewind(engine, 0.1)


@pytest.mark.peers
@pytest.mark.parametrize("ggml_type", ["F16", "BF16", "Q8_0", "Q4_1", "TQ2_0"])
def test_lm_head_input_rounding_matches_ggml(ggml_type, tmp_path):
    path = families.write_gguf(tmp_path / "m.gguf", "qwen3", hidden_size=256, ggml_type=ggml_type)
    engine = load_engine(open_model(path))
    with engine.open_batch(1, 256) as engine_batch:
        hidden, expected = engine_batch.start(0, TOKENS, {})
    error = np.abs(engine.head(hidden[None])[0] - expected).mean()
    unrounded_error = np.abs(engine.head.matrix.forward(hidden[None])[0] - expected).mean()
    assert error < max(unrounded_error / 3, 1e-5)
