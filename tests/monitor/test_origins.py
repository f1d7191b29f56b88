"""The loss, the user's figures, activations, and the way from a NaN or a spike to its module and its sample."""

import copy
import json
import math
import pickle
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import gradtap
from tests.harness.ranks import on_ranks, run_on_ranks
from tests.monitor.common import Loop, read_log, strict_lines, told

SAMPLES = Path(__file__).parents[1] / "samples"


class Layer(nn.Linear):
    def forward(self, x, under_root):
        y = super().forward(x)
        return y.tanh() + (y * 0 + under_root).sqrt()


class Net(nn.Module):
    def __init__(self, call=lambda layer, *inputs: layer(*inputs)):
        super().__init__()
        torch.manual_seed(0)
        self.call, self.layers = call, nn.ModuleList(Layer(8, 8) for _ in range(3))

    def forward(self, x, roots):
        for layer, under_root in zip(self.layers, roots.unbind(1), strict=True):
            x = self.call(layer, x, under_root[:, None])
        return x


def batch(step, rank, micro):
    generator = torch.Generator().manual_seed(100 * step + 10 * rank + micro)
    return {"x": torch.randn(6, 8, generator=generator).requires_grad_(), "roots": torch.ones(6, 3)}


def train(folder, steps, spoil=lambda *_: None, model=None, wrap=lambda model: model, **options):
    """Two micro-batches a step. Returns the warnings."""
    model, rank = wrap(model or Net()), dist.get_rank() if dist.is_initialized() else 0
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    with told() as texts:
        watch = gradtap.watch(grads := gradtap.attach(model, optimizer), folder, **{"activations": True, **options})
        for step in range(steps):
            for micro in range(2):
                given = batch(step, rank, micro)
                given["x"].requires_grad_(False)
                spoil((step, rank, micro), given, optimizer)
                (model(given["x"].requires_grad_(), roots=given["roots"]).square().mean() / 2).backward()
            if not math.isfinite(grads.norm()):
                grads.skip_step()
            optimizer.step()
            optimizer.zero_grad()
        watch.remove()
    return texts


def sharded(model):
    for unit in (*model.layers, model):
        fully_shard(unit)
    return model


def saved_inputs(path):
    with safe_open(path, "pt") as file:
        return {key: file.get_tensor(key) for key in file.keys()}, json.loads(file.metadata()["gradtap"])  # noqa: SIM118


@pytest.mark.parametrize(
    ("value", "kind", "direction", "wrap", "background"),
    [
        (-1.0, "nonfinite", "forward", DistributedDataParallel, False),
        (0.0, "nonfinite", "backward", sharded, True),
        (1e4, "spike", "forward", DistributedDataParallel, True),
        (1e4, "spike", "forward", sharded, False),
    ],
)
def test_the_origin_has_the_module_the_pass_and_the_sample(value, kind, direction, wrap, background, tmp_path):
    def spoil(where, given, _):
        if where == (14, 1, 1):
            given["roots"][4, 2 if kind == "spike" else 1] = value

    texts, others = run_on_ranks(lambda: train(tmp_path, 15, spoil, wrap=wrap, background=background), 2)
    *before, line = strict_lines(tmp_path)[1:]
    module, name = f"layers.{2 if kind == 'spike' else 1}", "inputs-000014.safetensors"
    assert line["origin"] == {
        "module": module,
        "pass": direction,
        "rank": 1,
        "micro_batch": 1,
        "sample": 4,
        "inputs": name,
    }
    assert not any("origin" in one for one in before) and not others
    (text,) = texts
    assert module in text and "sample 4" in text and text.rstrip(".").endswith("gradtap check --from 14 -- COMMAND"), (
        text
    )
    tensors, facts = saved_inputs(tmp_path / name)
    assert facts == {"format_version": 1, "kind": "inputs", "step": 14, "rank": 1, "micro_batch": 1}
    assert torch.equal(tensors["x"], batch(14, 1, 1)["x"]) and value in tensors["roots"][4]


