"""What `watch` records and warns of, in real training."""

import functools
import math
import resource
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel

import gradtap
from gradtap.api.attach import connect
from gradtap.comm.ranks import Ranks
from gradtap.step.tap import Tap
from tests.harness.ranks import on_ranks, run_on_ranks
from tests.harness.run import Run
from tests.harness.traffic import traffic, without_piggybacking
from tests.monitor.common import Loop, logged_steps, read_log, strict_lines, told
from tests.setups import deepspeed, fsdp2, pytorch, pytorch_parallel

SETUPS = {setup.name: setup for module in (pytorch, pytorch_parallel, fsdp2, deepspeed) for setup in module.SETUPS}


@pytest.mark.parametrize(
    "name", [pytest.param("ddp", marks=pytest.mark.quick), "ddp-scaler", "fsdp2", "zero2-offload", "zero3-fp16"]
)
def test_the_log_has_the_figures_of_one_process(name, tmp_path):
    setup = SETUPS[name]

    def body():
        run, expected = Run(setup), []
        gradtap.watch(run.grads, tmp_path, ratios=True, histograms=True)
        for _ in range(2):
            run.step(after=lambda: expected.append((run.expected(), run.weights)))
        if dist.get_rank():
            return
        header, *lines = strict_lines(tmp_path)
        assert (header["version"], header["engine"], header["world_size"]) == (1, setup.engine, 3)
        assert [line["step"] for line in lines] == [0, 1]
        for line, (gradients, weights) in zip(lines, expected, strict=True):
            assert list(line["stats"]) == list(gradients)
            assert line.get("loss_scale", 1) == (128 if setup.precision == "fp16" else 1)
            assert line.get("absent", []) + line.get("zero", []) == ["unused.weight", "unused.bias"]
            present = {name: value for name, value in gradients.items() if value is not None}
            total = float(torch.cat([value.flatten() for value in present.values()]).norm())
            assert line["norm"] == pytest.approx(total, rel=run.tolerance)
            for name, value in present.items():
                row = line["stats"][name]
                assert row["norm"] == pytest.approx(
                    float(value.norm()), rel=run.tolerance, abs=run.tolerance * total / 10
                )
                counted = sum(sum(side.values()) for side in row["histogram"].values())
                assert counted + row["zeros"] == row["numel"] == value.numel()
                weight = float(weights[name].norm())
                assert row.get("ratio") == (pytest.approx(row["norm"] / weight, rel=1e-5) if weight else None)

    run_on_ranks(body, setup.ranks)


def test_one_agreement_a_recorded_step_and_none_between(tmp_path, monkeypatch):
    def body():
        run, proposals, agree = Run(SETUPS["ddp"], accumulation=1), [], Ranks.agree
        monkeypatch.setattr(Ranks, "agree", lambda self, *args: proposals.append(args) or agree(self, *args))
        gradtap.watch(run.grads, tmp_path, every=2, ratios=True, histograms=True, by="layer")
        counts = []
        for _ in range(3):
            run.backward(0)
            proposals.clear()
            with without_piggybacking(), traffic() as seen:
                run.job.step()
            counts.append((len(proposals), len(seen.names)))
        assert counts == [(1, 5), (0, 0), (1, 5)]

    run_on_ranks(body, 2)


def test_ranks_with_different_step_counts_go_by_the_first(tmp_path):
    def body():
        run = Run(SETUPS["ddp"], accumulation=1, timeout=20)
        gradtap.watch(run.grads, tmp_path, every=3)
        run.grads._view.tap.lifecycle.go_on_from(0 if dist.get_rank() else 5)
        for _ in range(5):
            run.step(check=False)

    run_on_ranks(body, 2)
    assert logged_steps(tmp_path) == [6, 9]


def test_a_full_disk_and_a_failing_logger_warn_and_hold_up_no_rank(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    def body():
        run, first = Run(SETUPS["ddp"], accumulation=1, timeout=20), dist.get_rank() == 0
        writer = SummaryWriter(tmp_path / "board") if first else None
        gradtap.watch(run.grads, tmp_path, to=writer)
        run.step()
        if first:  # room for a part of the next line
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / "gradients.jsonl").stat().st_size + 100, limits[1]))
        with told() as texts:
            for _ in range(4):
                run.step()
        if first:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert logged_steps(tmp_path) == [0]
        run.step()
        return texts

    texts, others = run_on_ranks(body, 2, limit=90)
    assert others == [] and len(texts) == 2 and all("File too large" in text for text in texts)
    assert any("gradients.jsonl" in text for text in texts) and any("TensorBoard" in text for text in texts)
    assert [(record.step, record.gap) for record in read_log(tmp_path).records] == [(0, 0), (5, 4)]


