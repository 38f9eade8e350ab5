"""No command overwrites an input, another output, or a file that finecut did not write.

The tests marked `for_each_command` run on every command in `tests.support.commands`.
"""

import errno
import fcntl
import inspect
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from pathlib import Path
from typing import get_type_hints

import pytest
import typer
from safetensors.numpy import load_file, save_file

from finecut.audit.verify.verification import verify
from finecut.cli.main import build_app
from finecut.formats import writer
from finecut.formats.errors import FinecutError
from finecut.formats.io.directions import load_directions, save_directions
from finecut.formats.manifest.model_card import SECTION_START, write_card
from finecut.formats.opening import open_model
from finecut.recipes.examples import copy_examples
from finecut.recipes.fitting import fit_rules
from finecut.surgery import ban as ban_module
from finecut.surgery.selection.selectors import Selectors
from tests.support import commands, tiny

MODEL_COMMANDS = {
    *("rows ban", "trigger train", "apply"),
    *(f"edit {kind}" for kind in ("layer", "head", "neuron", "keyed")),
}
for_each_command = pytest.mark.parametrize("name", commands.COMMAND_TEMPLATES)


@pytest.fixture
def run_command(inputs, tmp_path, monkeypatch, capsys):
    """Run a command of the table into `tmp_path`, with --force. Return its exit code and stderr."""
    commands.cache_command_tree(monkeypatch.setattr)
    commands.stub_calibration_prompts(monkeypatch.setattr)

    def run(name, line=None, **paths):
        arguments = commands.build_argv(name, inputs, tmp_path, template=line, **paths)
        capsys.readouterr()
        exit_code = commands.run_main(arguments + ["--force"] * (name in MODEL_COMMANDS))
        return exit_code, capsys.readouterr().err

    return run


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def list_placeholders(line, paths_by_placeholder):
    arguments = dict.fromkeys(f"{line} REPORT".split())
    return [argument for argument in arguments if argument in paths_by_placeholder]


def ban(source, output, token_id=300, force=False):
    selectors = Selectors(ids=[token_id])
    return ban_module.ban(source, selectors, output, run_model=False, force=force)


@for_each_command
def test_command_table_covers_every_path_parameter(name):
    command = typer.main.get_command(build_app())
    for subcommand in name.split():
        command = command.commands[subcommand]
    covered = set()
    for line in commands.list_templates(name):
        arguments = f"{line} --json REPORT".split()
        with command.make_context(name, arguments) as context:
            covered |= {key for key, value in context.params.items() if value}
    annotations = get_type_hints(inspect.unwrap(command.callback))
    path_parameters = {
        parameter.name
        for parameter in command.params
        if annotations[parameter.name] in (Path, Path | None, list[Path])
        or parameter.metavar in ("MODEL", "EDITED")
    }
    assert "json" in path_parameters and path_parameters <= covered


@for_each_command
def test_no_output_overwrites_an_input(name, run_command, inputs, tmp_path):
    before = read_tree(inputs)
    for line in commands.list_templates(name):
        for input_placeholder in list_placeholders(line, commands.INPUT_FILES):
            source = inputs / commands.INPUT_FILES[input_placeholder]
            file = source / "config.json" if source.is_dir() else source
            (symlink := tmp_path / "symlink").symlink_to(file)
            (hard_link := tmp_path / "hard-link").hardlink_to(file)
            for placeholder in list_placeholders(line, commands.OUTPUT_FILES):
                for path in (file, symlink, hard_link):
                    exit_code, error = run_command(name, line, **{placeholder: path})
                    case = line, placeholder, path
                    assert exit_code == 2 and "would change the input" in error, case
            symlink.unlink()
            hard_link.unlink()
    assert read_tree(inputs) == before and not read_tree(tmp_path)


@for_each_command
def test_no_output_overwrites_another_output(name, run_command, tmp_path):
    (tmp_path / "alias").symlink_to(tmp_path)
    placeholders = list_placeholders(commands.COMMAND_TEMPLATES[name], commands.OUTPUT_FILES)
    for first, second in combinations(placeholders, 2):
        for path in ("o", "o/config.json", "alias/o"):
            exit_code, error = run_command(name, **{first: tmp_path / "o", second: tmp_path / path})
            assert exit_code == 2 and "would change another output" in error, (first, second, path)
    assert list(tmp_path.iterdir()) == [tmp_path / "alias"]
    if len(placeholders) == 1:
        assert run_command(name, REPORT=os.devnull)[0] in (0, 1)


