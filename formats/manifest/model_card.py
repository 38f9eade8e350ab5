"""`manifest card`: generate one section of the model card from the manifest."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

lazy import yaml
lazy from huggingface_hub import ModelCard

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.hub import HubId
from finecut.formats.io.paths import resolve_parent
from finecut.formats.io.text_file import read_text
from finecut.formats.manifest.card_metrics import read_card_metrics
from finecut.formats.manifest.explanation import Explanation, explain_manifest
from finecut.formats.opening import Source, open_model
from finecut.formats.outputs.claims import claim_outputs
from finecut.formats.outputs.file import FileKind, FileOutput
from finecut.formats.support.formatting import escape_unprintable
from finecut.formats.support.parameters import to_list
from finecut.formats.support.result_repr import format_result_repr

SECTION_START, SECTION_END = "<!-- finecut:start -->", "<!-- finecut:end -->"
CARD_FILE = "README.md"
MAX_ALIASES = 20
_MARKUP = re.compile(r"[<>&*_\[\]`|\\#~!$@{}]|:(?=/)|(?<=www)\.", re.IGNORECASE)


@dataclass(frozen=True)
class CardResult:
    file: str
    section: str
    refreshed: bool
    """Whether the card already had the section."""

    __repr__ = format_result_repr


class CardOutput(FileOutput):
    """The card of `model`, or the Markdown file `path`. Its text outside the section is kept."""

    def __init__(self, path: Path | None, model: Checkpoint) -> None:
        if model.revision and not path:
            raise FinecutError(
                f"{model.name} is on the hub, so its card cannot be updated in place. "
                "Set `output` to a file name."
            )
        kind = FileKind("model card or a Markdown file", b".*" + re.escape(SECTION_START).encode())
        super().__init__(path or get_card_path(model), kind)
        if not model.revision:  # The hub's cache is never updated.
            directories = filter(Path.is_dir, [model.path])
            self.updated_inputs = list(map(resolve_parent, (get_card_path(model), *directories)))

    def _is_replaceable(self) -> bool:
        return self.path.suffix.lower() in (".md", ".markdown") or super()._is_replaceable()


def write_card(
    source: Source,
    reports: Sequence[Path] = (),
    *,
    output: Path | None = None,
    base_model: str | None = None,
) -> CardResult:
    """Write or refresh finecut's section of a model card, and keep the rest of the card.

    Args:
        source: An edited model.
        reports: JSON reports whose metrics the section lists.
        output: The card to write. The default is the README.md in or next to the model.
        base_model: The original's hub id, if the edit was made on a local copy of it.

    Returns:
        The card's file name, the section's text, and whether it replaced an earlier section.

    Raises:
        FinecutError: If the model has no manifest, a report has no metrics, `base_model` is not a
            hub id, or the card cannot be parsed or written.
    """
    model = open_model(source, weights=False)
    card_output, reports = CardOutput(output, model), [Path(path) for path in to_list(reports)]
    with claim_outputs(card_output, inputs=[model, *reports]):
        return _update_card(model, card_output, reports, base_model)


def remove_section(content: bytes) -> bytes:
    """Return the card `content` without finecut's section."""
    pattern = f"{re.escape(SECTION_START)}.*?{re.escape(SECTION_END)}\n?".encode()
    return re.sub(pattern, b"", content, count=1, flags=re.DOTALL)


def _update_card(
    model: Checkpoint, output: CardOutput, reports: Sequence[Path], base_model: str | None
) -> CardResult:
    explanation, output_path = explain_manifest(model), output.path
    base_id = _resolve_base_model(explanation, base_model)
    section = "\n".join(_format_section(model, explanation, base_id, reports))

    has_output = output_path.exists() and not output.is_stream
    input_path = output_path if has_output else get_card_path(model)
    card = _read_card(input_path)
    before, start_marker, rest = card.text.partition(SECTION_START)
    _, end_marker, after = rest.partition(SECTION_END)
    if start_marker and not end_marker:
        raise FinecutError(
            f"{input_path} has {SECTION_START} but no {SECTION_END}. Restore that line."
        )
    if start_marker:
        card.text = before + section + after
    else:
        card.text = f"{before.rstrip()}\n\n{section}\n".lstrip("\n")
    if base_id:
        card.data["base_model"] = base_id.repository
    output.write((card.content if card.data.to_yaml() != "{}" else card.text).encode())
    return CardResult(output_path.name, section, bool(start_marker))


def get_card_path(model: Checkpoint) -> Path:
    """Return the README.md in a model directory, or next to a GGUF."""
    return (model.path if model.path.is_dir() else model.path.parent) / CARD_FILE


def _read_card(path: Path) -> ModelCard:
    content = read_text(path) if path.exists() else ""
    if not content.lstrip().startswith("---"):
        content = f"---\n{{}}\n---\n{content}"
    try:
        # Nested YAML aliases are expanded on output, and each can double the size.
        front_matter = re.split(r"\n---[ \t]*$", content.lstrip(), maxsplit=1, flags=re.M)[0]
        alias_count = sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(front_matter))
        if alias_count > MAX_ALIASES:
            raise ValueError(f"it has more than {MAX_ALIASES} aliases")
        card = ModelCard(content)
        card.data.to_yaml()
    except (ValueError, TypeError, AttributeError, RecursionError, yaml.YAMLError) as error:
        raise FinecutError(
            f"The metadata of {path} cannot be read ({error}). Correct it."
        ) from None
    return card


def _resolve_base_model(explanation: Explanation, base_model: str | None) -> HubId | None:
    if base_model and not HubId.parse(base_model):
        raise FinecutError(
            f"`base_model` must be a hub id (org/name or org/name@revision), got {base_model!r}."
        )
    if base_model or not explanation.revision:
        return HubId.parse(base_model or "")
    if (hub_id := HubId.parse(explanation.original)) is None:
        return None
    # The manifest's revision is untrusted, so the combined id is validated by parsing it again.
    return HubId.parse(HubId(hub_id.repository, explanation.revision, hub_id.file).pinned)


def _format_section(
    model: Checkpoint, explanation: Explanation, base_id: HubId | None, reports: Sequence[Path]
) -> Iterator[str]:
    original = _escape_markup(explanation.original)
    if base_id:
        original = f"[{_escape_markup(str(base_id))}](https://huggingface.co/{base_id.repository})"
        original += f" at revision `{base_id.revision}`" * bool(base_id.revision)
    yield from (SECTION_START, "## Edits", "")
    yield (
        f"This is {original}, edited with finecut. "
        "Its manifest declares these edits and guarantees:"
    )
    yield ""
    for edit in explanation.edits:
        yield f"{edit.number}. {_escape_markup(' '.join(edit.sentences))}"
    if metrics := [metric for path in reports for metric in read_card_metrics(path)]:
        yield from ("", "| Metric | Result |", "|---|---|")
        for label, value in metrics:
            yield f"| {_escape_markup(label)} | {_escape_markup(value)} |"
    received = "." if model.format == "safetensors" else model.path.name
    command = ["finecut", "audit", "verify", base_id.pinned if base_id else "ORIGINAL", received]
    yield ""
    yield "To verify that the model contains these edits and no others, run this in its directory:"
    yield ""
    # An indented code block has no fence that a file name could close.
    yield "    " + escape_unprintable(shlex.join(command)).replace("<", "?")
    yield from ("", SECTION_END)


def _escape_markup(text: str) -> str:
    """Return `text` on one line, with Markdown and HTML syntax replaced by character references."""
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", escape_unprintable(text))
