"""Measure the wall-clock time and peak memory of child processes (Linux only)."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

FINECUT = [sys.executable, "-c", "from finecut.cli.main import main; main()"]


@dataclass(frozen=True, order=True)
class ProcessStats:
    seconds: float
    anonymous_mb: float
    """Peak anonymous memory, which excludes memory-mapped files."""
    resident_mb: float = 0.0
    """Peak resident memory, including file-backed pages that the kernel can evict at any time."""


def time_command(*command, exit_codes=(0,)):
    """Run `command` once and return its `ProcessStats`, including process start-up."""
    os.sync()  # Flush an earlier run's dirty pages, which would slow this one.
    start, peak_kib = time.perf_counter(), {"RssAnon:": 0, "VmHWM:": 0}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                for key, peak in peak_kib.items():
                    peak_kib[key] = max(peak, int(status.split(key)[1].split()[0]))
            time.sleep(0.01)
    if process.returncode not in exit_codes:
        sys.exit(f"{command} exited with code {process.returncode}, expected one of {exit_codes}")
    seconds = time.perf_counter() - start
    return ProcessStats(seconds, *(peak * 1024 / 1e6 for peak in peak_kib.values()))


def measure_fastest(benchmarks, rounds=3, setup=lambda: None):
    """Return the minimum result of each callable in `benchmarks`, by name.

    The runs are interleaved, so that varying machine load affects all benchmarks equally.
    """
    results = {name: [] for name in benchmarks}
    for _ in range(rounds):
        for name, benchmark in benchmarks.items():
            setup()
            results[name].append(benchmark())
    return {name: min(samples) for name, samples in results.items()}


def list_files(*paths):
    """Return `paths`, with each directory replaced by its files."""
    return [
        file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path])
    ]


def remove_model(path):
    """Remove a directory, or a GGUF file and its manifest."""
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    path.with_suffix(".manifest.json").unlink(missing_ok=True)


def warm_page_cache(*paths):
    """Read files into the page cache. A virtual machine may evict them during a slow run."""
    command = ["cat", *list_files(*paths)]
    subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True)


def print_table(header, rows):
    """Print a Markdown table."""
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()
