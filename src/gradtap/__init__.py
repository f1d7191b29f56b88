"""Read, measure, edit and verify the true gradient, on the training engine that you already use."""

from gradtap.api.attach import attach
from gradtap.api.gradients import Gradients
from gradtap.errors import GradtapError, GradtapWarning, PhaseError, RankMismatchError, UnsupportedError
from gradtap.monitor.guarding import guard
from gradtap.monitor.watcher import watch
from gradtap.ops.save import load
from gradtap.verify.audit.auditor import audit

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
