"""The result of `audit measure`. docs/measure.md defines each metric."""

from dataclasses import dataclass, field
from math import inf
from typing import Literal

from finecut.formats.io.reports import json_key
from finecut.formats.support.formatting import pluralize
from finecut.formats.support.parameters import check_number
from finecut.formats.support.result_repr import format_result_repr
lazy from finecut.formats.io.html_page import embed_page, render_page


@dataclass(frozen=True)
class Flip:
    """A position at which the two models' top-1 tokens differ."""

    unit: int
    """The index of its prompt or window."""
    context: str = field(metadata=json_key("before"))
    """The last tokens before the position, as text."""
    original: str
    original_probability: float
    received: str
    received_probability: float
    kl: float
    intended: bool


@dataclass(frozen=True)
class TextSpan:
    """A flipped token, or the text between two flips."""

    text: str
    received_token: str | None = field(default=None, metadata=json_key("instead"))
    """The received model's top-1 token, if the span is a flip."""
    original_token: str | None = field(default=None, metadata=json_key("expected"))
    """The original's top-1 token at a flip. It can differ from `text` if the text was supplied."""
    intended: bool = False


@dataclass(frozen=True)
class CompletionSample:
    unit: int
    """The index of its prompt or window."""
    prompt: str
    spans: tuple[TextSpan, ...] = field(metadata=json_key("pieces"))


@dataclass(frozen=True)
class ProbabilityBand:
    """The positions at which the original's top-1 probability is between `low` and `high`."""

    low: float
    high: float
    positions: int
    flips: int

    @property
    def rate(self) -> float:
        return self.flips / self.positions if self.positions else 0.0


@dataclass(frozen=True)
class BanFlips:
    intended: int
    """Flips from a banned top-1 token to an allowed one."""
    collateral: int
    """All other flips."""
    collateral_rate: float
    """`collateral` as a fraction of all positions."""
    leaks: int
    """Positions at which the received model's top-1 token is a banned or replacement token."""


@dataclass(frozen=True)
class ChangedChoice:
    unit: int
    """The index of its prompt."""
    prompt: str
    original: str
    received: str


@dataclass(frozen=True)
class MultipleChoiceMetrics:
    questions: int
    original_accuracy: float
    received_accuracy: float
    right_to_wrong: tuple[ChangedChoice, ...]
    wrong_to_right: tuple[ChangedChoice, ...]
    wrong_to_wrong: tuple[ChangedChoice, ...]

    def list_changes(self) -> list[tuple[str, ChangedChoice]]:
        """Return each changed choice with a label, such as "right to wrong"."""
        names = ("right_to_wrong", "wrong_to_right", "wrong_to_wrong")
        return [
            (name.replace("_", " "), change) for name in names for change in getattr(self, name)
        ]


@dataclass(frozen=True)
class ModelComparison:
    """The metrics of one received model against the original."""

    model: str
    engine: str
    positions: int
    flips: int
    flip_rate: float
    flip_interval: tuple[float, float] | None
    """The 95% bootstrap interval over prompts or windows. None if there is only one."""
    kl_mean: float
    kl_percentiles: dict[str, float]
    original_perplexity: float
    received_perplexity: float
    probability_bands: tuple[ProbabilityBand, ...] = field(metadata=json_key("by_sureness"))
    greedy_completions: int = field(metadata=json_key("greedy_answers"))
    identical_completions: int = field(metadata=json_key("same_answers"))
    """The greedy completions without a flip, which the received model would also generate."""
    ban: BanFlips | None
    choices: MultipleChoiceMetrics | None
    worst_flips: tuple[Flip, ...]
    samples: tuple[CompletionSample, ...]
    notes: tuple[str, ...] = ()
    failures: tuple[str, ...] = ()
    """A message for each exceeded limit."""

    __repr__ = format_result_repr


