"""Wrappers for llama.cpp's programs, for the `peers` tests and the benchmarks."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL
from urllib.request import Request, urlopen

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run_program(*command):
    process = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace"
    )
    if process.returncode:
        raise RuntimeError(f"{command} failed:\n{process.stderr[-2000:]}")


def convert_to_gguf(model_directory, path, *options, output_type="bf16"):
    converter = Path(os.environ["LLAMA_CPP_SOURCE"]) / "convert_hf_to_gguf.py"
    run_program(
        sys.executable,
        converter,
        model_directory,
        "--outtype",
        output_type,
        "--outfile",
        path,
        *options,
    )
    return path


def quantize_gguf(source, path, ggml_type="Q4_K_M", *options):
    run_program("llama-quantize", *options, source, path, ggml_type)
    return path


def convert_to_q4_k_m(model_directory, output_directory):
    return quantize_gguf(
        convert_to_gguf(model_directory, output_directory / "bf16.gguf"),
        output_directory / "q4.gguf",
    )


@contextmanager
def start_llama_server(path, *options, threads=1):
    """Start llama-server, wait until the model is loaded, and yield `post(route, body)`."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    def post(route, body):
        data, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
        with urlopen(Request(f"http://127.0.0.1:{port}{route}", data, headers)) as response:
            return json.load(response)

    command = map(str, ["llama-server", "-m", path, "--port", port, "-t", threads, *options])
    with subprocess.Popen([*command], stdout=DEVNULL, stderr=DEVNULL) as server:
        try:
            while not _is_ready(port):
                if server.poll() is not None:
                    raise RuntimeError(f"llama-server exited before loading {path}")
                time.sleep(0.2)
            yield post
        finally:
            server.kill()


def _is_ready(port):
    try:
        urlopen(f"http://127.0.0.1:{port}/health", timeout=10).close()
    except OSError:
        return False
    return True
