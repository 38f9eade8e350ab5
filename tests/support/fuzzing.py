"""Run commands on corrupted inputs, with limits on CPU time and memory.

    python -m tests.support.fuzzing FIRST LAST [FILTER]

Each seed from FIRST to LAST is one deterministic case. FILTER selects the cases whose target file
has it in its path.
"""

import io
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

from tests.support import commands
from tests.support.mutations import (
    build_key_mutator,
    mutate_bytes,
    mutate_directions,
    mutate_gguf,
    mutate_json_file,
    mutate_json_lines,
    mutate_safetensors,
    mutate_text_file,
)

CPU_LIMIT_SECONDS, MEMORY_LIMIT_BYTES = 10, 1 << 30

# An entry is "command", with its default template, or "command: template".
_FILE_COMMANDS = ["rows ban", "rows spare", "edit neuron", "apply", "audit diff", "audit verify"]
_MODEL_COMMANDS = [*_FILE_COMMANDS, "generate: MODEL --prompt a --max-tokens 2"]
_AUDIT_COMMANDS = ["audit diff", "audit verify", "audit diff: EDITED MODEL", "manifest card"]
_MANIFEST_COMMANDS = ["audit verify", "audit diff", "apply", "manifest show", "manifest card"]
_MANIFEST_COMMANDS += ["audit verify: GGUF EDITED", "apply: GGUF --from EDITED -o OUT"]
_MANIFEST_COMMANDS += ["rows ban: EDITED --id 7 -o OUT", "audit measure"]
_GGUF_COMMANDS = ["rows ban: GGUF --list LIST --no-run-model -o OUT", "rows spare: GGUF"]
_GGUF_COMMANDS += ["edit head: GGUF --at 1.1 --gain 0 -o OUT", "apply: GGUF --from EDITED -o OUT"]
_GGUF_COMMANDS += ["audit diff: MODEL GGUF --html PAGE", "audit diff: GGUF MODEL"]
_GGUF_COMMANDS += ["audit verify: GGUF EDITED_GGUF"]
_GGUF_AUDIT_COMMANDS = ["audit verify: GGUF EDITED_GGUF", "audit verify: MODEL EDITED_GGUF"]
_GGUF_AUDIT_COMMANDS += ["audit diff: GGUF EDITED_GGUF --html PAGE", "manifest show: EDITED_GGUF"]
_mutate_config = build_key_mutator(
    *("quantization", "quantization_config", "text_config", "rope_scaling", "rope_parameters"),
    *("head_dim", "added_tokens_decoder", "bos_token", "suppress_tokens", "transformers_weights"),
)
_MLX_COMMANDS = ["rows ban: PACKED --id 7 -o OUT", "apply: PACKED --from EDITED -o OUT"]
_MLX_COMMANDS += ["audit diff: MODEL PACKED", "generate: PACKED --prompt a --max-tokens 2"]
_RULE_COMMANDS = ["rules fit", "generate: MODEL --prompt a --max-tokens 2 --rules RULES"]

# The input file to corrupt, its mutators, and the commands that read it.
TARGETS = [
    ("file-00001-of-00002.gguf", [mutate_gguf], _GGUF_COMMANDS),
    ("edited-00001-of-00002.gguf", [mutate_gguf], _GGUF_AUDIT_COMMANDS),
    ("model_directory/model-00001-of-00002.safetensors", [mutate_safetensors], _MODEL_COMMANDS),
    ("edited/model-00002-of-00002.safetensors", [mutate_safetensors], _AUDIT_COMMANDS),
    ("model_directory/model.safetensors.index.json", [mutate_json_file], _FILE_COMMANDS),
    ("model_directory/config.json", [mutate_json_file, _mutate_config], _MODEL_COMMANDS),
    ("edited/config.json", [mutate_json_file, _mutate_config], _AUDIT_COMMANDS),
    ("edited/generation_config.json", [mutate_json_file], _AUDIT_COMMANDS),
    ("model_directory/tokenizer.json", [mutate_json_file], _MODEL_COMMANDS),
    ("edited/tokenizer.json", [mutate_json_file], _AUDIT_COMMANDS),
    ("model_directory/tokenizer_config.json", [mutate_json_file, _mutate_config], _MODEL_COMMANDS),
    (
        "edited/finecut-manifest.json",
        [mutate_json_file, build_key_mutator("tensors")],
        _MANIFEST_COMMANDS,
    ),
    (
        "edited/finecut-manifest.json",
        [build_key_mutator("steps", "steps", "samples")],
        _MANIFEST_COMMANDS,
    ),
    ("packed/config.json", [build_key_mutator("quantization")], _MLX_COMMANDS),
    ("packed/model.safetensors", [mutate_safetensors], _MLX_COMMANDS),
    ("my.rules", [mutate_text_file], _RULE_COMMANDS),
    ("fitted.json", [mutate_json_file], ["generate"]),
    ("direction.npz", [mutate_directions], ["edit layer", *_RULE_COMMANDS]),
    ("outputs.jsonl", [mutate_json_lines], ["audit events"]),
    ("examples.jsonl", [mutate_json_lines, mutate_text_file], ["find layers", "rules fit"]),
    ("list.txt", [mutate_text_file], ["rows list"]),
    ("heads-report.json", [mutate_json_file], ["edit head"]),
    ("measure-report.json", [mutate_json_file], ["manifest card"]),
]


