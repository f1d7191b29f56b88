"""`deliver` and `delivering`, which are collective over one stage's data-parallel ranks alone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping

import torch

from gradtap.api.view import View
from gradtap.comm.ranks import Ranks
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
        view.tap.binding.gradients.require_writable([])  # before the block has used up what it stored
        with receiving(view.tap.binding.engine, [entry.slot for entry in view.entries if entry.slot]) as received:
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
        local = engine.local_gradient(entry.slot, value)
        return arguments.local(entry, local, engine.autograd_shape(entry.slot)), engine.reduction(entry.slot)

    def accept(gradients: object) -> None:
        if view.of != "gradients":
            raise BadValueError(f"{request} adds to the engine's gradients, not to {view.noun}. Call it on those.")
        if isinstance(gradients, Mapping) and not gradients:
            return
        late.update(arguments.by_entry(gradients, view.find_trainable, check))
        binding.gradients.require_writable(list(late))
        for call in calls:
            call.require_same(engine.delivery_signature([entry.held for entry in late]))

    # On a mesh the ranks agree along one dimension after the other, and an error spreads from each to the next.
    rings = [Ranks(group, engine.device) for group in engine.data_groups] or [Ranks(None, engine.device)]
    rings = [binding.ranks if ring.members == binding.ranks.members else ring for ring in rings]
    with contextlib.ExitStack() as stack:
        calls = [stack.enter_context(view.tap.call(request, ring)) for ring in rings]
        yield accept
    add_reduced(binding.gradients, late, engine.device)
    for entry in late:
        engine.withheld.pop(entry.held, None)
