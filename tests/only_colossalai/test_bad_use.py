"""Loops that go wrong, and set-ups that are refused."""

import warnings

import colossalai
import pytest
from colossalai.booster.plugin import MoeHybridParallelPlugin

import gradtap
from tests.harness.model import Recipe
from tests.harness.ranks import on_ranks
from tests.harness.run import Run
from tests.setups import named
from tests.setups.colossalai import LANGUAGE, SEQUENCE, Gemini, Hybrid, Language, Unsplit, Zero


def bare_backward(job):
    job.loss(job.model, job.batch((0, 0, job.data_rank))).backward()


@pytest.mark.parametrize("name", ["colossal-zero1", "colossal-zero1-bf16-no-master", "colossal-zero2"])
@on_ranks()
def test_bare_backward(name):
    run = Run(named(name), accumulation=1)
    job = run.job
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            bare_backward(job)
            for call in (run.grads.norm, run.grads.zero_):
                with pytest.raises(gradtap.PhaseError, match=r"Call booster\.backward\(loss, optimizer\)"):
                    call()
            job.step()
    (warning,) = [warning for warning in caught if warning.category is gradtap.GradtapWarning]
    assert "booster.backward" in str(warning.message)
    assert warning.filename.endswith("setups/colossalai.py"), "it points at the loop's own call of step()"

    bare_backward(job)
    job.optimizer.zero_grad()
    run.follow_weights()
    run.backward(0)
    run.check_gradients()


@on_ranks()
def test_bare_backward_before_attaching():
    for options in (
        {"stage": 2, "precision": "fp32"},
        {"stage": 1, "precision": "fp16", "overlap_communication": False},
    ):
        job = Zero(Recipe(), **options)
        bare_backward(job)
        with pytest.raises(gradtap.PhaseError, match=r"booster\.backward"):
            job.attach().norm()


@on_ranks()
def test_moments_of_a_zero_loop():
    run = Run(named("colossal-zero1"), accumulation=2)
    job, grads = run.job, run.grads

    def idle_step():
        with job.optimizer.no_sync():
            job.optimizer.step()  # the engine ignores it

    run.step(between=idle_step)
    assert grads.step == 1

    run.backward(0, last=True)
    job.optimizer.zero_grad()
    with pytest.raises(gradtap.PhaseError, match="cleared after backward"):
        grads.norm()

    run.backward(0, last=False)
    handle = grads.before_step(lambda grads: grads.norm())
    with pytest.raises(gradtap.PhaseError, match="outside no_sync"):
        job.step()
    handle.remove()

    resumed = Zero(run.recipe, stage=1, precision="fp32")
    grads = resumed.attach()
    resumed.optimizer.load_state_dict(job.optimizer.state_dict())
    resumed.backward(resumed.batch((0, 0, 0)), last=True)
    assert grads.step == 1


@on_ranks(2)
def test_wrong_objects():
    for kind, options in ((Zero, {"stage": 2}), (Gemini, {}), (Hybrid, {"custom_policy": Unsplit()})):
        job, other = (kind(Recipe(unused=False), **options) for _ in range(2))
        for optimizer, message in (
            (None, "got none"),
            (job.optimizer.optim, "got a plain"),
            (other.optimizer, "another"),
        ):
            with pytest.raises(ValueError, match=message):
                gradtap.attach(job.model, optimizer)
        assert gradtap.attach(job.model.unwrap(), job.optimizer).names == job.attach().names


class Experts(Hybrid):
    def make_plugin(self):
        return MoeHybridParallelPlugin(1, 1, 1, zero_stage=1, custom_policy=Unsplit())


class GeminiSlices(Language):
    make_optimizer = Gemini.make_optimizer

    def make_plugin(self):
        return colossalai.booster.plugin.GeminiPlugin(tp_size=2)


@on_ranks(2)
def test_refused_settings():
    plain, language = Recipe(unused=False), Recipe(**LANGUAGE)
    ulysses = {"enable_sequence_parallelism": True, "sequence_parallelism_mode": "all_to_all", "sp_size": 2}
    bubble = {"pp_style": "zbv", "num_model_chunks": 2, "scheduler_nodes": [[], []]}
    for make, message in [
        (lambda: Zero(plain, stage=1, fp8_communication=True), "ZeRO-1 .*fp8"),
        (lambda: Gemini(plain, use_fp8=True), "Gemini .*fp8"),
        (lambda: GeminiSlices(language), "tp_size.*HybridParallelPlugin"),
        (lambda: Gemini(plain, placement_policy="auto"), "placement_policy='auto'"),
        (lambda: Language(language, family="llama", layers=4, pp_size=2, **bubble), "zbv"),
        (lambda: Experts(plain), "MoeHybridParallelZeroOptimizer"),
        (lambda: Language(language, family="llama", **ulysses), "all_to_all"),
        (lambda: Language(language, tp_size=2, **SEQUENCE), r"c_proj\.bias.*never sums"),
    ]:
        job = make()
        with pytest.raises(gradtap.UnsupportedError, match=message):
            job.attach()


@on_ranks(1)
def test_an_older_release_is_refused():
    job = Zero(Recipe(), stage=1)
    colossalai.__version__ = "0.4.0"
    with pytest.raises(gradtap.UnsupportedError, match=r"version 0\.4\.0\) is too old.*Upgrade to 0\.4\.1"):
        job.attach()
    colossalai.__version__ = "0.4.10"
    assert job.attach().names
