"""Comparing two runs.

A `recording` notes each step down, and the `checker` compares two such steps. `against` has it do so for two commands,
and `sample/` for an engine and one process. `resume` compares a resumed run with the one that was saved.
"""
