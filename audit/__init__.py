"""Check a received model against its original.

It imports `formats` and `runtime`, so a receiver relies on no editing code.
"""

__all__ = ["diff", "events", "measure", "promises", "verify"]
