"""`open_model` decodes files as their own libraries do, and downloads only what it needs."""

from types import SimpleNamespace

import gguf
import huggingface_hub
import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
from huggingface_hub.utils import httpx
from safetensors.numpy import save_file

from finecut.formats.errors import FinecutError
from finecut.formats.hub import HubId
from finecut.formats.opening import open_model
from finecut.formats.quantization import ggml
from tests.support import tiny

EMBEDDING = "model.embed_tokens.weight"


@pytest.mark.parametrize(
    "dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
)
def test_every_float_type_decodes(tmp_path, dtype):
    values = tiny.build_weights()[EMBEDDING].astype(dtype)
    save_file({EMBEDDING: values}, tmp_path / "model.safetensors")
    assert np.array_equal(
        open_model(tmp_path).tensors[EMBEDDING].decode(3, 9), values[3:9].astype("f")
    )


@pytest.mark.parametrize(
    ("mode", "bits", "group_size"),
    [
        *(("affine", bits, 32) for bits in (2, 3, 4, 5, 6, 8)),
        ("mxfp4", 4, 32),
        ("mxfp8", 8, 32),
        ("nvfp4", 4, 16),
    ],
)
def test_mlx_quantized_tensor_matches_mx_dequantize(tmp_path, mode, bits, group_size):
    options = {"group_size": group_size, "bits": bits, "mode": mode}
    parts = mx.quantize(mx.array(tiny.build_weights()[EMBEDDING]), **options)
    names = ("lm_head.weight", "lm_head.scales", "lm_head.biases")
    mx.save_safetensors(str(tmp_path / "model.safetensors"), dict(zip(names, parts, strict=False)))
    tiny.write_json(tmp_path / "config.json", {"quantization": options})
    (tensor,) = open_model(tmp_path).tensors.values()
    expected = np.array(mx.dequantize(*parts, **options).astype(mx.float32))
    np.testing.assert_allclose(tensor.decode(), expected, atol=1e-6)


@pytest.mark.parametrize(
    "block_type", ggml.get_block_types().values(), ids=lambda block_type: block_type.name
)
def test_ban_diff_and_verify_support_every_ggml_type(tmp_path, finecut, block_type):
    rows = np.random.default_rng(0).integers(
        1, 60, (384, 256 // block_type.block_size * block_type.nbytes), np.uint8
    )
    source = tiny.write_gguf(
        tmp_path / "in.gguf", {"lm_head.weight": np.ones((384, 256), "f")}, kind="F32"
    )
    # The gguf package cannot write every type, so replace the only tensor's type and bytes.
    data_start, content = open_model(source).shards[0].data_start, bytearray(source.read_bytes())
    content[content.index(b"output.weight") + 33] = block_type.type_id
    source.unlink()
    source.write_bytes(content[:data_start] + rows.tobytes())

    banned = finecut("rows", "ban", source, "--id", 300, "-o", tmp_path / "out.gguf", "--verify")
    assert banned.code == 0, banned.err
    rows[300] = rows[banned.report["sink"]["id"]]
    assert (tmp_path / "out.gguf").read_bytes().endswith(rows.tobytes())
    (changed,) = finecut("audit", "diff", source, tmp_path / "out.gguf").report["tensors"]
    assert changed["rows"] == [[300, 301]]


def test_any_shard_opens_the_whole_gguf(tmp_path):
    tiny.write_gguf(tmp_path / "m.gguf", shards=3, kind="Q4_0")
    expected = {
        tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type)
        for shard in tmp_path.iterdir()
        for tensor in gguf.GGUFReader(shard).tensors
    }
    for source in (tmp_path / "m-00002-of-00003.gguf", tmp_path / "m.gguf", tmp_path):
        tensors = open_model(source).tensors
        assert tensors.keys() == expected.keys()
        assert all(
            np.array_equal(tensor.decode().reshape(tensor.shape), expected[name])
            for name, tensor in tensors.items()
        )


def test_vocabulary_matches_tokenizer_in_both_containers(model_directory, gguf_file):
    text = "Paris 说 한국어 😀 \t\n"
    vocabulary = open_model(model_directory).vocabulary
    assert (
        b"".join(vocabulary.tokens[i] for i in tiny.build_tokenizer().encode(text).ids)
        == text.encode()
    )
    assert open_model(gguf_file).vocabulary == vocabulary


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("org/Name-0.6B", ("org/Name-0.6B", None, None)),
        ("org/name@v1.0", ("org/name", "v1.0", None)),
        ("org/name@refs/pr/3/q/m.gguf", ("org/name", "refs/pr/3", "q/m.gguf")),
        ("hf://org/name:m.gguf", ("org/name", None, "m.gguf")),
        ("./org/name", None),
        ("/org/name", None),
        ("models/typo.gguf", None),
    ],
)
def test_hub_id_parsing(text, expected):
    assert HubId.parse(text) == (expected and HubId(*expected))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Mock a hub that serves `directory` as org/name, and records the downloaded file names."""
    mock_hub = SimpleNamespace(directory=tmp_path / "c0ffee", downloaded=set())

    def model_info(repository, revision):
        if repository != "org/name":
            response = httpx.Response(404, request=httpx.Request("GET", "http://127.0.0.1/"))
            raise huggingface_hub.errors.RepositoryNotFoundError("404", response=response)
        return SimpleNamespace(
            sha="c0ffee",
            siblings=[
                SimpleNamespace(rfilename=path.name) for path in mock_hub.directory.iterdir()
            ],
        )

    def snapshot_download(repository, revision, allow_patterns, tqdm_class):
        mock_hub.downloaded |= {
            name for name in allow_patterns if (mock_hub.directory / name).exists()
        }
        return mock_hub.directory

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return mock_hub


def test_only_required_files_are_downloaded(hub):
    tiny.write_directory(hub.directory)
    (hub.directory / "pytorch_model.bin").touch()
    open_model("org/name", weights=False)
    assert hub.downloaded == {"config.json", "tokenizer.json", "tokenizer_config.json"}
    model = open_model("org/name")
    assert (model.name, model.revision) == ("org/name", "c0ffee")
    assert "model.safetensors" in hub.downloaded and "pytorch_model.bin" not in hub.downloaded


def test_selected_gguf_is_downloaded_with_its_shards(hub):
    tiny.write_gguf(hub.directory.mkdir() or hub.directory / "q8.gguf", shards=2)
    tiny.write_gguf(hub.directory / "q4.gguf")
    with pytest.raises(FinecutError, match=r"several GGUF models \(q4\.gguf, q8-00001"):
        open_model("org/name")
    assert len(open_model("org/name/q8-00001-of-00002.gguf").shards) == len(hub.downloaded) == 2


def test_unknown_hub_id_error_includes_http_status(hub, finecut):
    result = finecut("rows", "list", "org/typo", "--id", 1)
    assert result.code == 2
    assert "org/typo is not a local path" in result.err and "404" in result.err
