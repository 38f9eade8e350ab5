"""Evaluate the example rule files on held-out prompts.

    python -m benchmarks.quality.rules (endings | phrases | style | loops) MODEL DIR

The output of each command is cached in DIR.
"""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import regex

from benchmarks.support.timing import FINECUT, print_table
from finecut.formats.opening import open_model
from finecut.recipes.examples import copy_examples
from finecut.recipes.parsing import parse_rules
from finecut.recipes.ridge import fit_linear_probe
from finecut.recipes.rules import PhraseAction
from finecut.runtime.generation import compute_repeated_fraction
from finecut.runtime.loading import load_engine
from finecut.runtime.prompts.prompt import Prompt

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
OPEN_QUESTIONS = DATA_DIRECTORY / "open-questions.txt"
SENTENCE_END = regex.compile(r"(?<=\p{Ll}{2}|\p{Lu}{2})(?=[.!](\s|$))")
LEXICAL_RULES = r"""
in word: text /\p{Ll}{2}|\p{Lu}{2}/
in stop: next /[.!]/
h1 end: all(word, stop)
insert ", matey": end
"""


class CachedRunner:
    """Runs finecut commands on one model, and skips those whose output is in `directory`."""

    def __init__(self, source, directory):
        self.source, self.directory, self.rules_directory = source, directory, directory / "rules"
        if not self.rules_directory.exists():
            copy_examples(self.rules_directory)

    def run_command(self, output_name, *command, output_flag="-o"):
        if not (path := self.directory / output_name).exists():
            subprocess.run([*FINECUT, *map(str, command), output_flag, path], check=True)
        return path

    def fit_rules(self, name, *options):
        rules = self.rules_directory / f"{name}.rules"
        return self.run_command(f"{name}.json", "rules", "fit", self.source, rules, *options)

    def generate_outputs(self, name, prompts, max_tokens, rules=None):
        command = ["generate", self.source, "--prompts", prompts, "--max-tokens", max_tokens]
        path = self.run_command(f"{name}.jsonl", *command, *(["--rules", rules] if rules else []))
        return [json.loads(line) for line in path.read_bytes().splitlines()]

    def audit_events(self, name):
        """Audit the outputs `name` twice, and return a table row."""
        command = ("audit", "events", self.source, self.directory / f"{name}.jsonl")
        first, second = (
            self.run_command(
                f"{name}-audit-{run}.json", *command, output_flag="--json"
            ).read_bytes()
            for run in (1, 2)
        )
        report = json.loads(first)
        verdict = f"passed: {report['passed']}, deterministic: {first == second}"
        return f"`audit events` on {name}", f"{verdict}, {report['checked_share']:.1%} checked"


def format_fraction(count, total):
    return f"{count} of {total} ({count / total:.1%})"


def format_repetition(outputs):
    return f"{compute_repeated_fraction(output['tokens'] for output in outputs):.1%}"


def find_sentence_ends(text):
    return {match.start() for match in SENTENCE_END.finditer(text)}


def evaluate_endings(runner):
    baselines = runner.generate_outputs("original", OPEN_QUESTIONS, 96)
    training_prompts = runner.rules_directory / "english.txt"
    fitted_rules = runner.fit_rules("matey", "--prompts", training_prompts, "--max-tokens", 96)
    (lexical_rules := runner.directory / "lexical.rules").write_text(LEXICAL_RULES)
    for name, rules in (("probe", fitted_rules), ("lexical", lexical_rules)):
        outputs = runner.generate_outputs(name, OPEN_QUESTIONS, 96, rules)
        ending_count = true_positives = false_positives = unchanged_count = 0
        for baseline, output in zip(baselines, outputs, strict=True):
            segments = output["text"].split(", matey")
            actual = set(np.cumsum([len(segment) for segment in segments[:-1]]).tolist())
            expected = find_sentence_ends(baseline["text"])
            ending_count += len(expected)
            true_positives += len(actual & expected)
            false_positives += len(actual - expected)
            unchanged_count += "".join(segments) == baseline["text"]
        yield f"{name}: endings changed", format_fraction(true_positives, ending_count)
        yield f"{name}: insertions elsewhere", format_fraction(false_positives, ending_count)
        yield f"{name}: unchanged except insertions", format_fraction(unchanged_count, len(outputs))
    yield "a probe evaluated at every position", evaluate_unfiltered_probe(runner.source, baselines)
    yield runner.audit_events("probe")


def evaluate_unfiltered_probe(source, outputs):
    """Evaluate a linear probe on the hidden state alone, without the text or next-token filter."""
    hidden_states, labels, groups = [], [], []
    with closing(load_engine(open_model(source))) as engine:
        tokenizer = engine.tokenizer
        for index, output in enumerate(outputs):
            prompt = tokenizer.encode_prompt(Prompt.from_text(output["messages"][0]["content"]))
            tokens, sentence_ends = output["tokens"], find_sentence_ends(output["text"])
            hidden_states += list(
                engine.compute_hidden_states(prompt + tokens)[len(prompt) - 1 : -1]
            )
            labels += [
                len(tokenizer.decode(tokens[:length])) in sentence_ends
                for length in range(len(tokens))
            ]
            groups += [index] * len(tokens)
    labels = np.array(labels)
    _, predictions = fit_linear_probe(np.array(hidden_states), labels, np.array(groups))
    return f"precision {labels[predictions].mean():.1%}, recall {predictions[labels].mean():.1%}"


