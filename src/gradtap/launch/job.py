"""The processes of a check on this host. They cannot change the user's files, say where they are, and end with it."""

from __future__ import annotations

import contextlib
import json
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

from gradtap.launch import watchdog
from gradtap.launch.ending import processes_of
from gradtap.launch.files.overlay import Overlay
from gradtap.launch.launchers import Launch, launching
from gradtap.launch.orders import NEW_FILES, Orders
from gradtap.launch.stacks import Stacks


class Job:
    def __init__(self, launch: Launch, folder: Path, stacks: Stacks) -> None:
        self._launch, self._folder, self.stacks = launch, folder, stacks
        self.started: list[subprocess.Popen[bytes]] = []

    def start(self, output: int | IO[bytes], variables: Mapping[str, str] | None = None) -> subprocess.Popen[bytes]:
        """Run the command, or one more copy of it, in a session of its own."""
        process = subprocess.Popen(
            self._launch.command,
            env={"PYTHONUNBUFFERED": "1", **self._launch.environment, **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.started.append(process)
        watchdog.note_session(self._folder, process.pid)
        return process

    def processes(self) -> list[int]:
        """With all that those have started in turn, oldest first."""
        return processes_of(self._launch.variable, [process.pid for process in self.started])


@contextlib.contextmanager
def running(command: Sequence[str], orders: Orders, folder: Path, timeout: float) -> Iterator[Job]:
    """The job ends with the block. `folder` lies in `watchdog.home()`, and gets the workers' notes."""
    stacks = Stacks(folder / "stacks")
    with launching(command, replace(orders, stacks=str(stacks.folder)), folder, timeout) as launch:
        job, files = Job(launch, folder, stacks), Overlay(token := orders.files or launch.variable)
        watchdog.note_job(folder, launch.variable, token)
        try:
            with _exiting_on(signal.SIGTERM, signal.SIGHUP):
                yield job
        finally:
            watchdog.end(folder)
            for process in job.started:
                process.wait()
            (folder / NEW_FILES.replace("*", "here")).write_text(json.dumps(files.new_files()), "utf-8")
            if not orders.files:
                files.clean_up()


def new_files(folder: Path) -> list[str]:
    """Those that a job has left, on all its hosts."""
    return sorted({name for path in folder.glob(NEW_FILES) for name in json.loads(path.read_text("utf-8"))})


@contextlib.contextmanager
def _exiting_on(*numbers: signal.Signals) -> Iterator[None]:
    """So that the job has ended by the time that this process has."""
    with contextlib.ExitStack() as stack:
        for number in numbers:
            if signal.getsignal(number) is not signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, lambda got, _: sys.exit(128 + got)))
        yield
