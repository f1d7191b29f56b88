"""`run --watch` on loops that change course: new parameters, new optimizers, and backwards that are thrown away."""

import copy
import gc
import math
import pickle
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import SGD, Adam

from gradtap import GradtapWarning
from gradtap.api.attach import attached
from gradtap.launch.orders import Orders
from tests.cli.forked import become_worker
from tests.cli.test_loops import Actor, Critic, inputs
from tests.cli.test_run import logged_norms, run_on_ranks, start_as_worker
from tests.monitor.common import strict_lines


def train(forward, optimizer, steps=range(3)):
    """The norm and the loss of each step, as the log must have them."""
    for step in steps:
        optimizer.zero_grad()
        (loss := forward(inputs(step)).square().mean()).backward()
        yield clip_and_step(optimizer), loss.item()


def clip_and_step(optimizer):
    norm = nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], 0.0123)
    optimizer.step()
    return float(norm)


def new_head(keeps_optimizer):
    model = Actor()
    yield from train(model, first := SGD(model.parameters(), 0.1))
    first, model[2] = first if keeps_optimizer else None, nn.Linear(8, 3)
    yield from train(model, SGD(model.parameters(), 0.2))


def new_optimizers():
    model, made = Actor(), weakref.WeakSet()
    for _ in range(3):
        made.add(optimizer := SGD(model.parameters(), 0.1))
        yield from train(model, optimizer)
    gc.collect()
    assert len(made) == 1


def frozen_encoder():
    first = nn.Sequential(encoder := Actor(), nn.Linear(8, 8))
    yield from train(first, Adam(first.parameters()))
    second = nn.Sequential(encoder.requires_grad_(False), nn.Linear(8, 3))
    yield from train(second, Adam(second[1].parameters()))


def densified(in_a_module):
    points = (nn.ParameterDict if in_a_module else dict)({"xyz": nn.Parameter(torch.ones(1, 8))})
    optimizer = SGD(points.values(), 0.1)
    for _ in range(3):
        yield from train(lambda x: x @ points["xyz"].T, optimizer)
        points["xyz"] = optimizer.param_groups[0]["params"][0] = nn.Parameter(points["xyz"].detach().repeat(2, 1))


def head_alone():
    """The rest is not frozen, so its gradient piles up, until the optimizer gets it too."""
    model = Actor()
    yield from train(model, optimizer := SGD(model[2].parameters(), 0.1))
    optimizer.param_groups[0]["params"] += model[0].parameters()
    yield from train(model, optimizer)


def bare_sweep():
    for _ in range(2):
        yield from train((weight := torch.randn(8, requires_grad=True)).mul, SGD([weight], 0.1))


