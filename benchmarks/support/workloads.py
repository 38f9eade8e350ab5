"""A workload for every command, as a command line and as an API call, and its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from benchmarks.support import behaviours, qwen_shaped
from benchmarks.support.timing import remove_model
from finecut.audit.diff.comparison import diff
from finecut.audit.events.comparison import audit_events
from finecut.audit.measure.comparison import measure
from finecut.audit.verify.verification import verify
from finecut.formats.io.directions import load_directions, save_directions
from finecut.formats.manifest.explanation import explain_manifest
from finecut.formats.manifest.model_card import write_card
from finecut.recipes.examples import copy_examples
from finecut.recipes.fitting import fit_rules
from finecut.runtime.generation import Settings, generate
from finecut.runtime.prompts.prompt import read_prompts
from finecut.surgery.apply import apply
from finecut.surgery.ban import ban
from finecut.surgery.direction import find_direction
from finecut.surgery.edit import edit, parse_sites
from finecut.surgery.find.ranking import find
from finecut.surgery.keyed import edit_keyed
from finecut.surgery.selection.selectors import Selectors, select
from finecut.surgery.trigger.training import Training, train
from finecut.surgery.trigger.unused_tokens import list_unused_tokens

HAN, MAX_TOKENS, STEPS = Selectors(scripts=["Han"]), 16, 4


@dataclass(frozen=True)
class WeightInputs:
    """Inputs of the commands that only read and write files, built on first use."""

    work_directory: Path
    size: str

    @property
    def output(self):
        return self.work_directory / "out"

    @cached_property
    def model(self):
        return qwen_shaped.build_safetensors(self.work_directory, self.size)

    @cached_property
    def quantized(self):
        return qwen_shaped.build_q4_gguf(self.work_directory, self.size)

    @cached_property
    def banned(self):
        ban(self.model, HAN, path := self.work_directory / f"banned-{self.size}", force=True)
        return path

    def close(self):
        remove_model(self.work_directory / f"banned-{self.size}")


@dataclass(frozen=True)
class PromptInputs:
    """Inputs of the commands that run a model, built on first use."""

    work_directory: Path
    prompt_count: int

    output = WeightInputs.output

    @cached_property
    def model(self):
        return qwen_shaped.build_safetensors(self.work_directory, "0.1B")

    @cached_property
    def examples(self):
        return behaviours.save_examples(
            self.work_directory / "examples.jsonl",
            behaviours.build_list_examples()[: self.prompt_count],
        )

    @cached_property
    def trigger_examples(self):
        path = self.work_directory / "trigger-examples.jsonl"
        lines = (Path(__file__).parents[1] / "data/trigger-upper.jsonl").read_text().splitlines()
        path.write_text("\n".join(lines[: self.prompt_count]))
        return path

    @cached_property
    def directions(self):
        directions, _ = find_direction(self.model, read_prompts(self.examples), top=1)
        save_directions(path := self.work_directory / "directions.npz", directions)
        return path

    @cached_property
    def completions(self):
        result = generate(self.model, read_prompts(self.examples), Settings(MAX_TOKENS))
        (path := self.work_directory / "completions.jsonl").write_bytes(result.json_lines())
        return path

    @cached_property
    def rules(self):
        (path := self.work_directory / "word.rules").write_text(
            'probe end: after /[a-z]/\ninsert "!": end\n'
        )
        return path

    def close(self):
        pass


@dataclass(frozen=True)
class Workload:
    command_template: str
    """The command line. A name in braces is an attribute of the inputs."""
    call: Callable
    """The equivalent API call, as a function of the inputs."""
    label: str = ""


def _build_edit_workload(level, component):
    return Workload(
        f"edit {level} {{model}} --at {component} --gain 0.5 -o {{output}}",
        lambda inputs: edit(inputs.model, parse_sites(level, [component]), 0.5, inputs.output),
    )


def _build_find_workload(level):
    return Workload(
        f"find {level}s {{model}} --data {{examples}} --top 3",
        lambda inputs: find(inputs.model, level, read_prompts(inputs.examples), top=3),
    )


WEIGHT_WORKLOADS = [
    Workload("rows list {model} --script Han", lambda inputs: select(inputs.model, HAN)),
    Workload("rows spare {model}", lambda inputs: list_unused_tokens(inputs.model)),
    Workload(
        "rows ban {model} --script Han -o {output}",
        lambda inputs: ban(inputs.model, HAN, inputs.output),
    ),
    _build_edit_workload("layer", "3.mlp"),
    _build_edit_workload("head", "3.1"),
    _build_edit_workload("neuron", "3.1"),
    Workload(
        "apply {quantized} --from {banned} -o {output}",
        lambda inputs: apply(inputs.quantized, inputs.banned, inputs.output),
    ),
    Workload("manifest show {banned}", lambda inputs: explain_manifest(inputs.banned)),
    Workload(
        "manifest card {banned} -o {output}",
        lambda inputs: write_card(inputs.banned, output=inputs.output),
    ),
    Workload(
        "audit diff {model} {banned}", lambda inputs: diff(inputs.model, inputs.banned), "a ban"
    ),
    Workload(
        "audit diff {model} {quantized}",
        lambda inputs: diff(inputs.model, inputs.quantized),
        "Q4_K_M",
    ),
    Workload("audit verify {model} {banned}", lambda inputs: verify(inputs.model, inputs.banned)),
    Workload("rules examples {output}", lambda inputs: copy_examples(inputs.output)),
]
PROMPT_WORKLOADS = [
    Workload(
        f"generate {{model}} --prompts {{examples}} --max-tokens {MAX_TOKENS}",
        lambda inputs: generate(inputs.model, read_prompts(inputs.examples), Settings(MAX_TOKENS)),
    ),
    Workload(
        "audit events {model} {completions}",
        lambda inputs: audit_events(inputs.model, inputs.completions),
    ),
    Workload(
        f"audit measure {{model}} {{model}} --prompts {{examples}} --max-tokens {MAX_TOKENS}",
        lambda inputs: measure(
            inputs.model, inputs.model, on=read_prompts(inputs.examples), max_tokens=MAX_TOKENS
        ),
    ),
    Workload(
        f"rules fit {{model}} {{rules}} --prompts {{examples}} --max-tokens {MAX_TOKENS}"
        " -o {output}",
        lambda inputs: fit_rules(
            inputs.model,
            inputs.rules,
            read_prompts(inputs.examples),
            inputs.output,
            max_tokens=MAX_TOKENS,
        ),
    ),
    *map(_build_find_workload, ("layer", "head", "neuron")),
    Workload(
        "find direction {model} --data {examples} --top 1",
        lambda inputs: find_direction(inputs.model, read_prompts(inputs.examples), top=1),
    ),
    Workload(
        "edit keyed {model} --direction {directions} --layer 2 --on {examples} -o {output}",
        lambda inputs: edit_keyed(
            inputs.model,
            load_directions(inputs.directions),
            2,
            read_prompts(inputs.examples),
            1,
            inputs.output,
        ),
    ),
    Workload(
        f"trigger train {{model}} --token <up> --data {{trigger_examples}} --steps {STEPS}"
        " --max-tokens 4 -o {output}",
        lambda inputs: train(
            inputs.model,
            "<up>",
            inputs.output,
            data=inputs.trigger_examples,
            training=Training(steps=STEPS, max_tokens=4),
        ),
    ),
]
