"""Time `audit measure` against other tools, on two GGUF files or two safetensors directories.

python -m benchmarks.speed.measure ORIGINAL RECEIVED [WINDOW_COUNT] [ROUNDS]
"""

import resource
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.support import measure_peers as peers
from benchmarks.support.timing import (
    FINECUT,
    ProcessStats,
    measure_fastest,
    print_table,
    time_command,
)


def count_written_bytes():
    """Return the bytes that all finished child processes have written to disk."""
    return 512 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock


def main(original, received, window_count=32, rounds=2):
    window_count, written_bytes = int(window_count), {}

    def time_tool(name, commands):
        initial_bytes = count_written_bytes()
        runs = [time_command(*command) for command in commands]
        written_bytes[name] = count_written_bytes() - initial_bytes
        return ProcessStats(sum(run.seconds for run in runs), max(run.anonymous_mb for run in runs))

    with tempfile.TemporaryDirectory() as directory:
        text_path = Path(directory, "text.txt")
        peers.write_evaluation_text(text_path, original, window_count)
        inputs, position_count = (original, received, text_path), peers.CONTEXT_LENGTH - 1
        finecut_command = [*FINECUT, "audit", "measure", original, received, "--text", text_path]
        # Each tool's commands, and the number of positions that it scores per window.
        tools = {"`audit measure`": ([finecut_command], position_count)}
        if Path(original).is_dir():
            for dtype in ("float32", "bfloat16"):
                tools[f"transformers, {dtype}"] = [[*peers.COMMAND, dtype, *inputs]], position_count
        else:
            commands = peers.build_perplexity_commands(*inputs, Path(directory, "logits"))
            tools["`llama-perplexity`, both passes"] = commands, position_count // 2
            tools["llama.cpp's layers alone"] = [[*peers.COMMAND, "engine", *inputs]], 0
        benchmarks = {
            name: partial(time_tool, name, commands) for name, (commands, _) in tools.items()
        }
        results = measure_fastest(benchmarks, int(rounds))

    finecut_seconds, rows = results["`audit measure`"].seconds, []
    for name, stats in results.items():
        scored_count = window_count * tools[name][1]
        rows.append(
            (
                name,
                f"{stats.seconds:.1f}",
                f"{window_count * peers.CONTEXT_LENGTH / stats.seconds:.0f}",
                f"{stats.seconds / finecut_seconds:.2f}x",
                f"{scored_count / stats.seconds:.0f}" if scored_count else "",
                f"{written_bytes[name] / scored_count:,.0f}" if scored_count else "",
                f"{stats.anonymous_mb:.0f}",
            )
        )
    header = [f"{window_count} windows", "Seconds", "Input tokens/s", "Ratio to finecut"]
    print_table([*header, "Positions scored/s", "Disk bytes per position", "Anonymous MB"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