class CpuTimeout(BaseException):
    """Not an `Exception`, so that the command's error handling cannot catch it."""


def run_case(seed, input_directory, output_directory):
    """Return the command's exit code, and a description of the failure or None."""
    file_name, mutators, entries = TARGETS[seed % len(TARGETS)]
    rng, path = random.Random(seed), input_directory / file_name
    original = path.read_bytes()
    if rng.random() < 0.08:
        _replace_file(path, mutate_bytes(original, rng))
    else:
        _replace_file(path, rng.choice(mutators)(path, rng))
    if rng.random() < 0.25:
        with suppress(Exception):  # The file may no longer parse after the first mutation.
            _replace_file(path, rng.choice(mutators)(path, rng))
    command, _, template = rng.choice(entries).partition(": ")
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir()
    argv = commands.build_argv(command, input_directory, output_directory, template=template)
    stream = io.StringIO()
    signal.setitimer(signal.ITIMER_PROF, CPU_LIMIT_SECONDS)
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(stream):
            exit_code = commands.run_main(argv)
    except BaseException:
        exit_code = None
        stream.write(traceback.format_exc())
    signal.setitimer(signal.ITIMER_PROF, 0)
    _replace_file(path, original)
    stderr = stream.getvalue()
    if exit_code == 2:
        passed = stderr.startswith("error: ") and stderr.count("\n") == 1 and len(stderr) < 2000
        passed &= "ran out of memory" not in stderr and not any(output_directory.iterdir())
    else:
        passed = exit_code in (0, 1) and not stderr
    failure = f"case {seed}, {file_name}, {command} {template}:\n{stderr[-2500:]}"
    return exit_code, None if passed else failure


def _replace_file(path, content):
    path.unlink()  # The old file may still be memory-mapped.
    path.write_bytes(content)


def _raise_timeout(*_):
    raise CpuTimeout


def main(first_seed, last_seed, path_filter=""):
    signal.signal(signal.SIGPROF, _raise_timeout)
    warnings.simplefilter("always", RuntimeWarning)
    commands.cache_command_tree()
    exit_codes, failure_count = Counter(), 0
    with tempfile.TemporaryDirectory() as root:
        (input_directory := Path(root, "in")).mkdir()
        with redirect_stdout(io.StringIO()):
            commands.write_inputs(input_directory)
        if sys.platform == "linux":
            page_count = int(Path("/proc/self/statm").read_text().split()[0])
            limit = page_count * resource.getpagesize() + MEMORY_LIMIT_BYTES
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        for seed in range(int(first_seed), int(last_seed) + 1):
            if path_filter in TARGETS[seed % len(TARGETS)][0]:
                print(seed, end=" ", file=sys.stderr, flush=True)  # Identifies a case that crashes.
                exit_code, failure = run_case(seed, input_directory, Path(root, "out"))
                exit_codes[exit_code] += 1
                if failure:
                    failure_count += 1
                    print(failure.encode(errors="backslashreplace").decode(), flush=True)
    print(f"{failure_count} failures. Exit codes: {dict(exit_codes)}")
    return bool(failure_count)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
