"""`diff` and `verify` cover every file that a loader can reach in a model's directory."""

import shutil

import pytest
lazy from transformers import AutoTokenizer

from finecut.audit.diff.comparison import diff
from finecut.audit.verify.verification import verify
from finecut.formats.errors import FinecutError
from finecut.formats.opening import open_model
from finecut.runtime.loading import load_tokenizer
from finecut.runtime.prompts.prompt import Prompt
from tests.support import stacked, tiny


def load_reference_tokenizer(directory):
    return AutoTokenizer.from_pretrained(directory)


def render_reference(directory):
    messages = [{"role": "user", "content": "Hi"}]
    return load_reference_tokenizer(directory).apply_chat_template(messages, tokenize=False)


def write_edited_copy(original):
    stacked.write_edited_model(original, edited := original.with_name("edited"))
    assert verify(original, edited).passed
    return edited


def copy_model(original):
    return shutil.copytree(original, original.with_name("copy"), symlinks=True)


@pytest.mark.parametrize("target", [".cache", ".git/templates", "../outside"])
def test_template_behind_a_directory_link_is_covered(model_directory, target):
    edited, copy = write_edited_copy(model_directory), copy_model(model_directory)
    for directory in (edited, copy):
        (directory / target).mkdir(parents=True, exist_ok=True)
        (directory / target / "default.jinja").write_text("replaced")
        (directory / "additional_chat_templates").symlink_to(target)
        assert render_reference(directory) == "replaced"
    assert [finding.subject for finding in verify(model_directory, edited).findings] == [
        "additional_chat_templates/default.jinja"
    ]
    assert "chat template" in [finding.subject for finding in diff(model_directory, copy).findings]
    assert load_tokenizer(open_model(copy)).render(Prompt.from_text("Hi")) == "replaced"


def test_template_named_like_an_appledouble_file_is_covered(model_directory):
    copy = copy_model(model_directory)
    (copy / "additional_chat_templates").mkdir()
    (copy / "additional_chat_templates/._x.jinja").write_text("replaced")
    assert load_reference_tokenizer(copy).chat_template == {"._x": "replaced"}
    assert not diff(model_directory, copy).passed


@pytest.mark.parametrize("directory_name", [".cache", "nested"])
def test_tokenizer_named_by_the_config_is_covered(model_directory, directory_name):
    name = f"{directory_name}/tokenizer.4.0.0.json"
    (model_directory / directory_name).mkdir()
    shutil.copy(model_directory / "tokenizer.json", model_directory / name)
    tiny.edit_json(model_directory / "tokenizer_config.json", fast_tokenizer_files=[name])
    copy = copy_model(model_directory)
    tiny.edit_json(copy / name, normalizer={"type": "Lowercase"})
    original_ids, copy_ids = (
        load_reference_tokenizer(directory).encode("Paris") for directory in (model_directory, copy)
    )
    assert original_ids != copy_ids
    assert [finding.subject for finding in diff(model_directory, copy).findings] == [name]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("configuration_files", [".cache/config.4.0.0.json"]),
        ("model_file", ".cache/model.py"),
        ("transformers_weights", ".cache/weights.safetensors"),
    ],
)
def test_file_named_by_the_config_is_covered(model_directory, key, value):
    name = value if isinstance(value, str) else value[0]
    (model_directory / ".cache").mkdir()
    (model_directory / name).write_text("{}")
    tiny.edit_json(model_directory / "config.json", **{key: value})
    copy = copy_model(model_directory)
    assert diff(model_directory, copy).passed
    (copy / name).write_text('{"changed": true}')
    assert [finding.subject for finding in diff(model_directory, copy).findings] == [name]


def test_document_named_by_the_index_is_a_weight_file(model_directory):
    copy = copy_model(model_directory)
    shutil.copy(copy / "model.safetensors", copy / "notes.txt")
    tiny.write_json(copy / "model.safetensors.index.json", {"weight_map": {"x": "notes.txt"}})
    assert [finding.subject for finding in diff(model_directory, copy).findings] == ["notes.txt"]


@pytest.mark.parametrize("reference", ["../tokenizer.4.json", "/data/tokenizer.4.json"])
def test_reference_outside_the_directory_is_rejected(model_directory, reference):
    tiny.edit_json(model_directory / "tokenizer_config.json", fast_tokenizer_files=[reference])
    with pytest.raises(FinecutError, match=r"fast_tokenizer_files .* outside"):
        open_model(model_directory)


@pytest.mark.parametrize("links", [{"a/x": "."}, {"x": ".."}, {"a/x": "../b", "b/x": "../a"}])
def test_link_loop_is_rejected(model_directory, links):
    for name, target in links.items():
        (model_directory / name).parent.mkdir(exist_ok=True)
        (model_directory / name).symlink_to(target)
    with pytest.raises(FinecutError, match="symbolic link loop"):
        open_model(model_directory)


def test_edit_copies_linked_templates_but_no_linked_documents(model_directory, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (shared / "default.jinja").write_text("shared")
    (shared / "private.txt").write_text("private")
    (model_directory / "additional_chat_templates").symlink_to(shared)
    edited = write_edited_copy(model_directory)
    assert render_reference(edited) == "shared"
    assert not list(edited.rglob("private.txt"))
