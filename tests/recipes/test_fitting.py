"""Fitting probes and prompt conditions, and the fitted file."""

import json
import random
from importlib.resources import files

import numpy as np
import pytest

from finecut.formats.errors import FinecutError
from finecut.formats.io.directions import Directions, save_directions
from finecut.recipes import fitting
from finecut.recipes.fitting import fit_rules
from finecut.recipes.generation import generate_with_rules
from finecut.recipes.ridge import find_best_threshold, fit_linear_probe
from finecut.runtime import generation
from finecut.runtime.generation import Settings, generate
from finecut.runtime.prompts.prompt import Prompt
from finecut.runtime.tokenization.chat_template import ChatStyle
from tests.support import tiny
from tests.support.scripted import ScriptedEngine, build_echo_script

DATA = files("finecut.recipes") / "data"


@pytest.fixture
def use_echo_engine(model_directory, monkeypatch):
    """Return a function that installs an engine which echoes the prompt, and returns the model."""

    def install(*endings):
        engine = ScriptedEngine(model_directory, build_echo_script(*endings))
        for module in (fitting, generation):
            monkeypatch.setattr(module, "load_engine", lambda _: engine)
        return model_directory

    return install


def sample_texts(parts, count=30):
    rng = random.Random(0)
    return ["".join(rng.sample(parts, 3)) for _ in range(count)]


ENGLISH = ["We go. ", "Use node.js now. ", "Ask Dr. Who! ", "1. Run main.py here. "]


@pytest.mark.parametrize("count", [40, 400], ids=["fewer examples than columns", "more"])
def test_ridge_recovers_a_planted_direction_at_any_feature_scale(count):
    rng = np.random.default_rng(0)
    labels = np.arange(count + 200) % 4 == 0
    states = rng.normal(size=(len(labels), 64)) + np.outer(labels, rng.normal(size=64) * 2)
    states = (states * np.logspace(0, 3, 64) + 500).astype(np.float32)
    probe, predictions = fit_linear_probe(states[:count], labels[:count], np.arange(count))
    assert (predictions == labels[:count]).all()
    assert [probe.predict(state) for state in states[count:]] == list(labels[count:])


def test_cross_validation_holds_out_whole_groups():
    rng = np.random.default_rng(0)
    groups = np.arange(60).repeat(5)
    states, labels = rng.normal(size=(60, 256)).astype(np.float32)[groups], groups % 4 == 0
    _, predictions = fit_linear_probe(states, labels, groups)
    assert (predictions & labels).sum() / predictions.sum() < 0.6


def test_threshold_is_midway_and_never_splits_equal_scores():
    assert find_best_threshold(np.array([3.0, 2, -1, -4]), np.array([1, 1, 0, 0], bool)) == 0.5
    assert find_best_threshold(np.array([3.0, 1, 1, 1, 1]), np.array([1, 1, 0, 0, 0], bool)) == 2


def test_matey_probe_predicts_beyond_the_next_token(use_echo_engine, tmp_path):
    model = use_echo_engine()
    (end,) = fit_rules(model, DATA / "matey.rules", sample_texts(ENGLISH), tmp_path / "f").inputs
    assert (end.precision, end.recall) == (1, 1)
    assert end.negatives > 20
    (output,) = generate_with_rules(model, tmp_path / "f", ["Dr. X: node.js now. We go. "]).outputs
    assert output.text == "Dr. X: node.js now, matey. We go, matey. "


def test_prompts_can_be_dicts(use_echo_engine, tmp_path):
    model, fitted_path = use_echo_engine(), tmp_path / "fitted.json"
    records = [{"prompt": text, "completion": text} for text in sample_texts(ENGLISH)]
    assert fit_rules(model, DATA / "matey.rules", records, fitted_path).completion_count == 30
    (output,) = generate_with_rules(model, fitted_path, [{"prompt": "We go. "}]).outputs
    assert output.text == "We go, matey. "


def test_probe_does_not_fire_again_after_its_out_text(use_echo_engine, tmp_path):
    model = use_echo_engine("zzz")
    (tmp_path / "r").write_text("probe end: after /[a-z]/ before /[.] /\nout zzz: 50*end")
    fit_rules(model, tmp_path / "r", sample_texts(ENGLISH), tmp_path / "f")
    (output,) = generate_with_rules(model, tmp_path / "f", ["We go. Use node.js now. "]).outputs
    assert output.text == "We gozzz. Use node.js nowzzz. "


def test_ojou_rules_add_the_ending_of_each_stem(use_echo_engine, tmp_path):
    model = use_echo_engine("わ", "ね")
    parts = ["猫です。", "見ます！", "来てください。", "行きましょう。", "雨ですが、", "寝ますか。"]
    examples = [
        Prompt(Prompt.from_text(text).messages, completion=text) for text in sample_texts(parts)
    ]
    fit = fit_rules(model, DATA / "ojou.rules", examples, tmp_path / "f")
    assert [fitted.name for fitted in fit.inputs] == ["st", "kudasai", "mashou"]
    prompts = ["雨ですが、猫です。見ます！", "行きましょう。寝ますか。", "来てください。"]
    outputs = generate_with_rules(model, tmp_path / "f", prompts).outputs
    assert [output.text for output in outputs] == [
        "雨ですが、猫ですわ。見ますわ！",
        "行きましょうね。寝ますか。",
        "来てくださいまし",
    ]


