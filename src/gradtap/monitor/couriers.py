"""Who takes a watch's figures from the device to the other ranks and to the disk: the training thread, or another.

A *task* has two halves. The first launches the measuring inside a call, on the training thread, and returns the second.
That one runs once the ranks have agreed on the call, and may communicate.
"""

from __future__ import annotations

import contextlib
import json
import threading
import weakref
from collections.abc import Callable

from gradtap import waiting
from gradtap.api.view import View
from gradtap.comm.aside import RanksAside
from gradtap.comm.call import Call
from gradtap.engines.pytorch.join import may_leave_steps_out
from gradtap.errors import GradtapError
from gradtap.monitor.thread import Thread

Action = Callable[[], None]
Task = Callable[[Call], Action]
Failed = Callable[[Exception], None]

MOST_WAITING = 512
"""How many tasks may wait for the other thread. Each holds a few small tables on the device."""


class Inline:
    """Does everything at once."""

    def __init__(self, view: View) -> None:
        self._view = view

    def call(self, request: str) -> Call:
        return self._view.call(request, optional=True)

    def launching(self) -> contextlib.AbstractContextManager[None]:
        """The block for all measuring on the training thread."""
        return contextlib.nullcontext()

    def run(self, request: str, task: Task, failed: Failed, turn: int = 0) -> None:
        """Collective. `turn` orders the tasks of one step."""
        try:
            with self.call(request) as call:
                finish = task(call)
            finish()
        except Exception as error:
            failed(error)

    def then(self, action: Action) -> None:
        """Run `action` after all that came before. It must not communicate."""
        action()

    def close(self) -> None:
        """Wait until all is done."""


class Background(Inline):
    """Hands the second halves to a thread of its own. It serves one engine."""

    def __init__(self, view: View, at_exit: Action) -> None:
        """`at_exit` is a method, and must call `close`."""
        super().__init__(view)
        binding = view.tap.binding
        self._ranks, self._number = RanksAside(binding.ranks.group, binding.engine.device), next(binding.asides)
        self._at_exit = weakref.WeakMethod(at_exit)
        self._started: Thread | None = None

    @property
    def _thread(self) -> Thread:
        """It starts at the first step, by when the ranks have finished attaching."""
        if self._started is None:
            self._started = Thread(self._ranks, f"gradtap/{self._view.tap.binding.token}/{self._number}")
            weakref.finalize(self, self._started.stop)
            # Unlike `atexit`, this also runs in a worker of `multiprocessing`, and before the loggers shut down.
            threading._register_atexit(_exit, self._started, self._at_exit)  # type: ignore[attr-defined]
        return self._started

    def call(self, request: str, turn: int = 0) -> Call:
        tap = self._view.tap
        clock = tap.binding.clock
        moment = clock.now().position if may_leave_steps_out(tap.engine) else (clock.steps,)
        return Call(self._ranks, request, json.dumps([*moment, turn]), tap.timeout)

    def launching(self) -> contextlib.AbstractContextManager[None]:
        return waiting.forbidden()

    def run(self, request: str, task: Task, failed: Failed, turn: int = 0) -> None:
        if self._thread.waiting.qsize() >= MOST_WAITING:
            failed(GradtapError("the disk, a logger or another rank is too far behind the training."))
            return
        call, finish, failure = self.call(request, turn), None, None
        try:
            self._view.tap.catalog  # noqa: B018 - notices parameters that were frozen or unfrozen
            with self.launching():
                finish = task(call)
        except Exception as error:
            failure = error.with_traceback(None)  # The frames would keep the gradient alive.

        def conclude() -> None:
            try:
                with call:
                    if failure:
                        raise failure
                assert finish is not None
                finish()
            except Exception as error:
                failed(error)

        self._thread.put(conclude)

    def then(self, action: Action) -> None:
        if self._thread.waiting.qsize() < 2 * MOST_WAITING:
            self._thread.put(action)

    def close(self) -> None:
        if self._started:
            self._started.join()


def _exit(thread: Thread, at_exit: Callable[[], Action | None]) -> None:
    if thread.is_ours and (finish := at_exit()):
        finish()
