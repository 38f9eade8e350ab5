"""`audit diff`: compare two models in any formats, and return one verdict."""

lazy from finecut.audit.diff.comparison import DiffResult, Sensitivity, diff

__all__ = ["DiffResult", "Sensitivity", "diff"]
