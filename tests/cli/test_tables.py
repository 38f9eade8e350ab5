"""The layout of tables, on a terminal and in a pipe."""

import sys

import pytest

from finecut.cli.terminal import print_table

TENSOR_NAME = "model.layers.0." + "self_attn." * 20 + "weight"


@pytest.fixture(autouse=True)
def narrow_color_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")


def test_wide_and_combining_characters_align(capsys):
    print_table(("token", "id"), [("漢字漢", 1), ("e\u0301", 22)])
    assert capsys.readouterr().out == "\n  token   id\n  漢字漢  1\n  e\u0301       22\n"


def test_markup_and_control_characters_are_printed_literally(capsys):
    print_table(("[b]token",), [('"[red]:cat:[/]  \x1b[2J\n"',)])
    assert capsys.readouterr().out == '\n  [b]token\n  "[red]:cat:[/]  \\x1b[2J\\n"\n'


def test_piped_row_is_one_line(capsys):
    print_table(("tensor", "status"), [(TENSOR_NAME, "not changed")])
    assert capsys.readouterr().out.splitlines()[2:] == [f"  {TENSOR_NAME}  not changed"]


def test_long_cell_wraps_on_a_terminal_without_loss(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    print_table(("id", "tensor"), [(1, TENSOR_NAME)])
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 40
    assert "".join(line.split()[-1] for line in lines[2:]) == TENSOR_NAME


def test_rows_over_the_limit_are_counted(capsys):
    print_table(("id",), [(index,) for index in range(5)], limit=2)
    assert capsys.readouterr().out == "\n  id\n  0\n  1\n  … and 3 more; --json lists all.\n"


def test_empty_table_prints_nothing(capsys):
    print_table(("id",), [])
    assert capsys.readouterr().out == ""
