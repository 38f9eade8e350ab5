"""Every output of every command escapes text from a model, a file name or a prompt."""

import html
import json
import shutil
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from markdown_it import MarkdownIt
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from finecut.cli.terminal import show_progress
from tests.support import commands, stacked, tiny

MARKUP = '"><xmp onclick=a>[b](c)*d*`e`|[red]www.f.org'
CONTROL_CHARACTERS = "\x1b[2J\x9b\x07\x08\r\u202e\u2066\u2028"
UNSAFE_TEXT = MARKUP + CONTROL_CHARACTERS
LITERAL_MARKUP = "<xmp onclick=a>"
COMMANDS_WITHOUT_INPUT_TEXT = ("find layers", "find heads", "audit events")
CARD_TAGS = {"h2", "p", "ol", "li", "pre", "code", "table", "thead", "tbody", "tr", "th", "td"}


def build_unsafe_tokenizer():
    """Return a tokenizer in which every token but the single bytes contains UNSAFE_TEXT."""
    tokenizer_json = json.loads(tiny.build_tokenizer().to_str())
    encoded_text = "".join(
        piece for piece, _ in tiny.build_tokenizer().pre_tokenizer.pre_tokenize_str(UNSAFE_TEXT)
    )
    vocabulary = tokenizer_json["model"]["vocab"]
    tokenizer_json["model"]["vocab"] = {
        piece if token_id < 259 else f"{encoded_text}{token_id}": token_id
        for piece, token_id in vocabulary.items()
    }
    tokenizer_json["model"]["merges"] = []
    return Tokenizer.from_str(json.dumps(tokenizer_json))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The standard inputs in a directory named UNSAFE_TEXT, and each case's path overrides."""
    (directory := tmp_path_factory.mktemp("inputs") / UNSAFE_TEXT).mkdir()
    tokenizer = build_unsafe_tokenizer()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny, "build_tokenizer", lambda: tokenizer)
        commands.write_inputs(directory, UNSAFE_TEXT.replace("\r", ""))
        gguf = tiny.write_gguf(
            directory / f"{UNSAFE_TEXT}.gguf",
            keys={UNSAFE_TEXT: UNSAFE_TEXT, "general.name": UNSAFE_TEXT},
        )
    original = shutil.copytree(directory / "model_directory", directory / f"{UNSAFE_TEXT}1")
    edited = stacked.write_edited_model(original, directory / f"{UNSAFE_TEXT}2")
    tampered = shutil.copytree(edited, directory / f"{UNSAFE_TEXT}3")
    shard = tampered / "model-00002-of-00002.safetensors"
    save_file(
        load_file(shard) | {UNSAFE_TEXT: np.ones(4, "f")},
        shard,
        metadata={UNSAFE_TEXT: UNSAFE_TEXT},
    )
    tiny.edit_json(
        tampered / "config.json", **{UNSAFE_TEXT: UNSAFE_TEXT, "hidden_act": UNSAFE_TEXT}
    )
    failing_template = f"{{{{ raise_exception({json.dumps(UNSAFE_TEXT)}) }}}}\n{UNSAFE_TEXT}"
    tiny.edit_json(tampered / "tokenizer_config.json", chat_template=failing_template)
    for suffix in (".py", ".bin"):
        (tampered / f"{UNSAFE_TEXT}{suffix}").write_text(UNSAFE_TEXT)
    edited_gguf = stacked.write_edited_model(gguf, directory / f"{UNSAFE_TEXT}4.gguf")
    return directory, {
        "valid": {"MODEL": original, "EDITED": edited},
        "tampered": {"MODEL": original, "EDITED": tampered},
        "tampered original": {"MODEL": tampered, "EDITED": edited},
        "gguf": {"MODEL": directory / "file.gguf", "EDITED": edited_gguf},
        "missing": dict.fromkeys(commands.INPUT_FILES, directory / f"{UNSAFE_TEXT}.absent"),
    }


class TagCollector(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes = set(), set()
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)


def find_control_characters(text):
    return {c for c in text if not c.isprintable() and c not in "\n\t"}


@pytest.mark.parametrize("name", commands.COMMAND_TEMPLATES)
def test_untrusted_text_is_escaped_in_every_output(name, inputs, tmp_path, capfd, monkeypatch):
    commands.cache_command_tree(monkeypatch.setattr)
    commands.stub_calibration_prompts(monkeypatch.setattr)
    directory, cases = inputs
    for case, overrides in cases.items():
        reads_edited = "EDITED" in commands.COMMAND_TEMPLATES[name]
        if case in ("tampered", "gguf") and (not reads_edited or name == "audit measure"):
            continue
        (output_directory := tmp_path / case / UNSAFE_TEXT).mkdir(parents=True)
        line = (
            commands.COMMAND_TEMPLATES[name].replace(" -o OUT", "") if name == "generate" else None
        )
        arguments = commands.build_argv(
            name,
            directory,
            output_directory,
            template=line,
            OUT=output_directory / UNSAFE_TEXT,
            **overrides,
        )
        exit_code = commands.run_main(arguments)
        terminal_output = "".join(capfd.readouterr())
        assert "Traceback" not in terminal_output, case
        assert not find_control_characters(terminal_output), case
        if case == "valid":
            assert exit_code in (0, 1), terminal_output
            assert LITERAL_MARKUP in terminal_output or name in COMMANDS_WITHOUT_INPUT_TEXT
        if (output_directory / "page.html").exists():
            source = (output_directory / "page.html").read_bytes().decode()
            page = TagCollector(source)
            assert "xmp" not in page.tags and "onclick" not in page.attributes, case
            assert LITERAL_MARKUP in html.unescape(source), case
            assert not find_control_characters(source), case
        if name == "manifest card" and exit_code == 0:
            source = (output_directory / UNSAFE_TEXT).read_bytes().decode()
            rendered = MarkdownIt().enable("table").render(source)
            assert TagCollector(rendered).tags <= CARD_TAGS and rendered.count("<code>") == 1, case
            assert LITERAL_MARKUP in html.unescape(rendered), case
            assert not find_control_characters(source), case
            prose = (line for line in source.split("\n") if not line.startswith("    "))
            assert "www." not in "".join(prose)  # The hub would render it as a link.


@pytest.mark.parametrize(
    "arguments", [[UNSAFE_TEXT], ["rows", "spare", "a", UNSAFE_TEXT], ["apply", f"--{UNSAFE_TEXT}"]]
)
def test_usage_error_escapes_its_argument(arguments, capfd):
    assert commands.run_main(arguments) == 2
    stderr = capfd.readouterr().err
    assert LITERAL_MARKUP[:8] in stderr and not find_control_characters(stderr)


def test_traceback_is_escaped(monkeypatch, capfd):
    def raise_error(*_, **__):
        raise RuntimeError(UNSAFE_TEXT)

    monkeypatch.setattr("finecut.cli.commands.spare.open_model", raise_error)
    assert commands.run_main(["rows", "spare", "a"]) == 2
    stderr = capfd.readouterr().err
    assert LITERAL_MARKUP in stderr and not find_control_characters(stderr)


def test_progress_bar_prints_markup_literally(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with show_progress() as progress:
        progress("[red]:cat:[/]\x07", 1, 2)
    assert "[red]:cat:[/]\\x07" in capsys.readouterr().err
