"""What a command asks of the processes that it starts. It travels in their environment."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradtap.inject import client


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
    record: bool = False
    """Whether a trial is to be compared with another, and so runs without dropout and notes down its steps."""
    sketch_above: float = 0
    """The number of values above which that record holds only sketches."""
    skip: list[int] = field(default_factory=list)
    """The steps that overflowed in the other trial, counted from the first. Skipping them keeps the weights alike."""

    @property
    def attach_early(self) -> bool:
        """Whether the first forward must be seen already."""
        return self.audit or bool(self.save)

    @classmethod
    def received(cls) -> Orders:
        command = client.command()
        return cls(**command.orders) if command else cls()
