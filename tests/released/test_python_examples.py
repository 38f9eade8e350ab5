"""The docs' Python examples on tiny models: each attribute and method that they use."""

import json

import numpy as np
import pytest

from finecut.audit.diff import diff
from finecut.audit.events import audit_events
from finecut.audit.measure import Text, measure
from finecut.audit.promises import verify_by_running
from finecut.audit.verify import verify
from finecut.formats.architectures import Role
from finecut.formats.errors import FinecutError
from finecut.formats.layout import Weight, layout_of
from finecut.formats.opening import open_model
from finecut.recipes.fitting import fit_rules
from finecut.recipes.generation import generate_with_rules
from finecut.runtime.generation import Settings, generate
from finecut.runtime.prompts import read_prompts
from finecut.runtime.ranks import join_ranks
from finecut.runtime.sampling import Sampling
from finecut.surgery.ban import ban
from finecut.surgery.direction import find_direction
from finecut.surgery.edit import edit, parse_sites
from finecut.surgery.find import find
from finecut.surgery.held_out import score_change
from finecut.surgery.selection import Selectors, select
from finecut.surgery.trigger import Training, train
from tests.released.inputs import write_inputs
from tests.support import tiny


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write_inputs(tmp_path))
    return tmp_path


@pytest.fixture
def examples(directory):
    return read_prompts(directory / "examples.jsonl")


def test_ban_and_verify_example():
    assert select("original", Selectors(words=["Paris"])).tokens == ["Paris", " Paris"]
    ban("original", Selectors(words=["Paris"]), "no-paris", force=True)
    assert verify("original", "no-paris").passed
    assert verify_by_running("original", "no-paris", ["capital"], max_tokens=2).passed


def test_bad_input_raises_finecut_error():
    with pytest.raises(FinecutError):
        select("original", Selectors())


def test_diff_result_has_the_documented_report_keys_as_attributes():
    """docs/audit.md says that `diff` returns the same result as `--json`."""
    documented_keys = {
        "result": "verdict summary storage sensitivity tensors findings notes",
        "sensitivity": "row column rank_one worst_row",
        "tensor": "name status label layer role encoding rows columns tokens rank relative_change "
        "declared noise smallest_row_change smallest_column_change smallest_rank_one_change",
        "finding": "subject message status text_diff declared",
    }
    ban("original.gguf", Selectors(words=["Paris"]), "no-paris.gguf")
    result = diff("original", "no-paris.gguf")
    assert result.verdict in ("edited", "fine-tuned")
    values = result, result.sensitivity, result.tensors[0], result.findings[0]
    for value, keys in zip(values, documented_keys.values(), strict=True):
        assert [key for key in keys.split() if not hasattr(value, key)] == []


def test_layout_example():
    layout, query = layout_of(open_model("original")), Weight(Role.QUERY, layer=1)
    name = "model.layers.1.self_attn.q_proj.weight"
    np.testing.assert_allclose(layout.read(query), tiny.build_weights()[name], rtol=2**-8)
    rows, columns = layout[query].locate(rows=[7])
    assert (layout[query].tensor, list(rows), list(columns)) == (
        name,
        [7],
        [*range(tiny.HIDDEN_SIZE)],
    )


def test_find_example(examples):
    sites = find("original", "head", examples, top=2, text=tiny.TEXT[:40]).sites
    assert len(sites) == 2
    assert len(find_direction("original", examples, text=tiny.TEXT[:40])) == 2


def test_edit_and_measure_example(examples):
    edit("original", parse_sites("neuron", ["0.5"]), -20, "edited", force=True)
    change = score_change("original", "edited", examples)
    assert change != score_change("original", "original", examples)
    result = measure("original", "edited", on=Text(tiny.TEXT, context=512))
    assert 0 < result.flip_rate <= 1
    assert len(result.received[0].worst_flips) > 0


def test_generate_example():
    settings = Settings(max_tokens=4, sampling=Sampling(temperature=0.7, seed=1))
    with join_ranks() as ranks:
        result = generate("original", ["Why?", "How?"], settings, ranks=ranks)
    assert ranks.rank == 0
    assert result.outputs[1].text == json.loads(result.json_lines().splitlines()[1])["text"]
    assert result.mean_surprisal > 0


def test_rules_example(directory, examples):
    (directory / "word.rules").write_text('probe word: before / [a-z]/\ninsert "~": word')
    fit_rules("original", "word.rules", examples, "word.json")
    result = generate_with_rules("original", "word.json", ["capital"], Settings(max_tokens=4))
    (directory / "out.jsonl").write_bytes(result.json_lines())
    assert audit_events("original", "out.jsonl").passed


def test_trigger_example(directory):
    training = Training(rows=2, steps=1, max_tokens=2)
    result = train(
        "original", "<json>", "out", data=directory / "examples.jsonl", training=training
    )
    assert result.trigger_text == "<json><json2>"
