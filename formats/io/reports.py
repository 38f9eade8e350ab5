"""Write a command's result as JSON, and read it back."""

from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from finecut.formats.errors import FinecutError
from finecut.formats.io import json_text
from finecut.formats.io.text_file import read_text
from finecut.formats.io.validation import check_version
from finecut.formats.outputs.file import REPORT, FileOutput

FORMAT_VERSION = 1


def json_key(name: str) -> dict[str, str]:
    """Return the dataclass field metadata that serializes a field under the released key `name`.

    Any other field is serialized under its own name. tests/released/ fails if a key changes.
    """
    return {"alias": name}


def serialize_result(value: Any) -> Any:
    """Convert nested dataclasses to dicts with their JSON keys."""
    if is_dataclass(value):
        return {
            field.metadata.get("alias", field.name): serialize_result(getattr(value, field.name))
            for field in fields(value)
        }
    if isinstance(value, dict):
        return {key: serialize_result(item) for key, item in value.items()}
    return list(map(serialize_result, value)) if isinstance(value, list | tuple) else value


def write_report(path: Path | None, command: str, result: Any) -> None:
    """Write the fields of `result` that are not None. Do nothing if `path` is None."""
    if path is not None:
        values = to_jsonable_python(
            serialize_result(result), inf_nan_mode="null", fallback=lambda array: array.tolist()
        )
        report = {"report": command, "format_version": FORMAT_VERSION, **_drop_none_values(values)}
        FileOutput(path, REPORT).write(json_text.dump_json(report))


def read_report(path: Path) -> dict[str, Any]:
    report = json_text.parse_object(read_text(path).encode(), path)
    if not isinstance(report.get("report"), str):
        raise FinecutError(
            f"{path} is not a finecut report. Use a file that a command's --json option wrote."
        )
    check_version(path, report.get("format_version"), FORMAT_VERSION)
    return report


def _drop_none_values(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _drop_none_values(item) for key, item in value.items() if item is not None}
    return list(map(_drop_none_values, value)) if isinstance(value, list) else value
