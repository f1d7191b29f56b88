"""`guard` skips spikes and NaNs, on all ranks alike, and nothing else."""

import copy
import dataclasses
import json
import math
import pickle

import pytest
import torch

import gradtap
from tests.harness.ranks import on_ranks, run_on_ranks
from tests.harness.run import Run
from tests.monitor.common import Loop, strict_lines, told
from tests.monitor.test_watch import SETUPS

pytestmark = pytest.mark.filterwarnings("ignore::gradtap.GradtapWarning")

HISTORIES = [
    '{"version": 1, "applied": [0.001, 0.002], "recent": [[0.002, false]]}',
    '{"version": 2, "guards": {"f48212d320c4-0": {"applied": [0.001, 0.002], "recent": [[0.002, false]]}}}',
]


def weights_of(loop):
    return torch.nn.utils.parameters_to_vector(loop.model.parameters()).detach().clone()


@pytest.mark.quick
@on_ranks(0)
def test_it_skips_a_spike_behind_the_clipping_and_a_nan_and_logs_them(tmp_path):
    loop = Loop()
    gradtap.watch(loop.grads, tmp_path)
    guard = gradtap.guard(loop.grads)
    with told() as texts:
        for step in range(20):
            before, factor = weights_of(loop), {14: 30.0, 17: math.nan}.get(step, 1.0)
            ((loop.model(torch.randn(32, 4)) - 1).square().mean() * factor).backward()
            torch.nn.utils.clip_grad_norm_(loop.model.parameters(), 0.1)
            loop.optimizer.step()
            loop.optimizer.zero_grad()
            assert torch.equal(before, weights_of(loop)) == (factor != 1)
    assert guard.skipped == [line["step"] for line in strict_lines(tmp_path)[1:] if "skipped" in line] == [14, 17]
    assert sum(text.startswith("guard skips step") for text in texts) == 2
    guard.remove()
    loop.train(factor=30.0)
    assert guard.skipped == [14, 17]


@pytest.mark.quick
@on_ranks(0)
def test_a_new_level_does_not_stop_the_training():
    for factors in ([50.0] * 30, [50.0, 1.0] * 15):
        loop = Loop()
        guard = gradtap.guard(loop.grads, sigma=4)
        loop.train(40)
        for factor in factors:
            loop.train(factor=factor)
        loop.train(factor=5000.0)
        assert len(guard.skipped) == 6 and guard.skipped[-1] == 70, guard.skipped


@on_ranks(0)
def test_an_overflow_is_left_to_the_scaler():
    loop = Loop(scaler=torch.amp.GradScaler("cpu", init_scale=2.0**24))
    guard, before = gradtap.guard(loop.grads), weights_of(loop)
    loop.train(15)
    assert guard.skipped == [] and loop.scaler.get_scale() < 2.0**20 and not torch.equal(before, weights_of(loop))


@on_ranks(0)
def test_a_loss_scale_that_has_fallen_to_zero_stops_nothing():
    model, scaler = torch.nn.Linear(4, 1), torch.amp.GradScaler("cpu", 2.0**-147)
    grads = gradtap.attach(model, optimizer := torch.optim.SGD(model.parameters()), scaler=scaler)
    gradtap.guard(grads)
    for _ in range(5):
        scaler.scale(model(torch.full((4,), math.nan))).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert (scaler.get_scale(), grads.step) == (0, 5) and model.weight.isfinite().all()


@on_ranks(0)
def test_guards_on_selections_of_one_size_keep_their_own_histories():
    def guarded():
        loop = Loop()
        with torch.no_grad():
            loop.model[2].weight.mul_(0.01)  # The two layers' norms are far apart.
        return loop, [gradtap.guard(loop.grads.select(pattern)) for pattern in ("2.*", "0.*", "0.*")]

    loop, guards = guarded()
    loop.grads.before_step(lambda _: loop.optimizer.param_groups[0].update(lr=0))
    loop.train(60)
    assert [guard.skipped for guard in guards] == [[]] * 3
    resumed, again = guarded()
    resumed.optimizer.load_state_dict(loop.optimizer.state_dict())
    resumed.train()
    assert [guard._history.applied[:-1] for guard in again] == [guard._history.applied for guard in guards]


@pytest.mark.parametrize("history", HISTORIES)
@on_ranks(0)
def test_a_history_of_each_format_and_bad_arguments(history):
    loop = Loop()
    guard, state = gradtap.guard(loop.grads, window=2), copy.deepcopy(loop.optimizer.state_dict())
    state["param_groups"][0]["gradtap_guard"] = history
    loop.optimizer.load_state_dict(state)
    loop.train()
    assert guard.skipped == [0]
    for options in ({"sigma": 0}, {"sigma": "6"}, {"window": 1}, {"window": 2.5}):
        with pytest.raises(ValueError, match=next(iter(options))):
            gradtap.guard(loop.grads, **options)


@pytest.mark.parametrize("name", ["fsdp2", "zero2-offload", "zero3-fp16"])
def test_the_history_survives_the_engines_checkpoint(name, tmp_path):
    setup = dataclasses.replace(SETUPS[name], ranks=2)

    def first():
        run = Run(setup, accumulation=1, unused=False)
        gradtap.guard(run.grads, window=3, sigma=50)
        for _ in range(3):
            run.step(check=False)
        run.job.save(tmp_path)

    def second():
        run = Run(setup, accumulation=1, unused=False)
        run.grads.before_step(lambda grads: grads.scale_(100.0))
        guard = gradtap.guard(run.grads, window=3, sigma=50)
        run.job.load(tmp_path)
        before = run.grads.weights.gather()
        run.step(check=False)
        assert all(torch.equal(before[name], weight) for name, weight in run.grads.weights.gather().items())
        return guard.skipped

    run_on_ranks(first, 2)
    assert run_on_ranks(second, 2) == [[3], [3]]


