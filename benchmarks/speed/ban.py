"""Time `rows ban` and same-format `audit diff` against baseline scripts.

python -m benchmarks.speed.ban DIR
"""

import shutil
import sys
from functools import partial
from pathlib import Path

from benchmarks.support import qwen_shaped
from benchmarks.support.timing import (
    FINECUT,
    measure_fastest,
    print_table,
    remove_model,
    time_command,
    warm_page_cache,
)
from finecut.formats.opening import open_model

BASELINE = [sys.executable, "-m", "benchmarks.support.file_peers"]
HASH_ALGORITHMS = ("sha256", "blake3")


def print_results(title, results):
    """Print `results`, whose first entry is finecut's."""
    finecut_seconds = next(iter(results.values())).seconds
    rows = [
        (
            name,
            f"{stats.seconds:.2f}",
            f"{stats.seconds / finecut_seconds:.2f}x",
            f"{stats.anonymous_mb:.0f}",
        )
        for name, stats in results.items()
    ]
    print_table([title, "Seconds", "Ratio to finecut", "Anonymous MB"], rows)


def write_tampered_copy(source, output):
    """Copy `source`, and zero the first row of every 50th tensor."""
    (shutil.copytree if source.is_dir() else shutil.copyfile)(source, output)
    for array in list(open_model(output).get_raw_arrays().values())[::50]:
        with array.path.open("r+b") as file:
            file.seek(array.offset)
            file.write(bytes(array.row_bytes))
    return output


def benchmark_model(source, output_directory):
    def reset_output():
        remove_model(output_directory)
        output_directory.mkdir()
        warm_page_cache(source)

    output = output_directory / source.name
    gigabytes = sum(tensor.nbytes for tensor in open_model(source).tensors.values()) / 1e9
    title = f"{'safetensors' if source.is_dir() else 'GGUF'}, {gigabytes:.1f} GB"
    time_ban = partial(time_command, *FINECUT, "rows", "ban", source, "-o", output)
    time_baseline = partial(time_command, *BASELINE)
    bans = {
        "`rows ban --word Paris`": partial(time_ban, "--word", "Paris"),
        "`rows ban --script Han`": partial(time_ban, "--script", "Han"),
    }
    for name in ("rewrite", "copy"):
        for algorithm in HASH_ALGORITHMS:
            bans[f"{name}, {algorithm}"] = partial(time_baseline, name, source, output, algorithm)
    print_results(title, measure_fastest(bans, rounds=2, setup=reset_output))

    reset_output()
    pair = source, write_tampered_copy(source, output)
    diffs = {
        "`audit diff`": partial(time_command, *FINECUT, "audit", "diff", *pair, exit_codes=(1,))
    }
    for algorithm in HASH_ALGORITHMS:
        diffs[f"{algorithm}, compare"] = partial(time_baseline, "compare", *pair, algorithm)
    print_results(title, measure_fastest(diffs, rounds=3, setup=partial(warm_page_cache, *pair)))
    remove_model(output_directory)


if __name__ == "__main__":
    work_directory = Path(sys.argv[1])
    for build_model in (qwen_shaped.build_safetensors, qwen_shaped.build_bf16_gguf):
        benchmark_model(build_model(work_directory, "2B"), work_directory / "scratch")
    time_help = partial(time_command, *FINECUT, "--help")
    print_results("Start-up", measure_fastest({"`--help`": time_help}, rounds=5))
