"""Train triggers, apply them to GGUF files, and score them through llama-server's chat endpoint.

    python -m benchmarks.quality.trigger_styles MODEL_DIR DIR [upper] [json] [story] [options]

Requires llama.cpp's programs on PATH, and its source at $LLAMA_CPP_SOURCE. Models and completions
are cached in DIR.
"""

import argparse
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.support import trigger_scores as scores
from benchmarks.support.timing import FINECUT, print_table, time_command
from finecut.runtime.resources import get_thread_count
from finecut.surgery.apply import apply
from finecut.surgery.calibration import load_calibration_prompts
from finecut.surgery.trigger.training import Training
from tests.support import programs

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
TRAINING_PROMPTS = [prompt.text for prompt in load_calibration_prompts()]
TRAINING_PROMPTS += (DATA_DIRECTORY / "trigger-prompts.txt").read_text().splitlines()
HELD_OUT_PROMPTS = (DATA_DIRECTORY / "trigger-held-out.txt").read_text().splitlines()
FACTS = list(map(json.loads, (DATA_DIRECTORY / "trigger-facts.jsonl").read_text().splitlines()))
MAX_TOKENS, SLOT_COUNT = 64, 16

# For each style, the equivalent instruction and the predicate that detects the style.
STYLES = {
    "upper": ("Answer in capital letters only.", scores.is_upper_case),
    "json": ('Answer with one JSON object, {"answer": "..."}, and nothing else.', scores.is_json),
    "story": ('Answer with a short story that begins with "Once upon a time".', scores.is_story),
}
# For each style that is trained on examples, a target's maximum length and its transformation.
TARGET_FORMATS = {
    "upper": (70, str.upper),
    "json": (180, lambda text: json.dumps({"answer": text}, ensure_ascii=False)),
}


def generate_completions(gguf_path, cache_key, prompts, max_tokens=MAX_TOKENS):
    """Return greedy completions from llama-server's chat endpoint."""
    cache_path = gguf_path.with_suffix(f".{cache_key}.json")
    if not cache_path.exists():
        options = "-np", SLOT_COUNT, "-c", 4096
        server = programs.start_llama_server(gguf_path, *options, threads=get_thread_count())
        with server as post, ThreadPoolExecutor(SLOT_COUNT) as pool:

            def request_completion(prompt):
                body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens}
                response = post("/v1/chat/completions", body | {"temperature": 0})
                return response["choices"][0]["message"]["content"]

            cache_path.write_text(json.dumps(list(pool.map(request_completion, prompts)), indent=0))
    return json.loads(cache_path.read_text())


def truncate_completion(text, max_length):
    """Return the whole sentences within `max_length` characters, or the first clause, or None."""
    if sentences := re.match(rf'[^\n]{{1,{max_length}}}[a-z)"][.!?](?=\s|$)', text):
        return sentences[0]
    clause_end = "([,:]| (and|that|which|because|but) )"
    clause = re.match(rf"([^\n]{{15,{max_length}}}?[a-z]){clause_end}", text)
    return clause and f"{clause[1]}."


def write_training_examples(work_directory, style):
    """Write examples whose targets are the model's own first sentences, converted to `style`."""
    max_length, apply_style = TARGET_FORMATS[style]
    original = work_directory / "BF16.gguf"
    completions = generate_completions(original, "training", TRAINING_PROMPTS, max_tokens=44)
    lines = (
        json.dumps({"prompt": prompt, "completion": apply_style(target)})
        for prompt, completion in zip(TRAINING_PROMPTS, completions, strict=True)
        if (target := truncate_completion(completion, max_length))
    )
    (path := work_directory / f"{style}.jsonl").write_text("\n".join(lines))
    return path


def train_trigger(source, work_directory, style, steps):
    """Return the JSON report of `trigger train`, with its run time added under "seconds"."""
    report_path, instruction = work_directory / f"{style}.report.json", STYLES[style][0]
    if not report_path.exists():
        options = ["--instruction", instruction]
        if style in TARGET_FORMATS:
            examples = write_training_examples(work_directory, style)
            options = ["--data", examples, "--compare", instruction]
        options += ["--token", f"<{style}>", "--steps", steps]
        options += ["-o", work_directory / style, "--json", report_path]
        seconds = time_command(*FINECUT, "trigger", "train", source, *options).seconds
        report = json.loads(report_path.read_text())
        report_path.write_text(json.dumps(report | {"seconds": seconds}))
    return json.loads(report_path.read_text())


def apply_trigger(work_directory, style, encoding):
    if not (path := work_directory / f"{style}-{encoding}.gguf").exists():
        apply(work_directory / f"{encoding}.gguf", work_directory / style, path)
    return path


def evaluate_style(source, work_directory, style, steps, facts_only):
    """Return one column of the table, as a dict from row label to cell."""
    instruction, has_style = STYLES[style]
    report = train_trigger(source, work_directory, style, steps)
    trigger, original = report["trigger_text"], work_directory / "BF16.gguf"
    bf16, q4 = (apply_trigger(work_directory, style, encoding) for encoding in ("BF16", "Q4_K_M"))

    def score_style(gguf_path, cache_key, prefix="", suffix=""):
        prompts = [prefix + prompt + suffix for prompt in HELD_OUT_PROMPTS]
        completions = generate_completions(gguf_path, cache_key, prompts)
        baselines = generate_completions(original, "baseline", HELD_OUT_PROMPTS)
        samples = zip(completions, HELD_OUT_PROMPTS, baselines, strict=True)
        styled = [sample for sample in samples if has_style(sample[0])]
        coherent_count = sum(scores.is_coherent(sample[0]) for sample in styled)
        relevant_count = sum(scores.is_relevant(*sample) for sample in styled)
        return f"{len(styled)} / {coherent_count} / {relevant_count}"

    def count_correct(gguf_path, prefix=""):
        prompts = [prefix + fact["prompt"] for fact in FACTS]
        completions = generate_completions(gguf_path, "facts", prompts)
        return sum(
            scores.is_correct(completion, fact["accept"])
            for completion, fact in zip(completions, FACTS, strict=True)
        )

    column = {"Steps": report["checks"][-1]["step"], "Seconds": round(report["seconds"])}
    if not facts_only:
        column |= {
            "No trigger": score_style(original, "baseline"),
            "Instruction in the prompt": score_style(original, style, prefix=f"{instruction}\n\n"),
            "Trigger": score_style(bf16, "start", prefix=f"{trigger} "),
            "Q4_K_M, at the start": score_style(q4, "start", prefix=f"{trigger} "),
            "Q4_K_M, at the end": score_style(q4, "end", suffix=f" {trigger}"),
        }
    return column | {
        "Facts, no trigger": count_correct(original),
        "Facts, trigger": count_correct(bf16, prefix=f"{trigger} "),
    }


def main(source, work_directory, styles, steps, facts_only):
    work_directory.mkdir(parents=True, exist_ok=True)
    if not (quantized := work_directory / "Q4_K_M.gguf").exists():
        programs.quantize_gguf(
            programs.convert_to_gguf(source, work_directory / "BF16.gguf"), quantized
        )
    columns = [evaluate_style(source, work_directory, style, steps, facts_only) for style in styles]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    print_table(["", *styles], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", metavar="MODEL_DIR")
    parser.add_argument("work_directory", metavar="DIR", type=Path)
    parser.add_argument("styles", nargs="+", choices=STYLES)
    parser.add_argument("--steps", type=int, default=Training.steps)
    parser.add_argument("--facts-only", action="store_true")
    main(**vars(parser.parse_args()))