def assigned():
    optimizer = Adam((model := Actor()).parameters())
    for step in range(3):
        gradients = torch.autograd.grad(model(inputs(step)).square().mean(), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        yield clip_and_step(optimizer), 0.0  # There is no backward, and so no loss.


def copied(duplicate):
    """A backup is never trained."""
    model = Actor()
    model, optimizer = duplicate((model, Adam(model.parameters())))
    backup = duplicate(optimizer)
    yield from train(model, optimizer)
    assert not backup.state


def copied_as_a_reference():
    optimizer = Adam((model := Actor()).parameters())
    reference, its_optimizer = copy.deepcopy((model, optimizer))
    yield from train(lambda x: model(x) + reference(x), optimizer)
    assert not its_optimizer.state


def dropped_batches(set_to_none):
    optimizer = Adam((model := Critic()).parameters())
    for step in range(3):
        (model(inputs(step)).sum() * math.inf).backward()
        model.zero_grad(set_to_none)
        (loss := model(inputs(step)).square().mean()).backward()
        yield clip_and_step(optimizer), loss.item()
        model.zero_grad(set_to_none)


def dropped_beside_unstepped(set_to_none, layer):
    optimizer = Adam((model := Actor())[layer].parameters())
    for step in range(3):
        model(inputs(step)).sum().backward()
        optimizer.zero_grad(set_to_none)
        (loss := model(inputs(step)).square().mean()).backward()
        yield clip_and_step(optimizer), loss.item()
        optimizer.zero_grad(set_to_none)


def test_a_new_optimizer_keeps_the_history_and_a_rollback_drops_it(tmp_path):
    def body():
        def step(optimizer, factor):
            (factor * model(torch.ones(2, 8)).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()

        start_as_worker(tmp_path)
        model, saved = Actor(), {}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for at in range(40):
                if at % 20 == 0:
                    optimizer = Adam(model.parameters(), 0)
                saved[at] = copy.deepcopy(optimizer.state_dict())
                step(optimizer, 100 if at == 23 else 1)
            (optimizer := Adam(model.parameters(), 0)).load_state_dict(saved[5])
            step(optimizer, 100)
            [tap.detach() for tap in attached()]
        return [str(one.message)[:17] for one in caught if one.category is GradtapWarning]

    assert run_on_ranks(body, 0) == [["Spike at step 23:"]]
    assert [line["step"] for line in strict_lines(tmp_path)[1:]] == [*range(40), 5]


@pytest.mark.parametrize(
    ("script", "arguments", "logs"),
    [
        (new_head, [False], [""]),
        (new_head, [True], [""]),
        (new_optimizers, [], [""]),
        (frozen_encoder, [], ["", "model-2"]),
        (densified, [False], [""]),
        (densified, [True], [""]),
        (head_alone, [], [""]),
        (bare_sweep, [], ["", "model-2"]),
        (assigned, [], [""]),
        (copied, [copy.deepcopy], [""]),
        (copied, [lambda value: pickle.loads(pickle.dumps(value))], [""]),
        (dropped_beside_unstepped, [True, 0], [""]),
        (dropped_beside_unstepped, [False, 0], [""]),
        (dropped_beside_unstepped, [False, 2], [""]),
        (copied_as_a_reference, [], [""]),
        (dropped_batches, [True], [""]),
        (dropped_batches, [False], [""]),
    ],
)
def test_the_log_has_the_norm_and_the_loss_of_each_step(script, arguments, logs, tmp_path):
    def body():
        start_as_worker(tmp_path)
        return list(script(*arguments))

    (true,) = run_on_ranks(body, 0)
    lines = [line for name in logs for line in strict_lines(tmp_path / name) if "step" in line]
    assert [line["norm"] for line in lines] == pytest.approx([norm for norm, _ in true], rel=1e-5)
    assert [line.get("loss", 0.0) for line in lines] == pytest.approx([loss for _, loss in true], rel=1e-5)
    assert all(len(line["lr"]) == 1 for line in lines)


@pytest.mark.parametrize("is_shared_out", [False, True])
def test_the_norm_leaves_out_only_what_no_rank_steps(is_shared_out, tmp_path):
    def body():
        start_as_worker(tmp_path)
        parameters, norms = list((model := nn.parallel.DistributedDataParallel(Actor())).parameters()), []
        stepped = parameters if is_shared_out else parameters[2:]
        optimizer = SGD(stepped[dist.get_rank() :: 2] if is_shared_out else stepped, 0.0)
        for step in range(3):
            model.zero_grad()
            model(inputs(step)).square().mean().backward()
            norms.append(float(nn.utils.clip_grad_norm_(stepped, 0.0123)))
            optimizer.step()
        return norms

    true = run_on_ranks(body, 2)[0]
    assert list(logged_norms(tmp_path).values()) == pytest.approx(true, rel=1e-5)


def test_the_guard_sees_a_nan_that_clipping_brings_from_what_is_not_stepped(tmp_path):
    def body():
        become_worker(Orders(guard=True), tmp_path)
        optimizer = SGD((model := Actor())[2].parameters(), 0.1)
        for step in range(3):
            model.zero_grad()
            model(inputs(step)).square().mean().backward()
            model[0].bias.grad[0] = math.nan if step == 1 else 0
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return bool(model[2].weight.isfinite().all())

    assert run_on_ranks(body, 0) == [True]


def test_a_model_that_changes_at_every_step_is_given_up(tmp_path, capfd):
    def body():
        start_as_worker(tmp_path)
        optimizer = SGD(points := [nn.Parameter(torch.ones(8))], 0.1)
        for step in range(20):
            list(train(points[0].mul, optimizer, [step]))
            points[0] = optimizer.param_groups[0]["params"][0] = nn.Parameter(points[0].detach().clone())

    run_on_ranks(body, 0)
    assert len(logged_norms(tmp_path)) == 9 and "at every step" in capfd.readouterr().err
