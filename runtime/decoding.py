"""The decoding loop that every engine and every command shares."""

import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from itertools import islice
from typing import Any, Literal

import numpy as np

from finecut.formats.quantization.encoding import Floats
from finecut.formats.support.parameters import check_integer
from finecut.formats.support.progress import Progress, ignore_progress
from finecut.formats.support.result_repr import format_result_repr
from finecut.runtime.batch_scheduler import BatchScheduler, open_batch_scheduler
from finecut.runtime.engine import Engine, ForwardHook, StepOutput
from finecut.runtime.lm_head import build_non_finite_error
from finecut.runtime.ranks import SINGLE_PROCESS, Ranks
from finecut.runtime.sampling import GREEDY, Sampling
from finecut.runtime.validation import check_context_length

DEFAULT_BATCH_SIZE = 16
FinishReason = Literal["stop", "length", "hook"]


@dataclass(frozen=True)
class Rewind:
    """Truncate the completion to `length` tokens. Decoding resumes there, unless `stop` is set."""

    length: int
    stop: bool = False


class Hook:
    """Observes or steers the decoding of one sequence. Subclass it and override any method."""

    taps: Mapping[int, ForwardHook] = {}
    """Forward hooks by layer index. Only the MLX engine supports them."""

    def start(self, draw: Callable[[Floats, int], int]) -> None:
        """Called once, before the prompt is prefilled.

        Args:
            draw: `draw(logits, position)` returns the token that the loop would sample from
                `logits` at that position of the completion. It has no side effects.
        """

    def before(self, tokens: Sequence[int], hidden: Floats, logits: Floats) -> Rewind | None:
        """Called before each token is sampled.

        Args:
            tokens: The completion so far. Do not modify it.
            hidden: The final hidden state at the last position.
            logits: The next token's logits. The sampler sees changes that are made in place.

        Returns:
            A `Rewind` to truncate the completion, or None to continue.
        """
        return None

    def after(self, tokens: Sequence[int]) -> Rewind | None:
        """Called after each token is sampled, including the last token and an EOS token.

        Args:
            tokens: The completion so far, which ends with the new token. Do not modify it.

        Returns:
            A `Rewind` to truncate the completion, or None to continue.
        """
        return None


@dataclass(frozen=True)
class Completion:
    """The tokens that `decode` generated for one prompt."""

    tokens: tuple[int, ...]
    """If `finish` is "stop", the last one is an EOS token."""
    surprisals: tuple[float, ...]
    """Each token's negative log-probability in nats, before hooks and temperature apply."""
    finish: FinishReason

    __repr__ = format_result_repr

    @property
    def tokens_without_eos(self) -> tuple[int, ...]:
        """The tokens without the EOS token."""
        return self.tokens[:-1] if self.finish == "stop" else self.tokens


@dataclass
class _SequenceState:
    index: int
    prompt: Sequence[int]
    hook: Hook
    seed_key: tuple[int, int]
    prefill_output: StepOutput = field(init=False)
    tokens: list[int] = field(default_factory=list)
    surprisals: list[float] = field(default_factory=list)
    cached_count: int = 0
    """How many of `tokens` are in the slot's cache."""


def choose_batch_size(prompt_count: int) -> int:
    """Return 1 for one prompt, else a constant, so that the prompt count cannot affect rounding."""
    return 1 if prompt_count == 1 else DEFAULT_BATCH_SIZE


def decode(
    engine: Engine,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    *,
    sampling: Sampling = GREEDY,
    hooks: Sequence[Hook] | None = None,
    batch: int | None = None,
    progress: Progress = ignore_progress,
    ranks: Ranks = SINGLE_PROCESS,
) -> list[Completion]:
    """Generate a completion for each tokenized prompt.

    On one machine, a completion and its logits depend only on its prompt, its hook and `batch`,
    bit for bit. This includes rewinds: a revisited position has the same logits as before.

    Args:
        engine: The loaded model.
        prompts: The token ids of each prompt.
        max_tokens: The maximum length of a completion.
        sampling: The sampling parameters. The default is greedy decoding.
        hooks: One hook for each prompt, or None.
        batch: The batch size. None selects 1 for a single prompt, and 16 otherwise.
        progress: Called as completions finish.
        ranks: The processes that share the prompts. Each runs the hooks of its own shard only.

    Returns:
        One completion for each prompt, in order. Every rank receives all of them.

    Raises:
        FinecutError: If `max_tokens` or `batch` is below 1, a prompt plus `max_tokens` exceeds
            the context length, or the logits are not finite.
    """
    batch = choose_batch_size(len(prompts)) if batch is None else batch
    check_integer("max_tokens", max_tokens, minimum=1)
    check_integer("batch", batch, minimum=1)
    if not prompts:
        return []
    max_prompt_length = max(map(len, prompts))
    check_context_length(engine.model, "The longest prompt", max_prompt_length, max_tokens)
    hooks = hooks or [Hook()] * len(prompts)
    inputs = zip(prompts, hooks, _derive_seed_keys(prompts), strict=True)
    sequences = [_SequenceState(index, *values) for index, values in enumerate(inputs)]
    shard = deque(ranks.get_shard(sequences))
    completions: list[Completion] = []
    if shard:
        max_length = max_prompt_length + max_tokens
        with open_batch_scheduler(engine, batch, max_length, len(shard)) as scheduler:
            completions = _DecodeLoop(engine, scheduler, max_tokens, sampling).run(shard, progress)
    return ranks.all_gather(completions, astuple, _deserialize_completion)


