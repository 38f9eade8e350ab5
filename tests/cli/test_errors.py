"""The CLI prints the Python parameters that a library error names as flags."""

import json

import pytest

from finecut.formats.errors import FinecutError


@pytest.fixture
def get_printed_error(finecut, monkeypatch):
    """Run `rows ban MODEL`, raise a FinecutError in it, and return the printed message."""

    def run(message, model="model"):
        def raise_error(*_):
            raise FinecutError(message)

        monkeypatch.setattr("finecut.cli.commands.rows.open_model", raise_error)
        outcome = finecut("rows", "ban", model, "-o", "out")
        assert outcome.code == 2
        return outcome.err.removeprefix("error: ").removesuffix("\n")

    return run


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Set `shared_rows`.", "Set --shared-rows."),
        ("`force` replaces `output`", "--force replaces --output"),
        ("Give `words`, `ids` (`keep_charsets`).", "Give --word, --id (--keep-charset)."),
        ("Give `keep_charset`: a codec.", "Give --keep-charset: a codec."),
        ("The model's `output` is the user's.", "The model's --output is the user's."),
        ("Got 'a' for `ids`, not 'b'.", "Got 'a' for --id, not 'b'."),
    ],
)
def test_parameter_is_printed_as_its_flag(get_printed_error, message, expected):
    assert get_printed_error(message) == expected


@pytest.mark.parametrize(
    "message",
    [
        "Lower `max_tokens`.",  # An option of other commands only.
        "Run `finecut apply` or `rows list --contains`.",
        "a/`force` and `force`/b and `force`.gguf do not exist.",
        "The token ' `force` ' is not \"a `force` b\".",
    ],
)
def test_other_backticked_text_is_unchanged(get_printed_error, message):
    assert get_printed_error(message) == message


def test_name_that_occurs_in_an_argument_is_unchanged(get_printed_error):
    printed = get_printed_error("my `force` model needs `shared_rows`.", model="my `force` model")
    assert printed == "my `force` model needs --shared-rows."


def test_short_evaluation_text_is_rejected_before_the_edit(finecut, model_directory, tmp_path):
    record = {"prompt": "capital", "positive": " Paris", "negative": " the"}
    (data := tmp_path / "data.jsonl").write_text(json.dumps(record))
    (text := tmp_path / "text.txt").write_text("Paris")
    options = ["--at", "0.1", "--gain", 0, "--data", data, "--text", text]
    outcome = finecut("edit", "head", model_directory, *options, "-o", tmp_path / "out")
    assert outcome.code == 2 and outcome.err.startswith("error: --text must contain")
    assert not (tmp_path / "out").exists()
