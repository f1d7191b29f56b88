"""A thread that works beside the training. It holds nothing of the model, so a discarded one still comes free."""

from __future__ import annotations

import atexit
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable

import torch

from gradtap import cuda
from gradtap.catching import catching

Action = Callable[[], object]

PATIENCE = 10.0
"""At the end, the seconds for which the thread may make no progress before the rest is given up."""

_STALLED = 1.0
"""The same, for the training's wait for room."""


class BackgroundQueue:
    """Runs actions in the order in which they were put. The thread ends after `owner` has, with `last`."""

    def __init__(self, owner: object, device: torch.device, last: Action = lambda: None) -> None:
        self._actions: queue.SimpleQueue[tuple[Action, Action | None] | None] = queue.SimpleQueue()
        self._device, self._process = device, os.getpid()
        self._done, self._stalled_at, self._given_up_at = 0, -1, -1
        threading.Thread(target=self._serve, args=(last,), name="gradtap watch", daemon=True).start()
        self.stop = weakref.finalize(owner, self._actions.put, None)
        self.stop.atexit = False
        at_exit(self.drain)

    def __len__(self) -> int:
        return self._actions.qsize()

    def put(self, action: Action) -> None:
        """The action runs once the device has done all that was launched before."""
        ready = None
        if self._device.type == "cuda":
            ready = torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(blocking=True)).synchronize
        self._actions.put((action, ready))

    def has_room(self, most: int) -> bool:
        """Quick steps can keep the thread from Python's lock, so this waits for a thread that is getting on."""
        deadline = time.monotonic() + _STALLED
        while len(self) >= most and self._done != self._stalled_at:
            time.sleep(0.002)
            if time.monotonic() > deadline:
                self._stalled_at = self._done
        return len(self) < most

    def drain(self) -> None:
        """A rank whose peers hang must still be able to exit, so this waits only while there is progress."""
        if os.getpid() != self._process or not self.stop.alive:  # A forked process has no such thread.
            return
        reached = threading.Event()
        self._actions.put((reached.set, None))
        while (done := self._done) != self._given_up_at and not reached.wait(PATIENCE):
            if self._done == done:
                self._given_up_at = done

    def _serve(self, last: Action) -> None:
        cuda.set_up_thread(self._device)
        while item := self._actions.get():
            with catching(), torch.no_grad():  # Whatever one step meets, the next is served.
                for action in filter(None, reversed(item)):
                    action()
            with catching():
                cuda.finish_launched(self._device)
            item = action = None  # type: ignore[assignment]
            self._done += 1
        last()


def at_exit(method: Action) -> None:
    """It may run twice. The first time is before the loggers shut down, and comes in a worker of `multiprocessing` too.

    The second is for a thread that trains on after the main one has ended.
    """
    reference, process = weakref.WeakMethod(method), os.getpid()

    def run() -> None:
        if os.getpid() == process and (alive := reference()):
            alive()

    atexit.register(run)
    with catching(kind=RuntimeError):  # The main thread has ended already.
        threading._register_atexit(run)  # type: ignore[attr-defined]
