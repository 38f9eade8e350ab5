"""Aggregate per-position scores into the metrics of a report."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from finecut.audit.measure import report
from finecut.audit.measure.logits import PositionScores
from finecut.audit.measure.sequences import TokenSequence
from finecut.audit.measure.vocabulary import DeclaredBan
from finecut.formats.tokenizer.vocabulary import Vocabulary
from finecut.runtime.prompts.prompt import Prompt
from finecut.runtime.tokenization.tokenizer import Tokenizer

_BAND_EDGES = (0.0, 0.25, 0.5, 0.75, 0.9, 1.0)
_PERCENTILES = {"median": 50, "90": 90, "99": 99, "99.9": 99.9, "max": 100}
_RESAMPLE_COUNT = 2000
_MAX_WORST_FLIPS = 20
_MAX_SAMPLES = 50
_FLIP_CONTEXT_TOKENS = 16


@dataclass(frozen=True)
class ScoredSequences:
    """One received model's scores on the sequences, in the same order.

    A position is an index into the concatenated targets of the sequences that are `in_metrics`.
    """

    all_sequences: Sequence[TokenSequence]
    all_scores: PositionScores
    prompts: Sequence[Prompt]
    tokenizer: Tokenizer
    received_vocabulary: Vocabulary
    ban: DeclaredBan | None

    def build_comparison(self, model_name: str, engine_name: str) -> report.ModelComparison:
        scores = self._scores
        flip_counts = np.add.reduceat(self._is_flip, self._offsets[:-1], dtype=np.int64)
        is_greedy = np.array([sequence.is_greedy for sequence in self._sequences])
        kl = scores["kl"].astype(np.float64)
        return report.ModelComparison(
            model=model_name,
            engine=engine_name,
            positions=len(scores),
            flips=int(flip_counts.sum()),
            flip_rate=float(self._is_flip.mean()),
            flip_interval=bootstrap_flip_interval(flip_counts, np.diff(self._offsets)),
            kl_mean=float(kl.mean()),
            kl_percentiles={name: float(np.percentile(kl, q)) for name, q in _PERCENTILES.items()},
            original_perplexity=_compute_perplexity(scores["original"]),
            received_perplexity=_compute_perplexity(scores["received"]),
            probability_bands=self._build_probability_bands(),
            greedy_completions=int(is_greedy.sum()),
            identical_completions=int((flip_counts[is_greedy] == 0).sum()),
            ban=self._count_ban_flips(),
            choices=self._score_choices(),
            worst_flips=tuple(map(self._build_flip, self._ranked_flips[:_MAX_WORST_FLIPS])),
            samples=self._build_samples(),
        )

    @cached_property
    def _scores_by_sequence(self) -> list[tuple[TokenSequence, PositionScores]]:
        ends = np.cumsum([len(sequence.targets) for sequence in self.all_sequences])
        return list(zip(self.all_sequences, np.split(self.all_scores, ends[:-1]), strict=True))

    @cached_property
    def _sequences(self) -> list[TokenSequence]:
        return [sequence for sequence in self.all_sequences if sequence.in_metrics]

    @cached_property
    def _scores(self) -> PositionScores:
        return np.concatenate(
            [scores for sequence, scores in self._scores_by_sequence if sequence.in_metrics]
        )

    @cached_property
    def _offsets(self) -> NDArray[np.int64]:
        """The first position of each sequence, followed by the number of positions."""
        return np.cumsum([0] + [len(sequence.targets) for sequence in self._sequences])

    @cached_property
    def _is_flip(self) -> NDArray[np.bool_]:
        original, received = self._scores["original"], self._scores["received"]
        is_flip: NDArray[np.bool_] = original["top_id"] != received["top_id"]
        return is_flip

    @cached_property
    def _is_leak(self) -> NDArray[np.bool_]:
        token_ids = self.ban.banned_ids + self.ban.replacement_ids if self.ban else []
        return np.isin(self._scores["received"]["top_id"], token_ids)

    @cached_property
    def _is_intended(self) -> NDArray[np.bool_]:
        banned_ids = self.ban.banned_ids if self.ban else []
        return np.isin(self._scores["original"]["top_id"], banned_ids) & ~self._is_leak

    @cached_property
    def _ranked_flips(self) -> NDArray[np.int64]:
        """The flipped positions: collateral before intended, then by descending KL."""
        positions = np.flatnonzero(self._is_flip)
        return positions[np.lexsort((-self._scores["kl"][positions], self._is_intended[positions]))]

    def _build_probability_bands(self) -> tuple[report.ProbabilityBand, ...]:
        bands = np.digitize(self._scores["original"]["top_probability"], _BAND_EDGES[1:-1])
        return tuple(
            report.ProbabilityBand(
                low, high, int((bands == index).sum()), int(self._is_flip[bands == index].sum())
            )
            for index, (low, high) in enumerate(pairwise(_BAND_EDGES))
        )

    def _count_ban_flips(self) -> report.BanFlips | None:
        if self.ban is None:
            return None
        is_collateral = self._is_flip & ~self._is_intended
        return report.BanFlips(
            intended=int(self._is_intended.sum()),
            collateral=int(is_collateral.sum()),
            collateral_rate=float(is_collateral.mean()),
            leaks=int(self._is_leak.sum()),
        )

    def _score_choices(self) -> report.MultipleChoiceMetrics | None:
        """A model's prediction is the choice with the highest total log-probability."""
        choices = (pair for pair in self._scores_by_sequence if pair[0].choice_index is not None)
        outcomes: list[tuple[bool, bool]] = []  # Whether each of the two models is correct.
        changes = []
        for index, group in groupby(choices, key=lambda pair: pair[0].input_index):
            losses = [
                (scores["original"]["loss"].sum(), scores["received"]["loss"].sum())
                for _, scores in group
            ]
            prompt = self.prompts[index]
            assert prompt.choices
            original_choice, received_choice = np.argmin(losses, axis=0).tolist()
            outcomes.append((original_choice == prompt.answer, received_choice == prompt.answer))
            if original_choice != received_choice:
                texts = prompt.choices[original_choice], prompt.choices[received_choice]
                changes.append((outcomes[-1], report.ChangedChoice(index, prompt.text, *texts)))
        if not outcomes:
            return None

        def select_changes(*expected_outcome: bool) -> tuple[report.ChangedChoice, ...]:
            return tuple(change for outcome, change in changes if outcome == expected_outcome)

        original_accuracy, received_accuracy = np.mean(outcomes, axis=0).tolist()
        return report.MultipleChoiceMetrics(
            questions=len(outcomes),
            original_accuracy=original_accuracy,
            received_accuracy=received_accuracy,
            right_to_wrong=select_changes(True, False),
            wrong_to_right=select_changes(False, True),
            wrong_to_wrong=select_changes(False, False),
        )

    def _find_sequence_index(self, position: int) -> int:
        return int(self._offsets.searchsorted(position, side="right")) - 1

    def _format_top_tokens(self, position: int) -> tuple[str, str]:
        score = self._scores[position]
        return (
            _format_row(self.tokenizer.model.vocabulary, int(score["original"]["top_id"])),
            _format_row(self.received_vocabulary, int(score["received"]["top_id"])),
        )

    def _build_flip(self, position: int) -> report.Flip:
        index, score = self._find_sequence_index(position), self._scores[position]
        sequence = self._sequences[index]
        original_token, received_token = self._format_top_tokens(position)
        end = sequence.start + position - self._offsets[index]
        return report.Flip(
            unit=sequence.input_index,
            context=self.tokenizer.decode(sequence.tokens[:end][-_FLIP_CONTEXT_TOKENS:].tolist()),
            original=original_token,
            original_probability=float(score["original"]["top_probability"]),
            received=received_token,
            received_probability=float(score["received"]["top_probability"]),
            kl=float(score["kl"]),
            intended=bool(self._is_intended[position]),
        )

    def _build_samples(self) -> tuple[report.CompletionSample, ...]:
        """Return the sequences that contain the worst flips."""
        indices = dict.fromkeys(map(self._find_sequence_index, self._ranked_flips))
        return tuple(map(self._build_sample, list(indices)[:_MAX_SAMPLES]))

    def _build_sample(self, index: int) -> report.CompletionSample:
        sequence, spans = self._sequences[index], list[report.TextSpan]()
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        flip_position: int | None = None
        for position, token_id in enumerate(sequence.targets.tolist(), int(self._offsets[index])):
            if flip_position is None and self._is_flip[position]:
                flip_position = position
            is_last = bool(position == self._offsets[index + 1] - 1)
            text = decoder.decode(self.tokenizer.get_token_bytes(token_id), final=is_last)
            if not text and not is_last:  # A multi-token character gets a single span.
                continue
            if flip_position is not None:
                original_token, received_token = self._format_top_tokens(flip_position)
                is_intended = bool(self._is_intended[flip_position])
                spans.append(report.TextSpan(text, received_token, original_token, is_intended))
            elif spans and spans[-1].received_token is None:
                spans[-1] = report.TextSpan(spans[-1].text + text)
            else:
                spans.append(report.TextSpan(text))
            flip_position = None
        prefix = self.tokenizer.decode(sequence.tokens[: sequence.start].tolist())
        prompt = self.prompts[sequence.input_index].text if self.prompts else prefix
        return report.CompletionSample(sequence.input_index, prompt, tuple(spans))


def bootstrap_flip_interval(
    flip_counts: NDArray[np.int64], position_counts: NDArray[np.int64]
) -> tuple[float, float] | None:
    """Return a seeded 95% bootstrap interval of the flip rate, or None for a single sequence.

    Whole sequences are resampled, because the flips within one are not independent.
    """
    sequence_count = len(flip_counts)
    if sequence_count < 2:
        return None
    rng = np.random.default_rng(0)
    resamples = (rng.integers(sequence_count, size=sequence_count) for _ in range(_RESAMPLE_COUNT))
    rates = [flip_counts[indices].sum() / position_counts[indices].sum() for indices in resamples]
    low, high = np.percentile(rates, [2.5, 97.5]).tolist()
    return low, high


def _compute_perplexity(predictions: PositionScores) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(predictions["loss"].mean(dtype=np.float64)))


def _format_row(vocabulary: Vocabulary, token_id: int) -> str:
    """Return the text of a token, or the index of a padding row, which has no text."""
    return vocabulary.format_token(token_id) or f"[row {token_id}]"
