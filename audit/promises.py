"""`audit verify --prompts`: run both models, and check the guarantees of a token row edit."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import takewhile, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
from blake3 import blake3

from finecut.audit.verify.declared_rows import DeclaredRows, find_declared_rows
from finecut.audit.verify.verification import Verification, load_claimed_manifest, verify
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.io.reports import json_key
from finecut.formats.opening import Source, open_model
from finecut.formats.quantization.encoding import Floats
from finecut.formats.support.parameters import check_integer
from finecut.formats.support.progress import Progress, ignore_progress
from finecut.formats.support.result_repr import format_result_repr
from finecut.formats.tensors.raw_array import Indices
from finecut.runtime.decoding import Hook, Rewind, choose_batch_size, decode
from finecut.runtime.engine import Engine
from finecut.runtime.loading import check_runnable, load_engine, load_tokenizer
from finecut.runtime.prompts.prompt import Prompt, PromptSource, to_prompts
from finecut.runtime.tokenization.chat_template import DEFAULT_STYLE, ChatStyle


@dataclass(frozen=True)
class Violation:
    prompt: int
    """The zero-based index of the prompt."""
    position: int
    """The first position of its completion at which the guarantee fails."""


@dataclass(frozen=True)
class Guarantee:
    name: str
    statement: str
    passed: bool = field(metadata=json_key("held"))
    """False if there is a violation, or if there was no position to check."""
    positions: int
    violations: tuple[Violation, ...] = field(metadata=json_key("breaches"))


@dataclass(frozen=True)
class RunVerification(Verification):
    """The result of `verify`, with the guarantees that were checked by running both models."""

    engine: str | None = None
    prompts: int = 0
    skipped_prompts: tuple[int, ...] = ()
    """The prompts that contain a token with an edited embedding. No guarantee covers them."""
    guarantees: tuple[Guarantee, ...] = field(default=(), metadata=json_key("promises"))
    """Empty if the manifest does not start from this original."""

    __repr__ = format_result_repr


class _LogitRecord(NamedTuple):
    digest: bytes
    """The hash of the logits outside the declared rows."""
    top_id: int


type _RecordsByPrompt = dict[int, list[_LogitRecord]]

_MISSING_RECORD = _LogitRecord(b"", -1)


class _LogitRecorder(Hook):
    """Records each position's logits. With `forced_ids`, it teacher-forces those tokens."""

    def __init__(
        self, masked_ids: Indices, row_count: int, forced_ids: Sequence[int] | None
    ) -> None:
        self._masked_ids, self._row_count, self._forced_ids = masked_ids, row_count, forced_ids
        self.records: list[_LogitRecord] = []

    def before(self, tokens: Sequence[int], hidden: Floats, logits: Floats) -> Rewind | None:
        if self._forced_ids is not None and len(tokens) == len(self._forced_ids):
            return Rewind(len(tokens), stop=True)
        masked_logits = logits[: self._row_count].copy()
        masked_logits[self._masked_ids] = 0
        digest = blake3(masked_logits.tobytes()).digest()
        self.records.append(_LogitRecord(digest, int(logits.argmax())))
        if self._forced_ids is not None:
            logits[self._forced_ids[len(tokens)]] = np.inf
        return None


