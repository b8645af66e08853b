"""One file for each subcommand: parse, call the library, print.

The library is imported inside `run`, so that `--help` is instant.
"""
