"""Everything that gradtap raises or warns."""


class GradtapError(Exception):
    """The base of all of gradtap's errors."""


class PhaseError(GradtapError):
    """The call came at a moment of the step that does not allow it."""


class RankMismatchError(GradtapError):
    """The ranks did not all make the same call."""


class UnsupportedError(GradtapError):
    """The set-up is not understood, so no number from it could be trusted."""


class UnknownNameError(GradtapError, KeyError):
    """No parameter answers to the name or pattern."""

    __str__ = Exception.__str__  # KeyError would show the message in quotes, with escapes


class BadValueError(GradtapError, ValueError):
    """An argument has the wrong type, shape or range."""


class GradtapWarning(UserWarning):
    """Training goes on, but probably not as intended."""
