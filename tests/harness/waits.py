"""Where gradtap looks at a tensor's value, which on a GPU makes the host wait."""

import contextlib
import sys
import threading
import warnings

import pytest
import torch

NUMBERS = "__float__", "item"
ALL = *NUMBERS, "__bool__", "__int__", "__index__", "tolist", "cpu", "equal", "nonzero"


@contextlib.contextmanager
def waits(methods=ALL, counts=lambda module: True):
    """Yields the set of gradtap's functions that have called one of these on this thread, if their module `counts`."""
    found, thread = set(), threading.get_ident()

    def noting(original):
        def method(*args, **kwargs):
            caller = sys._getframe(1)
            module = caller.f_globals.get("__name__", "")
            if threading.get_ident() == thread and module.startswith("gradtap.") and counts(module):
                found.add(f"{module}.{caller.f_code.co_name}")
            return original(*args, **kwargs)

        return method

    with pytest.MonkeyPatch.context() as patch:
        for owner in torch.Tensor, torch:
            for name in filter(lambda name, owner=owner: callable(getattr(owner, name, None)), methods):
                patch.setattr(owner, name, noting(getattr(owner, name)))
        yield found


@contextlib.contextmanager
def synchronizations():
    """On a GPU: the lines at which torch has waited for it, once the block has ended."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        yield found
        torch.cuda.set_sync_debug_mode("default")
    found += [f"{one.filename}:{one.lineno}" for one in caught if "called a synchronizing" in str(one.message)]
