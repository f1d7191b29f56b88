"""What CUDA graphs and compiled autograd do to a loop, as far as a CPU shows it: a backward that runs no hook."""

import contextlib
import json

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad, clip_grad_norm_, clip_grad_value_

import gradtap
from gallery.common import Decoder, batches
from gallery.common import loss_of as language_loss
from gradtap import cuda
from tests.api.test_seeing_backward import compiled_autograd
from tests.cli.forked import checked, kinds
from tests.harness.ranks import on_ranks
from tests.harness.waits import waits
from tests.monitor.common import strict_lines, tiny_model, told

pytestmark = pytest.mark.filterwarnings("ignore::gradtap.GradtapWarning")

SPIKE = 12


class Graph:
    """As a captured backward does, it writes into the tensors that were in `.grad` at the capture, and tells nobody."""

    def __init__(self, model, scaler):
        self.model, self.twin, self.scaler = model, tiny_model(), scaler
        scaler.scale(loss_of(model, 0)).backward()
        self.targets = [parameter.grad.data for parameter in model.parameters()]

    def replay(self, step):
        self.twin.load_state_dict(self.model.state_dict())
        gradients = torch.autograd.grad(loss_of(self.twin, step), list(self.twin.parameters()))
        for target, gradient in zip(self.targets, gradients, strict=True):
            target.copy_(gradient * self.scaler.get_scale())
        return float(nn.utils.get_total_norm(gradients))


def loss_of(model, step):
    return (model(torch.linspace(0, 1, 8).view(2, 4)) - 1).square().mean() * (1000 if step == SPIKE else 1)


def set_up(is_scaled=False):
    model, scaler = tiny_model(), torch.amp.GradScaler("cpu", init_scale=8.0, enabled=is_scaled)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    return model, optimizer, scaler, gradtap.attach(model, optimizer, scaler=scaler)


def weights_of(model):
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("clip", [clip_grad_norm_, clip_grad_value_])
@on_ranks(0)
def test_a_replayed_spike_is_logged_and_skipped_and_the_model_learns_on(tmp_path, clip, is_scaled):
    model, optimizer, scaler, grads = set_up(is_scaled)
    handles = [gradtap.watch(grads, tmp_path / str(background), background=background) for background in (False, True)]
    guard, graph, norms, moved = gradtap.guard(grads), Graph(model, scaler), [], []
    grads.skip_step()  # A capture computes nothing.
    for step in range(SPIKE + 3):
        norms.append(graph.replay(step) if step else 0)
        before = weights_of(model)
        scaler.unscale_(optimizer)
        clip(model.parameters(), 0.01)
        scaler.step(optimizer)
        scaler.update()
        moved.append(weights_of(model) != before)
    assert guard.skipped == [SPIKE] and [step for step, did in enumerate(moved) if not did] == [0, SPIKE]
    for handle, name in zip(handles, ("False", "True"), strict=True):
        handle.remove()
        assert [line["norm"] for line in strict_lines(tmp_path / name)[2:]] == pytest.approx(norms[1:], rel=1e-5)


@on_ranks(0)
def test_under_compiled_autograd_the_norm_is_that_before_clipping(tmp_path):
    (model, optimizer, _, grads), norms = set_up(), []
    inner, graphing = clip_grad.clip_grad_value_.__closure__[0].cell_contents, torch.cuda.make_graphed_callables
    gradtap.watch(grads, tmp_path)
    for step in (0, SPIKE, 0):
        with compiled_autograd():
            loss_of(model, step).backward()
        norms.append(float(clip_grad_norm_(model.parameters(), 0.01)))
        optimizer.step()
        optimizer.zero_grad()
    grads.detach()
    assert [line["norm"] for line in strict_lines(tmp_path)[1:]] == pytest.approx(norms, rel=1e-5)
    assert clip_grad.clip_grad_value_.__closure__[0].cell_contents is inner
    assert torch.cuda.make_graphed_callables is torch.cuda.graphs.make_graphed_callables is graphing


