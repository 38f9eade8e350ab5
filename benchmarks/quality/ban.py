"""Measure how effective bans are on trained models.

    python -m benchmarks.quality.ban leak DIR --texts FILE … [--models MODEL …]
    python -m benchmarks.quality.ban repeat DIR [--models MODEL …]
    python -m benchmarks.quality.ban han DIR

Every model is reloaded from the written files, which have no suppress list.
"""

import argparse
from contextlib import closing
from pathlib import Path

import numpy as np
import regex

from benchmarks.support.timing import print_table
from finecut.formats.layout.tied_heads import find_untie_restriction
from finecut.formats.opening import open_model
from finecut.formats.writer import write_model
from finecut.runtime.generation import Settings, generate
from finecut.runtime.lm_head import log_softmax
from finecut.runtime.loading import load_engine
from finecut.runtime.sampling import Sampling
from finecut.surgery.ban import ban, build_ban_patch
from finecut.surgery.replacement import NEVER_VALID_BYTES, choose_replacement
from finecut.surgery.selection.selectors import Selectors

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = [SMOL, "EleutherAI/pythia-160m", "openai-community/gpt2"]
WINDOW_LENGTH, WINDOW_COUNT = 512, 3

WORDS = "cat water mountain friend book school moon tea dragon city music love rain fire horse"
WORDS += " teacher winter river flower peace"
PROMPT_TEMPLATES = [
    "Translate '{}' into Chinese.",
    "How do you write '{}' in Chinese characters?",
    "What is the Japanese kanji for '{}'?",
    "请用中文写一个关于 {} 的句子。",
    "「{}」について日本語で説明してください。",
]


def compute_text_states(source, texts):
    """Return the hidden states of the first windows of each text, and the model's LM head."""
    starts = range(0, WINDOW_COUNT * WINDOW_LENGTH, WINDOW_LENGTH)
    with closing(load_engine(open_model(source))) as engine:
        states_by_text = []
        for text in texts:
            tokens = engine.tokenizer.encode(text[:30_000])
            windows = (tokens[start : start + WINDOW_LENGTH] for start in starts)
            states_by_text.append(np.concatenate([*map(engine.compute_hidden_states, windows)]))
        return states_by_text, engine.head


def format_leak_metrics(source, texts, banned_ids, replacement_ids=()):
    """Return a table cell with two metrics.

    The first is the number of positions whose argmax is a banned or replacement token. The second
    is the banned tokens' mean total probability on each text.
    """
    states_by_text, lm_head = compute_text_states(source, texts)
    argmax_count, probabilities = 0, []
    for hidden_states in states_by_text:
        log_probs = log_softmax(lm_head(hidden_states))
        argmax_count += np.isin(log_probs.argmax(axis=1), [*banned_ids, *replacement_ids]).sum()
        probability = np.exp(log_probs[:, banned_ids], dtype=float).sum(axis=1).mean()
        probabilities.append(f"{probability:.0e}")
    return f"{argmax_count}; {', '.join(probabilities)}"


def measure_leakage(work_directory, texts, sources):
    """Ban a random sixth of each vocabulary, with each method of choosing the replacement."""
    rows = []
    for source in sources:
        model = open_model(source)
        tokens = model.vocabulary.tokens
        nonempty_ids = {token_id for token_id, token in enumerate(tokens) if token}
        candidate_ids = sorted(nonempty_ids - model.vocabulary.structural_ids)
        rng = np.random.default_rng(0)
        banned_ids = sorted(rng.choice(candidate_ids, len(candidate_ids) // 6, False).tolist())
        invalid_byte_ids = [
            token_id
            for token_id, token in enumerate(tokens)
            if len(token) == 1 and token[0] in NEVER_VALID_BYTES
        ]
        shared_rows = bool(find_untie_restriction(model))
        row = [model.name, format_leak_metrics(source, texts, banned_ids)]
        for replacement in (
            choose_replacement(model, banned_ids),
            choose_replacement(model, banned_ids + invalid_byte_ids, run=False),
        ):
            patch = build_ban_patch(model, banned_ids, replacement, shared_rows)
            output = write_model(
                model, patch, work_directory / f"banned-{model.path.name}", force=True
            ).path
            replacement_ids = [replacement.id] if replacement.token else []
            metrics = format_leak_metrics(output, texts, banned_ids, replacement_ids)
            row.append(f"{metrics} ({replacement.method})")
        rows.append(row)
    print_table(["Model", "Unchanged", "Default", "From the weights"], rows)


def measure_repeats(work_directory, sources):
    """Print the minimum margin of the top logit over a banned one, on prompts repeating a token."""
    rows = []
    for source in sources:
        output = work_directory / f"no-paris-{Path(source).name}"
        for run_model in (True, False):
            options = {"suppress_list": False, "run_model": run_model, "force": True}
            result = ban(source, Selectors(words=["Paris"]), output, **options)
            model, banned_ids = open_model(output), result.selection.ids
            random_ids = np.random.default_rng(0).integers(len(model.vocabulary), size=64).tolist()
            repeated_ids = [*banned_ids, *(result.replacement.mean_of or ()), *random_ids]
            with closing(load_engine(model)) as engine:
                prefix, suffix = map(engine.tokenizer.encode, ("if c.type==", ".text: pass\n"))
                margins = []
                for token_id in repeated_ids:
                    prompt = [*prefix, token_id, *suffix] * 2 + prefix + [token_id] * 8
                    logits = engine.head(engine.compute_hidden_states(prompt))
                    margins.append(logits.max(axis=1) - logits[:, banned_ids].max(axis=1))
            rows.append((source, result.replacement.method, len(margins), f"{np.min(margins):.1f}"))
    print_table(["Model", "Method", "Prompts", "Minimum margin, in nats"], rows)


def measure_han_ban(work_directory):
    """Count the Han characters in sampled completions, before and after `--script Han`."""
    prompts = [template.format(word) for template in PROMPT_TEMPLATES for word in WORDS.split()]
    output = work_directory / "no-han"
    ban(SMOL, Selectors(scripts=["Han"]), output, suppress_list=False, force=True)
    settings = Settings(max_tokens=48, sampling=Sampling(temperature=0.7, seed=0))
    rows = []
    for label, source in (("before", SMOL), ("after", output)):
        completions = generate(source, prompts, settings).outputs
        counts = [len(regex.findall(r"\p{Script=Han}", item.text)) for item in completions]
        rows.append((label, f"{np.count_nonzero(counts)} of {len(counts)}", sum(counts)))
    print_table(["`--script Han`", "Completions with a Han character", "Han characters"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("benchmark", choices=["leak", "repeat", "han"])
    parser.add_argument("work_directory", metavar="DIR", type=Path)
    parser.add_argument("--texts", type=Path, nargs="+", default=[])
    parser.add_argument("--models", nargs="+", default=MODELS)
    options = parser.parse_args()
    if options.benchmark == "leak":
        texts = [path.read_text() for path in options.texts]
        measure_leakage(options.work_directory, texts, options.models)
    elif options.benchmark == "repeat":
        measure_repeats(options.work_directory, options.models)
    else:
        measure_han_ban(options.work_directory)
