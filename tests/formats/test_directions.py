import time

import numpy as np
import pytest

from finecut.formats.errors import FinecutError
from finecut.formats.io.directions import Directions, load_directions, save_directions

VECTORS = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32)


def test_directions_round_trip_and_load_with_numpy(tmp_path):
    save_directions(tmp_path / "d.npz", Directions("org/模型", VECTORS))
    loaded = load_directions(tmp_path / "d.npz")
    assert loaded.model == "org/模型"
    assert np.array_equal(loaded.get_vector(2), VECTORS[2])
    assert np.array_equal(np.load(tmp_path / "d.npz")["vectors"], VECTORS)


def test_file_bytes_do_not_depend_on_the_current_time(tmp_path, monkeypatch):
    save_directions(tmp_path / "a.npz", Directions("m", VECTORS))
    monkeypatch.setattr(time, "time", lambda: 2e9)
    save_directions(tmp_path / "b.npz", Directions("m", VECTORS))
    assert (tmp_path / "a.npz").read_bytes() == (tmp_path / "b.npz").read_bytes()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"model": np.array({"a": 1}, object)}, "not a direction file"),
        ({"vectors": VECTORS[0]}, "not a direction file"),
        ({"vectors": VECTORS * np.inf}, "not a direction file"),
    ],
)
def test_malformed_file_is_rejected(tmp_path, overrides, message):
    arrays = {"format_version": 1, "model": "m", "vectors": VECTORS} | overrides
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(FinecutError, match=message):
        load_directions(tmp_path / "d.npz")


def test_text_file_and_missing_file_are_rejected(tmp_path):
    (tmp_path / "text.npz").write_text("hello")
    with pytest.raises(FinecutError, match="not a direction file"):
        load_directions(tmp_path / "text.npz")
    with pytest.raises(FinecutError, match="cannot be read"):
        load_directions(tmp_path / "missing.npz")


def test_out_of_range_layer_and_mismatched_shape_are_rejected():
    directions = Directions("m", VECTORS)
    directions.check_shape("copy", 3, 8)
    with pytest.raises(FinecutError, match="from 0 to 2"):
        directions.get_vector(3)
    with pytest.raises(FinecutError, match="has 3 layers and hidden size 16"):
        directions.check_shape("other", 3, 16)
