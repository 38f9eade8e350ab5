"""`audit events` passes unmodified outputs, and detects each kind of tampering."""

import json

import pytest

from finecut.audit.events import comparison
from finecut.audit.events.comparison import audit_events
from finecut.formats.opening import open_model
from finecut.runtime.loading import load_tokenizer
from tests.support import tiny

PROMPTS = "Paris is\nThe user asks\nParis is\n日本語\nend\n"
INSERT_RULES = 'in letter: next /[a-z]/\ninsert "^": letter\n'
MIXED_RULES = INSERT_RULES + 'ban /[A-C]/\nphrase: "s"\nin e: text /e/\nout xyz: 9*e\nloopguard: 64'


@pytest.fixture
def write_outputs(finecut, tmp_path):
    def generate(model, source, *options):
        (rules := tmp_path / "test.rules").write_text(source)
        (prompts := tmp_path / "prompts.txt").write_text(PROMPTS)
        files = ("--prompts", prompts, "--rules", rules, "-o", tmp_path / "outputs.jsonl")
        assert finecut("generate", model, *files, "--max-tokens", 16, *options).code == 0
        return tmp_path / "outputs.jsonl"

    return generate


def read_json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_json_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.mark.parametrize(
    "model_fixture", ["model_directory", pytest.param("gguf_file", marks=pytest.mark.peers)]
)
@pytest.mark.parametrize("options", [(), ("--temperature", 1, "--seed", 5, "--batch", 2, "--raw")])
def test_unmodified_outputs_pass_with_a_reproducible_report(
    finecut, write_outputs, request, model_fixture, options
):
    model = request.getfixturevalue(model_fixture)
    path = write_outputs(model, MIXED_RULES, *options)
    reports = [path.with_name(name) for name in ("first.json", "second.json")]
    for report in reports:
        assert finecut("audit", "events", model, path, "--json", report, report=False).code == 0
    assert reports[0].read_bytes() == reports[1].read_bytes()
    assert 0 < json.loads(reports[0].read_text())["checked_share"] < 1


def test_outputs_with_only_insertions_are_fully_checked(finecut, write_outputs, model_directory):
    outcome = finecut(
        "audit", "events", model_directory, write_outputs(model_directory, INSERT_RULES)
    )
    assert (outcome.code, outcome.report["checked_share"]) == (0, 1)
    assert outcome.report["insertions"]["^"] > 0
    assert '"^"' in outcome.out


def clear_events_and_redecode(line, tokenizer):
    line["events"] = []
    line["text"] = tokenizer.decode(line["tokens"])


def change_token(line, tokenizer):
    line["tokens"][3] += 1
    clear_events_and_redecode(line, tokenizer)


def change_token_before_event(line, tokenizer):
    change_token(line, tokenizer)
    line["events"] = [{"position": 4, "kind": "ban"}]


def drop_last_token(line, tokenizer):
    del line["tokens"][-1]
    clear_events_and_redecode(line, tokenizer)


def edit_text_after_event(line, _):
    line["events"].append({"position": 1, "kind": "out"})
    line["text"] += "!"


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (change_token, "Token 3 is"),
        (change_token_before_event, "Token 3 is"),
        (drop_last_token, "token count is 15, but the original's is 16"),
        (edit_text_after_event, "text does not match"),
        (lambda line, _: line.update(text=line["text"][1:]), "text does not match"),
        (lambda line, _: line.update(events=line["events"][1:]), "text does not match"),
        (lambda line, _: line.update(finish="stop"), 'finish reason is "stop"'),
        (lambda line, _: line["messages"][0].update(content="other"), "but the original's is"),
        (lambda line, _: line["events"].append({"position": 99, "kind": "insert"}), "is past the"),
    ],
)
def test_tampered_output_fails(finecut, write_outputs, model_directory, tamper, message):
    lines = read_json_lines(path := write_outputs(model_directory, INSERT_RULES))
    tamper(lines[1], load_tokenizer(open_model(model_directory)))
    write_json_lines(path, lines)
    outcome = finecut("audit", "events", model_directory, path)
    assert outcome.code == 1
    (failed,) = (output for output in outcome.report["outputs"] if "problem" in output)
    assert failed["line"] == 2
    assert message in failed["problem"]


def test_outputs_with_removed_events_fail(write_outputs, model_directory):
    path = write_outputs(model_directory, 'ban /[a-z]/\nphrase: " "')
    write_json_lines(path, [line | {"events": []} for line in read_json_lines(path)])
    assert not audit_events(model_directory, path).passed


def test_different_model_fails(finecut, write_outputs, model_directory, tmp_path):
    other = tiny.write_directory(tmp_path / "other", tiny.build_weights(seed=1))
    outcome = finecut("audit", "events", other, write_outputs(model_directory, INSERT_RULES))
    assert outcome.code == 1
    assert "is from original" in outcome.out


def test_audit_without_checked_tokens_fails(finecut, write_outputs, model_directory):
    outcome = finecut(
        "audit", "events", model_directory, write_outputs(model_directory, "out x: 99")
    )
    assert (outcome.code, outcome.report["checked"]) == (1, 0)


def test_nondeterministic_original_fails(write_outputs, model_directory, monkeypatch):
    path, decode, run_indices = (
        write_outputs(model_directory, INSERT_RULES),
        comparison.decode,
        iter([0, 1]),
    )

    def decode_nondeterministically(engine, prompts, *arguments, **options):
        extra_ids = [9] * next(run_indices)
        return decode(engine, [prompt + extra_ids for prompt in prompts], *arguments, **options)

    monkeypatch.setattr(comparison, "decode", decode_nondeterministically)
    assert (
        "Two runs of the original differ" in audit_events(model_directory, path).outputs[0].problem
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"tokens": [-1]}, "tokens.0"),
        ({"events": [{"position": 0, "kind": "magic"}]}, "events.0.kind"),
        ({"messages": []}, "messages"),
        ({"settings": {"batch": 10**9}}, "batch must be"),
        ({"settings": {"batch": 1, "max_tokens": 10**9}}, "to generate"),
        ({"settings": {"batch": 1, "sampling": {"top_p": 7}}}, "invalid settings"),
    ],
)
def test_malformed_line_is_rejected(finecut, write_outputs, model_directory, change, message):
    first, second, *_ = read_json_lines(path := write_outputs(model_directory, INSERT_RULES))
    write_json_lines(path, [first, second | change])
    outcome = finecut("audit", "events", model_directory, path)
    assert outcome.code == 2
    assert "Line 2 of" in outcome.err
    assert message in outcome.err