@on_ranks(0)
def test_a_compiled_optimizer_is_compiled_once():
    loop, graphs, saved = Loop(), [], []
    gradtap.guard(loop.grads)
    loop.grads.after_step(lambda _: saved.append(loop.optimizer.state_dict()["param_groups"][0]["gradtap_guard"]))
    step = torch.compile(lambda: loop.optimizer.step(), backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for _ in range(4):
        loop.model(torch.randn(32, 4)).square().mean().backward()
        step()
        loop.optimizer.zero_grad()
    histories = [history for text in saved for history in json.loads(text)["guards"].values()]
    assert len(graphs) == 1 and [len(history["applied"]) for history in histories] == [1, 2, 3, 4]


@on_ranks(0)
def test_a_checkpoint_from_the_middle_of_a_step_has_the_history():
    class Preempted(torch.optim.SGD):
        def step(self):
            saved.append(self.state_dict()["param_groups"][0]["gradtap_guard"])

    saved, optimizer = [], Preempted((model := torch.nn.Linear(4, 1)).parameters())
    gradtap.guard(gradtap.attach(model, optimizer))
    for _ in range(2):
        model(torch.ones(4)).backward()
        optimizer.step()
    assert [len(one["applied"]) for text in saved for one in json.loads(text)["guards"].values()] == [1, 2]


@on_ranks(0)
def test_an_optimizer_that_needs_every_gradient_sits_a_skipped_step_out():
    class Strict(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter -= self.param_groups[0]["lr"] * parameter.grad

    optimizer = Strict((model := torch.nn.Linear(1, 1, bias=False)).parameters(), {"lr": 1.0})
    guard, start = gradtap.guard(grads := gradtap.attach(model, optimizer)), model.weight.item()
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with told():
        for value in 1.0, torch.nan, 1.0:
            model(torch.tensor([value])).backward()
            optimizer.step(), schedule.step(), optimizer.zero_grad()
    assert (list(guard.skipped), grads.step, model.weight.item()) == ([1], 3, pytest.approx(start - 1.25))


@on_ranks(0)
def test_a_nan_does_not_stay_in_the_running_statistics():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    guard = gradtap.guard(gradtap.attach(model, optimizer := torch.optim.SGD(model.parameters(), 0.01)))
    with told():
        for step in range(4):
            before = model[1].running_mean.clone(), model[1].running_var.clone()
            (model(torch.randn(8, 4) * (torch.nan if step in (0, 3) else 1)) ** 3).mean().backward()
            writes = model[1].running_mean._version  # Another network's graph may hold it.
            optimizer.step()
            optimizer.zero_grad()
            assert model[1].running_mean._version == writes
            assert all(map(torch.equal, before, (model[1].running_mean, model[1].running_var))) == (step in (0, 3))
    assert guard.skipped == [0, 3]


@on_ranks(0)
def test_running_statistics_go_back_to_a_checkpoint_that_was_loaded_since():
    def net():
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.BatchNorm1d(4))

    (trained := net())(torch.randn(8, 4) + 5)
    plain = set(vars((model := net())[1]))
    guard = gradtap.guard(grads := gradtap.attach(model, optimizer := torch.optim.SGD(model.parameters(), 0.01)))
    model.load_state_dict(trained.state_dict())
    with told():
        model(torch.full((8, 4), torch.nan)).sum().backward()
        model.load_state_dict(model.state_dict())  # as SAM puts the weights back
        optimizer.step()
    for name in "1.running_mean", "1.running_var", "2.running_mean", "2.running_var":
        assert torch.equal(model.get_buffer(name), trained.get_buffer(name))
    assert b"gradtap" not in pickle.dumps(model) and guard.skipped == [0]
    second = gradtap.guard(grads.select("0.*"))
    guard.remove(), second.remove()
    assert set(vars(model[1])) == plain
    gradtap.guard(grads), grads.detach()
    assert set(vars(model[1])) == plain


@on_ranks(0)
def test_a_nan_from_another_networks_turn_does_not_stay_in_the_running_statistics():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), norm := torch.nn.BatchNorm1d(4))
    guard = gradtap.guard(gradtap.attach(model, optimizer := torch.optim.SGD(model.parameters(), 0.01)))
    for step in range(3):
        before = norm.running_var.clone()
        model(torch.randn(8, 4) * (torch.nan if step == 1 else 1))
        (model(torch.randn(8, 4)) ** 3).mean().backward()
        optimizer.step(), optimizer.zero_grad()
        assert torch.equal(norm.running_var, before) == (step == 1) and guard.skipped == []


@on_ranks(0)
def test_a_pickle_of_a_guarded_graph_is_plain():
    model = torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)))
    gradtap.guard(gradtap.attach(model, torch.optim.SGD(model.parameters(), 0.01)))
    assert b"gradtap" not in (saved := pickle.dumps(model))
    assert torch.equal(pickle.loads(saved)(x := torch.randn(8, 4)), model(x))
