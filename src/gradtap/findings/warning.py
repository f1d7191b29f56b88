"""How a monitor warns."""

from __future__ import annotations

import sys
import warnings

from gradtap.errors import GradtapWarning
from gradtap.places import users_line


def warn(message: str, line: tuple[str, int] | None = None) -> None:
    """A script that turns warnings into errors must train on too, so it gets the message on stderr."""
    try:
        warnings.warn_explicit(message, GradtapWarning, *(line or users_line()))
    except GradtapWarning:
        print(f"gradtap: {message}", file=sys.stderr)
