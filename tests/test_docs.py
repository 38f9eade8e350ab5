"""The docs agree with the code."""

import json
import re
import shlex
import subprocess
import sys

import pytest
from typer.main import get_command

from benchmarks.support import behaviours
from finecut.cli.main import build_app
from tests.refresh_docs import DOCS_DIRECTORY, render_command_reference

PAGES = [DOCS_DIRECTORY.parent / "README.md", *sorted(DOCS_DIRECTORY.glob("*.md"))]
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_unknown_arguments(line):
    """Return the subcommands and flags in a command line that the CLI does not define."""
    command, arguments = get_command(build_app()), shlex.split(line, comments=True)[1:]
    while hasattr(command, "commands") and arguments and arguments[0] in command.commands:
        command = command.commands[arguments.pop(0)]
    known_flags = {
        "--help",
        *(
            flag
            for parameter in command.params
            for flag in (*parameter.opts, *parameter.secondary_opts)
        ),
    }
    is_group = hasattr(command, "commands")
    return [
        argument
        for argument in arguments
        if argument not in known_flags and (is_group or re.match(r"--?[a-z]", argument))
    ]


def test_command_reference_is_current():
    assert (DOCS_DIRECTORY / "commands.md").read_text() == render_command_reference(), (
        "python -m tests.refresh_docs"
    )


def test_unknown_arguments_are_detected():
    assert find_unknown_arguments("finecut rows ban m --wrod x -o y") == ["--wrod"]
    assert find_unknown_arguments("finecut rows bna") == ["bna"]


@for_each_page
def test_documented_commands_exist(page):
    text = page.read_text().replace("\\\n", " ")
    for block in re.findall(r"```(?:sh|console)\n(.*?)```", text, re.DOTALL):
        for line in re.findall(r"^(?:\$ )?(?:uv run )?(finecut .*)", block, re.MULTILINE):
            assert not find_unknown_arguments(line), line


@for_each_page
def test_link_targets_exist(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


def test_example_files_match_the_benchmark_data():
    files = (DOCS_DIRECTORY / "examples" / name for name in ("lists.jsonl", "held-out.jsonl"))
    records = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert [
        behaviours.build_example(**record) for record in records
    ] == behaviours.build_list_examples()


@for_each_page
def test_python_examples_have_no_undefined_names(page):
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        lint = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F821", "-"]
        result = subprocess.run(lint, input=example, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout
        exec("\n".join(re.findall(r"^from .*", example, re.MULTILINE)), {})