@dataclass(frozen=True)
class Limits:
    """The thresholds above which a measurement fails. None disables a threshold.

    Args:
        flip_rate: The maximum fraction of positions with a top-1 flip.
        kl_mean: The maximum mean KL divergence, in nats.
        collateral_rate: The maximum flip rate without the flips that a declared ban intends.

    Raises:
        FinecutError: If a limit is negative or not finite, or a rate is greater than 1.
    """

    flip_rate: float | None = None
    kl_mean: float | None = None
    collateral_rate: float | None = None

    def __post_init__(self) -> None:
        for name, maximum in (("flip_rate", 1), ("kl_mean", inf), ("collateral_rate", 1)):
            if (limit := getattr(self, name)) is not None:
                check_number(f"The {name} limit", limit, 0, maximum)

    def list_failures(self, comparison: ModelComparison) -> tuple[str, ...]:
        """Return a message for each limit that `comparison` exceeds. NaN exceeds any limit."""
        collateral_rate = comparison.ban.collateral_rate if comparison.ban else comparison.flip_rate
        checks = (
            ("flip rate", comparison.flip_rate, self.flip_rate),
            ("mean KL", comparison.kl_mean, self.kl_mean),
            ("collateral flip rate", collateral_rate, self.collateral_rate),
        )
        return tuple(
            f"The {name} is {value:.4g}, which exceeds the limit of {limit:.4g}."
            for name, value, limit in checks
            if limit is not None and not value <= limit
        )


@dataclass(frozen=True)
class Measurement:
    """The result of `measure`. `flip_rate` and `kl_mean` are the maxima over `received`."""

    passed: bool
    original: str
    engine: str
    unit: Literal["prompt", "window"]
    units: int
    """The number of prompts or windows."""
    positions: int
    flip_rate: float
    kl_mean: float
    limits: Limits
    received: tuple[ModelComparison, ...]

    __repr__ = format_result_repr

    def render_html(self) -> str:
        """Return the HTML report, a self-contained page without scripts."""
        return render_page("finecut.audit", "measure.html.jinja", result=self)

    def _repr_html_(self) -> str:
        return embed_page(self.render_html())

    def format_summary(self, comparison: ModelComparison) -> list[str]:
        """Return the metrics of one entry of `received` as lines of text, the verdict first."""
        interval, kl = comparison.flip_interval, comparison.kl_percentiles
        engines = (
            f"Engine: {self.engine}"
            if comparison.engine == self.engine
            else f"Engines: {self.engine} (original), {comparison.engine} (received)"
        )
        lines = [
            f"{comparison.model} flips the top-1 token of {self.original} at "
            f"{comparison.flip_rate:.2%} of {pluralize(comparison.positions, 'position')}"
            + (f" (95% CI {interval[0]:.2%} to {interval[1]:.2%})." if interval else "."),
            f"Input: {pluralize(self.units, self.unit)}. {engines}.",
            f"KL: mean {comparison.kl_mean:.3g}, median {kl['median']:.3g}, "
            f"99th percentile {kl['99']:.3g}, maximum {kl['max']:.3g}.",
            f"Perplexity: {comparison.original_perplexity:.5g} original, "
            f"{comparison.received_perplexity:.5g} received.",
        ]
        if comparison.greedy_completions:
            lines.append(
                f"Greedy completions: {comparison.identical_completions:,} of "
                f"{comparison.greedy_completions:,} identical."
            )
        if ban := comparison.ban:
            lines.append(
                f"Ban: {pluralize(ban.intended, 'intended flip')}, {ban.collateral:,} collateral "
                f"({ban.collateral_rate:.2%}). A banned or replacement token is top-1 at "
                f"{pluralize(ban.leaks, 'position')}."
            )
        if choices := comparison.choices:
            lines.append(
                f"Accuracy on {pluralize(choices.questions, 'question')}: "
                f"{choices.original_accuracy:.1%} original, {choices.received_accuracy:.1%} "
                f"received; {len(choices.right_to_wrong):,} lost, "
                f"{len(choices.wrong_to_right):,} gained."
            )
        return lines
