"""Contrastive examples define a behaviour. Their score is log p(positive) - log p(negative)."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from finecut.formats.errors import FinecutError
from finecut.formats.manifest.digests import hash_bytes
from finecut.runtime.engine import Engine
from finecut.runtime.lm_head import build_non_finite_error, log_softmax
from finecut.runtime.prompts.prompt import Prompt
from finecut.runtime.tokenization.chat_template import ChatStyle
from finecut.runtime.tokenization.tokenizer import Tokenizer

Tokens = tuple[int, ...]

MAX_BATCH_TOKENS = 1024
MAX_BATCH_POSITIONS = 256
"""The number of positions whose logits are in memory at once. Each has the vocabulary's size."""


@dataclass(frozen=True)
class ContrastiveExample:
    prompt: Tokens
    positive: Tokens
    negative: Tokens

    @property
    def completions(self) -> tuple[Tokens, Tokens]:
        return self.positive, self.negative


@dataclass(frozen=True)
class Estimate:
    mean: float
    standard_error: float | None
    """Across the examples. None if there is only one."""

    @classmethod
    def from_samples(cls, values: np.ndarray) -> Estimate:
        error = float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else None
        return cls(float(values.mean()), error)

    def describe(self) -> str:
        """Return text such as `+1.20 ± 0.05`."""
        error = "" if self.standard_error is None else f" ± {self.standard_error:.2f}"
        return f"{self.mean:+z.2f}{error}"


def tokenize_examples(
    tokenizer: Tokenizer, prompts: Sequence[Prompt], style: ChatStyle
) -> list[ContrastiveExample]:
    if not prompts:
        raise FinecutError("examples is empty. Give at least one example of the behaviour.")
    examples = []
    for prompt in prompts:
        positive, negative = (
            tuple(tokenizer.encode_completion(prompt, text, style)) if text else ()
            for text in (prompt.positive, prompt.negative)
        )
        if not positive or not negative or positive == negative:
            raise FinecutError(
                f'{prompt.location} needs a "positive" and a "negative" that differ. '
                "Give one completion that shows the behaviour, and one that does not."
            )
        prompt_ids = tuple(tokenizer.encode_prompt(prompt, style))
        examples.append(ContrastiveExample(prompt_ids, positive, negative))
    return examples


def hash_example(prompt: Prompt) -> str:
    """Return a digest of the messages, by which a later evaluation excludes a search's examples."""
    messages = [(message.role, message.content) for message in prompt.messages]
    return hash_bytes(repr(messages).encode())[:12]


def find_common_prefix(sequences: Iterable[Sequence[int]]) -> Tokens:
    """Return the tokens that all sequences begin with, such as a system prompt."""
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))
    return tuple(column[0] for column in columns)


def list_completion_pairs(examples: Iterable[ContrastiveExample]) -> list[tuple[Tokens, Tokens]]:
    """Return `(prompt, positive)` and then `(prompt, negative)` for each example."""
    return [(example.prompt, tokens) for example in examples for tokens in example.completions]


def batch_examples(
    examples: Sequence[ContrastiveExample],
) -> Iterator[Sequence[ContrastiveExample]]:
    """Yield consecutive batches of about MAX_BATCH_TOKENS tokens, excluding the common prefix."""
    prefix_length = len(find_common_prefix(example.prompt for example in examples))
    start = token_count = max_length = 0
    for index, example in enumerate(examples):
        # The last token of each completion is a target only, not an input.
        completion_length = len(example.positive) + len(example.negative) - 2
        suffix_length = len(example.prompt) - prefix_length + completion_length
        token_count += suffix_length
        max_length = max(max_length, prefix_length + suffix_length)
        padded_count = 2 * max_length * (index - start + 1)
        is_full = token_count > MAX_BATCH_TOKENS or padded_count > 8 * MAX_BATCH_TOKENS
        if is_full and index > start:
            yield examples[start:index]
            start, token_count, max_length = index, suffix_length, prefix_length + suffix_length
    yield examples[start:]


def score_examples(engine: Engine, examples: Sequence[ContrastiveExample]) -> np.ndarray:
    """Return each example's score, on any engine."""
    scores = []
    for batch in batch_examples(examples):
        pairs = list_completion_pairs(batch)
        inputs = list(dict.fromkeys(prompt + tokens[:-1] for prompt, tokens in pairs))
        states = dict(zip(inputs, engine.compute_hidden_states_batch(inputs), strict=True))
        hidden_states = np.concatenate(
            [states[prompt + tokens[:-1]][len(prompt) - 1 :] for prompt, tokens in pairs]
        )
        targets = np.concatenate([tokens for _, tokens in pairs])
        offsets = range(MAX_BATCH_POSITIONS, len(targets), MAX_BATCH_POSITIONS)
        chunks = zip(np.split(hidden_states, offsets), np.split(targets, offsets), strict=True)
        log_probs = [
            log_softmax(engine.head(rows))[np.arange(len(rows)), target_ids]
            for rows, target_ids in chunks
        ]
        scores.append(sum_scores(batch, np.concatenate(log_probs), engine.model.name))
    return np.concatenate(scores)


def sum_scores(
    batch: Sequence[ContrastiveExample], log_probs: np.ndarray, model_name: str
) -> np.ndarray:
    """Reduce the log-probabilities of all completion tokens, in order, to one score per example."""
    if not np.isfinite(log_probs).all():
        raise build_non_finite_error(model_name)
    lengths = [len(tokens) for example in batch for tokens in example.completions]
    totals = np.add.reduceat(log_probs.astype(np.float64), np.cumsum([0, *lengths[:-1]]))
    scores: np.ndarray = totals[0::2] - totals[1::2]
    return scores
