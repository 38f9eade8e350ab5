"""Generate completions for prompts: the implementation of `finecut generate`."""

import codecs
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.io.reports import json_key, serialize_result
from finecut.formats.opening import Source, open_model
from finecut.formats.support.parameters import check_integer
from finecut.formats.support.progress import Progress, ignore_progress
from finecut.formats.support.result_repr import format_result_repr
from finecut.runtime.decoding import FinishReason, Hook, choose_batch_size, decode
from finecut.runtime.engine import Engine
from finecut.runtime.loading import check_runnable, load_engine, load_tokenizer
from finecut.runtime.prompts.prompt import Message, Prompt, PromptSource, to_prompts
from finecut.runtime.ranks import SINGLE_PROCESS, Ranks
from finecut.runtime.sampling import GREEDY, Sampling
from finecut.runtime.tokenization.chat_template import DEFAULT_STYLE, ChatStyle
from finecut.runtime.tokenization.tokenizer import Tokenizer

FORMAT_VERSION = 1
MAX_BATCH = 1024
_NGRAM_SIZE = 4


@dataclass(frozen=True)
class Settings:
    """The parameters that determine a completion, given a model and a prompt.

    Args:
        max_tokens: The maximum length of a completion.
        sampling: The sampling parameters. The default is greedy decoding.
        style: How the chat template is applied.
        batch: The batch size. None selects 1 for a single prompt, and 16 otherwise.

    Raises:
        FinecutError: If `max_tokens` is below 1, or `batch` is not from 1 to 1024.
    """

    max_tokens: int = 256
    sampling: Sampling = GREEDY
    style: ChatStyle = DEFAULT_STYLE
    batch: int | None = None

    def __post_init__(self) -> None:
        check_integer("max_tokens", self.max_tokens, minimum=1)
        if self.batch is not None:
            check_integer("batch", self.batch, minimum=1, maximum=MAX_BATCH)


DEFAULT_SETTINGS = Settings()


@dataclass(frozen=True)
class GeneratedOutput:
    """One prompt and its completion."""

    messages: tuple[Message, ...]
    text: str
    tokens: tuple[int, ...]
    """Without the EOS token."""
    finish: FinishReason
    events: tuple[Mapping[str, Any], ...] = ()
    """The actions that rules applied to the completion."""

    __repr__ = format_result_repr


@dataclass(frozen=True)
class Generation:
    """The result of `generate`."""

    model: str
    engine: str
    settings: Settings
    repeated_fraction: float = field(metadata=json_key("repeated_share"))
    """The fraction of token 4-grams that occurred earlier in the same completion."""
    mean_surprisal: float
    """The mean negative log-probability of the generated tokens, in nats."""
    outputs: tuple[GeneratedOutput, ...]

    __repr__ = format_result_repr

    def json_lines(self) -> bytes:
        """Return one JSON line for each output, with the model and settings that reproduce it."""
        lines = (
            {
                "format_version": FORMAT_VERSION,
                "model": self.model,
                "settings": serialize_result(self.settings),
                **serialize_result(output),
            }
            for output in self.outputs
        )
        return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()


def generate(
    source: Source,
    prompts: PromptSource,
    settings: Settings = DEFAULT_SETTINGS,
    *,
    stream: Callable[[str], None] | None = None,
    progress: Progress = ignore_progress,
    ranks: Ranks = SINGLE_PROCESS,
) -> Generation:
    """Generate a completion for each prompt.

    Args:
        source: The model: a path, a Hugging Face Hub id or an open checkpoint.
        prompts: The `Path` of a prompt file, or one prompt or an iterable of prompts. Each is a
            string, a `Prompt`, or a dict with the keys of a record in a prompt file.
        settings: The token limit, sampling parameters, chat style and batch size.
        stream: Called with each new piece of the completion's text. Requires a single prompt.
        progress: Called as completions finish.
        ranks: The processes that share the prompts, from `join_ranks`.

    Returns:
        The completions, in the order of the prompts, and statistics about them.

    Raises:
        FinecutError: If there are no prompts, a prompt is invalid or exceeds the context length,
            `stream` is set for several prompts, or the model cannot run on this machine.
    """
    model, prompts = open_model(source), to_prompts(prompts)
    with closing(load_generation_engine(model, prompts, settings, bool(stream), ranks)) as engine:
        hooks = [_StreamHook(engine.tokenizer, stream)] if stream else []
        result = generate_with_engine(
            engine, prompts, settings, hooks=hooks, progress=progress, ranks=ranks
        )
    for hook in ranks.get_shard(hooks):
        hook.flush()
    return result


