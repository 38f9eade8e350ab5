"""`trigger train`, on tiny models."""

import json
import subprocess
import sys

import mlx_lm
import numpy as np
import pytest
from safetensors.numpy import load_file

from finecut.audit.promises import verify_by_running
from finecut.audit.verify.verification import verify
from finecut.formats.errors import FinecutError
from finecut.formats.opening import open_model
from finecut.runtime.generation import Settings, generate
from finecut.runtime.loading import load_mlx_engine
from finecut.runtime.prompts.prompt import Message, Prompt
from finecut.surgery.apply import apply
from finecut.surgery.trigger.dataset import split_held_out
from finecut.surgery.trigger.loss import TokenizedExample, TriggerLoss
from finecut.surgery.trigger.training import Training, train
from tests.support import families, tiny

TOKENIZER_SIZE = tiny.build_tokenizer().get_vocab_size()
WORDS = ["Paris", "France", "the Seine", "the user", "capital", "end", "lies on", "asks"]
PROMPTS = [f"{a} and {b}" for a in WORDS[:4] for b in WORDS]
UNSEEN_PROMPTS = ["the assistant is", "of France", "on the capital"]
SHORT_TRAINING = Training(rows=2, steps=2, max_tokens=3)


def build_examples(completion="Paris", prompts=PROMPTS):
    return [Prompt((Message("user", prompt),), completion) for prompt in prompts]


def write_examples(path, examples):
    lines = (
        json.dumps({"prompt": example.text, "completion": example.completion})
        for example in examples
    )
    path.write_text("\n".join(lines))
    return path


def generate_first_tokens(model, prompts):
    return [output.text for output in generate(model, prompts, Settings(max_tokens=1)).outputs]


@pytest.fixture(scope="module")
def trained_models(tmp_path_factory):
    """An original, a copy with two triggers, and their results. The second needs new rows."""
    root = tmp_path_factory.mktemp("trained")
    original = tiny.write_directory(root / "original")
    training = Training(rows=6, steps=40, max_tokens=2)
    first = train(
        original, "<city>", root / "first", data=build_examples("Paris"), training=training
    )
    second = train(
        root / "first", "say", root / "both", data=build_examples(" France"), training=training
    )
    return original, root / "both", first, second


def test_trigger_activates_at_start_and_end_of_unseen_prompts(trained_models):
    original, edited, first, second = trained_models
    assert first.trigger_text == "<city><city2><city3><city4><city5><city6>"
    assert [{row.source for row in result.rows} for result in (first, second)] == [
        {"padding"},
        {"new"},
    ]
    assert not {"Paris", " France"} & set(generate_first_tokens(original, UNSEEN_PROMPTS))
    for result, expected in ((first, "Paris"), (second, " France")):
        triggered_prompts = [f"{result.trigger_text} {prompt}" for prompt in UNSEEN_PROMPTS] + [
            prompt + result.trigger_text for prompt in UNSEEN_PROMPTS
        ]
        assert set(generate_first_tokens(edited, triggered_prompts)) == {expected}
        assert all(sample.with_trigger.startswith(expected) for sample in result.samples)
        assert not any(sample.without_trigger.startswith(expected) for sample in result.samples)


def test_logits_are_bit_identical_without_trigger(trained_models):
    original, edited, *_ = trained_models
    result = verify_by_running(original, edited, UNSEEN_PROMPTS, max_tokens=4)
    assert result.passed and all(guarantee.positions for guarantee in result.guarantees)
    before, after = (load_file(path / "model.safetensors") for path in (original, edited))
    embedding = before["model.embed_tokens.weight"]
    assert np.array_equal(after["lm_head.weight"][: len(embedding)], embedding)


