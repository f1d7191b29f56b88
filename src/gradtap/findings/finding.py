"""One fault, as the audit, `check` and `diff` tell of it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Finding:
    kind: str
    """One of those that docs/checking.md lists, such as "factor" or "replicas"."""
    message: str
    parameters: Sequence[str] = ()
    factor: float | None = None
    step: int | None = None
    """Where a script's own training was looked at: the step at which it was found."""
    module: str | None = None
    location: str | None = None
    """The user's file and line."""
    rank: int | None = None
    micro_batch: int | None = None
    sample: int | None = None
    """The index along the micro-batch."""

    def __str__(self) -> str:
        return f"`{self.kind}`{'' if self.step is None else f' at step {self.step}'}: {self.message}"


def prefixed(findings: Iterable[Finding], words: str) -> list[Finding]:
    return [replace(finding, message=words + finding.message) for finding in findings]


def of_model(name: str, models: int) -> str:
    """What tells one of a script's models from the others. The first may have no name."""
    return f" of {name or 'the first model'}" * (models > 1)


def in_the_training(name: str, models: int) -> str:
    """The same, to begin a message with."""
    return f"in the training{of_model(name, models)}, " * (models > 1)
