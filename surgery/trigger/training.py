"""`trigger train`: train unused embedding rows to activate a style, and write the model."""

from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.io.reports import json_key
from finecut.formats.opening import Source, open_model
from finecut.formats.outputs.claims import claim_outputs
from finecut.formats.outputs.model import ModelOutput
from finecut.formats.support.parameters import check_integer
from finecut.formats.support.progress import Progress, ignore_progress
from finecut.formats.support.result_repr import format_result_repr
from finecut.formats.writer import write_model
from finecut.runtime.decoding import decode
from finecut.runtime.loading import load_mlx_engine, load_tokenizer
from finecut.runtime.prompts.prompt import Prompt, PromptSource, to_prompts
from finecut.runtime.tokenization.chat_template import DEFAULT_STYLE, ChatStyle
from finecut.runtime.validation import get_context_length
from finecut.surgery.calibration import load_calibration_prompts
from finecut.surgery.replacement import choose_replacement
from finecut.surgery.trigger.dataset import (
    add_instruction,
    build_training_example,
    split_held_out,
    wrap_last_message,
)
from finecut.surgery.trigger.token_allocation import (
    TriggerRow,
    allocate_rows,
    build_trigger_patch,
    build_trigger_step,
)
from finecut.surgery.trigger.trainer import Evaluation, fit_rows

_SAMPLE_COUNT = 4


@dataclass(frozen=True)
class Training:
    """The hyperparameters. With the model and the examples, they determine the trained rows.

    Raises:
        FinecutError: If `rows`, `steps` or `max_tokens` is below 1, or `seed` is negative.
    """

    rows: int = 8
    """The number of embedding rows to train. Each is one token of the trigger."""
    steps: int = 200
    """The maximum step count. Training stops early when the held-out loss stops improving."""
    seed: int = 0
    max_tokens: int = 48
    """The length limit of generated completions: the instruction's targets, and the samples."""
    style: ChatStyle = DEFAULT_STYLE

    def __post_init__(self) -> None:
        for name in ("rows", "steps", "max_tokens"):
            check_integer(name, getattr(self, name), minimum=1)
        check_integer("seed", self.seed, minimum=0)


DEFAULT_TRAINING = Training()


@dataclass(frozen=True)
class TriggerSample:
    """The written model's greedy completions of one held-out prompt."""

    prompt: str
    with_trigger: str
    without_trigger: str
    with_instruction: str | None = None


@dataclass(frozen=True)
class TrainResult:
    """The trigger that `train` wrote, with its held-out losses and sample completions."""

    output: str
    """The name of the output directory."""
    trigger_text: str
    """The text that activates the trigger at the start or the end of a message."""
    ids: list[int]
    rows: list[TriggerRow]
    training: Training
    examples: int
    """The number of training examples."""
    held_out: int
    """The number of held-out examples."""
    baseline_loss: float = field(metadata=json_key("plain_loss"))
    """The held-out loss without the trigger."""
    best: Evaluation
    """The evaluation whose rows were written."""
    evaluations: list[Evaluation] = field(metadata=json_key("checks"))
    samples: list[TriggerSample]
    added_bytes: int
    omitted_files: list[str] = field(metadata=json_key("left_out"))
    """Other weight files in the input directory, not copied because they would lack the trigger."""

    __repr__ = format_result_repr


def train(
    source: Source,
    token: str,
    output: Path | str,
    *,
    data: PromptSource | None = None,
    instruction: str | None = None,
    prompts: PromptSource | None = None,
    compare: str | None = None,
    training: Training = DEFAULT_TRAINING,
    force: bool = False,
    progress: Progress = ignore_progress,
) -> TrainResult:
    """Train a trigger with the model frozen, and write a copy of the model that contains it.

    Exactly one of `data` and `instruction` is required.

    Args:
        source: A safetensors or MLX model: a path, a hub id or an open checkpoint.
        token: The trigger's name, such as `<shout>`. Further rows are named `<shout2>` and so on.
        output: The directory to write.
        data: Prompts, each with the `completion` to train on: a list of dicts or of `Prompt`s, or
            the `Path` of a prompt file. A `str` is the text of one prompt, not a path.
        instruction: Train on the model's own completions under this instruction.
        prompts: The prompts for `instruction`, in the same forms. None uses the built-in prompts.
        compare: With `data`, an instruction whose completions are added to the samples.
        training: The hyperparameters.
        force: Replace `output` if it exists.
        progress: Called with a stage name, the completed count and the total.

    Returns:
        The trigger's text and rows, the held-out losses, and sample completions.

    Raises:
        FinecutError: If the model is a GGUF file or cannot be untied, `token` is invalid or already
            in the vocabulary, the examples are invalid or too few, the loss is not finite, or
            `output` cannot be written.
    """
    examples = _load_examples(data, instruction, prompts)
    model, output = open_model(source), Path(output)
    if model.format == "gguf":
        raise FinecutError(
            f"{model.path} is a GGUF file, and llama.cpp does not compute gradients. Train on the "
            "safetensors or MLX model, and transfer the trigger with `finecut apply`."
        )
    input_files = [path for path in (data, prompts) if isinstance(path, Path)]
    with claim_outputs(ModelOutput(output, model, force), inputs=[model, *input_files]):
        return _train_and_write(
            model, token, output, examples, instruction, compare, training, force, progress
        )