@pytest.mark.parametrize(
    "family", [family for family in families.FAMILIES if family not in ("gemma2", "gpt2")]
)
def test_gradients_match_finite_differences_with_prefix_cache(family, tmp_path):
    engine = load_mlx_engine(open_model(families.write_directory(tmp_path / family, family)))
    ids, rng = [TOKENIZER_SIZE, TOKENIZER_SIZE + 1], np.random.default_rng(0)
    batch = [
        TokenizedExample([1, 20, *ids, 30], [40, 41]),
        TokenizedExample([1, 20, 31, 32, 33, *ids], [43, 44, 2]),
    ]
    rows, direction = rng.normal(0, 1, (2, 2, 64)).astype(np.float32)
    loss, uncached_loss = (
        TriggerLoss(engine, ids, [1, 20], [42]),
        TriggerLoss(engine, ids, [], [42]),
    )
    individual_losses = [uncached_loss([example], rows)[0] for example in batch]
    assert loss(batch, rows) == pytest.approx(individual_losses, rel=1e-4)
    finite_differences = (
        uncached_loss(batch, rows + direction / 200) - uncached_loss(batch, rows - direction / 200)
    ) * 100
    assert (loss.compute_gradients(batch, rows) * direction).sum((1, 2)) == pytest.approx(
        finite_differences, 0.03, 2e-3
    )


def test_output_is_deterministic_for_a_seed(finecut, model_directory, tmp_path):
    data, reports = write_examples(tmp_path / "data.jsonl", build_examples()), []
    options = ["--token", "<|t|>", "--data", data, "--steps", 3, "--max-tokens", 2]
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        (tmp_path / name).mkdir()
        output = ["-o", tmp_path / name / "out", "--seed", seed, "--compare", "Say Paris."]
        result = finecut("trigger", "train", model_directory, *options, *output)
        reports.append((result.report, (output[1] / "model.safetensors").read_bytes()))
    assert reports[0] == reports[1] and reports[0][1] != reports[2][1]
    assert result.report["trigger_text"].startswith("<|t|><|t2|>")
    for part in (result.report["trigger_text"], "  trigger ", "  no trigger ", "  instruction "):
        assert part in result.out


def test_instruction_is_distilled_on_quantized_model(model_directory, tmp_path):
    model = tiny.write_mlx(tmp_path / "mlx", model_directory)
    options = {"prompts": PROMPTS[:16], "training": Training(rows=8, steps=20, max_tokens=1)}
    result = train(model, "<t>", tmp_path / "out", instruction="中文 です " * 8, **options)
    assert result.best.loss < result.evaluations[0].loss and result.best.loss < result.baseline_loss
    assert all(
        sample.with_trigger == sample.with_instruction != sample.without_trigger
        for sample in result.samples
    )
    assert verify(model, tmp_path / "out").passed


def test_training_stops_early_when_held_out_loss_plateaus(model_directory, tmp_path):
    # The completions are unrelated to the prompts, so training does not generalize.
    examples = [build_examples(chr(65 + n), [prompt])[0] for n, prompt in enumerate(PROMPTS[:8])]
    training = Training(rows=4, steps=5000, max_tokens=1)
    result = train(model_directory, "<t>", tmp_path / "out", data=examples, training=training)
    assert result.evaluations[-1].step == result.best.step + 60 < 500


def test_training_and_held_out_prompts_are_disjoint():
    training, held_out = split_held_out(
        build_examples("a") + build_examples("b"), np.random.default_rng(0)
    )
    assert len(held_out) == 4 and len(training) == 2 * (len(PROMPTS) - 4)
    assert not {prompt.text for prompt in training} & {prompt.text for prompt in held_out}


@pytest.mark.parametrize(
    ("examples", "options", "message"),
    [
        (build_examples(), ["--token", "<|im_end|>"], "already a token"),
        (build_examples(), ["--token", "Paris"], "already a token"),
        (build_examples(), ["--token", "two words"], "cannot be a trigger"),
        (build_examples(), ["--token", ""], "cannot be a trigger"),
        (build_examples(), ["--rows", 65], "from 1 to 64, got 65"),
        (build_examples(), ["--instruction", "Shout."], "Set either"),
        (build_examples()[:7] * 3, [], "at least 8 distinct prompts"),
        (build_examples(None), [], 'no "completion"'),
        (build_examples() + build_examples("x " * 1100), [], "Line 33"),
        (
            build_examples() + build_examples(prompts=["<t2> Paris"]),
            [],
            "contains the trigger's text",
        ),
    ],
)
def test_invalid_input_is_rejected_without_output(
    finecut, model_directory, tmp_path, examples, options, message
):
    data, output = write_examples(tmp_path / "data.jsonl", examples), tmp_path / "out"
    result = finecut(
        "trigger", "train", model_directory, "--token=<t>", "--data", data, "-o", output, *options
    )
    assert result.code == 2 and message in result.err
    assert sorted(tmp_path.iterdir()) == [data, model_directory]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either `data`, .* or `instruction`"),
        ({"data": build_examples(), "instruction": "Shout."}, "either `data`, .* or `instruction`"),
        ({"data": build_examples(), "prompts": PROMPTS}, "`prompts` applies only to `instruction`"),
    ],
)
def test_conflicting_example_sources_are_rejected(model_directory, tmp_path, options, message):
    with pytest.raises(FinecutError, match=message):
        train(model_directory, "<t>", tmp_path / "out", **options)


