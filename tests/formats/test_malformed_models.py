"""Each malformed model gives a one-line error and exit code 2, and no output is written."""

import json
import shutil
import struct
import zipfile

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from finecut.formats.errors import FinecutError
from finecut.formats.opening import open_model
from tests.support import tiny

INDEX_FILE = "model.safetensors.index.json"
NORM = "model.norm.weight"


@pytest.fixture
def assert_rejected(finecut, tmp_path):
    def check_rejection(model, *expected_phrases):
        paths_before = set(tmp_path.rglob("*"))
        result = finecut("rows", "ban", model, "--id", 5, "-o", tmp_path / "out")
        assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
        assert all(phrase in result.err for phrase in expected_phrases), result.err
        assert set(tmp_path.rglob("*")) == paths_before

    return check_rejection


@pytest.fixture
def sharded_directory(tmp_path):
    return tiny.write_directory(tmp_path / "sharded", shards=3)


def rewrite_header(directory, mutate):
    """Apply `mutate` to the header's entries. If it returns a string, that becomes the header."""
    content = (directory / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    entries = json.loads(content[8:end])
    header = (mutate(entries) or json.dumps(entries)).encode()
    (directory / "model.safetensors").write_bytes(
        struct.pack("<Q", len(header)) + header + content[end:]
    )


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def find_offset_after(path, text):
    return path.read_bytes().index(text) + len(text)


@pytest.mark.parametrize("end", [0, 5, 100, -1000, -1])
def test_truncated_safetensors(model_directory, assert_rejected, end):
    file = model_directory / "model.safetensors"
    file.write_bytes(file.read_bytes()[:end])
    assert_rejected(model_directory, "model.safetensors", "truncated")


@pytest.mark.parametrize("end", [6, 100, 3000, -1000])
def test_truncated_gguf(gguf_file, assert_rejected, end):
    gguf_file.write_bytes(gguf_file.read_bytes()[:end])
    assert_rejected(gguf_file, "original.gguf", "truncated")


@pytest.mark.parametrize(
    ("mutate", "cause"),
    [
        (lambda entries: entries.update(duplicate=entries[NORM]), "overlapping"),
        (lambda entries: entries.pop("model.embed_tokens.weight") and None, "gap"),
        (lambda entries: entries.pop(NORM) and None, "after its last tensor"),
        (
            lambda entries: json.dumps(entries)[:-1] + f', "{NORM}": {json.dumps(entries[NORM])}}}',
            "duplicate key",
        ),
        (lambda entries: entries[NORM].update(shape=[10**15, 10**15]), "invalid dtype, shape"),
        (lambda entries: entries[NORM].update(shape=[-64]), "invalid dtype, shape"),
        (lambda entries: entries[NORM].update(shape=[65]), "does not match"),
        (lambda entries: entries[NORM].update(dtype="Q99"), "Q99"),
        (lambda entries: "[" * 100_000, "not valid JSON"),
    ],
)
def test_malformed_safetensors_header(model_directory, assert_rejected, mutate, cause):
    rewrite_header(model_directory, mutate)
    assert_rejected(model_directory, "model.safetensors", cause)


def test_oversized_safetensors_header(model_directory, assert_rejected):
    overwrite(model_directory / "model.safetensors", 0, struct.pack("<Q", 2**62))
    assert_rejected(model_directory, "model.safetensors", "claims a header")


@pytest.mark.parametrize(
    ("anchor", "offset", "data", "cause"),
    [
        (b"GGUF", 0, struct.pack("<I", 1), "version 1"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "claims"),
        (b"GGUF", 20, struct.pack("<Q", 2**60), "claims a size"),
        (b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 2**60), "claims a size"),
        (b"tokenizer.ggml.tokens", 16, struct.pack("<Q", 2**64 - 1), "claims a size"),
        (b"tokenizer.ggml.bos_token_id", -12, b"eos", "duplicate key"),
        (b"blk.0.attn_k.weight", -8, b"q", "duplicate tensor"),
        (b"blk.0.attn_k.weight", 4, struct.pack("<Q", 2**62), "invalid shape"),
        (b"blk.0.attn_k.weight", 20, struct.pack("<I", 999), "unknown ggml type"),
        (b"blk.0.attn_k.weight", 24, struct.pack("<Q", 0), "overlaps"),
    ],
)
def test_malformed_gguf_header(gguf_file, assert_rejected, anchor, offset, data, cause):
    overwrite(gguf_file, find_offset_after(gguf_file, anchor) + offset, data)
    assert_rejected(gguf_file, "original.gguf", cause)


