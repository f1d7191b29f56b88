"""The thread of a watch in the background. It holds nothing of the model, so a discarded one still comes free."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from collections.abc import Callable

import torch

from gradtap import cuda
from gradtap.comm.aside import RanksAside

PATIENCE = 10.0
"""At the end, the seconds for which the thread may make no progress before the rest is given up."""


class Thread:
    """Runs actions in the order in which they were put."""

    def __init__(self, ranks: RanksAside, name: str) -> None:
        self.waiting: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._device, self._process, self._done = ranks.device, os.getpid(), 0
        self._thread = threading.Thread(target=self._serve, args=(ranks, name), name="gradtap watch", daemon=True)
        self._thread.start()

    @property
    def is_ours(self) -> bool:
        """A forked process has this object without its thread."""
        return os.getpid() == self._process

    def put(self, action: Callable[[], object]) -> None:
        """The action runs once the device has done all that was launched before."""
        if self._device.type == "cuda":
            self.waiting.put(
                torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(blocking=True)).synchronize
            )
        self.waiting.put(action)

    def stop(self) -> None:
        """Have it end once all is done."""
        self.waiting.put(None)

    def join(self) -> None:
        """A rank whose peers hang must still be able to exit, so this waits only while there is progress."""
        self.stop()
        done = -1
        while self.is_ours and self._thread.is_alive() and done != self._done:
            done = self._done
            self._thread.join(PATIENCE)

    def _serve(self, ranks: RanksAside, name: str) -> None:
        cuda.set_up_thread(self._device)
        ranks.open(name)
        while action := self.waiting.get():
            with contextlib.suppress(Exception), torch.no_grad():  # Whatever one step meets, the next is served.
                action()
            action, self._done = None, self._done + 1
        ranks.close()
