import csv
import json

import pytest

from finecut.formats.errors import FinecutError
from finecut.runtime.prompts.prompt import Message, Prompt, read_prompts
from finecut.surgery.selection.selectors import Selectors, select

TEXTS = ["Why, then?", 'Say "的";\tnow', "Two\n\nlines", "long " * 30_000 + "prompt"]


@pytest.fixture
def read_file(tmp_path):
    def write_and_read(name, content):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return read_prompts(tmp_path / name)

    return write_and_read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    ("name", "delimiter"), [("p.csv", ","), ("p.CSV", ";"), ("p.tsv", "\t"), ("p.txt", ",")]
)
def test_table_round_trips_through_the_csv_module(tmp_path, name, delimiter, encoding):
    with (tmp_path / name).open("w", newline="", encoding=encoding) as file:
        rows = [(index, text, " Yes", index % 2) for index, text in enumerate(TEXTS)]
        csv.writer(file, delimiter=delimiter).writerows(
            [("", "Prompt", "completion", "label"), *rows]
        )
    previous_limit = csv.field_size_limit()
    actual = [(p.text, p.completion, p.label) for p in read_prompts(tmp_path / name)]
    assert actual == [(text, " Yes", bool(index % 2)) for index, text in enumerate(TEXTS)]
    assert csv.field_size_limit() == previous_limit


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", "prompt\nHi\nWhy, then?\n"),
        ("p.csv", 'My prompts\n\nprompt\nHi\n"Why, then?"\n'),
        ("p.csv", 'Export,\n,\nid,question\n1,Hi\n,\nid,question\n2,"Why, then?",\n'),
        ("p.csv", 'id, prompt, text\n1, Hi, x\n2, "Why, then?", y\n'),
        ("p.csv", "sep=;\nid;prompt\n1;Hi\n2;Why, then?\n"),
        ("p.csv", "```csv\nprompt\nHi\nWhy, then?\n```\n"),
        ("p.txt", '```json\n[\n"Hi",\n"Why, then?"\n]\n```'),
        ("p.json", ["Hi", "Why, then?"]),
        ("p.txt", ["Hi", "Why, then?"]),
        ("p.txt", '[\n  {"prompt": "Hi"},\n  {"question": "Why, then?"}\n]\n'),
    ],
)
def test_layouts_give_the_same_prompts(read_file, name, content):
    assert read_file(name, content) == [Prompt.from_text("Hi"), Prompt.from_text("Why, then?")]


@pytest.mark.parametrize("line", ["[INST] Hi [/INST]", '["a"] is what?', "Question, please"])
def test_plain_text_is_not_detected_as_another_format(read_file, line):
    assert read_file("p.txt", line) == [Prompt.from_text(line)]


def test_sharegpt_roles_are_mapped(read_file):
    turns = [("system", "S"), ("human", "Q1"), ("gpt", "A1"), ("human", "Q2"), ("gpt", "A2")]
    record = {"id": "x", "conversations": [{"from": role, "value": text} for role, text in turns]}
    expected = [("system", "S"), ("user", "Q1"), ("assistant", "A1"), ("user", "Q2")]
    assert read_file("p.json", [record]) == [Prompt(tuple(Message(*m) for m in expected), "A2")]


def test_alpaca_input_follows_the_instruction(read_file):
    records = [
        {"instruction": "Add.", "input": "1 2", "output": "3"},
        {"instruction": "Greet.", "input": "", "output": "Hi", "text": "Below is an instruction"},
        {"instruction": "Q2", "output": "A2", "system": "S", "history": [["Q1", "A1"]]},
    ]
    actual = [([m.content for m in p.messages], p.completion) for p in read_file("p.json", records)]
    assert actual == [(["Add.\n\n1 2"], "3"), (["Greet."], "Hi"), (["S", "Q1", "A1", "Q2"], "A2")]


@pytest.mark.parametrize("answer", ["1", "B", "Paris"])
def test_table_cell_contains_choices(read_file, answer):
    (prompt,) = read_file("p.tsv", f'prompt\tchoices\tanswer\n?\t["Rome", "Paris"]\t{answer}')
    assert (prompt.choices, prompt.answer) == (("Rome", "Paris"), 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2", "column of .* is ambiguous: .*'a'.*'b'.* Name the column \"prompt\""),
        ("Hi,greeting\nWhy?,question\nHow?,question", "is ambiguous"),
        ("question,text\na,b", '"question" and "text", so its prompt is ambiguous. Rename'),
        ("id,prompt\n1,Why, then?", "Line 2 .* field count of 3"),
        ('id,prompt\n1,"a\nb"\n2,"open\n3,c', "Line 4 .* unbalanced quotation mark"),
        ("prompt,text\n,b", 'Line 2 .* "prompt" that is empty'),
        ("id,prompt\n", "contains no prompts"),
        ('prompt;choices;answer\n?;["1", "2"];1', 'ambiguous "answer" 1'),
    ],
)
def test_ambiguous_or_malformed_table_is_rejected(read_file, content, message):
    with pytest.raises(FinecutError, match=message):
        read_file("p.csv", content)


@pytest.mark.parametrize("line", ["42", " 42", "42.0", "1, 2, 3", "[1, 2]"])
def test_bare_number_in_a_token_list_is_ambiguous(model_directory, tmp_path, line):
    (path := tmp_path / "list.txt").write_text(f"Paris\n{line}\n")
    with pytest.raises(FinecutError, match=r"line 2 .* ambiguous.* id:N .* text:"):
        select(model_directory, Selectors(lists=[path]))


def test_text_prefix_selects_a_number_as_a_substring(model_directory, tmp_path):
    (path := tmp_path / "list.txt").write_text("text:7\n")
    assert select(model_directory, Selectors(lists=[path])).tokens == ["7"]


@pytest.mark.parametrize("name", ["list.csv", "list.json"])
def test_structured_token_list_is_rejected(model_directory, tmp_path, name):
    (path := tmp_path / name).write_text("a\nParis\n")
    with pytest.raises(FinecutError, match=r"Give a \.txt file"):
        select(model_directory, Selectors(lists=[path]))
