"""Time `find heads` against ablating every head, and time `find neurons`.

python -m benchmarks.speed.find heads GPT2      # CPU seconds; set OMP_NUM_THREADS=1
python -m benchmarks.speed.find neurons SMOLLM2
"""

import sys
import tempfile
import time
from pathlib import Path

from benchmarks.support import behaviours
from benchmarks.support.timing import FINECUT, print_table, time_command
from finecut.formats.opening import open_model
from finecut.formats.support.progress import ignore_progress
from finecut.runtime.loading import load_mlx_engine
from finecut.runtime.tokenization.chat_template import DEFAULT_STYLE
from finecut.surgery.find.attribution import ComponentSearch
from finecut.surgery.find.contrastive_examples import tokenize_examples
from finecut.surgery.find.ranking import ComponentCatalogue, find, rank_components


def measure_cpu_time(function):
    """Return the result of `function()` and its CPU time in seconds."""
    start = time.process_time()
    return function(), time.process_time() - start


def benchmark_heads(source):
    """Compare the two searches. Both cache prefixes and resume from the ablated head's layer."""
    model, examples = open_model(source), behaviours.build_copying_examples(32, length=8, seed=2)
    engine, catalogue = load_mlx_engine(model), ComponentCatalogue(model, "head")
    tokenized = tokenize_examples(engine.tokenizer, examples, DEFAULT_STYLE)

    def rank_heads(exhaustive):
        search = ComponentSearch(engine, tokenized, ignore_progress)
        return rank_components(search, catalogue, 8, exhaustive=exhaustive)

    ranking, ranking_seconds = measure_cpu_time(lambda: rank_heads(exhaustive=False))
    reference, reference_seconds = measure_cpu_time(lambda: rank_heads(exhaustive=True))
    _, total_seconds = measure_cpu_time(lambda: find(model, "head", examples, top=8))
    true_top, ranked_top = list(reference.effects)[:5], list(ranking.effects)[:8]
    gradient_top = (-ranking.attribution.predicted_effects).argsort()[:8].tolist()
    print("Exhaustive top 5:", ", ".join(str(catalogue[index]) for index in true_top), end="\n\n")

    def format_row(name, top, seconds):
        return (
            name,
            len({*true_top} & {*top}),
            f"{seconds:.1f}",
            f"{reference_seconds / seconds:.1f}x",
        )

    ablated_count = len(ranking.effects)
    print_table(
        ["Search", "Of the true top 5, in its top 8", "CPU seconds", "Speed-up"],
        [
            format_row(f"ablate all {len(catalogue)} heads", true_top, reference_seconds),
            format_row(
                f"attribution patching, ablate {ablated_count}", ranked_top, ranking_seconds
            ),
            format_row("the same with loading, controls, side effects", ranked_top, total_seconds),
            ("the gradient alone", len({*true_top} & {*gradient_top}), "", ""),
        ],
    )


def benchmark_neurons(source):
    """Time the whole command on multi-token completions, which cost more than one-token ones."""
    examples = [
        behaviours.build_example(prompt.text, "Here are some tips", "1. Start with")
        for prompt in behaviours.build_list_examples()[:32]
    ]
    with tempfile.TemporaryDirectory() as directory:
        path = behaviours.save_examples(Path(directory) / "examples.jsonl", examples)
        stats = time_command(*FINECUT, "find", "neurons", source, "--data", path, "--top", 20)
    print_table(
        ["Command", "Seconds", "Anonymous MB"],
        [("find neurons --top 20", f"{stats.seconds:.0f}", f"{stats.anonymous_mb:.0f}")],
    )


if __name__ == "__main__":
    {"heads": benchmark_heads, "neurons": benchmark_neurons}[sys.argv[1]](sys.argv[2])
