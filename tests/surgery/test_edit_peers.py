"""K-quant edits and control vectors in llama.cpp, and ablation effects in transformers."""

import subprocess

import numpy as np
import pytest

from finecut.audit.verify.verification import verify
from finecut.formats.errors import FinecutError
from finecut.formats.gguf.control_vector import save_control_vector
from finecut.formats.io.directions import Directions
from finecut.formats.opening import open_model
from finecut.formats.patch.component_steps import RankOneStep
from finecut.formats.patch.encoded_blocks import FloatRows
from finecut.formats.patch.patch import Patch
from finecut.formats.quantization import ggml
from finecut.runtime.loading import load_engine
from finecut.runtime.prompts.prompt import Message, Prompt
from finecut.runtime.tokenization.chat_template import ChatStyle
from finecut.surgery.edit import build_scale_patch, parse_sites
from finecut.surgery.find.ranking import find
from tests.support import families, programs, tiny
from tests.surgery.test_edit import write_and_check_patch

pytestmark = pytest.mark.peers

DIRECTIONS = Directions("tiny", np.random.default_rng(0).normal(size=(2, 256)).astype(np.float32))


@pytest.fixture(scope="module")
def float_gguf(tmp_path_factory):
    return families.write_gguf(tmp_path_factory.mktemp("k") / "f32.gguf", "llama", hidden_size=256)


@pytest.mark.parametrize("encoding", ["Q4_K", "Q6_K"])
def test_k_quant_edits_run_in_llama_cpp_and_verify_without_it(
    float_gguf, encoding, tmp_path, monkeypatch
):
    path = programs.quantize_gguf(float_gguf, tmp_path / "quantized.gguf", encoding, "--pure")
    model, head = open_model(path), parse_sites("head", ["0.1"])
    assert model.tensors["blk.0.attn_output.weight"].encoding.name == encoding
    key, value = (
        FloatRows.from_values(np.cos(np.arange(512)) / 2000),
        FloatRows.from_values(DIRECTIONS.vectors[0]),
    )
    patches = {
        "weaker": build_scale_patch(model, head, 0.5),
        "stronger": build_scale_patch(model, head, 2),
        "layer": build_scale_patch(model, parse_sites("layer", ["1"]), 3),
        "along": build_scale_patch(model, head, 0, DIRECTIONS),
        "keyed": Patch((RankOneStep(layer=0, key=key, value=value),)),
    }
    before, names_with_encoded_blocks = load_engine(model).compute_hidden_states([5, 6, 7]), set()
    for name, patch in patches.items():
        retained_fraction, manifest_edit = write_and_check_patch(
            model, patch, tmp_path / f"{name}.gguf"
        )
        after = load_engine(open_model(tmp_path / f"{name}.gguf")).compute_hidden_states([5, 6, 7])
        assert 0.85 < retained_fraction < 1.15
        assert np.isfinite(after).all() and (after != before).any()
        names_with_encoded_blocks |= {name} if manifest_edit.steps[0].recordings else set()
    assert {"stronger"} <= names_with_encoded_blocks <= {"stronger", "along"}

    monkeypatch.setattr(ggml, "load_library", lambda: None)
    monkeypatch.setattr(ggml, "get_decoder", lambda code: None)
    assert all(verify(path, tmp_path / f"{name}.gguf").passed for name in patches)
    with pytest.raises(FinecutError, match="`llama` extra"):
        patches["stronger"].apply(model)


def test_llama_cpp_reads_the_control_vector(float_gguf, tmp_path):
    (text := tmp_path / "text.txt").write_text(tiny.TEXT * 6)
    save_control_vector(tmp_path / "v.gguf", open_model(float_gguf), DIRECTIONS, [1])

    def compute_logits(*options):
        command = ["llama-perplexity", "-m", float_gguf, "-f", text, "-c", "32", "-t", "1"]
        command += [*options, "--kl-divergence-base", "logits"]
        subprocess.run(command, check=True, capture_output=True, cwd=tmp_path)
        return (tmp_path / "logits").read_bytes()

    steered, unsteered = (
        compute_logits("--control-vector-scaled", f"v.gguf:{scale}") for scale in (5, 0)
    )
    assert compute_logits() == unsteered != steered


def test_head_ablation_effect_matches_transformers(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    directory = families.write_directory(tmp_path / "model", "qwen3")
    example = Prompt((Message("user", "Paris is"),), positive=" the capital", negative=" on")
    best = find(directory, "head", [example], text="end", style=ChatStyle(raw=True)).sites[0]
    network = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    network.requires_grad_(False)

    def compute_log_likelihood(completion):
        tokens = tiny.build_tokenizer().encode(example.text + completion).ids
        log_probs = network(torch.tensor([tokens])).logits[0].log_softmax(-1)
        prompt_length = len(tiny.build_tokenizer().encode(example.text).ids)
        return sum(
            log_probs[position - 1, tokens[position]].item()
            for position in range(prompt_length, len(tokens))
        )

    before = compute_log_likelihood(example.positive) - compute_log_likelihood(example.negative)
    output_projection = network.model.layers[best.layer].self_attn.o_proj.weight
    output_projection[:, 16 * best.index : 16 * best.index + 16] = 0
    after = compute_log_likelihood(example.positive) - compute_log_likelihood(example.negative)
    assert best.effect == pytest.approx(before - after, abs=1e-3)
