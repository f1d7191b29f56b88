"""Plain parameters with plain gradients, standing in for the engine's for the length of a block."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import nn

from gradtap.comm.call import Call
from gradtap.comm.ranks import Ranks
from gradtap.errors import BadValueError, RankMismatchError
from gradtap.kernels.measure import fingerprints
from gradtap.layout.catalog import Entry, Slot
from gradtap.ops import arguments
from gradtap.ops.edit import assign
from gradtap.ops.gather import BUCKET_BYTES, Gather
from gradtap.ops.memory import require_room
from gradtap.ops.stand_ins import StandIns
from gradtap.sources.access import Access
from gradtap.sources.base import Source

Values = dict[Entry, torch.Tensor | None]
StandIn = Callable[[Mapping[Slot, nn.Parameter]], AbstractContextManager[None]]

_NOTHING = -(2**62)  # This is lower than any fingerprint, so it loses a maximum.


@contextlib.contextmanager
def materialized(
    new_call: Callable[[str], Call],
    choose: Callable[[], tuple[Sequence[Entry], Sequence[Source]]],
    stand_ins: StandIns,
    stand_in: StandIn,
    device: torch.device,
) -> Iterator[None]:
    """`choose` gives the entries, and the sources: the weights and, if any, what is shown as their gradients."""
    with new_call("materialize()") as call:
        entries, sources = choose()
        accesses = [Access(call, source, entries) for source in sources]
        gathers = [Gather(call, access) for access in accesses]
        needed = len(sources) * sum(entry.nbytes for entry in entries if entry.slot) + BUCKET_BYTES
        mend = "Materialize fewer parameters with grads.select(...), or stream them with grads.items()."
        require_room(needed, device, f"materializing {len(entries)} parameters", mend)
        for gather in gathers:
            gather.reserve(device, lambda entry: entry.slot is not None)
    with torch.no_grad():
        before = [gather.reserved() for gather in gathers]
        del gathers
        prints = [_fingerprints(values) for values in before]
    presences = [access.present for access in accesses]
    del accesses

    with new_call("the end of materialize()") as call:
        with stand_ins.showing({entry: _require(weight) for entry, weight in before[0].items()}) as parameters:
            for entry, gradient in before[-1].items() if len(sources) > 1 else ():
                parameters[entry].grad = gradient
            with stand_in({entry.held: parameter for entry, parameter in parameters.items()}):
                yield
                after = _read_back(parameters)[: len(sources)]
        new_prints = [_fingerprints(values) for values in after]
        flags = []
        for source, old, new in zip(sources, prints, new_prints, strict=True):
            if changed := [entry for entry in new if new[entry] != old[entry]]:
                source.require_writable(changed)
            flags.append(call.share(entry in new and new[entry] != old[entry] for entry in entries))
    chosen = [[entry for entry, flag in zip(entries, some.resolve(), strict=True) if flag] for some in flags]
    for source, changed, new, present in zip(sources, chosen, new_prints, presences, strict=True):
        absent = {entry for entry, has in zip(entries, present, strict=True) if not has}
        source.require_creatable([entry for entry in changed if entry in absent])
        _require_alike(call.ranks, source, changed, new)
    with torch.no_grad():
        for source, changed, values in zip(sources, chosen, after, strict=True):
            assign(source, {entry: _or_zeros(entry, values[entry]) for entry in changed if entry.slot})


def _read_back(parameters: Mapping[Entry, nn.Parameter]) -> list[Values]:
    """The weights and gradients that the modules show now, even where a parameter was replaced outright."""
    weights: Values = {}
    gradients: Values = {}
    for entry, original in parameters.items():
        shown = next((now for site in entry.held.sites if (now := site.get()) is not original), original)
        if shown is None:
            raise BadValueError(f"{entry.name!r} was removed inside materialize(). Only values can change there.")
        gradient = original.grad if shown.grad is None else shown.grad
        weights[entry] = arguments.whole(entry, shown)
        gradients[entry] = None if gradient is None else arguments.whole(entry, gradient)
    return [weights, gradients]


def _fingerprints(values: Values) -> dict[Entry, int]:
    """Hashes stand in for a second copy, which would double the memory."""
    tensors = {entry: value for entry, value in values.items() if value is not None}
    return dict.fromkeys(values, _NOTHING + 1) | dict(zip(tensors, fingerprints(list(tensors.values())), strict=True))


def _require_alike(ranks: Ranks, source: Source, changed: Sequence[Entry], prints: Mapping[Entry, int]) -> None:
    """The ranks that hold a parameter must have given it the same value, or its replicas would drift apart."""
    if not changed or not ranks.has_peers:
        return
    bounds = [[prints[entry], -prints[entry]] if entry in prints else [_NOTHING] * 2 for entry in changed]
    for entry, (high, negated_low) in zip(changed, ranks.max(torch.tensor(bounds)).tolist(), strict=True):
        if high != -negated_low:
            raise RankMismatchError(
                f"inside materialize(), the ranks left different {source.kind} in {entry.name!r}, so nothing was "
                "written. All ranks must make the same changes: use no local data, and seed random draws alike."
            )


def _require(weight: torch.Tensor | None) -> torch.Tensor:
    assert weight is not None
    return weight


def _or_zeros(entry: Entry, value: torch.Tensor | None) -> torch.Tensor:
    """Most engines cannot lack one parameter's gradient, so one that was set to None is written as zeros."""
    return torch.zeros(()).expand(entry.shape) if value is None else value
