"""Optimizer state and updates, where they are unusual or missing. The conformance suite has every engine's."""

import io
import json
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import return_and_correct_aliasing

import gradtap
from gradtap.sources.updates import Updates
from tests.harness.ranks import on_ranks
from tests.harness.run import Run, assert_all_close
from tests.setups.pytorch import SETUPS

pytestmark = pytest.mark.quick
alone = on_ranks(0)


def trained(kind=torch.optim.Adam, steps=1, wrap=lambda model: model, attach=(), **options):
    """A linear layer, its optimizer, its attachment, and a function that takes a step."""
    model = wrap(nn.Linear(3, 2))
    optimizer = kind(model.parameters(), **options)
    grads = gradtap.attach(model, optimizer, **dict(attach))

    def step():
        model(torch.tensor([1.0, -2.0, 3.0])).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(steps):
        step()
    return model, optimizer, grads, step


@alone
def test_state_before_it_exists_and_under_a_wrong_key():
    model, optimizer, grads, step = trained(steps=0)
    moment = grads.state("exp_avg")
    assert grads.state_keys == [] and moment.names == grads.names and "state('exp_avg')" in repr(moment)
    for call in (moment.norm, moment.zero_, moment.local):
        with pytest.raises(gradtap.PhaseError, match="no state yet"):
            call()
    step()
    assert grads.state_keys == ["exp_avg", "exp_avg_sq"]
    assert torch.equal(moment["weight"], optimizer.state[model.weight]["exp_avg"])
    for call in (grads.state("exp_average").norm, grads.state("exp_average").local):
        with pytest.raises(KeyError, match="it has 'exp_avg', 'exp_avg_sq'"):
            call()
    with pytest.raises(gradtap.UnsupportedError, match="not kept for each element"):
        grads.state("step").norm()
    with pytest.raises(ValueError, match="takes a key"):
        grads.state(0)
    with pytest.raises(ValueError, match="needs the optimizer"):
        gradtap.attach(nn.Linear(1, 1)).state("exp_avg")


@alone
def test_state_follows_a_loaded_checkpoint():
    model, optimizer, grads, step = trained()
    moment, saved = grads.state("exp_avg"), io.BytesIO()
    first = moment.gather()
    torch.save(optimizer.state_dict(), saved)
    step()
    assert not torch.equal(moment["bias"], first["bias"])
    optimizer.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    assert_all_close(moment.gather(), first, 0)
    moment["bias"] = torch.tensor([1.0, 2.0])
    assert optimizer.state[model.bias]["exp_avg"].tolist() == [1, 2]


@alone
def test_a_parameter_without_state_has_none_and_is_given_none(tmp_path):
    run = Run(SETUPS[0], accumulation=1)
    run.step()
    moment = run.grads.state("exp_avg")
    before = moment.gather()
    assert before["unused.bias"] is None and moment.stats()["unused.bias"].absent == 3
    run.grads.weights.save(tmp_path / "weights")

    def materialize():
        with moment.materialize():
            run.job.model.gain.grad += 1
            run.job.model.unused.bias.grad = torch.ones(3)

    for write in (
        lambda: moment.update({"gain": torch.ones(1), "unused.bias": torch.ones(3)}),
        lambda: moment.add_(run.grads.weights),
        lambda: moment.add_noise_(1.0, 0),
        lambda: moment.copy_(gradtap.load(tmp_path / "weights")),
        materialize,
    ):
        with pytest.raises(gradtap.PhaseError, match=r"no 'exp_avg' for unused\."):
            write()
        assert_all_close(moment.gather(), before, 0)
    assert moment.zero_().norm() == 0


@alone
def test_two_optimizers_each_have_their_own_keys():
    model = nn.Linear(3, 2)
    optimizers = [torch.optim.SGD([model.weight], momentum=0.9), torch.optim.Adam([model.bias])]
    grads, before = gradtap.attach(model, optimizers, updates=True), model.weight.detach().clone()
    model(torch.ones(3)).sum().backward()
    optimizers[0].step()
    with pytest.raises(gradtap.PhaseError, match="under way"):
        grads.updates.norm()
    optimizers[1].step()
    assert grads.state_keys == ["exp_avg", "exp_avg_sq", "momentum_buffer"]
    assert grads.state("momentum_buffer").norms() == pytest.approx({"weight": 6**0.5, "bias": 0})
    assert torch.equal(grads.updates["weight"], model.weight - before) and grads.updates["bias"].all()


