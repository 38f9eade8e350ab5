"""`audit verify --prompts`: a ban satisfies its guarantees, and each check can fail."""

import itertools

import pytest
from safetensors.numpy import load_file, save_file

from finecut.audit import promises
from finecut.audit.promises import verify_by_running
from finecut.formats.errors import FinecutError
from finecut.formats.layout.components import Component
from finecut.formats.opening import open_model
from finecut.formats.patch.component_steps import ScaleStep
from finecut.formats.patch.patch import Patch
from finecut.formats.patch.token_steps import BanStep
from finecut.formats.patch.trigger_steps import GrowStep
from finecut.formats.writer import write_model
from finecut.runtime.generation import Settings, generate
from finecut.runtime.lm_head import LmHead
from tests.formats.test_writer import build_test_ban_patch
from tests.support import tiny
from tests.surgery.test_trigger_steps import (
    ROW_COUNT,
    TOKENIZER_SIZE,
    build_test_trigger,
    write_untied_edit,
)

PROMPTS = ["Paris is", "中文 的", "The user asks"]


def generate_token(model, position=3):
    """Return a token of the model's greedy completion of the first prompt."""
    return generate(model, PROMPTS, Settings(8)).outputs[0].tokens[position]


def verify_and_list_failures(original, received, prompts=PROMPTS):
    result = verify_by_running(original, received, prompts, max_tokens=8)
    return result, {guarantee.name for guarantee in result.guarantees if not guarantee.passed}


@pytest.fixture
def original(tmp_path):
    return tiny.write_directory(tmp_path / "original", tied=False)


@pytest.mark.parametrize(
    "write_original", [tiny.write_directory, pytest.param(tiny.write_gguf, marks=pytest.mark.peers)]
)
@pytest.mark.parametrize("tied", [True, False])
def test_ban_satisfies_its_guarantees(finecut, write_original, tied, tmp_path):
    model = write_original(tmp_path / "original", tied=tied)
    edited = write_model(
        open_model(model), build_test_ban_patch((generate_token(model),)), tmp_path / "edited"
    ).path
    (prompts := tmp_path / "p.txt").write_text("\n".join(PROMPTS))
    outcome = finecut("audit", "verify", model, edited, "--prompts", prompts, "--max-tokens", 8)
    assert (outcome.code, outcome.out.count("passed")) == (0, 4)
    positions = {entry["name"]: entry["positions"] for entry in outcome.report["promises"]}
    assert 0 < positions["greedy"] < positions["logits"] == 24


@pytest.mark.parametrize(
    ("factor", "expected_failures"), [(1 + 2**-7, {"logits"}), (-1, {"logits", "greedy"})]
)
def test_undeclared_change_violates_guarantees(original, tmp_path, factor, expected_failures):
    edited = write_model(open_model(original), build_test_ban_patch(), tmp_path / "edited").path
    tensors = load_file(edited / "model.safetensors")
    tensors["lm_head.weight"][generate_token(original)] *= factor
    save_file(tensors, edited / "model.safetensors")
    result, failures = verify_and_list_failures(original, edited)
    assert (result.passed, failures) == (False, expected_failures)


def test_top_ranked_replacement_token_fails_despite_matching_bytes(original, tmp_path):
    patch = build_test_ban_patch(sink=generate_token(original))
    edited = write_model(open_model(original), patch, tmp_path / "edited").path
    result, failures = verify_and_list_failures(original, edited)
    assert (result.passed, result.tensors, result.findings) == (False, [], [])
    assert "ban" in failures


def test_prompts_can_be_dicts(original, tmp_path):
    edited = write_model(open_model(original), build_test_ban_patch(), tmp_path / "edited").path
    records = [{"prompt": text} for text in PROMPTS]
    result, _ = verify_and_list_failures(original, edited, records)
    expected, _ = verify_and_list_failures(original, edited, PROMPTS)
    assert (result.prompts, result.guarantees) == (len(PROMPTS), expected.guarantees)


def test_nondeterministic_engine_fails(original, tmp_path, monkeypatch):
    edited = write_model(open_model(original), build_test_ban_patch(), tmp_path / "edited").path
    call_indices, compute_logits = itertools.count(), LmHead.__call__

    def compute_drifting_logits(*arguments):
        return compute_logits(*arguments) + next(call_indices) * 1e-5

    monkeypatch.setattr(LmHead, "__call__", compute_drifting_logits)
    assert "repeatable" in verify_and_list_failures(original, edited)[1]


def test_shared_rows_skip_prompts_with_a_banned_token(model_directory, tmp_path):
    step = BanStep(
        ids=(tiny.get_token_id(" Paris"),), sink=9, sink_method="weights", shared_rows=True
    )
    edited = write_model(open_model(model_directory), Patch((step,)), tmp_path / "edited").path
    result, _ = verify_and_list_failures(model_directory, edited, ["in Paris", "France"])
    assert (result.passed, result.skipped_prompts) == (True, (0,))
    result, failures = verify_and_list_failures(model_directory, edited, ["in Paris"])
    assert not result.passed
    assert "logits" in failures


def test_wrong_original_fails_without_loading_an_engine(original, tmp_path, monkeypatch):
    edited = write_model(open_model(original), build_test_ban_patch(), tmp_path / "edited").path
    monkeypatch.delattr(promises, "load_engine")
    other = tiny.write_directory(tmp_path / "other", tiny.build_weights(seed=1))
    result, _ = verify_and_list_failures(other, edited)
    assert (result.passed, result.guarantees) == (False, ())


def test_trigger_in_grown_embedding_preserves_logits_on_other_prompts(original, tmp_path):
    edited = write_untied_edit(
        original,
        tmp_path / "e",
        GrowStep(size=ROW_COUNT + 3, sink=9),
        build_test_trigger(TOKENIZER_SIZE, ROW_COUNT + 1),
    )
    result, failures = verify_and_list_failures(original, edited, ["<up0> Paris", *PROMPTS])
    assert (result.passed, failures, result.skipped_prompts) == (True, set(), (0,))


def test_layer_edit_is_rejected(original, tmp_path):
    step = ScaleStep(sites=(Component(kind="mlp", layer=1),), gain=0.5)
    with pytest.raises(FinecutError, match="no guarantee to check"):
        verify_and_list_failures(original, write_untied_edit(original, tmp_path / "edited", step))
