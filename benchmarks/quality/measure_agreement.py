"""Compare `audit measure` with other tools, and the two engines with each other.

python -m benchmarks.quality.measure_agreement INSTRUCT_DIR BASE_DIR BF16_GGUF QUANTIZED_GGUF
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.support import measure_peers as peers
from benchmarks.support.timing import print_table
from finecut.audit.measure.comparison import Text, measure


def format_row(name, flip_rate, kl_mean):
    return name, f"{flip_rate:.2%}", f"{kl_mean:.4g}"


def measure_with_finecut(original, received, on):
    result = measure(original, received, on=on)
    return result.flip_rate, result.kl_mean


def main(instruct, base, bf16_gguf, quantized_gguf):
    with tempfile.TemporaryDirectory() as directory:
        text_path = peers.write_evaluation_text(Path(directory, "text.txt"), instruct, 8)
        text = Text(text_path.read_text(), peers.CONTEXT_LENGTH)
        # llama-perplexity scores only the second half of each window.
        second_halves = Text(text.text, text.context, score_from=text.context // 2)
        gguf_pair = bf16_gguf, quantized_gguf
        metrics = {
            "GGUF pair, `audit measure`": measure_with_finecut(*gguf_pair, second_halves),
            "GGUF pair, `llama-perplexity`": peers.measure_with_llama_perplexity(
                *gguf_pair, text_path, Path(directory, "logits")
            ),
            "safetensors pair, `audit measure`": measure_with_finecut(base, instruct, text),
            "safetensors pair, transformers": peers.measure_with_transformers(
                "float32", base, instruct, text_path
            ),
            "Same weights on both engines, text": measure_with_finecut(instruct, bf16_gguf, text),
            "Same weights on both engines, built-in prompts": measure_with_finecut(
                instruct, bf16_gguf, None
            ),
        }
    rows = [format_row(name, *values) for name, values in metrics.items()]
    print_table(["Pair and tool", "Flip rate", "Mean KL"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
