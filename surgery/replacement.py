"""Choose the LM head rows that the replacement row of a banned token is made from."""

import sys
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from importlib.resources import files
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.io.reports import json_key
from finecut.formats.manifest.schema import read_manifest
from finecut.formats.patch.token_steps import BanStep, ReplacementMethod
from finecut.formats.quantization.encoding import Floats, UndecodableError
from finecut.formats.tensors.tensor import Tensor
from finecut.formats.tokenizer.vocabulary import TokenType
lazy from finecut.runtime.lm_head import log_softmax
lazy from finecut.runtime.loading import load_engine
lazy from finecut.runtime.validation import get_context_length

NEVER_VALID_BYTES = (0xC0, 0xC1, *range(0xF5, 0x100))
"""No UTF-8 text contains these bytes, so training has only ever lowered their logits."""

_MAX_COLUMNS = 768
_CHUNK_ROWS = 2048
_CHUNK_POSITIONS = 64
_CLUSTER_SIZE = 8
_UNLIKELY_COUNT = 48
_STRATIFIED_COUNT = 16
"""Rows sampled evenly from the whole ranking. The least likely rows can be nearly equal, and so tie
with their mean on a prompt that raises all of them."""


@dataclass(frozen=True)
class Replacement:
    """The source of the replacement row: one never-valid byte, or the mean of several tokens."""

    id: int | None
    """The token whose row is copied. None for a mean."""
    token: str | None
    method: ReplacementMethod
    run_error: str | None = field(default=None, metadata=json_key("not_run"))
    """The error from running the model, if tokens were ranked by their weights because of it."""
    mean_of: tuple[int, ...] | None = None


