"""The manifest file format, and its explanation in the terminal and on the model card."""

import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from finecut.audit.verify.verification import verify
from finecut.formats.errors import FinecutError
from finecut.formats.manifest.explanation import explain_manifest
from finecut.formats.manifest.model_card import write_card
from finecut.formats.manifest.schema import Manifest, load_manifest, parse_manifest
from finecut.surgery.apply import apply
from finecut.surgery.ban import ban
from finecut.surgery.selection.selectors import Selectors
from tests.support import families, tiny
from tests.support.stacked import PATCH_HISTORY, write_edited_model

STORED_MANIFESTS = sorted((Path(__file__).parents[1] / "manifests").glob("*.json"))
SCHEMA = json.loads((Path(__file__).parents[2] / "docs/manifest.schema.json").read_text())


@pytest.fixture
def edited_model(model_directory, tmp_path):
    return write_edited_model(model_directory, tmp_path / "release")


def update_origin(edited_model, **changes):
    manifest = json.loads((edited_model / "finecut-manifest.json").read_text())
    manifest["original"] |= changes
    tiny.write_json(edited_model / "finecut-manifest.json", manifest)


def test_published_schema_is_current_and_validates_manifests(edited_model):
    assert Manifest.model_json_schema() == SCHEMA, "Run `python -m tests.refresh_docs`."
    manifest = json.loads((edited_model / "finecut-manifest.json").read_text())
    jsonschema.validate(manifest, SCHEMA)
    manifest["edits"][0]["steps"][1]["sink"] = -1
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(manifest, SCHEMA)


@pytest.mark.parametrize("path", STORED_MANIFESTS, ids=lambda path: path.name)
def test_stored_manifest_round_trips(path):
    assert json.loads(load_manifest(path).dump()) == json.loads(path.read_text())
    assert all(edit.steps for edit in explain_manifest(path).edits)


def test_stored_manifest_reproduces_its_weights(tmp_path):
    (path,) = (path for path in STORED_MANIFESTS if path.name == "v1-tiny-every-step.json")
    source = families.write_directory(tmp_path / "original", "llama")
    apply(source, path, tmp_path / "out")
    rebuilt = load_manifest(tmp_path / "out/finecut-manifest.json")
    assert rebuilt.edits[-1].after.weights == load_manifest(path).edits[-1].after.weights


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "not a JSON object"),
        ("{}", "not a finecut manifest"),
        ('{"format": "finecut-manifest", "format_version": 2}', "Upgrade finecut"),
        ('{"format": "finecut-manifest", "format_version": 1}', "original: Field required"),
    ],
)
def test_invalid_manifest_error_names_the_cause(text, message):
    with pytest.raises(FinecutError, match=message):
        parse_manifest(text.encode(), "the manifest")


def list_key_paths(value, path=()):
    if not isinstance(value, dict | list):
        return [path]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [path] + [
        key_path
        for key, item in items
        if key != "samples"
        for key_path in list_key_paths(item, (*path, key))
    ]


@pytest.fixture(scope="module")
def model_pair(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fuzz")
    original = tiny.write_directory(directory / "original")
    return original, write_edited_model(directory / "original", directory / "release")


@given(data=st.data())
def test_manifest_with_a_mutated_step_field_fails_verification(model_pair, data):
    manifest = json.loads((model_pair[1] / "finecut-manifest.json").read_text())
    parent = data.draw(st.sampled_from(manifest["edits"]))["steps"]
    *parent_keys, last_key = data.draw(st.sampled_from(list_key_paths(parent)[1:]))
    for key in parent_keys:
        parent = parent[key]
    value = data.draw(
        st.sampled_from([None, -1, 0, 7, 2**40, 1e30, "", "AAAA", "../x", [], {}, [[0, 2**60]]])
    )
    is_unchanged, parent[last_key] = parent[last_key] == value, value
    tiny.write_json(path := model_pair[1].parent / "mutated.json", manifest)
    try:
        passed = verify(*model_pair, manifest=path).passed
    except FinecutError:
        passed = False
    assert not passed or is_unchanged


def test_manifest_of_a_large_ban_with_untying_is_under_one_megabyte(tmp_path):
    rng = np.random.default_rng(0)
    source = tiny.write_directory(
        tmp_path / "in", {"model.embed_tokens.weight": rng.normal(size=(150_000, 8))}
    )
    ids = rng.choice(np.arange(400, 150_000), 25_000, replace=False).tolist()
    assert ban(source, Selectors(ids=ids), tmp_path / "out").added_bytes > 0
    assert (tmp_path / "out/finecut-manifest.json").stat().st_size < 1e6


def test_show_accepts_a_model_or_a_manifest_file(edited_model, finecut):
    result = finecut("manifest", "show", edited_model)
    assert (result.code, len(result.report["edits"])) == (0, len(PATCH_HISTORY))
    assert all(text in result.out for text in ("<a><b>", "head 1.2", "lm_head.weight (2 rows)"))
    assert "id 300" not in result.out
    assert "id 300" in finecut("manifest", "show", edited_model / "finecut-manifest.json").out


def test_card_update_writes_one_section_and_preserves_other_text(
    model_directory, edited_model, tmp_path, finecut
):
    (edited_model / "README.md").write_text("---\nlicense: mit\n---\n# Mine\n\nText.\n")
    update_origin(edited_model, name="org/name", revision="c0ffee")
    assert finecut("manifest", "card", edited_model).code == 0
    with (edited_model / "README.md").open("a") as file:
        file.write("\n## After\n")
    (tmp_path / "prompts.txt").write_text("Paris is\n")
    reports = tmp_path / "measure.json", tmp_path / "verify.json"
    finecut(
        "audit",
        "measure",
        model_directory,
        edited_model,
        "--prompts",
        tmp_path / "prompts.txt",
        "--json",
        reports[0],
        report=False,
    )
    result = finecut(
        "audit", "verify", model_directory, edited_model, "--json", reports[1], report=False
    )
    assert result.code == 0
    assert finecut(
        "manifest", "card", edited_model, "--report", reports[0], "--report", reports[1]
    ).report["refreshed"]

    card = ModelCard.load(edited_model / "README.md")
    assert (card.data.license, card.data.base_model) == ("mit", "org/name")
    assert card.text.startswith("# Mine\n\nText.\n") and card.text.endswith("## After\n")
    assert card.text.count("## Edits") == 1
    assert "finecut audit verify org/name@c0ffee ." in card.text
    assert f"{json.loads(reports[0].read_text())['flip_rate']:.2%}" in card.text
    assert verify(model_directory, edited_model).passed


def test_card_escapes_markup_from_the_manifest(edited_model):
    name = "<img src=x>\n# [a](http://b) `c` <!-- finecut:end -->"
    update_origin(edited_model, name=name, revision="$(reboot)")
    section = write_card(edited_model).section
    html = MarkdownIt().render(section)
    assert not any(tag in html for tag in ("<img", "<a", "<h1", "<b>", "reboot"))
    assert "&lt;a&gt;&lt;b&gt;" in html
    write_card(edited_model)
    assert (edited_model / "README.md").read_text() == section + "\n"


def test_card_is_not_written_through_a_symlink(edited_model, tmp_path):
    (tmp_path / "cached.md").write_text("Shared.")
    (edited_model / "README.md").symlink_to(tmp_path / "cached.md")
    write_card(edited_model, base_model="org/name@v1")
    assert (tmp_path / "cached.md").read_text() == "Shared."
    assert "org/name@v1" in (edited_model / "README.md").read_text()
