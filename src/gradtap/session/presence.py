"""Whether gradtap has reached every rank. One that a launcher started without it would never answer the others."""

from __future__ import annotations

import time
import weakref
from typing import Any

import torch.distributed as dist

from gradtap.api.attach import world
from gradtap.errors import UnsupportedError
from gradtap.internals import C10d
from gradtap.text import name_ranks

GRACE = 10.0
"""Seconds for a rank to get through `init_process_group`, once another is about to train."""

_PRESENT, _ABSENT, _NONE = "gradtap/present", "gradtap/absent", "none"


class Presence:
    def __init__(self) -> None:
        self._marked: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()

    def mark(self) -> None:
        if (group := world()) is not None and group not in self._marked and _has_peers(group):
            self._marked.add(group)
            _store(group).append(_PRESENT, f"{group.rank()} ")

    def require_all(self) -> None:
        """The first rank to decide does so for all, or one that came late would wait for those that have given up."""
        if (group := world()) is None or not _has_peers(group):
            return
        self.mark()
        store, deadline = _store(group), time.monotonic() + GRACE
        while missing := set(range(group.size())).difference(map(int, store.get(_PRESENT).split())):
            if time.monotonic() > deadline or store.check([_ABSENT]):
                break
            time.sleep(0.05)
        if (absent := store.compare_set(_ABSENT, "", name_ranks(missing) if missing else _NONE).decode()) != _NONE:
            raise UnsupportedError(
                f"gradtap has not reached {absent}. Have the launcher pass on PYTHONPATH and PYTHON_GRADTAP_*, with "
                "gradtap at the same path on every host; or put the gradtap command inside the launcher's."
            )


def _has_peers(group: dist.ProcessGroup) -> bool:
    return group.size() > 1 and dist.get_backend(group) not in ("fake", "mpi")


def _store(group: dist.ProcessGroup) -> Any:
    return C10d.store_of(C10d.module())(group)
