"""The exception that finecut raises for every expected failure."""


class FinecutError(Exception):
    """An invalid input or a failed operation. The message gives the file, the cause and the fix."""
