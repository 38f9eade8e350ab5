"""The parsed form of a rule file, which is independent of any model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from finecut.formats.errors import FinecutError
from finecut.formats.support.bounded_regex import BoundedPattern
from finecut.recipes.net import GateNetwork, Signal


@dataclass(frozen=True)
class Probe:
    """A learned input that predicts the positions between a match of `after` and of `before`."""

    line: int
    after: BoundedPattern | None
    before: BoundedPattern | None

    def matches(self, text: str, offset: int, partial: bool = False) -> bool:
        """Return whether `after` ends and `before` starts at `offset`.

        With `partial`, it is enough that `before` could match once `text` is extended.
        """
        return bool(
            (self.after is None or self.after.match(text, 0, offset))
            and (self.before is None or self.before.match(text, offset, partial=partial))
        )


@dataclass(frozen=True)
class PromptCondition:
    """An input learned from labelled prompts. It is evaluated once, at the prompt's last token."""

    line: int
    examples: Path
    layer: int


@dataclass(frozen=True)
class ExactInput:
    """An input that is computed from the text, and needs no fitting."""

    line: int
    kind: Literal["thinking", "after", "text", "next"]
    pattern: Any = None
    """A BoundedPattern, for every kind except `thinking`."""


@dataclass(frozen=True)
class Term:
    gain: float
    signal: Signal


def compute_gain(terms: tuple[Term, ...], firing: frozenset[Signal]) -> float:
    return sum(term.gain for term in terms if term.signal in firing)


@dataclass(frozen=True)
class OutAction:
    """Adds the sum of `terms` to the logit of the first token of `text`."""

    line: int
    text: str
    terms: tuple[Term, ...]


@dataclass(frozen=True)
class AddAction:
    """Adds a direction from the file `path`, scaled by the sum of `terms`, to a layer's output."""

    line: int
    path: Path
    layer: int
    terms: tuple[Term, ...]


@dataclass(frozen=True)
class InsertAction:
    """Inserts `text` into the output, but not into the model's context."""

    line: int
    text: str
    signal: Signal


@dataclass(frozen=True)
class BanAction:
    """Masks the logits of tokens while `signal` fires."""

    line: int
    variants: tuple[str, ...]
    """The texts of one item, such as "a" and " a". Empty if `pattern` selects the tokens."""
    pattern: BoundedPattern | None
    signal: Signal


@dataclass(frozen=True)
class PhraseAction:
    """Rewinds to the start of `text`, if `signal` fired at its first token."""

    line: int
    text: str
    signal: Signal


@dataclass(frozen=True)
class LoopGuard:
    """Rewinds to the start of a repetition loop in the last `window` tokens."""

    line: int
    window: int


type Action = OutAction | AddAction | InsertAction | BanAction | PhraseAction | LoopGuard


@dataclass(frozen=True)
class Rules:
    path: Path
    source: str
    gate_network: GateNetwork
    actions: tuple[Action, ...]
    exact_inputs: dict[str, ExactInput]
    probes: dict[str, Probe]
    conditions: dict[str, PromptCondition]

    def list_actions[Selected: Action](self, action_type: type[Selected]) -> list[Selected]:
        return [action for action in self.actions if isinstance(action, action_type)]

    def build_error(self, line: int, message: object) -> FinecutError:
        return build_line_error(self.path, line, message)


def build_line_error(path: Path, line: int, message: object) -> FinecutError:
    return FinecutError(f"Line {line} of {path}: {message}")


def list_signals(action: Action) -> list[Signal]:
    """Return the signals that `action` refers to."""
    if isinstance(action, OutAction | AddAction):
        return [term.signal for term in action.terms]
    return [] if isinstance(action, LoopGuard) else [action.signal]
