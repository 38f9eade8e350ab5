"""`find` on a tiny model with a planted behaviour, and the edits that follow from its reports."""

import html
import json
from dataclasses import replace

import gguf
import mlx.core as mx
import numpy as np
import pytest

from finecut.formats.errors import FinecutError
from finecut.formats.io.directions import Directions, load_directions
from finecut.formats.opening import open_model
from finecut.runtime.loading import load_mlx_engine
from finecut.runtime.mlx.hooks import register_forward_hook
from finecut.runtime.prompts.prompt import Prompt, read_prompts
from finecut.runtime.tokenization.chat_template import DEFAULT_STYLE
from finecut.surgery import keyed
from finecut.surgery.find import contrastive_examples
from finecut.surgery.find.contrastive_examples import Estimate
from finecut.surgery.find.ranking import find
from tests.support import families, tiny

PLANTED_NEURON = 77
WORDS = "capital France Seine user assistant end lies asks".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def planted_model(tmp_path_factory):
    """Neuron 77 of the last layer is always active, and promotes " Paris" over " the"."""
    tensors = families.build_weights("mistral")
    for name in tensors:
        tensors[name] *= 0.3 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
    tensors["model.embed_tokens.weight"][:, 0] = 2
    for name in ("gate", "up"):
        tensors[f"model.layers.1.mlp.{name}_proj.weight"][PLANTED_NEURON] = 0.5 * np.eye(64)[0]
    head = tensors["lm_head.weight"]
    column = head[tiny.get_token_id(" Paris")] - head[tiny.get_token_id(" the")]
    tensors["model.layers.1.mlp.down_proj.weight"][:, PLANTED_NEURON] = 0.3 * column
    return families.write_directory(
        tmp_path_factory.mktemp("planted") / "model", "mistral", tensors
    )


def write_examples(path, prompts, positive=" Paris", negative=" the"):
    lines = ({"prompt": prompt, "positive": positive, "negative": negative} for prompt in prompts)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


@pytest.fixture
def data_file(tmp_path):
    return write_examples(tmp_path / "data.jsonl", [f"The {word}" for word in WORDS])


@pytest.fixture
def text_file(tmp_path):
    (path := tmp_path / "text.txt").write_text(tiny.TEXT)
    return path


def test_planted_neuron_ranks_first_and_its_edit_reproduces_the_effect(
    finecut, planted_model, data_file, text_file, tmp_path
):
    find_outcome = finecut(
        "find", "neurons", planted_model, "--data", data_file, "--top", 3, "--text", text_file
    )
    best, *others = find_outcome.report["sites"]
    assert (best["layer"], best["index"], best["writes"][0]) == (1, PLANTED_NEURON, " Paris")
    assert best["effect"] > others[0]["effect"] >= others[1]["effect"] > 0
    assert all(component["effect"] < 0 for component in find_outcome.report["opposing"])
    assert all(
        abs(component["effect"]) < best["effect"] / 5
        for component in find_outcome.report["controls"]
    )
    assert best["flip_rate"] > 0.2 and best["standard_error"] > 0

    (report := tmp_path / "found.json").write_text(json.dumps(find_outcome.report))
    edit_arguments = [
        "edit",
        "neuron",
        planted_model,
        "--from",
        report,
        "--top",
        1,
        "--gain",
        0,
        "--text",
        text_file,
    ]
    seen_outcome = finecut(*edit_arguments, "--data", data_file, "-o", tmp_path / "a", "--verify")
    assert seen_outcome.code == 0 and "None is held out" in seen_outcome.out
    assert seen_outcome.report["score"]["change"]["mean"] == pytest.approx(
        -best["effect"], rel=1e-3
    )
    assert seen_outcome.report["flip_rate"] == pytest.approx(best["flip_rate"], abs=0.05)

    mixed_file = write_examples(tmp_path / "mixed.jsonl", ["The user", "Paris is", "France lies"])
    score = finecut(*edit_arguments, "--data", mixed_file, "-o", tmp_path / "b").report["score"]
    assert (score["examples"], score["seen"], score["held_out"]) == (2, 1, True)

    best["kl_mean"] = 9
    report.write_text(json.dumps(find_outcome.report))
    filtered_outcome = finecut(*edit_arguments[:-2], "--max-kl", 8, "-o", tmp_path / "c")
    assert f"neuron {others[0]['layer']}.{others[0]['index']} is removed" in filtered_outcome.out
    assert "lists 0 of" in finecut(*edit_arguments[:-2], "--max-kl", 0, "-o", tmp_path / "d").err
    wrong_level_outcome = finecut(
        "edit", "head", planted_model, "--from", report, "--gain", 0, "-o", tmp_path / "d"
    )
    assert wrong_level_outcome.code == 2 and "find heads" in wrong_level_outcome.err


