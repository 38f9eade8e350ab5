"""Byte-level `audit verify`: a declared edit passes, and each kind of tampering fails."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from finecut.audit.verify.verification import verify
from finecut.formats.errors import FinecutError
from finecut.formats.opening import open_model
from finecut.formats.writer import write_model
from tests.formats.test_writer import build_test_ban_patch
from tests.support import tiny


@pytest.fixture
def edited(model_directory, tmp_path):
    return write_model(
        open_model(model_directory), build_test_ban_patch(), tmp_path / "edited"
    ).path


def is_verified(original, received):
    try:
        return verify(original, received).passed
    except FinecutError:
        return False


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("write_checkpoint", [tiny.write_directory, tiny.write_gguf])
def test_any_flipped_byte_fails(write_checkpoint, shards, tmp_path):
    tensors = tiny.build_weights() | {"model.norm.bias": np.ones(3, np.float32)}  # Needs padding.
    original = write_checkpoint(tmp_path / "original", tensors, shards=shards)
    received = write_model(
        open_model(original), build_test_ban_patch(), tmp_path / f"out/edited{original.suffix}"
    ).path
    assert is_verified(original, received)
    rng = np.random.default_rng(0)
    for file in (
        path
        for path in (tmp_path / "out").rglob("*")
        if path.is_file() and "manifest" not in path.name
    ):
        size = file.stat().st_size
        is_weight_file = file.suffix != ".json"
        offsets = [*range(40), *rng.integers(0, 1500, 25), size - 1] if is_weight_file else []
        for offset in [*offsets, *rng.integers(0, size, 10)]:
            tiny.flip_byte(file, offset)
            assert not is_verified(original, received), (file.name, offset)
            tiny.flip_byte(file, offset)
    assert is_verified(original, received)


def test_flipped_byte_in_declared_row_fails_and_is_located(model_directory, edited, finecut):
    head = open_model(edited).get_raw_arrays()["lm_head.weight"]
    tiny.flip_byte(head.path, head.offset + 300 * head.row_bytes)
    outcome = finecut("audit", "verify", model_directory, edited)
    assert (outcome.code, outcome.report["verdict"]) == (1, "failed")
    assert [(tensor["name"], tensor["rows"]) for tensor in outcome.report["tensors"]] == [
        ("lm_head.weight", [[300, 301]])
    ]


def test_trailing_bytes_in_gguf_fail(gguf_file, tmp_path):
    received = write_model(
        open_model(gguf_file), build_test_ban_patch(), tmp_path / "out.gguf"
    ).path
    received.write_bytes(received.read_bytes() + b"\0")
    assert "outside its tensors" in verify(gguf_file, received).findings[0].message


@pytest.mark.parametrize(
    "name",
    [
        "model-extra.safetensors",
        "adapter_config.json",
        "pytorch_model.bin",
        "chat_template.jinja",
        "additional_chat_templates/tools.jinja",
        "custom_generate/generate.py",
        "merges.txt",
        "unheard.of",
    ],
)
def test_extra_loadable_file_fails(model_directory, edited, name):
    (edited / name).parent.mkdir(exist_ok=True)
    (edited / name).write_text("{}")
    assert [finding.subject for finding in verify(model_directory, edited).findings] == [name]


def test_model_card_license_and_signature_are_ignored(model_directory, edited, finecut):
    for name in ("README.md", "LICENSE", "model.sig", ".gitattributes"):
        (edited / name).write_text("text")
    outcome = finecut("audit", "verify", model_directory, edited)
    assert (outcome.code, outcome.out.split(":")[0]) == (0, "Verified")


def test_resharding_after_edit_passes(model_directory, edited):
    arrays = list(load_file(edited / "model.safetensors").items())
    (edited / "model.safetensors").unlink()
    save_file(dict(arrays[:5]), edited / "model-00001-of-00002.safetensors")
    save_file(dict(arrays[5:]), edited / "model-00002-of-00002.safetensors")
    assert verify(model_directory, edited).passed


@pytest.mark.parametrize(
    "falsify",
    [
        lambda edit: edit["steps"][1].update(ids=[300]),
        lambda edit: edit["steps"][1].update(sink=10),
        lambda edit: edit["steps"].pop(),
        lambda edit: edit["tensors"][-1].update(rows=[[0, 384]]),
        lambda edit: edit["after"].update(weights="0" * 64),
        lambda edit: edit["files"].clear(),
    ],
)
def test_falsified_manifest_fails(model_directory, edited, falsify):
    manifest = json.loads((edited / "finecut-manifest.json").read_text())
    falsify(manifest["edits"][0])
    tiny.write_json(edited / "finecut-manifest.json", manifest)
    assert not verify(model_directory, edited).passed


def test_unedited_model_with_manifest_fails(model_directory, edited):
    assert not verify(
        model_directory, model_directory, manifest=edited / "finecut-manifest.json"
    ).passed


def test_different_original_fails(edited, tmp_path):
    other = tiny.write_directory(tmp_path / "other", tiny.build_weights(seed=1))
    result = verify(other, edited)
    assert not result.passed
    assert "is not that model" in result.findings[0].message


def test_verification_starts_from_any_model_in_history(model_directory, edited, tmp_path):
    twice = write_model(open_model(edited), build_test_ban_patch((5,)), tmp_path / "twice").path
    for start, numbers in [(model_directory, [1, 2]), (edited, [2])]:
        result = verify(start, twice)
        assert (result.passed, [edit.number for edit in result.edits]) == (True, numbers)
    assert not verify(twice, twice).passed


def test_sidecar_is_optional_but_must_match(gguf_file, tmp_path, finecut):
    model = open_model(gguf_file)
    first, _ = (
        write_model(model, build_test_ban_patch((token_id,)), tmp_path / f"{token_id}.gguf").path
        for token_id in (5, 6)
    )
    shutil.copy(tmp_path / "6.manifest.json", tmp_path / "5.manifest.json")
    assert finecut("audit", "verify", gguf_file, first).code == 1
    (tmp_path / "5.manifest.json").unlink()
    assert finecut("audit", "verify", gguf_file, first).code == 0


def test_missing_manifest_is_an_error(model_directory, finecut):
    outcome = finecut("audit", "verify", model_directory, model_directory)
    assert outcome.code == 2
    assert "has no manifest" in outcome.err
    with pytest.raises(FinecutError, match="pass the file with `manifest`"):
        verify(model_directory, model_directory)


def test_repr_is_short(model_directory, edited):
    for index in range(100):
        (edited / f"extra-{index}.json").write_text("{}")
    text = repr(verify(model_directory, edited))
    assert text.startswith("Verification(verdict='failed'") and "findings=<100 items>" in text
    assert len(text) < 500
