"""The command-line interface. A command parses arguments, calls the library and prints the result.

Modules import the library lazily, so that `--help` loads neither NumPy nor rich.
"""
