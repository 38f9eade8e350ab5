"""Compatibility tests for what finecut has released: JSON, CLI flags, Python names and files.

They import only documented names, so that no refactoring has a reason to edit them.
"""
