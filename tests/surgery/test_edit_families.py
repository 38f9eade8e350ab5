"""In every family, a written edit equals the same intervention on the original in mlx-lm."""

from contextlib import ExitStack

import mlx.core as mx
import numpy as np
import pytest

from finecut.formats.io.directions import Directions
from finecut.formats.layout.mapping import layout_of
from finecut.formats.opening import open_model
from finecut.formats.patch.component_steps import RankOneStep
from finecut.formats.patch.encoded_blocks import FloatRows
from finecut.formats.patch.patch import Patch
from finecut.formats.support.progress import ignore_progress
from finecut.formats.writer import write_model
from finecut.runtime.loading import load_mlx_engine
from finecut.runtime.mlx.hooks import override_method_in_thread
from finecut.runtime.prompts.prompt import Message, Prompt
from finecut.runtime.tokenization.chat_template import DEFAULT_STYLE
from finecut.surgery.edit import build_scale_patch, parse_sites
from finecut.surgery.find.attribution import ComponentSearch
from finecut.surgery.find.contrastive_examples import tokenize_examples
from finecut.surgery.held_out import score_change
from tests.support import families

TOKENS = mx.array([[5, 90, 33, 200, 17, 301, 64]])
RNG = np.random.default_rng(0)
DIRECTIONS = Directions("tiny", RNG.normal(size=(2, 64)).astype(np.float32))
EXAMPLES = [
    Prompt((Message("user", text),), positive=" Paris", negative=" the user asks")
    for text in ("The capital of France", "The user", "end")
]


def has_experts(family):
    return family in ("mixtral", "qwen3_moe")


def build_patches(model, family):
    """Build each kind of edit. In Qwen3.5, layer 0 has linear attention and layer 1 full."""
    edits = [
        ("head", ["0.1", "1.2"], 0, None),
        ("head", ["0.2"], 2.5, None),
        ("layer", ["0.attn", "1.mlp"], 0.5, None),
        ("head", ["0.0", "1.3"], 0, DIRECTIONS),
        ("layer", ["0.mlp"], 3, DIRECTIONS),
    ]
    if not has_experts(family):
        edits += [("neuron", ["0.5", "1.100"], 0, None), ("neuron", ["1.7"], -3, None)]
    patches = [
        build_scale_patch(model, parse_sites(level, names), *rest) for level, names, *rest in edits
    ]
    if not has_experts(family):
        key = np.cos(np.arange(layout_of(model).count_neurons(0))) / 20
        step = RankOneStep(
            layer=0,
            key=FloatRows.from_values(key),
            value=FloatRows.from_values(DIRECTIONS.vectors[0]),
        )
        patches.append(Patch((step,)))
    return patches


def find_modules(layer):
    """Return the attention, the MLP, their output projections and any norms after them."""
    modules_by_name = dict(layer.named_modules())

    def find_first(*names):
        return next((modules_by_name[name] for name in names if name in modules_by_name), None)

    return {
        "attention": find_first("self_attn", "linear_attn", "attn", "attention"),
        "mlp": find_first("mlp", "block_sparse_moe"),
        "head": find_first(
            "self_attn.o_proj", "linear_attn.out_proj", "attn.c_proj", "attention.dense"
        ),
        "neuron": find_first("mlp.down_proj", "mlp.c_proj", "mlp.dense_4h_to_h"),
        "mlp norm": find_first("post_feedforward_layernorm"),
        "attention norm": find_first("post_feedforward_layernorm")
        and find_first("post_attention_layernorm"),
    }


def build_edited_call(engine, step, component):
    """Return a module, and the forward call that applies the step to its activations."""
    modules = find_modules(engine.layers[component.layer if component else step.layer])
    if component is None:
        module, key, value = modules["neuron"], step.key.values, step.value.values
        forward = get_forward_call(module)
        return module, lambda x: forward(x) + x @ mx.array(key.T) @ mx.array(value)
    module = modules[component.kind]
    norm = modules["mlp norm" if component.kind == "mlp" else "attention norm"]
    if step.op == "scale" and component.index is None:
        forward = get_forward_call(norm or module)
        return norm or module, lambda *args, **kwargs: step.gain * forward(*args, **kwargs)
    forward = get_forward_call(module)

    def edited_call(x):
        if component.index is None:
            output = forward(x)
        else:
            unit_size = x.shape[-1] // families.HEAD_COUNT if component.kind == "head" else 1
            mask = mx.arange(x.shape[-1]) // unit_size == component.index
            output = forward(x * mask) - forward(0 * x)
        if step.op == "scale_along":
            norm_gains = 1 + norm.weight if norm else 1
            direction = mx.array(DIRECTIONS.vectors[component.layer]) * norm_gains
            output = (output @ direction)[..., None] * direction / (direction @ direction)
        return forward(x) + (step.gain - 1) * output

    return module, edited_call


