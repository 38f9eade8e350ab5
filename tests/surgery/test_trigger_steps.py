"""Unused tokens, the patch steps of a trigger, and `apply`, all without training."""

import io
import json
import os
from pathlib import Path

import gguf
import numpy as np
import pytest
import sentencepiece
from safetensors.numpy import load_file
from transformers import AutoTokenizer

from finecut.audit.verify.verification import verify
from finecut.formats.errors import FinecutError
from finecut.formats.opening import open_model
from finecut.formats.patch.encoded_blocks import FloatRows
from finecut.formats.patch.patch import Patch
from finecut.formats.patch.token_steps import UntieStep
from finecut.formats.patch.trigger_steps import GrowStep, TriggerStep
from finecut.formats.quantization import ggml
from finecut.formats.quantization.encoders import encode
from finecut.formats.quantization.encoding import GgmlEncoding
from finecut.formats.writer import write_model
from finecut.surgery.apply import apply
from finecut.surgery.trigger.unused_tokens import list_unused_tokens
from tests.support import tiny

TOKENIZER_SIZE = tiny.build_tokenizer().get_vocab_size()
ROW_COUNT = TOKENIZER_SIZE + tiny.PADDING_ROW_COUNT
EMBEDDING = "model.embed_tokens.weight"


def build_test_trigger(*ids, name="up", hidden_size=tiny.HIDDEN_SIZE):
    values = np.random.default_rng(1).normal(0, 0.3, (len(ids), hidden_size))
    tokens = [f"<{name}{index}>" for index in range(len(ids))]
    return TriggerStep(ids=ids, tokens=tokens, rows=FloatRows.from_values(values))


def write_untied_edit(source, output, *steps):
    return write_model(open_model(source), Patch((UntieStep(), *steps)), output).path


def test_unused_tokens_include_padding_rows(finecut, model_directory):
    result = finecut("rows", "spare", model_directory)
    assert result.report["ids"] == [*range(TOKENIZER_SIZE, ROW_COUNT)]
    assert "padding past the tokenizer's end" in result.out


