"""`audit measure`: its metrics against reference implementations, its limits and its report."""

import json
from html import escape

import numpy as np
import pytest
lazy import mlx.core as mx
lazy from mlx_lm.utils import load_model

from benchmarks.support.measure_peers import measure_with_llama_perplexity
from finecut.audit.measure import comparison, hidden_states
from finecut.audit.measure.comparison import Text, measure
from finecut.audit.measure.logits import LogitSource, score_positions
from finecut.audit.measure.metrics import bootstrap_flip_interval
from finecut.formats.errors import FinecutError
from finecut.formats.opening import open_model
from finecut.formats.patch.trigger_steps import GrowStep
from finecut.formats.writer import write_model
from finecut.runtime.generation import Settings, generate
from finecut.runtime.lm_head import VOCABULARY_BLOCK, LmHead
from finecut.runtime.matrix import WeightMatrix
from finecut.runtime.prompts.prompt import Message, Prompt
from tests.formats.test_writer import build_test_ban_patch
from tests.support import tiny
from tests.surgery.test_trigger_steps import (
    ROW_COUNT,
    TOKENIZER_SIZE,
    build_test_trigger,
    write_untied_edit,
)

PROMPTS = ["Paris is", "中文 的", "The user asks"]
TEXT = " ".join(np.random.default_rng(0).choice(tiny.TEXT.split(), 800))


def build_noisy_weights(scale=0.002):
    rng = np.random.default_rng(1)
    return {
        name: values + rng.normal(0, scale, values.shape).astype(np.float32)
        for name, values in tiny.build_weights(tied=False).items()
    }


@pytest.fixture
def original(tmp_path):
    return tiny.write_directory(tmp_path / "original", tied=False, dtype=np.float32)


@pytest.fixture
def perturbed(tmp_path):
    return tiny.write_directory(
        tmp_path / "perturbed", build_noisy_weights(), tied=False, dtype=np.float32
    )


def compute_log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def compute_mlx_lm_log_probabilities(path, sequences):
    network, _ = load_model(path)
    return [compute_log_softmax(network(mx.array([tokens[:-1]]))[0]) for tokens in sequences]


@pytest.mark.parametrize("offset", [0, -100])
def test_blockwise_scores_match_full_float64_logits(offset):
    rng, size = np.random.default_rng(0), 2 * VOCABULARY_BLOCK + 77
    weights = rng.normal(size=(size, 16)).astype(np.float32)
    hidden = rng.normal(size=(2, 90, 16)).astype(np.float32)
    hidden[1] = hidden[0] + 0.2 * hidden[1]
    matrix = WeightMatrix(
        lambda start, stop: weights[start:stop], weights.shape, True, VOCABULARY_BLOCK
    )
    logit_source = LogitSource(LmHead(matrix, np.full(size, offset, np.float32)), size)
    targets = rng.integers(size, size=90)
    scores = score_positions(logit_source, logit_source, hidden, targets)
    p, q = compute_log_softmax(hidden @ weights.T)
    assert np.allclose(scores["kl"], (np.exp(p) * (p - q)).sum(axis=1), atol=2e-5)
    assert (scores["received"]["top_id"] == q.argmax(axis=1)).all()
    assert np.allclose(scores["original"]["top_probability"], np.exp(p.max(axis=1)), atol=2e-5)
    assert np.allclose(scores["received"]["loss"], -q[range(90), targets], atol=1e-4)


