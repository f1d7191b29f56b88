"""Whether gradtap has reached every rank. One that a launcher started without it would never answer the others."""

from __future__ import annotations

import functools
import hashlib
import time
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from gradtap.api.attach import world
from gradtap.errors import UnsupportedError
from gradtap.internals import C10d
from gradtap.text import name_ranks

GRACE = 10.0
"""Seconds for a rank to get through `init_process_group`, once another is about to train."""

_PRESENT, _NONE = "gradtap/present", "none"


class Presence:
    def __init__(self) -> None:
        self._marked: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
        self._models: Counter[str] = Counter()

    def mark(self) -> None:
        if (group := world()) is not None and group not in self._marked and _has_peers(group):
            self._marked.add(group)
            _store(group).append(_PRESENT, f"{group.rank()} ")

    def require_all(self) -> None:
        if (group := world()) is None or not _has_peers(group):
            return
        self.mark()
        if absent := _absent(group, _PRESENT, GRACE):
            raise UnsupportedError(
                f"gradtap has not reached {absent}. Have the launcher pass on PYTHONPATH and PYTHON_GRADTAP_*, with "
                "gradtap at the same path on every host; or put the gradtap command inside the launcher's."
            )

    def mark_model(self, description: object) -> Callable[[float], str]:
        """For a model that only this rank may have, such as a probe. Returns what names the ranks that lack it."""
        if (group := world()) is None or not _has_peers(group):
            return lambda _: ""
        digest = hashlib.blake2b(str(description).encode(errors="replace"), digest_size=8).hexdigest()
        self._models[digest] += 1
        _store(group).append(key := f"gradtap/model/{digest}/{self._models[digest]}", f"{group.rank()} ")
        return functools.partial(_absent, group, key)


def _absent(group: dist.ProcessGroup, key: str, grace: float) -> str:
    """The first rank to decide does so for all, or one that came late would wait for those that have given up."""
    store, deadline, decision = _store(group), time.monotonic() + grace, f"{key}/absent"
    while missing := set(range(group.size())).difference(map(int, store.get(key).split())):
        if time.monotonic() > deadline or store.check([decision]):
            break
        time.sleep(0.05)
    absent: str = store.compare_set(decision, "", name_ranks(missing) if missing else _NONE).decode()
    return "" if absent == _NONE else absent


def _has_peers(group: dist.ProcessGroup) -> bool:
    return group.size() > 1 and dist.get_backend(group) not in ("fake", "mpi")


def _store(group: dist.ProcessGroup) -> Any:
    return C10d.store_of(C10d.module())(group)
