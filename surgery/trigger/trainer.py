"""Fit a trigger's embedding rows to examples, with the model frozen."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from finecut.formats.errors import FinecutError
from finecut.formats.quantization.encoding import Floats
from finecut.formats.support.progress import Progress
from finecut.runtime.mlx.engine import MlxEngine
from finecut.surgery.find.contrastive_examples import find_common_prefix
from finecut.surgery.trigger.dataset import TrainingExample
from finecut.surgery.trigger.loss import TokenizedExample, TriggerLoss

_BATCH_SIZE = 8
_MAX_BATCH_TOKENS = 512
_EVALUATION_INTERVAL = 20
_EARLY_STOPPING_EVALUATIONS = 3
_MIN_IMPROVEMENT = 0.005
_LEARNING_RATE = 0.1
"""The RMS of the first updates, relative to that of the initial rows."""
_MOMENTUM = 0.8
_NOISE_SCALE = 0.08
"""The relative error of 4-bit rounding. This much noise makes the rows robust to quantization."""
_MAX_GRADIENT_HISTORY = 1024


@dataclass(frozen=True)
class Evaluation:
    step: int
    loss: float
    """The mean loss on the held-out examples."""


@dataclass(frozen=True)
class FittedRows:
    rows: Floats
    baseline_loss: float
    """The held-out loss without the trigger."""
    evaluations: list[Evaluation]
    best: Evaluation


def fit_rows(
    engine: MlxEngine,
    token_ids: Sequence[int],
    training: Sequence[TrainingExample],
    held_out: Sequence[TrainingExample],
    *,
    initial_ids: Sequence[int],
    steps: int,
    rng: np.random.Generator,
    progress: Progress,
) -> FittedRows:
    """Train the rows of `token_ids` for at most `steps`, with early stopping on `held_out`.

    The rows are initialized from real embeddings, which the model can already interpret: those of
    `initial_ids`, or if it is empty, those of the first completion tokens.
    """
    examples = [*training, *held_out]
    common_prefix = find_common_prefix(
        prompt
        for example in examples
        for prompt in (example.baseline_prompt[:-1], *example.triggered_prompts)
    )
    loss = TriggerLoss(engine, token_ids, common_prefix, _find_off_style_ids(engine, examples))

    def evaluate(batches: Sequence[list[TokenizedExample]], rows: Floats | None = None) -> float:
        losses = np.concatenate([loss(batch, rows) for batch in batches])
        _check_finite(losses, engine)
        return float(losses.mean())

    groups = _split_into_batches(sorted(held_out, key=len))
    held_out_batches = [
        _insert_trigger(group, index * _BATCH_SIZE) for index, group in enumerate(groups)
    ]
    baseline_loss = evaluate([_omit_trigger(group) for group in groups])

    completion_ids = [
        token_id
        for example in training
        for token_id in example.completion[:-1] or example.completion
    ]
    row_count = len(token_ids)
    rows = _initialize_rows(engine, row_count, initial_ids or completion_ids[:row_count], rng)
    optimizer = _WhitenedMomentum(float(_LEARNING_RATE * _compute_rms(rows).mean()))
    evaluations = [Evaluation(0, evaluate(held_out_batches, rows))]
    best, best_rows, averaged_rows = evaluations[0], rows, rows
    training_batches = _iterate_batches(training, rng)
    for step in range(1, steps + 1):
        batch = _insert_trigger(next(training_batches), int(rng.integers(1 << 16)))
        noise = rng.standard_normal((len(batch), *rows.shape), np.float32)
        gradients = loss.compute_gradients(batch, rows + _NOISE_SCALE * _compute_rms(rows) * noise)
        _check_finite(gradients, engine)
        rows = rows - (1 - (step - 1) / steps) * optimizer.compute_update(gradients)
        averaged_rows = averaged_rows + (rows - averaged_rows) / 4
        if step % _EVALUATION_INTERVAL == 0 or step == steps:
            evaluations.append(Evaluation(step, evaluate(held_out_batches, averaged_rows)))
            if evaluations[-1].loss < best.loss - _MIN_IMPROVEMENT:
                best, best_rows = evaluations[-1], averaged_rows
            elif step - best.step >= _EARLY_STOPPING_EVALUATIONS * _EVALUATION_INTERVAL:
                break
        progress("Training", step, steps)
    return FittedRows(best_rows, baseline_loss, evaluations, best)


class _WhitenedMomentum:
    """Momentum preconditioned by the recent gradients, which is cheap for so few parameters.

    Gradients are normalized per example and per row, so that one outlier cannot dominate an update.
    """

    def __init__(self, step_size: float) -> None:
        self._step_size = np.float32(step_size)
        self._momentum: Floats | float = 0.0
        self._history: list[Floats] = []

    def compute_update(self, gradients: Floats) -> Floats:
        """Return the update for `gradients` of shape `[examples, rows, hidden_size]`."""
        hidden_size = gradients.shape[-1]
        normalized = gradients / _compute_rms(gradients.reshape(len(gradients), -1))[..., None]
        self._momentum = momentum = _MOMENTUM * self._momentum + normalized.mean(axis=0)
        self._history += list(np.concatenate(normalized / _compute_rms(normalized)))
        del self._history[: -min(_MAX_GRADIENT_HISTORY, 2 * hidden_size)]
        history = np.array(self._history)
        # (HᵀH + ridge)⁻¹ by the Woodbury identity, so that the solve is independent of hidden_size.
        ridge = (hidden_size + len(history)) * np.eye(len(history), dtype=np.float32)
        gram = history @ history.T + ridge
        whitened = momentum - np.linalg.solve(gram, history @ momentum.T).T @ history
        update: Floats = self._step_size * whitened / _compute_rms(whitened)
        return update


def _compute_rms(rows: Floats) -> Floats:
    """Return the root mean square of each row, plus an epsilon that keeps it nonzero."""
    rms: Floats = np.sqrt(np.square(rows).mean(axis=-1, keepdims=True)) + np.float32(1e-20)
    return rms


def _initialize_rows(
    engine: MlxEngine, row_count: int, initial_ids: Sequence[int], rng: np.random.Generator
) -> Floats:
    """Average the embeddings of `initial_ids` in `row_count` chunks, scaled to the median RMS."""
    embedding = engine.model.tensors[engine.model.embedding or ""]

    def read_rows(token_ids: Sequence[int]) -> Floats:
        return np.concatenate([embedding.decode(token_id, token_id + 1) for token_id in token_ids])

    median_rms = np.median(_compute_rms(read_rows(rng.integers(embedding.rows, size=256).tolist())))
    repeated_ids = np.resize(initial_ids, max(row_count, len(initial_ids))).tolist()
    chunks = np.array_split(read_rows(repeated_ids), row_count)
    rows = np.stack([chunk.mean(axis=0) for chunk in chunks])
    return np.asarray(median_rms * rows / _compute_rms(rows), np.float32)


def _find_off_style_ids(engine: MlxEngine, examples: Sequence[TrainingExample]) -> list[int]:
    """Return the tokens with a byte that no completion has, such as lowercase in all-caps data."""
    get_token_bytes, eos_token_ids = (
        engine.tokenizer.get_token_bytes,
        engine.tokenizer.eos_token_ids,
    )
    used_ids = {token_id for example in examples for token_id in example.completion} - eos_token_ids
    used_bytes = bytes(set(b"".join(map(get_token_bytes, used_ids))))
    return [
        token_id
        for token_id in set(range(engine.head.size)) - eos_token_ids
        if get_token_bytes(token_id).translate(None, used_bytes)
    ]


def _insert_trigger(batch: Sequence[TrainingExample], first_variant: int) -> list[TokenizedExample]:
    """Use consecutive variants, which alternate between the start and the end of the message."""
    return [
        TokenizedExample(example.get_triggered_prompt(variant_index), example.completion)
        for variant_index, example in enumerate(batch, first_variant)
    ]


def _omit_trigger(batch: Sequence[TrainingExample]) -> list[TokenizedExample]:
    return [TokenizedExample(example.baseline_prompt, example.completion) for example in batch]


def _iterate_batches(
    examples: Sequence[TrainingExample], rng: np.random.Generator
) -> Iterator[list[TrainingExample]]:
    """Yield shuffled batches forever, bucketed by length: padding costs as much as real tokens."""
    while True:
        by_length = sorted(examples, key=lambda example: len(example) * rng.uniform(1, 1.1))
        batches = _split_into_batches(by_length)
        yield from (batches[index] for index in rng.permutation(len(batches)))


def _split_into_batches(examples: Sequence[TrainingExample]) -> list[list[TrainingExample]]:
    batches: list[list[TrainingExample]] = []
    for example in examples:
        if batches and len(batches[-1]) < min(_BATCH_SIZE, _MAX_BATCH_TOKENS // len(example)):
            batches[-1].append(example)
        else:
            batches.append([example])
    return batches


def _check_finite(values: Floats, engine: MlxEngine) -> None:
    if not np.isfinite(values).all():
        raise FinecutError(
            f"The loss of {engine.model.name} is not finite: its weights are corrupt, or its "
            "activations overflow. Download the model again, or use a wider dtype."
        )