def load_generation_engine(
    model: Checkpoint,
    prompts: Sequence[Prompt],
    settings: Settings,
    is_streamed: bool,
    ranks: Ranks,
    rules: object = None,
) -> Engine:
    """Load the model, after every check that does not need its weights."""
    if is_streamed and len(prompts) > 1:
        raise FinecutError(f"`stream` requires a single prompt, got {len(prompts):,}.")
    tokenizer = load_tokenizer(model)
    for prompt in prompts:
        tokenizer.encode_prompt(prompt, settings.style, settings.max_tokens)
    check_runnable(model)
    ranks.check_same_inputs(
        [model], prompts=[prompt.messages for prompt in prompts], options=settings, rules=rules
    )
    return load_engine(model)


def generate_with_engine(
    engine: Engine,
    prompts: Sequence[Prompt],
    settings: Settings = DEFAULT_SETTINGS,
    *,
    hooks: Sequence[Hook] | None = None,
    progress: Progress = ignore_progress,
    ranks: Ranks = SINGLE_PROCESS,
) -> Generation:
    """Run `generate` on a loaded model. `hooks` is None, or has one hook for each prompt."""
    if not (prompts := to_prompts(prompts)):
        raise FinecutError("There are no prompts to complete. Give at least one.")
    if settings.batch is None:
        settings = replace(settings, batch=choose_batch_size(len(prompts)))
    tokenizer = engine.tokenizer
    completions = decode(
        engine,
        [
            tokenizer.encode_prompt(prompt, settings.style, settings.max_tokens)
            for prompt in prompts
        ],
        settings.max_tokens,
        sampling=settings.sampling,
        hooks=hooks,
        batch=settings.batch,
        progress=progress,
        ranks=ranks,
    )
    surprisals = [surprisal for completion in completions for surprisal in completion.surprisals]
    return Generation(
        model=engine.model.name,
        engine=engine.name,
        settings=settings,
        repeated_fraction=compute_repeated_fraction(
            completion.tokens_without_eos for completion in completions
        ),
        mean_surprisal=fmean(surprisals or [0]),
        outputs=tuple(
            GeneratedOutput(
                prompt.messages,
                tokenizer.decode(completion.tokens_without_eos),
                completion.tokens_without_eos,
                completion.finish,
            )
            for prompt, completion in zip(prompts, completions, strict=True)
        ),
    )


def compute_repeated_fraction(completions: Iterable[Sequence[int]]) -> float:
    """Return the fraction of repeated 4-grams: near 0 for normal text, and near 1 for a loop."""
    ngram_count = distinct_count = 0
    for tokens in completions:
        starts = range(len(tokens) - _NGRAM_SIZE + 1)
        ngrams = [tuple(tokens[start : start + _NGRAM_SIZE]) for start in starts]
        ngram_count += len(ngrams)
        distinct_count += len(set(ngrams))
    return (ngram_count - distinct_count) / ngram_count if ngram_count else 0.0


class _StreamHook(Hook):
    """Streams text, buffering the bytes of an incomplete UTF-8 character."""

    def __init__(self, tokenizer: Tokenizer, write: Callable[[str], None]) -> None:
        self._tokenizer = tokenizer
        self._write = write
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def after(self, tokens: Sequence[int]) -> None:
        if tokens[-1] not in self._tokenizer.eos_token_ids:
            self._write(self._decoder.decode(self._tokenizer.get_token_bytes(tokens[-1])))

    def flush(self) -> None:
        self._write(self._decoder.decode(b"", final=True))