@alone
def test_factored_state_is_refused_and_the_rest_is_real():
    model, optimizer, grads, _ = trained(torch.optim.Adafactor)
    assert grads.state_keys == ["variance"]
    assert torch.equal(grads.state("variance")["bias"], optimizer.state[model.bias]["variance"])
    with pytest.raises(gradtap.UnsupportedError, match=r"'weight', which is missing.*'row_var'"):
        grads.state("variance").norms()
    with pytest.raises(gradtap.UnsupportedError, match=r"factored or rearranged, with the shape \(2, 1\)"):
        grads.state("row_var").norms()


@alone
def test_a_key_is_listed_although_some_parameter_has_a_number_in_its_place():
    """Prodigy keeps its first weights like this, where they were all zeros."""
    model, optimizer, grads, _ = trained()
    optimizer.state[model.weight]["p0"], optimizer.state[model.bias]["p0"] = torch.ones(2, 3), torch.tensor(0.0)
    assert grads.state_keys == ["exp_avg", "exp_avg_sq", "p0"]
    assert grads.select("weight").state("p0").norm() == pytest.approx(6**0.5)


class Posing(torch.Tensor):
    """Bytes that pose as floats, as torchao's optimizers keep them."""

    def __new__(cls, like):
        return torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        return return_and_correct_aliasing(func, args, kwargs or {}, cls(args[0]))


@alone
def test_quantized_state_is_refused():
    model, optimizer, grads, _ = trained()
    state = optimizer.state[model.weight]
    plain = state["exp_avg"]
    for encoded in (plain.to(torch.uint8), plain.to(torch.float8_e4m3fn), plain.half(), Posing(plain)):
        state["exp_avg"] = encoded
        with pytest.raises(gradtap.UnsupportedError, match="'weight', which is quantized or scaled"):
            grads.state("exp_avg").norm()
    state["exp_avg"] = plain.bfloat16()
    assert torch.equal(grads.state("exp_avg")["weight"], plain.bfloat16().float())


@alone
def test_state_of_channels_last_and_scalar_parameters():
    model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    model.gain = nn.Parameter(torch.tensor(2.0))
    optimizer = torch.optim.Adam(model.parameters())
    grads, before = gradtap.attach(model, optimizer, updates=True), model.weight.detach().clone()
    (model(torch.randn(1, 3, 4, 4)) * model.gain).square().sum().backward()
    optimizer.step()
    expected = {name: optimizer.state[p]["exp_avg"] for name, p in model.named_parameters()}
    assert_all_close(grads.state("exp_avg").gather(), expected, 0)
    assert grads.state_keys == ["exp_avg", "exp_avg_sq"]
    assert torch.equal(grads.updates["weight"], model.weight - before)


@on_ranks(2)
def test_state_that_only_one_replica_keeps_is_refused_on_all():
    """The first implementations of Muon share out the matrices like this, behind the back of DDP."""
    model, optimizer, grads, _ = trained(wrap=DistributedDataParallel)
    if dist.get_rank() == 1:
        del optimizer.state[model.module.weight]
    with pytest.raises(gradtap.UnsupportedError, match="only some of the ranks"):
        grads.state("exp_avg").norms()
    assert grads.select("bias").state("exp_avg").norm() > 0
    with pytest.raises(gradtap.RankMismatchError):
        grads.state(["exp_avg", "exp_avg_sq"][dist.get_rank()]).norm()