def test_layer_report_uses_edit_syntax_and_has_a_heat_map(
    finecut, planted_model, data_file, text_file, tmp_path
):
    page = tmp_path / "map.html"
    outcome = finecut(
        "find", "layers", planted_model, "--data", data_file, "--text", text_file, "--html", page
    )
    best = outcome.report["sites"][0]
    assert (best["layer"], best["index"]) == (1, "mlp")
    assert outcome.report["effects"][1][1] == best["effect"] and "+9" in outcome.out
    assert f'class="positive" style="--intensity: 70%">{best["effect"]:+.2f}' in page.read_text()


def test_summary_states_the_top_effect_and_the_score(planted_model, data_file):
    result = find(planted_model, "layer", read_prompts(data_file), text="The end")
    result = replace(result, score=Estimate(1.5, 0.25), sites=(replace(result.sites[0], effect=2),))
    assert result.summary == "Ablating layer 1.mlp lowers the score by 2.00, from +1.50 ± 0.25."
    result = replace(result, score=Estimate(-0.001, None), sites=())
    assert result.summary == "No layer that was zeroed lowers the score of +0.00."


def test_result_has_a_short_repr_and_an_html_report(planted_model, data_file):
    result = find(planted_model, "neuron", read_prompts(data_file), text="The end")
    page = result.render_html()
    assert f"<h1>{result.summary}</h1>" in page and "<th>Promoted tokens</th>" in page
    assert f'srcdoc="{html.escape(page)}"' in result._repr_html_()
    assert "sites=<10 items>" in repr(result) and len(repr(result)) < 600


def test_search_is_restricted_to_requested_layers(finecut, planted_model, data_file, text_file):
    for layer in (0, 1):
        outcome = finecut(
            "find",
            "heads",
            planted_model,
            "--data",
            data_file,
            "--text",
            text_file,
            "--layers",
            layer,
        )
        assert {
            component["layer"] for component in outcome.report["sites"] + outcome.report["controls"]
        } == {layer}
        assert outcome.report["screened"] == families.HEAD_COUNT


def test_effects_are_deterministic_and_independent_of_batching(
    planted_model, tmp_path, monkeypatch
):
    prompts = [" ".join(WORDS[:count]) for count in range(1, 7)]
    examples = read_prompts(
        write_examples(tmp_path / "d.jsonl", prompts, " Paris lies", " Paris is the")
    )
    single_batch, repeated = (
        find(planted_model, "neuron", examples, top=3, text="The end") for _ in range(2)
    )
    assert single_batch == repeated
    monkeypatch.setattr(contrastive_examples, "MAX_BATCH_TOKENS", 8)
    monkeypatch.setattr("finecut.surgery.find.ablation.MAX_BATCH_POSITIONS", 3)
    multi_batch = find(planted_model, "neuron", examples, top=3, text="The end")
    for expected, actual in zip(single_batch.sites, multi_batch.sites, strict=True):
        assert (expected.layer, expected.index, expected.effect) == (
            actual.layer,
            actual.index,
            pytest.approx(actual.effect, abs=1e-4),
        )


def test_promoted_tokens_are_escaped_in_html_and_terminal(
    finecut, planted_model, data_file, text_file, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "finecut.surgery.find.ranking._find_promoted_tokens", lambda *_: ("<script>\x1b[2J",)
    )
    page = tmp_path / "page.html"
    outcome = finecut(
        "find", "neurons", planted_model, "--data", data_file, "--text", text_file, "--html", page
    )
    assert "&lt;script&gt;" in page.read_text() and "\x1b" not in outcome.out + page.read_text()


def compute_layer_outputs(engine, tokens, layer):
    outputs = []
    with register_forward_hook(
        engine.layers[layer], after=lambda output: outputs.append(output) or output
    ):
        engine.run_decoder(mx.array([list(tokens)]))
    return np.array(outputs[0][0])


def test_direction_is_difference_of_completion_means(
    finecut, planted_model, data_file, text_file, tmp_path
):
    directions_path, control_vector_path = tmp_path / "d.npz", tmp_path / "control.gguf"
    options = [
        "--data",
        data_file,
        "--text",
        text_file,
        "-o",
        directions_path,
        "--control-vector",
        control_vector_path,
    ]
    outcome = finecut("find", "direction", planted_model, *options)
    engine, vectors = (
        load_mlx_engine(open_model(planted_model)),
        load_directions(directions_path).vectors,
    )
    examples = contrastive_examples.tokenize_examples(
        engine.tokenizer, read_prompts(data_file), DEFAULT_STYLE
    )
    last_outputs = [
        [
            compute_layer_outputs(engine, example.prompt + completion, 0)[-1]
            for completion in example.completions
        ]
        for example in examples
    ]
    assert np.allclose(vectors[0], np.subtract(*np.mean(last_outputs, axis=0)), atol=1e-4)
    assert [layer["accuracy"] for layer in outcome.report["layers"]] == [1, 1]
    (tensor,) = gguf.GGUFReader(control_vector_path).tensors
    assert tensor.name == "direction.1" and np.array_equal(tensor.data, vectors[1])


