"""What a command asks of the processes that it starts. It travels in their environment, and they answer in notes."""

from __future__ import annotations

from dataclasses import dataclass, field

SPARE_STEPS = 40
"""How many steps of a trial may overflow or be skipped. A loss scale that starts at 2**32 takes about half as many."""

# The names of the workers' notes.
ATTACHED = "attached"
FAILED = "failed"
"""Holds a worker's first reason why attaching failed."""
FINDINGS = "findings"
"""Is there if the audit has found something."""
PROGRESS, RESULT = "progress.json", "result.json"
"""A trial's state after each step, and after its last."""
CRASHES = "crash-*"
"""The start-up module sends one for each process that ends with an exception. Their names sort by time."""
NEW_FILES = "files-*"
"""One from each host."""


def recording_of(model: str) -> str:
    """The folder of the notes that hold a model's steps."""
    return f"recording-{model.encode().hex()[:200]}"


@dataclass(frozen=True)
class Orders:
    watch: str = ""
    """The directory of the log."""
    every: int = 1
    audit: bool = False
    save: str = ""
    """The directory for the gradients of the first `steps` steps."""
    steps: int = 0
    trial: bool = False
    """Whether the job is halted once `steps` steps have been audited."""
    start: int | None = None
    """The step at which a trial begins to look, if the user has named one."""
    record: bool = False
    """Whether a trial is to be compared with another, and so runs without dropout and notes down its steps."""
    sketch_above: float = 0
    """The number of values above which that record holds only sketches."""
    skip: dict[str, list[int]] = field(default_factory=dict)
    """By model, the steps that overflowed in the other trial, from 0. Skipping them keeps the weights alike."""

    @property
    def attach_early(self) -> bool:
        """Whether the first forward must be seen already."""
        return self.audit or bool(self.save)
