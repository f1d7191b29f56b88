"""`deliver` and `delivering`, which are collective over one stage's data-parallel ranks alone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping

import torch

from gradtap.api.view import View
from gradtap.comm.ranks import Ranks
from gradtap.engines.events import Event
from gradtap.engines.receiving import receiving
from gradtap.errors import BadValueError
from gradtap.layout.catalog import Entry
from gradtap.layout.pieces import Reduction
from gradtap.ops import arguments
from gradtap.ops.deliver import deliver as add_reduced


def deliver(view: View, gradients: object) -> None:
    with _delivery(view, "deliver()") as accept:
        accept(gradients)


@contextlib.contextmanager
def delivering(view: View) -> Iterator[None]:
    with _delivery(view, "delivering()") as accept:
        view.tap.gradients.require_writable([])  # before the block has used up what it stored
        with receiving([entry.slot for entry in view.entries if entry.slot], view.tap.engine.device) as received:
            yield
        accept({slot.names[0]: gradient for slot, gradient in received.items()})


@contextlib.contextmanager
def _delivery(view: View, request: str) -> Iterator[Callable[[object], None]]:
    """Yields the function that takes the gradients. They are added when the block ends and the ranks agree."""
    binding = view.tap.binding
    engine = binding.engine
    late: dict[Entry, tuple[torch.Tensor, Reduction]] = {}

    def check(entry: Entry, value: object) -> tuple[torch.Tensor, Reduction]:
        if entry.slot is None:
            raise BadValueError(f"{entry.name!r} belongs to another stage or expert. Each rank delivers its own.")
        local = entry.slot.as_plain(value)
        return arguments.local(entry, local, entry.slot.autograd_shape()), engine.reduction(entry.slot)

    def accept(gradients: object) -> None:
        if view.source is not view.tap.gradients:
            raise BadValueError(
                f"{request} adds to the engine's gradients, not to {view.source.noun}. Call it on those."
            )
        if isinstance(gradients, Mapping) and not gradients:
            return
        late.update(arguments.by_entry(gradients, view.find_editable, check))
        view.tap.gradients.require_writable(list(late))
        for call in calls:
            call.require_same([entry.held.local_name for entry in late])

    # On a mesh the ranks agree along one dimension after the other, and an error spreads from each to the next.
    lines = [Ranks(group, engine.device) for group in engine.data_groups] or [Ranks(None, engine.device)]
    lines = [binding.ranks if line.members == binding.ranks.members else line for line in lines]
    with contextlib.ExitStack() as stack:
        calls = [stack.enter_context(view.tap.call(request, line)) for line in lines]
        yield accept
    writes = view.tap.gradients.writes
    add_reduced(view.tap.gradients, late, engine.device)
    view.tap.gradients.deliveries += view.tap.gradients.writes - writes
    for entry, (gradient, _) in late.items():
        if engine.backward.recorder:
            binding.contribution_log.delivered(entry.held, gradient)
        engine.backward.withheld.pop(entry.held, None)
    if late:
        binding.lifecycle.report(Event.SETTLED)
