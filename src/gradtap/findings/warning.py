"""How a monitor warns."""

import sys
import warnings

from gradtap.errors import GradtapWarning


def warn(message: str) -> None:
    """A script that turns warnings into errors must train on too, so it gets the message on stderr."""
    try:
        warnings.warn(message, GradtapWarning, stacklevel=3)
    except GradtapWarning:
        print(f"gradtap: {message}", file=sys.stderr)
