"""Label the positions of a completion at which each probe should fire."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from finecut.recipes.net import Signal
from finecut.recipes.program import Program
from finecut.recipes.rules import OutAction
from finecut.recipes.text_signals import (
    compute_next_token_signals,
    compute_text_signals,
    decode_complete_characters,
    list_active_probes,
)

_UNLABELLED_TAIL_LENGTH = 2
"""This many final tokens of a truncated completion have too little text after them for a label."""


@dataclass
class LabelledCompletion:
    tokens: list[int] = field(default_factory=list)
    """The completion, with the texts of `out` rules inserted."""
    labels: list[tuple[str, int, bool]] = field(default_factory=list)
    """A probe's name, a position at which it is active, and whether it should fire there."""


def label_completion(
    program: Program, token_ids: Sequence[int], has_eos: bool, starts_in_thinking: bool
) -> LabelledCompletion:
    """`token_ids` excludes the EOS token, and `has_eos` is whether one followed."""
    rules = program.rules
    pieces = [program.tokenizer.get_token_bytes(token_id) for token_id in token_ids]
    full_text = b"".join(pieces).decode(errors="replace")
    result = LabelledCompletion()
    # The text so far, without and with the texts of `out` rules.
    original_prefix, steered_prefix = bytearray(), bytearray()
    for index in range(len(pieces) + 1 if has_eos else len(pieces) - _UNLABELLED_TAIL_LENGTH):
        piece = pieces[index] if index < len(pieces) else None
        offset = len(decode_complete_characters(original_prefix)[0])
        labels = {
            name: rules.probes[name].matches(full_text, offset)
            for name in list_active_probes(rules, steered_prefix, piece)
        }
        result.labels += [(name, len(result.tokens), label) for name, label in labels.items()]
        exact_signals = compute_text_signals(rules, steered_prefix, starts_in_thinking).union(
            compute_next_token_signals(rules, piece or b"")
        )
        firing_probes = {name for name, label in labels.items() if label}
        if out_ids := _select_out_tokens(program, exact_signals, firing_probes):
            result.tokens += out_ids
            steered_prefix += b"".join(map(program.tokenizer.get_token_bytes, out_ids))
            # The patterns may also match after the inserted text, where no probe must fire again.
            still_active = list_active_probes(rules, steered_prefix, piece)
            result.labels += [(name, len(result.tokens), False) for name in still_active]
        result.tokens += token_ids[index : index + 1]
        original_prefix += piece or b""
        steered_prefix += piece or b""
    return result


def _select_out_tokens(
    program: Program, exact_signals: frozenset[Signal], firing_probes: set[str]
) -> tuple[int, ...]:
    """Return the tokens of the `out` rule whose gain `firing_probes` increase most, if any."""

    def estimate_gain(action: OutAction, probe_names: set[str]) -> float:
        probe_signals = (Signal(name, name in probe_names) for name in program.rules.probes)
        firing = program.rules.gate_network.evaluate(exact_signals.union(probe_signals))
        # Prompt conditions are unknown here, so a term counts unless its negation fires.
        return sum(term.gain for term in action.terms if ~term.signal not in firing)

    increases = (
        (estimate_gain(action, firing_probes) - estimate_gain(action, set()), token_ids)
        for action, token_ids in program.out_actions
    )
    increase, token_ids = max(increases, key=lambda pair: pair[0], default=(0.0, ()))
    return token_ids if increase > 0 else ()
