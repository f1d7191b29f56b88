"""Inside a process under `gradtap check`: report after each step, and halt once there have been enough."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import signal
import sys
import threading
import time
import uuid
from dataclasses import dataclass

from gradtap.errors import RankMismatchError
from gradtap.findings.finding import Finding
from gradtap.launch.client import Command
from gradtap.launch.ending import end_from_inside
from gradtap.launch.files import Protection
from gradtap.launch.orders import NEW_FILES, PROGRESS, RESULT, SPARE_STEPS, Orders
from gradtap.monitors.auditing import Audit
from gradtap.session.notes import Notes, speaks
from gradtap.step.tap import Tap
from gradtap.text import plural

_GRACE = 15.0
"""Seconds for which a halted worker waits for a command that has stopped answering."""


@dataclass
class _Model:
    engine: str
    ranks: int
    parameters: int
    audits: list[Audit]
    """A model that gets another optimizer is attached anew."""
    steps_seen: int = 0

    @property
    def steps(self) -> int:
        return sum(audit.steps for audit in self.audits)


class Trial:
    def __init__(self, command: Command, orders: Orders, notes: Notes) -> None:
        """A trial must not outlive its command, which cannot reach other hosts, and may be killed."""
        self._command, self._orders, self._notes, self._files = command, orders, notes, Protection(command.variable)
        self._models: dict[int, _Model] = {}
        self._findings: list[Finding] = []
        """Those that were made without an attachment."""
        if command.address is None:
            print(
                f"gradtap check: this worker cannot reach the command on {command.host}, at port {command.port} of "
                f"{' or '.join(command.addresses)}. Name the hosts' common interface in GLOO_SOCKET_IFNAME, or put "
                f"`gradtap check` inside the launcher's command. If no check is running, unset {command.variable}.",
                file=sys.stderr,
                flush=True,
            )
            os._exit(2)
        threading.Thread(target=self._end_with_command, args=(1.0,), name="gradtap check", daemon=True).start()

    def step_ended(self, number: int, tap: Tap, audit: Audit) -> None:
        """`number` tells the process's models apart."""
        model = self._models.setdefault(
            number, _Model(tap.engine.name, tap.binding.ranks.size, len(tap.catalog.trainable), [])
        )
        model.audits += [audit] * (audit not in model.audits)
        model.steps_seen += 1
        steps = self._orders.steps
        # One more step settles what the last one has only made suspect.
        has_enough = model.steps > steps or (model.steps == steps and not audit.has_doubts)
        if done := has_enough or model.steps_seen >= steps + SPARE_STEPS:
            # Each host may have a command of its own, and the first to end its ranks would cut the others' audit short.
            with contextlib.suppress(RankMismatchError), tap.call("ending the trial", optional=True):
                pass
        self.report(done=done)

    def found(self, finding: Finding) -> None:
        """For a fault that leaves nothing to attach to."""
        self._findings.append(finding)
        self.report(done=True)

    def report(self, *, done: bool) -> None:
        models = list(self._models.values())
        findings = list(self._findings)
        left_out: dict[str, str] = {}
        for at, model in enumerate(models, start=1):
            label = f" of model {at} ({plural(model.parameters, 'parameter')})" * (len(models) > 1)
            for audit in model.audits:
                findings += audit.findings
                left_out |= {what + label: why for what, why in audit.unchecked.items()}
        result = {
            "ran": " and ".join(dict.fromkeys(model.engine for model in models)),
            "ranks": max((model.ranks for model in models), default=0),
            "parameters": sum(model.parameters for model in models),
            "steps": max((model.steps for model in models), default=0),
            "findings": list(map(dataclasses.asdict, findings)),
            "left_out": left_out,
        }
        if done:
            sys.stdout.flush()
            sys.stderr.flush()
        if done and speaks():
            self._notes.send(f"{NEW_FILES[:-1]}{uuid.uuid4().hex}", json.dumps(self._files.new_files()))
        self._notes.send(RESULT if done else PROGRESS, json.dumps(result))
        if done:
            self.halt()

    def halt(self) -> None:
        """The script must not go on to evaluate or to save, not even when its launcher answers its end with SIGTERM."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._end_with_command(0.1, time.monotonic() + _GRACE)

    def _end_with_command(self, pause: float, deadline: float = math.inf) -> None:
        """One process ends all of its host, so the others seldom ask."""
        while not self._command.has_ended() and time.monotonic() < deadline:
            time.sleep(pause if speaks() else 5.0)
        end_from_inside(self._command.variable, self._files.clean_up)