@pytest.mark.parametrize("autograd", [contextlib.nullcontext, compiled_autograd], ids=["eager", "compiled"])
@on_ranks(0)
def test_a_compiled_clipping_is_looked_behind_or_else_told(autograd, tmp_path):
    (model, optimizer, _, grads), norms = set_up(), []
    gradtap.watch(grads, tmp_path)
    clip = torch.compile(lambda: clip_grad_norm_(list(model.parameters()), 0.01), backend="eager", fullgraph=True)
    for step in (0, SPIKE, 0):
        with autograd():
            loss_of(model, step).backward()
        norms.append(float(clip()))
        optimizer.step()
        optimizer.zero_grad()
    if autograd is compiled_autograd:
        assert [line["clip"] for line in strict_lines(tmp_path)[1:]] == ["NaN"] * 3
    else:
        assert [line["norm"] for line in strict_lines(tmp_path)[1:]] == pytest.approx(norms, rel=1e-5)


@on_ranks(0)
def test_torchs_clipping_works_as_ever_while_it_is_observed(tmp_path):
    model, _, _, grads = set_up()
    gradtap.watch(grads, tmp_path)
    loss_of(model, 0).backward()
    compiled = torch.compile(lambda: clip_grad_norm_(list(model.parameters()), 0.5), backend="eager", fullgraph=True)
    assert compiled() > 0.5 and grads.norm() == pytest.approx(0.5, rel=1e-4)
    clip_grad_value_(parameters=(spent := model.parameters()), clip_value=1e-3)
    assert max(grads.norms(torch.inf).values()) == pytest.approx(1e-3)
    with pytest.warns(UserWarning, match="empty generator"):
        clip_grad_norm_(spent, 1.0)


@on_ranks(0)
def test_make_graphed_callables_meets_no_hook_and_the_watch_goes_on(tmp_path):
    model, optimizer, _, grads = set_up()
    gradtap.watch(grads, tmp_path, activations=True)
    with pytest.raises(AssertionError, match="only Tensors"):  # Torch looks at the arguments after the hooks.
        torch.cuda.make_graphed_callables((model, model[0]), (("text",), ("text",)))
    loss_of(model, 0).backward()
    optimizer.step()
    assert list(strict_lines(tmp_path)[1]["activations"]) == ["0", "2"]


@contextlib.contextmanager
def capturing():
    with pytest.MonkeyPatch.context() as patch, waits() as found:
        patch.setattr(cuda, "is_capturing", lambda: True)
        yield
    assert found == set()


@pytest.mark.parametrize("captured", [0, 1, 3])
def test_check_looks_at_nothing_during_a_capture(captured):
    def script():
        model = Decoder()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, batch in enumerate(batches()):
            if step == captured:  # As make_graphed_callables warms up, with a forward that no backward ends.
                torch.autograd.grad(language_loss(model, batch), list(model.parameters()))
                with capturing():
                    language_loss(model, batch).backward()
                optimizer.zero_grad()
            language_loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    result = checked(script, 0)
    assert kinds(result) == [] and result.trial.steps == 3, result


@on_ranks(0)
def test_no_hook_does_anything_during_a_capture(tmp_path):
    (model, optimizer, scaler, grads), called = set_up(True), []
    gradtap.watch(grads, tmp_path, noise=2)
    gradtap.audit(grads)
    grads.after_backward(called.append)
    grads.before_step(called.append)
    for _ in range(2):  # the warm-up
        scaler.scale(loss_of(model, 0)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    logged = (tmp_path / "gradients.jsonl").read_text()
    with capturing(), told() as texts:
        for _ in range(2):
            scaler.scale(loss_of(model, 0)).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert (len(called), grads.step, (tmp_path / "gradients.jsonl").read_text()) == (4, 2, logged)
    assert "step outside the graph" in texts[0] and json.loads(logged.splitlines()[-1])["step"] == 1