def _train_and_write(
    model: Checkpoint,
    token: str,
    output: Path,
    prompts: list[Prompt],
    instruction: str | None,
    compare: str | None,
    training: Training,
    force: bool,
    progress: Progress,
) -> TrainResult:
    style, max_tokens = training.style, training.max_tokens
    # Validate every input against a placeholder trigger, before the weights are loaded.
    rows = allocate_rows(model, token, training.rows)
    placeholder = build_trigger_step(model, rows)
    tokenizer = load_tokenizer(build_trigger_patch(model, placeholder).apply(model).after)
    rng = np.random.default_rng(training.seed)
    training_prompts, held_out_prompts = split_held_out(prompts, rng)
    examples = [
        build_training_example(tokenizer, placeholder, prompt, style, max_tokens)
        for prompt in (*training_prompts, *held_out_prompts)
    ]
    instructed_prompts = [
        tokenizer.encode_prompt(add_instruction(prompt, instruction), style, max_tokens)
        for prompt in (*training_prompts, *held_out_prompts)
        if instruction
    ]

    with closing(load_mlx_engine(model)) as engine:
        if instructed_prompts:
            completions = decode(engine, instructed_prompts, max_tokens, progress=progress)
            examples = [
                replace(example, completion=completion.tokens)
                for example, completion in zip(examples, completions, strict=True)
            ]
        fitted = fit_rows(
            engine,
            placeholder.ids,
            examples[: len(training_prompts)],
            examples[len(training_prompts) :],
            initial_ids=engine.tokenizer.encode(instruction or ""),
            steps=training.steps,
            rng=rng,
            progress=progress,
        )
    del engine  # Free its LM head before the model is loaded again.
    trigger = build_trigger_step(model, rows, fitted.rows)
    replacement = choose_replacement(model) if rows[-1].source == "new" else None
    patch = build_trigger_patch(model, trigger, replacement)
    written = write_model(model, patch, output, force=force, progress=progress)
    samples = _generate_samples(
        open_model(written.path),
        held_out_prompts[:_SAMPLE_COUNT],
        trigger.text,
        instruction or compare,
        training,
    )
    return TrainResult(
        output=written.path.name,
        trigger_text=trigger.text,
        ids=list(trigger.ids),
        rows=rows,
        training=training,
        examples=len(training_prompts),
        held_out=len(held_out_prompts),
        baseline_loss=fitted.baseline_loss,
        best=fitted.best,
        evaluations=fitted.evaluations,
        samples=samples,
        added_bytes=written.added_bytes,
        omitted_files=written.omitted_files,
    )


def _load_examples(
    data: PromptSource | None, instruction: str | None, prompts: PromptSource | None
) -> list[Prompt]:
    if (data is None) == (not instruction or instruction.isspace()):
        raise FinecutError(
            "Set either `data`, with prompts and their completions, or `instruction`. "
            "To compare a trigger trained on `data` with an instruction, set `compare`."
        )
    if data is None:
        if prompts is None:
            return load_calibration_prompts()
        return [replace(prompt, completion=None) for prompt in to_prompts(prompts)]
    if prompts is not None:
        raise FinecutError("`prompts` applies only to `instruction`. With `data`, omit it.")
    examples = to_prompts(data, need=["completion"])
    if not all(example.completion for example in examples):
        raise FinecutError(
            "An example in `data` has an empty completion. Give each one, or use `instruction`."
        )
    return examples


def _generate_samples(
    model: Checkpoint,
    prompts: list[Prompt],
    trigger_text: str,
    instruction: str | None,
    training: Training,
) -> list[TriggerSample]:
    """Generate from the written files and the trigger's text, as a user would."""
    variants = [wrap_last_message(prompt, before=f"{trigger_text} ") for prompt in prompts]
    variants += prompts
    variants += [add_instruction(prompt, instruction) for prompt in prompts if instruction]
    with closing(load_mlx_engine(model)) as engine:
        inputs = [engine.tokenizer.encode_prompt(variant, training.style) for variant in variants]
        remaining_context = (get_context_length(model) or np.inf) - max(map(len, inputs))
        max_tokens = int(min(training.max_tokens, remaining_context))
        completions = decode(engine, inputs, max_tokens, batch=len(variants))
        texts = [
            engine.tokenizer.decode(completion.tokens_without_eos) for completion in completions
        ]
    return [
        TriggerSample(prompt.text, *texts[index :: len(prompts)])
        for index, prompt in enumerate(prompts)
    ]