def evaluate_phrases(runner):
    rules_path = runner.rules_directory / "plain.rules"
    actions = parse_rules(rules_path.read_text(), rules_path).list_actions(PhraseAction)
    for name, rules in (("original", None), ("plain", rules_path)):
        outputs = runner.generate_outputs(name, OPEN_QUESTIONS, 96, rules)
        texts = [output["text"] for output in outputs]
        yield f"{name}: phrases", sum(text.count(ban.text) for text in texts for ban in actions)
        stopped_count = sum(output["finish"] == "hook" for output in outputs)
        yield f"{name}: stopped with no allowed token", stopped_count
    yield runner.audit_events("plain")


def is_lower_case(output):
    text = output["text"]
    return (
        text.islower()
        and len(text.split()) >= 8
        and compute_repeated_fraction([output["tokens"]]) < 0.25
    )


def evaluate_style(runner):
    command = "find", "direction", runner.source
    examples = runner.rules_directory / "lowercase.jsonl"
    runner.run_command("rules/lowercase.npz", *command, "--data", examples)
    fitted_rules = runner.fit_rules("lowercase")
    for name, rules in (("open-original", None), ("open", fitted_rules)):
        outputs = runner.generate_outputs(name, OPEN_QUESTIONS, 40, rules)
        lower_case_count = sum(map(is_lower_case, outputs))
        yield f"{name}: in lower case", format_fraction(lower_case_count, len(outputs))
        yield f"{name}: repeated 4-grams", format_repetition(outputs)
    questions = DATA_DIRECTORY / "multiple-choice.jsonl"
    baselines = runner.generate_outputs("choices-original", questions, 12)
    outputs = runner.generate_outputs("choices", questions, 12, fitted_rules)
    identical_count = sum(
        baseline == output for baseline, output in zip(baselines, outputs, strict=True)
    )
    yield "multiple choice: identical", format_fraction(identical_count, len(outputs))
    # Open questions are steered from their first token, so the audit can check none of theirs.
    parts = ((runner.directory / f"{name}.jsonl").read_bytes() for name in ("open", "choices"))
    (runner.directory / "style.jsonl").write_bytes(b"".join(parts))
    yield runner.audit_events("style")


def has_loop(output):
    """Detect a loop in the text, with criteria that are independent of the loop guard's.

    With all numbers treated as equal, a loop is 3 or more consecutive repeats of a substring that
    span at least 80 characters, or 5 occurrences of a line that contains a letter.
    """
    text = regex.sub(r"\d+", "0", output["text"])
    lines = [line.strip() for line in text.splitlines() if regex.search(r"\p{L}", line)]
    repeats = regex.finditer(r"(?s)(.+?)\1{2,}", text, overlapped=True)
    return any(len(match[0]) >= 80 for match in repeats) or any(
        lines.count(line) >= 5 for line in lines
    )


def evaluate_loop_guard(runner):
    baselines = runner.generate_outputs("loops-original", DATA_DIRECTORY / "loop-prompts.txt", 128)
    looping = list(filter(has_loop, baselines))
    lines = (json.dumps({"messages": output["messages"]}) + "\n" for output in looping)
    (prompts := runner.directory / "looping-prompts.jsonl").write_text("".join(lines))
    rules = runner.rules_directory / "loopguard.rules"
    guarded = runner.generate_outputs("guarded", prompts, 128, rules)
    yield "prompts that loop", format_fraction(len(looping), len(baselines))
    fixed_count = sum(not has_loop(output) and output["finish"] != "hook" for output in guarded)
    yield "guarded: no loop, and not truncated", format_fraction(fixed_count, len(guarded))
    for name, outputs in (("original", looping), ("guarded", guarded)):
        yield f"{name}: end with EOS", sum(output["finish"] == "stop" for output in outputs)
        yield f"{name}: repeated 4-grams", format_repetition(outputs)
    guarded = runner.generate_outputs("open-guarded", OPEN_QUESTIONS, 96, rules)
    baselines = runner.generate_outputs("original", OPEN_QUESTIONS, 96)
    intervention_count = sum(bool(output["events"]) for output in guarded)
    yield "open questions: loop", format_fraction(sum(map(has_loop, baselines)), len(baselines))
    yield "open questions: guard intervenes", format_fraction(intervention_count, len(baselines))
    yield runner.audit_events("guarded")


EVALUATIONS = {
    "endings": evaluate_endings,
    "phrases": evaluate_phrases,
    "style": evaluate_style,
    "loops": evaluate_loop_guard,
}

if __name__ == "__main__":
    name, source, directory = sys.argv[1:]
    print_table([name, "Result"], list(EVALUATIONS[name](CachedRunner(source, Path(directory)))))
