"""One module for each command or command group. `cli.main` imports every module here.

Command modules do not import each other: shared options and printing live in `cli`.
"""
