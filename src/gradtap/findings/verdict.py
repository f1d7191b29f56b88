"""What an audit has found so far, and what it has had to leave out."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from gradtap.findings.finding import Finding
from gradtap.text import plural


class _Tally(NamedTuple):
    """How many more of the earlier steps have shown a suspect than have not, and how many make it a finding."""

    shown: int
    needed: int


class Verdict:
    """A fault comes back at every step, so each is found once. `key` tells the faults of one kind apart."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.notes: list[Finding] = []
        """What is no fault: a known method that was recognised."""
        self.passed: dict[str, None] = {}
        """What has held at some step, in words."""
        self.unchecked: dict[str, str] = {}
        """What is left out for a reason that belongs to no one step."""
        self.step = 0
        """The step that is being judged."""
        self.wants_next_step = False
        self._found: dict[str, Finding] = {}
        self._suspects: dict[str, Finding] = {}
        self._tallies: dict[str, _Tally] = {}
        self._left_out: dict[tuple[str, str], tuple[int, int]] = {}

    def begin(self, step: int) -> None:
        self.step, self.wants_next_step = step, False
        for key, (shown, needed) in self._tallies.items():
            self._tallies[key] = _Tally(shown + (1 if key in self._suspects else -1), needed)
        self._tallies, self._suspects = {key: one for key, one in self._tallies.items() if one.shown > 0}, {}

    def has(self, key: str) -> bool:
        return key in self._found

    def find(self, key: str, finding: Finding) -> None:
        if key not in self._found:
            self._found[key] = self._dated(finding)
            self.findings.append(self._found[key])

    def note(self, key: str, note: Finding) -> None:
        """It takes the place of the finding with this key, be that made already or later."""
        if (earlier := self._found.get(key)) not in self.notes:
            self.findings[:] = [finding for finding in self.findings if finding is not earlier]
            self._found[key] = self._dated(note)
            self.notes.append(self._found[key])

    def passes(self, what: str) -> None:
        self.passed[what] = None

    def is_about_to_find(self, key: str) -> bool:
        """Whether the next step would confirm it."""
        is_open = key in self._suspects and key not in self._found
        return is_open and self._tallies[key].shown + 2 >= self._tallies[key].needed

    @property
    def suspicions(self) -> list[Finding]:
        """What the last step has given cause for, and only the next can confirm."""
        return [finding for key, finding in self._suspects.items() if key not in self._found]

    def _dated(self, finding: Finding) -> Finding:
        return dataclasses.replace(finding, step=self.step if finding.step is None else finding.step)

    def suspect(self, key: str, finding: Finding, needed: int = 2) -> None:
        """For what a sound script may do now and then, such as dropping a bad batch. It counts if it keeps coming."""
        tally = self._tallies.setdefault(key, _Tally(0, needed))
        if tally.shown + 1 >= tally.needed:
            self.find(key, finding)
        self._suspects[key] = finding
        self.wants_next_step |= key not in self._found

    def leave_out(self, what: str, why: str) -> None:
        first, count = self._left_out.get((what, why), (self.step, 0))
        if count or len(self._left_out) < 100:  # Reasons may quote the step, and a run may be long.
            self._left_out[what, why] = first, count + 1

    def as_json(self) -> dict[str, Any]:
        """For another rank's `take_over`."""
        found = [(key, one in self.notes, dataclasses.asdict(one)) for key, one in self._found.items()]
        return {"found": found, "passed": list(self.passed), "unchecked": self.unchecked}

    def take_over(self, theirs: Mapping[str, Any]) -> None:
        """What this one has already stays as it is."""
        for key, is_note, fields in theirs["found"]:
            (self.note if is_note else self.find)(key, Finding(**fields))
        self.passed |= dict.fromkeys(theirs["passed"])
        self.unchecked = theirs["unchecked"] | self.unchecked

    @property
    def left_out(self) -> dict[str, str]:
        return self.unchecked | {
            f"{what} at step {first}" + f" and {plural(count - 1, 'other')}" * (count > 1): why
            for (what, why), (first, count) in self._left_out.items()
        }