def test_version_1_of_the_inputs_stays_readable():
    tensors, facts = saved_inputs(SAMPLES / "inputs-v1.safetensors")
    assert facts == {"format_version": 1, "kind": "inputs", "step": 1, "rank": 0, "micro_batch": 1}
    assert tensors["x"].shape == (6, 8) and tensors["roots"][4].tolist() == [1, -1, 1]


@on_ranks(2)
def test_a_second_job_leaves_the_inputs_of_the_first(tmp_path):
    for value in -1.0, -2.0:

        def spoil(where, given, _, value=value):
            where == (1, 1, 0) and given["roots"].fill_(value)

        train(tmp_path, 3, spoil, wrap=DistributedDataParallel, background=True)
        dist.barrier()
    names = [line["origin"]["inputs"] for line in strict_lines(tmp_path) if "origin" in line]
    assert [float(saved_inputs(tmp_path / name)[0]["roots"].mean()) for name in names] == [-1, -2]


@on_ranks(0)
def test_the_inputs_are_saved_eight_times_at_most(tmp_path):
    train(tmp_path, 24, lambda where, given, _: where[0] % 2 and given["roots"].neg_(), activations=False)
    assert sorted(path.name for path in tmp_path.glob("inputs-*")) == [
        f"inputs-{step:06d}.safetensors" for step in range(1, 17, 2)
    ]
    assert sum("origin" in line for line in strict_lines(tmp_path)) == 12


@on_ranks(0)
def test_a_state_that_spoils_a_weight_is_named(tmp_path):
    def spoil(where, _, optimizer):
        if where == (1, 0, 0):
            optimizer.state[model.layers[1].bias]["exp_avg_sq"][2] = torch.nan

    (text,) = train(tmp_path, 3, spoil, model := Net())
    origin = strict_lines(tmp_path)[-1]["origin"]
    assert (origin["weight"], origin["state"]) == ("layers.1.bias", "exp_avg_sq") and "exp_avg_sq" in text


def compile_layers(model):
    for layer in model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    return model


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"model": Net(lambda *call: checkpoint(*call, use_reentrant=False))},
        lambda: {"model": Net(lambda *call: checkpoint(*call, use_reentrant=True))},
        lambda: {"wrap": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True)},
        lambda: {"wrap": compile_layers},
    ],
    ids=["checkpointing", "reentrant", "one graph", "a graph for each layer"],
)
def test_activations_are_those_of_a_plain_run(options, tmp_path):
    def body():
        train(tmp_path / "plain", 2), train(tmp_path / "other", 2, **options())

    run_on_ranks(body, 0)
    for plain, other in zip(*(read_log(tmp_path / name).records for name in ("plain", "other")), strict=True):
        assert list(other.activations) == ["layers.0", "layers.1", "layers.2"]
        assert other.loss == pytest.approx(plain.loss)
        for name, figures in plain.activations.items():
            assert other.activations[name] == pytest.approx(figures, rel=1e-4)


@on_ranks(0)
def test_a_tensor_that_no_module_holds_has_no_activations_to_miss(tmp_path):
    optimizer = torch.optim.SGD([temperature := nn.Parameter(torch.ones(1))], 0.1)
    gradtap.watch(gradtap.attach({}, optimizer), tmp_path, activations=True)
    with told() as texts:
        for _ in range(4):
            temperature.square().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert texts == [] and len(read_log(tmp_path).records) == 4


