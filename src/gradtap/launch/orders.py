"""What a command asks of the processes that it starts. It travels in their environment, and they answer in notes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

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
UNFINISHED = "last-finding.json"
"""From a process that has ended in the middle of a step: what it had found in that step."""
BATCHES = "batches"
"""The folder of the data that a trial's steps computed with."""
INDICES = "indices-*.json"
"""In that folder, what the loaders of each data-parallel rank have drawn."""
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
    watch_options: dict[str, Any] = field(default_factory=dict)
    command: str = ""
    """What `check --from STEP` needs to repeat this job, for the watch's warnings."""
    guard: bool = False
    audit: bool = False
    save: str = ""
    """The directory for the gradients of the first `steps` steps."""
    steps: int = 0
    trial: bool = False
    """Whether the job is halted once `steps` steps have been audited."""
    attaches: bool = True
    """False for gradtap's own script, which attaches by itself and reports through its ranks' store."""
    start: int | None = None
    """The step at which a trial begins to look, if the user has named one."""
    record: bool = False
    """Whether a trial is to be compared with another, and so runs without dropout and notes down its steps."""
    feed: str = ""
    """The folder with the other trial's batches, for this one to train on."""
    indices: str = ""
    """The same folder, for this one's loaders to draw the other's indices."""
    names: list[str] = field(default_factory=list)
    """A parameter of each model of the other trial. Of modules inside each other, the one with such a name is taken."""
    states: bool = False
    """Whether a trial notes down what a checkpoint should hold, for a resume to be compared with."""
    probes: bool = True
    """False if a trial must take no step after the audited ones, since it might save a later checkpoint in it."""
    files: str = ""
    """Trials with the same one see each other's writes to existing files, and leave the cleaning up to their caller."""
    stacks: str = ""
    """The folder in which a trial's processes on the command's host say where they are."""
    sketch_above: float = 0
    """The number of values above which that record holds only sketches."""
    skip: dict[str, list[int]] = field(default_factory=dict)
    """By model, the steps that overflowed in the other trial, from 0. Skipping them keeps the weights alike."""

    @property
    def attach_early(self) -> bool:
        """Whether the first forward must be seen already."""
        return self.audit or bool(self.save or self.watch_options.get("activations") or self.watch_options.get("noise"))