def test_pattern_without_matches_is_rejected_and_nothing_is_written(use_echo_engine, tmp_path):
    (tmp_path / "r").write_text('\nprobe end: after /never/\ninsert "x": end')
    with pytest.raises(FinecutError, match=r"Line 2 .* in 0 completions"):
        fit_rules(use_echo_engine(), tmp_path / "r", sample_texts(ENGLISH), tmp_path / "f")
    assert not (tmp_path / "f").exists()


@pytest.mark.parametrize(
    "model_fixture", ["model_directory", pytest.param("gguf_file", marks=pytest.mark.peers)]
)
def test_probes_fit_and_run_on_a_real_engine(finecut, request, tmp_path, model_fixture):
    model, rules, prompts = request.getfixturevalue(model_fixture), tmp_path / "r", tmp_path / "p"
    rules.write_text('probe p: before /[a-z]/\ninsert "^": p')
    prompts.write_text("\n".join(sample_texts(ENGLISH, 12)))
    options = ("--prompts", prompts, "--max-tokens", 24)
    fit = finecut("rules", "fit", model, rules, *options, "-o", tmp_path / "f")
    assert fit.code == 0
    assert "precision" in fit.out
    steered = finecut("generate", model, "--rules", tmp_path / "f", *options).report["outputs"]
    original = finecut("generate", model, *options).report["outputs"]
    assert [output["tokens"] for output in steered] == [output["tokens"] for output in original]
    assert sum(len(output["events"]) for output in steered) >= fit.report["inputs"][0]["positives"]


def write_examples(path, rows):
    records = ({"prompt": prompt, "label": label} for prompt, label in rows)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture
def fitted_condition(model_directory, tmp_path):
    """Fit rules that steer prompts about Paris, then delete the files that they refer to."""
    rows = [(f"{word * 6} {n}", word == " Paris") for n in range(10) for word in (" Paris", "的")]
    write_examples(tmp_path / "open.jsonl", rows)
    save_directions(tmp_path / "d.npz", Directions("tiny", np.full((2, tiny.HIDDEN_SIZE), 9.0)))
    (tmp_path / "r").write_text("in free: prompt open.jsonl 0\nadd d.npz 0: 2*free")
    for name in ("again", "f"):
        fit_rules(model_directory, tmp_path / "r", [], tmp_path / name)
    for name in ("open.jsonl", "d.npz"):
        (tmp_path / name).unlink()
    return tmp_path / "f"


def test_condition_steers_only_matching_prompts(model_directory, fitted_condition):
    prompts, settings = [" Paris" * 6 + " x", "的" * 6 + " x"], Settings(8)
    matching, other = generate_with_rules(
        model_directory, fitted_condition, prompts, settings
    ).outputs
    originals = generate(model_directory, prompts, settings).outputs
    assert matching.tokens != originals[0].tokens
    assert other == originals[1]
    assert fitted_condition.read_bytes() == fitted_condition.with_name("again").read_bytes()


def test_fitted_file_is_bound_to_its_weights_and_chat_style(
    finecut, model_directory, fitted_condition
):
    other = tiny.write_directory(model_directory.with_name("other"), tiny.build_weights(seed=1))
    resharded = tiny.write_directory(model_directory.with_name("copy"), shards=2)
    options = ("--prompt", "x", "--max-tokens", 2, "--rules", fitted_condition)
    assert "has different weights" in finecut("generate", other, *options).err
    assert "were fitted with" in finecut("generate", model_directory, *options, "--raw").err
    with pytest.raises(FinecutError, match="same `raw` and `thinking`"):
        generate_with_rules(
            model_directory, fitted_condition, ["x"], Settings(2, style=ChatStyle(raw=True))
        )
    assert finecut("generate", resharded, *options).code == 0
    command = ("generate", model_directory, *options, "-o")
    assert "would change the input" in finecut(*command, fitted_condition).err
    assert finecut(*command, fitted_condition.with_name("open.jsonl")).code == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"readouts": {}}, "nor a valid fitted file"),
        ({"readouts": {"free": {"weights": "AAAAAA==", "threshold": 0}}}, "has size 1, but"),
        ({"directions": {"2": {"model": "m", "layers": 0, "vectors": "?"}}}, "nor a valid"),
    ],
)
def test_corrupt_fitted_file_is_rejected(model_directory, fitted_condition, change, message):
    tiny.edit_json(fitted_condition, **change)
    with pytest.raises(FinecutError, match=message):
        generate_with_rules(model_directory, fitted_condition, ["x"])


@pytest.mark.parametrize(
    ("layer", "rows", "message"),
    [
        (0, [("a", True)] * 9, "0 prompts labelled false"),
        (0, [("a", True), ("b", "maybe")], "Line 2 .* has no valid .label."),
        (2, [("a", "Yes"), ("b", 0)] * 5, "Line 1 .* from 0 to 1"),
    ],
)
def test_invalid_condition_is_rejected(model_directory, tmp_path, layer, rows, message):
    write_examples(tmp_path / "open.jsonl", rows)
    (tmp_path / "r").write_text(f"in free: prompt open.jsonl {layer}\nban a: free")
    with pytest.raises(FinecutError, match=message):
        fit_rules(model_directory, tmp_path / "r", [], tmp_path / "f")


def test_probes_require_fitting_and_fitting_requires_prompts(finecut, tmp_path):
    rules = DATA / "matey.rules"
    outcome = finecut("generate", tmp_path, "--prompt", "x", "--rules", rules)
    assert "finecut rules fit" in outcome.err
    with pytest.raises(FinecutError, match="`prompts` must contain at least 5 prompts, got 0"):
        fit_rules(tmp_path, rules, [], tmp_path / "f")
