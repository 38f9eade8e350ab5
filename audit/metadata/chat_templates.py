"""Compare two models' chat templates, and show the change as a unified diff."""

import difflib
import re
from collections.abc import Iterator

from finecut.audit.results import Finding
from finecut.formats.checkpoint import Checkpoint

_MAX_DIFF_LINES = 5000
_STATEMENT_BOUNDARY = re.compile(r"(?<=\n)|(?<=%\})(?=[^\n])|(?<=\}\})(?=\{%)")


def compare_chat_templates(original: Checkpoint, received: Checkpoint) -> Iterator[Finding]:
    old, new = original.vocabulary.chat_template, received.vocabulary.chat_template
    # Converters read template files in text mode, which turns CRLF into LF.
    if old.replace("\r\n", "\n") != new.replace("\r\n", "\n"):
        change = "differs" if old and new else "was added" if new else "was removed"
        lines = difflib.unified_diff(
            _split_statements(old), _split_statements(new), n=1, lineterm=""
        )
        yield Finding("chat template", f"The chat template {change}.", "\n".join(list(lines)[2:]))


def _split_statements(template: str) -> list[str]:
    """Split at newlines and between Jinja statements, since many templates are a single line."""
    lines = _STATEMENT_BOUNDARY.split(template, maxsplit=_MAX_DIFF_LINES)
    return [line.replace("\n", "↵") for line in lines if line]