def test_text_metrics_match_mlx_lm(original, perturbed, monkeypatch):
    monkeypatch.setattr(hidden_states, "_TOKENS_PER_BATCH", 150)
    monkeypatch.setattr(hidden_states, "_POSITIONS_PER_TASK", 40)
    (result,) = measure(original, perturbed, on=Text(TEXT, 100)).received
    tokens = tiny.build_tokenizer().encode(TEXT).ids
    windows = [tokens[start : start + 100] for start in range(0, len(tokens), 100)]
    p, q = (
        np.concatenate(compute_mlx_lm_log_probabilities(model, windows))
        for model in (original, perturbed)
    )
    targets = [token for window in windows for token in window[1:]]
    flips, kl = p.argmax(axis=1) != q.argmax(axis=1), (np.exp(p) * (p - q)).sum(axis=1)
    assert (result.positions, result.flips) == (len(tokens) - len(windows), flips.sum())
    assert result.flip_interval[0] < result.flip_rate < result.flip_interval[1]
    assert result.kl_mean == pytest.approx(kl.mean(), rel=1e-3)
    assert result.kl_percentiles["99"] == pytest.approx(np.percentile(kl, 99), rel=1e-3)
    assert result.worst_flips[0].kl == pytest.approx(kl[flips].max(), rel=1e-3)
    perplexity = np.exp(-q[range(len(q)), targets].mean())
    assert result.received_perplexity == pytest.approx(perplexity, rel=1e-4)
    assert result.probability_bands[0].flips == flips[np.exp(p.max(axis=1)) < 0.25].sum()
    for sample in result.samples:
        text = "".join(span.text for span in sample.spans)
        assert text == tiny.build_tokenizer().decode(windows[sample.unit][1:])


@pytest.mark.parametrize(
    "write_tiny_model",
    [tiny.write_directory, pytest.param(tiny.write_gguf, marks=pytest.mark.peers)],
)
def test_model_against_itself_has_zero_flips_and_kl(finecut, write_tiny_model, tmp_path):
    model = write_tiny_model(tmp_path / "model.gguf")
    limits = ("--max-flip-rate", 0, "--max-kl", 0)
    outcome = finecut("audit", "measure", model, model, "--max-tokens", 4, *limits)
    (result,) = outcome.report["received"]
    assert (outcome.code, outcome.report["flip_rate"], outcome.report["kl_mean"]) == (0, 0, 0)
    assert result["same_answers"] == result["greedy_answers"] == 48
    assert result["original_perplexity"] == result["received_perplexity"]


def test_identical_completion_count_matches_generate(original, perturbed):
    prompts = [f"{word} {n}" for n, word in enumerate(tiny.TEXT.split()[:20])]
    original_outputs, received_outputs = (
        generate(model, prompts, Settings(3)).outputs for model in (original, perturbed)
    )
    (result,) = measure(original, perturbed, on=prompts, max_tokens=3).received
    identical_count = sum(a == b for a, b in zip(original_outputs, received_outputs, strict=True))
    assert 0 < result.identical_completions == identical_count < 20


def test_limits_apply_to_each_model_and_the_original_loads_once(
    finecut, original, perturbed, tmp_path, monkeypatch
):
    loaded_names, load_engine = [], comparison.load_engine

    def record_load(model):
        loaded_names.append(model.name)
        return load_engine(model)

    monkeypatch.setattr(comparison, "load_engine", record_load)
    (text := tmp_path / "text.txt").write_text(TEXT)
    copy = tiny.write_directory(tmp_path / "copy", tied=False, dtype=np.float32)
    command = ("audit", "measure", original, copy, perturbed, "--text", text, "--context", 64)
    outcome = finecut(*command, "--max-kl", 1e-5)
    assert (outcome.code, loaded_names) == (1, ["original", "copy", "perturbed"])
    assert [len(entry["failures"]) for entry in outcome.report["received"]] == [0, 1]
    assert finecut(*command, "--max-kl", 1e-5).report == outcome.report
    assert finecut(*command, "--max-flip-rate", outcome.report["flip_rate"]).code == 0
    assert finecut(*command, "--max-flip-rate", outcome.report["flip_rate"] - 1e-4).code == 1


def test_ban_flips_are_intended_and_other_flips_are_collateral(original, perturbed, tmp_path):
    completions = [output.tokens for output in generate(original, PROMPTS, Settings(16)).outputs]
    banned = completions[0][:3]
    ban_only = write_model(open_model(original), build_test_ban_patch(banned), tmp_path / "banned")
    ban_and_noise = write_model(
        open_model(perturbed), build_test_ban_patch(banned), tmp_path / "both"
    )
    received = ban_only.path, ban_and_noise.path
    clean, mixed = measure(original, *received, on=PROMPTS, max_tokens=16).received
    banned_count = sum(token in banned for completion in completions for token in completion)
    assert clean.flips == clean.ban.intended == banned_count
    assert clean.ban.collateral == 0
    assert mixed.ban.intended == banned_count < mixed.flips == banned_count + mixed.ban.collateral
    assert not mixed.worst_flips[0].intended


