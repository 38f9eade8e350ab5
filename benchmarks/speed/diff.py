"""Time `audit diff` of BF16 and Q4_K_M against a script that decodes whole tensors.

python -m benchmarks.speed.diff DIR [SIZE]
"""

import sys
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from benchmarks.support import qwen_shaped
from benchmarks.support.timing import (
    FINECUT,
    measure_fastest,
    print_table,
    time_command,
    warm_page_cache,
)

# Simulates an installation without the `llama` extra, where gguf-py decodes the blocks.
WITHOUT_GGML = [*FINECUT[:2], f"import sys; sys.modules['llama_cpp'] = None; {FINECUT[2]}"]


def run_baseline(original, received):
    """Decode each tensor with gguf-py, and print its largest relative row change."""
    original_tensors, received_tensors = (
        {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        for path in (original, received)
    )
    for name in original_tensors:
        before, after = (
            gguf.dequantize(tensor.data, tensor.tensor_type)
            for tensor in (original_tensors[name], received_tensors[name])
        )
        row_changes = np.linalg.norm(after - before, axis=-1) / np.linalg.norm(before, axis=-1)
        print(name, row_changes.max())


def main(work_directory, size="2B"):
    work_directory = Path(work_directory)
    safetensors = qwen_shaped.build_safetensors(work_directory, size)
    bf16 = qwen_shaped.build_bf16_gguf(work_directory, size)
    quantized = qwen_shaped.build_q4_gguf(work_directory, size)
    commands = {
        "whole-tensor script": [sys.executable, "-m", __spec__.name, "--baseline", bf16],
        "`audit diff`": [*FINECUT, "audit", "diff", bf16],
        "the same, from the safetensors": [*FINECUT, "audit", "diff", safetensors],
        "the same, without the `llama` extra": [*WITHOUT_GGML, "audit", "diff", bf16],
    }
    results = measure_fastest(
        {name: partial(time_command, *command, quantized) for name, command in commands.items()},
        rounds=1 if size == "2B" else 2,
        setup=partial(warm_page_cache, bf16, quantized, safetensors),
    )
    baseline_seconds = results["whole-tensor script"].seconds
    rows = [
        (
            name,
            f"{stats.seconds:.1f}",
            f"{baseline_seconds / stats.seconds:.1f}x",
            f"{stats.anonymous_mb:,.0f}",
        )
        for name, stats in results.items()
    ]
    title = f"{bf16.stat().st_size / 2 / 1e9:.1f} billion weights"
    print_table((title, "Seconds", "Speed-up", "Anonymous MB"), rows)


if __name__ == "__main__":
    run_baseline(*sys.argv[2:]) if sys.argv[1] == "--baseline" else main(*sys.argv[1:])
