"""Measure the peak memory of `audit measure` on two texts, one ten times as long as the other.

python -m benchmarks.speed.measure_memory LLAMA_DIR

The model is truncated to one layer, which saves time and makes any growth easier to see.
"""

import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import ml_dtypes  # noqa: F401  Registers bfloat16 with numpy, for safetensors.
from safetensors.numpy import load_file, save_file

from benchmarks.support.measure_peers import write_evaluation_text
from benchmarks.support.timing import FINECUT, print_table, time_command


def write_first_layer(source, output):
    shutil.copytree(source, output, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(source / "model.safetensors")
    tensors = {name: values for name, values in tensors.items() if not re.search(r"\.[1-9]", name)}
    save_file(tensors, output / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"num_hidden_layers": 1}
    (output / "config.json").write_text(json.dumps(config))
    return output


def main(source):
    with tempfile.TemporaryDirectory() as directory:
        model, rows = write_first_layer(Path(source), Path(directory, "model")), []
        for window_count in (16, 160):
            text_path = write_evaluation_text(Path(directory, "text.txt"), model, window_count)
            stats = time_command(*FINECUT, "audit", "measure", model, model, "--text", text_path)
            rows.append((window_count, f"{stats.anonymous_mb:.0f}"))
        print_table(["Windows", "Anonymous MB"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
