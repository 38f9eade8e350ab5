"""The `edit` commands, checked against the files that they write."""

import json

import numpy as np
import pytest

from finecut.audit.verify.verification import verify
from finecut.formats.architectures import Role
from finecut.formats.errors import FinecutError
from finecut.formats.io.directions import Directions, save_directions
from finecut.formats.layout.mapping import Weight, layout_of
from finecut.formats.manifest.schema import parse_manifest, read_manifest
from finecut.formats.opening import open_model
from finecut.formats.patch.component_steps import RankOneStep
from finecut.formats.patch.encoded_blocks import FloatRows
from finecut.formats.patch.patch import Patch
from finecut.formats.writer import write_model
from finecut.surgery.edit import build_scale_patch, edit, parse_sites
from tests.support import families, tiny

HIDDEN_SIZE = 128
RNG = np.random.default_rng(0)
DIRECTIONS = Directions("tiny", RNG.normal(size=(2, HIDDEN_SIZE)).astype(np.float32))
KEY = FloatRows.from_values(RNG.normal(0, 0.005, 2 * HIDDEN_SIZE))
PATCH_BUILDERS = {
    "head": lambda model: build_scale_patch(model, parse_sites("head", ["1.2"]), 0.5),
    "neurons": lambda model: build_scale_patch(model, parse_sites("neuron", ["0.3", "0.200"]), -2),
    "layer": lambda model: build_scale_patch(model, parse_sites("layer", ["1"]), 1.3),
    "along": lambda model: build_scale_patch(model, parse_sites("head", ["0.1"]), 0, DIRECTIONS),
    "keyed": lambda _: Patch(
        (RankOneStep(layer=1, key=KEY, value=FloatRows.from_values(DIRECTIONS.vectors[1])),)
    ),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    directory = families.write_directory(root / "bf16", "llama", hidden_size=HIDDEN_SIZE)
    return {
        "bf16": directory,
        "mlx": tiny.write_mlx(root / "mlx", directory, group_size=64),
        "Q4_0": families.write_gguf(
            root / "q4.gguf", "llama", hidden_size=HIDDEN_SIZE, ggml_type="Q4_0"
        ),
        "Q8_0": families.write_gguf(
            root / "q8.gguf", "llama", hidden_size=HIDDEN_SIZE, ggml_type="Q8_0"
        ),
    }


def write_and_check_patch(original, patch, output):
    """Write the patch, and assert that it verifies and changes exactly the declared regions.

    Return the smallest fraction of an update that survives rounding, and the manifest's edit.
    """
    written = write_model(original, patch, output)
    edited = open_model(written.path)
    declared_masks = {
        name: np.zeros(tensor.decode().shape, bool) for name, tensor in original.tensors.items()
    }
    for region in written.manifest.edits[-1].tensors:
        for rows in region.rows or [(0, None)]:
            for columns in region.columns or [(0, None)]:
                declared_masks[region.name][slice(*rows), slice(*columns)] = True
    for name, tensor in original.tensors.items():
        is_changed = tensor.decode() != edited.tensors[name].decode()
        assert (
            not (is_changed & ~declared_masks[name]).any()
            and is_changed.any() == declared_masks[name].any()
        ), name
    assert verify(original, edited).passed
    retained_fractions = []
    for update in patch.steps[0].list_updates(layout_of(original)):
        before, after = (layout_of(model).read(update.weight) for model in (original, edited))
        axes = zip((update.rows, update.columns), before.shape, strict=True)
        region_index = np.ix_(
            *(np.arange(count) if indices is None else indices for indices, count in axes)
        )
        expected = (
            np.outer(*update.outer_factors)
            if update.outer_factors
            else (update.gain - 1) * before[region_index]
        )
        retained_fractions.append(
            np.vdot((after - before)[region_index], expected) / np.vdot(expected, expected)
        )
    return min(retained_fractions), written.manifest.edits[-1]


@pytest.mark.parametrize("encoding", ["bf16", "mlx", "Q4_0", "Q8_0"])
@pytest.mark.parametrize("kind", PATCH_BUILDERS)
def test_every_edit_is_retained_and_verifies_in_every_encoding(models, encoding, kind, tmp_path):
    original = open_model(models[encoding])
    retained_fraction, _ = write_and_check_patch(
        original, PATCH_BUILDERS[kind](original), tmp_path / models[encoding].name
    )
    assert 0.85 < retained_fraction < 1.15


def test_manifest_declares_only_the_affected_blocks(models, tmp_path):
    for encoding, columns in ("bf16", (32, 64)), ("Q4_0", (32, 64)), ("mlx", (0, 64)):
        (head,) = edit(
            models[encoding], parse_sites("head", ["0.1"]), 0, tmp_path / encoding
        ).tensors
        assert (head.rows, head.columns) == (None, (columns,))
    (up,) = edit(models["Q4_0"], parse_sites("neuron", ["1.7"]), 2, tmp_path / "n.gguf").tensors
    assert (up.name, up.rows, up.columns) == ("blk.1.ffn_up.weight", ((7, 8),), None)


def test_verify_fails_on_undeclared_byte_or_different_gain(models, tmp_path):
    original, path = models["Q8_0"], tmp_path / "out.gguf"
    edit(original, parse_sites("head", ["0.0"]), 0.5, path)
    manifest_path = tmp_path / "claim.json"
    manifest_path.write_bytes(read_manifest(open_model(path)).dump().replace(b"0.5", b"0.6"))
    assert not verify(original, path, manifest=manifest_path).passed
    tiny.flip_byte(path, open_model(path).get_raw_arrays()["blk.0.attn_output.weight"].offset + 40)
    assert not verify(original, path).passed


def test_many_edits_of_one_quantized_tensor_replay_in_linear_time(models):
    model = original = open_model(models["mlx"])
    for _ in range(20):  # With each part computed on its own, this would take 3**20 steps.
        model = build_scale_patch(model, parse_sites("layer", ["0.mlp"]), -1).apply(model).after
    down = Weight(Role.DOWN, 0)
    assert np.array_equal(layout_of(model).read(down), layout_of(original).read(down))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("head --at 0.4 --gain 0", "head from 0 to 3"),
        ("head --at 2.0 --gain 0", "layer from 0 to 1"),
        ("neuron --at 1.256 --gain 0", "neuron from 0 to 255"),
        ("layer --at 1.3 --gain 0", "8.attn or 8.mlp"),
        ("head --at 1 --gain 0", "8.6 for head 6"),
        ("head --at=-1.0 --gain 0", "is not a valid head"),
        ("head --gain 0", "--at"),
        ("head --at 0.0 --gain 1", "changes nothing"),
        ("head --at 0.0 --gain nan", ", got nan"),
        ("head --at 0.0 --gain 1.001", "Rounding to BF16 would erase"),
        ("head --at 0.0 --gain 0 --top 2", "--from"),
        ("head --at 0.0 --gain 0 --data missing.jsonl", "missing.jsonl"),
    ],
)
def test_invalid_edit_is_rejected_without_output(finecut, models, arguments, message, tmp_path):
    outcome = finecut("edit", *arguments.split(), models["bf16"], "-o", tmp_path / "out")
    assert outcome.code == 2 and message in outcome.err
    assert not list(tmp_path.iterdir())


