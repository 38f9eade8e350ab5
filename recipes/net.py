"""The gates of a rule file, evaluated as a small network of threshold units."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple


class Signal(NamedTuple):
    """A Boolean literal: `name` if `value` is true, and `!name` otherwise."""

    name: str
    value: bool = True

    def __invert__(self) -> Signal:
        return Signal(self.name, not self.value)


ALWAYS = Signal("always")


@dataclass(frozen=True)
class Gate:
    """Fires if at least `threshold` of its signals do: one for `any`, and every one for `all`."""

    name: str
    layer: int
    signals: tuple[Signal, ...]
    threshold: int


class GateNetwork:
    def __init__(self, gates: Iterable[Gate]) -> None:
        self.gates = sorted(gates, key=lambda gate: gate.layer)
        # Few combinations of inputs occur in practice, so a decoding step costs one cache lookup.
        self.evaluate = lru_cache(maxsize=4096)(self._evaluate)

    def _evaluate(self, inputs: frozenset[Signal]) -> frozenset[Signal]:
        """Return every signal that fires, given the signals of the inputs.

        The logic is three-valued. An omitted input is unknown, and so is a gate whose value depends
        on it: neither `gate` nor `!gate` fires.
        """
        firing = {ALWAYS, *inputs}
        for gate in self.gates:
            if sum(signal in firing for signal in gate.signals) >= gate.threshold:
                firing.add(Signal(gate.name))
            elif sum(~signal not in firing for signal in gate.signals) < gate.threshold:
                firing.add(Signal(gate.name, False))
        return frozenset(firing)
