"""`check --` claims only what it has seen, and takes no known method for a fault."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.nn.parallel import DistributedDataParallel

from gallery.common import adamw
from tests.cli.forked import checked, kinds
from tests.cli.test_loops import Actor, Critic, inputs

NOT_CUT = "what moves the loss gets a gradient"


def trained(loss_of, make=Actor):
    def script():
        optimizer = adamw((model := make()).parameters())
        for step in range(12):
            optimizer.zero_grad()
            loss_of(model, inputs(step)).backward()
            optimizer.step()

    return checked(script, 0)


def test_a_loss_that_is_read_as_a_number_stays_a_float():
    def loss_of(model, x):
        loss = model(x).square().mean()
        assert type(loss.item()) is float
        return loss

    assert kinds(trained(loss_of)) == []


@pytest.mark.parametrize("weight", [1, 0.05, 1 / 3])
def test_a_number_that_is_added_at_one_step_only_is_found_or_listed(weight):
    steps = iter(range(99))

    def loss_of(model, x):
        scores = model(x)
        loss, penalty = scores.square().mean(), scores.abs().mean()
        return loss if next(steps) else loss + weight * penalty.item()

    result = trained(loss_of)
    assert kinds(result) == ["cut"] * (weight != 1 / 3), result
    assert kinds(result) or "may come from item()" in result.left_out["whether a gradient is cut off"], result


def test_a_way_through_numpy_gets_a_note():
    result = trained(lambda model, x: model[2](torch.from_numpy(model[0](x).detach().numpy())).square().mean())
    assert kinds(result) == [] and NOT_CUT not in result.trial.passed, result
    assert [list(note.parameters) for note in result.trial.notes] == [["0.weight", "0.bias"]]


def test_a_loss_that_cannot_be_followed_is_listed():
    result = trained(lambda model, x: torch.func.jvp(model, (x,), (x,))[0].square().mean())
    assert kinds(result) == [] and list(result.left_out) == ["whether a gradient is cut off"], result


def test_a_loss_of_forces_does_not_depend_on_the_last_bias():
    def loss_of(model, x):
        (forces,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return (forces - 1).square().mean()

    assert kinds(result := trained(loss_of)) == [] and NOT_CUT in result.trial.passed, result


def test_a_cut_in_the_first_stage_of_a_pipeline():
    class Cutting(nn.Module):
        def __init__(self):
            super().__init__()
            self.side, self.main = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return self.main(x + self.side(x).detach())

    def script():
        model = Actor() if (rank := dist.get_rank()) else Cutting()
        stage = pipelining.PipelineStage(model, rank, 2, torch.device("cpu"))
        schedule, optimizer = pipelining.Schedule1F1B(stage, 2, nn.functional.mse_loss), adamw(model.parameters())
        for _ in range(12):
            schedule.step(target=torch.randn(4, 8)) if rank else schedule.step(torch.randn(4, 8))
            optimizer.step(), optimizer.zero_grad()

    result = checked(script)
    assert kinds(result) == ["cut"] and "side.weight" in result.findings[0].message, result


class ScaledSign(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.sign() * x.abs().mean())
    backward = staticmethod(lambda _, incoming: incoming)


def test_a_scaled_sign_is_a_straight_through_estimator():
    result = trained(lambda model, x: model[2](ScaledSign.apply(model[0](x))).square().mean())
    assert kinds(result) == [] and [note.kind for note in result.trial.notes] == ["backward"], result


def test_parameters_that_are_new_in_each_forward_give_no_verdict():
    class Renewing(Actor):
        def forward(self, x):
            result, self[0].weight = super().forward(x), nn.Parameter(0.9 * self[0].weight.detach())
            return result

    result = trained(lambda model, x: model(x).square().mean(), Renewing)
    assert result.findings == [] and "none of its checks could run" in result.error, result


@pytest.mark.parametrize("second", ["discriminator", "multiplier"])
def test_a_second_optimizer_that_has_nothing_to_do_yet(second):
    def script():
        model, critic, multiplier = Actor(), Critic(), nn.ParameterList([torch.zeros(1)])
        other = critic if second == "discriminator" else multiplier
        optimizers = adamw(model.parameters()), adamw(other.parameters())
        for step in range(12):
            model(inputs(step)).square().mean().backward()
            optimizers[0].step(), optimizers[0].zero_grad()
            (0 * critic(inputs(step)).sum() if other is critic else (step + 1) * multiplier[0].sum()).backward()
            optimizers[1].step(), optimizers[1].zero_grad()
            multiplier[0].data.clamp_(min=0)

    result = checked(script, 0)
    assert kinds(result) == [] and len(result.trial.notes) == (second == "discriminator"), result


def test_a_weight_that_follows_a_schedule_is_not_taken_for_rounding():
    def script(factor):
        optimizer = adamw((model := DistributedDataParallel(Actor())).parameters())
        for step in range(12):
            error = model(x := inputs(step)) - x
            (factor * (error.square().mean() + step * (error + 1).abs().mean())).backward()
            optimizer.step(), optimizer.zero_grad()

    result = checked(lambda: script(1.01), against=lambda: script(1))
    assert kinds(result) == ["factor"] and result.comparison.rounding is None, result
