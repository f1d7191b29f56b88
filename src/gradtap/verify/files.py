"""A directory of saved gradients, with a file for each step, as `run --save` writes it and `diff` reads it."""

from __future__ import annotations

import re
from pathlib import Path


def step_path(directory: Path, step: int) -> Path:
    return directory / f"step-{step:06d}.safetensors"


def saved_steps(directory: Path) -> dict[int, Path]:
    """The files, by step and in that order."""
    found = ((re.fullmatch(r"step-([0-9]+)\.safetensors", path.name), path) for path in directory.glob("step-*"))
    return dict(sorted((int(match[1]), path) for match, path in found if match))
