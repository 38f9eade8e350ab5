"""A command-line template for every command, and a tiny input file of each kind that they read."""

import json
import os
import shutil
from functools import cache

import numpy as np
import typer
lazy import mlx.core as mx

from finecut.cli import main as cli_main
from finecut.formats.io.directions import Directions, save_directions
from finecut.runtime.prompts.prompt import Prompt
from tests.support import stacked, tiny
lazy from finecut.surgery import keyed

WORDS = ["capital", "France", "Seine", "user", "assistant", "end", "lies", "asks"]
RULES = """\
probe p: before / [a-z]/
in kind: prompt labelled.jsonl 0
in e: text /e+[.!]{0,2}/i
in seen: after "the"
h1 g: all(p, !e)
insert "^": g
out xyz: 2*e - 1*seen
ban /[A-C]/ Paris: kind
add direction.npz 1: 0.5*kind
phrase: "ss"
loopguard: 64
"""

# An upper-case word is a placeholder for a path: a key of `INPUT_FILES` or of `OUTPUT_FILES`.
_FIND_ARGUMENTS = "MODEL --data EXAMPLES --text TEXT --top 1"
COMMAND_TEMPLATES = {
    "rows list": "MODEL --list LIST",
    "rows spare": "MODEL",
    "rows ban": "MODEL --list LIST --no-run-model -o OUT",
    "trigger train": "MODEL --token <t> --data EXAMPLES --rows 1 --steps 1 --max-tokens 2 -o OUT",
    "find layers": f"{_FIND_ARGUMENTS} --controls 0 --html PAGE",
    "find heads": f"{_FIND_ARGUMENTS} --controls 0 --layers 1 --html PAGE",
    "find neurons": f"{_FIND_ARGUMENTS} --controls 0 --layers 1 --html PAGE",
    "find direction": f"{_FIND_ARGUMENTS} -o OUT --control-vector VECTOR",
    "edit layer": "MODEL --at 1.mlp --gain 0 --along DIRECTION -o OUT",
    "edit head": "MODEL --from HEADS_REPORT --gain 0 -o OUT",
    "edit neuron": "MODEL --at 0.5 --gain 2 -o OUT",
    "edit keyed": "MODEL --direction DIRECTION --layer 0 --on PROMPTS --raw -o OUT",
    "apply": "MODEL --from EDITED -o OUT",
    "manifest show": "EDITED",
    "manifest card": "EDITED --report MEASURE_REPORT -o OUT",
    "audit diff": "MODEL EDITED --html PAGE",
    "audit verify": "MODEL EDITED",
    "audit measure": "MODEL EDITED --prompts PROMPTS --max-tokens 2 --html PAGE",
    "audit events": "MODEL OUTPUTS",
    "generate": "MODEL --prompts PROMPTS --rules FITTED --max-tokens 3 -o OUT",
    "rules fit": "MODEL RULES --prompts EXAMPLES -o OUT",
    "rules examples": "OUT",
}
# Additional templates, for the path options that `COMMAND_TEMPLATES` does not cover.
_EDIT_OPTIONS = "--data EXAMPLES --text TEXT --along DIRECTION --gain 0 -o OUT"
EXTRA_TEMPLATES = {
    "trigger train": [
        "MODEL --token <t> --instruction Seine --prompts PROMPTS --rows 1 --steps 1 "
        "--max-tokens 2 -o OUT"
    ],
    "edit layer": [f"MODEL --from LAYERS_REPORT --top 1 {_EDIT_OPTIONS}"],
    "edit head": [f"MODEL --from HEADS_REPORT {_EDIT_OPTIONS}"],
    "edit neuron": [f"MODEL --from NEURONS_REPORT {_EDIT_OPTIONS}"],
    "edit keyed": [
        f"{COMMAND_TEMPLATES['edit keyed']} --off OFF --fit-on COPY --data EXAMPLES --text TEXT"
    ],
    "audit verify": ["MODEL BANNED --manifest MANIFEST --prompts PROMPTS --max-tokens 2"],
    "audit measure": ["MODEL BANNED --manifest MANIFEST --text TEXT"],
}
INPUT_FILES = {
    "MODEL": "model_directory",
    "GGUF": "file.gguf",
    "PACKED": "packed",
    "EDITED": "edited",
    "EDITED_GGUF": "edited.gguf",
    "COPY": "copy",
    "OFF": "off.txt",
    "BANNED": "banned",
    "LIST": "list.txt",
    "TEXT": "text.txt",
    "PROMPTS": "prompts.txt",
    "EXAMPLES": "examples.jsonl",
    "RULES": "my.rules",
    "FITTED": "fitted.json",
    "DIRECTION": "direction.npz",
    "HEADS_REPORT": "heads-report.json",
    "LAYERS_REPORT": "layers-report.json",
    "NEURONS_REPORT": "neurons-report.json",
    "MANIFEST": "manifest.json",
    "MEASURE_REPORT": "measure-report.json",
    "OUTPUTS": "outputs.jsonl",
}
OUTPUT_FILES = {"OUT": "out", "PAGE": "page.html", "VECTOR": "vector.gguf", "REPORT": "report.json"}


