"""Time one process against two ranks, on two cores.

python -m benchmarks.speed.ranks ORIGINAL RECEIVED
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.speed.generate import STORY_PROMPTS
from benchmarks.support.measure_peers import write_evaluation_text
from benchmarks.support.timing import FINECUT, print_table

WINDOW_COUNT, MAX_TOKENS = 8, 64
LAUNCHER = [Path(sys.executable).with_name("mlx.launch"), "--hosts", "127.0.0.1", "-n", 2, "--"]
# name: launcher, threads per process, bytes to write to stdin.
# mlx.launch busy-waits while its ranks' stdin pipes are writable, so filling them makes it idle.
CONFIGURATIONS = {
    "One process, two threads": ([], 2, b""),
    "One process, one thread": ([], 1, b""),
    "Two ranks": (LAUNCHER, 1, b""),
    "Two ranks, launcher idle": (LAUNCHER, 1, bytes(2**17)),
}


def time_launch(command, thread_count, stdin_padding):
    environment = os.environ | {"OMP_NUM_THREADS": str(thread_count)}
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "bufsize": 0}
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), env=environment, **streams) as process:
        process.stdin.write(stdin_padding)
        process.wait()
    return time.perf_counter() - start


def benchmark_command(name, arguments, report_path):
    durations, reports = [], set()
    for launcher, thread_count, stdin_padding in CONFIGURATIONS.values():
        command = [*launcher, *FINECUT, *arguments, "--json", report_path]
        durations.append(time_launch(command, thread_count, stdin_padding))
        reports.add(report_path.read_bytes())
        report_path.unlink()
    cells = (f"{seconds:.1f} ({durations[1] / seconds:.2f}x)" for seconds in durations)
    return name, *cells, "yes" if len(reports) == 1 else "NO"


def main(original, received):
    with tempfile.TemporaryDirectory() as directory:
        text_path = write_evaluation_text(Path(directory, "text.txt"), original, WINDOW_COUNT)
        (prompts_path := Path(directory, "prompts.txt")).write_text("\n".join(STORY_PROMPTS))
        generate_options = "--prompts", prompts_path, "--max-tokens", MAX_TOKENS
        commands = {
            "`audit measure`": ["audit", "measure", original, received, "--text", text_path],
            "`generate`": ["generate", received, *generate_options],
        }
        rows = [
            benchmark_command(name, arguments, Path(directory, "report.json"))
            for name, arguments in commands.items()
        ]
    print_table(["Seconds", *CONFIGURATIONS, "Identical reports"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
