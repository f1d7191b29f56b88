"""Steps of several optimizers, of wrappers and of subclasses; and a model with no optimizer."""

import copy
import gc
import json
import weakref

import pytest
import torch
from safetensors import safe_open
from torch import nn

import gradtap
from tests.harness.ranks import on_ranks

pytestmark = pytest.mark.quick


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def loss_of(model, step):
    return model(torch.arange(3.0) + step).square().sum()


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters()}


def same(left, right):
    return list(left) == list(right) and all(torch.equal(left[name], right[name]) for name in left)


def pair(model):
    """Nesterov's foreach path writes into the gradient as it steps."""
    matrices, vectors = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
    return [torch.optim.SGD(matrices, 0.01, 0.9, nesterov=True, foreach=True), torch.optim.AdamW(vectors)]


class Container:
    def __init__(self, optimizers):
        self.optimizers = optimizers

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


class Lookahead(torch.optim.Optimizer):
    """Like most in the wild, it never calls `Optimizer.__init__`."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.count = inner, inner.param_groups, 0
        self.slow = {p: p.detach().clone() for group in self.param_groups for p in group["params"]}

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for p, slow in self.slow.items() if self.count % 2 == 0 else ():
            p.copy_(slow.lerp_(p, 0.5))


class Decaying(torch.optim.Adam):
    @torch.no_grad()
    def step(self):
        super().step()
        for p in self.param_groups[0]["params"]:
            p.mul_(0.9)


class Sam(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = torch.optim.Adam(self.param_groups)

    def step(self, closure):
        parameters = self.param_groups[0]["params"]
        ascents = [0.05 * p.grad for p in parameters]
        for p, ascent in zip(parameters, ascents, strict=True):
            p.data += ascent
            p.grad = None
        closure()
        for p, ascent in zip(parameters, ascents, strict=True):
            p.data -= ascent
        self.base.step()


def subclass(model):
    torch.optim.Adam(model.parameters())  # From now on, torch runs the hooks around the parent's `step` as well.
    return [Decaying(model.parameters())]


KINDS = {
    "pair": pair,
    "container": lambda model: [Container(pair(model))],
    "lookahead": lambda model: [Lookahead(torch.optim.Adam(model.parameters()))],
    "subclass": subclass,
}


@on_ranks(0)
def test_hooks_keep_and_skipping_cover_the_whole_step():
    for kind, make in KINDS.items():
        for scaler in torch.amp.GradScaler("cpu", enabled=False), torch.amp.GradScaler("cpu"):
            if kind != "container" or not scaler.is_enabled():  # a scaler needs `param_groups`
                check_whole_step(make, scaler)


def check_whole_step(make, scaler):
    model, plain, events = network(), network(), []
    optimizers, plain_optimizers = make(model), make(plain)
    grads = gradtap.attach(model, optimizers if len(optimizers) > 1 else optimizers[0], scaler=scaler, keep=True)
    grads.before_step(lambda g: events.append(("before", g.step, g.gather(), g.weights.gather())))
    grads.before_step(lambda g: g.skip_step() if g.step == 2 else None)
    grads.after_step(lambda g: events.append(("after", g.step, g.gather(), g.weights.gather())))
    for step in range(5):
        loss_of(plain, step).backward()
        true, before = gradients(plain), copy.deepcopy(plain.state_dict())
        for optimizer in plain_optimizers if step != 2 else ():
            optimizer.step()
        plain.zero_grad()

        scaler.scale(loss_of(model, step)).backward()
        for optimizer in optimizers[:: -1 if step % 2 else 1]:
            scaler.step(optimizer)
        scaler.update()
        model.zero_grad()

        assert [event[:2] for event in events] == [("before", step), ("after", step + 1)]
        assert same(events[0][2], true) and same(events[1][2], true) and same(grads.gather(), true)
        assert same(events[0][3], before) and same(events[1][3], plain.state_dict())
        events.clear()


@on_ranks(0)
def test_sam_steps_once_on_its_second_gradient():
    model, plain, seen = network(), network(), []
    optimizer, plain_optimizer = Sam(model.parameters()), Sam(plain.parameters())
    grads = gradtap.attach(model, optimizer)
    grads.before_step(lambda g: seen.append(g.gather()))
    for step in range(3):
        for net, sam in (model, optimizer), (plain, plain_optimizer):
            net.zero_grad()
            loss_of(net, step).backward()
            sam.step(lambda net=net, step=step: loss_of(net, step).backward())
        assert len(seen) == grads.step == step + 1
        assert same(seen[-1], gradients(plain)) and same(model.state_dict(), plain.state_dict())


@on_ranks(0)
def test_between_two_optimizers_and_when_one_sits_a_step_out():
    model, events = network(), []
    first, second = pair(model)
    grads = gradtap.attach(model, [first, second])
    grads.before_step(lambda g: events.append(("before", g.step)))
    grads.after_step(lambda g: events.append(("after", g.step)))
    loss_of(model, 0).backward()
    first.step()
    with pytest.raises(gradtap.PhaseError, match="already stepped"):
        grads.norm()
    model.zero_grad()
    loss_of(model, 1).backward()
    assert same(grads.gather(), gradients(model))
    second.step()
    first.step()
    assert events == [("before", 0), ("after", 1), ("before", 1), ("after", 2)]


@on_ranks(0)
def test_a_model_without_an_optimizer(tmp_path):
    model, norms = network(), []
    gradtap.attach(model).after_backward(lambda g: norms.append(g.norm()))
    gc.collect()  # The model alone keeps the attachment alive.
    grads = gradtap.attach(model)
    with pytest.raises(gradtap.PhaseError, match="no backward yet"):
        grads.norm()
    for step in range(2):
        loss_of(model, step).backward()
        assert same(grads.gather(), gradients(model))
    assert len(norms) == 2 and norms[-1] == grads.norm()
    true = gradients(model)
    grads.scale_(2.0)
    assert same(gradients(model), {name: 2 * value for name, value in true.items()})
    model.zero_grad()
    with pytest.raises(gradtap.PhaseError, match="cleared"):
        grads.norm()
    for refused in grads.skip_step, lambda: grads.before_step(print), lambda: gradtap.watch(grads, tmp_path):
        with pytest.raises(ValueError, match=r"attach\(model, optimizer\)"):
            refused()
    freed = weakref.ref(model)
    model = grads = refused = None
    gc.collect()
    assert freed() is None


@on_ranks(0)
def test_a_snapshot_knows_its_own_names_and_origin(tmp_path):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    grads = gradtap.attach(model, optimizer)
    loss_of(model, 0).backward()
    true, snapshot = gradients(model), grads.snapshot()
    optimizer.step()
    model[0].weight.requires_grad_(False)
    assert "0.weight" not in grads and same(snapshot.gather(), true)
    snapshot.save(tmp_path / "first.safetensors")
    with safe_open(tmp_path / "first.safetensors", "pt") as file:
        assert json.loads(file.metadata()["gradtap"])["step"] == 0 and grads.step == 1


@on_ranks(0)
def test_skipping_a_step_on_gradients_that_were_assigned():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    grads = gradtap.attach(model, optimizer)
    for step in range(3):
        before = copy.deepcopy(model.state_dict())
        for p, value in zip(
            model.parameters(), torch.autograd.grad(loss_of(model, step), model.parameters()), strict=True
        ):
            p.grad = value
        if step != 1:
            grads.skip_step()
        optimizer.step()
        assert same(model.state_dict(), before) == (step != 1)


@on_ranks(0)
def test_a_wrapper_that_saves_its_attributes():
    class Warming(Container):
        def state_dict(self):
            return {key: value for key, value in vars(self).items() if key != "optimizers"}

    model = network()
    (optimizer := Warming(pair(model))).rate = 0.5
    gradtap.attach(model, optimizer)
    assert optimizer.state_dict() == {"rate": 0.5}
