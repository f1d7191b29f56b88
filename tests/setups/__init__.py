"""Every engine's fixtures. Adding an engine is adding a module with a list `SETUPS`, and naming it here."""

import functools
import importlib
import inspect
import os

import pytest

from tests.harness.faults import engine_fault
from tests.harness.ranks import run_on_ranks

MODULES = {
    "main": ["pytorch", "fsdp1", "fsdp2", "pytorch_parallel", "deepspeed", "deepspeed_parallel"],
    "colossalai": ["colossalai"],
    "megatron": ["megatron", "megatron_parallel"],
    "new_megatron": ["megatron_new"],
    "old_deepspeed": ["deepspeed_old"],
}
MODULES["main"] += ["pytorch_meshes", "pytorch_mixed"]
MODULES["main"] += ["deepspeed_muon", "deepspeed_ulysses", "deepspeed_autoep"]
MODULES["earlier_torch"] = MODULES["main"]

# GRADTAP_TEST_SETUPS=fsdp1,fsdp2 narrows a run to some modules, which spares the import of the other engines.
CHOSEN = os.environ.get("GRADTAP_TEST_SETUPS", "").split(",")

# An engine that is not installed fails here.
SETUPS = [
    setup
    for module in (CHOSEN if any(CHOSEN) else MODULES[os.environ.get("GRADTAP_TEST_ENV", "main")])
    for setup in importlib.import_module(f"tests.setups.{module}").SETUPS
]


def named(name):
    return next(setup for setup in SETUPS if setup.name == name)


def run_variant(test, name, variants, request):
    """A test of the conformance suite, with its fixtures, on a set-up that is not in `SETUPS`."""
    fixtures = {key: request.getfixturevalue(key) for key in list(inspect.signature(test).parameters)[1:]}
    test(next(setup for setup in variants if setup.name == name), **fixtures)


def conforms(*needs, depth=1, where=lambda setup: True, ranks=None):
    """Decorates `test(setup, ...)`, so that it runs on each set-up's ranks: with `--long` alone, if not `depth` deep.

    `needs` are what the test relies on. A set-up that `lacks` one is left out, and one with a fault in one must fail:

    gradient        the engine's gradient is that of one process
    accumulation    also over several micro-batches
    clipping        the engine clips as one process does
    between         the gradient can be used between micro-batches
    outside         the gradient can be used outside `before_step`
    second          a second backward may follow the last of a window
    evaluation      so may a forward without gradients
    overflow        the engine skips a step on an inf, and recovers
    checkpointing   the fixture's model follows `Recipe.checkpointing`
    late            it follows `Recipe.late`, and the engine's backward survives that
    reduced         every gradient is reduced after the last backward
    local           `local()` works then
    local-edits     an edit then moves no data
    late-attach     the engine's state proves the phase to a new attachment
    rebuild         a process can build the engine twice
    resume          the job can `save` and `load` a checkpoint, which restores the training
    reload          also in an engine that has trained on since
    net             it is `tests.harness.model.Net`, with any sizes, on any number of ranks
    """
    cases = []
    for setup in SETUPS:
        lacks = set(setup.lacks)
        lacks |= {"between", "second", "evaluation"} if setup.pipeline else set()
        lacks |= {"outside"} if setup.opaque else set()
        lacks |= {"overflow"} if setup.precision != "fp16" else set()
        if lacks.isdisjoint(needs) and where(setup) and (setup.depth > -2 or depth < 0):
            faults = [setup.faults[need] for need in needs if need in setup.faults]
            marks = [engine_fault(*[fault] if isinstance(fault, str) else fault) for fault in faults[:1]]
            marks += [pytest.mark.long] * (setup.depth < max(depth, 0)) + [pytest.mark.quick] * (setup.depth == 2)
            cases.append(pytest.param(setup, id=setup.name, marks=marks))

    def decorate(test):
        @functools.wraps(test)
        def run(setup, **kwargs):
            run_on_ranks(lambda: test(setup, **kwargs), setup.ranks if ranks is None else ranks)

        run.__signature__ = inspect.signature(test)
        run.__test__ = bool(cases)  # an environment may have no set-up that a test applies to
        return pytest.mark.parametrize("setup", cases)(run)

    return decorate
