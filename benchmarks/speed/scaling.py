"""Time each workload through the command line and through the API, at two input sizes."""

import os
import time
from contextlib import closing
from itertools import takewhile
from pathlib import Path

from benchmarks.support.timing import (
    FINECUT,
    print_table,
    remove_model,
    time_command,
    warm_page_cache,
)
from benchmarks.support.workloads import (
    PROMPT_WORKLOADS,
    WEIGHT_WORKLOADS,
    PromptInputs,
    WeightInputs,
)


def benchmark_weight_commands(work_directory):
    inputs_by_size = {size: WeightInputs(work_directory, size) for size in ("0.2B", "2B")}
    _print_scaling_table(WEIGHT_WORKLOADS, inputs_by_size, rounds=4)


def benchmark_prompt_commands(work_directory):
    inputs_by_size = {f"{count} prompts": PromptInputs(work_directory, count) for count in (8, 80)}
    PROMPT_WORKLOADS[0].call(PromptInputs(work_directory, 1))  # Warm-up, which imports MLX.
    _print_scaling_table(PROMPT_WORKLOADS, inputs_by_size, rounds=1)


def _print_scaling_table(workloads, inputs_by_size, rounds):
    columns = []
    for inputs in inputs_by_size.values():
        with closing(inputs):
            columns.append([_measure_minimums(workload, inputs, rounds) for workload in workloads])
    rows = []
    for workload, small_metrics, large_metrics in zip(workloads, *columns, strict=True):
        command = " ".join(takewhile(str.isalpha, workload.command_template.split()))
        metrics = zip(small_metrics, large_metrics, (".2f", ".2f", ",.0f"), strict=True)
        cells = (
            f"{small:{spec}} → {large:{spec}} ({large / small:.1f}x)"
            for small, large, spec in metrics
        )
        rows.append((", ".join(filter(None, (f"`{command}`", workload.label))), *cells))
    print_table([" → ".join(inputs_by_size), "CLI, seconds", "API, seconds", "CLI, MB"], rows)


def _measure_minimums(workload, inputs, rounds):
    """Return the minimum of each metric of `_time_workload` over `rounds` runs."""
    runs = [_time_workload(workload, inputs) for _ in range(rounds)]
    return [min(samples) for samples in zip(*runs, strict=True)]


def _time_workload(workload, inputs):
    """Return the command's seconds, the API call's seconds, and the command's anonymous MB."""
    arguments = [
        getattr(inputs, argument[1:-1]) if argument.startswith("{") else argument
        for argument in workload.command_template.split()
    ]
    input_paths = [path for path in arguments if isinstance(path, Path) and path != inputs.output]
    exit_codes = (0, 1) if arguments[:2] == ["audit", "diff"] else (0,)
    remove_model(inputs.output)
    warm_page_cache(*input_paths)
    cli_stats = time_command(*FINECUT, *arguments, exit_codes=exit_codes)
    remove_model(inputs.output)
    os.sync()
    warm_page_cache(*input_paths)
    start = time.perf_counter()
    workload.call(inputs)
    api_seconds = time.perf_counter() - start
    remove_model(inputs.output)
    return cli_stats.seconds, api_seconds, cli_stats.anonymous_mb