@for_each_command
def test_no_output_replaces_a_foreign_file(name, run_command, inputs, tmp_path):
    shutil.copy(inputs / "edited/finecut-manifest.json", tmp_path / "other.manifest.json")
    tiny.write_gguf(tmp_path / "other.gguf")
    (tmp_path / "notes.json").write_text('{"report": "mine"}')
    (tmp_path / "documents").mkdir()
    (tmp_path / "documents/thesis.docx").write_bytes(b"PK\x03\x04 thesis")
    before = read_tree(tmp_path)
    for placeholder in list_placeholders(commands.COMMAND_TEMPLATES[name], commands.OUTPUT_FILES):
        for path in before:
            exit_code, error = run_command(name, **{placeholder: path})
            assert exit_code == 2 and path.name in error, (placeholder, path)
    assert read_tree(tmp_path) == before


@for_each_command
def test_locked_output_is_rejected_before_any_other_is_written(name, run_command, tmp_path):
    for placeholder in list_placeholders(commands.COMMAND_TEMPLATES[name], commands.OUTPUT_FILES):
        (lock_directory := tmp_path / f".{commands.OUTPUT_FILES[placeholder]}.partial").mkdir()
        descriptor = os.open(lock_directory, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        exit_code, error = run_command(name)
        os.close(descriptor)
        assert exit_code == 2 and "Another run" in error
        lock_directory.rmdir()
        assert not read_tree(tmp_path)


@for_each_command
def test_tilde_is_expanded_in_every_path(name, inputs, tmp_path, monkeypatch):
    commands.cache_command_tree(monkeypatch.setattr)
    commands.stub_calibration_prompts(monkeypatch.setattr)
    home, working_directory = tmp_path / "home", tmp_path / "work"
    shutil.copytree(inputs, home / "in")
    working_directory.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(working_directory)
    for index, line in enumerate(commands.list_templates(name)):
        *arguments, option, path = commands.build_argv(
            name, Path("~/in"), Path(f"~/{index}"), template=line
        )
        assert commands.run_main([*arguments, f"{option}={path}"]) in (0, 1), line
        expected = {
            commands.OUTPUT_FILES[placeholder]
            for placeholder in list_placeholders(line, commands.OUTPUT_FILES)
        }
        assert {path.name for path in (home / str(index)).iterdir()} == expected
    assert not read_tree(working_directory)


@pytest.mark.parametrize("name", ["generate", "find direction", "audit diff", "manifest card"])
def test_file_outputs_accept_empty_files_and_the_null_device(name, run_command, tmp_path):
    placeholders = list_placeholders(commands.COMMAND_TEMPLATES[name], commands.OUTPUT_FILES)
    assert run_command(name, **dict.fromkeys(placeholders, os.devnull))[0] in (0, 1)
    assert Path(os.devnull).is_char_device() and not read_tree(tmp_path)
    for placeholder in placeholders:
        (tmp_path / commands.OUTPUT_FILES[placeholder]).touch()
    assert run_command(name)[0] in (0, 1)
    assert all(read_tree(tmp_path).values())


@pytest.mark.parametrize("is_redirected", [False, True], ids=["pipe", "file"])
def test_report_goes_to_standard_output(model_directory, tmp_path, is_redirected):
    program = [sys.executable, "-c", "from finecut.cli.main import main; main()"]
    with (tmp_path / "log").open("a+b") as log:
        process = subprocess.run(
            [*program, "rows", "spare", model_directory, "--json", "/dev/stdout"],
            stdout=log if is_redirected else subprocess.PIPE,
            check=True,
        )
    content = process.stdout or (tmp_path / "log").read_bytes()
    assert json.JSONDecoder().raw_decode(content.decode())[0]["report"] == "rows spare"


@pytest.mark.parametrize("report", ["out.manifest.json", "out-00002-of-00002.gguf"])
def test_report_cannot_replace_a_file_of_the_new_gguf(run_command, tmp_path, report):
    paths = {"MODEL": "GGUF", "OUT": tmp_path / "out.gguf", "REPORT": tmp_path / report}
    exit_code, error = run_command("rows ban", **paths)
    assert exit_code == 2 and "another output" in error and not read_tree(tmp_path)


def test_report_cannot_replace_the_default_card_of_a_gguf(finecut, gguf_file, tmp_path):
    ban(gguf_file, output := tmp_path / "out.gguf")
    result = finecut("manifest", "card", output, "--json", tmp_path / "README.md", report=False)
    assert result.code == 2 and "another output" in result.err


def test_python_functions_protect_foreign_files(inputs, tmp_path):
    (document := tmp_path / "thesis.docx").write_text("thesis")
    for write in (
        lambda: save_directions(document, load_directions(inputs / "direction.npz")),
        lambda: fit_rules(
            inputs / "model_directory", inputs / "my.rules", commands.WORDS, document
        ),
        lambda: write_card(inputs / "edited", output=document),
        lambda: ban(inputs / "file.gguf", document, force=True),
        lambda: ban(inputs / "model_directory", tmp_path, force=True),
    ):
        with pytest.raises(FinecutError, match=r"thesis\.docx"):
            write()
    assert read_tree(tmp_path) == {document: b"thesis"}


def test_python_functions_expand_tilde(model_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "list.txt").write_text("Paris")
    ban_module.ban("~/original", Selectors(lists=["~/list.txt"]), "~/out", run_model=False)
    copy_examples("~/examples")
    assert {p.name for p in tmp_path.iterdir()} == {"original", "list.txt", "out", "examples"}
    with pytest.raises(FinecutError, match="does not exist"):
        open_model("~no-such-user/model")


@pytest.mark.parametrize("is_working_directory", [False, True])
def test_force_keeps_what_the_user_added(
    model_directory, tmp_path, monkeypatch, is_working_directory
):
    (model_directory / "README.md").write_text("The original's card.")
    ban(model_directory, output := tmp_path / "out")
    added = {".git/HEAD": "ref", "README.md": "My card.", "notes/plan.docx": "", "a.pdf": "%PDF"}
    for name, text in added.items():
        (output / name).parent.mkdir(exist_ok=True)
        (output / name).write_text(text)
    monkeypatch.chdir(output if is_working_directory else tmp_path)
    path = Path() if is_working_directory else Path("out")
    assert ban(model_directory, path, 301, force=True).output == "out"
    assert {name: (path / name).read_text() for name in added} == added
    assert open_model(path).suppressed_ids == [301] and verify(model_directory, output).passed


def test_force_removes_the_stale_section_of_a_card(model_directory, tmp_path):
    ban(model_directory, output := tmp_path / "out")
    (output / "README.md").write_text("My card.\n")
    write_card(output)
    assert SECTION_START in (output / "README.md").read_text()
    ban(model_directory, output, 301, force=True)
    assert (output / "README.md").read_text().strip() == "My card."


def test_force_removes_files_that_only_the_old_output_had(tmp_path):
    ban(tiny.write_directory(tmp_path / "sharded", shards=3), output := tmp_path / "out")
    ban(single := tiny.write_directory(tmp_path / "single"), output, force=True)
    ban(single, expected := tmp_path / "expected")
    assert {p.name: p.read_bytes() for p in output.iterdir()} == {
        p.name: p.read_bytes() for p in expected.iterdir()
    }


def test_force_does_not_keep_the_license_of_another_original(model_directory, tmp_path):
    (model_directory / "LICENSE").write_text("MIT")
    ban(model_directory, output := tmp_path / "out")
    other = shutil.copytree(model_directory, tmp_path / "other")
    weights = load_file(model_directory / "model.safetensors")
    save_file({name: -array for name, array in weights.items()}, other / "model.safetensors")
    (other / "LICENSE").write_text("Apache")
    with pytest.raises(FinecutError, match="contains LICENSE"):
        ban(other, output, force=True)


def flip_last_weight_byte(path):
    content = bytearray(path.read_bytes())
    content[-40] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("out/thesis.docx", lambda path: path.write_text("thesis")),
        ("out/converted.gguf", tiny.write_gguf),
        ("out/config.json", lambda path: tiny.edit_json(path, note="mine")),
        ("out/model.safetensors", flip_last_weight_byte),
        ("out.gguf", flip_last_weight_byte),
        ("out.manifest.json", lambda path: path.write_text("{}")),
        (
            "out-00001-of-00002.gguf",
            lambda path: tiny.write_gguf(path.parent / "out.gguf", shards=2),
        ),
    ],
)
def test_force_rejects_added_and_modified_model_files(
    model_directory, gguf_file, tmp_path, name, change
):
    source, output = (model_directory, "out") if "/" in name else (gguf_file, "out.gguf")
    ban(source, tmp_path / output)
    change(tmp_path / name)
    before = read_tree(tmp_path)
    with pytest.raises(FinecutError, match=f"contains .*{Path(name).name}"):
        ban(source, tmp_path / output, 301, force=True)
    assert read_tree(tmp_path) == before


