"""What only a GPU shows: a host that runs ahead of the device, streams, captured graphs and very large tensors."""

import math
import threading

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, get_total_norm

import gradtap
from gradtap.kernels import fused
from tests.harness.ranks import on_ranks
from tests.harness.waits import synchronizations
from tests.monitor.common import strict_lines, told

SPIKE = 12


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 512), nn.LayerNorm(512), nn.GELU(), nn.Linear(512, 8)).cuda()


def batch_of(step):
    return torch.linspace(0, 1, 32 * 64, device="cuda").view(32, 64).sin() * (1 + step / 100)


def loss_of(model, batch, factor=1.0):
    return (model(batch).float() - 1).square().mean() * factor


def true_norm(model, batch, factor=1.0):
    twin = make_model()
    twin.load_state_dict(model.state_dict())
    return float(get_total_norm(torch.autograd.grad(loss_of(twin, batch, factor), list(twin.parameters()))))


def logged_norms(directory):
    return [line["norm"] for line in strict_lines(directory)[1:]]


def keep_device_busy():
    """Returns an event that is reached after some seconds, or as soon as the host has waited for the device."""
    torch.cuda._sleep(10**10)
    return torch.cuda.current_stream().record_event()


@pytest.mark.parametrize("triton", "10")
@pytest.mark.parametrize("wrap", [nn.Sequential, DistributedDataParallel, fully_shard])
@on_ranks(1)
def test_a_watch_in_the_background_never_waits_for_the_device(tmp_path, monkeypatch, wrap, triton):
    monkeypatch.setenv(fused.SWITCH, triton)
    model, scaler, norms = wrap(make_model()), torch.amp.GradScaler(init_scale=8.0, enabled=wrap is not fully_shard), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    grads = gradtap.attach(model, optimizer, scaler=scaler)
    options = {"histograms": True, "ratios": True, "updates": True, "noise": 32, "activations": True}
    watch = gradtap.watch(grads, tmp_path, background=True, **options)

    def train(steps):
        for step in range(steps):
            for _ in range(2):
                scaler.scale(loss := loss_of(model, batch_of(step))).backward()
            watch.log(own=loss)
            scaler.unscale_(optimizer)
            norms.append(clip_grad_norm_(model.parameters(), 0.01))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    with told() as warned:
        for _ in range(2):  # CUDA itself waits when it first loads a kernel.
            train(3)
            for thread in threading.enumerate():
                if "Triton" in thread.name:
                    thread.join()
        reached = keep_device_busy()
        train(2)
        has_waited = reached.query()
        watch.remove()
    assert not has_waited and warned == []
    assert logged_norms(tmp_path) == pytest.approx(list(map(float, norms)), rel=1e-5)


@on_ranks(0)
def test_an_audited_step_waits_for_the_device_once():
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    audit = gradtap.audit(gradtap.attach(model, optimizer))
    for step in range(3):
        with synchronizations() as found:
            loss_of(model, batch_of(step)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert len(found) == 1 and audit.steps == 3, found


@pytest.mark.parametrize("background", [False, True])
@on_ranks(0)
def test_a_gradient_from_a_side_stream_is_read_once_it_is_there(tmp_path, background):
    model, side = make_model(), torch.cuda.Stream()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    expected = [true_norm(model, batch_of(step)) for step in range(4)]
    grads = gradtap.attach(model, optimizer)
    watch, audit = gradtap.watch(grads, tmp_path, background=background, activations=True), gradtap.audit(grads)
    for step in range(4):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**8)
            loss_of(model, batch_of(step)).backward()
        torch.cuda.current_stream().wait_stream(side)
        optimizer.step()
        optimizer.zero_grad()
    watch.remove()
    assert logged_norms(tmp_path) == pytest.approx(expected, rel=1e-5) and audit.findings == []


class Split(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x.to(self[0].weight.device)).to(self[1].weight.device)).cuda()


@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")], ids="-".join)
@pytest.mark.parametrize("background", [False, True])
@on_ranks(0)
def test_a_model_with_a_layer_on_the_host(tmp_path, devices, background):
    model, norms = Split(*(nn.Linear(64, 64, device=device) for device in devices)), []
    optimizer = torch.optim.AdamW(model.parameters())
    options = {"histograms": True, "updates": True, "activations": True, "background": background}
    with told() as warned:
        watch = gradtap.watch(gradtap.attach(model, optimizer), tmp_path, **options)
        for step in range(3):
            loss_of(model, batch_of(step)).backward()
            norms.append(float(clip_grad_norm_(model.parameters(), 0.01)))
            optimizer.step()
            optimizer.zero_grad()
        watch.remove()
    assert logged_norms(tmp_path) == pytest.approx(norms, rel=1e-5) and warned == []


