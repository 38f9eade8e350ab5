"""Rank the layers, heads and neurons behind a behaviour, by attribution and ablation."""

lazy from finecut.surgery.find.ranking import FindResult, RankedComponent, find

__all__ = ["FindResult", "RankedComponent", "find"]
