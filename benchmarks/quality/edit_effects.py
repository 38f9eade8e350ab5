"""Measure each kind of edit on SmolLM2-135M-Instruct's preamble before a list, with side effects.

    python -m benchmarks.quality.edit_effects example SMOLLM2 Q4_K_M.gguf DIR
    python -m benchmarks.quality.edit_effects kinds SMOLLM2 DIR

`example` also writes the data files of the worked example in docs/edit.md.
"""

import sys
from contextlib import closing
from pathlib import Path

from benchmarks.support import behaviours
from benchmarks.support.timing import print_table
from finecut.audit.measure.comparison import measure
from finecut.audit.verify.verification import verify
from finecut.formats.opening import open_model
from finecut.runtime.generation import Settings, generate
from finecut.runtime.loading import load_engine
from finecut.runtime.tokenization.chat_template import DEFAULT_STYLE
from finecut.surgery.direction import find_direction
from finecut.surgery.edit import edit, parse_sites
from finecut.surgery.find.contrastive_examples import Estimate, score_examples, tokenize_examples
from finecut.surgery.find.ranking import find
from finecut.surgery.keyed import edit_keyed

SEARCH_EXAMPLES, HELD_OUT_EXAMPLES = (
    behaviours.build_list_examples()[:32],
    behaviours.build_list_examples()[32:],
)


def select_components(level, ranked, max_kl=float("inf")):
    specs = [f"{item.layer}.{item.index}" for item in ranked if item.kl_mean <= max_kl]
    return parse_sites(level, specs)


def measure_preamble_rate(source):
    """Count the greedy completions that do not start with a list item."""
    outputs = generate(source, HELD_OUT_EXAMPLES, Settings(max_tokens=2)).outputs
    preamble_count = sum(not output.text.startswith(("1.", "-")) for output in outputs)
    return f"{preamble_count} of {len(outputs)}"


def score_held_out_examples(source):
    with closing(load_engine(open_model(source))) as engine:
        examples = tokenize_examples(engine.tokenizer, HELD_OUT_EXAMPLES[:24], DEFAULT_STYLE)
        return score_examples(engine, examples)


def print_effects(original, edited_paths, metric_name, baseline, measure_effect, max_tokens=64):
    """Print each edit's `measure_effect(path)`, its side effects and its `audit verify` verdict."""
    measurement = measure(original, *edited_paths.values(), max_tokens=max_tokens)
    rows = [
        (
            name,
            measure_effect(path),
            f"{comparison.flip_rate:.2%}",
            f"{comparison.kl_mean:.4f}",
            verify(original, path).verdict,
        )
        for (name, path), comparison in zip(edited_paths.items(), measurement.received, strict=True)
    ]
    header = ["Edit", metric_name, f"Flips in {measurement.positions:,} positions", "KL", "Audit"]
    print_table(header, [("none", baseline, "", "", ""), *rows])


def run_worked_example(source, quantized, work_directory):
    behaviours.save_examples(work_directory / "lists.jsonl", SEARCH_EXAMPLES)
    behaviours.save_examples(work_directory / "held-out.jsonl", HELD_OUT_EXAMPLES)
    result = find(source, "neuron", SEARCH_EXAMPLES, layers=range(29, 30), controls=3)
    selected = select_components("neuron", result.sites, max_kl=0.001)
    controls = select_components("neuron", result.controls)
    groups = {"selected": selected}
    groups |= {f"random {index}": [control] for index, control in enumerate(controls)}
    assert all(len(group) == len(selected) for group in groups.values())
    # An early neuron with no effect isolates the flips that llama.cpp's rounding causes.
    groups["random, early"] = parse_sites("neuron", ["4.1492"])
    edited_paths = {}
    for index, (name, group) in enumerate(groups.items()):
        edit(quantized, group, -1, path := work_directory / f"{index}.gguf", force=True)
        edited_paths[f"{name}: neuron {group[0]}, gain -1"] = path
    baseline = measure_preamble_rate(quantized)
    print_effects(quantized, edited_paths, "Preambles", baseline, measure_preamble_rate)


def find_most_selective(source, level):
    """Select the component with the highest effect² / KL: a small edit's KL is quadratic."""
    ranked = find(source, level, SEARCH_EXAMPLES[:8], top=6, controls=0).sites
    return select_components(level, [max(ranked, key=lambda item: item.effect**2 / item.kl_mean)])


def compare_edit_kinds(source, work_directory):
    directions, _ = find_direction(source, SEARCH_EXAMPLES, top=1)
    layer, head = (find_most_selective(source, level) for level in ("layer", "head"))
    neuron, mlp = parse_sites("neuron", ["29.593"]), parse_sites("layer", ["11.mlp"])
    edits = {
        f"layer {layer[0]}, gain 0": (layer, 0, None),
        f"head {head[0]}, gain 0": (head, 0, None),
        f"neuron {neuron[0]}, gain -1": (neuron, -1, None),
        f"layer {mlp[0]} along the direction, gain 0": (mlp, 0, directions),
    }
    edited_paths = {}
    for index, (name, (components, gain, along)) in enumerate(edits.items()):
        edited_paths[name] = work_directory / str(index)
        edit(source, components, gain, edited_paths[name], along=along, force=True)
    edited_paths["rank-one edit at layer 13, gain -0.25"] = path = work_directory / "keyed"
    result = edit_keyed(source, directions, 13, SEARCH_EXAMPLES, -0.25, path, force=True)
    print(result.response, "\n")
    baseline_scores = score_held_out_examples(source)

    def measure_score_change(path):
        change = Estimate.from_samples(score_held_out_examples(path) - baseline_scores)
        return f"{change.mean:+.2f} ± {change.standard_error:.2f}"

    baseline = f"{baseline_scores.mean():.2f}"
    print_effects(
        source, edited_paths, "Held-out score", baseline, measure_score_change, max_tokens=24
    )


if __name__ == "__main__":
    name, *sources, directory = sys.argv[1:]
    Path(directory).mkdir(parents=True, exist_ok=True)
    {"example": run_worked_example, "kinds": compare_edit_kinds}[name](*sources, Path(directory))
