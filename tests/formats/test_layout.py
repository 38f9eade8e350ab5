"""Each family's weights decode to the same values from every container."""

from dataclasses import replace

import numpy as np
import pytest
lazy from mlx_lm import convert

from finecut.formats.architectures import Role
from finecut.formats.errors import FinecutError
from finecut.formats.layout.mapping import Weight, layout_of
from finecut.formats.layout.tensor_slice import TensorSlice
from finecut.formats.opening import open_model
from finecut.formats.tensors.tensor import build_lazy_tensor
from tests.support import families, tiny

parametrize_families = pytest.mark.parametrize("family", families.FAMILIES)


def assert_same_weights(original_path, copy_path):
    original, copy = layout_of(open_model(original_path)), layout_of(open_model(copy_path))
    assert (original.unmapped_names, copy.unmapped_names) == ((), ())
    assert original.dimensions == copy.dimensions
    assert set(copy.slices) <= set(original.slices)
    assert all(
        weight.layer == families.LAYER_COUNT for weight in original.slices if weight not in copy
    )
    for weight in copy.slices:
        # Gemma 3's converter removes the padding rows of the embedding matrix.
        stop = tiny.build_tokenizer().get_vocab_size() if weight.role == "embedding" else None
        expected, actual = original.read(weight, 0, stop), copy.read(weight, 0, stop)
        np.testing.assert_allclose(actual, expected, rtol=1e-6, err_msg=str(weight))


@parametrize_families
def test_gguf_weights_match_safetensors(family, tmp_path):
    original = families.write_directory(tmp_path / "original", family)
    assert_same_weights(original, families.write_gguf(tmp_path / "copy.gguf", family))


def test_unfused_qwen3_5_gguf_weights_match_safetensors(tmp_path):
    original = families.write_directory(tmp_path / "original", "qwen3_5")
    copy = families.write_gguf(tmp_path / "copy.gguf", "qwen3_5", merged=False)
    assert_same_weights(original, copy)


@parametrize_families
def test_mlx_lm_conversion_weights_match_source(family, tmp_path):
    original = families.write_directory(tmp_path / "original", family, dtype=np.float32)
    convert(str(original), str(tmp_path / "copy"))
    assert_same_weights(original, tmp_path / "copy")


@parametrize_families
def test_locate_returns_indices_of_raw_values(family, tmp_path):
    directory = families.write_directory(tmp_path / "original", family)
    for path in (directory, families.write_gguf(tmp_path / "copy.gguf", family, ggml_type="Q8_0")):
        layout = layout_of(model := open_model(path))
        for weight, tensor_slice in layout.slices.items():
            rows, columns = [tensor_slice.shape[0] - 1, 1], [tensor_slice.shape[1] // 3]
            raw_values = model.tensors[tensor_slice.tensor].decode()[
                np.ix_(*tensor_slice.locate(rows, columns))
            ]
            expected = layout.read(weight)[np.ix_(rows, columns)]
            assert np.array_equal(
                tensor_slice.to_effective_values(
                    raw_values.T if tensor_slice.transposed else raw_values
                ),
                expected,
            )
            assert np.array_equal(layout.read(weight, 1, 3), layout.read(weight)[1:3])


def test_heads_and_neurons_are_counted_by_layer(tmp_path):
    layout = layout_of(open_model(families.write_gguf(tmp_path / "a.gguf", "qwen3_5")))
    assert layout.dimensions.layer_count == 2
    assert [layout.get_attention_output(layer).role for layer in (0, 1)] == [
        "linear_output",
        "attention_output",
    ]
    assert [layout.get_head_columns(layer, 1) for layer in (0, 1)] == [range(32, 64), range(16, 32)]
    assert layout.count_neurons(0) == 128
    moe_layout = layout_of(open_model(families.write_directory(tmp_path / "b", "mixtral")))
    assert moe_layout.count_neurons(0) == 0


def test_duplicate_and_misshapen_tensors_are_unmapped(tmp_path):
    model = open_model(families.write_gguf(tmp_path / "a.gguf", "llama"))
    up_projection = model.tensors["blk.0.ffn_up.weight"]
    extra_tensors = {
        "blk.0.attn_qkv.weight": up_projection,
        "blk.1.attn_q.weight": replace(up_projection, shape=(127, 64)),
    }
    assert set(layout_of(model.with_tensors(extra_tensors)).unmapped_names) == set(extra_tensors)


def test_unknown_architecture_invalid_dimension_and_missing_weight_are_rejected(tmp_path):
    with pytest.raises(FinecutError, match=r"'falcon'.*Supported: llama"):
        layout_of(open_model(tiny.write_directory(tmp_path / "a", model_type="falcon")))
    with pytest.raises(FinecutError, match="num_attention_heads"):
        layout_of(open_model(tiny.write_directory(tmp_path / "b", num_attention_heads="four")))
    with pytest.raises(FinecutError, match="layer 9's down projection"):
        layout_of(open_model(tiny.write_directory(tmp_path / "c")))[Weight(Role.DOWN, 9)]


def test_layout_repr_is_short(tmp_path):
    layout = layout_of(open_model(families.write_directory(tmp_path / "model", "mixtral")))
    assert len(repr(layout)) < 500


def test_gather_computes_only_requested_rows_of_lazy_tensor():
    """Sampling rows of a 9B model's edited LM head must not compute all 2 GB of it."""
    matrix, computed_rows = np.arange(4000, dtype=np.float32).reshape(1000, 4), []

    def compute_rows(start, stop):
        computed_rows.extend(range(start, stop))
        return matrix[start:stop]

    tensor = build_lazy_tensor(matrix.shape, compute_rows)
    rows = np.array([900, 3, 4, 900, 500])
    actual = tensor.encoding.decode(TensorSlice("head", matrix.shape).gather_rows(tensor, rows))
    assert np.array_equal(actual, matrix[rows]) and computed_rows == [3, 4, 500, 900]