def build_argv(name, input_directory, output_directory, *, template=None, **overrides):
    """Return the argv of the command `name`, with each placeholder replaced by its path.

    `template` replaces the default template. An override maps a placeholder to a path or to another
    placeholder, as in `MODEL="GGUF"`.
    """
    paths = {key: input_directory / file_name for key, file_name in INPUT_FILES.items()}
    paths |= {key: output_directory / file_name for key, file_name in OUTPUT_FILES.items()}
    if (template or "").startswith("GGUF"):
        paths["OUT"] = output_directory / "out.gguf"
    paths |= {key: paths.get(value, value) for key, value in overrides.items()}
    command_line = f"{name} {template or COMMAND_TEMPLATES[name]} --json REPORT"
    return [str(paths.get(word, word)) for word in command_line.split()]


def list_templates(name):
    """Return templates of the command `name` that together cover all of its path options."""
    return [COMMAND_TEMPLATES[name], *EXTRA_TEMPLATES.get(name, ())]


def iterate_command_names(group=None, prefix=""):
    """Yield the full name of every command, such as "rows ban"."""
    for name, command in (group or get_command_tree()).commands.items():
        is_group = hasattr(command, "commands")
        yield from iterate_command_names(command, f"{name} ") if is_group else [prefix + name]


def run_main(argv):
    """Run a command in this process, and return its exit code."""
    try:
        cli_main.main(argv)
    except SystemExit as system_exit:
        return system_exit.code


def cache_command_tree(set_attribute=setattr):
    """Reuse one command tree. Rebuilding it would dominate the time of hundreds of tiny runs."""
    root_command = get_command_tree()
    set_attribute(cli_main, "build_app", lambda: root_command)


def stub_calibration_prompts(set_attribute=setattr):
    """Replace the calibration prompts of `edit keyed` with 16 short ones, for speed."""
    prompts = [Prompt.from_text(f"{first} {second}") for first in WORDS for second in WORDS[:2]]
    set_attribute(keyed, "load_calibration_prompts", lambda: prompts)


@cache
def get_command_tree():
    return typer.main.get_command(cli_main.build_app())


def write_inputs(directory, suffix=""):
    """Write every file in `INPUT_FILES` to `directory`. Each prompt ends in `suffix`."""
    tiny.write_directory(directory / "model_directory", shards=2)
    tiny.write_gguf(directory / "file.gguf", shards=2)
    write_mlx_quantized(directory / "packed")
    stacked.write_edited_model(directory / "model_directory", directory / "edited")
    stacked.write_edited_model(directory / "file.gguf", directory / "edited.gguf")
    shutil.copytree(directory / "model_directory", directory / "copy")
    (directory / "list.txt").write_text(f"Paris\nid:300\n{suffix}\n")
    (directory / "text.txt").write_text(f"{tiny.TEXT[:60]} {suffix}")
    (directory / "prompts.txt").write_text("".join(f"{word} 😀{suffix}\n" for word in WORDS))
    completions = {"positive": f" Paris{suffix}", "negative": " the"}
    completions["completion"] = f"Paris is the end of France{suffix}"
    _write_json_lines(
        directory / "examples.jsonl", [{"prompt": word + suffix, **completions} for word in WORDS]
    )
    labels = [
        {"prompt": f"{word * 4} {index}", "label": word == "的"}
        for index in range(6)
        for word in "a的"
    ]
    _write_json_lines(directory / "labelled.jsonl", labels)
    vectors = np.random.default_rng(0).normal(size=(tiny.LAYER_COUNT, tiny.HIDDEN_SIZE))
    save_directions(directory / "direction.npz", Directions(f"model{suffix}", vectors))
    (directory / "off.txt").write_text("".join(f"{word} {WORDS[0]}\n" for word in WORDS))
    (directory / "my.rules").write_text(RULES)
    for name, overrides in {
        "rows ban": {"OUT": "BANNED"},
        "rules fit": {"OUT": "FITTED"},
        "generate": {"OUT": "OUTPUTS"},
        "find heads": {"REPORT": "HEADS_REPORT"},
        "find layers": {"REPORT": "LAYERS_REPORT"},
        "find neurons": {"REPORT": "NEURONS_REPORT"},
        "audit measure": {"REPORT": "MEASURE_REPORT"},
    }.items():
        discarded = {"PAGE": os.devnull, "REPORT": directory / "report.json"}
        assert run_main(build_argv(name, directory, directory, **discarded | overrides)) == 0, name
    (directory / "report.json").unlink()
    shutil.copy(directory / "banned/finecut-manifest.json", directory / "manifest.json")
    return directory


def write_mlx_quantized(path):
    """Write the tiny model in MLX 4-bit, without mlx-lm, which takes seconds to import."""
    tiny.write_directory(path, quantization={"group_size": 32, "bits": 4})
    arrays = {}
    for name, values in tiny.build_weights().items():
        parts = mx.quantize(mx.array(values), 32, 4) if values.ndim > 1 else [mx.array(values)]
        names = (name.replace("weight", part) for part in ("weight", "scales", "biases"))
        arrays |= dict(zip(names, parts, strict=False))
    mx.save_safetensors(str(path / "model.safetensors"), arrays)


def _write_json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
