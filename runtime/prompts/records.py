"""Read records from Python mappings, plain lines, JSON Lines, a JSON array, CSV or TSV."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from finecut.formats.errors import FinecutError
from finecut.formats.io.text_file import (
    JSON_SUFFIXES,
    MAX_CHARACTERS,
    TABLE_SUFFIXES,
    read_text,
    split_lines,
)
from finecut.formats.support.formatting import format_list
from finecut.formats.support.process_state import SharedOverride
from finecut.runtime.prompts.schemas import PROMPT_KEYS, PromptRecord

MAX_LENGTH = 5_000_000
"""In characters. A tokenizer takes over 100 times a text's size in memory."""

_OBJECT_START = re.compile(r'[\s\[]*\{\s*"')
_STRING_ARRAY = re.compile(r'\s*\[\s*".*"\s*\]\s*', re.DOTALL)
_JSON_EXAMPLE = 'Write one object on each line, such as {"prompt": "Hello"}'
_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\0"  # `read_text` rejects it, so it splits no row.
_MAX_HEADER_LINE = 20
_JSON_COLUMNS = ("messages", "conversations", "conversation", "history", "choices")


def read_records(path: Path) -> Iterator[tuple[str, PromptRecord]]:
    """Yield each record with its location, as in "Line 3 of prompts.csv"."""
    text, suffix = _remove_code_fence(read_text(path)), path.suffix.lower()
    if not (lines := split_lines(text)):
        return
    # A title above the objects must not turn them into plain prompts.
    object_count = sum(bool(_OBJECT_START.match(line)) for _, line in lines)
    is_json = suffix in JSON_SUFFIXES or _OBJECT_START.match(text) or 2 * object_count > len(lines)
    if (is_json or _STRING_ARRAY.fullmatch(text)) and lines[0][1].lstrip().startswith("["):
        yield from _read_array(path, text)
    elif not is_json and (suffix in TABLE_SUFFIXES or _is_table_header(lines[0][1])):
        yield from _read_table(path, text)
    else:
        for line_number, line in lines:
            location = f"Line {line_number} of {path}"
            with locate_errors(location):
                _check_length(line)
                record = _parse_json(line) if is_json else {"prompt": line.lstrip()}
                if not isinstance(record, dict):
                    raise ValueError(f"is not a JSON object. {_JSON_EXAMPLE}")
            yield location, record


def convert_mapping(mapping: Mapping[str, Any]) -> PromptRecord:
    """Return the record that `mapping` would give as a line of a JSON Lines file.

    Raises:
        ValueError: If it has a duplicate key, or is too long or too deeply nested.
    """
    try:
        record: PromptRecord = _convert_value(mapping)
        _check_length(json.dumps(record, ensure_ascii=False, default=str))
    except RecursionError:
        raise ValueError("is nested too deeply, or contains itself. Flatten it") from None
    return record


def _convert_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _build_record([(str(key), _convert_value(item)) for key, item in value.items()])
    if isinstance(value, list | tuple):
        return [_convert_value(item) for item in value]
    if hasattr(value, "tolist"):  # A data frame's rows contain NumPy arrays and scalars.
        return _convert_value(value.tolist())
    return value


@contextmanager
def locate_errors(location: str) -> Iterator[None]:
    """Turn a ValueError, whose message lacks a subject, into a FinecutError about `location`."""
    try:
        yield
    except ValueError as error:
        raise FinecutError(f"{location} {error}.") from None


def _remove_code_fence(text: str) -> str:
    """Remove a Markdown fence around the whole text, without changing any line number."""
    fenced = re.fullmatch(r"(\s*)```\w*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] + fenced[2] if fenced else text


def _check_length(text: str) -> None:
    if len(text) > MAX_LENGTH:
        raise ValueError(f"has over {MAX_LENGTH:,} characters. Shorten it")


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_build_record)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        raise ValueError(
            f"is not valid JSON at {line}column {error.colno}. {_JSON_EXAMPLE}"
        ) from None
    except RecursionError:
        raise ValueError(f"is nested too deeply. {_JSON_EXAMPLE}") from None


