"""`audit measure`: run two models, and report top-1 flips, KL divergence and perplexity."""

lazy from finecut.audit.measure.comparison import Text, measure
lazy from finecut.audit.measure.report import Limits, Measurement

__all__ = ["Limits", "Measurement", "Text", "measure"]
