"""Compare a set of lines with an append-only snapshot in `snapshots/`."""

import os
from pathlib import Path

import pytest

SNAPSHOT_DIRECTORY = Path(__file__).parent / "snapshots"
EXTEND_VARIABLE = "FINECUT_EXTEND_SNAPSHOTS"
EXTEND_COMMAND = f"{EXTEND_VARIABLE}=1 uv run pytest tests/released"


def assert_matches_snapshot(filename, lines, directory=SNAPSHOT_DIRECTORY):
    """Fail if `lines` lacks a line of the snapshot, or has a line that the snapshot lacks.

    With `EXTEND_VARIABLE` set to 1, new lines are added to the snapshot, unless one is missing.
    """
    path = directory / filename
    expected, actual = set(path.read_text(encoding="utf-8").splitlines()), set(lines)
    removed, added = sorted(expected - actual), sorted(actual - expected)
    if removed:
        summary = f"Released items in {filename} were removed or renamed. Restore them."
        changes = [*(f"- {line}" for line in removed), *(f"+ {line}" for line in added)]
        pytest.fail("\n".join([summary, *changes]), pytrace=False)
    if added and os.environ.get(EXTEND_VARIABLE) == "1":
        path.write_text("".join(f"{line}\n" for line in sorted(actual)), encoding="utf-8")
    elif added:
        summary = f"{filename} lacks new items. Add them with: {EXTEND_COMMAND}"
        pytest.fail("\n".join([summary, *(f"+ {line}" for line in added)]), pytrace=False)
