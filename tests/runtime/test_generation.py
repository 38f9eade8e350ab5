import json

import pytest
lazy from mlx_lm import load, stream_generate

from finecut.formats.errors import FinecutError
from finecut.runtime.generation import Settings, compute_repeated_fraction, generate
from finecut.runtime.sampling import Sampling
from tests.support import tiny


def test_greedy_completions_match_mlx_lm(tmp_path):
    path = tiny.write_directory(tmp_path / "m", tied=False, dtype="float32")
    network, tokenizer = load(str(path))
    prompts = ["Paris is", "中文 的", "The user asks"]
    for prompt, output in zip(prompts, generate(path, prompts, Settings(12)).outputs, strict=True):
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True
        )
        assert list(output.tokens) == [
            response.token for response in stream_generate(network, tokenizer, chat, 12)
        ]


def test_streamed_text_equals_the_completion(model_directory):
    pieces = []
    (output,) = generate(model_directory, ["中文"], Settings(20), stream=pieces.append).outputs
    assert len(pieces) > 20
    assert "".join(pieces) == output.text


def test_outputs_are_reproducible_json_lines(finecut, model_directory, tmp_path):
    (prompts := tmp_path / "p.txt").write_text("Paris\nFrance\n")
    options = ("--prompts", prompts, "--max-tokens", 6, "--temperature", 1, "--top-k", 50)
    for name, seed in (("a", 3), ("b", 3), ("c", 4)):
        result = finecut(
            "generate", model_directory, *options, "--seed", seed, "-o", tmp_path / name
        )
        assert result.code == 0
    first, repeated, other = ((tmp_path / name).read_bytes() for name in "abc")
    lines, other_lines = ([json.loads(line) for line in f.splitlines()] for f in (first, other))
    assert first == repeated
    assert [line["tokens"] for line in lines] != [line["tokens"] for line in other_lines]
    assert [(len(line["tokens"]), line["events"]) for line in lines] == [(6, [])] * 2
    assert lines[0]["text"] == tiny.build_tokenizer().decode(lines[0]["tokens"], False)
    assert f"Mean surprisal: {result.report['mean_surprisal']:.2f}" in result.out


def test_terminal_control_characters_are_escaped(finecut, model_directory, tmp_path):
    (prompts := tmp_path / "p.txt").write_text("a\x1b[2J\nb\n")
    assert (
        "a\\x1b[2J"
        in finecut("generate", model_directory, "--prompts", prompts, "--max-tokens", 1).out
    )


def test_repeated_ngrams_are_counted_per_completion():
    assert compute_repeated_fraction([[1, 2, 3, 4, 5], [1, 2, 3, 4], [1]]) == 0
    assert compute_repeated_fraction([[1, 2] * 4]) == 3 / 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "either --prompt"),
        (("--prompt", ""), "is empty"),
        (("--prompt", "\udcff"), "not UTF-8"),
        (("--prompt", "x" * 1100), "is 1,024. Shorten it."),
        (("--prompt", "x" * 900), "plus 256 to generate"),
        (("--prompt", "x", "--top-k", 5), "no effect in greedy decoding"),
        (("--prompt", "x", "--temperature", 1, "--top-p", 0), "top_p must be above 0"),
    ],
)
def test_invalid_input_is_rejected_before_weights_load(
    finecut, model_directory, monkeypatch, options, message
):
    monkeypatch.delattr("finecut.runtime.generation.load_engine")
    result = finecut("generate", model_directory, *options)
    assert (result.code, result.report) == (2, None)
    assert message in result.err


def test_errors_name_the_parameter_to_change(model_directory):
    with pytest.raises(FinecutError, match="lower `max_tokens`"):
        generate(model_directory, "x" * 900)
    with pytest.raises(FinecutError, match="Set `temperature`"):
        Sampling(top_k=5)
    with pytest.raises(FinecutError, match="`stream` requires a single prompt, got 2"):
        generate(model_directory, ["a", "b"], stream=print)


def test_prompts_may_be_strings_dicts_or_a_file(model_directory, tmp_path):
    (path := tmp_path / "p.txt").write_text("Paris\nFrance\n")
    records = [{"prompt": "Paris"}, {"messages": [{"role": "user", "content": "France"}]}]
    expected = generate(model_directory, ["Paris", "France"], Settings(3))
    assert generate(model_directory, records, Settings(3)) == expected
    assert generate(model_directory, path, Settings(3)) == expected


def test_result_repr_is_short(model_directory):
    assert len(repr(generate(model_directory, ["Paris"] * 20, Settings(8)))) < 500


def test_output_cannot_overwrite_the_prompt_file(finecut, model_directory, tmp_path):
    (prompts := tmp_path / "p.txt").write_text("Paris\n")
    assert finecut("generate", model_directory, "--prompts", prompts, "-o", prompts).code == 2
    assert prompts.read_text() == "Paris\n"