def warm_up(step):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)


@pytest.mark.parametrize("is_scaled", [False, True])
@on_ranks(0)
def test_a_replayed_spike_is_logged_and_skipped_and_the_model_learns_on(tmp_path, is_scaled):
    model, scaler = make_model(), torch.amp.GradScaler(init_scale=8.0, enabled=is_scaled)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    grads = gradtap.attach(model, optimizer, scaler=scaler)
    watches = [gradtap.watch(grads, tmp_path / str(way), background=way, activations=True) for way in (False, True)]
    guard, audit = gradtap.guard(grads), gradtap.audit(grads)
    batch, factor, norms, unmoved = batch_of(0), torch.ones((), device="cuda"), [], []

    def backward():
        optimizer.zero_grad()
        scaler.scale(loss_of(model, batch, factor)).backward()

    def step(backward=backward):
        norms.append(true_norm(model, batch, factor))
        before = model[0].bias.clone()
        backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 0.01)
        scaler.step(optimizer)
        scaler.update()
        unmoved.extend([len(norms) - 1] * torch.equal(before, model[0].bias))

    warm_up(step)
    optimizer.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        backward()
    while len(norms) < SPIKE + 3:
        factor.fill_(1000 if len(norms) == SPIKE else 1)
        step(graph.replay)
    assert guard.skipped == unmoved == [SPIKE] and audit.findings == []
    for watch, name in zip(watches, ("False", "True"), strict=True):
        watch.remove()
        assert logged_norms(tmp_path / name) == pytest.approx(norms, rel=1e-4)


@on_ranks(0)
def test_a_captured_step_trains_as_it_does_alone_and_is_warned_of(tmp_path):
    def train(is_watched):
        model, batch = make_model(), batch_of(0)
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, capturable=True)
        if is_watched:
            gradtap.watch(gradtap.attach(model, optimizer), tmp_path, background=True, updates=True, activations=True)

        def step():
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()

        warm_up(step)
        optimizer.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        for _ in range(5):
            graph.replay()
        return nn.utils.parameters_to_vector(model.parameters())

    with told() as warned:
        assert torch.equal(train(True), train(False))
    assert len(warned) == 1 and "step outside the graph" in warned[0], warned


GRAPHED = {
    "make_graphed_callables": lambda model: torch.cuda.make_graphed_callables(model, (batch_of(0),)),
    "reduce-overhead": lambda model: torch.compile(model, mode="reduce-overhead"),
}


@pytest.mark.parametrize("way", GRAPHED)
@on_ranks(0)
def test_a_model_that_torch_has_graphed_is_watched_and_audited(tmp_path, way):
    model, norms, sizes = make_model(), [], []
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    grads = gradtap.attach(model, optimizer)
    watch = gradtap.watch(grads, tmp_path, background=True, activations=True)
    with told() as warned:
        audit, graphed = gradtap.audit(grads), GRAPHED[way](model)
        for step in range(6):
            norms.append(true_norm(model, batch_of(step)))
            sizes.append(float(model[0].forward(batch_of(step)).detach().square().mean().sqrt()))
            loss_of(graphed, batch_of(step)).backward()
            optimizer.step()
            optimizer.zero_grad()
        watch.remove()
    assert logged_norms(tmp_path) == pytest.approx(norms, rel=1e-4) and audit.findings == []
    if way == "reduce-overhead":
        found = [line["activations"]["0"]["rms"] for line in strict_lines(tmp_path)[1:]]
        assert found == pytest.approx(sizes, rel=1e-4) and warned == []
        assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots
    else:
        assert len(warned) == 1 and "the activations" in warned[0], warned


@pytest.mark.parametrize("triton", "10")
@on_ranks(0)
def test_a_gradient_of_more_values_than_32_bits_count(monkeypatch, triton):
    monkeypatch.setenv(fused.SWITCH, triton)
    size = 2**31 + 1001
    model = nn.ParameterDict({"large": torch.zeros(size, dtype=torch.bfloat16, device="cuda")})
    grads, weights = gradtap.attach(model), torch.full_like(model["large"], 0.5)
    weights[-3:] = torch.tensor([0.0, -4096.0, 8192.0])
    model["large"].backward(weights)
    norm, stat = math.sqrt((size - 3) / 4 + 4096**2 + 8192**2), grads.stats()["large"]
    assert (grads.norm(), stat.norm) == pytest.approx((norm, norm), rel=1e-6)
    assert (stat.min, stat.max, stat.zeros) == (-4096, 8192, 1)
    histogram = grads.histograms()["large"]
    assert (sum(histogram.negative), histogram.zeros, sum(histogram.positive)) == (1, 1, size - 2)
    assert float(grads.sketch(4096).norm()) == pytest.approx(norm, rel=0.1)
