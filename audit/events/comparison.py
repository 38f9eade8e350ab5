"""Check that generated outputs match the original model's, up to their first rule event."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from finecut.audit.events.schema import RecordedOutput, read_outputs
from finecut.formats.io.reports import json_key
from finecut.formats.opening import Source, open_model
from finecut.formats.support.progress import Progress, ignore_progress
from finecut.formats.support.result_repr import format_result_repr
from finecut.runtime.decoding import Completion, Hook, Rewind, decode
from finecut.runtime.engine import Engine
from finecut.runtime.generation import Settings
from finecut.runtime.loading import load_engine, load_tokenizer
from finecut.runtime.prompts.prompt import Prompt
from finecut.runtime.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class CheckedOutput:
    line: int
    tokens: int
    checked: int
    """The number of tokens that were compared with the original's."""
    first_event: int | None
    """The position of the first event that is not an insertion."""
    problem: str | None


@dataclass(frozen=True)
class EventsAudit:
    """The result of `audit_events`."""

    passed: bool
    model: str
    recorded_models: tuple[str, ...]
    """The model names that are recorded in the outputs."""
    engine: str
    tokens: int
    checked: int
    checked_fraction: float = field(metadata=json_key("checked_share"))
    insertions: dict[str, int]
    """The number of occurrences of each text that an `insert` rule added."""
    outputs: tuple[CheckedOutput, ...]

    __repr__ = format_result_repr


def audit_events(
    source: Source, outputs: Path | str, *, progress: Progress = ignore_progress
) -> EventsAudit:
    """Regenerate each output with its recorded settings, and compare up to its first event.

    The model runs twice, which detects a machine whose results are not reproducible.

    Args:
        source: The original model, as a path, a hub id or an open checkpoint.
        outputs: A JSON Lines file that `finecut generate -o` wrote.
        progress: The progress callback.

    Returns:
        The result for each output. The audit passes if no output has a problem and at least one
        token was checked.

    Raises:
        FinecutError: If `outputs` is empty or malformed, or the model cannot be run.
    """
    recorded = read_outputs(Path(outputs))
    model = open_model(source)
    tokenizer = load_tokenizer(model)
    prompt_ids = {
        line: tokenizer.encode_prompt(
            Prompt(output.messages, location=f"Line {line} of {outputs}"),
            output.settings.style,
            output.settings.max_tokens,
        )
        for line, output in recorded.items()
    }
    with closing(load_engine(model)) as engine:
        first_run = _regenerate_outputs(engine, recorded, prompt_ids, progress)
        second_run = _regenerate_outputs(engine, recorded, prompt_ids, progress)
    results = tuple(
        _check_output(tokenizer, line, output, first_run.get(line), second_run.get(line))
        for line, output in recorded.items()
    )
    token_count = sum(result.tokens for result in results)
    checked_count = sum(result.checked for result in results)
    events = (event for output in recorded.values() for event in output.events)
    insertions = Counter(event.text for event in events if event.kind == "insert")
    return EventsAudit(
        passed=checked_count > 0 and not any(result.problem for result in results),
        model=model.name,
        recorded_models=tuple(sorted({output.model for output in recorded.values()})),
        engine=engine.name,
        tokens=token_count,
        checked=checked_count,
        checked_fraction=checked_count / token_count if token_count else 0.0,
        insertions=dict(insertions.most_common()),
        outputs=results,
    )


class _LengthLimitHook(Hook):
    def __init__(self, max_length: int | None) -> None:
        self._max_length = max_length

    def after(self, tokens: Sequence[int]) -> Rewind | None:
        is_done = self._max_length is not None and len(tokens) >= self._max_length
        return Rewind(len(tokens), stop=True) if is_done else None


def _regenerate_outputs(
    engine: Engine,
    recorded: Mapping[int, RecordedOutput],
    prompt_ids: Mapping[int, list[int]],
    progress: Progress,
) -> dict[int, Completion]:
    """Return the original's completions by line number, each cut at its output's first event."""
    # A prompt's random stream depends on how often it occurred before, so its duplicates are
    # either all run or all skipped.
    required_prompts = {
        tuple(prompt_ids[line]) for line, output in recorded.items() if output.first_event != 0
    }
    lines_by_settings: defaultdict[Settings, list[int]] = defaultdict(list)
    for line, output in recorded.items():
        if tuple(prompt_ids[line]) in required_prompts:
            lines_by_settings[output.settings].append(line)
    completions: dict[int, Completion] = {}
    for settings, lines in lines_by_settings.items():
        decoded = decode(
            engine,
            [prompt_ids[line] for line in lines],
            settings.max_tokens,
            sampling=settings.sampling,
            hooks=[_LengthLimitHook(recorded[line].first_event) for line in lines],
            batch=settings.batch,
            progress=progress,
        )
        completions |= zip(lines, decoded, strict=True)
    return completions


def _check_output(
    tokenizer: Tokenizer,
    line: int,
    output: RecordedOutput,
    completion: Completion | None,
    second_completion: Completion | None,
) -> CheckedOutput:
    problem = _find_text_mismatch(tokenizer, output)
    if completion != second_completion:
        problem = "Two runs of the original differ, so this machine cannot check the output."
    elif completion:
        problem = _find_token_mismatch(tokenizer, output, completion) or problem
    checked_count = len(output.tokens[: output.first_event])
    return CheckedOutput(line, len(output.tokens), checked_count, output.first_event, problem)


def _find_text_mismatch(tokenizer: Tokenizer, output: RecordedOutput) -> str | None:
    """Compare the whole text, also after the first event, with the tokens and insertions."""
    if any(event.position > len(output.tokens) for event in output.events):
        return "An event's position is past the last token."
    insertions = [b""] * (len(output.tokens) + 1)
    for event in output.events:
        if event.kind == "insert":
            insertions[event.position] += event.text.encode()
    pieces = [*map(tokenizer.get_token_bytes, output.tokens), b""]
    expected = b"".join(text + piece for text, piece in zip(insertions, pieces, strict=True))
    if expected.decode(errors="replace") != output.text:
        return "The text does not match the tokens and insertions."
    return None


def _find_token_mismatch(
    tokenizer: Tokenizer, output: RecordedOutput, completion: Completion
) -> str | None:
    end = output.first_event
    actual_ids, expected_ids = output.tokens[:end], completion.tokens_without_eos[:end]
    for position, pair in enumerate(zip(actual_ids, expected_ids, strict=False)):
        if pair[0] != pair[1]:
            actual, expected = map(tokenizer.model.vocabulary.format_token, pair)
            return f'Token {position} is "{actual}", but the original\'s is "{expected}".'
    if len(actual_ids) != len(expected_ids):
        return f"The token count is {len(actual_ids)}, but the original's is {len(expected_ids)}."
    if end is None and output.finish != completion.finish:
        actual, expected = output.finish, completion.finish
        return f'The finish reason is "{actual}", but the original\'s is "{expected}".'
    return None