@on_ranks(0)
def test_a_graph_that_was_compiled_before_the_watch_is_told_of(tmp_path):
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    (loss_of_batch := torch.compile(lambda x: model(x).mean(), backend="aot_eager"))(torch.ones(2, 4))
    gradtap.watch(gradtap.attach(model, optimizer), tmp_path, activations=True)
    with pytest.warns(gradtap.GradtapWarning, match="leaves the activations out of step 1.*compiled before") as told:
        for _ in range(4):
            loss_of_batch(torch.ones(2, 4)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert len(told) == 1 and len(read_log(tmp_path).records) == 4


@on_ranks(0)
def test_only_the_models_own_backwards_count_and_an_unfrozen_layer_is_added(tmp_path):
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
    optimizer, expected = torch.optim.SGD(model.parameters(), 0.1), []
    model[0].requires_grad_(False)
    watch = gradtap.watch(gradtap.attach(model, optimizer), tmp_path, activations=True)
    for step in range(4):
        model[0].requires_grad_(step > 0)
        x = torch.randn(8, 4, requires_grad=True)
        (attack,) = torch.autograd.grad(100 * model(x).sum(), x)
        (loss := (output := model(x.detach() + 0.1 * attack.sign())).square().mean()).backward()
        expected.append((loss.item(), (2 * output / 8).square().mean().sqrt().item()))
        optimizer.step()
        optimizer.zero_grad()
    watch.remove()
    lines = strict_lines(tmp_path)[1:]
    for line, figures in zip(lines, expected, strict=True):
        assert (line["loss"], line["activations"]["2"]["grad_rms"]) == pytest.approx(figures, rel=1e-4)
    assert (list(lines[0]["activations"]), list(lines[-1]["activations"])) == (["2"], ["0", "2"])


def test_a_copy_of_a_watched_model_has_no_hooks(tmp_path):
    loop = Loop()
    gradtap.watch(loop.grads, tmp_path, activations="*")
    for twin in copy.deepcopy(loop.model), pickle.loads(pickle.dumps(loop.model)):
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in twin.modules())
    with pytest.raises(gradtap.GradtapError, match="matches no module"):
        gradtap.watch(loop.grads, tmp_path / "other", activations="mlp")


@pytest.mark.parametrize("background", [False, True])
@on_ranks(0)
def test_the_users_figures_go_to_their_step(background, tmp_path):
    loop = Loop()
    watch = gradtap.watch(loop.grads, tmp_path, background=background)
    for step in range(3):
        watch.log(before=step)
        loop.model(torch.ones(4)).sum().backward()
        watch.log(between=torch.tensor(step + 0.5), loss=7)
        loop.optimizer.step()
        loop.optimizer.zero_grad()
        watch.log(after=10 * step)
        loop.model(torch.ones(4))  # The next step has begun.
    watch.remove()
    records = read_log(tmp_path).records
    assert [dict(one.figures) for one in records] == [
        {"before": step, "between": step + 0.5, "after": 10 * step} for step in range(3)
    ]
    assert [(one.loss, list(one.lr)) for one in records] == [(7, [1e-3])] * 3
    with pytest.raises(gradtap.GradtapError, match="takes a number"):
        watch.log(text="a")


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("every", "call"), [(3, "__call__"), (1, "forward"), (3, "forward")])
@on_ranks(0)
def test_figures_keep_their_step_between_lines_and_with_no_forward_seen(every, call, background, tmp_path):
    loop = Loop()
    watch = gradtap.watch(loop.grads, tmp_path, every, background=background)
    for step in range(8):
        loss = getattr(loop.model, call)(torch.ones(4)).sum()
        watch.log(before=step)
        loss.backward()
        loop.optimizer.step()
        loop.optimizer.zero_grad()
        watch.log(after=step, loss=step)
    watch.remove()
    found = [(one.loss, dict(one.figures)) for one in read_log(tmp_path).records]
    assert found == [(step, {"before": step, "after": step}) for step in range(0, 8, every)]


@on_ranks(0)
def test_a_late_figure_keeps_its_step_while_the_disk_is_behind(tmp_path):
    loop, disk = Loop(), threading.Event()
    watch = gradtap.watch(loop.grads, tmp_path, background=True)
    watch._outputs._do(disk.wait)
    for step in range(3):
        loop.train()
        watch.log(after=step)
    watch.recorder.drain()
    disk.set()
    watch.remove()
    assert [dict(one.figures) for one in read_log(tmp_path).records] == [{"after": step} for step in range(3)]


