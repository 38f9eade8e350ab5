"""Convert the record schemas of common data sets to finecut's `prompt` or `messages` schema."""

from typing import Any

from finecut.formats.support.formatting import format_list

PromptRecord = dict[str, Any]

_SHAREGPT_KEYS = ("conversations", "conversation")
_TEXT_KEYS = ("instruction", "question", "query", "prompts", "input", "text")
_CONTEXT_KEYS = ("input", "context")
_COMPLETION_KEYS = ("completion", "output", "response")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant"}

PROMPT_KEYS = frozenset({"prompt", "messages", *_SHAREGPT_KEYS, *_TEXT_KEYS})
"""The keys, or columns, that can contain the prompt."""


def normalize_record(record: PromptRecord) -> PromptRecord:
    """Return `record` with exactly one of `prompt` and `messages`.

    Raises:
        ValueError: If no key or several keys could contain the prompt.
    """
    key = _find_prompt_key(record)
    if key in ("prompt", "messages"):
        return record
    messages = [{"role": "system", "content": record["system"]}] if record.get("system") else []
    if key in _SHAREGPT_KEYS:
        return record | {"messages": messages + _convert_turns(record[key], key)}

    messages += _convert_history(record.get("history") or [])
    parts = [key, *(name for name in _CONTEXT_KEYS if name != key and record.get(name))]
    for name in parts:
        if not isinstance(record[name], str) or not record[name]:
            raise ValueError(f'has an empty or non-string "{name}". Give it some text')
    messages.append({"role": "user", "content": "\n\n".join(record[name] for name in parts)})
    completions = [record[name] for name in _COMPLETION_KEYS if record.get(name)]
    return record | {"messages": messages} | ({"completion": completions[0]} if completions else {})


def _find_prompt_key(record: PromptRecord) -> str:
    for group in (("prompt", "messages"), _SHAREGPT_KEYS, _TEXT_KEYS):
        keys = [key for key in group if key in record]
        # Alpaca's `text` is the whole record, formatted for training.
        if set(keys) - {"input", "text"} == {"instruction"}:
            return "instruction"
        if len(keys) > 1:
            names = " and ".join(f'"{key}"' for key in keys)
            remedy = "Remove one" if "prompt" in keys else 'Rename the right one to "prompt"'
            raise ValueError(f"has {names}, so its prompt is ambiguous. {remedy}")
        if keys:
            return keys[0]
    names = format_list([f'"{key}"' for key in record]) or "none"
    raise ValueError(f'needs either "prompt" or "messages"; its keys are {names}. Rename one')


def _convert_turns(turns: object, key: str) -> list[PromptRecord]:
    """ShareGPT's turns have `from` and `value`; some exports use `role` and `content`."""
    if not (turns and isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        raise ValueError(f'needs "{key}" to be a list of objects with "from" and "value"')
    messages = []
    for turn in turns:
        role = turn.get("from", turn.get("role"))
        role = _SHAREGPT_ROLES.get(str(role).lower(), role)
        messages.append({"role": role, "content": turn.get("value", turn.get("content"))})
    return messages


def _convert_history(history: object) -> list[PromptRecord]:
    """Alpaca's earlier turns are pairs of an instruction and its output."""
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        raise ValueError('needs "history" to be a list of [instruction, output] pairs')
    return [
        {"role": role, "content": content}
        for pair in history
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
