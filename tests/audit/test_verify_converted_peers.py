"""Verify a real model with stacked edits after llama.cpp's converter and quantizer."""

import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from finecut.audit.verify.verification import verify
from finecut.formats.errors import FinecutError
from finecut.formats.opening import open_model
from finecut.surgery.apply import apply
from finecut.surgery.ban import ban
from finecut.surgery.selection.selectors import Selectors
from tests.support import families, stacked, tiny
from tests.support.programs import SMOL, convert_to_q4_k_m, run_program

pytestmark = pytest.mark.peers
MANIFEST = Path(__file__).parents[1] / "manifests/v1-smollm2-ban-trigger-head.json"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The edited model, rebuilt from a stored manifest that contains a trained trigger."""
    directory = tmp_path_factory.mktemp("release") / "edited"
    apply(SMOL, MANIFEST, directory)
    return directory


def test_stacked_edits_are_intact_in_q4_k_m(release, tmp_path, finecut):
    outcome = finecut(
        "audit", "verify", SMOL, convert_to_q4_k_m(release, tmp_path), "--manifest", MANIFEST
    )
    assert outcome.code == 0, outcome.out
    assert [edit["status"] for edit in outcome.report["edits"]] == ["intact"] * 3


def test_undeclared_row_is_located(release, tmp_path, finecut):
    name, copy = "model.layers.12.mlp.down_proj.weight", shutil.copytree(release, tmp_path / "copy")
    arrays = load_file(release / "model.safetensors")
    arrays[name][100] *= 1.3
    save_file(arrays, copy / "model.safetensors", metadata={"format": "pt"})
    outcome = finecut(
        "audit", "verify", SMOL, convert_to_q4_k_m(copy, tmp_path), "--manifest", MANIFEST
    )
    assert outcome.code == 1
    assert [(tensor["name"], tensor["rows"]) for tensor in outcome.report["tensors"]] == [
        (name, [[100, 101]])
    ]


def test_unedited_q4_k_m_fails_until_edits_are_applied(smol_q4, tmp_path):
    result = verify(SMOL, smol_q4, manifest=MANIFEST)
    assert [edit.status for edit in result.edits] == ["lost"] * 3
    assert (result.tensors, result.findings) == ([], [])
    apply(smol_q4, MANIFEST, tmp_path / "applied.gguf")
    assert verify(smol_q4, tmp_path / "applied.gguf").passed
    assert verify(SMOL, tmp_path / "applied.gguf").passed


def test_apply_rejects_base_model_of_fine_tune(tmp_path):
    with pytest.raises(FinecutError, match="is not the model"):
        apply("HuggingFaceTB/SmolLM2-135M", MANIFEST, tmp_path / "out")


@pytest.mark.parametrize("use_imatrix", [False, True])
def test_ban_is_intact_in_q6_k_lm_head(tmp_path, use_imatrix):
    source = families.write_directory(tmp_path / "original", "llama", hidden_size=256)
    ban(source, Selectors(ids=range(260, 360, 3)), tmp_path / "banned")
    families.convert_to_gguf([(tmp_path / "banned", tmp_path / "f32.gguf")])
    options = []
    if use_imatrix:
        (tmp_path / "text.txt").write_text(tiny.TEXT * 20)
        options = ["--imatrix", tmp_path / "imatrix.gguf"]
        imatrix_arguments = "-f", tmp_path / "text.txt", "-c", 128, "-t", 1, "--process-output"
        run_program(
            "llama-imatrix", "-m", tmp_path / "f32.gguf", *imatrix_arguments, "-o", options[1]
        )
    run_program("llama-quantize", *options, tmp_path / "f32.gguf", tmp_path / "q4.gguf", "Q4_K_M")
    assert open_model(tmp_path / "q4.gguf").tensors["output.weight"].encoding.name == "Q6_K"
    result = verify(
        source, tmp_path / "q4.gguf", manifest=tmp_path / "banned/finecut-manifest.json"
    )
    assert result.passed, result


def test_signature_covers_manifest_and_passes_verify(model_directory, tmp_path):
    release = stacked.write_edited_model(model_directory, tmp_path / "release")
    private_key, public_key = tmp_path / "key.pem", tmp_path / "key.pub"
    run_program(
        "openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", private_key
    )
    run_program("openssl", "ec", "-in", private_key, "-pubout", "-out", public_key)
    signature = "--signature", release / "model.sig"
    run_program("model_signing", "sign", "key", release, "--private_key", private_key, *signature)
    verify_command = (
        "model_signing",
        "verify",
        "key",
        release,
        "--public_key",
        public_key,
        *signature,
    )
    run_program(*verify_command)
    assert verify(model_directory, release).passed
    with (release / "finecut-manifest.json").open("a") as manifest:
        manifest.write(" ")
    with pytest.raises(RuntimeError, match="Hash mismatch"):
        run_program(*verify_command)
