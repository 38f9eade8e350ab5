"""How `audit diff` presents its result: declared changes, the HTML report and `repr`."""

import html
import json
import re
import shutil

import numpy as np

from finecut.audit.diff.comparison import diff
from finecut.formats.opening import open_model
from finecut.formats.writer import write_model
from tests.formats.test_writer import build_test_ban_patch
from tests.support import families, tiny

UP_PROJECTION = "model.layers.1.mlp.up_proj.weight"


def test_declared_changes_are_marked_and_still_fail(model_directory, tmp_path, finecut):
    edited = write_model(
        open_model(model_directory),
        build_test_ban_patch((tiny.get_token_id(" Paris"),)),
        tmp_path / "edited",
    ).path
    outcome = finecut("audit", "diff", model_directory, edited)
    assert outcome.code == 1
    assert "changed (declared)" in outcome.out
    assert all(finding["declared"] for finding in outcome.report["findings"])

    tampered = shutil.copytree(edited, tmp_path / "tampered")
    array = open_model(tampered).get_raw_arrays()["lm_head.weight"]
    tiny.flip_byte(tampered / "model.safetensors", array.offset + 3)
    tiny.edit_json(tampered / "tokenizer_config.json", chat_template="other")
    result = diff(model_directory, tampered)
    assert [tensor.declared for tensor in result.differing] == [False]
    declared_by_subject = {finding.subject: finding.declared for finding in result.findings}
    assert declared_by_subject["chat template"] is False


def test_ban_is_declared_in_gguf_converted_from_edited_model(tmp_path):
    original = open_model(families.write_directory(tmp_path / "original", "llama"))
    edited = open_model(
        write_model(
            original, build_test_ban_patch((tiny.get_token_id(" Paris"),)), tmp_path / "out"
        ).path
    )
    tensors = {
        name: tensor.decode().reshape(tensor.shape) for name, tensor in edited.tensors.items()
    }
    tensors[UP_PROJECTION][3] = 0
    copy = families.write_gguf(tmp_path / "copy.gguf", "llama", tensors, ggml_type="Q8_0")
    shutil.copy(edited.path / "finecut-manifest.json", tmp_path / "copy.manifest.json")
    differing = diff(original, copy).differing
    assert [(tensor.name, tensor.tokens, tensor.declared) for tensor in differing] == [
        (UP_PROJECTION, None, False),
        ("output.weight", (" Paris",), True),
    ]


def test_html_report_shows_changes_and_escapes_model_text(model_directory, tmp_path, finecut):
    tensors, markup = tiny.build_weights(), "<script>alert(1)</script>\u202e"
    tensors[UP_PROJECTION][41] *= 2
    other = tiny.write_directory(tmp_path / "other", tensors | {markup: np.ones(3)})
    tiny.edit_json(other / "tokenizer_config.json", chat_template=markup)
    outcome = finecut("audit", "diff", model_directory, other, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert outcome.code == 1
    assert "1 row: 41" in page
    assert f'title="{UP_PROJECTION}: changed by 100%"' in page
    assert not any(text in page for text in ("<script", "\u202e", "://", str(tmp_path)))
    assert str(tmp_path) not in json.dumps(outcome.report)


def test_repr_is_short_however_many_tensors_differ(model_directory, tmp_path):
    extra_tensors = {f"extra.{index}": np.ones(3) for index in range(300)}
    received = tiny.write_directory(tmp_path / "received", tiny.build_weights() | extra_tensors)
    result = diff(model_directory, received)
    assert repr(result).startswith("DiffResult(verdict='edited', summary=")
    assert f"tensors=<{len(result.tensors)} items>" in repr(result)
    assert len(repr(result)) < 500


def test_notebook_embeds_the_html_report_and_escapes_model_text(model_directory, tmp_path, finecut):
    markup = '"></iframe><script>alert(1)</script>&lt;b&gt;'
    tensors = tiny.build_weights() | {markup: np.ones(3)}
    received = tiny.write_directory(tmp_path / "received", tensors)
    tiny.edit_json(received / "tokenizer_config.json", chat_template=markup)
    result = diff(model_directory, received)

    frame = re.fullmatch(
        r'<iframe sandbox [^<>]*srcdoc="([^"<>]*)"></iframe>', result._repr_html_()
    )
    page = html.unescape(frame[1])
    assert page == result.render_html()
    assert "<script" not in page and "</iframe" not in page
    assert f"<code>{markup}</code>" in html.unescape(page)

    finecut("audit", "diff", model_directory, received, "--html", tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text() == page
