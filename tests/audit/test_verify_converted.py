"""`apply` and `audit verify` on converted and quantized models."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from finecut.audit.verify.projection import project_change
from finecut.audit.verify.verification import verify
from finecut.formats.errors import FinecutError
from finecut.formats.opening import open_model
from finecut.formats.patch.patch import Patch
from finecut.formats.patch.token_steps import BanStep
from finecut.surgery.apply import apply
from tests.support import families, stacked, tiny
from tests.support.stacked import (
    BAN_PATCH,
    PATCH_HISTORY,
    TRIGGER_PATCH,
    build_head_patch,
    write_edited_model,
)

MANIFEST = "finecut-manifest.json"


@pytest.fixture
def original(tmp_path):
    return families.write_directory(tmp_path / "original", "llama")


@pytest.fixture
def release(original, tmp_path):
    return write_edited_model(original, tmp_path / "release")


def quantize_with_mlx(directory, bits=4):
    """Quantize with mlx-lm's converter, which drops the manifest."""
    return tiny.write_mlx(directory.with_name(f"{directory.name}-{bits}bit"), directory, bits)


def list_statuses(result):
    return [edit.status for edit in result.edits]


def scale_row(directory, name, row, factor):
    arrays = load_file(directory / "model.safetensors")
    arrays[name][row] *= factor
    save_file(arrays, directory / "model.safetensors", metadata={"format": "pt"})


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_every_edit_type_is_intact_after_quantization(original, release, finecut, bits):
    outcome = finecut(
        "audit",
        "verify",
        original,
        quantize_with_mlx(release, bits),
        "--manifest",
        release / MANIFEST,
    )
    assert (outcome.code, outcome.report["compared"]) == (0, "values"), outcome.out
    assert [edit["status"] for edit in outcome.report["edits"]] == ["intact"] * len(PATCH_HISTORY)
    assert "can hide" in outcome.out


def test_edits_are_lost_in_quantized_original(original, release, tmp_path):
    for received in (
        quantize_with_mlx(original),
        families.write_gguf(tmp_path / "q.gguf", "llama", ggml_type="Q8_0"),
        original,
    ):
        result = verify(original, received, manifest=release / MANIFEST)
        assert (result.passed, list_statuses(result)) == (False, ["lost"] * len(PATCH_HISTORY))
        assert (result.tensors, result.findings) == ([], [])


@pytest.mark.parametrize(
    ("gain", "status"), [(0.6, "weakened"), (-0.25, "exceeded"), (1.02, "lost")]
)
def test_different_gain_is_not_intact(original, tmp_path, gain, status):
    declared = write_edited_model(original, tmp_path / "declared", [build_head_patch(0.25)])
    actual = write_edited_model(original, tmp_path / "actual", [build_head_patch(gain)])
    result = verify(original, quantize_with_mlx(actual, 8), manifest=declared / MANIFEST)
    assert (result.passed, list_statuses(result)) == (False, [status])
    assert result.edits[0].fraction == pytest.approx((1 - gain) / 0.75, abs=0.02)


def test_edit_below_noise_level_is_undetermined_and_fails(original, tmp_path):
    small_edit = write_edited_model(original, tmp_path / "small-edit", [build_head_patch(0.98)])
    result = verify(original, quantize_with_mlx(small_edit, 2), manifest=small_edit / MANIFEST)
    assert (result.passed, list_statuses(result)) == (False, ["undetermined"])


def test_margin_bounds_error_of_estimated_fraction():
    rng = np.random.default_rng(0)
    for fraction in rng.uniform(0, 1.5, 100):
        before, change, noise = rng.normal(size=(3, 8, 64)).astype(np.float32)
        received = before + fraction * change + 0.3 * noise
        models = before, before + change, before + change, received
        outcome = project_change(
            [lambda start, stop, values=values: values[start:stop] for values in models],
            np.arange(8),
        )
        assert abs(outcome.fraction - fraction) <= outcome.margin < 0.25


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("model.layers.0.self_attn.q_proj.weight", 7),
        ("model.embed_tokens.weight", 20),
        ("lm_head.weight", 20),
    ],
)
def test_undeclared_row_is_located(original, release, finecut, name, row):
    scale_row(release, name, row, -1)
    outcome = finecut(
        "audit", "verify", original, quantize_with_mlx(release), "--manifest", release / MANIFEST
    )
    assert outcome.code == 1
    assert [(tensor["name"], tensor["rows"]) for tensor in outcome.report["tensors"]] == [
        (name, [[row, row + 1]])
    ]