def test_force_rejects_a_file_that_is_modified_during_the_write(
    model_directory, tmp_path, monkeypatch
):
    ban(model_directory, output := tmp_path / "out")
    write_headers = writer.write_headers

    def modify_and_write_headers(*arguments):
        flip_last_weight_byte(output / "model.safetensors")
        write_headers(*arguments)

    monkeypatch.setattr(writer, "write_headers", modify_and_write_headers)
    with pytest.raises(FinecutError, match=r"contains model\.safetensors"):
        ban(model_directory, output, 301, force=True)


@pytest.mark.parametrize("competing_name", ["out.gguf", "out"], ids=["same name", "same sidecar"])
def test_only_one_of_two_racing_bans_succeeds(gguf_file, tmp_path, monkeypatch, competing_name):
    """The second ban starts after the first ban has validated its output, and before it writes."""
    read_manifest, competing_errors = writer.read_manifest, []

    def run_competing_ban_and_read_manifest(model):
        monkeypatch.setattr(writer, "read_manifest", read_manifest)
        with ThreadPoolExecutor() as pool:
            competing_errors.append(
                pool.submit(ban, gguf_file, tmp_path / competing_name, 301).exception()
            )
        return read_manifest(model)

    monkeypatch.setattr(writer, "read_manifest", run_competing_ban_and_read_manifest)
    ban(gguf_file, tmp_path / "out.gguf")
    assert "Another run" in str(competing_errors[0])
    assert open_model(tmp_path / "out.gguf").suppressed_ids == [300]


