"""Run the original and each received model on the same tokens, and compare their predictions."""

import tempfile
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from finecut.audit.measure.hidden_states import group_sequences, score_groups, store_hidden_states
from finecut.audit.measure.logits import SCORE_DTYPE, LogitSource, PositionScores
from finecut.audit.measure.metrics import ScoredSequences
from finecut.audit.measure.report import Limits, Measurement
from finecut.audit.measure.sequences import (
    add_greedy_completions,
    build_prompt_sequences,
    build_text_sequences,
)
from finecut.audit.measure.vocabulary import count_compared_tokens, list_banned_tokens
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.manifest.schema import Manifest, read_manifest
from finecut.formats.opening import Source, open_model
from finecut.formats.support.parameters import check_integer
from finecut.formats.support.progress import Progress, ignore_progress
from finecut.runtime.lm_head import build_non_finite_error
from finecut.runtime.loading import check_runnable, load_engine, load_tokenizer
from finecut.runtime.prompts.prompt import PromptSource, load_builtin_prompts, to_prompts
from finecut.runtime.ranks import SINGLE_PROCESS, Ranks
from finecut.runtime.tokenization.chat_template import DEFAULT_STYLE, ChatStyle
from finecut.runtime.validation import check_context_length

_NO_LIMITS = Limits()


@dataclass(frozen=True)
class Text:
    """A text for `measure` to split into windows and score at every position.

    Args:
        text: The text itself, not a path.
        context: The number of tokens in each window.
        score_from: The number of predictions to skip at the start of each window.

    Raises:
        FinecutError: If `context` is less than 2, or `score_from` is negative.
    """

    text: str
    context: int = 512
    score_from: int = 0

    def __post_init__(self) -> None:
        check_integer("context", self.context, minimum=2)
        check_integer("score_from", self.score_from, minimum=0)


def measure(
    original: Source,
    *received: Source,
    on: PromptSource | Text | None = None,
    max_tokens: int = 64,
    style: ChatStyle = DEFAULT_STYLE,
    manifest: Manifest | None = None,
    limits: Limits = _NO_LIMITS,
    progress: Progress = ignore_progress,
    ranks: Ranks = SINGLE_PROCESS,
) -> Measurement:
    """Measure the top-1 flips, KL divergence and perplexity of models against their original.

    The original runs once, and only one model is loaded at a time.

    Args:
        original: The reference model, as a path, a hub id or an open checkpoint.
        *received: One or more models to compare with it.
        on: A `Text`, or prompts: strings, dicts, `Prompt` objects or the `Path` of a prompt file.
            The default is the built-in prompts. Each prompt is scored on its completion, else on
            its correct choice, else on the original's greedy completion.
        max_tokens: The maximum length of a greedy completion.
        style: How the chat template is applied to the prompts.
        manifest: A manifest to use instead of each received model's own.
        limits: The thresholds above which the measurement fails.
        progress: The progress callback.
        ranks: The processes that share the work, from `join_ranks`.

    Returns:
        The metrics of each received model. A notebook displays them as the HTML report.

    Raises:
        FinecutError: If there is no received model or nothing to score, the vocabularies differ,
            an input exceeds a model's context length, or a model cannot be run or produces
            non-finite logits.
    """
    check_integer("max_tokens", max_tokens, minimum=1)
    if not received:
        raise FinecutError("No received model was given. Give at least one after the original.")
    original, received_models = open_model(original), [open_model(source) for source in received]
    all_models = [original, *received_models]
    manifests = [manifest or read_manifest(model) for model in received_models]
    token_counts = [
        count_compared_tokens(original, model, model_manifest)
        for model, model_manifest in zip(received_models, manifests, strict=True)
    ]
    for model in all_models:
        check_runnable(model)

    tokenizer, prompts = load_tokenizer(original), []
    if isinstance(on, Text):
        sequences = build_text_sequences(tokenizer, on.text, on.context, on.score_from)
    else:
        prompts = load_builtin_prompts("finecut.audit") if on is None else to_prompts(on)
        sequences = build_prompt_sequences(tokenizer, prompts, style, max_tokens)
    for model in all_models:
        for sequence in sequences:
            location = prompts[sequence.input_index].location if prompts else "A `context` window"
            new_token_count = max_tokens if sequence.is_greedy else 0
            check_context_length(model, location, len(sequence.tokens), new_token_count)
    ranks.check_same_inputs(
        all_models, inputs=sequences, options=max_tokens, manifests=token_counts
    )

    comparisons = []
    with tempfile.TemporaryFile(prefix="finecut-") as states_file:
        with closing(load_engine(original)) as engine:
            original_engine_name, original_head = engine.name, engine.head
            sequences = add_greedy_completions(engine, sequences, max_tokens, progress, ranks)
            groups = ranks.get_shard(group_sequences(sequences))
            store_hidden_states(engine, groups, states_file, progress)
        for model, model_manifest, (original_count, received_count) in zip(
            received_models, manifests, token_counts, strict=True
        ):
            with closing(load_engine(model)) as engine:
                logit_sources = (
                    LogitSource(original_head, original_count),
                    LogitSource(engine.head, received_count),
                )
                shard_scores = score_groups(engine, groups, states_file, logit_sources, progress)
            scores = np.concatenate(ranks.all_gather(shard_scores, _dump_scores, _load_scores))
            _check_finite_scores(scores, original, model)
            ban = list_banned_tokens(model_manifest)
            scored = ScoredSequences(sequences, scores, prompts, tokenizer, model.vocabulary, ban)
            comparison = scored.build_comparison(model.name, engine.name)
            notes = _describe_engine_mismatch(original_engine_name, engine.name)
            failures = limits.list_failures(comparison)
            comparisons.append(replace(comparison, notes=notes, failures=failures))
            del logit_sources, engine  # Free this LM head before the next model is loaded.
    return Measurement(
        passed=not any(comparison.failures for comparison in comparisons),
        original=original.name,
        engine=original_engine_name,
        unit="prompt" if prompts else "window",
        units=sum(sequence.in_metrics for sequence in sequences),
        positions=comparisons[0].positions,
        flip_rate=max(comparison.flip_rate for comparison in comparisons),
        kl_mean=max(comparison.kl_mean for comparison in comparisons),
        limits=limits,
        received=tuple(comparisons),
    )


def _dump_scores(scores: PositionScores) -> str:
    return scores.tobytes().hex()


def _load_scores(hex_text: str) -> PositionScores:
    return np.frombuffer(bytes.fromhex(hex_text), SCORE_DTYPE)


def _check_finite_scores(
    scores: PositionScores, original: Checkpoint, received: Checkpoint
) -> None:
    for key, model in (("original", original), ("received", received)):
        if not np.isfinite(scores[key]["top_probability"]).all():
            raise build_non_finite_error(model.name)


def _describe_engine_mismatch(original_engine: str, received_engine: str) -> tuple[str, ...]:
    if original_engine == received_engine:
        return ()
    return (
        f"The original ran on {original_engine} and this model on {received_engine}, so each "
        "metric includes numerical differences between the engines. To exclude them, give both "
        "models in the same format.",
    )