def choose_replacement(
    model: Checkpoint, excluded_ids: Collection[int] = (), *, run: bool = True
) -> Replacement:
    """Choose a never-valid byte outside `excluded_ids`, or else tokens to average.

    A copy of a valid token's row would tie for the top logit on any prompt that makes that token
    likely. A mean's logit is the mean of its sources' logits, so it is never the highest.

    Tokens are ranked by running the model; without `run`, or if that fails, by their weights.
    """
    head, vocabulary = model.tensors[model.head], model.vocabulary
    manifest = read_manifest(model)
    bans = manifest.list_steps(BanStep) if manifest else []
    banned_ids = [token_id for ban in bans for token_id in ban.ids]
    is_candidate = _build_candidate_mask(model, [*excluded_ids, *banned_ids])
    for byte in NEVER_VALID_BYTES:
        if (token := bytes([byte])) in vocabulary.tokens:
            token_id = vocabulary.tokens.index(token)
            if token_id < head.rows and is_candidate[token_id] and _is_usable_row(head, token_id):
                return Replacement(token_id, vocabulary.format_token(token_id), "never_valid_byte")

    previous_ids = bans[-1].mean_of if bans else None
    if previous_ids and np.isin(previous_ids, np.flatnonzero(is_candidate)).all():
        return Replacement(None, None, "earlier_edit", mean_of=previous_ids)

    method: ReplacementMethod = "model_run"
    scores, run_error = None, None
    if run:
        try:
            scores = _compute_mean_probabilities(model)
        except FinecutError as error:
            run_error = str(error).replace(str(model.path), model.name)
    if scores is None:
        method, scores = "weights", _compute_distances_to_untrained_rows(head, is_candidate)
    scores = np.where(is_candidate & np.isfinite(scores), scores, np.inf)
    ranking = np.argsort(scores, kind="stable")[: np.isfinite(scores).sum()].tolist()
    is_usable = partial(_is_usable_row, head)
    stride = max(1, len(ranking) // _STRATIFIED_COUNT)
    source_ids = {
        *islice(filter(is_usable, ranking), _UNLIKELY_COUNT),
        *islice(filter(is_usable, ranking[stride // 2 :: stride]), _STRATIFIED_COUNT),
    }
    if len(source_ids) < 2:
        raise FinecutError(
            f"The LM head of {model.path} has fewer than 2 finite, nonzero rows outside the "
            "selection to make a replacement row from. Select fewer tokens, or check the model."
        )
    return Replacement(None, None, method, run_error, tuple(sorted(source_ids)))


def _build_candidate_mask(model: Checkpoint, excluded_ids: Collection[int]) -> NDArray[np.bool_]:
    """Mark the normal and byte tokens, or every row if the model has no tokenizer.

    Added tokens may be triggers, and converters may drop or zero padding rows.
    """
    vocabulary, row_count = model.vocabulary, model.tensors[model.head].rows
    has_no_tokenizer = not any(vocabulary.tokens)
    mask = np.isin(vocabulary.token_types, (TokenType.NORMAL, TokenType.BYTE)) | has_no_tokenizer
    mask[np.isin(np.arange(len(mask)), [*vocabulary.structural_ids, *excluded_ids])] = False
    if not mask[:row_count].any():
        raise FinecutError(
            f"No token of {model.name} remains to make a replacement row from. Select fewer tokens."
        )
    return mask[:row_count]


def _is_usable_row(head: Tensor, token_id: int) -> bool:
    """A zero row has the logit 0, which is the highest wherever the real logits are negative."""
    try:
        row = head.decode(token_id, token_id + 1)
    except UndecodableError:
        return bool(head.parts[0].read(token_id, token_id + 1).any())
    return bool(row.any() and np.isfinite(row).all())


def _compute_mean_probabilities(model: Checkpoint) -> NDArray[np.floating]:
    """Return each token's mean probability over a built-in text of many scripts and styles."""
    text = (files("finecut.surgery") / "data/calibration.txt").read_text(encoding="utf-8")
    row_count = model.tensors[model.head].rows
    totals = np.zeros(row_count)
    with closing(load_engine(model)) as engine:
        windows = engine.tokenizer.encode_windows(text, get_context_length(model) or sys.maxsize)
        hidden_states = np.concatenate(list(map(engine.compute_hidden_states, windows)))
        for start in range(0, len(hidden_states), _CHUNK_POSITIONS):
            log_probs = log_softmax(engine.head(hidden_states[start : start + _CHUNK_POSITIONS]))
            totals += np.exp(log_probs[:, :row_count], dtype=np.float64).sum(axis=0)
    return totals / len(hidden_states)


def _compute_distances_to_untrained_rows(
    head: Tensor, is_candidate: NDArray[np.bool_]
) -> NDArray[np.floating]:
    """Return each row's squared distance to the centroid of the rows that were never a target.

    Those rows all received the same updates and no token-specific signal. They therefore form a
    cluster, at a small Mahalanobis distance from the mean of all rows.
    """

    def iterate_chunks() -> Iterator[tuple[NDArray[np.bool_], Floats]]:
        for start in range(0, head.rows, _CHUNK_ROWS):
            rows = np.nan_to_num(
                head.decode(start, start + _CHUNK_ROWS)[:, :_MAX_COLUMNS], posinf=0, neginf=0
            )
            yield is_candidate[start : start + _CHUNK_ROWS] & rows.any(axis=1), rows

    row_count = sum(int(mask.sum()) for mask, _ in iterate_chunks()) or 1
    row_sum = sum(rows[mask].sum(axis=0, dtype=np.float64) for mask, rows in iterate_chunks())
    mean = np.asarray(row_sum / row_count, np.float32)
    scatter = np.asarray(sum((x := rows[mask] - mean).T @ x for mask, rows in iterate_chunks()))
    ridge = 0.1 * float(np.trace(scatter)) / len(scatter) or 1.0
    regularized: NDArray[np.float64] = scatter + ridge * np.eye(len(scatter))
    precision: Floats = np.linalg.inv(regularized).astype(np.float32)
    mahalanobis_chunks = []
    for mask, rows in iterate_chunks():  # As one nested expression, this takes mypy minutes.
        centred: Floats = rows - mean
        distances: Floats = np.einsum("ij,ij->i", centred @ precision, centred)
        mahalanobis_chunks.append(np.where(mask, distances, np.inf))
    mahalanobis_distances = np.concatenate(mahalanobis_chunks)
    cluster_ids = np.argsort(mahalanobis_distances, kind="stable")[:_CLUSTER_SIZE].tolist()
    centroid = np.mean([head.decode(row, row + 1)[0, :_MAX_COLUMNS] for row in cluster_ids], axis=0)
    return np.concatenate([np.square(rows - centroid).sum(axis=1) for _, rows in iterate_chunks()])