def test_output_is_validated_after_the_lock_is_taken(gguf_file, tmp_path, monkeypatch):
    """The second ban completes after the first has opened the lock, and before its flock."""
    flock = fcntl.flock

    def run_competing_ban_and_lock(*arguments):
        monkeypatch.setattr(fcntl, "flock", flock)
        ban(gguf_file, tmp_path / "out.gguf", 301)
        flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", run_competing_ban_and_lock)
    with pytest.raises(FinecutError, match="already exists"):
        ban(gguf_file, tmp_path / "out.gguf")
    assert open_model(tmp_path / "out.gguf").suppressed_ids == [301]


def test_journal_cannot_move_files_outside_its_directory(model_directory, tmp_path):
    (lock_directory := tmp_path / "download/.out.partial").mkdir(parents=True)
    (payload := lock_directory / "payload").touch()
    moves = [
        ["../escaped", ".out.partial/payload", payload.stat().st_mtime_ns],
        [".out.partial/payload", "out", 0],
    ]
    (lock_directory / "journal.json").write_text(json.dumps(moves))
    with pytest.raises(FinecutError, match="not a valid journal"):
        ban(model_directory, tmp_path / "download/out")
    assert not (tmp_path / "escaped").exists()


@pytest.mark.parametrize(
    ("error_number", "advice"),
    [(errno.EACCES, "write permission"), (errno.EROFS, "read-write"), (errno.ENOSPC, "disk space")],
)
def test_advice_matches_errno(model_directory, tmp_path, monkeypatch, error_number, advice):
    def fail_mkdir(*arguments, **options):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(Path, "mkdir", fail_mkdir)
    with pytest.raises(FinecutError, match=f"out cannot be written: .*{advice}"):
        ban(model_directory, tmp_path / "out")


def test_failed_job_leaves_no_parent_directories(model_directory, tmp_path):
    with pytest.raises(FinecutError):
        ban(model_directory, tmp_path / "a/b/out", token_id=10**6)
    assert list(tmp_path.iterdir()) == [model_directory]
