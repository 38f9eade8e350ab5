"""The Python API: what `finecut` and its packages export, and the functions in api/."""

import inspect
import json
import pkgutil
import re
import subprocess
import sys
from importlib import import_module

import pytest

import finecut as api  # The fixture `finecut` runs the CLI.
from finecut.formats.io.reports import serialize_result
from finecut.runtime.prompts.prompt import Message, Prompt
from finecut.surgery.find.contrastive_examples import hash_example
from tests.support import tiny

PACKAGE_NAMES = [
    "finecut",
    *(module.name for module in pkgutil.walk_packages(api.__path__, "finecut.") if module.ispkg),
]
RECORDS = [
    {"prompt": prompt, "positive": " Paris", "negative": " the"} for prompt in ("capital", "Seine")
]
EXAMPLES = [
    Prompt((Message("user", record["prompt"]),), positive=" Paris", negative=" the")
    for record in RECORDS
]
TEXT = tiny.TEXT[:60]


def test_importing_finecut_imports_no_other_module():
    program = "import sys; old = set(sys.modules); import finecut; print(*set(sys.modules) - old)"
    process = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert process.stdout.split() == ["finecut"]


def test_version_is_a_release_number():
    assert re.fullmatch(r"\d+\.\d+\.\d+", api.__version__)


@pytest.mark.parametrize("package_name", PACKAGE_NAMES)
def test_exported_names_resolve_and_functions_have_docstrings(package_name):
    namespace = {}
    exec(f"from {package_name} import *", namespace)  # This also imports exported submodules.
    for name in getattr(import_module(package_name), "__all__", ()):
        value = namespace[name]
        assert not inspect.isfunction(value) or value.__doc__, name


def test_evaluate_edit_matches_the_edit_report(finecut, model_directory, tmp_path):
    (data_path := tmp_path / "data.json").write_text(json.dumps(RECORDS))
    (text_path := tmp_path / "text.txt").write_text(TEXT)
    options = ["--at", "1.mlp", "--gain", 0, "--data", data_path, "--text", text_path]
    report = finecut("edit", "layer", model_directory, *options, "-o", tmp_path / "out").report

    evaluation = api.evaluate_edit(model_directory, tmp_path / "out", EXAMPLES, text=TEXT)
    assert evaluation.kl_mean > 0 and evaluation.score.change.mean != 0
    keys = "score", "positions", "flip_rate", "kl_mean"
    assert serialize_result(evaluation) == {key: report[key] for key in keys}


def test_evaluate_edit_excludes_seen_examples(model_directory):
    seen_digests = [hash_example(EXAMPLES[0])]
    evaluation = api.evaluate_edit(
        model_directory, model_directory, EXAMPLES, text=TEXT, seen=seen_digests
    )
    assert (evaluation.score.examples, evaluation.score.seen) == (1, 1)
    assert (evaluation.flip_rate, evaluation.score.change.mean) == (0, 0)


@pytest.mark.parametrize("text", ["", "Paris"])
def test_evaluate_edit_rejects_a_short_text(model_directory, text):
    with pytest.raises(api.FinecutError, match=f"`text` must contain .* got {text!r}"):
        api.evaluate_edit(model_directory, model_directory, EXAMPLES, text=text)
