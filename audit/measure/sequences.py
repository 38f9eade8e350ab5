"""The token sequences that both models run on: prompts with completions, or windows of a text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from finecut.formats.errors import FinecutError
from finecut.formats.support.progress import Progress
from finecut.runtime.decoding import decode
from finecut.runtime.engine import Engine
from finecut.runtime.prompts.prompt import Prompt
from finecut.runtime.ranks import Ranks
from finecut.runtime.tokenization.chat_template import ChatStyle
from finecut.runtime.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class TokenSequence:
    input_index: int
    """The index of its prompt or window."""
    tokens: NDArray[np.int32]
    start: int
    """The index of the first token that is predicted and scored."""
    is_greedy: bool = False
    """Whether the original generates the completion. Until then, `tokens` is only the prompt."""
    in_metrics: bool = True
    """Whether its positions count in the metrics. An incorrect choice is only used for ranking."""
    choice_index: int | None = None

    @property
    def targets(self) -> NDArray[np.int32]:
        return self.tokens[self.start :]


def build_text_sequences(
    tokenizer: Tokenizer, text: str, context: int, score_from: int
) -> list[TokenSequence]:
    start = score_from + 1
    if context <= max(start, len(tokenizer.encode("", add_special_tokens=True))):
        raise FinecutError(
            f"With `context` {context} and `score_from` {score_from}, a window has no position to "
            "score. Raise `context`, or lower `score_from`."
        )
    sequences = [
        TokenSequence(index, np.array(window, np.int32), start)
        for index, window in enumerate(tokenizer.encode_windows(text, context))
        if len(window) > start
    ]
    if not sequences or text.isspace():
        raise FinecutError(f"The text is too short to score. Give more than {start} tokens.")
    return sequences


def build_prompt_sequences(
    tokenizer: Tokenizer, prompts: Sequence[Prompt], style: ChatStyle, max_tokens: int
) -> list[TokenSequence]:
    """Return a sequence for each completion and each choice, or a greedy one if a prompt has none.

    The metrics use a prompt's completion, else its correct choice, else the greedy completion.
    """
    if not prompts:
        raise FinecutError("There are no prompts to measure on. Give at least one.")
    sequences = []
    for index, prompt in enumerate(prompts):
        if prompt.choices and prompt.answer is None:
            raise FinecutError(
                f'{prompt.location} has "choices" but no "answer". Give the correct choice.'
            )
        is_greedy = not (prompt.completion or prompt.choices)
        prompt_ids = tokenizer.encode_prompt(prompt, style, max_tokens if is_greedy else 0)
        start = len(prompt_ids)
        if is_greedy:
            tokens = np.array(prompt_ids, np.int32)
            sequences.append(TokenSequence(index, tokens, start, is_greedy=True))
        texts: dict[int | None, str] = {None: prompt.completion} if prompt.completion else {}
        for choice, text in (texts | dict(enumerate(prompt.choices or ()))).items():
            completion_ids = tokenizer.encode_completion(prompt, text, style)
            tokens = np.array(prompt_ids + completion_ids, np.int32)
            in_metrics = choice == (None if prompt.completion else prompt.answer)
            sequences.append(
                TokenSequence(index, tokens, start, in_metrics=in_metrics, choice_index=choice)
            )
    return sequences


def add_greedy_completions(
    engine: Engine,
    sequences: Sequence[TokenSequence],
    max_tokens: int,
    progress: Progress,
    ranks: Ranks,
) -> list[TokenSequence]:
    """Return `sequences` with each greedy completion appended, including its EOS token."""
    prompt_ids = [sequence.tokens.tolist() for sequence in sequences if sequence.is_greedy]
    completions = iter(decode(engine, prompt_ids, max_tokens, progress=progress, ranks=ranks))

    def append_completion(sequence: TokenSequence) -> TokenSequence:
        tokens = np.append(sequence.tokens, next(completions).tokens)
        return replace(sequence, tokens=tokens.astype(np.int32))

    return [append_completion(seq) if seq.is_greedy else seq for seq in sequences]
