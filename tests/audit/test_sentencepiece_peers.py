"""Convert a SentencePiece model with llama.cpp, from the tokenizer files that publishers ship."""

import pytest
lazy from transformers import AutoTokenizer

from finecut.audit.diff.comparison import diff
from finecut.audit.verify.verification import verify
from finecut.surgery.ban import ban
from finecut.surgery.selection.selectors import Selectors
from tests.support import families, tiny
from tests.support.programs import convert_to_gguf

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_ban_in_sentencepiece_model_is_intact_after_conversion(tmp_path, family):
    source = families.write_directory(tmp_path / "original", family, bos_token_id=1)
    (source / "tokenizer.json").unlink()
    (source / "tokenizer.model").write_bytes(tiny.train_sentencepiece(360))
    tokenizer_config = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "add_bos_token": True,
    }
    tokenizer_config |= {"pad_token": "<unk>", "mask_token": "<unk>"}
    tokenizer_class = "LlamaTokenizer" if family == "mistral" else "GemmaTokenizer"
    tiny.write_json(
        source / "tokenizer_config.json", {"tokenizer_class": tokenizer_class, **tokenizer_config}
    )
    AutoTokenizer.from_pretrained(source).save_pretrained(source)
    assert (source / "tokenizer.json").exists() and (source / "tokenizer.model").exists()

    assert ban(source, Selectors(["Han"]), tmp_path / "banned").replacement.token == "\\xc0"
    gguf_path = convert_to_gguf(tmp_path / "banned", tmp_path / "banned.gguf", output_type="q8_0")
    for result in (
        diff(tmp_path / "banned", gguf_path),
        verify(source, gguf_path, manifest=tmp_path / "banned/finecut-manifest.json"),
    ):
        assert result.passed, result.findings
    assert not diff(source, gguf_path).passed