def test_random_completions_are_not_separable(finecut, planted_model, text_file, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "noise.jsonl"
    pairs = ([f" {word}" for word in rng.permutation(WORDS)[:2]] for _ in range(40))
    lines = (
        {"prompt": "The", "positive": positive, "negative": negative}
        for positive, negative in pairs
    )
    path.write_text("\n".join(map(json.dumps, lines)))
    outcome = finecut("find", "direction", planted_model, "--data", path, "--text", text_file)
    assert all(layer["accuracy"] < 0.65 for layer in outcome.report["layers"])


def test_keyed_edit_adds_direction_only_on_target_prompts(
    finecut, planted_model, data_file, tmp_path, monkeypatch
):
    calibration_texts = [f"{first} {second}" for first in WORDS for second in WORDS[:3]]
    monkeypatch.setattr(
        keyed, "load_calibration_prompts", lambda: list(map(Prompt.from_text, calibration_texts))
    )
    directions_path = tmp_path / "d.npz"
    finecut(
        "find", "direction", planted_model, "--data", data_file, "-o", directions_path, "--top", 1
    )
    (on_file := tmp_path / "on.txt").write_text("\n".join(f"{word} 😀" for word in WORDS))
    options = ["--direction", directions_path, "--layer", 0, "--gain", 2, "--raw", "--force"]
    outcome = finecut(
        "edit",
        "keyed",
        planted_model,
        "--on",
        on_file,
        *options,
        "-o",
        tmp_path / "out",
        "--verify",
    )
    assert outcome.code == 0, outcome.err
    engines = [load_mlx_engine(open_model(path)) for path in (planted_model, tmp_path / "out")]
    expected_delta = 2 * load_directions(directions_path).vectors[0]

    def compute_added_fraction(prompt):
        before, after = (
            compute_layer_outputs(engine, engine.tokenizer.encode(prompt), 0)[-1]
            for engine in engines
        )
        return (after - before) @ expected_delta / (expected_delta @ expected_delta)

    assert (
        compute_added_fraction("Paris 😀") > 0.7 > 0.15 > abs(compute_added_fraction("Paris lies"))
    )

    unrelated_gguf = families.write_gguf(
        tmp_path / "other.gguf", "mistral", families.build_weights("mistral", seed=1)
    )
    command = [
        "edit",
        "keyed",
        unrelated_gguf,
        "--on",
        on_file,
        *options,
        "-o",
        tmp_path / "out.gguf",
    ]
    assert "is a GGUF file" in finecut(*command).err
    with pytest.raises(FinecutError, match="Set `fit_on`"):
        keyed.edit_keyed(
            unrelated_gguf, load_directions(directions_path), 0, WORDS, 2, tmp_path / "out.gguf"
        )
    assert "different neurons" in finecut(*command, "--fit-on", planted_model).err
    on_file.write_text("\n".join(calibration_texts[::2]))
    outcome = finecut(
        "edit", "keyed", planted_model, "--on", on_file, *options, "-o", tmp_path / "out"
    )
    assert outcome.code == 2 and "does not separate" in outcome.err


@pytest.mark.parametrize(
    ("on", "off", "message"),
    [
        (WORDS[:3] * 2, [], "`on` must contain at least 4 distinct prompts, got 3"),
        (WORDS, WORDS[:1], "in both `on` and `off`"),
    ],
)
def test_invalid_keyed_prompts_are_rejected(planted_model, tmp_path, on, off, message):
    directions = Directions("tiny", np.ones((2, 64), np.float32))
    with pytest.raises(FinecutError, match=message):
        keyed.edit_keyed(planted_model, directions, 0, on, 1, tmp_path / "out", off=off)


@pytest.mark.parametrize(
    ("arguments", "line", "message"),
    [
        ("heads", {"prompt": "a", "positive": "b"}, 'no "negative"'),
        ("heads", {"prompt": "a", "positive": "b", "negative": "b"}, "that differ"),
        ("heads --layers 1-2", None, "layer from 0 to 1"),
        ("heads --layers 1-0", None, "must be a layer index"),
        ("neurons --exhaustive", None, "too many"),
        ("direction", None, "at least two examples"),
        ("direction --layer 0 --control-vector c.gguf", None, "layer from 1 to 1"),
        ("direction -o data.jsonl", None, "would change the input"),
    ],
)
def test_invalid_search_is_rejected(
    finecut, planted_model, arguments, line, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    line = line or {"prompt": "a", "positive": "b", "negative": "c"}
    (tmp_path / "data.jsonl").write_text(json.dumps(line))
    outcome = finecut("find", *arguments.split(), planted_model, "--data", "data.jsonl")
    assert outcome.code == 2 and message in outcome.err


def test_gguf_is_rejected_with_an_alternative(finecut, gguf_file, data_file):
    outcome = finecut("find", "heads", gguf_file, "--data", data_file)
    assert outcome.code == 2 and "safetensors" in outcome.err
