"""Read, measure, edit and verify the true gradient, on the training engine that you already use."""

from gradtap.api.attach import attach
from gradtap.api.gradients import Gradients
from gradtap.errors import GradtapError, GradtapWarning, PhaseError, RankMismatchError, UnsupportedError
from gradtap.monitors.auditing import audit
from gradtap.monitors.guarding import guard
from gradtap.monitors.watching import watch
from gradtap.ops.save import load

__all__ = [
    "Gradients",
    "GradtapError",
    "GradtapWarning",
    "PhaseError",
    "RankMismatchError",
    "UnsupportedError",
    "attach",
    "audit",
    "guard",
    "load",
    "watch",
]
__version__ = "0.1.0"