def test_choices_are_ranked_by_total_log_probability(original, tmp_path):
    other = tiny.write_directory(
        tmp_path / "other", build_noisy_weights(0.08), tied=False, dtype=np.float32
    )
    words = tiny.TEXT.split()
    questions = [
        Prompt((Message("user", f"{word} {n}"),), choices=("x", "q"), answer=n % 2)
        for n, word in enumerate(words)
    ]
    result = measure(original, other, on=questions).received[0].choices
    chats = [f"<|im_start|>user\n{q.text}<|im_end|>\n<|im_start|>assistant\nx" for q in questions]
    sequences = [tiny.build_tokenizer().encode(chat).ids for chat in chats]
    ids = [*map(tiny.get_token_id, "xq")]
    original_correct, received_correct = (
        np.array([p[-1, ids].argmax() for p in compute_mlx_lm_log_probabilities(model, sequences)])
        == [question.answer for question in questions]
        for model in (original, other)
    )
    assert result.original_accuracy == original_correct.mean()
    assert result.received_accuracy == received_correct.mean()
    lost = np.flatnonzero(original_correct & ~received_correct).tolist()
    gained = np.flatnonzero(received_correct & ~original_correct).tolist()
    assert [change.unit for change in result.right_to_wrong] == lost != []
    assert [change.unit for change in result.wrong_to_right] == gained != []


def test_only_completion_positions_are_scored(original, perturbed):
    prompt = Prompt((Message("user", TEXT[:200]),), completion="Paris is the capital")
    (result,) = measure(original, perturbed, on=[prompt]).received
    assert result.positions == len(tiny.build_tokenizer().encode(prompt.completion).ids)
    assert (result.greedy_completions, result.flip_interval) == (0, None)


def test_prompts_can_be_dicts(original, perturbed):
    records = [{"prompt": "Paris is", "completion": " the capital"}]
    prompts = [Prompt((Message("user", "Paris is"),), completion=" the capital")]
    assert measure(original, perturbed, on=records) == measure(original, perturbed, on=prompts)


def test_html_report_marks_every_flip_and_escapes_text(finecut, original, perturbed, tmp_path):
    line = {"prompt": "<script>a\u202e", "completion": "<img src=x> " + TEXT[:300]}
    (prompts := tmp_path / "p.jsonl").write_text(json.dumps(line))
    page = tmp_path / "page.html"
    outcome = finecut("audit", "measure", original, perturbed, "--prompts", prompts, "--html", page)
    (sample,) = outcome.report["received"][0]["samples"]
    html = page.read_text()
    assert html.count("<mark>") == sum("instead" in span for span in sample["pieces"]) > 0
    assert "&lt;script&gt;a\\u202e" in html
    assert "<script" not in html and "<img" not in html


def test_measurement_has_a_short_repr_and_renders_in_a_notebook(original, perturbed):
    result = measure(original, perturbed, on=Text(TEXT, 64))
    page, embedded = result.render_html(), result._repr_html_()
    assert page.startswith("<!doctype html>") and "<mark>" in page
    assert embedded.startswith("<iframe sandbox") and escape(page) in embedded
    assert repr(result).startswith("Measurement(passed=True, original='original'")
    assert len(repr(result)) < 500


def test_interval_widens_when_flips_cluster_in_few_prompts():
    positions = np.full(40, 100)
    assert bootstrap_flip_interval(np.full(40, 10), positions) == pytest.approx((0.1, 0.1))
    low, high = bootstrap_flip_interval(np.array([100] * 4 + [0] * 36), positions)
    assert low < 0.03 and high > 0.18


