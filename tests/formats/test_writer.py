"""The writer, checked by reloading its output with the gguf and safetensors readers."""

import fcntl
import json
import mmap
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from finecut.formats.errors import FinecutError
from finecut.formats.io import copying, memory_map, reflink
from finecut.formats.manifest.digests import hash_array, hash_bytes
from finecut.formats.manifest.schema import read_manifest
from finecut.formats.opening import open_model
from finecut.formats.patch.patch import Patch
from finecut.formats.patch.token_steps import BanStep, SuppressStep, UntieStep
from finecut.formats.tensors.raw_array import map_file
from finecut.formats.writer import write_model
from tests.support import tiny

ROW_COUNT = len(tiny.build_weights()["model.embed_tokens.weight"])


def build_test_ban_patch(ids=(300, 301), sink=9):
    return Patch(
        (UntieStep(), BanStep(ids=ids, sink=sink, sink_method="weights"), SuppressStep(ids=ids))
    )


def load_safetensors_arrays(directory):
    shards = map(load_file, directory.glob("*.safetensors"))
    return {name: array for shard in shards for name, array in shard.items()}


def load_gguf_arrays(directory, stem):
    readers = map(gguf.GGUFReader, directory.glob(f"{stem}*.gguf"))
    return {tensor.name: tensor.data for reader in readers for tensor in reader.tensors}


def assert_banned(before, after, embedding, head, ids, replacement_id):
    expected = np.array(before.get(head, before[embedding]))
    expected[list(ids)] = expected[replacement_id]
    assert {name: array.tobytes() for name, array in after.items()} == {
        name: array.tobytes() for name, array in (before | {head: expected}).items()
    }


def snapshot_directory(directory):
    return {path: path.read_bytes() if path.is_file() else None for path in directory.rglob("*")}


EDIT_STRATEGIES = {
    "ids": st.sets(st.integers(0, ROW_COUNT - 1), min_size=1).map(tuple),
    "replacement_id": st.integers(0, ROW_COUNT - 1),
    "tied": st.booleans(),
    "shards": st.integers(1, 3),
}


@given(
    dtype=st.sampled_from([np.float64, np.float32, np.float16, ml_dtypes.bfloat16]),
    **EDIT_STRATEGIES,
)
def test_only_declared_rows_change_in_safetensors(
    tmp_path_factory, dtype, ids, replacement_id, tied, shards
):
    directory = tmp_path_factory.mktemp("safetensors")
    source = tiny.write_directory(directory / "in", tied=tied, dtype=dtype, shards=shards)
    write_model(open_model(source), build_test_ban_patch(ids, replacement_id), directory / "out")
    before, after = load_safetensors_arrays(source), load_safetensors_arrays(directory / "out")
    assert_banned(before, after, "model.embed_tokens.weight", "lm_head.weight", ids, replacement_id)
    if shards > 1:
        index = json.loads((directory / "out/model.safetensors.index.json").read_text())
        assert all(
            name in load_file(directory / "out" / shard)
            for name, shard in index["weight_map"].items()
        )
        assert index["weight_map"].keys() == after.keys()


@given(
    ggml_type=st.sampled_from(["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_1", "MXFP4"]),
    **EDIT_STRATEGIES,
)
def test_only_declared_rows_change_in_gguf(
    tmp_path_factory, ggml_type, ids, replacement_id, tied, shards
):
    directory = tmp_path_factory.mktemp("gguf")
    source = tiny.write_gguf(directory / "in.gguf", tied=tied, kind=ggml_type, shards=shards)
    written = write_model(
        open_model(source), build_test_ban_patch(ids, replacement_id), directory / "out.gguf"
    )
    before, after = load_gguf_arrays(directory, "in"), load_gguf_arrays(directory, "out")
    assert_banned(before, after, "token_embd.weight", "output.weight", ids, replacement_id)
    assert read_manifest(open_model(directory / "out.gguf")) == written.manifest


def test_gguf_metadata_is_preserved(gguf_file, tmp_path):
    write_model(open_model(gguf_file), build_test_ban_patch(), tmp_path / "out.gguf")
    before, after = (
        {
            key: (field.types, field.contents())
            for key, field in gguf.GGUFReader(path).fields.items()
            if "GGUF" not in key
        }
        for path in (gguf_file, tmp_path / "out.gguf")
    )
    types, ids = after.pop("tokenizer.ggml.suppress_tokens")
    assert (types[-1], ids) == (gguf.GGUFValueType.INT32, [300, 301])
    embedded = json.loads(after.pop("finecut.manifest")[1])
    assert embedded == json.loads((tmp_path / "out.manifest.json").read_text())
    assert after == before


