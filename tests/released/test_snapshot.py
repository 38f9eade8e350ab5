"""Snapshots are append-only."""

import pytest

from tests.released.snapshot import EXTEND_COMMAND, EXTEND_VARIABLE, assert_matches_snapshot


@pytest.fixture
def snapshot_path(tmp_path):
    path = tmp_path / "names.txt"
    path.write_text("a\nc\n")
    return path


@pytest.mark.parametrize("extend", ["0", "1"])
def test_renamed_item_fails_and_leaves_snapshot_unchanged(snapshot_path, monkeypatch, extend):
    monkeypatch.setenv(EXTEND_VARIABLE, extend)
    with pytest.raises(pytest.fail.Exception, match=r"- c\n\+ d"):
        assert_matches_snapshot(snapshot_path.name, ["a", "d"], snapshot_path.parent)
    assert snapshot_path.read_text() == "a\nc\n"


def test_added_item_fails_until_snapshot_is_extended(snapshot_path, monkeypatch):
    arguments = snapshot_path.name, ["c", "b", "a"], snapshot_path.parent
    monkeypatch.delenv(EXTEND_VARIABLE, raising=False)
    with pytest.raises(pytest.fail.Exception, match=EXTEND_COMMAND):
        assert_matches_snapshot(*arguments)
    monkeypatch.setenv(EXTEND_VARIABLE, "1")
    assert_matches_snapshot(*arguments)
    assert snapshot_path.read_text() == "a\nb\nc\n"
