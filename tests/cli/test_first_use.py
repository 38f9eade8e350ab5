"""The commands that a new user runs first, including common mistakes."""

import re
import shutil
from pathlib import Path

import mlx.core as mx
import pytest

from finecut.cli.commands.find import _print_effect_map
from finecut.formats.opening import open_model
from finecut.formats.support.process_state import SharedOverride
from finecut.runtime.loading import load_mlx_engine
from finecut.runtime.mlx import engine as mlx_engine
from finecut.runtime.mlx import process_state
from tests.support import commands, tiny

COMMIT = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture
def banned(finecut, model_directory, tmp_path):
    finecut(
        "rows",
        "ban",
        model_directory,
        "--word",
        "Paris",
        "--no-run-model",
        "-o",
        tmp_path / "banned",
    )
    return tmp_path / "banned"


def test_version_option_prints_the_changelog_version(finecut):
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    version = changelog.partition("\n## ")[2].split()[0]
    result = finecut("--version", report=False)
    assert (result.code, result.out) == (0, f"finecut {version}\n")


@pytest.mark.parametrize(
    "group", sorted({name.rpartition(" ")[0] for name in commands.iterate_command_names()})
)
def test_command_summaries_are_not_truncated(finecut, group):
    listing = finecut(*group.split(), "-h", report=False).out.partition("Commands:\n")[2]
    assert listing.endswith(".\n") and "..." not in listing


def test_command_without_its_group_gets_a_suggestion(finecut):
    result = finecut("diff", "a", "b")
    assert result.code == 2 and "Did you mean 'finecut audit diff'?" in result.err


def test_swapped_models_are_detected(finecut, model_directory, banned):
    swapped = finecut("audit", "verify", banned, model_directory)
    assert swapped.code == 2 and "give the original first" in swapped.err
    assert "original first" not in finecut("audit", "verify", model_directory, model_directory).err


def test_manifest_option_accepts_a_model_directory(finecut, model_directory, banned, tmp_path):
    without_manifest = shutil.copytree(
        banned, tmp_path / "bare", ignore=shutil.ignore_patterns("finecut-*")
    )
    assert finecut("audit", "verify", model_directory, without_manifest).code == 2
    assert (
        finecut("audit", "verify", model_directory, without_manifest, "--manifest", banned).code
        == 0
    )


def test_gguf_name_is_rejected_for_a_directory_output(finecut, model_directory, tmp_path):
    result = finecut("rows", "ban", model_directory, "--word", "Paris", "-o", tmp_path / "out.gguf")
    assert result.code == 2 and "finecut apply" in result.err
    assert not (tmp_path / "out.gguf").exists()


def test_sharded_gguf_output_requires_the_gguf_suffix(finecut, tmp_path):
    sharded = tiny.write_gguf(tmp_path / "split.gguf", shards=2)
    result = finecut("edit", "head", sharded, "--at", "0.1", "--gain", 0, "-o", tmp_path / "out")
    assert result.code == 2 and "End it in .gguf" in result.err


def test_card_command_prints_the_full_path(finecut, banned):
    assert str(banned / "README.md") in finecut("manifest", "card", banned).out


def test_hub_cache_snapshot_is_named_by_its_hub_id(finecut, tmp_path):
    snapshot = tiny.write_directory(tmp_path / "models--org--tiny-v1.0" / "snapshots" / COMMIT)
    (link := tmp_path / "link").symlink_to(snapshot)
    finecut("edit", "head", link, "--at", "0.1", "--gain", 0, "-o", tmp_path / "out")
    stdout = finecut("manifest", "show", tmp_path / "out").out
    assert f"of org/tiny-v1.0 at revision {COMMIT}." in stdout
    assert open_model(tiny.write_directory(tmp_path / "snapshots" / COMMIT)).name == COMMIT


def test_effect_map_omits_layers_without_an_ablated_component(capsys):
    _print_effect_map([[None, None], [], [2.0, None]], ())
    assert re.findall(r"^ +(\d) (.*)", capsys.readouterr().out, re.MULTILINE) == [("2", "+9  ·")]


@pytest.mark.parametrize("device", ["", "cpu"])
def test_environment_variable_selects_the_mlx_device(model_directory, monkeypatch, device):
    monkeypatch.setenv("FINECUT_MLX_DEVICE", device)
    monkeypatch.setattr(mx, "set_default_device", (selected_devices := []).append)
    monkeypatch.setattr(mlx_engine, "engine_state", SharedOverride(process_state._configure_mlx))
    engine = load_mlx_engine(open_model(model_directory))
    assert selected_devices == [mx.cpu] * bool(device)
    engine.close()
    assert selected_devices == [mx.cpu, mx.default_device()] * bool(device)
