"""Running a command as a trial: wait for its workers' verdict, then end it and all that it has started."""

from __future__ import annotations

import contextlib
import json
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gradtap.findings.finding import Finding
from gradtap.launch import stacks, watchdog
from gradtap.launch.ending import end_job, processes_of
from gradtap.launch.files.overlay import Overlay
from gradtap.launch.files.presence import unprotected_among
from gradtap.launch.launchers import launching
from gradtap.launch.orders import (
    ATTACHED,
    CRASHES,
    FAILED,
    NEW_FILES,
    PROGRESS,
    RESULT,
    SPARE_STEPS,
    UNFINISHED,
    Orders,
)
from gradtap.text import plural

NOTHING_TRAINED = (
    "No trainer, engine or loop began to train, or Python ran where PYTHONPATH does not reach: after a script has set "
    "it anew, with -E, -I or -S, in a container, or in a queued job."
)
_UNPROTECTED = (
    "stopped {!r} as it loaded torch, since gradtap is not in that process and cannot keep it from changing your "
    "files. If a script sets PYTHONPATH, have it keep what is there, as in PYTHONPATH=src:$PYTHONPATH. Python's -E, -I "
    "and -S shut gradtap out too."
)

_POLL = 0.05
_STDERR = 2


class _UnprotectedError(Exception):
    pass


@dataclass
class Trial:
    """How one command fared."""

    ran: str = ""
    ranks: int = 0
    parameters: int = 0
    models: list[str] = field(default_factory=list)
    """Their names. The first may have none."""
    steps: int = 0
    findings: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    passed: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    unaudited: dict[str, str] = field(default_factory=dict)
    """Trained parameters that no audited step covers, with the reason."""
    new_files: list[str] = field(default_factory=list)
    error: str = ""
    """Why there is no verdict."""


def try_out(command: Sequence[str], orders: Orders, folder: Path, timeout: float) -> Trial:
    """`folder` is for the workers' notes. The job's output goes to stderr, which leaves stdout to the verdict."""
    (dumps := folder / "stacks").mkdir()
    with (
        launching(command, replace(orders, stacks=str(dumps)), folder, timeout) as launch,
        watchdog.watching(launch.variable, orders.files or launch.variable) as watch,
    ):
        try:
            job = subprocess.Popen(
                launch.command,
                env={"PYTHONUNBUFFERED": "1", **launch.environment},
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                start_new_session=True,
            )
        except OSError as error:
            return Trial(error=f"cannot start {command[0]!r}: {error.strerror}.")
        try:
            watch(job.pid)
            with _exiting_on(signal.SIGTERM, signal.SIGHUP):
                status = _wait(job, launch.variable, folder, timeout)
                is_stuck = status is None and not (folder / RESULT).exists()
                places = stacks.whereabouts(dumps, processes_of(launch.variable, job.pid)) if is_stuck else ""
                for moment, death in stacks.deaths(dumps).items():
                    (folder / CRASHES.replace("*", str(moment))).write_text(death, "utf-8")
        except _UnprotectedError as error:
            return Trial(error=str(error))
        finally:
            end_job(launch.variable, job.pid)
            job.wait()
            files = Overlay(orders.files or launch.variable)
            (folder / NEW_FILES.replace("*", "here")).write_text(json.dumps(files.new_files()), "utf-8")
            if not orders.files:
                files.clean_up()
    return read_trial(folder, orders, status, timeout, places)


