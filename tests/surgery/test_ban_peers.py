"""Bans in real models, run in third-party runtimes.

Only the transformers test writes a suppress list, to check that transformers reads it.
"""

import os
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

from finecut.audit.diff.comparison import diff
from finecut.audit.verify.verification import verify
from finecut.formats.opening import open_model
from finecut.surgery.ban import ban
from finecut.surgery.selection.selectors import Selectors, select
from tests.support import tiny
from tests.support.programs import SMOL, run_program, start_llama_server
from tests.surgery.test_ban import PARIS, assert_ban_guarantee, compute_mlx_logits
from tests.surgery.test_selection import can_encode, list_remaining_tokens

pytestmark = pytest.mark.peers
PROMPT = "The crowd sang Paris, Paris, Paris, Paris, Paris. The capital of France is"
CHAT_REQUEST = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}


@pytest.fixture(scope="module")
def smol_directory():
    return open_model(SMOL).path


@pytest.fixture(scope="module")
def prompt_ids(smol_directory):
    return Tokenizer.from_file(str(smol_directory / "tokenizer.json")).encode(PROMPT).ids


@pytest.fixture(scope="module")
def banned_q4(smol_q4, tmp_path_factory):
    """The Q4_K_M original, its banned copy, and the `BanResult`."""
    banned = tmp_path_factory.mktemp("gguf") / "banned.gguf"
    return smol_q4, banned, ban(smol_q4, PARIS, banned, suppress_list=False)


def assert_paris_is_banned(before, after, result):
    assert_ban_guarantee(before, after, result)
    assert np.isin(before.argmax(axis=1), result.selection.ids).any()
    assert not np.isin(after.argmax(axis=1), result.selection.ids).any()


def compute_llama_logits(path, tokens):
    from llama_cpp import Llama

    model = Llama(str(path), n_ctx=64, logits_all=True, verbose=False)
    model.eval(tokens)
    return model.scores[: len(tokens)].copy()


def test_q4_k_m_ban_is_effective_in_llama_cpp_python(banned_q4, prompt_ids):
    original, banned, result = banned_q4
    assert result.replacement.method == "model_run"
    assert_paris_is_banned(
        compute_llama_logits(original, prompt_ids), compute_llama_logits(banned, prompt_ids), result
    )


def test_banned_token_does_not_win_on_a_prompt_that_repeats_an_unlikely_token(banned_q4):
    from llama_cpp import Llama

    original, banned, result = banned_q4
    vocabulary = open_model(original).vocabulary
    names = ["ChannelType", *map(vocabulary.format_token, result.replacement.mean_of or ())]
    model = Llama(str(banned), n_ctx=128, logits_all=True, verbose=False)
    for name in names[:12]:
        prompt = f"if c.type=={name}.text: pass\nif c.type=={name}.voice: pass\nif c.type=="
        model.reset()
        model.eval(model.tokenize(prompt.encode()))
        logits = model.scores[: model.n_tokens]
        assert (logits[:, result.selection.ids].max(axis=1) < logits.max(axis=1) - 5).all(), name


def test_q4_k_m_ban_is_effective_in_llama_server(banned_q4):
    generated_ids = []
    for path in banned_q4[:2]:
        with start_llama_server(path) as post:
            options = {"temperature": 0, "max_tokens": 12, "logprobs": True}
            (choice,) = post("/v1/chat/completions", CHAT_REQUEST | options)["choices"]
            generated_ids.append({token["id"] for token in choice["logprobs"]["content"]})
    assert [bool(ids & set(banned_q4[2].selection.ids)) for ids in generated_ids] == [True, False]


def test_ban_supports_gguf_split_by_llama_cpp(banned_q4, prompt_ids, tmp_path):
    original, banned, _ = banned_q4
    run_program("llama-gguf-split", "--split-max-tensors", 100, original, tmp_path / "split")
    shard = tmp_path / "split-00002-of-00003.gguf"
    assert diff(original, shard).verdict == "identical"
    result = ban(shard, PARIS, tmp_path / "out.gguf", suppress_list=False)
    assert np.array_equal(
        compute_llama_logits(tmp_path / result.output, prompt_ids),
        compute_llama_logits(banned, prompt_ids),
    )
    assert verify(original, tmp_path / "out.gguf").passed


@pytest.mark.parametrize("bits", [None, 4])
def test_safetensors_and_mlx_4_bit_bans_are_effective_in_mlx_lm(
    smol_directory, prompt_ids, tmp_path, bits
):
    source = (
        tiny.write_mlx(tmp_path / "mlx", smol_directory, bits, group_size=64)
        if bits
        else smol_directory
    )
    result = ban(source, PARIS, tmp_path / "out", suppress_list=False)
    assert_paris_is_banned(
        compute_mlx_logits(source, prompt_ids),
        compute_mlx_logits(tmp_path / "out", prompt_ids),
        result,
    )


def test_ban_and_suppress_list_are_effective_in_transformers(smol_directory, prompt_ids, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    result = ban(smol_directory, PARIS, tmp_path / "out")
    models = [
        AutoModelForCausalLM.from_pretrained(path) for path in (smol_directory, tmp_path / "out")
    ]
    with torch.no_grad():
        logits = [model(torch.tensor([prompt_ids])).logits[0].float().numpy() for model in models]
    assert_paris_is_banned(*logits, result)
    generation = models[1].generate(
        torch.tensor([prompt_ids]),
        max_new_tokens=1,
        output_scores=True,
        return_dict_in_generate=True,
    )
    assert generation.scores[0][0].isinf().nonzero().flatten().tolist() == result.selection.ids


@pytest.mark.parametrize("name", ["qwen2", "qwen35", "llama-spm", "gemma-4"])
def test_han_selection_preserves_other_scripts_in_real_vocabularies(name):
    path = Path(os.environ["LLAMA_CPP_SOURCE"]) / "models" / f"ggml-vocab-{name}.gguf"
    selection = select(path, Selectors(scripts=["Han"]))
    tokens = list_remaining_tokens(path, selection)
    assert not any(can_encode(tokens, character) for character in "一的说鬱龘")
    assert all(can_encode(tokens, character) for character in "한뷁ㅋゑヴ。😀🦩")
    assert set(selection.scripts.lost_characters) <= set(map(chr, range(0x4DC0, 0x4E00)))
    japanese_tokens = list_remaining_tokens(
        path, select(path, Selectors(["Han"], ["shift_jis_2004"]))
    )
    assert all(can_encode(japanese_tokens, character) for character in "語鬱々")
    assert "说".encode() not in japanese_tokens
