"""Check the verdicts of `audit diff` on quantized copies of trained models, edited and unedited.

python -m benchmarks.quality.diff_verdicts DIR
"""

import sys
from pathlib import Path

import numpy as np

from benchmarks.support.real_copies import HUB_IDS, convert_model, write_edited_model
from benchmarks.support.timing import print_table
from finecut.audit.diff.comparison import diff
from finecut.formats.io.html_page import write_page
from finecut.formats.tensors.ranges import count_indices, to_ranges

# For each model, the encodings without an importance matrix and those with one.
ENCODINGS = {
    "smol": (
        "BF16 Q8_0 Q4_K_M Q2_K IQ4_XS mlx4",
        "Q6_K Q5_K_S Q5_1 Q5_0 Q4_K_M Q4_1 Q4_0 Q2_K IQ4_XS IQ3_S IQ2_XXS IQ1_M",
    ),
    "gpt2": (
        "F32 Q8_0 Q4_K_M Q3_K_M Q2_K IQ4_XS",
        "Q6_K Q5_K_M Q4_K_M Q4_0 Q3_K_M Q2_K IQ4_XS IQ3_XXS IQ2_M IQ2_XXS IQ1_M IQ1_S",
    ),
    "smol360": ("", "Q6_K Q5_K_M Q4_K_M IQ4_XS"),
}
# llama.cpp's converter permutes the rows of the second tensor.
EDITED_ROWS = {
    "model.layers.12.mlp.down_proj.weight": (17, 300, 301),
    "model.layers.20.self_attn.q_proj.weight": (1, 130, 500),
}


def perturb_rows(tensors):
    rng = np.random.default_rng(0)
    for name, row_indices in EDITED_ROWS.items():
        values = tensors[name].astype(np.float32)
        for index in row_indices:
            noise = rng.standard_normal(values.shape[1])
            values[index] += 0.3 * noise * np.linalg.norm(values[index]) / np.linalg.norm(noise)
        tensors[name] = values.astype(tensors[name].dtype)


def check_unedited_copies(work_directory):
    rows = []
    for name, encoding_groups in ENCODINGS.items():
        for encodings, suffix in zip(encoding_groups, ("", "-imatrix"), strict=True):
            if not encodings:
                continue
            results = [
                diff(HUB_IDS[name], convert_model(work_directory, name, encoding + suffix))
                for encoding in encodings.split()
            ]
            false_positive_count = sum(
                count_indices(tensor.rows or tensor.columns or ())
                for result in results
                for tensor in result.differing
            )
            passed = f"{sum(result.passed for result in results)} of {len(results)}"
            for result in results:
                if not result.passed:
                    print(result.summary)
            has_imatrix = "yes" if suffix else "no"
            rows.append((HUB_IDS[name], has_imatrix, encodings, passed, false_positive_count))
    header = "Original", "Importance matrix", "Copies", "Exit 0", "False-positive rows or columns"
    print_table(header, rows)


def check_edited_copies(work_directory):
    edited_name = write_edited_model(work_directory, "perturbed", "smol", perturb_rows)
    result = diff(HUB_IDS["smol"], convert_model(work_directory, edited_name, "Q4_K_M"))
    expected = {name: (to_ranges(indices), None) for name, indices in EDITED_ROWS.items()}
    actual = {tensor.name: (tensor.rows, tensor.columns) for tensor in result.differing}
    print(result.summary)
    print("Localized exactly:", actual == expected)
    write_page(work_directory / "perturbed.html", result.render_html())
    for original, encoding in (("smolbase", "Q4_K_M"), ("smolbase", "Q2_K"), ("gpt2", "Q4_K_M")):
        print(diff(HUB_IDS[original], convert_model(work_directory, "smol", encoding)).summary)


if __name__ == "__main__":
    check_edited_copies(Path(sys.argv[1]))
    check_unedited_copies(Path(sys.argv[1]))
