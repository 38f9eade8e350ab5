"""The schema of the outputs file that `generate -o` writes. The file is untrusted input."""

import json
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, model_validator

from finecut.formats.errors import FinecutError
from finecut.formats.io import json_text
from finecut.formats.io.text_file import read_lines
from finecut.formats.io.validation import check_version, translate_validation_errors
from finecut.formats.patch.steps import TokenId
from finecut.runtime.decoding import FinishReason
from finecut.runtime.generation import FORMAT_VERSION, MAX_BATCH, Settings
from finecut.runtime.prompts.prompt import Message

_REMEDY = "Give a file that `finecut generate -o` wrote"


class RecordedEvent(BaseModel):
    position: NonNegativeInt
    """The number of completion tokens before the event."""
    kind: Literal["insert", "out", "ban", "add", "phrase", "loopguard"]
    text: str = ""


class RecordedOutput(BaseModel):
    """One line of the file."""

    model: str
    settings: Settings
    messages: Annotated[tuple[Message, ...], Field(min_length=1)]
    text: str
    tokens: tuple[TokenId, ...]
    finish: FinishReason
    events: tuple[RecordedEvent, ...]

    @model_validator(mode="after")
    def _require_batch_size(self) -> Self:
        if self.settings.batch is None:
            raise ValueError(f"settings.batch must be from 1 to {MAX_BATCH}, but is missing")
        return self

    @property
    def first_event(self) -> int | None:
        """The first position at which a rule changed the model's tokens or activations.

        Insertions change neither, so they are ignored.
        """
        positions = (event.position for event in self.events if event.kind != "insert")
        return min(positions, default=None)


def read_outputs(path: Path) -> dict[int, RecordedOutput]:
    """Return the validated outputs in `path` by line number."""
    outputs = {}
    for line_number, line in read_lines(path):
        location = f"Line {line_number} of {path}"
        data = json_text.parse_object(line.encode(), location)
        check_version(location, data.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
        with translate_validation_errors(location, "is not a valid output", _REMEDY):
            try:
                outputs[line_number] = RecordedOutput.model_validate_json(json.dumps(data))
            except FinecutError as error:
                raise FinecutError(f"{location} has invalid settings. {error}") from None
    if not outputs:
        raise FinecutError(f"{path} contains no outputs. {_REMEDY}.")
    return outputs
