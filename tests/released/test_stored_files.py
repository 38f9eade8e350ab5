"""Files that 0.2.0 wrote still open, with the same meaning."""

from pathlib import Path

import gguf
import numpy as np
import pytest

from tests.released.entry_point import read_json, read_json_lines, run_command
from tests.released.inputs import write_inputs, write_json_lines
from tests.support import tiny

STORED = Path(__file__).parent / "files/0.2.0"
EVALUATION = "--data examples.jsonl --text text.txt --raw"
STEP_KINDS = {"untie", "ban", "suppress", "grow", "trigger", "scale", "scale_along", "keyed_write"}


@pytest.fixture
def directory(tmp_path):
    """The tiny models and text inputs, and a symlink `stored` to the stored files."""
    (tmp_path / "stored").symlink_to(STORED, target_is_directory=True)
    return write_inputs(tmp_path)


def read_gguf_tensor(path, name):
    (tensor,) = (tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == name)
    return tensor.data


@pytest.mark.parametrize(
    ("container", "suffix", "output_manifest"),
    [("safetensors", "", "out/finecut-manifest.json"), ("gguf", ".gguf", "out.manifest.json")],
)
def test_manifest_replays_and_verifies(directory, container, suffix, output_manifest):
    manifest = f"stored/manifest-{container}.json"
    stored_edits = read_json(directory / manifest)["edits"]
    assert {step["op"] for edit in stored_edits for step in edit["steps"]} == STEP_KINDS

    run_command(directory, f"apply original{suffix} --from {manifest} -o out{suffix}")
    replayed_edits = read_json(directory / output_manifest)["edits"]
    assert replayed_edits[-1]["after"] == stored_edits[-1]["after"]

    report = run_command(
        directory, f"audit verify original{suffix} out{suffix} --manifest {manifest}"
    )
    assert (report["verdict"], report["compared"]) == ("verified", "bytes")
    assert [edit["status"] for edit in report["edits"]] == ["intact"] * len(stored_edits)


def test_direction_file_is_projected_out_by_edit(directory):
    tiny.write_gguf(directory / "float32.gguf", kind="F32")
    options = "--at 1.mlp --along stored/direction.npz --gain 0"
    run_command(directory, f"edit layer float32.gguf {options} -o out.gguf")
    with np.load(STORED / "direction.npz") as archive:
        unit_vector = archive["vectors"][1] / np.linalg.norm(archive["vectors"][1])
    original = tiny.build_weights()["model.layers.1.mlp.down_proj.weight"]
    expected = original - np.outer(unit_vector, unit_vector @ original)
    actual = read_gguf_tensor(directory / "out.gguf", "blk.1.ffn_down.weight")
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_find_direction_writes_the_stored_formats(directory):
    """Only llama.cpp reads a control vector, so it is compared with a new one."""
    outputs = "-o direction.npz --control-vector control-vector.gguf --layer 1"
    run_command(directory, f"find direction original {EVALUATION} {outputs}")

    with (
        np.load(directory / "direction.npz") as actual,
        np.load(STORED / "direction.npz") as stored,
    ):
        assert {key: actual[key].dtype for key in stored} == {k: stored[k].dtype for k in stored}
        assert (actual["format_version"], actual["model"]) == (1, "original")
        np.testing.assert_allclose(actual["vectors"], stored["vectors"], atol=1e-3)

    paths = directory / "control-vector.gguf", STORED / "control-vector.gguf"
    actual_metadata, stored_metadata = (
        {
            key: (field.types, field.contents())
            for key, field in gguf.GGUFReader(path).fields.items()
        }
        for path in paths
    )
    assert actual_metadata == stored_metadata
    np.testing.assert_allclose(*(read_gguf_tensor(p, "direction.1") for p in paths), atol=1e-3)


def test_fitted_rules_reproduce_the_stored_outputs(directory):
    stored_outputs = read_json_lines(STORED / "outputs.jsonl")
    prompts = [{"messages": output["messages"]} for output in stored_outputs]
    write_json_lines(directory / "prompts.jsonl", prompts)
    options = "--rules stored/fitted.json --prompts prompts.jsonl --raw --max-tokens 8"
    report = run_command(directory, f"generate original {options}")
    for actual, stored in zip(report["outputs"], stored_outputs, strict=True):
        for key in ("text", "tokens", "finish", "events"):
            assert actual[key] == stored[key]


@pytest.mark.parametrize(
    ("filename", "checked_counts", "insertions"),
    [
        ("outputs.jsonl", [0, 7, 0, 0], {"^": 4, "~": 2}),
        ("outputs-single-rule.jsonl", [0, 0, 0, 0, 0, 1], {}),
    ],
)
def test_generated_outputs_pass_the_audit(directory, filename, checked_counts, insertions):
    report = run_command(directory, f"audit events original stored/{filename}")
    assert report["passed"]
    assert [output["checked"] for output in report["outputs"]] == checked_counts
    assert report["insertions"] == insertions


@pytest.mark.parametrize("level", ["layer", "head", "neuron"])
def test_find_report_selects_the_edited_components(directory, level):
    report_path = f"stored/find-{level}s.json"
    best = read_json(directory / report_path)["sites"][0]
    command_line = f"edit {level} original --gain 0"
    run_command(directory, f"{command_line} --from {report_path} --top 1 -o actual")
    run_command(directory, f"{command_line} --at {best['layer']}.{best['index']} -o expected")
    actual, expected = (directory / name / "model.safetensors" for name in ("actual", "expected"))
    assert actual.read_bytes() == expected.read_bytes()


def test_find_report_excludes_its_examples_from_the_held_out_set(directory):
    examples = read_json_lines(directory / "examples.jsonl")
    write_json_lines(directory / "examples.jsonl", [*examples, examples[0] | {"prompt": "new"}])
    options = f"--from stored/find-heads.json --gain 0 {EVALUATION}"
    score = run_command(directory, f"edit head original {options} -o out")["score"]
    assert (score["examples"], score["seen"], score["held_out"]) == (1, len(examples), True)


@pytest.mark.parametrize(
    ("report_name", "expected_values"),
    [
        ("measure-text", ["6.25%", "16 positions", "0.0712", "93.75%", "0.768"]),
        ("verify-promises", ["verified", "16 positions", "12 positions"]),
        ("trigger-train", ["10.7", "11.1"]),
        ("edit-layer", ["-0.00146", "-0.0156", "44.44%"]),
        ("edit-head", ["-0.368", "-0.03", "38.89%"]),
        ("edit-neuron", ["-0.03", "-0.00146", "5.56%"]),
        ("edit-keyed", ["-0.0156", "-0.0385", "16.67%"]),
    ],
)
def test_model_card_shows_the_metrics_of_a_report(directory, report_name, expected_values):
    run_command(directory, "edit head original --at 1.2 --gain 0 -o out")
    run_command(directory, f"manifest card out --report stored/{report_name}.json")
    card = (directory / "out/README.md").read_text()
    assert [value for value in expected_values if value not in card] == []