def test_undeclared_row_is_located_when_edits_are_lost(original, release, tmp_path):
    partly = write_edited_model(original, tmp_path / "partly", [BAN_PATCH])
    scale_row(partly, "model.embed_tokens.weight", 20, -1)
    result = verify(original, quantize_with_mlx(partly), manifest=release / MANIFEST)
    assert list_statuses(result) == ["intact"] + ["lost"] * (len(PATCH_HISTORY) - 1)
    assert [tensor.rows for tensor in result.tensors] == [((20, 21),)]


def test_ban_is_intact_only_if_rows_equal_replacement_row(original, tmp_path):
    banned = write_edited_model(original, tmp_path / "banned", [BAN_PATCH])
    scale_row(banned, "lm_head.weight", 301, 1.02)  # Far below the 4-bit quantization error.
    assert list_statuses(
        verify(original, quantize_with_mlx(banned), manifest=banned / MANIFEST)
    ) == ["weakened"]


def test_dropped_suppress_list_passes_with_note(original, tmp_path):
    banned = write_edited_model(original, tmp_path / "banned", [BAN_PATCH])
    received = quantize_with_mlx(banned)
    tiny.edit_json(received / "generation_config.json", suppress_tokens=None)
    result = verify(original, received, manifest=banned / MANIFEST)
    assert result.passed, result
    assert "suppress list was dropped" in result.edits[0].note


def test_trigger_missing_from_tokenizer_is_not_intact(original, tmp_path):
    triggered = write_edited_model(original, tmp_path / "triggered", [TRIGGER_PATCH])
    (triggered / "tokenizer.json").write_bytes((original / "tokenizer.json").read_bytes())
    (edit,) = verify(original, quantize_with_mlx(triggered), manifest=triggered / MANIFEST).edits
    assert edit.status != "intact"


def test_claim_on_all_tensors_is_too_broad_and_hides_no_change(original, tmp_path):
    banned = write_edited_model(original, tmp_path / "banned", [BAN_PATCH])
    scale_row(banned, "model.layers.0.mlp.up_proj.weight", 3, -1)
    manifest = json.loads((banned / MANIFEST).read_text())
    claim = {"before": "0" * 64, "after": "1" * 64}
    manifest["edits"][0]["tensors"] += [
        claim | {"name": name} for name in open_model(original).tensors
    ]
    tiny.write_json(banned / MANIFEST, manifest)
    for received in (banned, quantize_with_mlx(banned)):
        result = verify(original, received, manifest=banned / MANIFEST)
        assert "too broad to verify" in result.findings[0].message
        assert [tensor.rows for tensor in result.tensors] == [((3, 4),)]


def test_too_many_rank_one_updates_are_too_broad(original, tmp_path):
    result = verify(
        original,
        write_edited_model(original, tmp_path / "tuned", [Patch((stacked.RANK_ONE_STEP,) * 17)]),
    )
    assert not result.passed
    assert "17 rank-one updates to layer 1" in result.findings[0].message


def test_paths_in_manifest_are_not_followed(original, release, tmp_path, finecut):
    (tmp_path / "outside").write_text("secret")
    manifest = json.loads((release / MANIFEST).read_text())
    manifest["original"]["name"] = str(tmp_path / "outside")
    manifest["edits"][0]["files"][0]["name"] = "../outside"
    tiny.write_json(release / MANIFEST, manifest)
    assert finecut("audit", "verify", original, release).code == 1
    assert finecut("apply", original, "--from", release, "-o", tmp_path / "out").code == 0
    assert (tmp_path / "outside").read_text() == "secret"


@pytest.mark.parametrize("container", ["directory", "gguf"])
def test_manifest_alone_rebuilds_model_byte_for_byte(original, tmp_path, container):
    source = (
        original
        if container == "directory"
        else families.write_gguf(tmp_path / "m.gguf", "llama", ggml_type="Q4_0")
    )
    write_edited_model(source, tmp_path / "first/model")
    (manifest,) = (tmp_path / "first").rglob("*manifest.json")
    apply(source.rename(tmp_path / "renamed"), manifest, tmp_path / "second/model")
    first, second = (
        {
            path.name: path.read_bytes()
            for path in (tmp_path / directory_name).rglob("*")
            if path.is_file()
        }
        for directory_name in ("first", "second")
    )
    assert first == second