def test_overlapping_components_are_rejected(models, tmp_path):
    components = parse_sites("head", "0.1") + parse_sites("layer", "0.attn")
    with pytest.raises(FinecutError, match="must not overlap"):
        edit(models["bf16"], components, 0, tmp_path / "out")


def test_neurons_inside_experts_are_rejected(finecut, tmp_path):
    model = families.write_directory(tmp_path / "experts", "mixtral")
    outcome = finecut("edit", "neuron", model, "--at", "0.1", "--gain", 0, "-o", tmp_path / "out")
    assert outcome.code == 2 and "mixture of experts" in outcome.err


def test_ablating_an_ablated_head_is_rejected(models, tmp_path):
    edit(models["bf16"], parse_sites("head", ["0.0"]), 0, tmp_path / "once")
    with pytest.raises(FinecutError, match="zero already"):
        edit(tmp_path / "once", parse_sites("head", ["0.0"]), 0, tmp_path / "twice")


def test_direction_with_different_hidden_size_is_rejected(finecut, model_directory, tmp_path):
    save_directions(path := tmp_path / "wide.npz", DIRECTIONS)
    outcome = finecut(
        "edit",
        "layer",
        model_directory,
        "--at",
        0,
        "--gain",
        0,
        "--along",
        path,
        "-o",
        tmp_path / "o",
    )
    assert outcome.code == 2 and "hidden size 128" in outcome.err


ONES, ZEROS = (FloatRows.from_values(np.full(HIDDEN_SIZE, value)).model_dump() for value in (1, 0))
HEAD = {"kind": "head", "layer": 0, "index": 1}


@pytest.mark.parametrize(
    "step",
    [
        {"op": "scale", "sites": [], "gain": 0},
        {"op": "scale", "sites": [HEAD, HEAD], "gain": 0},
        {"op": "scale", "sites": [HEAD, {"kind": "attention", "layer": 0}], "gain": 0},
        {"op": "scale", "sites": [{"kind": "head", "layer": 0}], "gain": 0},
        {"op": "scale", "sites": [HEAD | {"index": -1}], "gain": 0},
        {"op": "scale", "sites": [HEAD | {"index": 4}], "gain": 0},
        {"op": "scale", "sites": [HEAD], "gain": 1e30},
        {"op": "scale_along", "sites": [HEAD], "gain": 0, "directions": ZEROS},
        {"op": "scale_along", "sites": [HEAD], "gain": 0, "directions": KEY.model_dump()},
        {"op": "scale_along", "sites": [HEAD, HEAD | {"layer": 1}], "gain": 0, "directions": ONES},
        {"op": "keyed_write", "layer": 0, "key": ONES, "value": ONES},
        {"op": "keyed_write", "layer": 9, "key": KEY.model_dump(), "value": ONES},
    ],
)
def test_invalid_manifest_step_is_rejected(models, step, tmp_path):
    model = open_model(models["bf16"])
    manifest = json.loads(
        write_model(model, PATCH_BUILDERS["head"](model), tmp_path / "out").manifest.dump()
    )
    manifest["edits"][0]["steps"] = [step]
    with pytest.raises(FinecutError):
        parse_manifest(json.dumps(manifest).encode(), "manifest").edits[0].patch.apply(model)
