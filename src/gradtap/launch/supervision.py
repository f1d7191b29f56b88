"""Running a command as a trial: wait for its workers' verdict, and say why if there is none."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gradtap.findings.finding import Finding
from gradtap.launch.files.presence import unprotected_among
from gradtap.launch.job import Job, new_files, running
from gradtap.launch.orders import ATTACHED, CRASHES, FAILED, PROGRESS, RESULT, SPARE_STEPS, UNFINISHED, Orders
from gradtap.text import plural

NOTHING_TRAINED = (
    "No trainer, engine or loop began to train; or its optimizer updates without step(), as LOMO does; or Python ran "
    "where PYTHONPATH does not reach: after a script has set it anew, with -E, -I or -S, in a container, or in a "
    "queued job."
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
    with running(command, orders, folder, timeout) as job:
        try:
            job.start(_STDERR)
        except OSError as error:
            return Trial(error=f"cannot start {command[0]!r}: {error.strerror}.")
        try:
            status = _wait(job, folder, timeout)
        except _UnprotectedError as error:
            return Trial(error=str(error))
        is_stuck = status is None and not (folder / RESULT).exists()
        places = job.stacks.whereabouts(job.processes()) if is_stuck else ""
        for moment, death in job.stacks.deaths().items():
            (folder / CRASHES.replace("*", str(moment))).write_text(death, "utf-8")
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
    trial.new_files = new_files(folder)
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


def _wait(job: Job, folder: Path, timeout: float) -> int | None:
    """Every note that a worker writes is progress."""
    last_change, deadline = None, 0.0
    while (status := job.started[0].poll()) is None:
        if (change := folder.stat().st_mtime_ns) != last_change:
            last_change, deadline = change, time.monotonic() + timeout
        if (folder / RESULT).exists() or time.monotonic() > deadline:
            break
        if not (folder / ATTACHED).exists() and (stranger := unprotected_among(job.processes())):
            raise _UnprotectedError(_UNPROTECTED.format(stranger[:200]))
        time.sleep(_POLL)
    return status