@pytest.mark.parametrize("encoding", ["F16", "Q8_0", "Q4_1", "mlx"])
def test_apply_transfers_history_to_another_format(original, release, tmp_path, encoding):
    target = (
        quantize_with_mlx(original)
        if encoding == "mlx"
        else families.write_gguf(tmp_path / "t.gguf", "llama", ggml_type=encoding)
    )
    apply(target, release, tmp_path / "out")
    exact, cross_format = verify(target, tmp_path / "out"), verify(original, tmp_path / "out")
    assert (exact.passed, exact.compared) == (True, "bytes")
    assert (cross_format.passed, cross_format.compared) == (True, "values"), cross_format


def test_requantization_tolerance_hides_no_change_in_ablated_head(original, tmp_path):
    removed = write_edited_model(original, tmp_path / "removed", [build_head_patch(0)])
    arrays = load_file(removed / "model.safetensors")
    arrays["model.layers.1.self_attn.o_proj.weight"][5, 32:48] = [0.3, -0.3] * 8
    save_file(arrays, removed / "model.safetensors", metadata={"format": "pt"})
    result = verify(original, quantize_with_mlx(removed), manifest=removed / MANIFEST)
    assert [tensor.rows for tensor in result.tensors] == [((5, 6),)]


@pytest.mark.parametrize("family", families.FAMILIES)
def test_edits_transfer_across_formats_in_every_family(family, tmp_path):
    source = families.write_directory(tmp_path / "directory", family)
    shared_rows = family in ("gpt2", "gemma2")
    ban = (
        Patch((BanStep(ids=(300,), sink=9, sink_method="weights", shared_rows=True),))
        if shared_rows
        else BAN_PATCH
    )
    release = write_edited_model(source, tmp_path / "release", [ban, build_head_patch(0.25)])
    target = families.write_gguf(tmp_path / "target.gguf", family, ggml_type="Q8_0")
    apply(target, release, tmp_path / "out.gguf")
    assert list_statuses(verify(source, tmp_path / "out.gguf")) == ["intact", "intact"]
    assert list_statuses(verify(source, target, manifest=release / MANIFEST)) == ["lost", "lost"]


def test_lm_head_is_untied_if_only_target_is_tied(original, tmp_path):
    untied = write_edited_model(original, tmp_path / "untied", [Patch(BAN_PATCH.steps[:1])])
    (untied / MANIFEST).unlink()
    banned = write_edited_model(untied, tmp_path / "banned", [Patch(BAN_PATCH.steps[1:])])
    assert verify(original, quantize_with_mlx(banned), manifest=banned / MANIFEST).passed
    assert apply(original, banned, tmp_path / "out").added_bytes > 0
    assert verify(original, tmp_path / "out").passed


@pytest.mark.parametrize("change", [0.05, 1.0])
def test_apply_rejects_different_model(release, tmp_path, change):
    other = families.build_weights("llama", seed=1)
    tensors = {
        name: values + change * (other[name] - values)
        for name, values in families.build_weights("llama").items()
    }
    target = families.write_gguf(tmp_path / "other.gguf", "llama", tensors, ggml_type="Q4_0")
    with pytest.raises(FinecutError, match="is not the model that these edits were made for"):
        apply(target, release / MANIFEST, tmp_path / "out.gguf")


@pytest.mark.parametrize("patch", PATCH_HISTORY)
def test_apply_rejects_already_edited_target_without_manifest(original, tmp_path, patch):
    already_edited = write_edited_model(original, tmp_path / "edited", [patch])
    for target in (already_edited, quantize_with_mlx(already_edited)):
        with pytest.raises(FinecutError, match="already has"):
            apply(target, already_edited, tmp_path / "out")


def test_apply_skips_edits_that_target_already_has(original, release, tmp_path):
    result = apply(
        write_edited_model(original, tmp_path / "partial", PATCH_HISTORY[:2]),
        release,
        tmp_path / "out",
    )
    assert (result.skipped_edits, len(result.edits)) == (2, len(PATCH_HISTORY) - 2)
    assert (tmp_path / "out" / MANIFEST).read_bytes() == (release / MANIFEST).read_bytes()
