"""A Patch is a sequence of steps. Applying one is lazy: it copies no tensor, and writes no file."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.patch.component_steps import RankOneStep, ScaleAlongStep, ScaleStep
from finecut.formats.patch.steps import Region
from finecut.formats.patch.token_steps import BanStep, SuppressStep, UntieStep
from finecut.formats.patch.trigger_steps import GrowStep, TriggerStep

MAX_REPLAY_STEPS = 400
"""A replay reads each tensor through all earlier steps, so the recursion limit applies."""

Step = Annotated[
    UntieStep
    | BanStep
    | SuppressStep
    | GrowStep
    | TriggerStep
    | ScaleStep
    | ScaleAlongStep
    | RankOneStep,
    Field(discriminator="op"),
]


@dataclass(frozen=True)
class AppliedPatch:
    patch: Patch
    before: Checkpoint
    after: Checkpoint
    regions: list[Region]
    """Declared by the steps, never derived by comparing `before` with `after`."""


@dataclass(frozen=True)
class Patch:
    steps: tuple[Step, ...]

    def apply(self, model: Checkpoint) -> AppliedPatch:
        edited, regions, steps = model, [], []
        for step in self.steps:
            steps.append(step := step.with_encoded_blocks(edited))
            previous, edited = edited, step.apply(edited)
            regions += step.list_regions(previous)
            regions += [Region(name) for name in edited.tensors if name not in previous.tensors]
        return AppliedPatch(Patch(tuple(steps)), model, edited, regions)


def check_step_count(model: Checkpoint, patches: Iterable[Patch]) -> None:
    """Raise FinecutError if `patches` have more steps than one replay on `model` supports."""
    if (step_count := sum(len(patch.steps) for patch in patches)) > MAX_REPLAY_STEPS:
        raise FinecutError(
            f"The edits of {model.name} have {step_count:,} steps, and at most "
            f"{MAX_REPLAY_STEPS} steps can be applied at once. "
            "Start from a model that already has the earlier edits."
        )
