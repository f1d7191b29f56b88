"""Noting the indices that torch's data loaders draw, and having those of a later command draw the same.

Whatever the script then makes of a batch, such as its padding, a mask or a count of tokens, stays its own work.
"""

from __future__ import annotations

import itertools
import json
import numbers
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradtap.internals import LoaderIterator
from gradtap.launch.orders import INDICES
from gradtap.session.feeding import by_rank


@dataclass
class _Epoch:
    sampler: object
    theirs: list[int]
    """The other command's indices, batch by batch, and rank by rank within that."""
    batches: list[list[int]] = field(default_factory=list)
    drawn: int = 0


class Sampling:
    """An epoch is known by the length of its dataset, and by how many over that length have come before it."""

    def __init__(self, theirs: str, share: Callable[[], tuple[int, int]]) -> None:
        """`theirs` is the folder with the other command's indices, if any. `share` is as for `Pool`."""
        paths = by_rank(Path(theirs), INDICES) if theirs else []
        self._theirs, self._share = [json.loads(path.read_bytes()) for path in paths], share
        self._own: dict[str, list[list[int]]] = {}
        self._begun: Counter[int] = Counter()
        self._running: weakref.WeakKeyDictionary[Any, _Epoch] = weakref.WeakKeyDictionary()
        cls = LoaderIterator.cls(LoaderIterator.module())
        draw = LoaderIterator.next_index(cls)
        LoaderIterator.next_index.set(cls, lambda iterator: self._through(iterator, draw(iterator)))

    def write(self, folder: Path, data_rank: int) -> list[Path]:
        """All so far, in a file, unless there are none."""
        if not self._own:
            return []
        (path := folder / INDICES.replace("*", str(data_rank))).write_text(json.dumps(self._own), "utf-8")
        return [path]

    def _through(self, iterator: Any, own: Any) -> Any:
        if not (isinstance(own, list) and own and all(isinstance(one, numbers.Integral) for one in own)):
            return own
        epoch, (rank, size) = self._epoch_of(iterator), self._share()
        start = epoch.drawn * size + rank * len(own)
        chosen = epoch.theirs[start : start + len(own)]
        used = chosen if len(chosen) == len(own) else own
        epoch.batches.append(list(map(int, used)))
        epoch.drawn += len(own)
        return used

    def _epoch_of(self, iterator: Any) -> _Epoch:
        """An iterator with persistent workers serves several."""
        sampler, epoch = LoaderIterator.sampler(iterator), self._running.get(iterator)
        if epoch is None or epoch.sampler is not sampler:
            dataset = LoaderIterator.dataset(iterator)
            self._begun[length := len(dataset) if hasattr(dataset, "__len__") else 0] += 1
            key = f"{length} {self._begun[length]}"
            rounds = itertools.zip_longest(*(of_rank.get(key, ()) for of_rank in self._theirs), fillvalue=())
            epoch = self._running[iterator] = _Epoch(sampler, [at for one in rounds for batch in one for at in batch])
            self._own[key] = epoch.batches
        return epoch