@pytest.mark.parametrize("source", ["model_directory", "gguf_file"])
def test_tensors_keep_their_offset_modulo_clone_block(source, request, tmp_path):
    model = open_model(request.getfixturevalue(source))
    after = open_model(
        write_model(model, build_test_ban_patch(), tmp_path / "out").path
    ).get_raw_arrays()
    shifts = {
        (after[name].offset - array.offset) % 4096 for name, array in model.get_raw_arrays().items()
    }
    assert shifts == {0}


@pytest.mark.parametrize("tied", [True, False])
def test_whole_file_clone_matches_copy(tied, tmp_path, monkeypatch):
    source = tiny.write_directory(tmp_path / "model", tied=tied, shards=3)
    for file in source.iterdir():
        file.chmod(0o400)
    copied = write_model(open_model(source), build_test_ban_patch(), tmp_path / "copied").path
    # APFS gives a clone the bytes and the mode of its source.
    monkeypatch.setattr(reflink, "clone_file", lambda *paths: bool(shutil.copy(*paths)))
    cloned_sizes = []
    monkeypatch.setattr(
        reflink, "clone_range", lambda *arguments: cloned_sizes.append(arguments[-1]) or 0
    )
    cloned = write_model(open_model(source), build_test_ban_patch(), tmp_path / "cloned").path

    def read_contents_and_modes(directory):
        return {file.name: (file.read_bytes(), file.stat().st_mode) for file in directory.iterdir()}

    assert read_contents_and_modes(cloned) == read_contents_and_modes(copied)
    assert bool(cloned_sizes) == tied  # Only the shard that gains a head has tensors that move.


def test_reading_mapped_file_bounds_resident_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_map, "RESIDENT_BYTES", 1 << 23)
    (tmp_path / "large").write_bytes(content := bytes(range(256)) * (1 << 18))
    array = map_file(tmp_path / "large")
    assert hash_array(array) == hash_bytes(content)
    if sys.platform == "linux":
        smaps_entry = Path("/proc/self/smaps").read_text().partition(str(array.path))[2]
        assert int(smaps_entry.partition("Rss:")[2].split()[0]) << 10 < len(content) / 2


def test_output_contains_no_links_to_input(model_directory, tmp_path):
    (linked := tmp_path / "snapshot").mkdir()
    for file in model_directory.iterdir():
        (linked / file.name).symlink_to(file)
    output = write_model(open_model(linked), build_test_ban_patch(), tmp_path / "out").path
    assert all(not file.is_symlink() and file.stat().st_nlink == 1 for file in output.iterdir())


def test_other_weight_files_are_omitted_and_documentation_is_copied(model_directory, tmp_path):
    (model_directory / "pytorch_model.bin").write_bytes(b"old weights")
    (model_directory / "README.md").write_text("A card.")
    written = write_model(open_model(model_directory), build_test_ban_patch(), tmp_path / "out")
    assert written.omitted_files == ["pytorch_model.bin"]
    assert not (written.path / "pytorch_model.bin").exists()
    assert (written.path / "README.md").read_text() == "A card."


def test_extra_weight_file_that_mlx_lm_loads_is_rejected(model_directory, tmp_path):
    shutil.copy(model_directory / "model.safetensors", model_directory / "model-old.safetensors")
    with pytest.raises(FinecutError, match=r"model-old\.safetensors is not among"):
        write_model(open_model(model_directory), build_test_ban_patch(), tmp_path / "out")


@pytest.mark.parametrize("source", ["model_directory", "gguf_file"])
def test_replacing_output_requires_force(source, request, tmp_path):
    model, output = open_model(request.getfixturevalue(source)), tmp_path / "out"
    write_model(model, build_test_ban_patch(), output)
    with pytest.raises(FinecutError, match="`force`"):
        write_model(model, build_test_ban_patch((5,)), output)
    assert open_model(output).suppressed_ids == [300, 301]
    write_model(model, build_test_ban_patch((5,)), output, force=True)
    assert open_model(output).suppressed_ids == [5]
    assert not list(tmp_path.glob(".*"))


def test_force_removes_shards_of_previous_output(gguf_file, tmp_path):
    write_model(
        open_model(tiny.write_gguf(tmp_path / "split.gguf", shards=3)),
        build_test_ban_patch(),
        tmp_path / "out.gguf",
    )
    write_model(open_model(gguf_file), build_test_ban_patch(), tmp_path / "out.gguf", force=True)
    assert sorted(path.name for path in tmp_path.glob("out*")) == ["out.gguf", "out.manifest.json"]


