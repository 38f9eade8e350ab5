"""`rules fit`: fit a linear probe for each probe and prompt condition of a rule file."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from finecut.formats.errors import FinecutError
from finecut.formats.io.reports import json_key
from finecut.formats.opening import Source, open_model
from finecut.formats.outputs.claims import claim_outputs
from finecut.formats.outputs.file import FITTED_RULES, FileOutput
from finecut.formats.quantization.encoding import Floats
from finecut.formats.support.formatting import pluralize
from finecut.formats.support.parameters import check_integer
from finecut.formats.support.progress import Progress, ignore_progress
from finecut.formats.support.result_repr import format_result_repr
from finecut.recipes.fitted import ModelBinding, RuleNet, dump_fitted_file, hash_weights, load_rules
from finecut.recipes.labelling import label_completion
from finecut.recipes.program import Program
from finecut.recipes.ridge import FOLD_COUNT, LinearProbe, fit_linear_probe
from finecut.recipes.rules import PromptCondition, Rules
from finecut.recipes.text_signals import ends_with_thinking_tag, list_active_probes
from finecut.runtime.decoding import Hook, decode
from finecut.runtime.engine import Engine
from finecut.runtime.loading import load_engine, load_tokenizer
from finecut.runtime.prompts.prompt import Prompt, PromptSource, read_prompts, to_prompts
from finecut.runtime.tokenization.chat_template import DEFAULT_STYLE, ChatStyle


@dataclass(frozen=True)
class FittedInput:
    """A probe or prompt condition, with its cross-validated precision and recall."""

    name: str
    line: int
    positives: int
    negatives: int
    """For a probe, this counts only positions that the text and next token do not exclude."""
    precision: float
    recall: float


@dataclass(frozen=True)
class FitResult:
    """The result of `fit_rules`."""

    model: str
    completion_count: int = field(metadata=json_key("answers"))
    inputs: tuple[FittedInput, ...]

    __repr__ = format_result_repr


class _ProbeExample(NamedTuple):
    hidden_state: Floats
    label: bool
    prompt_index: int


def fit_rules(
    source: Source,
    rules: RuleNet | Path | str,
    prompts: PromptSource,
    output: Path | str,
    *,
    max_tokens: int = 128,
    style: ChatStyle = DEFAULT_STYLE,
    progress: Progress = ignore_progress,
) -> FitResult:
    """Fit the probes and prompt conditions of a rule file, and write a fitted file.

    Args:
        source: The model, as a path, a hub id or an open checkpoint.
        rules: The path of a rule file, or the result of `load_rules`.
        prompts: Strings, dicts, `Prompt` objects or the `Path` of a prompt file. Probes are fitted
            on each prompt's completion, or on the model's greedy completion if it has none.
            Ignored if the rules have no probe.
        output: The path of the fitted file.
        max_tokens: The maximum length of a greedy completion.
        style: How the chat template is applied to the prompts.
        progress: The progress callback.

    Returns:
        The example counts and the cross-validated precision and recall of each fitted input.

    Raises:
        FinecutError: If the rules are invalid, already fitted or incompatible with the model, an
            input has too few examples, or `output` would overwrite an input or an unrelated file.
    """
    check_integer("max_tokens", max_tokens, minimum=1)
    net = rules if isinstance(rules, RuleNet) else load_rules(Path(rules))
    fitted_file = FileOutput(output, FITTED_RULES)
    if net.binding:
        raise FinecutError(f"{net.rules.path} is already fitted. Give the original rule file.")
    probe_prompts = to_prompts(prompts) if net.rules.probes else []
    if net.rules.probes and len(probe_prompts) < FOLD_COUNT:
        raise FinecutError(
            f"The probes of {net.rules.path} are fitted on completions, so `prompts` must contain "
            f"at least {FOLD_COUNT} prompts, got {len(probe_prompts)}. About 200 is typical."
        )
    labelled_prompts = {
        name: _read_labelled_prompts(net.rules, condition)
        for name, condition in net.rules.conditions.items()
    }
    model = open_model(source)
    with claim_outputs(fitted_file, inputs=[model, *net.inputs]):
        program = Program(net, load_tokenizer(model))
        for prompt in probe_prompts:  # Check the context length before the weights are loaded.
            program.tokenizer.encode_prompt(prompt, style, 0 if prompt.completion else max_tokens)
        with closing(load_engine(model)) as engine:
            examples = {
                name: _collect_condition_examples(
                    engine, labelled_prompts[name], condition.layer, style, progress
                )
                for name, condition in net.rules.conditions.items()
            }
            examples |= _collect_probe_examples(
                engine, program, probe_prompts, max_tokens, style, progress
            )
        fits = {name: _fit_input(net.rules, name, examples[name]) for name in examples}
        linear_probes = {name: probe for name, (probe, _) in fits.items()}
        binding = ModelBinding(model=model.name, weights=hash_weights(model), style=style)
        fitted_file.write(dump_fitted_file(net, linear_probes, binding))
    return FitResult(model.name, len(probe_prompts), tuple(metrics for _, metrics in fits.values()))


def _read_labelled_prompts(rules: Rules, condition: PromptCondition) -> list[Prompt]:
    try:
        prompts = read_prompts(condition.examples)
    except FinecutError as error:
        raise rules.build_error(condition.line, error) from None
    if unlabelled := next((prompt for prompt in prompts if prompt.label is None), None):
        raise FinecutError(
            f'{unlabelled.location} has no valid "label". '
            'Give each record a "label" of true or false.'
        )
    for label in (True, False):
        if (count := sum(prompt.label == label for prompt in prompts)) < FOLD_COUNT:
            raise rules.build_error(
                condition.line,
                f"{condition.examples} has {pluralize(count, 'prompt')} labelled "
                f"{str(label).lower()}. Give at least {FOLD_COUNT} of each label.",
            )
    return prompts


def _collect_condition_examples(
    engine: Engine, prompts: Sequence[Prompt], layer: int, style: ChatStyle, progress: Progress
) -> list[_ProbeExample]:
    """Return the output of `layer` at the last token of each prompt, with the prompt's label."""
    inputs = [engine.tokenizer.encode_prompt(prompt, style) for prompt in prompts]
    captured: list[Floats] = []
    examples = []
    with engine.open_batch(1, max(map(len, inputs))) as batch:
        for index, (prompt, prompt_ids) in enumerate(zip(prompts, inputs, strict=True)):
            batch.start(0, prompt_ids, {layer: lambda rows, _: captured.append(rows[-1].copy())})
            examples.append(_ProbeExample(captured[-1], bool(prompt.label), index))
            progress("Running labelled prompts", index + 1, len(prompts))
    return examples


