"""Inject SIGKILL, SIGINT, SIGTERM and a full disk into each command that writes.

A file event is a call that changes the output directory. An audit hook counts these events, so a
fault can be injected deterministically between any two, even between two renames.
"""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
from contextlib import contextmanager
from itertools import count

import pytest

from finecut.formats.errors import FinecutError
from finecut.formats.gguf.control_vector import save_control_vector
from finecut.formats.io.directions import load_directions
from finecut.formats.opening import open_model
from finecut.formats.patch.patch import Patch
from finecut.formats.patch.token_steps import BanStep, SuppressStep, UntieStep
from finecut.formats.writer import write_model
from tests.support import commands

MODEL_COMMANDS = ["rows ban", "edit layer", "edit head", "edit neuron", "edit keyed", "apply"]
JOB_TITLES = [*commands.COMMAND_TEMPLATES, *(f"{name}, GGUF" for name in MODEL_COMMANDS)]
OLD_PATCH = Patch(
    (UntieStep(), BanStep(ids=(77,), sink=9, sink_method="weights"), SuppressStep(ids=(77,)))
)
_FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_NOFOLLOW
_audit_listeners = []


def _dispatch_audit_event(event, event_arguments):
    if _audit_listeners and event in _FILE_EVENTS:
        _audit_listeners[0](event, event_arguments)


sys.addaudithook(_dispatch_audit_event)


def read_tree(directory):
    """Map each relative path to the file's content, or to False for a directory."""
    paths = sorted(directory.rglob("*"))
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in paths}


class CommandJob:
    def __init__(self, title, inputs, directory):
        name, _, gguf = title.partition(", ")
        overrides = {"MODEL": "GGUF", "OUT": directory / "out.gguf"} if gguf else {}
        self.directory = directory
        self.command_line = commands.build_argv(name, inputs, directory, **overrides)
        if gguf and name == "edit keyed":
            self.command_line += ["--fit-on", str(inputs / "model_directory")]
        self.force_flags = ["--force"] * (name in (*MODEL_COMMANDS, "trigger train"))
        self.can_replace = name not in ("rules examples", "manifest card")
        self.inputs, self.is_gguf = inputs, bool(gguf)

    def run(self, *extra_arguments, on_file_event=lambda event: None):
        def filter_event(event, event_arguments):
            path = str(event_arguments[0])
            is_write = event != "open" or event_arguments[2] & _WRITE_FLAGS
            # shutil removes files by their bare names.
            if is_write and (str(self.directory) in path or "/" not in path):
                on_file_event(event)

        _audit_listeners[:] = [filter_event]
        try:
            return commands.run_main([*self.command_line, *extra_arguments])
        finally:
            _audit_listeners.clear()

    def record_baseline(self):
        """Run the command without a fault, and record its file events and outputs."""
        self.file_events = []
        assert self.run(on_file_event=self.file_events.append) in (0, 1)
        self.new_files = read_tree(self.directory)
        assert self.new_files and not self.temporary_files
        # Files that finecut recognizes as its own, and that differ from the new ones.
        self.old_files = {
            path: content and content + b"\n" for path, content in self.new_files.items()
        }
        if self.force_flags:
            self.reset(has_old_output=False)
            source, name = ("file.gguf", "out.gguf") if self.is_gguf else ("model_directory", "out")
            write_model(open_model(self.inputs / source), OLD_PATCH, self.directory / name)
            self.old_files = {
                path: content
                for path, content in self.old_files.items()
                if not path.parts[0].startswith("out")
            }
            self.old_files |= read_tree(self.directory)
        return self

    def reset(self, has_old_output):
        """Empty the directory, optionally write the old outputs, and return the flags needed."""
        shutil.rmtree(self.directory)
        self.directory.mkdir()
        for path, content in self.old_files.items() if has_old_output else ():
            if content:
                (self.directory / path).write_bytes(content)
            else:
                (self.directory / path).mkdir()
        return self.force_flags * has_old_output

    def run_with_signal(self, signal_number, event_index, *extra_arguments):
        counter = count()

        def raise_signal_at_index(event):
            if next(counter) == event_index:
                signal.raise_signal(signal_number)

        return self.run(*extra_arguments, on_file_event=raise_signal_at_index)

    def run_and_kill(self, event_index, *extra_arguments):
        process = _process_context.Process(
            target=_run_until_killed, args=(self, event_index, *extra_arguments)
        )
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL

    @property
    def temporary_files(self):
        return list(self.directory.glob(".*"))

    def get_output_states(self):
        """Map each output name to "new", "old", "absent" or "partial"."""
        actual_files, outputs = read_tree(self.directory), {}
        for path in self.new_files:
            name = path.parts[0]
            outputs.setdefault("out" if name.startswith("out") else name, []).append(path)
        states = {}
        for name, paths in outputs.items():
            # No loader opens a model without its first shard.
            if next((p for p in paths if "-00001-of-" in p.name), paths[0]) not in actual_files:
                states[name] = "absent"
            elif all(actual_files.get(path) == self.new_files[path] for path in paths):
                states[name] = "new"
            else:
                is_old = all(actual_files.get(path) == self.old_files.get(path) for path in paths)
                states[name] = "old" if is_old else "partial"
        return states

    def assert_rolled_back(self, has_old_output):
        """Assert that each output is complete or unchanged, and that no other file remains."""
        states = self.get_output_states()
        assert set(states.values()) <= {"new", "old" if has_old_output else "absent"}, states
        assert not self.temporary_files
        assert states.get("out") != "absent" or not list(self.directory.glob("out*"))

    def assert_rerun_succeeds(self, has_old_output):
        has_new_output = self.get_output_states().get("out") == "new"
        if has_new_output and self.command_line[:2] == ["rules", "examples"]:  # It has no --force.
            assert self.run() == 2 and not self.temporary_files
            return
        assert self.run(*self.force_flags * (has_old_output or has_new_output)) in (0, 1)
        assert set(self.get_output_states().values()) == {"new"} or self.command_line[1] == "card"
        assert read_tree(self.directory).keys() == self.new_files.keys()