@pytest.mark.parametrize(
    "output", ["original", "original/inner", ".", "link", "original/../original"]
)
def test_force_never_modifies_input_directory(model_directory, tmp_path, output):
    (tmp_path / "link").symlink_to(model_directory)
    before = snapshot_directory(tmp_path)
    with pytest.raises(FinecutError, match="would change the input"):
        write_model(
            open_model(model_directory), build_test_ban_patch(), tmp_path / output, force=True
        )
    assert snapshot_directory(tmp_path) == before


@pytest.mark.parametrize("output", ["in.gguf", "in-00002-of-00002.gguf", "hard.gguf"])
def test_force_never_modifies_input_gguf(tmp_path, output):
    source = tiny.write_gguf(tmp_path / "in.gguf", shards=2)
    (tmp_path / "hard.gguf").hardlink_to(source)
    with pytest.raises(FinecutError, match="would change the input"):
        write_model(open_model(source), build_test_ban_patch(), tmp_path / output, force=True)


def test_force_rejects_directory_with_unrelated_entries(model_directory, tmp_path):
    (tmp_path / "models/another").mkdir(parents=True)
    with pytest.raises(FinecutError, match="models contains another"):
        write_model(
            open_model(model_directory), build_test_ban_patch(), tmp_path / "models", force=True
        )


def test_insufficient_disk_space_is_detected_before_writing(model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(FinecutError, match=r"1\.0 kB free"):
        write_model(open_model(model_directory), build_test_ban_patch(), tmp_path / "out")
    assert list(tmp_path.iterdir()) == [model_directory]


def test_failed_write_preserves_previous_output(model_directory, tmp_path, monkeypatch):
    write_model(open_model(model_directory), build_test_ban_patch(), tmp_path / "out")
    before = snapshot_directory(tmp_path)

    def raise_disk_full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(copying, "write_at", raise_disk_full)
    with pytest.raises(FinecutError, match="No space left"):
        write_model(
            open_model(model_directory), build_test_ban_patch((5,)), tmp_path / "out", force=True
        )
    assert snapshot_directory(tmp_path) == before


def test_staging_directory_is_removed_only_if_unlocked(model_directory, tmp_path):
    (tmp_path / ".out.partial/out").mkdir(parents=True)
    (tmp_path / ".out.partial/out/half.safetensors").touch()
    lock = os.open(tmp_path / ".out.partial", os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    with pytest.raises(FinecutError, match="Another run"):
        write_model(open_model(model_directory), build_test_ban_patch(), tmp_path / "out")
    os.close(lock)
    write_model(open_model(model_directory), build_test_ban_patch(), tmp_path / "out")
    assert not [*tmp_path.glob(".*"), *tmp_path.glob("out/half*")]


def test_second_edit_extends_history(model_directory, tmp_path):
    first = write_model(open_model(model_directory), build_test_ban_patch(), tmp_path / "first")
    second = write_model(open_model(first.path), build_test_ban_patch((5,)), tmp_path / "second")
    first_edit, second_edit = second.manifest.edits
    assert (first_edit, first_edit.after) == (first.manifest.edits[0], second_edit.before)
    assert second.manifest.original.name == "original"
    combined = write_model(
        open_model(model_directory),
        [build_test_ban_patch(), build_test_ban_patch((5,))],
        tmp_path / "combined",
    ).path
    assert all(
        file.read_bytes() == (combined / file.name).read_bytes() for file in second.path.iterdir()
    )


@pytest.mark.parametrize("source", ["model_directory", "gguf_file"])
def test_output_is_identical_without_optional_system_calls(source, request, tmp_path, monkeypatch):
    model = open_model(request.getfixturevalue(source))
    write_model(model, build_test_ban_patch(), tmp_path / "with" / "out")
    monkeypatch.setattr(reflink, "_libc", object())
    monkeypatch.delattr(os, "copy_file_range", raising=False)
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    write_model(open_model(model.path), build_test_ban_patch(), tmp_path / "without" / "out")

    def read_files(directory):
        files = filter(Path.is_file, directory.rglob("*"))
        return {file.relative_to(directory): file.read_bytes() for file in files}

    assert read_files(tmp_path / "with") == read_files(tmp_path / "without") != {}


@pytest.mark.skipif(sys.platform != "linux", reason="copy_file_range is a Linux system call")
def test_clone_range_uses_the_kernel_even_if_os_lacks_the_call(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "copy_file_range", raising=False)
    (tmp_path / "source").write_bytes(b"0123456789")
    with (tmp_path / "source").open("rb") as source, (tmp_path / "target").open("wb") as target:
        assert reflink.clone_range(source.fileno(), 2, target.fileno(), 1, 4) == 4
        assert reflink.clone_range(target.fileno(), 0, source.fileno(), 0, 4) == 0  # EBADF
    assert (tmp_path / "target").read_bytes() == b"\x002345"
