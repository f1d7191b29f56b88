"""From this rank's contribution log to the part that `contributions`, `noise_scale` and `watch` take in a call."""

from __future__ import annotations

from gradtap.api.view import View
from gradtap.comm.call import Call
from gradtap.engines.base import where
from gradtap.errors import BadValueError, PhaseError, UnsupportedError
from gradtap.ops.contributions import Tally


def tally(view: View, call: Call) -> Tally:
    """Make it inside the call, and `finish` it afterwards."""
    tap = view.tap
    if view.source is not tap.gradients:
        raise BadValueError(f"contributions belong to the engine's gradients, not to {view.source.noun}.")
    if not tap.records_norms:
        raise BadValueError("contributions are not being recorded. Attach with contributions=True, before backward.")
    binding, source = tap.binding, view.source.for_reading()
    engine, contribution_log, entries = binding.engine, binding.contribution_log, view.entries_in(binding.catalog)
    source.require_readable(entries if source is view.source else [])
    call.require_same([entry.index for entry in entries])
    held = [entry for entry in entries if entry.slot]
    is_current = contribution_log.is_of(engine.backward.window - (source is not view.source))
    if (held and not is_current) or (is_current and not contribution_log.has_norms):
        raise PhaseError(
            f"this gradient did not come from backwards that gradtap recorded ({where(engine)}). Attach with "
            "contributions=True before the step's first backward."
        )
    for entry in held:
        withheld = "its layer hands autograd None" if entry.slot in engine.backward.withheld else ""
        if reason := contribution_log.unseen.get(entry.held) or contribution_log.inexact.get(entry.held) or withheld:
            raise UnsupportedError(
                f"the contributions to {entry.name!r} cannot be told apart ({where(engine)}): {reason.rstrip('.')}. "
                "Leave it out with select(...)."
            )
    records = {entry: contribution_log.offers[entry.held] for entry in held if entry.slot in contribution_log.offers}
    return Tally(call, records, {entry: engine.averaging(entry.held) for entry in records}, engine.data_axes)
