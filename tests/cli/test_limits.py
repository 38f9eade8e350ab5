"""Corrupt input, and input over a limit in docs/limits.md, is rejected with a one-line error."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from finecut.formats.io import json_text, text_file
from finecut.formats.manifest.explanation import explain_manifest
from finecut.formats.support import bounded_regex
from finecut.formats.support.bounded_regex import BoundedPattern
from tests.support import commands, fuzzing, stacked, tiny

BACKTRACKING_PATTERN = "(?=(?:.?|.?){40}(?!))"  # A look-ahead, since some rules match backwards.
GENERATE_OPTIONS = ("--prompt", "Paris is", "--max-tokens", 40)


@pytest.fixture
def assert_rejected(finecut):
    def run_and_assert(cause, *arguments):
        outcome = finecut(*arguments)
        assert (outcome.code, outcome.err.count("\n")) == (2, 1), outcome.err
        assert cause in outcome.err and len(outcome.err) < 2000

    return run_and_assert


def test_corrupt_inputs_cause_no_traceback_hang_or_large_allocation():
    command = [
        sys.executable,
        "-m",
        "tests.support.fuzzing",
        "0",
        str(16 * len(fuzzing.TARGETS) - 1),
    ]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr[-2000:]
    assert all(f"{code}: " in process.stdout for code in (0, 1, 2))


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (BACKTRACKING_PATTERN, "backtracks too much"),
        ("(?R)", "backtracks too much"),
        ("(a{999}){999}", "repetitions expanded"),
        ("(?x)(a{9 9 9}) {999,}", "repetitions expanded"),
        ("(" * 30 + "a" + "+)" * 30, "repetitions expanded"),
        ("(" * 999, "not valid as a pattern"),
        ("a{1,99999999999}", "not valid as a pattern"),
    ],
    ids=lambda text: text[:20],
)
def test_expensive_regex_is_rejected(
    assert_rejected, model_directory, tmp_path, monkeypatch, pattern, cause
):
    monkeypatch.setattr(bounded_regex, "MATCH_SECONDS", 0.05)
    assert_rejected(cause, "rows", "list", model_directory, "--regex", pattern)
    for rule in ("ban /{}/", 'in a: text /{}/\ninsert "x": a'):
        (tmp_path / "r").write_text(rule.format(pattern))
        assert_rejected(
            cause, "generate", model_directory, *GENERATE_OPTIONS, "--rules", tmp_path / "r"
        )


@pytest.mark.parametrize("pattern", [r"^\p{Han}{2,}$", r"(\d{4}-)+[({]{1,100000}", "(ab)+|" * 99])
def test_typical_regex_is_far_below_the_size_limit(pattern):
    assert BoundedPattern.compile(pattern, "it").size < bounded_regex.MAX_SIZE / 20


def test_regex_that_is_slow_on_every_token_is_rejected(
    assert_rejected, model_directory, monkeypatch
):
    monkeypatch.setattr(bounded_regex, "VOCABULARY_SECONDS", 0.001)
    assert_rejected(
        "backtracks too much", "rows", "list", model_directory, "--regex", "(?:.?|.?){6}(?!)"
    )


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("".join(f"ban /x{{19000}}{n}/\n" for n in range(99)), "taken together"),
        ("ban " + "x " * 11_000, "20,000 characters"),
        (("ban " + "x " * 6000 + "\n") * 2, "10,000 actions"),
        ("add /dev/zero 0: 1", "not a direction file"),
        ('add "\\u0000" 0: 1', "null character"),
    ],
    ids=lambda text: text[:20],
)
def test_oversized_rule_file_is_rejected(assert_rejected, model_directory, tmp_path, source, cause):
    (tmp_path / "r").write_text(source)
    assert_rejected(
        cause, "generate", model_directory, *GENERATE_OPTIONS, "--rules", tmp_path / "r"
    )


@pytest.mark.parametrize(
    ("config_values", "cause"),
    [
        ({"a": json.loads("[" * 64 + "]" * 64)}, "64 levels"),
        ({"num_hidden_layers": 2**20}, "from 0 to 4,096"),
        ({"rope_theta": "a" * 99_999}, "rope_theta"),
        ({"rope_parameters": 3}, "cannot load"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_config_is_rejected(assert_rejected, model_directory, config_values, cause):
    tiny.edit_json(model_directory / "config.json", **config_values)
    assert_rejected(cause, "generate", model_directory, *GENERATE_OPTIONS)


@pytest.mark.parametrize("head_count", [5, 65])
def test_head_count_that_mismatches_the_weights_is_rejected(
    assert_rejected, model_directory, tmp_path, head_count
):
    tiny.edit_json(model_directory / "config.json", num_attention_heads=head_count)
    edit = ("edit", "head", model_directory, "--at", "1.2", "--gain", 0, "-o", tmp_path / "out")
    assert_rejected("do not divide", *edit)


def test_group_size_that_mismatches_the_weights_is_rejected(assert_rejected, tmp_path):
    commands.write_mlx_quantized(tmp_path / "packed")
    for size, cause in ((64, "another group size"), (7, "does not describe")):
        tiny.edit_json(tmp_path / "packed/config.json", quantization={"group_size": size})
        assert_rejected(cause, "generate", tmp_path / "packed", *GENERATE_OPTIONS)


def test_vocabulary_of_wrong_size_or_type_is_rejected(assert_rejected, model_directory, tmp_path):
    tiny.edit_json(model_directory / "config.json", vocab_size=4_000_000)
    assert_rejected("claims 4,000,000", "rows", "spare", model_directory)
    invalid_gguf = tiny.write_gguf(tmp_path / "odd.gguf", keys={"tokenizer.ggml.scores": "a"})
    assert_rejected("scores has the wrong type", "rows", "spare", invalid_gguf)


def test_oversized_file_is_rejected(assert_rejected, model_directory, tmp_path, monkeypatch):
    assert_rejected("not UTF-8", "generate", model_directory, "--prompts", "/dev/zero")
    (long_file := tmp_path / "long.txt").write_text("a" * 5_000_001)
    assert_rejected("Line 1", "generate", model_directory, "--prompts", long_file)
    assert_rejected(
        "in one chunk", "audit", "measure", model_directory, model_directory, "--text", long_file
    )
    monkeypatch.setattr(text_file, "MAX_CHARACTERS", 5_000_000)
    assert_rejected("Give a part", "rows", "list", model_directory, "--list", long_file)
    monkeypatch.setattr(json_text, "MAX_BYTES", 5000)
    assert_rejected("tokenizer.json is larger", "rows", "spare", model_directory)


def test_many_incomplete_shard_sets_are_rejected(assert_rejected, tmp_path):
    for number in range(500):
        (tmp_path / f"model{number}-00001-of-99999.safetensors").touch()
    assert_rejected("00002-of-99999.safetensors is missing", "audit", "diff", tmp_path, tmp_path)


def test_history_replays_up_to_the_step_limit_and_no_further(
    finecut, assert_rejected, model_directory, tmp_path
):
    path = (
        stacked.write_edited_model(model_directory, tmp_path / "out", [stacked.BAN_PATCH])
        / "finecut-manifest.json"
    )
    (edit,) = json.loads(path.read_text())["edits"]
    untie, ban, _ = edit["steps"]
    edits = [edit | {"steps": [untie] + [ban] * 99}, *[edit | {"steps": [ban] * 100}] * 3]
    tiny.edit_json(path, edits=edits)
    assert finecut("apply", model_directory, "--from", path, "-o", tmp_path / "again").code == 0
    tiny.edit_json(path, edits=[*edits, edit])
    assert_rejected("400 steps", "audit", "verify", model_directory, path.parent)
    assert_rejected(
        "400 steps", "apply", model_directory, "--from", path, "-o", tmp_path / "longer"
    )
    assert explain_manifest(path).edits  # The manifest is still readable.


def test_card_with_exponential_yaml_aliases_is_rejected(assert_rejected, model_directory, tmp_path):
    edited = stacked.write_edited_model(model_directory, tmp_path / "out", [stacked.BAN_PATCH])
    lines = (f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    (edited / "README.md").write_text(f"---\na0: &a0 [x]\n{''.join(lines)}---\n")
    assert_rejected("20 aliases", "manifest", "card", edited)
