"""Every key and enumerated value that a result type allows, including those that no run reaches.

The types are found through annotations, and pydantic applies their serialization aliases. A field
can therefore be renamed if an alias keeps its key.
"""

from pkgutil import resolve_name
from typing import get_args, get_type_hints

from pydantic import TypeAdapter

from tests.released.key_paths import flatten_schema
from tests.released.snapshot import assert_matches_snapshot

FUNCTION_BY_REPORT = {
    "audit diff": "audit.diff:diff",
    "audit events": "audit.events:audit_events",
    "audit measure": "audit.measure:measure",
    "audit verify": "audit.verify:verify",
    "audit verify --prompts": "audit.promises:verify_by_running",
    "edit": "surgery.edit:edit",
    "edit --data, score": "surgery.held_out:score_change",
    "edit keyed": "surgery.keyed:edit_keyed",
    "find": "surgery.find:find",
    "generate": "runtime.generation:generate",
    "generate --rules": "recipes.generation:generate_with_rules",
    "rows ban": "surgery.ban:ban",
    "rows list": "surgery.selection:select",
    "rules fit": "recipes.fitting:fit_rules",
    "trigger train": "surgery.trigger:train",
}


def get_annotation(function_name, parameter="return"):
    return get_type_hints(resolve_name(f"finecut.{function_name}"))[parameter]


def test_result_schemas_match_snapshot():
    result_types = {report: get_annotation(name) for report, name in FUNCTION_BY_REPORT.items()}
    result_types["find direction"] = get_args(get_annotation("surgery.direction:find_direction"))[1]
    result_types["manifest file"] = get_annotation("audit.measure:measure", "manifest")
    lines = []
    for name, result_type in result_types.items():
        schema = TypeAdapter(result_type).json_schema(mode="serialization", by_alias=True)
        lines += [f"{name}: {line}" for line in flatten_schema(schema, schema.get("$defs", {}))]
    assert_matches_snapshot("result_schemas.txt", lines)
