"""Measure the decoding overhead of rules that do not rewind.

    python -m benchmarks.speed.rules MODEL

Runs with and without rules alternate on one loaded model. Prefill is not timed, since it would
hide the overhead.
"""

import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.support.timing import print_table
from finecut.formats.io.directions import Directions, save_directions
from finecut.formats.opening import open_model
from finecut.recipes.fitted import load_rules
from finecut.recipes.generation import compile_program, generate_with_program
from finecut.recipes.ridge import LinearProbe
from finecut.runtime.generation import Settings, generate_with_engine
from finecut.runtime.loading import load_engine
from finecut.runtime.prompts.prompt import read_prompts

ROUNDS, MAX_TOKENS = 4, 24
RULES = r"""
probe end: after /\p{Ll}{2}|\p{Lu}{2}/ before /[.!](\s|$)/
probe word: after /\p{L}/ before / /
in think: thinking
in comma: next /,/
h1 spoken: all(end, !think)
h2 pause: any(spoken, comma)
insert ", matey": spoken
out " indeed": 2*pause + 1*word
ban /\p{Han}/: !think
"""
STEERING_RULES = "in free: prompt open.jsonl 16\nadd direction.npz 22: 1*free\n"


class StepTimingEngine:
    """An engine proxy that records the start time of each decoding step."""

    def __init__(self, engine):
        self._engine, self.step_times = engine, []

    def __getattr__(self, name):
        return getattr(self._engine, name)

    @contextmanager
    def open_batch(self, slot_count, max_length):
        with self._engine.open_batch(slot_count, max_length) as batch:
            step, self.step_times = batch.step, []

            def timed_step(tokens):
                self.step_times.append(time.perf_counter())
                return step(tokens)

            batch.step = timed_step
            yield batch


def build_program(engine):
    """Compile the rules with probes that always fire and a near-zero steering vector.

    Their values affect the generated text, but not the cost of a step.
    """
    hidden_size = engine.model.tensors[engine.model.head].shape[-1]
    with tempfile.TemporaryDirectory() as directory:
        path, source = Path(directory) / "rules", RULES
        if engine.model.format != "gguf":
            vectors = np.full((len(engine.layers), hidden_size), 1e-3)
            save_directions(path.with_name("direction.npz"), Directions("", vectors))
            source += STEERING_RULES
        path.write_text(source)
        net = load_rules(path)
    probe = LinearProbe(np.zeros(hidden_size, np.float32), -1)
    net = replace(net, linear_probes=dict.fromkeys(("end", "word", "free"), probe))
    return compile_program(net, engine.tokenizer, Settings().style)


def measure_overhead(engine, program, prompts):
    benchmarks = {
        "baseline": lambda: generate_with_engine(engine, prompts, Settings(MAX_TOKENS)),
        "rules": lambda: generate_with_program(engine, program, prompts, Settings(MAX_TOKENS)),
    }
    durations = {name: [] for name in benchmarks}
    for _ in range(ROUNDS):
        for name, benchmark in benchmarks.items():
            benchmark()
            durations[name].append(np.diff(engine.step_times))
    # The minimum is taken per step, so that a rule that fires at few steps still contributes.
    baseline, with_rules = (np.min(rounds, axis=0).mean() for rounds in durations.values())
    throughputs = (f"{len(prompts) / seconds:.0f}" for seconds in (baseline, with_rules))
    return engine.name, len(prompts), *throughputs, f"{1 - baseline / with_rules:.1%}"


if __name__ == "__main__":
    engine = StepTimingEngine(load_engine(open_model(sys.argv[1])))
    program = build_program(engine)
    prompts = read_prompts(Path(__file__).parents[1] / "data" / "open-questions.txt")
    print_table(
        ["Engine", "Prompts", "Tokens/s", "With rules", "Overhead"],
        [measure_overhead(engine, program, prompts[:count]) for count in (1, 16)],
    )
