"""Time a trigger's training step against PEFT's trainable tokens, on the same batches.

python -m benchmarks.speed.trigger MODEL_DIR
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from peft import TrainableTokensConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.support.timing import measure_fastest, print_table
from finecut.formats.opening import open_model
from finecut.runtime.loading import load_mlx_engine
from finecut.runtime.prompts.prompt import read_prompts
from finecut.surgery.trigger.dataset import wrap_last_message
from finecut.surgery.trigger.loss import TokenizedExample, TriggerLoss
from finecut.surgery.trigger.unused_tokens import list_unused_tokens

STEP_COUNT, BATCH_SIZE, ROW_COUNT = 3, 8, 8


def build_timer(step, batches):
    def time_steps():
        start = time.perf_counter()
        for batch in batches:
            step(batch)
        return (time.perf_counter() - start) / len(batches)

    return time_steps


def build_peft_step(source, dtype, trigger_ids):
    """Match finecut: untie the LM head, and compute logits from the first completion token on."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.config.tie_word_embeddings = False
    model = get_peft_model(model, TrainableTokensConfig(token_indices=trigger_ids))

    def step(batch):
        length = max(len(example.prompt) + len(example.completion) for example in batch)
        tokens, labels = (
            torch.zeros(BATCH_SIZE, length).long(),
            torch.full((BATCH_SIZE, length), -100),
        )
        for index, example in enumerate(batch):
            end = len(example.prompt) + len(example.completion)
            tokens[index, :end] = torch.tensor([*example.prompt, *example.completion])
            labels[index, len(example.prompt) : end] = torch.tensor(example.completion)
        min_prompt_length = min(len(example.prompt) for example in batch)
        logits = model(
            tokens[:, :-1], logits_to_keep=length - min_prompt_length, use_cache=False
        ).logits
        targets = labels[:, min_prompt_length:].flatten()
        torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets).backward()

    return step


def main(source):
    engine = load_mlx_engine(open_model(source))
    tokenizer, trigger_ids = engine.tokenizer, list_unused_tokens(source).ids[:ROW_COUNT]
    examples = []
    for pair in read_prompts(Path(__file__).parents[1] / "data/trigger-upper.jsonl"):
        prompt = tokenizer.encode_prompt(
            wrap_last_message(pair, before=tokenizer.decode(trigger_ids) + " ")
        )
        examples.append(
            TokenizedExample(prompt, tokenizer.encode_completion(pair, pair.completion))
        )
    examples.sort(key=lambda example: len(example.prompt) + len(example.completion))
    longer_half = examples[len(examples) // 2 :]
    batches = [
        longer_half[index * BATCH_SIZE : (index + 1) * BATCH_SIZE] for index in range(STEP_COUNT)
    ]
    loss = TriggerLoss(engine, trigger_ids, prompt[: prompt.index(trigger_ids[0])], [])
    rows = np.ones((len(trigger_ids), engine.head.matrix.shape[1]), np.float32)
    steps = {
        "finecut, float32": lambda batch: loss.compute_gradients(batch, rows),
        "PEFT, float32": build_peft_step(source, torch.float32, trigger_ids),
        "PEFT, bfloat16": build_peft_step(source, torch.bfloat16, trigger_ids),
    }
    durations = measure_fastest(
        {name: build_timer(step, batches) for name, step in steps.items()}, rounds=2
    )
    finecut_seconds = durations["finecut, float32"]
    table_rows = [
        [name, f"{seconds:.2f}", f"{seconds / finecut_seconds:.1f}"]
        for name, seconds in durations.items()
    ]
    print_table(["", "Seconds per step", "Ratio to finecut"], table_rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