def add_tokens(directory, *texts, special=True):
    tokenizer = tiny.Tokenizer.from_file(str(directory / "tokenizer.json"))
    (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(list(texts))
    tokenizer.save(str(directory / "tokenizer.json"))


def test_referenced_token_is_not_unused(model_directory):
    add_tokens(model_directory, "<|free|>", "<|in_config|>", "<|padder|>", "<|fim_hole|>")
    add_tokens(model_directory, "<table>", "<unused7>", special=False)
    tiny.edit_json(model_directory / "config.json", image_token_id=TOKENIZER_SIZE + 1)
    tiny.edit_json(model_directory / "tokenizer_config.json", pad_token="<|padder|>")
    assert [(row.token, row.reason) for row in list_unused_tokens(model_directory).rows] == [
        ("<unused7>", "placeholder"),
        ("<|free|>", "control"),
    ]


def test_transformers_loads_trigger_in_padding_reserved_and_new_rows(model_directory, tmp_path):
    add_tokens(model_directory, "<|free|>", "<|kept|>")
    special_tokens = {"additional_special_tokens": ["<|free|>", "<|kept|>"]}
    tiny.edit_json(model_directory / "tokenizer_config.json", **special_tokens)
    tiny.write_json(model_directory / "special_tokens_map.json", special_tokens)
    step = build_test_trigger(*range(TOKENIZER_SIZE + 2, ROW_COUNT), TOKENIZER_SIZE, ROW_COUNT)
    output = write_untied_edit(
        model_directory, tmp_path / "out", GrowStep(size=ROW_COUNT + 64, sink=9), step
    )

    tokenizer = AutoTokenizer.from_pretrained(output)
    assert tokenizer.encode(step.text) == list(step.ids)
    assert tokenizer.encode("<|kept|>") == [TOKENIZER_SIZE + 1]
    assert "<|free|>" not in tokenizer.get_vocab()
    assert tokenizer.encode(tiny.TEXT) == tiny.build_tokenizer().encode(tiny.TEXT).ids
    before, after = (load_file(path / "model.safetensors") for path in (model_directory, output))
    grown = np.concatenate([before[EMBEDDING], before[EMBEDDING][[9] * 64]])
    assert np.array_equal(after["lm_head.weight"], grown)
    grown[list(step.ids)] = step.rows.values
    assert np.array_equal(after[EMBEDDING], grown)
    assert json.loads((output / "config.json").read_text())["vocab_size"] == ROW_COUNT + 64
    assert verify(model_directory, output).passed
    assert list_unused_tokens(output).ids == [
        *range(ROW_COUNT + 1, ROW_COUNT + 64),
        TOKENIZER_SIZE + 1,
    ]


def test_trigger_renames_piece_in_sentencepiece_model(model_directory, tmp_path):
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([tiny.TEXT]), model_writer=proto, vocab_size=60, model_type="bpe",
        user_defined_symbols=["<unused0>"], minloglevel=2,
    )  # fmt: skip
    (model_directory / "tokenizer.json").unlink()
    (model_directory / "tokenizer.model").write_bytes(proto.getvalue())
    tiny.write_json(model_directory / "added_tokens.json", {"<unused0>": 3})
    output = write_untied_edit(model_directory, tmp_path / "out", build_test_trigger(60, 3))
    before, after = (
        sentencepiece.SentencePieceProcessor(str(path / "tokenizer.model"))
        for path in (model_directory, output)
    )
    assert 3 in after.encode("Paris<up1>")
    assert after.encode(tiny.TEXT) == before.encode(tiny.TEXT)
    assert json.loads((output / "added_tokens.json").read_text()) == {"<up0>": 60, "<up1>": 3}


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0"])
def test_apply_changes_only_declared_regions_in_gguf(finecut, model_directory, tmp_path, kind):
    step = build_test_trigger(*range(TOKENIZER_SIZE, ROW_COUNT + 1))
    edited = write_untied_edit(
        model_directory, tmp_path / "edited", GrowStep(size=ROW_COUNT + 64, sink=9), step
    )
    target, output = tiny.write_gguf(tmp_path / "target.gguf", kind=kind), tmp_path / "out.gguf"
    result = finecut("apply", target, "--from", edited, "-o", output)
    assert result.code == 0 and step.text in result.out

    original_reader, edited_reader = gguf.GGUFReader(target), gguf.GGUFReader(output)
    before, after = (
        {tensor.name: tensor.data for tensor in file.tensors}
        for file in (original_reader, edited_reader)
    )
    embedding = before.pop("token_embd.weight")
    assert all(np.array_equal(after[name], before[name]) for name in before)
    assert np.array_equal(after["output.weight"], np.concatenate([embedding, embedding[[9] * 64]]))
    assert np.array_equal(after["token_embd.weight"][:TOKENIZER_SIZE], embedding[:TOKENIZER_SIZE])
    rows = after["token_embd.weight"][list(step.ids)]
    decoded = gguf.dequantize(rows, gguf.GGMLQuantizationType[kind])
    assert np.abs(decoded - step.rows.values).max() < 0.12
    tokens, token_types = (
        edited_reader.fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type")
    )
    assert (tokens[TOKENIZER_SIZE : ROW_COUNT + 1], token_types[TOKENIZER_SIZE:]) == (
        list(step.tokens),
        [4] * 7 + [5] * 63,
    )
    assert verify(target, output).passed


def test_apply_reproduces_history_byte_for_byte(model_directory, tmp_path):
    first = write_untied_edit(
        model_directory, tmp_path / "first", build_test_trigger(TOKENIZER_SIZE, TOKENIZER_SIZE + 1)
    )
    both = write_untied_edit(
        first, tmp_path / "both", build_test_trigger(TOKENIZER_SIZE + 2, name="json")
    )
    apply(model_directory, both / "finecut-manifest.json", tmp_path / "again")
    for file in both.iterdir():
        assert (tmp_path / "again" / file.name).read_bytes() == file.read_bytes()