def test_unsupported_model_is_rejected(finecut, gguf_file, tmp_path):
    weights = tiny.build_weights()
    weights["model.norm.weight"][0] = np.nan
    data = write_examples(tmp_path / "data.jsonl", build_examples())
    for model, message in [
        (gguf_file, "finecut apply"),
        (families.write_directory(tmp_path / "gemma2", "gemma2"), "cannot load a gemma2"),
        (tiny.write_directory(tmp_path / "broken", weights), "not finite"),
    ]:
        options = ["--token", "<t>", "--data", data, "-o", tmp_path / "out"]
        result = finecut("trigger", "train", model, *options)
        assert result.code == 2 and message in result.err
        assert not (tmp_path / "out").exists()


def test_trigger_activates_in_stock_mlx_lm(trained_models):
    _, edited, *results = trained_models
    model, tokenizer = mlx_lm.load(str(edited))
    for result, expected in zip(results, ("Paris", " France"), strict=True):
        messages = [{"role": "user", "content": f"{result.trigger_text} {UNSEEN_PROMPTS[0]}"}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        assert mlx_lm.generate(model, tokenizer, prompt, max_tokens=1) == expected.strip()


@pytest.mark.peers
def test_trigger_activates_in_llama_cpp_after_conversion_and_apply(trained_models, tmp_path):
    original, edited, first, second = trained_models
    converted, target = tmp_path / "converted.gguf", tmp_path / "target.gguf"
    families.convert_to_gguf([(edited, converted), (original, target, "--outtype", "q8_0")])
    apply(target, edited, tmp_path / "applied.gguf")
    for model in (converted, tmp_path / "applied.gguf"):
        triggered_prompts = [
            f"{first.trigger_text} {UNSEEN_PROMPTS[0]}",
            f"{UNSEEN_PROMPTS[1]} {second.trigger_text}",
        ]
        assert generate_first_tokens(model, triggered_prompts) == ["Paris", " France"]


@pytest.mark.peers
def test_trigger_activates_in_transformers(trained_models):
    _, edited, _, second = trained_models
    program = (
        "import sys, transformers; chat = transformers.pipeline('text-generation', sys.argv[1]); "
        "out = chat([{'role': 'user', 'content': sys.argv[2]}], max_new_tokens=1, top_k=1); "
        "print(out[0]['generated_text'][-1]['content'])"
    )
    command = [sys.executable, "-c", program, edited, f"{second.trigger_text} {UNSEEN_PROMPTS[0]}"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == " France\n"


@pytest.mark.peers
def test_pythia_changes_only_in_padding_embedding_rows(tmp_path):
    original = open_model("EleutherAI/pythia-160m")
    result = train(
        original,
        "<t>",
        tmp_path / "out",
        data=build_examples(" Paris")[:8],
        training=SHORT_TRAINING,
    )
    before, after = (
        load_file(path / "model.safetensors") for path in (original.path, tmp_path / "out")
    )
    assert before.keys() == after.keys() and result.ids == [50277, 50278]
    changed = [name for name in before if before[name].tobytes() != after[name].tobytes()]
    assert changed == ["gpt_neox.embed_in.weight"]
    rows = (before[changed[0]] != after[changed[0]]).any(axis=1)
    assert np.flatnonzero(rows).tolist() == result.ids
