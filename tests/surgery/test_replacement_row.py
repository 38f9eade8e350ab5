"""The replacement row of a ban in a vocabulary that has no usable never-valid byte."""

import json

import gguf
import ml_dtypes
import numpy as np
import pytest
from blake3 import blake3
from safetensors.numpy import load_file, save_file

from finecut.audit.verify.verification import verify
from finecut.formats.errors import FinecutError
from finecut.formats.opening import open_model
from finecut.formats.patch.patch import Patch
from finecut.formats.patch.token_steps import BanStep, UntieStep
from finecut.formats.patch.trigger_steps import GrowStep
from finecut.formats.quantization import ggml
from finecut.formats.quantization.code_search import search_codes
from finecut.formats.quantization.encoding import GgmlEncoding
from finecut.formats.writer import write_model
from finecut.surgery.apply import apply
from finecut.surgery.ban import ban
from finecut.surgery.replacement import NEVER_VALID_BYTES, choose_replacement
from finecut.surgery.selection.selectors import Selectors
from tests.support import families, programs, tiny
from tests.surgery.test_ban import EMBEDDING, HEAD, PARIS, compute_mlx_logits, list_never_valid_ids
from tests.surgery.test_ban_peers import compute_llama_logits


def build_weights(tied=True):
    """Zero the never-valid bytes' rows, which leaves only valid tokens to make a row from."""
    tensors = tiny.build_weights(tied)
    alphabet = gguf.vocab.bytes_to_unicode()
    ids = [tiny.build_tokenizer().token_to_id(alphabet[byte]) for byte in NEVER_VALID_BYTES]
    tensors[EMBEDDING if tied else HEAD][ids] = 0
    return tensors


def read_head(path):
    model = open_model(path)
    return model.tensors[model.head].decode()


def build_copying_model(path):
    """Write a tied model whose layers output zero, so that it predicts its last input token."""
    tensors = build_weights()
    for name in tensors:
        tensors[name] *= not name.endswith(("o_proj.weight", "down_proj.weight"))
    return tiny.write_directory(path, tensors)


@pytest.mark.parametrize("run_model", [True, False])
@pytest.mark.parametrize("bits", [None, 4])
def test_banned_token_is_never_top_after_any_token(tmp_path, run_model, bits):
    source = build_copying_model(tmp_path / "float")
    source = tiny.write_mlx(tmp_path / "mlx", source, bits) if bits else source
    banned_ids = ban(source, PARIS, tmp_path / "out", run_model=run_model).selection.ids
    tokens = np.flatnonzero(read_head(source).any(axis=1)).tolist()
    before, after = (compute_mlx_logits(path, tokens) for path in (source, tmp_path / "out"))
    assert before.argmax(axis=1).tolist() == tokens
    assert (after[:, banned_ids].max(axis=1) < after.max(axis=1) - 1).all()
    assert np.array_equal(
        np.delete(before, banned_ids, axis=1), np.delete(after, banned_ids, axis=1)
    )


def test_mean_stays_below_a_cluster_of_equal_unlikely_rows(tmp_path):
    tensors = build_weights(tied=False)
    tensors[HEAD] *= 4
    tensors[HEAD][260:360] = cluster_row = tensors[HEAD][260] / 4
    source = tiny.write_directory(tmp_path / "in", tensors, tied=False)
    ban(source, Selectors(ids=[50]), tmp_path / "out", run_model=False)
    assert read_head(tmp_path / "out")[50] @ cluster_row < 0.95 * cluster_row @ cluster_row


def test_new_vocabulary_rows_are_never_top_after_any_token(tmp_path):
    model = open_model(build_copying_model(tmp_path / "in"))
    row_count, replacement = model.token_row_count, choose_replacement(model)
    patch = Patch(
        (
            UntieStep(),
            GrowStep(size=row_count + 8, sink=replacement.id, mean_of=replacement.mean_of),
        )
    )
    write_model(model, patch, tmp_path / "out")
    logits = compute_mlx_logits(tmp_path / "out", list(replacement.mean_of))
    assert (logits[:, row_count:].max(axis=1) < logits.max(axis=1) - 1).all()
    assert verify(
        model.path, tiny.write_mlx(tmp_path / "mlx", tmp_path / "out"), manifest=tmp_path / "out"
    ).passed


