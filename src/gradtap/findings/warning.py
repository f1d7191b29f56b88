"""How a monitor warns."""

from __future__ import annotations

import sys
import warnings

from gradtap.catching import catching
from gradtap.errors import GradtapWarning
from gradtap.places import users_line


def warn(message: str, line: tuple[str, int] | None = None) -> None:
    """A script that turns warnings into errors must train on too, so it gets the message on stderr."""
    try:
        warnings.warn_explicit(message, GradtapWarning, *(line or users_line()))
    except GradtapWarning:
        say(f"gradtap: {message}")


def say(line: str) -> None:
    """On stderr, which may lead to a full disk or a closed pipe."""
    with catching(kind=OSError):
        print(line, file=sys.stderr)
