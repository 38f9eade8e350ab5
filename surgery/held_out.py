"""Evaluate a written edit: a behaviour's score before and after it, on held-out examples."""

from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass

from finecut.formats.opening import Source, open_model
from finecut.formats.support.parameters import to_list
from finecut.formats.support.result_repr import format_result_repr
from finecut.runtime.loading import load_engine, load_tokenizer
from finecut.runtime.prompts.prompt import PromptSource, to_prompts
from finecut.runtime.tokenization.chat_template import DEFAULT_STYLE, ChatStyle
from finecut.surgery.find.contrastive_examples import (
    Estimate,
    hash_example,
    score_examples,
    tokenize_examples,
)


@dataclass(frozen=True)
class ScoreChange:
    examples: int
    """The number of examples that were scored."""
    seen: int
    """The number of examples that the edit was computed from. Excluded, unless all were."""
    held_out: bool
    """Whether the scored examples are disjoint from those that the edit was computed from."""
    before: Estimate
    after: Estimate
    change: Estimate
    preferred_before: float
    """The fraction of examples whose positive completion is more likely than the negative."""
    preferred_after: float

    __repr__ = format_result_repr


def score_change(
    original: Source,
    edited: Source,
    examples: PromptSource,
    *,
    seen: Collection[str] = (),
    style: ChatStyle = DEFAULT_STYLE,
) -> ScoreChange:
    """Score examples on two models, loading one at a time.

    An example's score is log p(positive) - log p(negative).

    Args:
        original: The model before the edit. Its tokenizer is used for both models.
        edited: The model after the edit.
        examples: Prompts, each with a `positive` and a `negative` completion: a list of dicts or
            of `Prompt`s, or the `Path` of a prompt file.
        seen: Digests of the prompts that the edit was computed from, such as `FindResult.examples`.
            These examples are excluded, unless no other remains.
        style: How the chat template is applied to the prompts.

    Returns:
        The mean score before and after the edit, and the paired difference.

    Raises:
        FinecutError: If the examples are empty or invalid, or a model cannot be run or produces
            non-finite values.
    """
    models = open_model(original), open_model(edited)
    prompts, seen_digests = to_prompts(examples), set(to_list(seen))
    held_out = [prompt for prompt in prompts if hash_example(prompt) not in seen_digests]
    tokenized = tokenize_examples(load_tokenizer(models[0]), held_out or prompts, style)
    scores = []
    for model in models:
        with closing(load_engine(model)) as engine:
            scores.append(score_examples(engine, tokenized))
        del engine  # Free its LM head too before the next model loads.
    before, after = scores
    return ScoreChange(
        examples=len(tokenized),
        seen=len(prompts) - len(held_out),
        held_out=bool(held_out),
        before=Estimate.from_samples(before),
        after=Estimate.from_samples(after),
        change=Estimate.from_samples(after - before),
        preferred_before=float((before > 0).mean()),
        preferred_after=float((after > 0).mean()),
    )
