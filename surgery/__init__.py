"""Compute edits: bans, triggers, component edits, and the search for what to edit.

It imports `formats` and `runtime`, and never `audit` or `recipes`.
"""

__all__ = ["apply", "ban", "direction", "edit", "find", "held_out", "keyed", "selection", "trigger"]