def _run_until_killed(job, event_index, *extra_arguments):
    if "keyed" in job.command_line:
        commands.stub_calibration_prompts()
    job.run_with_signal(signal.SIGKILL, event_index, *extra_arguments)


_process_context = multiprocessing.get_context("forkserver")
_process_context.set_forkserver_preload(
    [__name__, "finecut.audit.diff.comparison", "finecut.surgery.apply"]
)


@contextmanager
def limit_file_size(size):
    """Make a write past `size` bytes fail, as on a full disk."""
    old_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, old_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, old_limits)


@pytest.fixture
def job(request, inputs, tmp_path, monkeypatch):
    commands.cache_command_tree(monkeypatch.setattr)
    commands.stub_calibration_prompts(monkeypatch.setattr)
    before = read_tree(inputs)
    yield CommandJob(request.param, inputs, tmp_path).record_baseline()
    assert read_tree(inputs) == before


def test_command_table_covers_every_command():
    assert set(commands.COMMAND_TEMPLATES) == set(commands.iterate_command_names())


@pytest.mark.parametrize("job", JOB_TITLES, indirect=True)
def test_fault_leaves_no_partial_output_and_rerun_cleans_up(job, capsys, request):
    rng = random.Random(request.node.name)
    sizes = {}
    for path, content in job.new_files.items():
        sizes[path.parts[0]] = max(sizes.get(path.parts[0], 0), len(content or ""))

    for has_old_output in (False, True)[: 1 + job.can_replace]:
        extra_arguments = job.reset(has_old_output)
        capsys.readouterr()
        with limit_file_size(rng.choice(list(sizes.values())) - 1):
            assert job.run(*extra_arguments) == 2
        assert " cannot be written: " in capsys.readouterr().err.splitlines()[-1]
        job.assert_rolled_back(has_old_output)

    has_old_output = job.can_replace and rng.random() < 0.5
    signal_number = rng.choice([signal.SIGINT, signal.SIGTERM])
    event_index = rng.randrange(len(job.file_events))
    assert job.run_with_signal(signal_number, event_index, *job.reset(has_old_output)) == 130
    job.assert_rolled_back(has_old_output)

    has_old_output = job.can_replace and not has_old_output
    job.run_and_kill(rng.randrange(len(job.file_events)), *job.reset(has_old_output))
    assert "partial" not in job.get_output_states().values()
    job.assert_rerun_succeeds(has_old_output)


def test_truncated_control_vector_is_not_published(inputs, tmp_path):
    arguments = (
        open_model(inputs / "model_directory"),
        load_directions(inputs / "direction.npz"),
        [1],
    )
    save_control_vector(complete_path := tmp_path / "complete", *arguments)
    with (
        limit_file_size(complete_path.stat().st_size - 1),
        pytest.raises(FinecutError, match="cannot be written"),
    ):
        save_control_vector(tmp_path / "truncated", *arguments)
    assert list(tmp_path.iterdir()) == [complete_path]


@pytest.mark.parametrize("has_old_output", [False, True], ids=["new", "replacing"])
@pytest.mark.parametrize("job", ["rows ban", "rows ban, GGUF"], indirect=True)
def test_fault_between_any_two_renames_loses_no_output(job, has_old_output):
    file_events = []
    job.run(*job.reset(has_old_output), on_file_event=file_events.append)
    last_index = len(file_events) - 1
    # The last rename publishes the report.
    rename_indices = [index for index, event in enumerate(file_events) if event == "os.rename"][:-1]
    for event_index in [0, 1, *rename_indices, rename_indices[-1] + 1, last_index]:
        assert job.run_with_signal(signal.SIGINT, event_index, *job.reset(has_old_output)) == 130
        job.assert_rolled_back(has_old_output)
    for event_index in rename_indices[1:]:
        job.run_and_kill(event_index, *job.reset(has_old_output))
        assert "partial" not in job.get_output_states().values()
        if has_old_output:  # The next run restores the old output, even if it then fails.
            assert job.run() == 2
            assert job.get_output_states()["out"] in ("old", "new")
        job.assert_rerun_succeeds(has_old_output)
