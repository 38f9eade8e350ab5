"""Edits as replayable steps, which the writer and the verifier share.

A step must give the same bytes on every machine.
"""
