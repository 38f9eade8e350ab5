"""The `Prompt` type, and its construction from prompt files and Python values."""

import string
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.resources import as_file, files
from pathlib import Path
from typing import Any

from finecut.formats.errors import FinecutError
from finecut.formats.support.parameters import to_list
from finecut.runtime.prompts.records import convert_mapping, locate_errors, read_records
from finecut.runtime.prompts.schemas import PromptRecord, normalize_record

_DEFAULT_LOCATION = "The prompt"
_LABELS = dict.fromkeys(("true", "yes", "1", "1.0"), True)
_LABELS |= dict.fromkeys(("false", "no", "0", "0.0"), False)


@dataclass(frozen=True)
class Message:
    """One turn of a conversation. `role` is usually "system", "user" or "assistant"."""

    role: str
    content: str


@dataclass(frozen=True)
class Prompt:
    """A conversation for the model to continue, with the optional fields of an example."""

    messages: tuple[Message, ...]
    completion: str | None = None
    """The reference completion."""
    positive: str | None = None
    """A completion that shows the target behaviour."""
    negative: str | None = None
    """A completion that does not show the target behaviour."""
    choices: tuple[str, ...] | None = None
    """The completions of a multiple-choice question."""
    answer: int | None = None
    """The index of the correct choice."""
    label: bool | None = None
    """A binary class label. Data sets use this key for other values too, which give None."""
    location: str = field(default=_DEFAULT_LOCATION, compare=False)
    """The subject of error messages about this prompt, such as "Line 3 of prompts.csv"."""

    @classmethod
    def from_text(cls, text: str) -> Prompt:
        """Return a prompt whose only message is `text`, from the user."""
        return cls((Message("user", text),))

    @property
    def text(self) -> str:
        """The content of the last message."""
        return self.messages[-1].content


type PromptSource = (
    Path | str | Prompt | Mapping[str, Any] | Iterable[Prompt | str | Mapping[str, Any]]
)
"""A prompt file, one prompt, or several. A `str` is a prompt's text, never a path."""


def to_prompts(prompts: PromptSource, need: Collection[str] = ()) -> list[Prompt]:
    """Convert the `prompts` or `examples` argument of a public function to a list of prompts.

    Args:
        prompts: The `Path` of a prompt file, or one item or an iterable of items. An item is a
            `Prompt`, the text of a user message, or a mapping with the schema of a file's record.
        need: The names of the `Prompt` fields that every prompt must have.

    Returns:
        The prompts, in order. The list is empty only for an empty iterable.

    Raises:
        FinecutError: If an item is invalid or lacks a field in `need`. The message has the item's
            index, or its line number in a file.
    """
    if isinstance(prompts, Path):
        return read_prompts(prompts, need)
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        converted = [_convert_item(prompts, _DEFAULT_LOCATION)]
    else:
        items = list(prompts)
        # A single `Prompt` in a list is how a command passes --prompt, which has no index.
        if len(items) == 1 and isinstance(items[0], Prompt):
            return to_prompts(items[0], need)
        converted = [
            _convert_item(item, f"The prompt at index {index}") for index, item in enumerate(items)
        ]
    _check_required_fields(converted, need, "Pass dicts that each have that key")
    return converted


def load_builtin_prompts(package: str) -> list[Prompt]:
    """Read the prompts that ship in one of finecut's packages."""
    with as_file(files(package) / "data/prompts.txt") as path:
        return [replace(prompt, location="A built-in prompt") for prompt in read_prompts(path)]


def read_prompts(path: Path | str, need: Iterable[str] = ()) -> list[Prompt]:
    """Read a prompt file: plain lines, JSON Lines, a JSON array, CSV or TSV.

    Args:
        path: The file.
        need: The names of the `Prompt` fields that every record must have, such as "completion".

    Returns:
        The prompts, in file order. There is at least one.

    Raises:
        FinecutError: If the file is unreadable or empty, or a record is invalid or lacks a field
            in `need`. The message has the record's line number.
    """
    prompts = []
    for location, record in read_records(Path(path)):
        with locate_errors(location):
            prompts.append(_parse_record(record, location))
    if not prompts:
        raise FinecutError(f"{path} contains no prompts. Put one prompt on each line.")
    _check_required_fields(prompts, need, "Use JSON Lines or CSV, and give each record one")
    return prompts


def _convert_item(item: object, location: str) -> Prompt:
    if isinstance(item, str):
        item = Prompt.from_text(item)
    if isinstance(item, Prompt):
        return replace(item, location=location) if item.location == _DEFAULT_LOCATION else item
    with locate_errors(location):
        if not isinstance(item, Mapping):
            raise ValueError(
                f"has the type {type(item).__name__}. Pass a string, a Prompt, or a dict such as "
                '{"prompt": "Hello"}'
            )
        return _parse_record(convert_mapping(item), location)


def _check_required_fields(prompts: Sequence[Prompt], need: Iterable[str], remedy: str) -> None:
    field_names: list[str] = to_list(need)
    for name in field_names:
        for prompt in prompts:
            if getattr(prompt, name) is None:
                raise FinecutError(f'{prompt.location} has no "{name}". {remedy}.')


def _parse_record(record: PromptRecord, location: str) -> Prompt:
    record = normalize_record(record)
    texts = {
        name: _parse_text(record[name], name) if name in record else None
        for name in ("completion", "positive", "negative")
    }
    if "prompt" in record:
        messages = [Message("user", _parse_text(record["prompt"], "prompt"))]
    else:
        messages = _parse_messages(record["messages"])
    if len(messages) > 1 and messages[-1].role == "assistant" and not texts["completion"]:
        texts["completion"] = messages.pop().content
    choices = _parse_choices(record["choices"]) if "choices" in record else None
    answer = _parse_answer(record["answer"], choices) if choices and "answer" in record else None
    label = _LABELS.get(str(record.get("label")).strip().lower())
    return Prompt(
        tuple(messages), **texts, choices=choices, answer=answer, label=label, location=location
    )


def _parse_text(value: object, name: str) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(f'has a "{name}" that is empty or is not a string. Give a quoted string')
    if any("\ud800" <= character <= "\udfff" for character in value):
        raise ValueError(f'has an unpaired surrogate in its "{name}". Remove that escape')
    return value


def _parse_messages(value: object) -> list[Message]:
    if not (value and isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise ValueError('needs "messages" to be a list of objects with "role" and "content"')
    return [
        Message(
            _parse_text(item.get("role"), "role").lower(),
            _parse_text(item.get("content"), "content"),
        )
        for item in value
    ]


def _parse_choices(value: object) -> tuple[str, ...]:
    if not isinstance(value, list) or len(value) < 2:
        raise ValueError('needs "choices" to be a list of two or more strings')
    return tuple(_parse_text(choice, "choice") for choice in value)


def _parse_answer(value: object, choices: tuple[str, ...]) -> int:
    """Return the index of the choice that `value` identifies by its text, letter or index."""
    if isinstance(value, str):
        for names in ([choice.strip() for choice in choices], string.ascii_uppercase):
            for normalize_case in (str, str.casefold):
                candidates = [normalize_case(name) for name in names][: len(choices)]
                if candidates.count(answer := normalize_case(value.strip())) == 1:
                    return candidates.index(answer)
    elif (
        isinstance(value, int | float) and type(value) is not bool and value in range(len(choices))
    ):
        return int(value)  # Data frames write 1.0 for 1.
    raise ValueError(
        'has an "answer" that matches none of its choices. Give the text of the choice, '
        f"its letter, or its index from 0 to {len(choices) - 1}, without quotes"
    )
