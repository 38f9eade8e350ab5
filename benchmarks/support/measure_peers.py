"""Reference implementations of `audit measure`, and their evaluation text.

python -m benchmarks.support.measure_peers (float32 | bfloat16 | engine) ORIGINAL RECEIVED TEXT
"""

import json
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

# The whole process is timed, so each implementation imports only the libraries that it uses.
lazy import torch
lazy from transformers import AutoModelForCausalLM, AutoTokenizer

lazy from finecut.formats.opening import open_model
lazy from finecut.runtime.loading import load_engine, load_tokenizer
lazy from finecut.runtime.resources import get_thread_count

CONTEXT_LENGTH = 512
COMMAND = [sys.executable, "-m", "benchmarks.support.measure_peers"]


def write_evaluation_text(path, source, window_count):
    """Write the first `window_count` windows of Python's language reference to `path`."""
    tokenizer = load_tokenizer(open_model(source))
    tokens = tokenizer.encode("".join(topics.values()))
    path.write_text(tokenizer.decode(tokens[: window_count * CONTEXT_LENGTH]))
    return path


def build_perplexity_commands(
    original, received, text_path, logits_path, context_length=CONTEXT_LENGTH
):
    """Return two llama-perplexity commands: one writes `logits_path`, and the other reads it."""
    command = ["llama-perplexity", "-c", str(context_length), "-t", str(get_thread_count())]
    command += ["--kl-divergence-base", str(logits_path)]
    return (
        [*command, "-m", str(original), "-f", str(text_path)],
        [*command, "-m", str(received), "--kl-divergence"],
    )


def measure_with_llama_perplexity(*arguments):
    """Return llama-perplexity's flip rate and mean KL. See `build_perplexity_commands`."""
    save_command, compare_command = build_perplexity_commands(*arguments)
    subprocess.run(save_command, capture_output=True, check=True)
    for _ in range(10):  # Under load, it can exit before it flushes its last lines.
        stdout = subprocess.run(compare_command, capture_output=True, text=True, check=True).stdout
        if match := re.search(r"Mean +KLD: +(\S+).*Same top p: +(\S+)", stdout, re.DOTALL):
            return 1 - float(match[2]) / 100, float(match[1])
    raise RuntimeError(f"llama-perplexity printed no metrics:\n{stdout}")


def measure_with_transformers(dtype, original, received, text_path):
    """Return the flip rate and mean KL, computed with both models in memory."""
    tokens = AutoTokenizer.from_pretrained(original)(Path(text_path).read_text(), verbose=False)
    models = [
        AutoModelForCausalLM.from_pretrained(source, dtype=dtype) for source in (original, received)
    ]
    flip_count = kl_sum = position_count = 0
    with torch.inference_mode():
        for window in torch.tensor([tokens.input_ids]).split(CONTEXT_LENGTH, dim=1):
            log_p, log_q = (
                model(window, use_cache=False).logits[0, :-1].float().log_softmax(-1)
                for model in models
            )
            flip_count += (log_p.argmax(-1) != log_q.argmax(-1)).sum().item()
            kl_sum += (log_p.exp() * (log_p - log_q)).sum().item()
            position_count += len(log_p)
    return flip_count / position_count, kl_sum / position_count


def run_forward_passes(original, received, text_path):
    """Compute both models' hidden states only, without the LM head, softmax or temporary file."""
    for source in (original, received):
        with closing(load_engine(open_model(source))) as engine:
            tokens = engine.tokenizer.encode(Path(text_path).read_text())
            starts = range(0, len(tokens), CONTEXT_LENGTH)
            engine.compute_hidden_states_batch(
                [tokens[start : start + CONTEXT_LENGTH - 1] for start in starts]
            )


if __name__ == "__main__":
    mode, *paths = sys.argv[1:]
    if mode == "engine":
        run_forward_passes(*paths)
    else:
        print(json.dumps(measure_with_transformers(mode, *paths)))