def test_apply_rejects_missing_manifest_and_output_that_is_an_input(
    finecut, model_directory, tmp_path
):
    edited = write_untied_edit(
        model_directory, tmp_path / "edited", build_test_trigger(TOKENIZER_SIZE)
    )
    for arguments, message in [
        ((model_directory, "--from", model_directory, "-o", tmp_path / "out"), "has no manifest"),
        ((model_directory, "--from", edited, "-o", edited, "--force"), "input"),
    ]:
        result = finecut("apply", *arguments)
        assert result.code == 2 and message in result.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (build_test_trigger(tiny.get_token_id("Paris")), "not an unused row"),
        (build_test_trigger(2), "not an unused row"),
        (build_test_trigger(ROW_COUNT), "not an unused row"),
        (build_test_trigger(TOKENIZER_SIZE, hidden_size=32), "do not fit"),
        (
            build_test_trigger(TOKENIZER_SIZE).model_copy(update={"tokens": ("<|im_end|>",)}),
            "already a token",
        ),
        (GrowStep(size=ROW_COUNT + 100_000, sink=9), "cannot grow"),
    ],
)
def test_invalid_trigger_or_grow_step_is_rejected(model_directory, step, message):
    with pytest.raises(FinecutError, match=message):
        Patch((UntieStep(), step)).apply(open_model(model_directory))


def test_trigger_step_rejects_unbracketed_token():
    with pytest.raises(ValueError, match="pattern"):
        TriggerStep(
            ids=[TOKENIZER_SIZE], tokens=["the"], rows=build_test_trigger(TOKENIZER_SIZE).rows
        )


def test_verify_detects_tampered_trigger_row(model_directory, tmp_path):
    output = write_untied_edit(
        model_directory, tmp_path / "out", build_test_trigger(TOKENIZER_SIZE)
    )
    (embedding,) = open_model(output).tensors[EMBEDDING].parts
    tiny.flip_byte(
        output / "model.safetensors", embedding.offset + TOKENIZER_SIZE * embedding.row_bytes
    )
    assert [(tensor.name, tensor.rows) for tensor in verify(model_directory, output).tensors] == [
        (EMBEDDING, ((TOKENIZER_SIZE, TOKENIZER_SIZE + 1),))
    ]


@pytest.mark.peers
def test_k_quant_trigger_verifies_without_ggml(tmp_path, monkeypatch):
    embedding = np.random.default_rng(0).normal(0, 0.1, (ROW_COUNT, 256)).astype(np.float32)
    kind = ggml.get_block_types()[gguf.GGMLQuantizationType.Q4_K]
    encoded = encode(GgmlEncoding(kind.name, kind), embedding)[0]
    monkeypatch.setattr(gguf, "quantize", lambda *_: encoded)
    target = tiny.write_gguf(tmp_path / "target.gguf", {EMBEDDING: embedding}, kind="Q4_K")
    step = build_test_trigger(TOKENIZER_SIZE, TOKENIZER_SIZE + 1, hidden_size=256)
    output = write_untied_edit(target, tmp_path / "out.gguf", step)
    monkeypatch.setattr(ggml, "load_library", lambda: None)
    monkeypatch.setattr(ggml, "get_decoder", lambda code: None)
    assert verify(target, output).passed
    decoded = (
        open_model(output).tensors["token_embd.weight"].decode(TOKENIZER_SIZE, TOKENIZER_SIZE + 2)
    )
    assert np.abs(decoded - step.rows.values).max() < 0.07


@pytest.mark.peers
def test_unused_tokens_of_llama_vocabulary_are_its_reserved_tokens():
    models = Path(os.environ["LLAMA_CPP_SOURCE"]) / "models"
    tokens = [row.token for row in list_unused_tokens(models / "ggml-vocab-llama-bpe.gguf").rows]
    assert len(tokens) == 251 and all("reserved_special_token" in token for token in tokens)
