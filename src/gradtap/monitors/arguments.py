"""What `watch`, `guard` and `audit` are given first."""

from __future__ import annotations

from gradtap.api.gradients import Gradients
from gradtap.api.view import View
from gradtap.errors import BadValueError


def monitored(grads: object, monitor: str, advice: str = "") -> View:
    """The view of an attachment's live gradients. `advice` is for someone who passed the weights or a snapshot."""
    if not isinstance(grads, Gradients):
        raise BadValueError(f"{monitor} takes what gradtap.attach(...) returns, not {type(grads).__name__}.")
    view = grads._view
    if view.source is not view.tap.gradients:
        raise BadValueError(f"{monitor} takes gradients, not {view.source.noun}. {advice}".rstrip())
    view.tap.require_attached()
    return view