@pytest.mark.parametrize("has_never_valid_byte", [True, False])
def test_banning_a_source_token_changes_its_row(tmp_path, has_never_valid_byte):
    tensors = tiny.build_weights() if has_never_valid_byte else build_weights()
    original = tiny.write_directory(tmp_path / "original", tensors)
    first = ban(original, PARIS, tmp_path / "first", run_model=False)
    source_id = first.replacement.id or first.replacement.mean_of[0]
    second = ban(tmp_path / "first", Selectors(ids=[source_id]), tmp_path / "second")
    before, after = (read_head(tmp_path / name) for name in ("first", "second"))
    assert np.flatnonzero((before != after).any(axis=1)).tolist() == [source_id]
    assert not {source_id, *first.selection.ids} & {
        second.replacement.id,
        *(second.replacement.mean_of or ()),
    }
    quantized = tiny.write_mlx(tmp_path / "mlx", tmp_path / "second")
    assert verify(original, quantized, manifest=tmp_path / "second").passed


def test_later_ban_does_not_reuse_a_copied_valid_token(tmp_path):
    model = open_model(tiny.write_directory(tmp_path / "in", build_weights()))
    write_model(
        model,
        Patch((UntieStep(), BanStep(ids=(7,), sink=50, sink_method="model_run"))),
        tmp_path / "a",
    )
    result = ban(tmp_path / "a", PARIS, tmp_path / "b")
    assert (result.replacement.id, 7 in result.replacement.mean_of) == (None, False)


@pytest.mark.parametrize("shared_rows", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_mean_row_verifies_after_quantization_and_after_apply(tmp_path, bits, shared_rows):
    original, edited = tiny.write_directory(tmp_path / "in", build_weights()), tmp_path / "edited"
    ban(original, Selectors(ids=range(40, 100)), edited, shared_rows=shared_rows)
    quantized = tiny.write_mlx(tmp_path / "quantized", edited, bits)
    assert verify(original, quantized, manifest=edited).passed
    unedited = tiny.write_mlx(tmp_path / "unedited", original, bits)
    assert not verify(original, unedited, manifest=edited).passed
    apply(unedited, edited, tmp_path / "applied")
    assert verify(original, tmp_path / "applied").passed


@pytest.mark.parametrize("tampered_count", [1, 2])
def test_verify_fails_on_a_perturbed_mean_row(tmp_path, tampered_count):
    original, edited = tiny.write_directory(tmp_path / "in", build_weights()), tmp_path / "edited"
    ban(original, Selectors(ids=[40, 41]), edited)
    tensors = {
        name: tensor.decode().reshape(tensor.shape)
        for name, tensor in open_model(edited).tensors.items()
    }
    tensors[HEAD][40 : 40 + tampered_count] += 0.1 * tensors[HEAD][50]
    tampered = tiny.write_directory(tmp_path / "tampered", tensors, tied=False)
    result = verify(original, tiny.write_mlx(tmp_path / "mlx", tampered, 8), manifest=edited)
    assert (result.passed, result.edits[0].status) == (False, "weakened")


def test_apply_detects_a_mean_row_without_a_manifest(tmp_path):
    original, edited = tiny.write_directory(tmp_path / "in", build_weights()), tmp_path / "edited"
    ban(original, Selectors(ids=[40]), edited)
    quantized = tiny.write_mlx(tmp_path / "mlx", edited, 8)
    with pytest.raises(FinecutError, match="already has edit 1"):
        apply(quantized, edited, tmp_path / "out")


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, np.int8])
def test_mean_of_rows_with_scales_is_the_mean_of_their_products(tmp_path, dtype):
    rng = np.random.default_rng(0)
    source = tiny.write_directory(tmp_path / "in", tied=False)
    row_count = open_model(source).token_row_count
    tensors = load_file(source / "model.safetensors") | {
        HEAD: rng.uniform(-100, 100, (row_count, tiny.HIDDEN_SIZE)).astype(dtype),
        "lm_head.weight_scale": rng.lognormal(-6, 1, (row_count, 1)).astype(np.float32),
        "lm_head.bias": rng.normal(size=row_count).astype(np.float32),
    }
    save_file(tensors, source / "model.safetensors")
    sources = list(range(100, 108))
    step = BanStep(ids=(7,), mean_of=sources, sink_method="weights")
    edited = step.apply(open_model(source)).tensors
    values = edited[HEAD].decode() * edited["lm_head.weight_scale"].decode()
    expected, bias = values[sources].mean(axis=0), edited["lm_head.bias"].decode()
    assert np.linalg.norm(values[7] - expected) < 0.05 * np.linalg.norm(expected)
    assert bias[7] == pytest.approx(bias[sources].mean())


