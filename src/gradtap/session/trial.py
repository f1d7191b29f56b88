"""Inside a process under `gradtap check`: report after each step, and halt once there have been enough."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import json
import math
import os
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from gradtap.api.view import View
from gradtap.checks.model.nonfinite import KIND as NONFINITE
from gradtap.errors import RankMismatchError
from gradtap.findings.finding import Finding
from gradtap.findings.verdict import Verdict
from gradtap.launch.client import Command
from gradtap.launch.ending import end_from_inside
from gradtap.launch.files.overlay import Overlay
from gradtap.launch.orders import NEW_FILES, PROGRESS, RESULT, SPARE_STEPS, UNFINISHED, Orders
from gradtap.monitors.auditing import Audit
from gradtap.monitors.guarding import Guard
from gradtap.session import results
from gradtap.session.calls import ModuleCalls
from gradtap.session.inspection import Inspection, from_each_rank
from gradtap.session.notes import Notes, speaks
from gradtap.session.recording import Recordings
from gradtap.session.results import Model
from gradtap.session.states import States
from gradtap.step.callbacks import Handle
from gradtap.step.tap import Tap

_GRACE = 15.0
"""Seconds for which a halted worker waits for a command that has stopped answering."""

_SAVING = 30.0
"""Seconds for which a trial waits for a checkpoint that a thread is still writing."""


class Trial:
    def __init__(
        self, command: Command, orders: Orders, notes: Notes, calls: ModuleCalls, never_stepped: Callable[[], list[str]]
    ) -> None:
        """A trial must not outlive its command, which cannot reach other hosts, and may be killed."""
        self._command, self._orders, self._notes = command, orders, notes
        self._files = Overlay(orders.files or command.variable)
        self._models: dict[int, Model] = {}
        self._never_stepped, self._waiting = never_stepped, list[str]()
        self._findings: list[Finding] = []
        """Those that were made without an attachment."""
        self.inspection = Inspection(calls, orders.start is not None)
        self._audited: dict[str, Any] | None = None
        """The audit's result, once the ranks have agreed on it. The probes come after that."""
        self._leading: tuple[Model, Tap] | None = None
        """The model whose steps the probes go by."""
        self._last_report = 0.0
        self._on_their_way: dict[Tap, Callable[[], None]] = {}
        """The models that have yet to come to the step given by `--from`, each with what begins its audit."""
        self._under_way = 0, 0
        """This process's rank, and the number of the step."""
        self._recording: Recordings | States | None = None
        if orders.record:
            self._recording = Recordings(orders, notes, calls, self.inspection)
        elif orders.states:
            self._recording = States(notes, calls, self.inspection.tracer.names)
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
        atexit.register(self._tell_of_unfinished_step)

    def follow(self, number: int, name: str, tap: Tap, guard: Guard | None) -> None:
        """`number` tells the process's models apart. A guard only brings the script to the step that it came to."""
        hooks = Handle(
            (tap.callbacks.after_step, lambda: self._begin_when_due(tap)),
            (tap.callbacks.unbound, lambda: self._on_their_way.pop(tap, None)),
        )
        self._on_their_way[tap] = functools.partial(self._begin, tap, number, name, [hooks, *filter(None, [guard])])
        self._begin_when_due(tap)

    def _begin_when_due(self, tap: Tap) -> None:
        if tap.step >= (self._orders.start or 0) or self.inspection.has_begun:
            for each in list(self._on_their_way):  # The trial would not wait for a model that steps more seldom.
                self._on_their_way.pop(each)()
        elif time.monotonic() > self._last_report + 1:
            self._last_report = time.monotonic()
            self._notes.send(PROGRESS, json.dumps({"ran": tap.engine.name, "reached": tap.step}))

    def _begin(self, tap: Tap, number: int, name: str, until_then: list[Handle]) -> None:
        for handle in until_then:
            handle.remove()
        names = [entry.name for entry in tap.catalog.trainable]
        model = self._models.setdefault(number, Model(name, tap.engine.name, tap.binding.ranks.size, names, tap.step))
        model.is_overtaken = tap.step < (self._orders.start or 0)
        if self._recording:
            self._recording.follow(tap, name)
        model.audits.append(Audit(View(tap, tap.gradients), 1, patient=True, tell=lambda finding: None))
        self._under_way = tap.binding.ranks.rank, tap.step
        self.inspection.follow(tap)
        self.inspection.begin(tap.step)
        Handle((tap.callbacks.concluded, lambda: self._step_ended(model, tap)))

    def forget(self, number: int) -> None:
        self._models.pop(number, None)

    def backward_ended(self) -> None:
        self.inspection.tracer.backward_ended()
        if self._leading and self.inspection.is_probe_over and (tap := self._leading[1]).is_bound:
            with contextlib.suppress(RankMismatchError):
                self.inspection.step_ended(tap, tap.step, None, is_last=True)
                self.report(done=True, tap=tap)

    def _step_ended(self, model: Model, tap: Tap) -> None:
        done, self._under_way = False, (tap.binding.ranks.rank, tap.step)
        # Each host may have a command of its own, and the first to end its ranks would cut the others' audit short.
        with contextlib.suppress(RankMismatchError):
            if self._audited is None:
                done = self._audited_step_ended(model, tap)
            elif self._leading and model is self._leading[0]:
                self.inspection.step_ended(tap, tap.step - 1, None, is_last=True)
                done = bool(self.inspection.verdict.findings) or not self.inspection.begin_probe()
        self.report(done=done, tap=tap)

    def _audited_step_ended(self, model: Model, tap: Tap) -> bool:
        """The trial goes on for a model that steps seldom, as a critic may."""
        model.steps_seen += 1
        # While another model has its turn, this one may be frozen.
        model.parameters = [entry.name for entry in tap.binding.catalog.trainable]
        steps, done = self._orders.steps, False
        if (is_last := model.steps_seen >= steps + SPARE_STEPS) or model.has_enough(steps):
            self._waiting = self._never_stepped()
            active = [other for other in self._models.values() if other.audits[-1].is_active and other.parameters]
            done = is_last or (not self._waiting and all(other.has_enough(steps) for other in active))
            with contextlib.suppress(RankMismatchError):
                with tap.monitors_call("ending the trial") as call:
                    goes_on = call.share([not done])
                done = not goes_on.mask
        self.inspection.step_ended(tap, tap.step - 1, model.audits[-1].last_step, is_last=done)
        if self.inspection.verdict.has(NONFINITE):  # All that follows is its effect.
            return True
        if not done:
            return False
        self._audited = results.of_all_ranks(from_each_rank(tap, self._audit_result()))
        if self._audited["findings"] or self.inspection.verdict.findings:
            return True
        self._leading = model, tap
        if self._recording:
            self._recording.end_audit()
        if probes := self._orders.probes and self.inspection.begin_probe():
            self._files.discard_from_now_on()
        return not probes

    def found(self, finding: Finding) -> None:
        """For a fault that leaves nothing to attach to."""
        self._findings.append(finding)
        self.report(done=True)

    def _tell_of_unfinished_step(self) -> None:
        rank, step = self._under_way
        if finding := self.inspection.of_unfinished_step(rank):
            self._notes.send(UNFINISHED, json.dumps(dataclasses.asdict(finding) | {"step": step}))

    def _audit_result(self, *, has_ended: bool = False) -> dict[str, Any]:
        return results.of_audits(
            self._models.values(), self._findings, self._waiting, self._orders, has_ended=has_ended
        )

    def report(self, *, done: bool, tap: Tap | None = None) -> None:
        """The first result to arrive ends the job, so the ranks of `tap` wait until each of them is ready for that."""
        inspection = self.inspection
        result = results.with_verdict(self._audited or self._audit_result(), inspection.verdict)
        if not done and self._audited is None:
            (whole := Verdict()).take_over(inspection.verdict.as_json())
            whole.take_over(inspection.conclusion.as_json())
            result["if_ended"] = results.with_verdict(self._audit_result(has_ended=True), whole)
        result["probes"] = [] if done else inspection.unfinished
        result["is_probing"] = self._leading is not None
        if not done:
            self._notes.send(PROGRESS, json.dumps(result))
            return
        inspection.tracer.stop()
        if self._orders.states and not self._orders.probes:  # The second command needs the checkpoint.
            _await_busy_threads()
        sys.stdout.flush()
        sys.stderr.flush()
        if speaks():
            self._notes.send(f"{NEW_FILES[:-1]}{uuid.uuid4().hex}", json.dumps(self._files.new_files()))
        if tap and tap.is_bound:
            with contextlib.suppress(RankMismatchError), tap.monitors_call("the end"):
                pass
        self._notes.send(RESULT, json.dumps(result))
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


def _await_busy_threads() -> None:
    """Those that Python would wait for at its exit, as it would for a save in the background. A pool's may be idle."""
    deadline = time.monotonic() + _SAVING
    while time.monotonic() < deadline:
        frames, own = sys._current_frames(), (threading.main_thread(), threading.current_thread())
        threads = (thread for thread in threading.enumerate() if not thread.daemon and thread not in own)
        places = {frames[one.ident].f_globals.get("__name__") for one in threads if one.ident in frames}
        if places <= {"concurrent.futures.thread"}:
            return
        time.sleep(0.1)
