"""Arguments of the Python API: a string in place of a sequence, and numbers out of range."""

import inspect
import re
from math import inf, nan
from typing import get_args

import pytest

from finecut.audit.measure.comparison import Limits, Text, measure
from finecut.audit.promises import verify_by_running
from finecut.formats.errors import FinecutError
from finecut.recipes.fitting import fit_rules
from finecut.recipes.generation import generate_with_rules
from finecut.runtime.generation import Settings, generate
from finecut.runtime.prompts.prompt import Message, Prompt, read_prompts
from finecut.runtime.sampling import Sampling
from finecut.surgery.ban import ban
from finecut.surgery.direction import find_direction
from finecut.surgery.edit import parse_sites
from finecut.surgery.find.ranking import find
from finecut.surgery.find.report import read_top_components
from finecut.surgery.held_out import score_change
from finecut.surgery.selection.selectors import Selectors, select
from finecut.surgery.trigger.training import Training
from tests.support import commands

SHORT_SETTINGS = Settings(max_tokens=2)


@pytest.mark.parametrize("prompt", ["Why?", Prompt.from_text("Why?")])
def test_single_prompt_is_one_prompt(model_directory, tmp_path, prompt):
    (rules := tmp_path / "my.rules").write_text("loopguard: 64\n")
    for result in (
        generate(model_directory, prompt, SHORT_SETTINGS),
        generate_with_rules(model_directory, rules, prompt, SHORT_SETTINGS),
    ):
        assert [output.messages for output in result.outputs] == [(Message("user", "Why?"),)]
    assert measure(model_directory, model_directory, on=prompt, max_tokens=2).units == 1
    ban(model_directory, Selectors(ids=[300]), banned := tmp_path / "banned")
    assert verify_by_running(model_directory, banned, prompt, max_tokens=2).prompts == 1


def test_single_example_is_one_example(model_directory):
    example = Prompt((Message("user", "capital"),), positive=" Paris", negative=" the")
    assert (
        len(find(model_directory, "layer", example, top=1, controls=0, text="Paris lies").examples)
        == 1
    )
    assert score_change(model_directory, model_directory, example).examples == 1
    with pytest.raises(FinecutError, match='needs a "positive"'):
        find_direction(model_directory, "capital")


def test_single_selector_is_one_selector(model_directory, tmp_path):
    (path := tmp_path / "list.txt").write_text("Paris\n")
    values = {"words": "Paris", "contains": "ar", "regexes": "P.r", "scripts": "Han", "ids": 300}
    for name, value in [*values.items(), ("lists", path), ("lists", str(path))]:
        expected = select(model_directory, Selectors(**{name: [value]}))
        assert select(model_directory, Selectors(**{name: value})) == expected


def test_single_component_and_field_name_need_no_list(tmp_path):
    assert parse_sites("layer", "12") == parse_sites("layer", ["12"])
    (path := tmp_path / "p.txt").write_text("Hi")
    with pytest.raises(FinecutError, match='no "completion"'):
        read_prompts(str(path), "completion")


CALLS = {
    "Sampling": (Sampling, "temperature top_k top_p seed"),
    "Settings": (Settings, "max_tokens batch"),
    "Limits": (Limits, "flip_rate kl_mean collateral_rate"),
    "Training": (Training, "rows steps seed max_tokens"),
    "Text": (lambda **options: Text("text", **options), "context score_from"),
    "measure": (lambda **options: measure("a", "b", **options), "max_tokens"),
    "fit_rules": (lambda **options: fit_rules("a", "b", [], "c", **options), "max_tokens"),
    "find": (lambda **options: find("a", "head", [], **options), "top controls seed"),
    "find_direction": (lambda **options: find_direction("a", [], **options), "top"),
    "read_top_components": (
        lambda **options: read_top_components("a", "head", **options),
        "top max_kl",
    ),
}


@pytest.mark.parametrize("value", [nan, inf, -1])
@pytest.mark.parametrize(
    ("call", "parameter"), [(call, p) for call, (_, names) in CALLS.items() for p in names.split()]
)
def test_invalid_number_is_rejected_by_name_and_value(call, parameter, value):
    with pytest.raises(FinecutError, match=rf"{parameter}`? .*must be .*, got {value}\."):
        CALLS[call][0](**{parameter: value})


def test_batch_has_an_upper_bound():
    with pytest.raises(FinecutError, match=r"batch`? must be an integer from 1 to 1024, got 1025"):
        Settings(batch=1025)


@pytest.mark.parametrize("layers", [range(0), range(-1, 1), range(1, -1, -1)])
def test_invalid_layer_range_is_rejected(model_directory, layers):
    with pytest.raises(FinecutError, match=re.escape(f"got {layers}")):
        find(model_directory, "head", [], layers=layers)


def list_invalid_options():
    """Yield a command, an option and an invalid value, for each numeric option of each command."""
    for name in commands.iterate_command_names():
        command = commands.get_command_tree()
        for subcommand in name.split():
            command = command.commands[subcommand]
        for parameter in inspect.signature(command.callback).parameters.values():
            option = "--" + parameter.name.replace("_", "-")
            value_type = get_args(parameter.annotation)[:1]
            if value_type in ((float,), (float | None,)):
                yield from ((name, option, value) for value in ("nan", "inf"))
            elif value_type in ((int,), (int | None,)):
                yield name, option, "-7"


@pytest.mark.parametrize(("name", "option", "value"), list(list_invalid_options()))
def test_every_numeric_option_rejects_an_invalid_value(
    inputs, tmp_path, capsys, name, option, value
):
    arguments = commands.build_argv(name, inputs, tmp_path)
    if "--at" in arguments and option in ("--max-kl", "--top"):
        index = arguments.index("--at")
        arguments[index : index + 2] = ["--from", str(inputs / "found.json")]
    if option in ("--context", "--score-from"):
        arguments[arguments.index("--prompts")] = "--text"
    if name == "audit verify":
        arguments += ["--prompts", str(inputs / "prompts.txt")]
    capsys.readouterr()
    assert commands.run_main([*arguments, option, value]) == 2
    error = capsys.readouterr().err
    assert re.search(rf" {value}\b", error) and "Traceback" not in error
    assert not list(tmp_path.iterdir())
