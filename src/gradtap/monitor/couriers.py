"""Who takes a watch's figures from the device to the other ranks and to the disk: the training thread, or another.

A *task* has two halves. The first launches the measuring inside a call, on the training thread, and returns the second.
That one runs once the ranks have agreed on the call, and may communicate.
"""

from __future__ import annotations

import collections
import contextlib
import json
import os
import threading
from collections.abc import Callable

import torch

from gradtap.api.view import View
from gradtap.comm.aside import RanksAside
from gradtap.comm.call import Call
from gradtap.engines.pytorch.join import may_leave_steps_out
from gradtap.errors import GradtapError

Action = Callable[[], None]
Task = Callable[[Call], Action]
Failed = Callable[[Exception], None]

MOST_WAITING = 512
"""How many tasks may wait for the other thread. Each holds a few small tables on the device."""

PATIENCE = 10.0
"""At the end, the seconds for which that thread may make no progress before the rest is given up."""


class Inline:
    """Does everything at once."""

    is_broken = False

    def __init__(self, view: View) -> None:
        self._view = view

    def call(self, request: str) -> Call:
        return self._view.call(request, optional=True)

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
        super().__init__(view)
        binding = view.tap.binding
        number = next(binding.asides)
        self._ranks = RanksAside(
            binding.ranks.group, binding.engine.device, lambda: f"gradtap/{binding.token}/{number}"
        )
        self._waiting: collections.deque[Action | None] = collections.deque()
        self._work = threading.Semaphore(0)
        self._thread: threading.Thread | None = None
        self._at_exit, self._process, self._done = at_exit, os.getpid(), 0
        self._unconnected: Exception | None = None

    @property
    def is_broken(self) -> bool:  # type: ignore[override]
        """Whether the ranks could not connect."""
        return self._unconnected is not None

    def call(self, request: str, turn: int = 0) -> Call:
        tap = self._view.tap
        clock = tap.binding.clock
        moment = clock.now().position if may_leave_steps_out(tap.engine) else (clock.steps,)
        return Call(self._ranks, request, json.dumps([*moment, turn]), tap.timeout)

    def run(self, request: str, task: Task, failed: Failed, turn: int = 0) -> None:
        if len(self._waiting) >= MOST_WAITING:
            failed(GradtapError("the disk, a logger or another rank is too far behind the training."))
            return
        call, finish, failure = self.call(request, turn), None, None
        try:
            self._view.tap.catalog  # noqa: B018 - notices parameters that were frozen or unfrozen
            finish = task(call)
        except Exception as error:
            failure = error.with_traceback(None)  # The frames would keep the gradient alive.

        def conclude() -> None:
            try:
                if self._unconnected:
                    raise GradtapError(
                        f"gloo cannot connect the ranks, so watch leaves the background: {self._unconnected}"
                    )
                with call:
                    if failure:
                        raise failure
                assert finish is not None
                finish()
            except Exception as error:
                failed(error)

        self._put(conclude)

    def then(self, action: Action) -> None:
        if len(self._waiting) < 2 * MOST_WAITING:
            self._put(action)

    def close(self) -> None:
        """A rank whose peers hang must still be able to exit, so this waits only while there is progress."""
        thread, self._thread, done = self._thread, None, -1
        if thread is None or os.getpid() != self._process:  # A forked process has the object without the thread.
            return
        self._waiting.append(None)
        self._work.release()
        while thread.is_alive() and done != self._done:
            done = self._done
            thread.join(PATIENCE)

    def _put(self, action: Action) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="gradtap watch", daemon=True)
            self._thread.start()
            # Unlike `atexit`, this also runs in a worker of `multiprocessing`, and before the loggers shut down.
            threading._register_atexit(self._exit)  # type: ignore[attr-defined]
        if (device := self._ranks.device).type == "cuda":
            self._waiting.append(
                torch.cuda.current_stream(device).record_event(torch.cuda.Event(blocking=True)).synchronize
            )
            self._work.release()
        self._waiting.append(action)
        self._work.release()

    def _exit(self) -> None:
        if self._thread is not None and os.getpid() == self._process:
            self._at_exit()

    def _serve(self) -> None:
        try:
            if self._ranks.device.type == "cuda":
                torch.cuda.set_device(self._ranks.device)
            self._ranks.connect()
        except Exception as error:
            self._unconnected = error
        while self._work.acquire() and (action := self._waiting.popleft()):
            with contextlib.suppress(Exception), torch.no_grad():  # Whatever one step meets, the next is served.
                action()
            action, self._done = None, self._done + 1
