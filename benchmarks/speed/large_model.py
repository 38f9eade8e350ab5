"""Time commands on a model of Qwen3.5-9B's shape, against reading or copying the same bytes."""

import json
import sys
import time
from functools import partial
from pydoc_data.topics import topics

import numpy as np

from benchmarks.support import qwen_shaped
from benchmarks.support.timing import (
    FINECUT,
    list_files,
    measure_fastest,
    print_table,
    remove_model,
    time_command,
)
from finecut.formats.opening import open_model
from finecut.runtime.loading import load_tokenizer

WINDOW_COUNT, CONTEXT_LENGTH = 2, 128


def time_read(*paths):
    return "`cat`", time_command("cat", *list_files(*paths)).seconds


def time_copy(source, output):
    """Take the faster of two runs, since a virtual machine's first page faults can be slow."""
    benchmarks = {"cp": partial(time_command, "cp", "-r", source, output)}
    stats = measure_fastest(benchmarks, rounds=2, setup=partial(remove_model, output))["cp"]
    remove_model(output)
    return "`cp`", stats.seconds


def estimate_matmul_time(model, token_count):
    """Estimate the time of a forward pass's matmuls from NumPy's throughput on large matrices."""
    total_bytes = sum(tensor.nbytes for tensor in model.tensors.values())
    weight_count = (total_bytes - model.tensors[model.embedding].nbytes) / 2  # BF16
    (left, right), durations = np.ones((2, 4096, 4096), np.float32), []
    for _ in range(3):
        start = time.perf_counter()
        left @ right
        durations.append(time.perf_counter() - start)
    return "matmuls", min(durations) * token_count * weight_count / 4096**3


def main(work_directory, size="9B"):
    source = qwen_shaped.build_safetensors(work_directory, size)
    quantized = qwen_shaped.build_q4_gguf(work_directory, size)
    (work_directory / f"qwen-{size}-BF16.gguf").unlink(missing_ok=True)  # Only an intermediate.
    output, report_path, manifest_path, text_path = (
        work_directory / name for name in ("out", "report.json", "manifest.json", "text.txt")
    )
    model, rows = open_model(source), []
    tokenizer, token_count = load_tokenizer(model), WINDOW_COUNT * CONTEXT_LENGTH
    text_path.write_text(tokenizer.decode(tokenizer.encode(topics["types"])[:token_count]))

    def add_row(name, baseline, arguments, verdict=None):
        exit_codes = (1 if verdict == "edited" else 0,)
        stats = time_command(*FINECUT, *arguments, "--json", report_path, exit_codes=exit_codes)
        if (actual := json.loads(report_path.read_text()).get("verdict")) != verdict:
            sys.exit(f"{name}: expected the verdict {verdict!r}, got {actual!r}")
        baseline_name, baseline_seconds = baseline
        rows.append(
            (
                name,
                f"{stats.seconds:.1f}",
                f"{baseline_name} {baseline_seconds:.1f}",
                f"{stats.seconds / baseline_seconds:.1f}x",
                f"{stats.anonymous_mb:,.0f}",
                f"{stats.resident_mb:,.0f}",
            )
        )

    copy_baseline = time_copy(source, output)
    arguments = ["rows", "ban", source, "--script", "Han", "-o", output]
    add_row("`rows ban --script Han`", copy_baseline, arguments)
    baseline = time_read(source, output)
    add_row("`audit diff`, the ban", baseline, ["audit", "diff", source, output], "edited")
    add_row("`audit verify`, the ban", baseline, ["audit", "verify", source, output], "verified")
    (output / "finecut-manifest.json").rename(manifest_path)
    remove_model(output)

    arguments = ["apply", quantized, "--from", manifest_path, "-o", output]
    add_row("`apply` to the Q4_K_M", time_copy(quantized, output), arguments)
    baseline = time_read(source, quantized)
    add_row("`audit diff`, the Q4_K_M", baseline, ["audit", "diff", source, quantized], "quantized")
    arguments = ["audit", "verify", source, output]
    add_row("`audit verify`, the banned Q4_K_M", baseline, arguments, "verified")
    remove_model(output)

    arguments = ["edit", "head", source, "--at", "3.1", "--gain", 0, "-o", output]
    add_row("`edit head`", copy_baseline, arguments)
    baseline = estimate_matmul_time(model, 2 * token_count)
    for name, received in (("the edit", output), ("the Q4_K_M", quantized)):
        arguments = ["audit", "measure", source, received]
        arguments += ["--text", text_path, "--context", CONTEXT_LENGTH]
        add_row(f"`audit measure`, {name}", baseline, arguments)
    remove_model(output)
    print_table([size, "Seconds", "Baseline", "Ratio", "Anonymous MB", "Resident MB"], rows)