@pytest.mark.parametrize(
    "fields", [{}, {"sink": 1, "mean_of": [2, 3]}, {"mean_of": [2, 2]}, {"mean_of": [2, 7]}]
)
def test_ban_step_rejects_invalid_sources(fields):
    with pytest.raises(ValueError, match="mean_of"):
        BanStep.model_validate_json(json.dumps({"ids": [7], "sink_method": "weights"} | fields))


@pytest.mark.parametrize(
    ("name", "scale_offsets", "digest"),
    [
        ("Q6_K", [208], "a00209c8898c0cb8"),
        ("Q4_K", [0, 2], "31c3da20d9c7792b"),
        ("IQ4_XS", [0], "c0a4c653c9b20fca"),
        ("IQ3_S", [0], "795326983532d9fa"),
    ],
)
def test_code_search_is_accurate_and_its_bytes_are_pinned(name, scale_offsets, digest):
    """Existing manifests can be replayed only while these digests are unchanged."""
    kind = gguf.GGMLQuantizationType[name]
    block_type = ggml.get_block_types()[int(kind)]
    random_bytes = blake3(name.encode()).digest(64 * 2 * block_type.nbytes)
    blocks = np.frombuffer(random_bytes, np.uint8).reshape(64, 2, -1).copy()
    for offset in scale_offsets:
        blocks[..., offset : offset + 2] = np.float16([0.001]).view(np.uint8)
    rows = blocks.reshape(64, -1)
    values = gguf.dequantize(rows, kind)
    target = (values[:1] + values[1:2]) / 2
    encoded = search_codes(GgmlEncoding(name, block_type), target, rows)
    error = np.linalg.norm(gguf.dequantize(encoded, kind) - target)
    assert error < 0.7 * np.linalg.norm(values - target, axis=1).min()
    assert blake3(encoded.tobytes()).hexdigest(8) == digest


@pytest.mark.peers
@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "IQ3_S"])
def test_ban_in_a_k_or_iq_head_needs_no_ggml_and_survives_requantization(
    tmp_path, monkeypatch, kind
):
    float_gguf = families.write_gguf(tmp_path / "f32.gguf", "llama", hidden_size=256)
    types = "--output-tensor-type", kind.lower(), "--token-embedding-type", kind.lower()
    source = programs.quantize_gguf(float_gguf, tmp_path / "in.gguf", "Q8_0", *types)
    selectors, edited = Selectors(ids=[40, *list_never_valid_ids(source)]), tmp_path / "out.gguf"
    with monkeypatch.context() as patch:
        patch.setattr(ggml, "load_library", lambda: None)
        patch.setattr(ggml, "get_decoder", lambda code: None)
        result = ban(source, selectors, edited, run_model=False)
    model = open_model(edited)
    assert model.tensors[model.head].encoding.name == kind
    assert verify(source, edited).compared == "bytes" and verify(source, edited).passed
    assert verify(float_gguf, edited).passed
    requantized = programs.quantize_gguf(edited, tmp_path / "q5.gguf", "Q5_0", "--allow-requantize")
    assert verify(source, requantized).edits[0].status == "intact"
    for path in (edited, requantized):
        logits = compute_llama_logits(path, list(result.replacement.mean_of))
        assert (logits[:, 40] < logits.max(axis=1) - 1).all()
