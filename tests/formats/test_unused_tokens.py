"""Placeholder tokens that have the type NORMAL, as in Gemma 4's vocabulary."""

import json
import os
from pathlib import Path

import pytest

from finecut.formats.opening import open_model
from finecut.formats.tokenizer.unused_tokens import find_unused_tokens
from tests.support import tiny
from tests.surgery.test_trigger_steps import TOKENIZER_SIZE, build_test_trigger, write_untied_edit


def test_normal_token_is_unused_only_if_no_merge_can_produce_it(model_directory, tmp_path):
    content = json.loads((model_directory / "tokenizer.json").read_text())
    texts = ["<unused0>", "<unused1", "<unused1>", "<unused2>"]
    content["model"]["vocab"] |= {
        text: token_id for token_id, text in enumerate(texts, TOKENIZER_SIZE)
    }
    content["model"]["merges"].append(["<unused1", ">"])
    tiny.write_json(model_directory / "tokenizer.json", content)
    tiny.edit_json(model_directory / "tokenizer_config.json", mask_token="<unused2>")
    unused_tokens = find_unused_tokens(open_model(model_directory))
    assert [unused.token for unused in unused_tokens if unused.token] == ["<unused0>"]

    edited = write_untied_edit(
        model_directory, tmp_path / "out", build_test_trigger(TOKENIZER_SIZE)
    )
    reloaded = tiny.Tokenizer.from_file(str(edited / "tokenizer.json"))
    assert reloaded.encode("Paris<up0>").ids == [tiny.get_token_id("Paris"), TOKENIZER_SIZE]


@pytest.mark.peers
def test_llama_cpp_never_tokenizes_text_to_gemma_4_unused_tokens():
    from llama_cpp import Llama

    path = Path(os.environ["LLAMA_CPP_SOURCE"]) / "models" / "ggml-vocab-gemma-4.gguf"
    unused_tokens = find_unused_tokens(open_model(path))
    assert [unused.token for unused in unused_tokens] == [
        f"<unused{number}>" for number in range(6227)
    ]
    llama = Llama(str(path), vocab_only=True, verbose=False)
    token_ids = llama.tokenize(
        " a".join(unused.token for unused in unused_tokens).encode(), special=True
    )
    assert not {unused.id for unused in unused_tokens} & set(token_ids)