def _collect_probe_examples(
    engine: Engine,
    program: Program,
    prompts: Sequence[Prompt],
    max_tokens: int,
    style: ChatStyle,
    progress: Progress,
) -> dict[str, list[_ProbeExample]]:
    """Return the labelled final hidden states of the completions, by probe name."""
    tokenizer = engine.tokenizer
    inputs = [
        tokenizer.encode_prompt(prompt, style) for prompt in prompts if prompt.completion is None
    ]
    hooks = [_HiddenStateRecorder(program) for _ in inputs]
    completions = decode(engine, inputs, max_tokens, hooks=hooks, progress=progress)
    generated = zip(completions, hooks, strict=True)
    examples: dict[str, list[_ProbeExample]] = {name: [] for name in program.rules.probes}
    for index, prompt in enumerate(prompts):
        if prompt.completion is None:
            completion, hook = next(generated)
            token_ids = list(completion.tokens_without_eos)
            has_eos, hidden_states = completion.finish == "stop", hook.hidden_states
        else:
            token_ids = tokenizer.encode_completion(prompt, prompt.completion, style)
            has_eos, hidden_states = True, {}
        starts_in_thinking = ends_with_thinking_tag(tokenizer.render(prompt, style))
        labelled = label_completion(program, token_ids, has_eos, starts_in_thinking)
        # The recorded states are stale if the text of an `out` rule was inserted.
        is_recorded = hidden_states and labelled.tokens == token_ids[: len(labelled.tokens)]
        if labelled.labels and not is_recorded:
            prompt_ids = tokenizer.encode_prompt(prompt, style)
            all_states = engine.compute_hidden_states(prompt_ids + labelled.tokens)
            hidden_states = dict(enumerate(all_states[len(prompt_ids) - 1 :]))
        for name, position, label in labelled.labels:
            examples[name].append(_ProbeExample(hidden_states[position].copy(), label, index))
        progress("Labelling completions", index + 1, len(prompts))
    return examples


class _HiddenStateRecorder(Hook):
    """Records the hidden state wherever a probe is active, which avoids a second forward pass."""

    def __init__(self, program: Program) -> None:
        self.hidden_states: dict[int, Floats] = {}
        self._program = program
        self._text = bytearray()

    def before(self, tokens: Sequence[int], hidden: Floats, logits: Floats) -> None:
        piece = self._program.get_piece(int(logits.argmax()))
        if list_active_probes(self._program.rules, self._text, piece):
            self.hidden_states[len(tokens)] = hidden.copy()
        self._text += piece or b""


def _fit_input(
    rules: Rules, name: str, examples: list[_ProbeExample]
) -> tuple[LinearProbe, FittedInput]:
    line = (rules.probes.get(name) or rules.conditions[name]).line
    match_count = len({example.prompt_index for example in examples if example.label})
    if match_count < FOLD_COUNT:
        raise rules.build_error(
            line,
            f"the patterns of '{name}' match at a token boundary in "
            f"{pluralize(match_count, 'completion')}, and a probe needs at least {FOLD_COUNT}. "
            "Check the patterns, or give prompts whose completions contain such text.",
        )
    hidden_states, labels, groups = map(np.array, zip(*examples, strict=True))
    probe, predictions = fit_linear_probe(hidden_states, labels, groups)
    true_positive_count, positive_count = int((predictions & labels).sum()), int(labels.sum())
    return probe, FittedInput(
        name,
        line,
        positives=positive_count,
        negatives=len(labels) - positive_count,
        precision=true_positive_count / max(int(predictions.sum()), 1),
        recall=true_positive_count / positive_count,
    )
