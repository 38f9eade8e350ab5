"""Evaluate a written edit: its effect on the target behaviour, and its side effects."""

from collections.abc import Collection
from dataclasses import dataclass

from finecut.audit.measure import Text, measure
from finecut.formats.errors import FinecutError
from finecut.formats.opening import Source, open_model
from finecut.formats.support.progress import Progress, ignore_progress
from finecut.formats.support.result_repr import format_result_repr
from finecut.runtime.loading import check_runnable, load_tokenizer
from finecut.runtime.prompts.prompt import PromptSource, to_prompts
from finecut.runtime.tokenization.chat_template import DEFAULT_STYLE, ChatStyle
from finecut.surgery.find.contrastive_examples import tokenize_examples
from finecut.surgery.held_out import ScoreChange, score_change

_MIN_WORD_COUNT = 2


@dataclass(frozen=True)
class EditEvaluation:
    """The keys that `--data` adds to the report of an `edit` command."""

    score: ScoreChange
    """The behaviour's score before and after the edit."""
    positions: int
    """The number of token positions that `flip_rate` and `kl_mean` are computed over."""
    flip_rate: float
    """The fraction of those positions at which the top-1 token changed."""
    kl_mean: float
    """The mean KL divergence between the two models' next-token distributions, in nats."""

    __repr__ = format_result_repr


def evaluate_edit(
    original: Source,
    edited: Source,
    examples: PromptSource,
    *,
    text: str | None = None,
    seen: Collection[str] = (),
    style: ChatStyle = DEFAULT_STYLE,
    progress: Progress = ignore_progress,
) -> EditEvaluation:
    """Score a behaviour before and after an edit, and measure the edit's flip rate and mean KL.

    Args:
        original: The unedited model: a path, a hub id or an open checkpoint.
        edited: The edited model, in the same forms.
        examples: Prompts that each have a `positive` and a `negative` completion.
        text: The text to measure the flip rate and KL on. The default is the built-in prompts.
        seen: Digests of the examples that the edit was derived from, such as the `examples` of
            a `find` result. Those examples are not scored, unless no other example remains.
        style: How the chat template is applied.
        progress: Called with the stage name, the completed count and the total count.

    Returns:
        The score change, the flip rate and the mean KL divergence.

    Raises:
        FinecutError: If a model cannot be opened or run, an example lacks two different
            completions, or `text` is too short.
    """
    _validate_text(text)
    models = open_model(original), open_model(edited)
    score = score_change(*models, examples, seen=seen, style=style)
    measurement = measure(*models, on=Text(text) if text else None, style=style, progress=progress)
    return EditEvaluation(score, measurement.positions, measurement.flip_rate, measurement.kl_mean)


def validate_evaluation_inputs(
    original: Source,
    examples: PromptSource,
    *,
    text: str | None = None,
    style: ChatStyle = DEFAULT_STYLE,
) -> None:
    """Raise the FinecutError that `evaluate_edit` would raise for these arguments.

    This loads no weights and needs no edited model, so it can run before the edit is written.
    """
    model = open_model(original)
    check_runnable(model)
    tokenize_examples(load_tokenizer(model), to_prompts(examples), style)
    _validate_text(text)


def _validate_text(text: str | None) -> None:
    # Chinese and Japanese have no spaces between words.
    if text is not None and len(text.split()) < _MIN_WORD_COUNT and text.isascii():
        raise FinecutError(
            f"`text` must contain at least {_MIN_WORD_COUNT} words to measure a flip rate, "
            f"got {text!r}. Give a longer text."
        )
