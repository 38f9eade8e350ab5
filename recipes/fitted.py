"""Rules with their directions and linear probes, and the file format that `rules fit` writes."""

from base64 import b64decode, b64encode
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.io import json_text
from finecut.formats.io.directions import Directions, is_bounded, load_directions
from finecut.formats.io.text_file import read_text
from finecut.formats.io.validation import check_version, translate_validation_errors
from finecut.formats.manifest.digests import DigestCache
from finecut.formats.patch.steps import ManifestRecord
from finecut.formats.quantization.encoding import Floats
from finecut.formats.support.formatting import format_list
from finecut.recipes.parsing import parse_rules
from finecut.recipes.ridge import LinearProbe
from finecut.recipes.rules import AddAction, Rules
from finecut.runtime.tokenization.chat_template import ChatStyle

FORMAT_VERSION = 1
_PROBLEM = "is neither a rule file nor a valid fitted file"
_REMEDY = "Write it with `finecut rules fit`"


class ModelBinding(ManifestRecord):
    """The model that the linear probes were fitted on. They are invalid for any other."""

    model: str
    weights: str
    """The result of `hash_weights`."""
    style: ChatStyle


@dataclass(frozen=True)
class RuleNet:
    """Parsed rules, with all the data that running them requires other than the model."""

    rules: Rules
    directions: dict[int, Directions]
    """By the line number of each `add` rule."""
    linear_probes: dict[str, LinearProbe]
    """By the name of each probe and prompt condition. Empty until the rules are fitted."""
    binding: ModelBinding | None = None
    """None unless the rules were loaded from a fitted file."""

    @property
    def inputs(self) -> list[Path]:
        """The files that these rules depend on, which no output may overwrite."""
        if self.binding:  # A fitted file is self-contained.
            return [self.rules.path]
        direction_paths = [action.path for action in self.rules.list_actions(AddAction)]
        example_paths = [condition.examples for condition in self.rules.conditions.values()]
        return [self.rules.path, *direction_paths, *example_paths]

    def check_fitted(self) -> None:
        learned_inputs = self.rules.probes | self.rules.conditions
        if unfitted_names := [name for name in learned_inputs if name not in self.linear_probes]:
            raise FinecutError(
                f"{self.rules.path} has unfitted inputs: {format_list(unfitted_names)}. "
                "Run `finecut rules fit` on it, and pass the fitted file."
            )


class _ProbeRecord(ManifestRecord):
    weights: str
    threshold: float


class _DirectionsRecord(ManifestRecord):
    model: str
    layers: int
    vectors: str


class _FittedFile(ManifestRecord):
    """The field names are released JSON keys. Arrays are little-endian float32, in base64."""

    format: Literal["finecut-rules"] = "finecut-rules"
    format_version: Literal[1] = 1
    fitted_on: ModelBinding
    rules: list[str]
    readouts: dict[str, _ProbeRecord]
    directions: dict[int, _DirectionsRecord]


def load_rules(path: Path) -> RuleNet:
    """Load a rule file with its direction files, or a fitted file. This needs no model."""
    source = read_text(path)
    if source.lstrip().startswith("{"):
        return _parse_fitted_file(source, path)
    rules, directions = parse_rules(source, path), {}
    for action in rules.list_actions(AddAction):
        try:
            directions[action.line] = load_directions(action.path)
            directions[action.line].get_vector(action.layer)  # Raises if the layer is missing.
        except FinecutError as error:
            raise rules.build_error(action.line, error) from None
    return RuleNet(rules, directions, {})


def dump_fitted_file(
    net: RuleNet, linear_probes: dict[str, LinearProbe], binding: ModelBinding
) -> bytes:
    """Serialize the rules, directions and linear probes as one self-contained file."""
    file = _FittedFile(
        fitted_on=binding,
        rules=net.rules.source.split("\n"),
        readouts={
            name: _ProbeRecord(weights=_encode_floats(probe.weights), threshold=probe.threshold)
            for name, probe in linear_probes.items()
        },
        directions={
            line: _DirectionsRecord(
                model=directions.model,
                layers=len(directions.vectors),
                vectors=_encode_floats(directions.vectors),
            )
            for line, directions in net.directions.items()
        },
    )
    return json_text.dump_json(file.model_dump(mode="json"))


def hash_weights(model: Checkpoint) -> str:
    digests = DigestCache()
    digests.prefetch(model.get_raw_arrays().values())
    return digests.hash_weights(model)


def _parse_fitted_file(source: str, path: Path) -> RuleNet:
    data = json_text.parse_object(source.encode(), path)
    if data.get("format") == "finecut-rules":
        check_version(path, data.get("format_version"), FORMAT_VERSION)
    with translate_validation_errors(path, _PROBLEM, _REMEDY):
        file = _FittedFile.model_validate(data)
    try:
        rules = parse_rules("\n".join(file.rules), path)
        records = {
            action.line: file.directions[action.line] for action in rules.list_actions(AddAction)
        }
        directions = {
            line: Directions(
                record.model, _decode_floats(record.vectors).reshape(record.layers, -1)
            )
            for line, record in records.items()
        }
        probe_records = {name: file.readouts[name] for name in rules.conditions | rules.probes}
        linear_probes = {
            name: LinearProbe(_decode_floats(record.weights), record.threshold)
            for name, record in probe_records.items()
        }
    except ValueError, KeyError:
        raise FinecutError(f"{path} {_PROBLEM}. {_REMEDY}.") from None
    return RuleNet(rules, directions, linear_probes, file.fitted_on)


def _encode_floats(values: Floats) -> str:
    return b64encode(values.astype("<f4").tobytes()).decode()


def _decode_floats(text: str) -> Floats:
    values = np.frombuffer(b64decode(text, validate=True), "<f4").astype(np.float32)
    if not is_bounded(values):
        raise ValueError("out of range")
    return values
