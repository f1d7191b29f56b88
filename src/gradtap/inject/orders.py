"""What a command asks of the processes that it starts. It travels in their environment."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from gradtap.inject.process import STARTUP

# DeepSpeed's launcher takes the variables that begin with PYTHON along to other nodes.
DIRECTORY, EVERY, NOTES = "PYTHON_GRADTAP_WATCH", "PYTHON_GRADTAP_EVERY", "PYTHON_GRADTAP_NOTES"
OTHERS = "PYTHON_GRADTAP_ORDERS"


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

    def environment(self, notes: Path) -> dict[str, str]:
        """Ours, with these orders in place of any that it has."""
        others = {name: value for name, value in asdict(self).items() if name not in ("watch", "every")}
        found = {name: value for name, value in os.environ.items() if name not in (DIRECTORY, OTHERS)}
        found |= {DIRECTORY: self.watch} if self.watch else {}
        # Launchers pass variables through shells, which would take the quotes out of plain JSON.
        found |= {OTHERS: json.dumps(others).encode().hex()} if self.attach_early else {}
        path = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
        return found | {"PYTHONPATH": path, EVERY: str(self.every), NOTES: str(notes)}

    @classmethod
    def received(cls) -> Orders:
        others = json.loads(bytes.fromhex(os.environ[OTHERS])) if OTHERS in os.environ else {}
        return cls(os.environ.get(DIRECTORY, ""), int(os.environ.get(EVERY, "1")), **others)
