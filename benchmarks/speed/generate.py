"""Measure decoding throughput, batched and one prompt at a time, against transformers.

python -m benchmarks.speed.generate MODEL_DIR GGUF
"""

import sys
import time
from contextlib import closing
from functools import partial

lazy import torch
lazy from transformers import AutoModelForCausalLM

from benchmarks.support.timing import print_table
from finecut.formats.opening import open_model
from finecut.runtime.decoding import Hook, decode
from finecut.runtime.loading import load_engine, load_tokenizer
from finecut.runtime.prompts.prompt import Prompt

TOKEN_COUNT, UNBATCHED_PROMPT_COUNT = 128, 2
ANIMALS = "fox owl cat dog bee ant cow hen pig rat elk eel yak bat ram cod".split()  # noqa: SIM905
STORY_PROMPTS = [
    f"Tell a {adjective} story about a {animal}."
    for adjective in ("long", "sad")
    for animal in ANIMALS
]


class SuppressEosHook(Hook):
    """Masks the EOS tokens, so that every implementation generates the same number of tokens."""

    def __init__(self, eos_token_ids):
        self.eos_token_ids = list(eos_token_ids)

    def before(self, tokens, hidden, logits):
        logits[self.eos_token_ids] = -float("inf")


def generate_with_finecut(engine, prompts):
    hooks = [SuppressEosHook(engine.tokenizer.eos_token_ids)] * len(prompts)
    decode(engine, prompts, TOKEN_COUNT, hooks=hooks)


def generate_with_transformers(network, prompts):
    max_length = max(map(len, prompts))
    tokens = torch.tensor([[0] * (max_length - len(prompt)) + prompt for prompt in prompts])
    lengths = {"min_new_tokens": TOKEN_COUNT, "max_new_tokens": TOKEN_COUNT}
    network.generate(tokens, attention_mask=tokens != 0, do_sample=False, **lengths)


def measure_throughput(name, generate, prompts):
    """Return a table row. The time includes prefill, but not loading the model."""
    throughputs = []
    single_prompts = [[prompt] for prompt in prompts[:UNBATCHED_PROMPT_COUNT]]
    for batches in (single_prompts, [prompts[:16]], [prompts]):
        start = time.perf_counter()
        for batch in batches:
            generate(batch)
        throughputs.append(TOKEN_COUNT * sum(map(len, batches)) / (time.perf_counter() - start))
    unbatched, *batched = throughputs
    return name, f"{unbatched:.0f}", *(f"{rate:.0f} ({rate / unbatched:.1f}x)" for rate in batched)


def main(model_directory, gguf_path):
    tokenizer, rows = load_tokenizer(open_model(model_directory)), []
    prompts = [tokenizer.encode_prompt(Prompt.from_text(text)) for text in STORY_PROMPTS]
    for source in (model_directory, gguf_path):
        with closing(load_engine(open_model(source))) as engine:
            generate = partial(generate_with_finecut, engine)
            rows.append(measure_throughput(f"finecut on {engine.name}", generate, prompts))
    for dtype in ("float32", "bfloat16"):
        network = AutoModelForCausalLM.from_pretrained(model_directory, dtype=dtype)
        generate = partial(generate_with_transformers, network)
        rows.append(measure_throughput(f"transformers, {dtype}", generate, prompts))
    print_table(["Tokens/s", "One at a time", "16 prompts", "32 prompts"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
