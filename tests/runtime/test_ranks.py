"""Runs under the real `mlx.launch`, with ranks on 127.0.0.1."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest

from finecut.formats.io.directions import Directions, save_directions
from tests.audit.test_measure import TEXT
from tests.runtime.test_thread_budget import limit_threads
from tests.support import families, tiny
from tests.test_imports import list_loaded_modules

# Each rank runs in the directory named after its index, if it exists, to simulate separate hosts.
RANK_SCRIPT = """
import os, time
from finecut.cli.main import main
from finecut.runtime.decoding import _DecodeLoop
rank = os.environ["MLX_RANK"]
if os.path.isdir(rank):
    os.chdir(rank)
{}
main()
"""
ASSERT_EVEN_SPLIT = """
from finecut.runtime.resources import get_thread_count
from finecut.runtime.thread_budget import get_thread_budget
def run(loop, waiting, progress, run=_DecodeLoop.run):
    assert (len(waiting), get_thread_budget()) == (17, max(1, get_thread_count() // 2))
    return run(loop, waiting, progress)
_DecodeLoop.run = run
"""
OUTPUTS = ("out.jsonl", "report.json")
GENERATE = ("generate", "a", "--prompts", "p.txt", "-o", "out.jsonl", "--max-tokens", 5)
MEASURE = ("audit", "measure", "a", "b")


def find_free_ports(count):
    while True:
        first_port = random.randrange(20000, 30000)
        with suppress(OSError), ExitStack() as stack:
            for port in range(first_port, first_port + count):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first_port


def launch_ranks(*arguments, ranks=2, setup_code=""):
    """Return stdout and stderr. Each rank runs `setup_code` before the command."""
    launcher = [Path(sys.executable).with_name("mlx.launch"), "--backend", "ring"]
    launcher += ["--hosts", "127.0.0.1", "-n", ranks, "-p", find_free_ports(ranks), "--"]
    command = [
        sys.executable,
        "-c",
        RANK_SCRIPT.format(setup_code),
        *arguments,
        "--json",
        "report.json",
    ]
    read_end, write_end = os.pipe()  # The launcher busy-loops once stdin reaches EOF.
    with open(read_end) as stdin, open(write_end, "w"):  # noqa: PTH123
        result = subprocess.run(
            list(map(str, launcher + command)),
            stdin=stdin,
            capture_output=True,
            text=True,
            timeout=50,
            env={name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"},
        )
    assert "Traceback" not in result.stderr, result.stderr
    return result.stdout, result.stderr


def pop_output_files():
    files = {path.name: path.read_bytes() for name in OUTPUTS for path in Path().rglob(name)}
    for name in files:
        Path(name).unlink()
    return files


@pytest.fixture
def assert_matches_single_process(finecut):
    def check_command(*arguments, **options):
        with limit_threads(2):
            single_process = finecut(*arguments, "--json", "report.json", report=False)
        expected = pop_output_files()
        stdout, stderr = launch_ranks(*arguments, **options)
        assert (stdout, pop_output_files()) == (single_process.out, expected)
        assert (
            stderr.count("exited with code")
            == stderr.count("rank 0 exited with code 1")
            == single_process.code
        )
        return json.loads(expected["report.json"])

    return check_command


@pytest.fixture(autouse=True)
def prompts(tmp_path, monkeypatch):
    """Each prompt occurs twice, and the duplicates go to different ranks."""
    monkeypatch.chdir(tmp_path)
    Path("p.txt").write_text("".join(f"{TEXT[n * 9 : n * 9 + 99]}\n" * 2 for n in range(17)))


@pytest.fixture(params=["MLX", pytest.param("llama.cpp", marks=pytest.mark.peers)])
def models(request):
    """The hidden size is large enough for the BLAS to use several threads."""
    if request.param == "MLX":
        families.write_directory(Path("a"), "llama", hidden_size=256, dtype=np.float32)
        families.write_directory(Path("b"), "llama", hidden_size=256)
    else:
        families.write_gguf(Path("a"), "llama", hidden_size=256, ggml_type="Q8_0")
        families.write_gguf(Path("b"), "llama", hidden_size=256, ggml_type="Q4_0")
    return request.param


def test_sampled_completions_match_a_single_process(models, assert_matches_single_process):
    report = assert_matches_single_process(
        *GENERATE, "--temperature", 1, "--seed", 7, setup_code=ASSERT_EVEN_SPLIT
    )
    assert (report["engine"], len(report["outputs"])) == (models, 34)
    assert report["outputs"][0]["tokens"] != report["outputs"][1]["tokens"]


def test_flips_on_prompts_match_a_single_process(models, assert_matches_single_process):
    assert (
        assert_matches_single_process(*MEASURE, "--prompts", "p.txt", "--max-tokens", 6)["kl_mean"]
        > 0
    )


def test_flips_on_text_and_failed_gate_match_a_single_process(
    models, assert_matches_single_process
):
    Path("text").write_text(TEXT * 2)
    report = assert_matches_single_process(
        *MEASURE, "--text", "text", "--context", 200, "--max-kl", 0
    )
    assert report["positions"] > 1500 and not report["passed"]


def test_rules_match_a_single_process_with_more_ranks_than_prompts(assert_matches_single_process):
    tiny.write_directory(Path("a"))
    Path("p.txt").write_text("Paris\nFrance\n")
    save_directions(Path("d.npz"), Directions("tiny", np.ones((2, tiny.HIDDEN_SIZE))))
    Path("rules").write_text('add d.npz 0: 2*always\ninsert "!": always')
    report = assert_matches_single_process(*GENERATE, "--rules", "rules", ranks=3)
    assert all(output["events"] and "!" in output["text"] for output in report["outputs"])


@pytest.mark.parametrize("ranks", [1, 2])
def test_one_prompt_is_streamed_once(ranks, assert_matches_single_process):
    tiny.write_directory(Path("a"))
    assert_matches_single_process(
        "generate", "a", "--prompt", "Paris", "--max-tokens", 9, ranks=ranks
    )


@pytest.fixture
def rank_directories():
    for rank in "01":
        tiny.write_directory(Path(rank, "a"))
        shutil.copy("p.txt", rank)


def launch_failing_ranks(*arguments, **options):
    stdout, stderr = launch_ranks(*arguments, **options)
    assert (stdout, pop_output_files()) == ("", {})
    assert "rank 0 exited with code 2" in stderr
    return stderr


def test_ranks_with_different_models_and_prompts_are_rejected(rank_directories):
    tiny.flip_byte(Path("1/a/model.safetensors"), -2)
    Path("1/p.txt").write_text(Path("p.txt").read_text() + "One more.\n")
    assert (
        launch_failing_ranks(*GENERATE).count(
            "error: Ranks 0 and 1 have different models, prompts. "
        )
        == 1
    )


def test_invalid_input_on_one_rank_fails_the_run(rank_directories):
    Path("1/p.txt").unlink()
    stderr = launch_failing_ranks("audit", "measure", "a", "a", "--prompts", "p.txt")
    assert stderr.count("error: ") == stderr.count("error: Rank 1 of 2 failed. p.txt") == 1


def test_killed_rank_fails_the_run(rank_directories):
    fault = "if rank == '1': _DecodeLoop._run_step = lambda *_: os.kill(os.getpid(), 9)"
    stderr = launch_failing_ranks(*GENERATE, setup_code=fault)
    assert "error: Rank 0 of 2 has stopped, because another rank died" in stderr
    assert "rank 1 exited with code -9" in stderr


def test_rank_that_fails_while_decoding_exits_without_waiting(rank_directories):
    fault = "_DecodeLoop._run_step = lambda *_: time.sleep(99) if rank == '0' else open('gone')"
    stderr = launch_failing_ranks(*GENERATE, setup_code=fault)
    assert "error: Rank 1 of 2 failed. " in stderr and "gone" in stderr


def test_single_process_does_not_import_mlx_for_ranks():
    tiny.write_gguf(Path("a"))
    loaded = list_loaded_modules(*GENERATE)
    assert "finecut.runtime.ranks" in loaded and "mlx.core" not in loaded
