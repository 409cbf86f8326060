"""Differential testing on generated graphs. Run `python -m tests.soak --help`."""
