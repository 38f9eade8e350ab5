"""The keys and enumerated values of the reports, files and events that the commands write."""

import pytest

from tests.released.entry_point import collect_commands, read_json, read_json_lines, run_command
from tests.released.inputs import write_inputs
from tests.released.key_paths import flatten_document
from tests.released.scenarios import SCENARIOS
from tests.released.snapshot import assert_matches_snapshot

EVENT_KINDS = {"add", "ban", "insert", "loopguard", "out", "phrase"}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("scenarios"))


@pytest.fixture(scope="module")
def reports(directory):
    """Run all scenarios in `directory`, and return their reports."""
    collected = []

    def run(name, command_line, exit_code=0):
        report = run_command(directory, command_line, exit_code, report_name=f"{name}.json")
        collected.append(report)

    for run_scenario in SCENARIOS:
        run_scenario(run, directory)
    return collected


@pytest.fixture(scope="module")
def outputs(directory, reports):
    return [line for path in directory.glob("outputs*.jsonl") for line in read_json_lines(path)]


def test_every_command_has_a_scenario(reports):
    commands = {name for name, c in collect_commands().items() if not hasattr(c, "commands")}
    assert {f"finecut {report['report']}" for report in reports} == commands


def test_report_keys_match_snapshot(reports):
    lines = [f"{r['report']}: {line}" for r in reports for line in flatten_document(r)]
    assert_matches_snapshot("report_keys.txt", lines)


def test_file_keys_match_snapshot(directory, outputs):
    manifest_paths = [
        *directory.glob("*/finecut-manifest.json"),
        *directory.glob("*.manifest.json"),
    ]
    documents = [
        *(("manifest", read_json(path)) for path in manifest_paths),
        ("fitted rules", read_json(directory / "fitted.json")),
        *(("generated output", output) for output in outputs),
    ]
    lines = [f"{kind}: {line}" for kind, value in documents for line in flatten_document(value)]
    assert_matches_snapshot("file_keys.txt", lines)


def test_event_kinds_and_fields_match_snapshot(outputs):
    events = [event for output in outputs for event in output["events"]]
    assert {event["kind"] for event in events} >= EVENT_KINDS
    lines = [
        f"{e['kind']}: {key} {type(value).__name__}" for e in events for key, value in e.items()
    ]
    assert_matches_snapshot("events.txt", lines)
