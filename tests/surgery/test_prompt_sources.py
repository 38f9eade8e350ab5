"""Each function that takes prompts gives the same result for dicts, `Prompt`s and a file."""

import json

import numpy as np
import pytest

from finecut.formats.errors import FinecutError
from finecut.formats.io.directions import Directions
from finecut.runtime.prompts.prompt import Prompt, read_prompts
from finecut.runtime.tokenization.chat_template import ChatStyle
from finecut.surgery import keyed
from finecut.surgery.direction import find_direction
from finecut.surgery.find import find
from finecut.surgery.held_out import score_change
from finecut.surgery.trigger import Training, train
from tests.support import families

WORDS = ["capital", "France", "Seine", "user", "assistant", "end", "lies", "asks"]
RECORDS = [
    {"prompt": f"{word} 😀", "completion": "Paris", "positive": " Paris", "negative": " the"}
    for word in WORDS
]
DIRECTIONS = Directions("tiny", np.ones((2, 64), np.float32))
SHORT_TRAINING = Training(rows=2, steps=1, max_tokens=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return families.write_directory(tmp_path_factory.mktemp("model") / "llama", "llama")


@pytest.fixture
def prompt_file(tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    return path


@pytest.fixture
def sources(prompt_file):
    return RECORDS, read_prompts(prompt_file), prompt_file


def assert_same_weights(directories):
    assert len({(directory / "model.safetensors").read_bytes() for directory in directories}) == 1


def test_find_accepts_each_source(model, sources):
    assert len({find(model, "head", source, top=2, text="The end") for source in sources}) == 1


def test_find_direction_accepts_each_source(model, sources):
    assert len({find_direction(model, source, top=1, text="The end")[1] for source in sources}) == 1


def test_score_change_accepts_each_source(model, sources):
    (result,) = {score_change(model, model, source) for source in sources}
    assert result.examples == len(RECORDS)


def test_edit_keyed_accepts_each_source(model, sources, tmp_path, monkeypatch):
    monkeypatch.setattr(keyed, "load_calibration_prompts", lambda: [Prompt.from_text("The end")])
    off = [{"prompt": f"{first} {second}"} for first in WORDS for second in WORDS[:2]]
    outputs = [tmp_path / name for name in "abc"]
    for on, output in zip(sources, outputs, strict=True):
        keyed.edit_keyed(model, DIRECTIONS, 0, on, 1, output, off=off, style=ChatStyle(raw=True))
    assert_same_weights(outputs)


def test_edit_keyed_does_not_replace_its_prompt_file(model, prompt_file, tmp_path):
    (output := tmp_path / "out").mkdir()
    on_file = prompt_file.move_into(output)
    with pytest.raises(FinecutError, match="input"):
        keyed.edit_keyed(model, DIRECTIONS, 0, on_file, 1, output, force=True)
    assert on_file.exists()


@pytest.mark.parametrize(("parameter", "instruction"), [("data", None), ("prompts", "Shout.")])
def test_train_accepts_each_source(model, sources, tmp_path, parameter, instruction):
    outputs = [tmp_path / name for name in "abc"]
    for source, output in zip(sources, outputs, strict=True):
        options = {parameter: source, "instruction": instruction, "training": SHORT_TRAINING}
        train(model, "<t>", output, **options)
    assert_same_weights(outputs)


def test_train_rejects_a_dict_without_a_completion(model, tmp_path):
    with pytest.raises(FinecutError, match='no "completion"'):
        train(model, "<t>", tmp_path / "out", data=[*RECORDS, {"prompt": "Why?"}])


def test_train_treats_a_string_as_one_prompt(model, prompt_file, tmp_path):
    with pytest.raises(FinecutError, match="distinct prompts, got 1"):
        train(model, "<t>", tmp_path / "out", instruction="Shout.", prompts=str(prompt_file))
