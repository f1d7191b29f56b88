"""Ordinary training scripts with one fault each. With `--sound`, a script is its own twin without the fault."""
