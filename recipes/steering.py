"""The decoding hook that applies compiled rules to one completion."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from finecut.formats.quantization.encoding import Floats
from finecut.recipes.loops import MAX_LOOP_REWINDS
from finecut.recipes.net import Signal
from finecut.recipes.program import Program, TokenIdArray
from finecut.recipes.rules import (
    Action,
    AddAction,
    BanAction,
    InsertAction,
    LoopGuard,
    OutAction,
    PhraseAction,
    compute_gain,
)
from finecut.recipes.text_signals import (
    TokenByteBuffer,
    compute_next_token_signals,
    compute_text_signals,
    list_active_probes,
)
from finecut.runtime.decoding import Hook, Rewind
from finecut.runtime.engine import ForwardHook

type Event = dict[str, Any]
type _LogitEdit = tuple[Action, TokenIdArray | list[int]]
"""An action, and the tokens whose logits it changes."""

EVENT_KINDS: dict[type[Action], str] = {
    AddAction: "add",
    BanAction: "ban",
    InsertAction: "insert",
    LoopGuard: "loopguard",
    OutAction: "out",
    PhraseAction: "phrase",
}
"""The serialized `kind` of each action's events. `audit events` reads these values."""


class _ForcedTokens(NamedTuple):
    """The remaining tokens of an `out` text whose first token was generated."""

    action: OutAction
    token_ids: tuple[int, ...]


@dataclass
class _PositionState:
    """The signals and actions at one token position. A rewind discards the later positions."""

    text_signals: frozenset[Signal]
    previous_lookahead: frozenset[Signal] = frozenset()
    """The previous position's probes and `next` inputs. Forward hooks use these, because they run
    before this position's own can be evaluated."""
    forced: _ForcedTokens | None = None
    rewind_masks: list[_LogitEdit] = field(default_factory=list)
    """The tokens that rewinds to this position have banned."""
    applied_adds: list[AddAction] = field(default_factory=list)
    firing: frozenset[Signal] = frozenset()
    events: list[Event] = field(default_factory=list)


