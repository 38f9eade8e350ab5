"""Resolve selectors (words, patterns, Unicode scripts) to token ids."""

lazy from finecut.surgery.selection.selectors import Selection, Selectors, select

__all__ = ["Selection", "Selectors", "select"]