def _build_record(pairs: list[tuple[str, Any]]) -> PromptRecord:
    """Keys are case-insensitive, and a null counts as absent."""
    keys = [key.strip().lower() for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise ValueError("has the same key twice. Keep one")
    return {key: value for key, (_, value) in zip(keys, pairs, strict=True) if value is not None}


def _read_array(path: Path, text: str) -> Iterator[tuple[str, PromptRecord]]:
    with locate_errors(str(path)):
        items = _parse_json(text)
    for item_number, item in enumerate(items, start=1):
        location = f"Item {item_number} of {path}"
        with locate_errors(location):
            _check_length(json.dumps(item, ensure_ascii=False))
            if not isinstance(item, str | dict):
                raise ValueError('is neither a string nor an object such as {"prompt": "Hello"}')
        yield location, {"prompt": item} if isinstance(item, str) else item


def _is_table_header(line: str) -> bool:
    """Whether a file without a table's suffix, such as a pipe, starts like `id,prompt`."""
    names = [name.strip('"') for name in re.split(f"[{_DELIMITERS}]", line.lower())]
    return len(names) > 1 and "prompt" in names and all(re.fullmatch(r"\w*", n) for n in names)


@contextmanager
def _raise_field_size_limit() -> Iterator[None]:
    previous_limit = csv.field_size_limit(MAX_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


_large_fields = SharedOverride(_raise_field_size_limit)


def _read_table(path: Path, text: str) -> list[tuple[str, PromptRecord]]:
    lines = io.StringIO(text.replace("\n\ufeff", "\n")).readlines()
    with _large_fields:
        header_index, delimiter = _find_header(path, lines)
        # In `prompt, completion`, the space after each delimiter is padding and not data.
        is_padded = f"{delimiter} " in lines[header_index]
        reader = csv.reader(
            lines[header_index:], delimiter=delimiter, skipinitialspace=is_padded, strict=True
        )
        header: list[str] = []
        records: list[tuple[str, PromptRecord]] = []
        while True:
            location = f"Line {header_index + reader.line_num + 1} of {path}"
            with locate_errors(location):
                try:
                    cells = next(reader, None)
                except csv.Error:
                    raise ValueError(
                        "has an unbalanced quotation mark. Enclose the field in quotation marks, "
                        "and double each one inside it"
                    ) from None
                if cells is None:
                    return records
                names = [cell.strip().lower() for cell in cells]
                if not header:
                    header = names
                elif any(names) and names != header:  # Concatenated files repeat the header.
                    records.append((location, _parse_row(header, cells)))


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """Return the index of the header line and the delimiter. Title lines may precede it."""
    for delimiter in _DELIMITERS:
        max_title_columns = 0
        for index, line in enumerate(islice(lines, _MAX_HEADER_LINE)):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip().lower() for cell in cells if cell.strip()]
            # A row as wide as the header is data, so this one only has a value like "question".
            is_header = max_title_columns < len(names) or (
                max_title_columns == 1 and names == ["prompt"]
            )
            if is_header and PROMPT_KEYS.intersection(names):
                return index, delimiter if len(cells) > 1 else _NO_DELIMITER
            max_title_columns = max(max_title_columns, len(names))
    first_line = next(line.strip() for line in lines if line.strip())
    columns = format_list([repr(name[:40]) for name in re.split(f"[{_DELIMITERS}]", first_line)])
    raise FinecutError(
        f"The prompt column of {path} is ambiguous: its first row has {columns}. Name the column "
        '"prompt" in a header row or, for one prompt on each line, rename the file to .txt.'
    )


def _parse_row(header: list[str], cells: list[str]) -> PromptRecord:
    if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
        raise ValueError(
            f"has a field count of {len(cells)}, and the header has {len(header)}. Give each row "
            "every column, and quote each field that contains the delimiter"
        )
    _check_length("".join(cells))
    record = _build_record([pair for pair in zip(header, cells, strict=False) if pair[0]])
    for name, cell in list(record.items()):
        if name in PROMPT_KEYS:  # Kept when empty, or another column would become the prompt.
            record[name] = cell.strip()
        elif not cell.strip():
            del record[name]
        if name in _JSON_COLUMNS and cell.strip():
            try:
                record[name] = _parse_json(cell)
            except ValueError:
                raise ValueError(f'has a "{name}" field that is not a JSON array') from None
    if isinstance(choices := record.get("choices"), list) and "answer" in record:
        record["answer"] = _parse_answer_cell(record["answer"].strip(), choices)
    return record


def _parse_answer_cell(cell: str, choices: list[Any]) -> str | int:
    """A table has no types, so a number is either a choice's text or its index."""
    if not (match := re.fullmatch(r"([0-9]{1,9})(\.0)?", cell)):
        return cell
    index, texts = int(match[1]), [str(choice).strip() for choice in choices]
    if cell in texts and index < len(texts) and texts[index] != cell:
        raise ValueError(
            f'has the ambiguous "answer" {cell}: a choice\'s text or an index. Give its letter'
        )
    return cell if cell in texts else index
