"""The rule language: its syntax, its semantics and its error messages."""

import itertools
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finecut.formats.errors import FinecutError
from finecut.recipes.fitted import load_rules
from finecut.recipes.net import ALWAYS, Signal
from finecut.recipes.parsing import parse_rules
from finecut.recipes.rules import BanAction, InsertAction, OutAction, PhraseAction, Term

EVERY_KIND = """\
probe st: after /です|ます|ください/ before /[。！]/   # fitted on the matches of the patterns
probe kudasai: after /ください/ before /[。！]/
in free: prompt open.jsonl 16    # a condition, evaluated once
in think: thinking               # also: after "TEXT"
h1 s: any(st)
h1 sk: all(st, kudasai)
h2 wa: all(s, !sk)
out わ: 4*wa
insert ", matey": wa
ban 的 了: !think
add style.npz 16: 8*free
phrase: "**"
loopguard: 512
"""


def parse_source(source):
    return parse_rules(source, Path("my.rules"))


def test_all_line_kinds_parse_in_one_file():
    rules = parse_source(EVERY_KIND)
    kinds = [type(action).__name__ for action in rules.actions]
    assert kinds == [
        "OutAction",
        "InsertAction",
        "BanAction",
        "BanAction",
        "AddAction",
        "PhraseAction",
        "LoopGuard",
    ]
    assert rules.list_actions(BanAction)[1] == BanAction(
        10, ("了", " 了"), None, Signal("think", False)
    )
    assert rules.conditions["free"].layer == 16
    assert rules.probes["st"].matches("そうです。", 4)
    assert not rules.probes["st"].matches("そうですが。", 4)


def test_delimiters_inside_strings_and_patterns_are_literal():
    rules = parse_source(
        'in a: text /[/#]\\/:/i # why\ninsert "# \\"a\\": \\n": a\nphrase: "#" "a:b": !a'
    )
    assert rules.exact_inputs["a"].pattern.match("x#/:")
    assert rules.list_actions(InsertAction)[0].text == '# "a": \n'
    assert [phrase.text for phrase in rules.list_actions(PhraseAction)] == ["#", "a:b"]


def test_sum_supports_signs_negations_and_constants():
    (out,) = parse_source("in a: thinking\nout x: -1.5*a + a - 2 * !a + 3").list_actions(OutAction)
    a = Signal("a")
    assert out.terms == (Term(-1.5, a), Term(1, a), Term(-2, ~a), Term(3, ALWAYS))


def test_bom_crlf_case_and_spacing_are_ignored(tmp_path):
    canonical_text = 'in a: thinking\n\nh1 b: all(a)\ninsert "x": b\n'
    windows_text = '\ufeffIN a：　Thinking\r\n \r\n\tH1  b : ALL ( a )\r\nInsert "x":b'
    (tmp_path / "windows.rules").write_bytes(windows_text.encode())
    actual, expected = load_rules(tmp_path / "windows.rules").rules, parse_source(canonical_text)
    assert actual.actions == expected.actions
    assert actual.gate_network.gates == expected.gate_network.gates


def test_gate_network_matches_three_valued_logic():
    inputs = "".join(f"in {name}: thinking\n" for name in "abc")
    gates = "h1 x: all(a, !b)\nh1 y: any(b, c)\n"
    network = parse_source(f"h2 z: all(!x, y)\n{inputs}{gates}ban t: z").gate_network
    for values in itertools.product([True, False, None], repeat=3):
        assignments = itertools.product(*([True, False] if v is None else [v] for v in values))
        possible_values = {not (a and not b) and (b or c) for a, b, c in assignments}
        known = frozenset(Signal(n, v) for n, v in zip("abc", values, strict=True) if v is not None)
        z_values = {signal.value for signal in network.evaluate(known) if signal.name == "z"}
        assert z_values == possible_values or (None in values and not z_values)
        assert len(z_values) < 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("prob a: after /x/", "expected probe, in, h1"),
        ("probe a after /x/", "expected a colon"),
        ("probe a:", "after /PATTERN/"),
        ("probe a: after /(x/", "not valid as a pattern"),
        ("probe a: after /x", "between slashes"),
        ("in think: thinking", "already defined on line 1"),
        ("in always: thinking", "built in"),
        ("in a: after /x/", "write text /PATTERN/"),
        ("in a: prompt open.jsonl", "a layer index"),
        ("h1 a: all(think, a)", "lower layers"),
        ("h1 a: all(think, any(think))", "its own line"),
        ("h1 a: all(think", "closing parenthesis"),
        ("h0 a: think", "no layer h0"),
        ("out x: 4*thnk", "Did you mean 'think'"),
        ("out x:", "a gain and a name"),
        ("out x: 1e99*think", "at most 1,000,000, got 1e99"),
        ("out x: 4 think", "the end of the line"),
        ('insert "x: think', "closing quote"),
        ('insert "": think', "empty"),
        ('insert "\\q": think', "invalid escape"),
        ("insert “x”: think", "curly"),
        ('insert "a**b": think', "line 2 bans"),
        ("ban : think", "expected a token"),
        ("add missing.npz 1: think", "cannot be read"),
        ("loopguard: 8", "at least 64 tokens to contain a loop, got 8"),
    ],
)
def test_error_is_reported_with_its_line_before_the_model_is_opened(
    finecut, tmp_path, line, message
):
    (tmp_path / "r").write_text(f'in think: thinking\nphrase: "**"\n\n{line}\n')
    outcome = finecut("generate", tmp_path / "no-model", "--prompt", "x", "--rules", tmp_path / "r")
    assert outcome.code == 2
    assert f"Line 4 of {tmp_path / 'r'}: " in outcome.err
    assert message in outcome.err


def test_file_without_actions_is_rejected():
    with pytest.raises(FinecutError, match="has no action"):
        parse_source("# nothing\nin a: thinking")


@given(
    st.integers(0, len(EVERY_KIND)), st.integers(0, 9), st.text('/"\\:#()[]!*-1e \nx', max_size=4)
)
def test_corrupt_file_parses_or_raises_finecut_error(offset, deleted_length, inserted_text):
    source = EVERY_KIND[:offset] + inserted_text + EVERY_KIND[offset + deleted_length :]
    with suppress(FinecutError):
        assert parse_source(source).actions


def test_example_files_are_copied_and_parse(finecut, tmp_path):
    outcome = finecut("rules", "examples", tmp_path / "rules")
    names = {"loopguard", "lowercase", "matey", "ojou", "plain"}
    assert set(outcome.report["rules"]) == {f"{name}.rules" for name in names}
    for path in (tmp_path / "rules").glob("*.rules"):
        rules = parse_rules(path.read_text(), path)
        assert all(condition.examples.exists() for condition in rules.conditions.values())
    assert finecut("rules", "examples", tmp_path / "rules").code == 2