@alone
def test_updates_are_those_of_the_step_alone(tmp_path):
    model, _, grads, step = trained(torch.optim.SGD, steps=0, lr=0.5, attach={"updates": True, "keep": True})
    with pytest.raises(gradtap.PhaseError, match="no step has been taken"):
        grads.updates.norm()
    seen = []
    grads.before_step(lambda g: g.weights.scale_(0.5))
    grads.after_step(lambda g: seen.append(g.updates.norm()) or g.weights.zero_())
    step()
    assert_all_close(grads.updates.gather(), {name: -0.5 * value for name, value in grads.items()}, 1e-6)
    assert seen == [grads.updates.norm()] and grads.updates.cosine(grads) == pytest.approx(-1)
    grads.select("bias").updates.save(tmp_path / "updates")
    saved = gradtap.load(tmp_path / "updates")
    assert (list(saved), saved.metadata["kind"], saved.metadata["step"]) == (["bias"], "updates", 0)
    with pytest.raises(ValueError, match="can only be read"):
        grads.updates.zero_()
    assert grads.updates.snapshot().zero_().norm() == 0

    grads.weights.update({"bias": torch.ones(2)})
    grads.before_step(lambda g: seen.append(g.updates.norm()) or g.skip_step())
    step()
    assert seen == [seen[0], seen[0], 0] and not model.bias.any()


@alone
def test_updates_must_be_asked_for_and_can_be_given_up():
    model, optimizer, grads, step = trained()
    with pytest.raises(ValueError, match="updates=True"):
        grads.updates  # noqa: B018
    with pytest.raises(ValueError, match="updates= needs the optimizer"):
        gradtap.attach(nn.Linear(1, 1), updates=True)
    tap = grads._view.tap
    tap.record_updates("a watch")
    model.bias.requires_grad_(False)
    step()
    updates = grads.updates
    assert list(updates.norms()) == ["weight"] and updates["bias"] is None
    model.bias.requires_grad_(True)
    with pytest.raises(gradtap.PhaseError, match="'bias' was frozen during the last step"):
        updates.norm()
    tap.record_updates("a watch", False)
    with pytest.raises(ValueError, match="updates=True"):
        updates.norm()
    gradtap.attach(model, optimizer, updates=True)
    gradtap.attach(model, optimizer, contributions=True)
    step()
    assert all(updates.norms().values())


@alone
def test_updates_of_16_bit_weights_are_exact():
    model = nn.Linear(30, 20).bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    grads, before = gradtap.attach(model, optimizer, updates=True), model.weight.detach().float()
    model(torch.randn(30).bfloat16()).sum().backward()
    optimizer.step()
    assert torch.equal(grads.updates["weight"], model.weight.float() - before)


@alone
def test_a_failure_to_record_updates_waits_for_the_read(monkeypatch):
    model, _, grads, step = trained(attach={"updates": True}, steps=0)
    before = model.bias.detach().clone()
    with monkeypatch.context() as patch:
        patch.setattr(Updates, "_allocate", lambda *_: torch.empty(2**60))
        step()
    assert not torch.equal(model.bias, before)
    with pytest.raises(gradtap.GradtapError, match="could not record the last step"):
        grads.updates.norm()
    step()
    assert grads.updates.norm() > 0


@alone
def test_figures_turn_into_strict_json():
    model, _, grads, _ = trained(steps=0, attach={"contributions": True})
    for _ in range(2):
        model(torch.ones(3)).sum().backward()
    noise = grads.noise_scale(1)
    grads["bias"] = torch.tensor([math.nan, math.inf])
    stats, histograms, slices = grads.stats(), grads.histograms(), grads.slice_norms()
    for figures in (stats, stats["bias"], histograms, histograms["bias"], slices, grads.contributions(), noise):
        assert json.loads(json.dumps(figures.to_json(), allow_nan=False)) == figures.to_json()
    assert stats.to_json()["bias"] == stats["bias"].to_json() and stats["bias"].to_json()["norm"] == "NaN"
    assert stats.to_json()["weight"]["mean"] == 2 and histograms.to_json()["bias"]["nonfinite"] == 2
    assert slices.to_json() == {"weight": pytest.approx([12**0.5] * 2), "bias": ["NaN", "Infinity"]}
    torch.save(slices, saved := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(saved.getvalue()))["weight"], slices["weight"])
