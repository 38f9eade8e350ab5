"""`to_prompts` accepts files, strings, `Prompt` objects and dicts."""

import copy
from datetime import date
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest

from finecut.formats.errors import FinecutError
from finecut.runtime.prompts.prompt import Message, Prompt, to_prompts
from finecut.runtime.prompts.records import MAX_LENGTH

HI = Prompt.from_text("Hi")


@pytest.mark.parametrize(
    "item",
    [
        "Hi",
        HI,
        {"prompt": "Hi"},
        {" Prompt": "Hi", "completion": None, 0: date(2025, 1, 1)},
        {"question": "Hi"},
        MappingProxyType({"messages": ({"Role": "User", "content": "Hi"},)}),
    ],
)
def test_item_is_accepted_alone_or_in_any_iterable(item):
    assert to_prompts(item) == to_prompts([item]) == [HI]
    assert to_prompts(iter([item, "Hi"])) == [HI, HI]


def test_path_is_a_file_and_string_is_a_prompt(tmp_path):
    (path := tmp_path / "p.txt").write_text("Hi\n")
    assert to_prompts(path) == [HI]
    assert to_prompts(str(path)) == [Prompt.from_text(str(path))]
    with pytest.raises(FinecutError, match=r'Line 1 of .* has no "completion"'):
        to_prompts(path, need=["completion"])


def test_empty_iterable_gives_no_prompts():
    assert to_prompts((), need=["completion"]) == []


def test_conversion_does_not_modify_the_dict():
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    record = {"conversations": turns, "id": None}
    original = copy.deepcopy(record)
    assert to_prompts(record, need=["completion"]) == [Prompt((Message("user", "Hi"),), "Hello")]
    assert record == original


def test_numpy_values_are_converted():
    record = {"prompt": "?", "choices": np.array(["a", "b"]), "answer": np.int64(1)}
    (prompt,) = to_prompts(record | {"label": np.True_})
    assert (prompt.choices, prompt.answer, prompt.label) == (("a", "b"), 1, True)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"body": "a"}, 'needs either "prompt" or "messages"'),
        ({"prompt": Path("a")}, 'has a "prompt" that is empty or is not a string'),
        ({"prompt": "a", "PROMPT": "b"}, "has the same key twice"),
        ({"prompt": "a" * MAX_LENGTH}, "has over 5,000,000 characters"),
        (3, "has the type int"),
        (["a"], "has the type list"),
        ({"prompt": "a"}, 'has no "positive"'),
        ("a", 'has no "positive"'),
        (HI, 'has no "positive"'),
    ],
)
def test_error_names_the_item_index(item, message):
    with pytest.raises(FinecutError, match=f"^The prompt at index 1 {message}"):
        to_prompts([{"prompt": "a", "positive": "b"}, item], need=["positive"])


def test_cyclic_dict_is_rejected():
    record = {"prompt": "a"}
    record["parent"] = record
    with pytest.raises(FinecutError, match="contains itself"):
        to_prompts(record)


def test_locations_survive_repeated_conversion():
    prompts = to_prompts([Prompt(HI.messages, location="Line 7 of a.csv"), "Hi"])
    locations = [prompt.location for prompt in to_prompts(prompts[::-1])]
    assert locations == ["The prompt at index 1", "Line 7 of a.csv"]
    assert to_prompts([HI])[0].location == "The prompt"