def test_padding_rows_are_ignored_unless_one_is_top_ranked(original, tmp_path):
    def write_padded_model(name, rows):
        tensors = tiny.build_weights(tied=False)
        for tensor_name in ("lm_head.weight", "model.embed_tokens.weight"):
            tensors[tensor_name] = np.concatenate([tensors[tensor_name], rows])
        size = len(tensors[tensor_name])
        return tiny.write_directory(
            tmp_path / name, tensors, tied=False, dtype="f4", vocab_size=size
        )

    zero_padded = write_padded_model("zero-padded", np.zeros((VOCABULARY_BLOCK, 64)))
    large_padded = write_padded_model(
        "large-padded", np.concatenate([np.eye(64), -np.eye(64)]) * 50
    )
    for pair in ((original, zero_padded), (zero_padded, original)):
        result = measure(*pair, on=Text(TEXT))
        assert (result.flip_rate, result.kl_mean) == (0, 0)
    assert measure(original, large_padded, on=Text(TEXT)).flip_rate == 1


def test_added_tokens_are_accepted_only_if_the_manifest_declares_them(original, tmp_path):
    edited = write_untied_edit(
        original,
        tmp_path / "e",
        GrowStep(size=ROW_COUNT + 2, sink=9),
        build_test_trigger(TOKENIZER_SIZE, ROW_COUNT + 1),
    )
    result = measure(original, edited, on=Text(TEXT))
    assert result.flip_rate == 0
    assert 0 < result.kl_mean < 0.02  # The added rows take some probability mass.
    (edited / "finecut-manifest.json").unlink()
    with pytest.raises(FinecutError, match="absent in the first and '<up0>' in the second"):
        measure(original, edited, on=Text(TEXT))


def swap_two_tokens(model):
    content = json.loads((model / "tokenizer.json").read_text())
    ids = content["model"]["vocab"]
    ids["x"], ids["y"] = ids["y"], ids["x"]
    tiny.write_json(model / "tokenizer.json", content)


def shorten_context(model):
    tiny.edit_json(model / "config.json", max_position_embeddings=50)


@pytest.mark.parametrize(
    ("change", "on", "cause"),
    [
        (
            swap_two_tokens,
            None,
            "2 token ids, and token .* is 'x' in the first and 'y' in the second",
        ),
        (
            shorten_context,
            PROMPTS,
            "plus 64 to generate, but the context length of perturbed is 50",
        ),
        (shorten_context, Text(TEXT, 64), "`context` window has 64 tokens"),
        (None, [TEXT * 3], "context length of original is 1,024"),
        (None, [], "no prompts"),
        (None, Text("x"), "too short"),
        (None, [Prompt((Message("user", "?"),), choices=("a", "b"))], 'no "answer"'),
    ],
)
def test_invalid_input_is_rejected_before_a_model_loads(
    original, perturbed, monkeypatch, change, on, cause
):
    monkeypatch.delattr(comparison, "load_engine")
    if change:
        change(perturbed)
    with pytest.raises(FinecutError, match=cause):
        measure(original, perturbed, on=on)


def test_non_finite_logits_are_rejected(original, tmp_path):
    tensors = tiny.build_weights(tied=False)
    tensors["lm_head.weight"][5, 0] = np.nan
    with pytest.raises(FinecutError, match=r"^nan gives logits that are not finite"):
        measure(
            original, tiny.write_directory(tmp_path / "nan", tensors, tied=False), on=Text(TEXT)
        )


@pytest.mark.peers
def test_gguf_metrics_match_llama_perplexity(tmp_path):
    pair = [
        tiny.write_gguf(tmp_path / f"{encoding}.gguf", tied=False, kind=encoding)
        for encoding in ("F16", "Q8_0")
    ]
    tokens = tiny.build_tokenizer().encode(TEXT * 3).ids
    text = tiny.build_tokenizer().decode(tokens[: 8 * 256 + 10])
    (tmp_path / "text").write_text(text)
    flip_rate, kl = measure_with_llama_perplexity(*pair, tmp_path / "text", tmp_path / "base", 256)
    result = measure(*pair, on=Text(text, 256, score_from=128))
    assert result.positions == 8 * 127
    assert result.flip_rate == pytest.approx(flip_rate, abs=0.005)
    assert result.kl_mean == pytest.approx(kl, rel=0.03)


@pytest.mark.peers
def test_engine_mismatch_is_reported(model_directory, gguf_file):
    result = measure(model_directory, gguf_file, on=PROMPTS, max_tokens=4)
    assert (result.engine, result.received[0].engine) == ("MLX", "llama.cpp")
    assert "differences between the engines" in result.received[0].notes[0]