def test_a_directory_that_cannot_be_made_warns(tmp_path):
    (tmp_path / "file").touch()
    loop = Loop()
    gradtap.watch(loop.grads, tmp_path / "file" / "run")
    with told() as texts:
        loop.train(12)
    assert len(texts) == 2 and "NotADirectoryError" in texts[0] and "10th" in texts[1]


@pytest.mark.quick
def test_it_sees_earlier_hooks_and_not_later_ones_until_removed(tmp_path):
    loop = Loop()
    loop.grads.before_step(lambda grads: grads.scale_(2))
    handle = gradtap.watch(loop.grads.select("2.*"), tmp_path)
    loop.grads.before_step(lambda grads: grads.zero_())
    loop.train()
    handle.remove()
    loop.train()
    (line,) = strict_lines(tmp_path)[1:]
    expected = {name: 2 * loop.norms[0][name] for name in ("2.weight", "2.bias")}
    assert {name: row["norm"] for name, row in line["stats"].items()} == pytest.approx(expected)


def test_groups_add_up_and_a_nan_still_names_parameters(tmp_path):
    loop = Loop()
    weight = float(nn.utils.parameters_to_vector(loop.model[0].parameters()).detach().norm())
    gradtap.watch(loop.grads, tmp_path, by="layer", ratios=True, histograms=True)
    with told():
        loop.train()
        loop.train(factor=math.nan)
    _, good, bad = strict_lines(tmp_path)
    row, norm = good["stats"]["0"], math.hypot(loop.norms[0]["0.weight"], loop.norms[0]["0.bias"])
    assert list(good["stats"]) == ["0", "2"] and good["grouped"]
    assert (row["norm"], row["ratio"]) == pytest.approx((norm, norm / weight))
    assert sum(sum(side.values()) for side in row["histogram"].values()) == row["numel"] == 40
    assert bad["norm"] == bad["stats"]["0"]["max"] == "NaN" and set(bad["nonfinite"]) == set(loop.norms[0])


def test_it_can_be_added_before_there_is_an_engine(tmp_path):
    tap, model = Tap(10), nn.Linear(2, 1, bias=False)
    gradtap.watch(gradtap.Gradients(tap), tmp_path, by="layer")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    connect(tap, model, optimizer)
    model(torch.tensor([3.0, 4.0])).backward()
    optimizer.step()
    assert strict_lines(tmp_path)[1]["norm"] == pytest.approx(5)


class Shuffled(nn.Module):
    """Forward runs in another order than the layers are declared in."""

    def __init__(self):
        super().__init__()
        self.second, self.last, self.first, self.third = (nn.Linear(4, 4, bias=False) for _ in range(4))
        self.unused, self.masked = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(4))
        self.poison = 1.0

    def forward(self, x):
        hidden = self.third(self.second(self.first(x + 0 * self.masked)))
        hidden.register_hook(lambda gradient: gradient * self.poison)
        return self.last(hidden)


def test_warnings_name_dead_parameters_a_spike_and_a_nan_in_backward_order(tmp_path):
    loop = Loop(Shuffled())
    gradtap.watch(loop.grads, tmp_path)
    with told() as texts:
        loop.train(15)
        loop.train(factor=30)
        loop.model.poison = math.nan
        loop.train(3)
    absent, zero, spike, nan = texts
    assert absent.startswith("No gradient at steps 0 to 9") and ": unused." in absent
    assert zero.startswith("A gradient of exactly zero") and ": masked." in zero
    assert spike.startswith("Spike at step 15: the total norm")
    assert nan.startswith("Real NaN or infinity at step 16")
    assert "in backward order: third.weight, second.weight, first.weight, masked." in nan


def test_backward_order_spans_the_stages_of_a_pipeline(tmp_path):
    def body():
        run = Run(SETUPS["pp-zero-bubble-v"], unused=False)
        run.grads.before_step(lambda grads: grads.select("*.down.bias", "embed").scale_(math.nan))
        gradtap.watch(run.grads, tmp_path)
        with told():
            run.step(check=False)
        return [name for name in run.grads.names if name.endswith("down.bias") or name.startswith("embed")]

    forward = run_on_ranks(body, 2)[0]
    assert len(forward) > 2 and strict_lines(tmp_path)[1]["nonfinite"] == forward[::-1]


