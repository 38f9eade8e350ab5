"""Rule files that steer decoding without changing weights: parse, fit and run them.

It imports `formats` and `runtime`, and never `surgery` or `audit`.
"""

__all__ = ["fitting", "generation"]
