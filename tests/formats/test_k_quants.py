import gguf
import numpy as np
import pytest

from finecut.formats.quantization import ggml, k_quants
from finecut.formats.quantization.encoding import GgmlEncoding


@pytest.mark.parametrize("name", k_quants.DECODERS)
def test_decoder_matches_gguf_package_on_random_bytes(name, monkeypatch):
    monkeypatch.setattr(ggml, "get_decoder", lambda type_id: None)
    ggml_type = gguf.GGMLQuantizationType[name]
    block_type = ggml.get_block_types()[ggml_type]
    rows = np.random.default_rng(0).integers(0, 256, (37, 3 * block_type.nbytes), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(rows, ggml_type)
    assert np.array_equal(GgmlEncoding(name, block_type).decode([rows]), expected, equal_nan=True)
