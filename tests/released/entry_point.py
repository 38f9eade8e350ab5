"""Reach the CLI through the console script that pyproject.toml declares."""

import io
import json
import pkgutil
import shlex
import tomllib
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest
import typer

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
main = pkgutil.resolve_name(PROJECT["project"]["scripts"]["finecut"])


def run_command(directory, command_line, exit_code=0, *, report_name="report.json"):
    """Run `finecut COMMAND_LINE --json REPORT_NAME` in `directory`, and return the report."""
    output = io.StringIO()
    with (
        chdir(directory),
        redirect_stdout(output),
        redirect_stderr(output),
        pytest.raises(SystemExit) as system_exit,
    ):
        main([*shlex.split(command_line), "--json", report_name])
    assert system_exit.value.code == exit_code, f"finecut {command_line}\n{output.getvalue()}"
    return read_json(directory / report_name)


def collect_commands():
    """Return every command and group by its full name, such as "finecut rows ban"."""
    with (
        patch.object(typer.Typer, "__call__", autospec=True, return_value=0) as call,
        pytest.raises(SystemExit),
    ):
        main([])
    return dict(_walk_commands("finecut", typer.main.get_command(call.call_args.args[0])))


def _walk_commands(name, command):
    yield name, command
    for child_name, child in getattr(command, "commands", {}).items():
        yield from _walk_commands(f"{name} {child_name}", child)


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def read_json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