def read_trial(folder: Path, orders: Orders, status: int | None, timeout: float, places: str = "") -> Trial:
    """`status` is None if the job did not end by itself, and `places` then says where its processes were."""
    is_done = (folder / RESULT).exists()
    path = folder / (RESULT if is_done else PROGRESS)
    result = json.loads(path.read_text("utf-8")) if path.exists() else {}
    if (if_ended := result.pop("if_ended", None)) and status == 0:
        result |= if_ended
    result |= {key: [Finding(**finding) for finding in result.get(key, ())] for key in ("findings", "notes")}
    probes, is_probing, reached = result.pop("probes", ()), result.pop("is_probing", False), result.pop("reached", None)
    trial = Trial(**result)
    trial.new_files = sorted({name for path in folder.glob(NEW_FILES) for name in json.loads(path.read_text("utf-8"))})
    refusal = (folder / FAILED).read_text("utf-8") if (folder / FAILED).exists() else ""
    if refusal and trial.ran:
        trial.unaudited["another model of the script"] = refusal.removesuffix(".")
    trial.left_out |= trial.unaudited
    first = f"step {orders.start} was over" if orders.start else "its first step"
    after = f"after {plural(trial.steps, 'step')}" if trial.steps else f"before {first}"
    crash = next((path.read_text("utf-8").strip() for path in sorted(folder.glob(CRASHES))), "")
    ending = crash or (f"exit status {status}" if (status or 0) > 0 else f"signal {-(status or 0)}")
    if not is_done and (folder / UNFINISHED).exists():
        trial.findings.append(Finding(**json.loads((folder / UNFINISHED).read_text("utf-8"))))
        return trial
    if probes and not trial.findings:
        how = f"crashed in it, with {ending}" if status else "ended before it" if status == 0 else "stalled in it"
        trial.left_out |= dict.fromkeys(probes, f"that takes a step after the audit, and the command {how}")
    is_done |= is_probing
    if status and not is_done:
        trial.error = f"the command crashed {after}, with {ending}"
    elif reached is not None and status == 0:
        trial.error = f"the command ended before step {orders.start}. Give --from an earlier one."
    elif refusal and not trial.ran and not trial.findings:
        trial.error = f"cannot attach to the training: {refusal}"
    elif status is None and not is_done:
        cause = f"One of its processes had ended with {crash}" if crash else "It may hang, or need a longer --timeout."
        trial.error = f"the command took no step for {timeout:g} s, {after}{f': {places}' * bool(places)}. {cause}"
    elif not trial.findings:
        trial.error = _why_no_pass(trial, orders)
    return trial


def _why_no_pass(trial: Trial, orders: Orders) -> str:
    """For a trial without findings. Empty if it has covered enough to pass."""
    if not trial.ran:
        return f"the command never took an optimizer step. {NOTHING_TRAINED}"
    if not trial.steps:
        reasons = "; ".join(dict.fromkeys(why for what, why in trial.left_out.items() if " at step " in what))
        return f"no step could be audited, of at most {orders.steps + SPARE_STEPS}: {reasons or 'all were skipped'}"
    if trial.unaudited:
        missed = "; ".join(f"{what}: {why}" for what, why in trial.unaudited.items())
        return f"the audit found nothing, but it has not covered {missed}."
    if not trial.passed:
        reasons = "; ".join(f"{what}: {why}" for what, why in list(trial.left_out.items())[:3])
        return f"the audit found nothing, but none of its checks could run. {reasons}"
    return ""


def _wait(job: subprocess.Popen[bytes], variable: str, folder: Path, timeout: float) -> int | None:
    """Every note that a worker writes is progress."""
    last_change, deadline = None, 0.0
    while (status := job.poll()) is None:
        if (change := folder.stat().st_mtime_ns) != last_change:
            last_change, deadline = change, time.monotonic() + timeout
        if (folder / RESULT).exists() or time.monotonic() > deadline:
            break
        if not (folder / ATTACHED).exists() and (stranger := unprotected_among(processes_of(variable, job.pid))):
            raise _UnprotectedError(_UNPROTECTED.format(stranger[:200]))
        time.sleep(_POLL)
    return status


@contextlib.contextmanager
def _exiting_on(*numbers: signal.Signals) -> Iterator[None]:
    """The job has a session of its own, so a signal that simply ended this process would leave it running."""
    with contextlib.ExitStack() as stack:
        for number in numbers:
            if signal.getsignal(number) is not signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, lambda got, _: sys.exit(128 + got)))
        yield
