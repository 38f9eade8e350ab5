"""`audit diff` on two models of one format."""

import json
import shutil

import numpy as np
import pytest

from finecut.audit.diff.comparison import diff
from finecut.formats.opening import open_model
from finecut.formats.writer import write_model
from tests.formats.test_writer import build_test_ban_patch
from tests.support import tiny

DOWN_PROJECTION = "model.layers.1.mlp.down_proj.weight"


def get_differing_tensors(report):
    return {
        tensor["name"]: tensor for tensor in report["tensors"] if tensor["status"] != "identical"
    }


@pytest.mark.parametrize("write_checkpoint", [tiny.write_directory, tiny.write_gguf])
def test_resharded_model_is_identical(write_checkpoint, tmp_path, finecut):
    outcome = finecut(
        "audit",
        "diff",
        write_checkpoint(tmp_path / "a.gguf"),
        write_checkpoint(tmp_path / "b.gguf", shards=3),
    )
    assert (outcome.code, outcome.report["verdict"]) == (0, "identical")
    assert len(outcome.report["tensors"]) == len(tiny.build_weights())


@pytest.mark.parametrize(
    ("region", "rows", "columns"),
    [
        (np.s_[[3, 4, 9]], [[3, 5], [9, 10]], None),
        (np.s_[:, 100:102], None, [[100, 102]]),
        (np.s_[7, 8], [[7, 8]], [[8, 9]]),
        (np.s_[:], None, None),
    ],
)
def test_change_is_located_and_measured(model_directory, tmp_path, finecut, region, rows, columns):
    tensors = tiny.build_weights()
    tensors[DOWN_PROJECTION][region] *= 2
    outcome = finecut(
        "audit", "diff", model_directory, tiny.write_directory(tmp_path / "edited", tensors)
    )
    assert (outcome.code, outcome.report["verdict"]) == (1, "edited")
    (tensor,) = get_differing_tensors(outcome.report).values()
    assert (tensor["name"], tensor.get("rows"), tensor.get("columns")) == (
        DOWN_PROJECTION,
        rows,
        columns,
    )
    assert tensor["relative_change"] == pytest.approx(1.0)


@pytest.mark.parametrize("fixture_name", ["model_directory", "gguf_file"])
def test_banned_rows_of_untied_head_list_their_tokens(fixture_name, request, tmp_path, finecut):
    model, token_id = open_model(request.getfixturevalue(fixture_name)), tiny.get_token_id(" Paris")
    outcome = finecut(
        "audit",
        "diff",
        model.path,
        write_model(model, build_test_ban_patch((token_id,)), tmp_path / "out").path,
    )
    (head,) = get_differing_tensors(outcome.report).values()
    assert (head["status"], head["rows"], head["tokens"]) == (
        "changed",
        [[token_id, token_id + 1]],
        [" Paris"],
    )
    assert '" Paris"' in outcome.out
    assert outcome.report["findings"]
    assert "columns" not in head


def test_flipped_bit_in_quantized_block_is_detected(gguf_file, tmp_path):
    copy = shutil.copy(gguf_file, tmp_path / "copy.gguf")
    array = open_model(gguf_file).get_raw_arrays()["blk.0.ffn_up.weight"]
    tiny.flip_byte(copy, array.offset + 5 * array.row_bytes + 7)
    (tensor,) = (tensor for tensor in diff(gguf_file, copy).tensors if tensor.status != "identical")
    assert (tensor.name, tensor.rows) == ("blk.0.ffn_up.weight", ((5, 6),))


def test_unknown_architecture_is_compared_by_tensor_name(tmp_path):
    matrix = np.ones((8, 4), np.float32)
    original_tensors = {"lm_head.weight": matrix, "odd.gone": matrix, "odd.grown": matrix}
    received_tensors = {"lm_head.weight": matrix, "odd.new": matrix, "odd.grown": np.ones((9, 4))}
    original, received = (
        tiny.write_directory(tmp_path / name, tensors, model_type="odd")
        for name, tensors in [("a", original_tensors), ("b", received_tensors)]
    )
    assert {tensor.name: tensor.status for tensor in diff(original, received).tensors} == {
        "lm_head.weight": "identical",
        "odd.gone": "removed",
        "odd.new": "added",
        "odd.grown": "changed",
    }


def test_config_and_files_are_compared_except_model_card_and_json_formatting(
    model_directory, tmp_path
):
    copy = shutil.copytree(model_directory, tmp_path / "copy")
    (copy / "README.md").write_text("A card.")
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text())))
    assert diff(model_directory, copy).verdict == "identical"
    tiny.edit_json(copy / "config.json", rope_theta=5.0)
    (copy / "modeling.py").touch()
    shutil.copy(copy / "model.safetensors", copy / "model-extra.safetensors")
    result = diff(model_directory, copy)
    assert result.verdict == "edited"
    messages = " ".join(finding.message for finding in result.findings)
    assert all(
        text in messages for text in ("rope_theta", "modeling.py", "model-extra.safetensors")
    )


def test_terminal_output_escapes_control_characters(gguf_file, tmp_path, finecut):
    other = tiny.write_gguf(tmp_path / "other.gguf", keys={"x\x1b[2J": "\x1b]0;title\x07"})
    outcome = finecut("audit", "diff", gguf_file, other)
    assert "\x1b" not in outcome.out
    assert "x\\x1b[2J" in outcome.out


def test_report_never_overwrites_an_input(model_directory, finecut):
    outcome = finecut(
        "audit",
        "diff",
        model_directory,
        model_directory,
        "--json",
        model_directory / "config.json",
        report=False,
    )
    assert outcome.code == 2
    assert "model_type" in (model_directory / "config.json").read_text()