def _deserialize_completion(values: Sequence[Any]) -> Completion:
    tokens, surprisals, finish = values
    return Completion(tuple(tokens), tuple(surprisals), finish)


def _build_sampler(sampling: Sampling, seed_key: tuple[int, int]) -> Callable[[Floats, int], int]:
    return lambda logits, position: sampling.sample_token(logits, (*seed_key, position))


def _derive_seed_keys(prompts: Sequence[Sequence[int]]) -> Iterator[tuple[int, int]]:
    """Yield keys that are independent of a prompt's index, and distinct for its duplicates."""
    occurrences: Counter[int] = Counter()
    for prompt in prompts:
        checksum = zlib.crc32(np.array(prompt, "<u4").tobytes())
        occurrences[checksum] += 1
        yield checksum, occurrences[checksum]


@dataclass(frozen=True)
class _DecodeLoop:
    """Continuous batching: a waiting sequence takes a slot as soon as one is free."""

    engine: Engine
    scheduler: BatchScheduler
    max_tokens: int
    sampling: Sampling

    def run(self, waiting: deque[_SequenceState], progress: Progress) -> list[Completion]:
        total = len(waiting)
        running: dict[int, _SequenceState] = {}
        completions: dict[int, Completion] = {}
        progress("Generating", 0, total)
        while waiting or running:
            free_slots = (slot for slot in range(self.scheduler.slot_count) if slot not in running)
            admitted = {slot: waiting.popleft() for slot in islice(free_slots, len(waiting))}
            running |= admitted
            outputs = self._run_prefill(admitted) if admitted else self._run_step(running)
            for slot, output in outputs.items():
                if completion := self._advance_sequence(slot, running[slot], output):
                    completions[running.pop(slot).index] = completion
                    progress("Generating", len(completions), total)
        return [completions[index] for index in sorted(completions)]

    def _run_prefill(self, admitted: Mapping[int, _SequenceState]) -> dict[int, StepOutput]:
        for sequence in admitted.values():
            sequence.hook.start(_build_sampler(self.sampling, sequence.seed_key))
        outputs = self.scheduler.start(
            {slot: (sequence.prompt, sequence.hook.taps) for slot, sequence in admitted.items()}
        )
        for slot, output in outputs.items():
            admitted[slot].prefill_output = output
        return outputs

    def _run_step(self, running: Mapping[int, _SequenceState]) -> dict[int, StepOutput]:
        input_tokens = {}
        for slot, sequence in running.items():
            input_tokens[slot] = sequence.tokens[sequence.cached_count]
            sequence.cached_count += 1
        return self.scheduler.step(input_tokens)

    def _advance_sequence(
        self, slot: int, sequence: _SequenceState, output: StepOutput
    ) -> Completion | None:
        """Sample until the sequence finishes, or has an uncached token for the next step."""
        tokens = sequence.tokens
        while sequence.cached_count == len(tokens):
            finish: FinishReason | None = None
            if rewind := self._append_token(sequence, output):
                del tokens[rewind.length :], sequence.surprisals[rewind.length :]
                if rewind.stop:
                    finish = "hook"
                else:
                    self._rewind_cache(slot, sequence)
                    output = sequence.prefill_output
            elif tokens[-1] in self.engine.tokenizer.eos_token_ids:
                finish = "stop"
            elif len(tokens) == self.max_tokens:
                finish = "length"
            if finish:
                return Completion(tuple(tokens), tuple(sequence.surprisals), finish)
        return None

    def _append_token(self, sequence: _SequenceState, output: StepOutput) -> Rewind | None:
        """Sample one token between the hook's two callbacks, and return any rewind it requests."""
        hidden, logits = output
        max_logit = logits.max()
        if not np.isfinite(max_logit):
            raise build_non_finite_error(self.engine.model.name)
        steered_logits = logits.copy()
        if rewind := sequence.hook.before(sequence.tokens, hidden, steered_logits):
            return rewind
        sampler = _build_sampler(self.sampling, sequence.seed_key)
        token = sampler(steered_logits, len(sequence.tokens))
        log_normalizer = np.log(np.exp(logits - max_logit).sum()) + max_logit
        sequence.tokens.append(token)
        sequence.surprisals.append(float(log_normalizer - logits[token]))
        return sequence.hook.after(sequence.tokens)

    def _rewind_cache(self, slot: int, sequence: _SequenceState) -> None:
        """Also evict the last kept token, so that the next step recomputes its logits."""
        sequence.cached_count = max(len(sequence.tokens) - 1, 0)
        if not self.scheduler.trim(slot, len(sequence.prompt) + sequence.cached_count):
            # Replay the kept tokens one step at a time, which rounds as the first pass did.
            self.scheduler.start({slot: (sequence.prompt, sequence.hook.taps)})
            sequence.cached_count = 0