def test_big_endian_gguf(tmp_path, assert_rejected):
    writer = gguf.GGUFWriter(tmp_path / "big.gguf", "llama", endianess=gguf.GGUFEndian.BIG)
    writer.add_tensor("output.weight", np.ones((8, 4), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert_rejected(tmp_path / "big.gguf", "big-endian")


@pytest.mark.parametrize("has_index", [True, False])
def test_missing_safetensors_shard(sharded_directory, assert_rejected, has_index):
    (sharded_directory / "model-00002-of-00003.safetensors").unlink()
    if not has_index:
        (sharded_directory / INDEX_FILE).unlink()
    assert_rejected(
        sharded_directory, "model-00002-of-00003.safetensors is missing", "all 3 shards"
    )


def test_missing_gguf_shard(tmp_path, assert_rejected):
    first_shard = tiny.write_gguf(tmp_path / "split.gguf", shards=3)
    (tmp_path / "split-00002-of-00003.gguf").unlink()
    assert_rejected(first_shard, "split-00002-of-00003.gguf is missing", "all 3 shards")
    assert_rejected(first_shard.rename(tmp_path / "renamed.gguf"), "one of 3 shards")


def test_index_lists_missing_tensor(sharded_directory, assert_rejected):
    weight_map = json.loads((sharded_directory / INDEX_FILE).read_text())["weight_map"]
    tiny.edit_json(
        sharded_directory / INDEX_FILE, weight_map=weight_map | {"missing.weight": weight_map[NORM]}
    )
    assert_rejected(sharded_directory, "missing.weight", "is in no shard")


def test_index_path_outside_model_directory(sharded_directory, assert_rejected):
    tiny.edit_json(sharded_directory / INDEX_FILE, weight_map={NORM: "../other/model.safetensors"})
    assert_rejected(sharded_directory, INDEX_FILE, "a file in the same directory")


def test_duplicate_tensor_across_shards(sharded_directory, assert_rejected):
    last_shard = sharded_directory / "model-00003-of-00003.safetensors"
    save_file(load_file(last_shard) | {NORM: np.ones(64, np.float32)}, last_shard)
    assert_rejected(sharded_directory, NORM, "duplicate")


@pytest.mark.parametrize("shards", [1, 2])
def test_stale_index_is_ignored_if_shards_are_complete(
    sharded_directory, tmp_path, finecut, shards
):
    model = tiny.write_directory(tmp_path / "converted", shards=shards)
    shutil.copy(sharded_directory / INDEX_FILE, model)
    assert finecut("rows", "ban", model, "--id", 5, "-o", tmp_path / "out", "--verify").code == 0


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_git_lfs_pointer(model_directory, assert_rejected, name):
    (model_directory / name).write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
    )
    assert_rejected(model_directory, name, "git lfs pull")


def test_pickle_checkpoint(model_directory, assert_rejected):
    with zipfile.ZipFile(model_directory / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02.")
    assert_rejected(model_directory / "pytorch_model.bin", "pickle")
    shutil.copy(model_directory / "pytorch_model.bin", model_directory / "model.safetensors")
    assert_rejected(model_directory, "pickle")
    (model_directory / "model.safetensors").unlink()
    assert_rejected(model_directory, "pytorch_model.bin", "pickle")


def test_malformed_config_and_tokenizer(model_directory, assert_rejected):
    (model_directory / "tokenizer.json").write_text('{"model": {"vocab": {"a": 99999999999}}}')
    assert_rejected(model_directory, "tokenizer", "malformed")
    (model_directory / "config.json").write_text('{"a": 1, "a": 2}')
    assert_rejected(model_directory, "config.json", "duplicate key")


def test_missing_path_and_missing_lm_head(tmp_path, assert_rejected):
    assert_rejected(tmp_path / "nothing.gguf", "does not exist")
    assert_rejected(
        tiny.write_directory(tmp_path / "headless", {"x.weight": np.ones((9, 4))}), "no LM head"
    )


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fuzz")
    files = (
        tiny.write_gguf(directory / "m.gguf"),
        tiny.write_directory(directory / "m") / "model.safetensors",
    )
    return {file.suffix.removeprefix("."): (file, file.read_bytes()) for file in files}


@pytest.mark.parametrize(("container", "header_size"), [("gguf", 11_000), ("safetensors", 2_100)])
@given(data=st.data())
def test_corrupted_header_is_fully_readable_or_rejected(originals, container, header_size, data):
    file, content = originals[container]
    corrupted = bytearray(content)
    offsets = st.integers(0, 600) | st.integers(header_size - 1500, header_size)
    for offset, byte in data.draw(
        st.dictionaries(offsets, st.integers(0, 255), min_size=1, max_size=3)
    ).items():
        corrupted[offset] = byte
    file.unlink()
    file.write_bytes(corrupted)
    try:
        model = open_model(file if container == "gguf" else file.parent)
        assert len(model.vocabulary) >= model.token_row_count
    except FinecutError as error:
        assert file.parent.name in str(error)
    else:
        assert all(len(tensor.decode()) == tensor.rows for tensor in model.tensors.values())
