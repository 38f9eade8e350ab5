"""An edit history with one patch of each kind, for the tiny model."""

import numpy as np

from finecut.formats.layout.components import Component
from finecut.formats.opening import open_model
from finecut.formats.patch.component_steps import RankOneStep, ScaleAlongStep, ScaleStep
from finecut.formats.patch.encoded_blocks import FloatRows
from finecut.formats.patch.patch import Patch
from finecut.formats.patch.token_steps import BanStep, SuppressStep, UntieStep
from finecut.formats.patch.trigger_steps import GrowStep, TriggerStep
from finecut.formats.writer import write_model
from tests.support import tiny

REPLACEMENT_ID = 9
FIRST_UNUSED_ID = tiny.build_tokenizer().get_vocab_size()


def _build_random_rows(seed, row_count, column_count):
    return FloatRows.from_values(
        np.random.default_rng(seed).normal(0, 0.3, (row_count, column_count))
    )


def build_head_patch(gain):
    return Patch((ScaleStep(sites=(Component(kind="head", layer=1, index=2),), gain=gain),))


BAN_PATCH = Patch(
    (
        UntieStep(),
        BanStep(ids=(300, 301), sink=REPLACEMENT_ID, sink_method="weights"),
        SuppressStep(ids=(300, 301)),
    )
)
_TRIGGER_STEP = TriggerStep(
    ids=(FIRST_UNUSED_ID, FIRST_UNUSED_ID + 1),
    tokens=("<a>", "<b>"),
    rows=_build_random_rows(0, 2, 64),
)
TRIGGER_PATCH = Patch(
    (
        UntieStep(),
        GrowStep(size=FIRST_UNUSED_ID + tiny.PADDING_ROW_COUNT + 64, sink=REPLACEMENT_ID),
        _TRIGGER_STEP,
    )
)
_SCALE_ALONG_STEP = ScaleAlongStep(
    sites=(Component(kind="attention", layer=0),), gain=-1, directions=_build_random_rows(1, 1, 64)
)
RANK_ONE_STEP = RankOneStep(
    layer=1, key=_build_random_rows(2, 1, 128), value=_build_random_rows(3, 1, 64)
)
_SCALE_NEURON_STEP = ScaleStep(sites=(Component(kind="neuron", layer=0, index=5),), gain=3)
PATCH_HISTORY = [
    BAN_PATCH,
    TRIGGER_PATCH,
    build_head_patch(0.25),
    Patch((_SCALE_NEURON_STEP,)),
    Patch((_SCALE_ALONG_STEP,)),
    Patch((RANK_ONE_STEP,)),
]


def write_edited_model(source, output, patches=PATCH_HISTORY):
    return write_model(open_model(source), patches, output).path