def verify_by_running(
    original: Source,
    received: Source,
    prompts: PromptSource,
    *,
    manifest: Path | None = None,
    max_tokens: int = 64,
    style: ChatStyle = DEFAULT_STYLE,
    progress: Progress = ignore_progress,
) -> RunVerification:
    """Run `verify`, then check the guarantees of the declared edits on `prompts`.

    Only one model is loaded at a time.

    Args:
        original: The trusted model, as a path, a hub id or an open checkpoint.
        received: The edited model.
        prompts: The prompts whose greedy completions are checked, as strings, dicts or `Prompt`
            objects, or the `Path` of a prompt file.
        manifest: A manifest file to use instead of the one in `received`.
        max_tokens: The maximum length of each completion.
        style: How the chat template is applied to the prompts.
        progress: The progress callback.

    Returns:
        The result of `verify`, with one entry for each guarantee. It passes only if `verify` and
        every guarantee pass.

    Raises:
        FinecutError: If `prompts` is empty, a model cannot be run, the two models have different
            formats or encodings, or the manifest edits anything other than token rows.
    """
    check_integer("max_tokens", max_tokens, minimum=1)
    original, received = open_model(original), open_model(received)
    prompt_list = to_prompts(prompts)
    if not prompt_list:
        raise FinecutError("`prompts` is empty. Give at least one prompt.")
    for model in (original, received):
        check_runnable(model)
    original_inputs = _encode_prompts(original, prompt_list, style, max_tokens)
    received_inputs = _encode_prompts(received, prompt_list, style, max_tokens)

    verification = verify(original, received, manifest=manifest, progress=progress)
    if not verification.edits:
        return RunVerification(**vars(verification))
    if verification.compared != "bytes":
        raise FinecutError(
            f"{received.name} differs from {original.name} in format or encoding, so all logits "
            "differ and no exact guarantee applies. Verify without `prompts`, and use "
            "`audit measure`."
        )
    edits = load_claimed_manifest(received, manifest).edits[verification.edits[0].number - 1 :]
    rows = find_declared_rows(original, edits)
    row_count = original.token_row_count
    masked_ids = np.array(sorted(row for row in rows.head_ids if row < row_count), np.int64)
    checked_indices = [
        index
        for index in range(len(prompt_list))
        if rows.embedding_ids.isdisjoint(original_inputs[index] + received_inputs[index])
    ]

    def record_logits(
        engine: Engine,
        inputs: list[list[int]],
        indices: list[int],
        forced_ids: dict[int, list[int]] | None = None,
    ) -> _RecordsByPrompt:
        hooks = [
            _LogitRecorder(masked_ids, row_count, forced_ids[index] if forced_ids else None)
            for index in indices
        ]
        decode(
            engine,
            [inputs[index] for index in indices],
            max_tokens,
            hooks=hooks,
            batch=choose_batch_size(len(prompt_list)),
            progress=progress,
        )
        return {index: hook.records for index, hook in zip(indices, hooks, strict=True)}

    with closing(load_engine(original)) as engine:
        first_run = record_logits(engine, original_inputs, checked_indices)
        # Reversing the order changes each prompt's batch, which must not change its logits.
        second_run = record_logits(engine, original_inputs, checked_indices[::-1])
    del engine
    # The received model is teacher-forced on the original's completion, up to the first token
    # with an edited embedding.
    expected = {
        index: _truncate_after_first(records, rows.embedding_ids)
        for index, records in first_run.items()
    }
    forced_ids = {
        index: [record.top_id for record in records] for index, records in expected.items()
    }
    with closing(load_engine(received)) as engine:
        actual = record_logits(engine, received_inputs, checked_indices, forced_ids)

    guarantees = _check_guarantees(rows, first_run, second_run, expected, actual)
    passed = verification.passed and all(guarantee.passed for guarantee in guarantees)
    return RunVerification(
        **vars(replace(verification, verdict="verified" if passed else "failed")),
        engine=engine.name,
        prompts=len(prompt_list),
        skipped_prompts=tuple(sorted(set(range(len(prompt_list))) - set(checked_indices))),
        guarantees=guarantees,
    )


def _encode_prompts(
    model: Checkpoint, prompts: Sequence[Prompt], style: ChatStyle, max_tokens: int
) -> list[list[int]]:
    tokenizer = load_tokenizer(model)
    return [tokenizer.encode_prompt(prompt, style, max_tokens) for prompt in prompts]


def _truncate_after_first(
    records: list[_LogitRecord], token_ids: frozenset[int]
) -> list[_LogitRecord]:
    """Drop the records after the first one whose top-1 token is in `token_ids`."""
    ends = (index + 1 for index, record in enumerate(records) if record.top_id in token_ids)
    return records[: next(ends, None)]


def _check_guarantees(
    rows: DeclaredRows,
    first_run: _RecordsByPrompt,
    second_run: _RecordsByPrompt,
    expected: _RecordsByPrompt,
    actual: _RecordsByPrompt,
) -> tuple[Guarantee, ...]:
    repeatable, same_logits, same_top_ids, no_leak = {}, {}, {}, {}
    for index in first_run:
        repeats = zip_longest(first_run[index], second_run[index], fillvalue=_MISSING_RECORD)
        pairs = list(zip_longest(expected[index], actual[index], fillvalue=_MISSING_RECORD))
        undeclared_pairs = takewhile(lambda pair: pair[0].top_id not in rows.head_ids, pairs)
        repeatable[index] = [a == b for a, b in repeats]
        same_logits[index] = [a.digest == b.digest for a, b in pairs]
        same_top_ids[index] = [a.top_id == b.top_id for a, b in undeclared_pairs]
        no_leak[index] = [record.top_id not in rows.banned_ids for record in actual[index]]
    checks = [
        ("repeatable", "Two runs of the original are bit-identical", repeatable),
        ("logits", "Every logit outside the declared rows is bit-identical", same_logits),
        ("greedy", "Greedy output matches until the original emits a declared token", same_top_ids),
    ]
    if rows.banned_ids:
        checks.append(("ban", "No banned or replacement token is the top-1 token", no_leak))
    return tuple(_build_guarantee(*check) for check in checks)


def _build_guarantee(name: str, statement: str, outcomes: dict[int, list[bool]]) -> Guarantee:
    """`outcomes` maps the index of each prompt to whether each of its positions passed."""
    violations = tuple(
        Violation(index, passed.index(False))
        for index, passed in outcomes.items()
        if not all(passed)
    )
    position_count = sum(map(len, outcomes.values()))
    passed = position_count > 0 and not violations
    return Guarantee(name, statement, passed, position_count, violations)
