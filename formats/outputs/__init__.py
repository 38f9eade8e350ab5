"""What a job may write: it locks its outputs, and validates them against its inputs.

Each kind of output defines which existing files it may replace.
"""
