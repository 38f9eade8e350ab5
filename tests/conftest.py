"""Process-wide test settings, and the fixtures that all test packages share."""

import json
import os
import signal
from dataclasses import dataclass

import mlx.core as mx
import pytest
from hypothesis import settings

from finecut.cli.main import main
from finecut.formats.opening import open_model
from tests.support import programs, tiny

# A shell starts a background job with SIGINT ignored, and several tests send that signal.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The tests expect float32. On a Mac, MLX defaults to the GPU, here and in child processes.
if os.environ.setdefault("FINECUT_MLX_DEVICE", "cpu") == "cpu":
    mx.set_default_device(mx.cpu)
    mx.disable_compile()  # Otherwise the mlx-lm reference models invoke g++.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@dataclass
class CommandResult:
    code: int
    out: str
    err: str
    report: dict | None


@pytest.fixture
def finecut(capsys, tmp_path_factory):
    """Run a command in this process, and collect its exit code, output and `--json` report."""

    def run_command(*arguments, report=True):
        report_path = tmp_path_factory.mktemp("report") / "report.json"
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([*map(str, arguments), *(["--json", str(report_path)] if report else [])])
        out, err = capsys.readouterr()
        assert "Traceback" not in err, err
        content = json.loads(report_path.read_text()) if report_path.exists() else None
        return CommandResult(exit_info.value.code, out, err, content)

    return run_command


@pytest.fixture
def model_directory(tmp_path):
    """A tiny tied llama in safetensors."""
    return tiny.write_directory(tmp_path / "original")


@pytest.fixture
def gguf_file(tmp_path):
    """A tiny tied llama in Q8_0."""
    return tiny.write_gguf(tmp_path / "original.gguf")


@pytest.fixture(scope="session")
def smol_q4(tmp_path_factory):
    """SmolLM2-135M-Instruct, converted and quantized to Q4_K_M by llama.cpp. For `peers` tests."""
    return programs.convert_to_q4_k_m(
        open_model(programs.SMOL).path, tmp_path_factory.mktemp("smol")
    )