class RuleHook(Hook):
    """Applies the rules, and records an event where one changes a token, a layer or the text.

    After `max_rewinds` rewinds, the next one ends the completion at its target position.
    """

    def __init__(
        self, program: Program, prompt_length: int, starts_in_thinking: bool, max_rewinds: int
    ) -> None:
        self.output_text = TokenByteBuffer()
        """The generated text, with insertions."""
        self._generated_text = TokenByteBuffer()
        self._program, self._rules = program, program.rules
        self._prompt_length = prompt_length
        self._starts_in_thinking = starts_in_thinking
        self._remaining_rewinds = max_rewinds
        self._states = [_PositionState(compute_text_signals(self._rules, b"", starts_in_thinking))]
        self._condition_signals: dict[str, Signal] = {}
        self._loop_count = 0
        self._lookahead_signals: frozenset[Signal] = frozenset()
        self._logit_edits: list[_LogitEdit] = []
        self._unsteered_id: int | None = None
        """The token that the unedited logits give at this position, if it had to be sampled."""
        condition_layers = {condition.layer for condition in self._rules.conditions.values()}
        self._add_layers = {action.layer for action, _ in program.add_actions}
        self.taps: dict[int, ForwardHook] = {
            layer: partial(self._apply_layer_rules, layer)
            for layer in condition_layers | self._add_layers
        }

    @property
    def events(self) -> Iterator[Event]:
        previous_adds: list[AddAction] = []
        for position, state in enumerate(self._states):
            for action in state.applied_adds:
                if action not in previous_adds:  # One event covers consecutive positions.
                    yield _build_event(action, position)
            yield from state.events
            previous_adds = state.applied_adds

    def start(self, draw: Callable[[Floats, int], int]) -> None:
        self._sample_token = draw

    def before(self, tokens: Sequence[int], hidden: Floats, logits: Floats) -> Rewind | None:
        position, state = len(tokens), self._states[-1]
        for layer in self.taps.keys() - self._add_layers:  # Its prompt condition is evaluated.
            del self.taps[layer]
        self._unsteered_id = None
        if self._program.needs_lookahead:
            self._unsteered_id = self._sample_token(logits, position)
            next_piece = self._program.get_piece(self._unsteered_id)
            self._lookahead_signals = self._compute_lookahead_signals(hidden, next_piece)
        inputs = state.text_signals.union(self._lookahead_signals, self._condition_signals.values())
        state.firing = self._rules.gate_network.evaluate(inputs)

        bans = [(ban, ids) for ban, ids in self._program.ban_actions if ban.signal in state.firing]
        masks: list[_LogitEdit] = [*state.rewind_masks, *bans, *self._list_loop_masks(tokens)]
        biases = [] if state.forced else self._list_logit_biases(state.firing)
        self._logit_edits = [*masks, *((action, [ids[0]]) for _, action, ids in biases)]
        if self._unsteered_id is None and (self._logit_edits or state.forced):
            self._unsteered_id = self._sample_token(logits, position)
        for gain, _, out_ids in biases:
            logits[out_ids[0]] += gain
        for _, masked_ids in masks:
            logits[masked_ids] = -np.inf
        if state.forced and logits[forced_id := state.forced.token_ids[0]] > -np.inf:
            self._logit_edits.append((state.forced.action, [forced_id]))
            logits[:], logits[forced_id] = -np.inf, 0
        if masks and logits.max() == -np.inf:
            return self._end_completion(masks[0][0], position)
        return None

    def after(self, tokens: Sequence[int]) -> Rewind | None:
        position, token_id, state = len(tokens) - 1, tokens[-1], self._states[-1]
        if self._logit_edits and token_id != self._unsteered_id:
            direct_causes = (
                action
                for action, edited_ids in self._logit_edits
                if self._unsteered_id in edited_ids or token_id in edited_ids
            )
            cause = next(direct_causes, self._logit_edits[0][0])
            state.events = [_build_event(cause, position, instead_of=self._unsteered_id)]
        piece, inserted = self._program.get_piece(token_id) or b"", b""
        # An insertion must not split an `out` text or a UTF-8 character.
        if not (state.forced or b"\x80" <= piece[:1] < b"\xc0"):
            for insert in self._program.insert_actions:
                if insert.signal in state.firing:
                    state.events.append(_build_event(insert, position, text=insert.text))
                    inserted += insert.text.encode()
        self._generated_text.append(piece)
        self.output_text.append(inserted + piece)
        text_signals = compute_text_signals(
            self._rules, self._generated_text.data, self._starts_in_thinking
        )
        forced = self._find_forced_tokens(state, token_id)
        self._states.append(_PositionState(text_signals, self._lookahead_signals, forced))
        return self._rewind_on_phrase(tokens) or self._rewind_on_loop(tokens)

    def _compute_lookahead_signals(
        self, hidden: Floats, next_piece: bytes | None
    ) -> frozenset[Signal]:
        """Return the signals that depend on the unsteered next token: probes and `next` inputs."""
        active_names = list_active_probes(self._rules, self._generated_text.data, next_piece)
        probe_signals = frozenset(
            Signal(name, name in active_names and self._program.linear_probes[name].predict(hidden))
            for name in self._rules.probes
        )
        return probe_signals.union(compute_next_token_signals(self._rules, next_piece or b""))

    def _list_logit_biases(
        self, firing: frozenset[Signal]
    ) -> list[tuple[float, OutAction, tuple[int, ...]]]:
        """Return the gain, action and tokens of each `out` rule whose gain is not zero."""
        return [
            (gain, action, token_ids)
            for action, token_ids in self._program.out_actions
            if (gain := compute_gain(action.terms, firing))
        ]

    def _find_forced_tokens(self, state: _PositionState, token_id: int) -> _ForcedTokens | None:
        """If `token_id` starts or continues an `out` text with a positive gain, force the rest."""
        candidates: list[tuple[OutAction, tuple[int, ...]]]
        if state.forced:
            candidates = [state.forced]
        else:
            biases = sorted(self._list_logit_biases(state.firing), key=lambda bias: -bias[0])
            candidates = [(action, token_ids) for gain, action, token_ids in biases if gain > 0]
        for action, token_ids in candidates:
            if token_ids[0] == token_id:
                return _ForcedTokens(action, token_ids[1:]) if len(token_ids) > 1 else None
        return None

    def _rewind_on_phrase(self, tokens: Sequence[int]) -> Rewind | None:
        """The search is on bytes, so it detects every tokenization of a phrase."""
        text = self.output_text
        for action, phrase in self._program.phrase_actions:
            offset = max(text.token_offsets[-1] - len(phrase) + 1, 0) - 1
            while (offset := text.data.find(phrase, offset + 1)) >= 0:
                position = text.find_token_index(offset)
                if action.signal in self._states[position].firing:
                    masked_ids = [tokens[position], *self._program.find_tokens_containing(phrase)]
                    return self._rewind_to(position, action, masked_ids)
        return None

    def _rewind_on_loop(self, tokens: Sequence[int]) -> Rewind | None:
        if self._loop_count >= MAX_LOOP_REWINDS:
            return None
        for guard, finder in self._program.loop_guards:
            position = finder.find_rewind_position(tokens, has_looped=self._loop_count > 0)
            if position is not None:
                self._loop_count += 1
                return self._rewind_to(position, guard, [tokens[position]])
        return None

    def _list_loop_masks(self, tokens: Sequence[int]) -> list[_LogitEdit]:
        """Once the completion has looped, return the tokens that would start another repeat."""
        if not (self._loop_count and tokens):
            return []
        masks: list[_LogitEdit] = []
        for guard, finder in self._program.loop_guards:
            can_rewind = self._loop_count < MAX_LOOP_REWINDS
            repeating_ids = [] if can_rewind else finder.list_repeating_tokens(tokens)
            if token_ids := repeating_ids + finder.list_duplicate_item_tokens(tokens):
                masks.append((guard, token_ids))
        return masks

    def _rewind_to(
        self, position: int, action: PhraseAction | LoopGuard, masked_ids: list[int]
    ) -> Rewind:
        del self._states[position + 1 :]
        self._generated_text.truncate(position)
        self.output_text.truncate(position)
        self._states[position].rewind_masks.append((action, masked_ids))
        self._states[position].events = []
        self._remaining_rewinds -= 1
        if self._remaining_rewinds < 0:
            return self._end_completion(action, position)
        return Rewind(position)

    def _end_completion(self, action: Action, position: int) -> Rewind:
        self._states[position].events = [_build_event(action, position, ended=True)]
        return Rewind(position, stop=True)

    def _apply_layer_rules(self, layer: int, hidden_states: Floats, start: int) -> Floats | None:
        """The forward hook: evaluate the layer's prompt conditions, and add its directions.

        It uses only the last row, which is the prompt's last token or a token of the completion.
        """
        position = start + len(hidden_states) - self._prompt_length
        if position < 0:
            return None
        for name, condition in self._rules.conditions.items():
            if condition.layer == layer and name not in self._condition_signals:
                value = self._program.linear_probes[name].predict(hidden_states[-1])
                self._condition_signals[name] = Signal(name, value)
        # If the cache cannot be trimmed, a rewind recomputes the prompt. To reproduce the first
        # pass, the conditions of higher layers must be unknown again at position 0.
        known_conditions = (
            signal
            for name, signal in self._condition_signals.items()
            if position or self._rules.conditions[name].layer <= layer
        )
        state = self._states[position]
        inputs = state.text_signals.union(state.previous_lookahead, known_conditions)
        firing = self._rules.gate_network.evaluate(inputs)
        for action, vector in self._program.add_actions:
            if action.layer == layer and (gain := compute_gain(action.terms, firing)):
                hidden_states[-1] += gain * vector
                if action not in state.applied_adds:
                    state.applied_adds.append(action)
        return hidden_states


def _build_event(action: Action, position: int, **details: object) -> Event:
    return {"position": position, "kind": EVENT_KINDS[type(action)], "line": action.line, **details}
