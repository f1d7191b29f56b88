"""An engine's own fault as an expected failure. Any other error than the one that it names fails the test."""

import pytest

DIFFERS = r"AssertionError: \S+: error \S+ on a norm of"
"""The gradient or the update is not that of one process."""


def engine_fault(reason, error=DIFFERS, *, condition=True):
    return pytest.mark.xfail(condition, reason=reason, raises=pytest.RaisesExc(AssertionError, match=error))