def origin_of(model, backward, folder):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with told():
        watch = gradtap.watch(gradtap.attach(model, optimizer), folder, activations=True)
        backward()
        optimizer.step()
        watch.remove()
    return strict_lines(folder)[-1]["origin"]


@on_ranks(0)
def test_the_inputs_are_those_of_all_forwards_before_the_backward(tmp_path):
    model, clean, spoilt = Net(), batch(0, 0, 0), batch(0, 0, 1)
    spoilt["roots"][4, 1] = -1

    def two_views():
        (model(**clean) + model(**spoilt)).sum().backward()

    origin = origin_of(model, two_views, tmp_path)
    tensors, _ = saved_inputs(tmp_path / origin["inputs"])
    assert origin["sample"] == 4 and tensors.keys() == {"0.x", "0.roots", "1.x", "1.roots"}
    assert torch.equal(tensors["0.x"], clean["x"]) and torch.equal(tensors["1.roots"], spoilt["roots"])


class Backwards(Net):
    def forward(self, x, roots):
        for at in 2, 1, 0:
            x = self.layers[at](x, roots[:, at, None])
        return x


@pytest.mark.parametrize(("value", "direction"), [(-1.0, "forward"), (0.0, "backward")])
@pytest.mark.parametrize("layer", [0, 1])
@on_ranks(0)
def test_the_origin_goes_by_the_order_in_which_modules_run(layer, value, direction, tmp_path):
    model, given = Backwards(), batch(0, 0, 0)
    given["roots"][4, layer] = value
    origin = origin_of(model, lambda: model(**given).sum().backward(), tmp_path)
    assert (origin["module"], origin["pass"], origin["sample"]) == (f"layers.{layer}", direction, 4)
    assert list(strict_lines(tmp_path)[-1]["activations"]) == ["layers.2", "layers.1", "layers.0"]


@on_ranks(0)
def test_a_position_in_time_is_not_taken_for_the_sample(tmp_path):
    model, x = nn.Sequential(nn.GRU(8, 8)), torch.randn(12, 4, 8)
    x[9, 2] = torch.nan
    origin = origin_of(model, lambda: model(x)[0].sum().backward(), tmp_path)
    assert origin["module"] == "0" and "sample" not in origin


@pytest.mark.parametrize(("strict", "is_public"), [(False, True), (True, True), (True, False)])
@on_ranks(0)
def test_an_exported_model_has_nothing_of_the_watch(strict, is_public, tmp_path):
    from torch.export._trace import _export  # Other exporters enter there.

    def operations(model):
        export = torch.export.export if is_public else _export
        return [node.target for node in export(model, (torch.ones(2, 4),), strict=strict).graph.nodes]

    loop = Loop()
    plain = operations(loop.model)
    gradtap.watch(loop.grads, tmp_path, activations=True)
    loop.train()
    assert operations(loop.model) == plain


@pytest.mark.parametrize("every", [1, 3])
@on_ranks(0)
def test_an_optimizer_that_never_steps_costs_no_activations(every, tmp_path):
    def logged(folder, idle):
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizers = [optimizer, *[torch.optim.Adam(model.parameters())] * idle]
        watch = gradtap.watch(gradtap.attach(model, optimizers), folder, every, activations=True)
        for step in range(7):
            model.zero_grad()
            model(**batch(step, 0, 0)).square().mean().backward()
            optimizer.step()
        watch.remove()
        return [line["activations"] for line in strict_lines(folder)[1:]]

    plain = logged(tmp_path / "plain", 0)
    assert len(plain) == len(range(0, 7, every)) and logged(tmp_path / "idle", 1) == plain