@on_ranks(2)
def test_under_fsdp1_the_head_comes_first_although_its_unit_arrives_last(tmp_path):
    wrap = functools.partial(FullyShardedDataParallel, device_id=torch.device("cpu"), use_orig_params=True)
    first, middle, head = (nn.Linear(2, 2, bias=False) for _ in range(3))
    optimizer = torch.optim.SGD((model := wrap(nn.Sequential(first, wrap(middle), head))).parameters())
    gradtap.watch(gradtap.attach(model, optimizer), tmp_path)
    with told():
        (model(torch.ones(2)).sum() * math.nan).backward()
        optimizer.step()
    if dist.get_rank() == 0:
        assert strict_lines(tmp_path)[1]["nonfinite"] == ["2.weight", "1.weight", "0.weight"]


@on_ranks(0)
def test_a_backward_that_failed_and_a_warm_up_before_a_resume_leave_no_trace(tmp_path):
    def run_out(_):
        raise torch.OutOfMemoryError

    optimizer = torch.optim.Adam((model := nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))).parameters())
    gradtap.watch(gradtap.attach(model, optimizer), tmp_path)
    model(torch.ones(2)).sum().backward()
    optimizer.zero_grad()
    get_optimizer_state_dict(model, optimizer)  # It takes a step to create the state.
    (hidden := model[0](torch.ones(2))).register_hook(run_out)
    with pytest.raises(torch.OutOfMemoryError):
        model[1](hidden).sum().backward()
    optimizer.zero_grad()
    (loss := model(torch.ones(2)).square().sum()).backward()
    optimizer.step()
    assert [line["loss"] for line in strict_lines(tmp_path)[1:]] == pytest.approx([loss.item()], rel=1e-5)


def test_a_routine_overflow_is_told_from_a_real_nan(tmp_path):
    loop = Loop(scaler=torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=4))
    gradtap.watch(loop.grads, tmp_path)
    with told() as texts:
        loop.train(30)
    finite = [math.isfinite(record.norm) for record in read_log(tmp_path).records]
    assert not finite[0] and not all(finite[finite.index(True) :]), "it should overflow at first, and after growing"
    assert len(texts) == 1 and texts[0].startswith("Routine fp16 overflow at step 0")
    with told() as texts:
        loop.train(2, factor=math.nan)
    assert len(texts) == 1 and texts[0].startswith("Real NaN") and "has worked before" in texts[0]


def test_warnings_of_one_kind_thin_out(tmp_path):
    loop = Loop()
    gradtap.watch(loop.grads, tmp_path)
    loop.grads.before_step(lambda grads: grads.skip_step())
    with told() as texts:
        for _ in range(20):
            loop.train(factor=math.inf)
            loop.train()
    assert len(texts) == 9 and "That makes 16" in texts[-1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"every": 0}, "every must be"),
        ({"every": 0.5}, "every must be"),
        ({"by": "layers"}, "by='layers'"),
        ({"to": "mlflow"}, "not 'mlflow'"),
        ({"to": [print]}, "to= takes"),
        ({"to": "trainer"}, "has no trainer"),
        ({"directory": None}, "must be a path"),
        ({"directory": __file__}, "is a file"),
        ({"grads": nn.Linear(1, 1)}, "not Linear"),
    ],
)
def test_bad_arguments(options, words, tmp_path):
    with pytest.raises(gradtap.GradtapError, match=words):
        gradtap.watch(**{"grads": Loop().grads, "directory": tmp_path, **options})


@on_ranks(0)
def test_two_watches_never_share_a_log(tmp_path):
    first, second = Loop(), Loop()
    for _ in range(2):  # The same watch again replaces the first.
        gradtap.watch(first.grads, tmp_path)
    for grads in first.grads.select("*.bias"), second.grads:
        with pytest.raises(ValueError, match="directory of its own"):
            gradtap.watch(grads, tmp_path / "." / "x" / "..")
    first.train(2)
    assert logged_steps(tmp_path) == [0, 1]

    gradtap.watch(second.grads, tmp_path)  # This looks like a resumed run, until the first goes on too.
    with told() as warnings:
        for _ in range(2):
            second.train()
            first.train()
    assert (logged_steps(tmp_path), logged_steps(tmp_path / "watch-2")) == ([0, 1, 0, 1], [2, 3])
    assert len(warnings) == 1 and "watch-2" in warnings[0]


@on_ranks(0)
def test_a_step_that_cannot_be_measured_is_a_gap(tmp_path):
    loop = Loop()
    gradtap.watch(loop.grads, tmp_path, by=lambda name: 1 / (loop.grads.step not in (1, 2)))
    with told() as warnings:
        loop.train(4)
    assert [(line["step"], line.get("gap")) for line in strict_lines(tmp_path)[1:]] == [(0, None), (3, 2)]
    assert len(warnings) == 1 and "ZeroDivisionError" in warnings[0]
