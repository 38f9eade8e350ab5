"""Format the message of a finding about a changed value."""

import json
import re
from typing import Any

from finecut.audit.results import Finding

_MAX_VALUE_LENGTH = 80
# Subjects are released values of the JSON report. Messages use the standard term instead.
_TERM_BY_SUBJECT = {
    "adding of a start token": "add_bos_token flag",
    "adding of an end token": "add_eos_token flag",
    "expert width": "expert intermediate size",
    "head": "LM head",
    "head width": "head dimension",
    "linear key width": "linear key head dimension",
    "MLP width": "MLP intermediate size",
    "rotated share of a head": "partial rotary factor",
    "start token": "BOS token id",
    "stop ids": "EOS token ids",
    "tie of the head to the input table": "tie_word_embeddings flag",
    "tokenizer's tokens put around a text": "post-processor's special tokens",
    "unknown token": "UNK token id",
    "value head width": "value head dimension",
    "width": "hidden size",
}


def format_subject(subject: str) -> str:
    """Return the term that messages use for a finding's `subject`."""
    if term := _TERM_BY_SUBJECT.get(subject):
        return term
    return re.sub(r"^(generation )?setting ", r"\1config value ", subject)


def format_value(value: Any) -> str:
    if value is None:
        return "unset"
    text = f"{value:.7g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_LENGTH else text[: _MAX_VALUE_LENGTH - 1] + "…"


def build_change_finding(subject: str, original: Any, received: Any) -> Finding:
    change = f"changed from {format_value(original)} to {format_value(received)}"
    return Finding(subject, f"The {format_subject(subject)} {change}.")


def describe_shape_change(original: tuple[int, ...], received: tuple[int, ...]) -> str:
    return f"shape changed from {list(original)} to {list(received)}"
