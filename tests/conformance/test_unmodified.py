"""`gradtap check --` attaches to a job that knows nothing of it, and finds nothing wrong."""

import pytest
import torch

from tests.cli.forked import checked, kinds
from tests.harness.model import Recipe
from tests.setups import SETUPS

# No job here evaluates, or loads after it has trained.
SOUND = [setup for setup in SETUPS if set(setup.faults) <= {"evaluation", "reload"} and setup.ranks]

# Of each engine, the first set-up with a pipeline and the first without. The others take --long.
FIRST = {(setup.engine.split()[0], setup.pipeline): setup for setup in reversed(SOUND)}.values()


def cases(setups, usual):
    marked = (pytest.param(one, id=one.name, marks=[pytest.mark.long] * (one not in usual)) for one in setups)
    return pytest.mark.parametrize("setup", list(marked))


def train(setup, saves=None, loads=None, **recipe):
    job = setup.job(recipe := Recipe(**{"clip": 0.05, **setup.recipe, **recipe}))
    scaler = getattr(job, "scaler", None)  # In PyTorch it is no part of the engine.
    if loads:
        job.load(loads)
    if loads and scaler:
        scaler.load_state_dict(torch.load(loads / f"scaler-{job.data_rank}"))
    for step in range(2 * bool(loads), 6):
        batches = [job.batch((step, micro, job.data_rank)) for micro in range(recipe.accumulation)]
        if setup.pipeline:
            job.window(batches)
        for at, batch in enumerate(batches if not setup.pipeline else (), start=1):
            job.backward(batch, at == len(batches))
        if not setup.opaque:
            job.step()
        if saves and step == 1:
            job.save(saves)
            if scaler:
                torch.save(scaler.state_dict(), saves / f"scaler-{job.data_rank}")


RESUMING = [setup for setup in SOUND if "resume" not in setup.lacks and setup.depth > -2]


@cases(RESUMING, [*FIRST, *(setup for setup in RESUMING if setup.name in ("megatron-fsdp", "gemini"))])
def test_the_engines_own_checkpoint_resumes(setup, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = {"unused": False, **setup.resumable}
    result = checked(
        lambda: train(setup, saves=tmp_path, **recipe),
        setup.ranks,
        resumed=lambda: train(setup, loads=tmp_path, **recipe),
        flags=("--steps", 4),
    )
    if setup.loses_masters:
        assert kinds(result) == ["resume"] and "the master weights differ" in result.findings[0].message, (
            result.findings
        )
        assert result.resume.joins_at == 2
    else:
        assert kinds(result) == [] and (result.resume.joins_at, result.resume.steps) == (2, 2), result.findings


@cases(SOUND, [*FIRST, *(setup for setup in SOUND if setup.name == "megatron-fsdp")])
def test_a_sound_job_gets_no_finding(setup):
    result = checked(lambda: train(setup), setup.ranks)
    assert kinds(result) == [], result.findings
    assert (result.trial.ran, result.trial.steps) == (setup.engine, 3)
    reasons = dict(result.trial.left_out)
    if unseen := reasons.pop("what a next-token prediction sees, if there is one", ""):
        assert setup.pipeline or "tensor parallelism" in unseen, unseen
    assert all("by design" in why or why.startswith("it communicates") for why in reasons.values()), reasons