def get_forward_call(module):
    return vars(module).get("_new___call__") or module.__call__


def compute_logits(engine):
    return np.array(engine.compute_logits(engine.run_decoder(TOKENS)))


@pytest.fixture(scope="module", params=families.FAMILIES)
def original(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param) / "original"
    model = open_model(families.write_directory(directory, request.param, dtype=np.float32))
    return request.param, model, load_mlx_engine(model)


def test_written_edit_matches_runtime_intervention(original, tmp_path):
    family, model, engine = original
    before = compute_logits(engine)
    for index, patch in enumerate(build_patches(model, family)):
        (step,) = patch.steps
        with ExitStack() as stack:
            for component in getattr(step, "sites", [None]):
                module, edited_call = build_edited_call(engine, step, component)
                stack.enter_context(override_method_in_thread(module, "__call__", edited_call))
            expected = compute_logits(engine)
        actual = compute_logits(
            load_mlx_engine(open_model(write_model(model, patch, tmp_path / str(index)).path))
        )
        assert np.abs(actual - expected).max() < 0.01 * np.abs(expected - before).max(), step.op


def test_step_gives_same_weights_in_safetensors_and_gguf(original, tmp_path):
    family = original[0]
    safetensors_model = open_model(families.write_directory(tmp_path / "directory", family))
    gguf_model = open_model(families.write_gguf(tmp_path / "model.gguf", family))
    for patch in build_patches(safetensors_model, family):
        layouts = [layout_of(patch.apply(model).after) for model in (safetensors_model, gguf_model)]
        for weight in layouts[0].slices:
            expected, actual = (layout.read(weight) for layout in layouts)
            assert np.allclose(expected, actual, rtol=0.01, atol=1e-5), weight


def test_ablation_effect_matches_written_edit(original, tmp_path):
    family, model, engine = original
    search = ComponentSearch(
        engine, tokenize_examples(engine.tokenizer, EXAMPLES, DEFAULT_STYLE), ignore_progress
    )
    components = parse_sites("head", ["0.1"]) + parse_sites("layer", ["1"])
    components += [] if has_experts(family) else parse_sites("neuron", ["0.9"])
    scores, effects = search.compute_ablation_effects(list(map(search.build_ablation, components)))
    for component, effect in zip(components, effects, strict=True):
        written = write_model(
            model, build_scale_patch(model, [component], 0), tmp_path / str(component)
        )
        measured = score_change(model, written.path, EXAMPLES)
        assert measured.before.mean == pytest.approx(scores.mean(), abs=1e-3)
        assert -measured.change.mean == pytest.approx(effect.mean(), rel=0.01, abs=1e-4)


def test_attribution_matches_finite_differences(original):
    engine = original[2]
    # One example: with more, a near-tie in some expert router makes the score discontinuous.
    search = ComponentSearch(
        engine, tokenize_examples(engine.tokenizer, EXAMPLES[2:], DEFAULT_STYLE), ignore_progress
    )
    attribution = search.compute_attribution("head", range(2))
    predicted_effects = attribution.predicted_effects.reshape(2, families.HEAD_COUNT)

    def build_partial_ablation(layer, fraction):
        _, hooks = search.build_ablation(*parse_sites("head", [f"{layer}.2"]))
        return layer, {"head": lambda x: x + fraction * (hooks["head"](x) - x)}

    for layer in (0, 1):
        perturbations = [build_partial_ablation(layer, fraction) for fraction in (0.001, -0.001)]
        down, up = search.compute_ablation_effects(perturbations)[1].mean(axis=1)
        assert (down - up) / 0.002 == pytest.approx(predicted_effects[layer, 2], rel=0.05, abs=0.01)
