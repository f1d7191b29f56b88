"""`watch` logs the gradient as the script's clipping gets it, and that clipping as `clip`."""

import contextlib
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import gradtap
from gradtap.kernels import measure
from gradtap.logs.judge import findings_of
from gradtap.report.summary import summarise
from tests.harness.ranks import on_ranks
from tests.monitor.common import Loop, read_log, record, strict_lines, write_log

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore::gradtap.GradtapWarning")]


def norm_of(model):
    return math.hypot(*(float(p.grad.double().norm()) for p in model.parameters()))


def train(loop, treat, micro_batches):
    """The norms before and after `treat`, for each step."""
    norms, dtype = [], next(loop.model.parameters()).dtype
    scaler = loop.scaler or torch.amp.GradScaler(enabled=False)
    for count in micro_batches:
        for _ in range(count):
            scaler.scale((loop.model(torch.randn(32, 4, dtype=dtype)) - 1).square().mean()).backward()
        scaler.unscale_(loop.optimizer)
        before = norm_of(loop.model)
        treat(loop)
        norms.append((before, norm_of(loop.model)))
        scaler.step(loop.optimizer)
        scaler.update()
        loop.optimizer.zero_grad()
    return norms


def assert_logged(directory, norms, tolerance=1e-5):
    lines = strict_lines(directory)[1:]
    assert [line["norm"] for line in lines] == pytest.approx([before for before, _ in norms], rel=tolerance)
    assert [line.get("clip", 1) for line in lines] == pytest.approx([b / a for a, b in norms], rel=tolerance)


def by_norm(loop):
    clip_grad_norm_(loop.model.parameters(), 0.1)


def by_hand(loop):
    torch._foreach_mul_([parameter.grad for parameter in loop.model.parameters()], 0.25 / norm_of(loop.model))


@on_ranks(0)
def test_a_division_by_tokens_or_a_loss_scale_is_part_of_the_gradient(tmp_path):
    for clip, background in itertools.product((None, by_norm, by_hand), (False, True)):
        loop, directory, norms = Loop(), tmp_path / f"{clip and clip.__name__} {background}", []
        handle = gradtap.watch(loop.grads, directory, background=background)
        guard = None if background else gradtap.guard(loop.grads)
        for tokens in [32, 64] * 6 + [2000]:
            (loop.model(torch.ones(tokens, 4)) - 1).square().sum().backward()
            for parameter in loop.model.parameters():
                parameter.grad /= tokens
            norms.append(norm_of(loop.model))
            clip and clip(loop)
            loop.optimizer.step()
            loop.optimizer.zero_grad()
        handle.remove()
        assert not guard or guard.skipped == []
        assert clip is by_hand or [1 / line["rescaled"] for line in strict_lines(directory)[3:5]] == [32, 64]
        if clip is by_hand:  # Its factor cannot be told from the division, and the line says so.
            assert {(round(line["norm"], 5), line["clip"]) for line in strict_lines(directory)[1:]} == {(0.25, "NaN")}
        else:
            assert_logged(directory, [(norm, 0.1 if clip else norm) for norm in norms])


@on_ranks(0)
def test_a_long_batch_is_no_spike_of_a_summed_loss_but_a_bad_one_is(tmp_path):
    for clip in None, by_norm:
        gradtap.watch((loop := Loop()).grads, directory := tmp_path / str(bool(clip)))
        loop.optimizer.param_groups[0]["lr"] = 0.0
        for step in range(40):
            tokens = 500 if step == 20 else 200 + step % 3
            ((loop.model(torch.ones(tokens, 4) + step % 2 / 100) - 1).square() + 5 * (step == 30)).sum().backward()
            torch._foreach_div_([parameter.grad for parameter in loop.model.parameters()], tokens)
            clip and clip(loop)
            loop.optimizer.step()
            loop.optimizer.zero_grad()
        assert [(one.kind, one.first) for one in findings_of(read_log(directory).records)] == [("spike", 30)]


@on_ranks(0)
def test_clipping_by_hand_in_bf16_is_recognised_at_every_step(tmp_path):
    def all_in_bf16(loop):
        gradients = [parameter.grad for parameter in loop.model.parameters()]
        torch._foreach_mul_(gradients, 0.25 / torch.stack(torch._foreach_norm(gradients)).norm())

    gradtap.watch((loop := Loop(Loop().model.bfloat16())).grads, tmp_path)
    assert_logged(tmp_path, train(loop, all_in_bf16, [1] * 100), 1e-2)


@on_ranks(0)
def test_a_division_in_bf16_that_leaves_a_round_norm_is_no_clipping(tmp_path):
    gradtap.watch(
        gradtap.attach(
            model := torch.nn.Linear(256, 1, bias=False).bfloat16(), optimizer := torch.optim.SGD(model.parameters(), 0)
        ),
        tmp_path,
    )
    for tokens, norm in (201, 6), (37, 5), (450, 6):
        model((norm * tokens * torch.nn.functional.normalize(torch.randn(256), dim=0)).bfloat16()).backward()
        model.weight.grad /= tokens
        optimizer.step()
        optimizer.zero_grad()
    assert_logged(tmp_path, [(6, 6), (5, 5), (6, 6)], 1e-2)


def shrunk(directory, dtype, steps):
    """The lines and the skipped steps, where each step is a norm and the factor that the script then applies."""
    optimizer = torch.optim.SGD((model := torch.nn.Linear(256, 1, bias=False).to(dtype)).parameters(), 0)
    gradtap.watch(grads := gradtap.attach(model, optimizer), directory)
    guard = gradtap.guard(grads)
    for norm, factor in steps:
        model((norm * torch.nn.functional.normalize(torch.randn(256), dim=0)).to(dtype)).backward()
        model.weight.grad *= factor
        optimizer.step(), optimizer.zero_grad()
    return strict_lines(directory)[1:], guard.skipped


@on_ranks(0)
def test_a_division_in_bf16_whose_norm_stays_round_for_long_is_no_clipping(tmp_path):
    shares = (torch.randint(3000, 4000, (32,)) / 8).tolist()
    runs = {start: ([start] * 2 + [0.6] * 30, shares) for start in (0.57, 0.6, 0.63)}
    runs["a fixed count"] = [3.0] * 32, [4] * 32
    runs["one step undivided"] = [2.9] * 12 + [3.0] * 20, [*shares[:11], 1, *shares[12:]]
    for name, (norms, divisors) in runs.items():
        steps = [(norm * divisor, 1 / divisor) for norm, divisor in zip(norms, divisors, strict=True)]
        lines, skipped = shrunk(tmp_path / str(name), torch.bfloat16, steps)
        assert [line["norm"] for line in lines] == pytest.approx(norms, rel=1e-2) and skipped == [], name
        assert name not in (0.63, "a fixed count") or not any("clip" in line for line in lines)


@on_ranks(0)
def test_clipping_by_hand_is_recognised_again_after_a_limit_that_is_not_round(tmp_path):
    norms, limits = [*(3 + torch.rand(29)).tolist(), 300], [1.2] * 3 + [1] * 27
    for dtype in torch.float32, torch.bfloat16:
        steps = [(norm, limit / norm) for norm, limit in zip(norms, limits, strict=True)]
        lines, skipped = shrunk(tmp_path / str(dtype), dtype, steps)
        assert [line["norm"] for line in lines[6:]] == pytest.approx(norms[6:], rel=1e-2) and skipped == [29]


@on_ranks(0)
def test_a_division_and_a_clipping_in_one_write_are_no_clipping_alone(tmp_path):
    norms = [*(0.5 + torch.rand(12) / 4).tolist(), 3]
    lines, _ = shrunk(tmp_path, torch.float32, [(100 * norm, min(1 / norm, 1) / 100) for norm in norms])
    assert [line["norm"] for line in lines] == pytest.approx([*norms[:-1], 1], rel=1e-5)
    assert [line.get("clip") for line in lines] == [None] * 12 + ["NaN"]


@on_ranks(0)
def test_a_limit_that_warms_up_makes_no_step_a_spike(tmp_path):
    norms, limits = [*(3 + torch.rand(59)).tolist(), 300], [min(0.31 + step / 23, 1) for step in range(60)]
    for dtype in torch.float32, torch.bfloat16:
        steps = [(norm, limit / norm) for norm, limit in zip(norms, limits, strict=True)]
        lines, skipped = shrunk(tmp_path / str(dtype), dtype, steps)
        assert [line["norm"] for line in lines[40:]] == pytest.approx(norms[40:], rel=1e-2) and skipped == [59]


@on_ranks(0)
def test_clipping_by_hand_at_every_step_is_no_division(tmp_path):
    def clipped_to(limit, dtype):
        def treat(loop):
            torch._foreach_mul_([parameter.grad for parameter in loop.model.parameters()], limit / norm_of(loop.model))

        gradtap.watch((loop := Loop(Loop().model.to(dtype))).grads, tmp_path / str(limit))
        return train(loop, treat, [1] * 8), strict_lines(tmp_path / str(limit))[1:]

    norms, lines = clipped_to(0.25, torch.bfloat16)
    assert [line["norm"] for line in lines[2:]] == pytest.approx([before for before, _ in norms[2:]], rel=1e-2)
    unsure = clipped_to(1e-4, torch.bfloat16)[1]  # A division by tokens that leaves a steady norm looks the same.
    assert [(line["norm"], line["clip"]) for line in unsure[1:]] == [(pytest.approx(1e-4, rel=1e-2), "NaN")] * 7
    assert not any("rescaled" in line for line in lines + unsure + clipped_to(0.12, torch.float32)[1])


@on_ranks(0)
def test_each_way_to_clip(tmp_path):
    ways = {
        "not at all": lambda loop: None,
        "under the threshold": lambda loop: clip_grad_norm_(loop.model.parameters(), 100.0),
        "by norm": by_norm,
        "with gradtap": lambda loop: loop.grads.clip_norm_(0.1),
        "by value": lambda loop: clip_grad_value_(loop.model.parameters(), 0.05),
        "by layer": lambda loop: [clip_grad_norm_(layer.parameters(), 0.1) for layer in loop.model[::2]],
        "by hand": by_hand,
    }
    for name, treat in ways.items():
        for scaler in None, torch.amp.GradScaler("cpu"):
            loop, directory = Loop(scaler=scaler), tmp_path / f"{name} {bool(scaler)}"
            gradtap.watch(loop.grads, directory)
            assert_logged(directory, train(loop, treat, [2, 2, 2]))
    assert not any("clip" in line for line in strict_lines(tmp_path / "under the threshold True"))


@on_ranks(0)
def test_a_clipping_between_two_optimizers_steps_is_not_left_out_of_the_factor(tmp_path):
    model, norms = Loop().model, []
    optimizers = [torch.optim.SGD(layer.parameters(), 0.1) for layer in model[::2]]
    gradtap.watch(gradtap.attach(model, optimizers), tmp_path)
    for _ in range(2):
        (model(torch.randn(32, 4)) - 1).square().mean().backward()
        norms.append((pytest.approx(norm_of(model)), "NaN"))
        for optimizer in optimizers:
            clip_grad_norm_(optimizer.param_groups[0]["params"], 0.01)
            optimizer.step()
        model.zero_grad()
    assert [(line["norm"], line["clip"]) for line in strict_lines(tmp_path)[1:]] == norms


@on_ranks(0)
def test_what_a_failed_backward_has_left_is_logged_before_its_clipping(tmp_path):
    def fail_and_clip(loop):
        (hidden := loop.model[0](torch.ones(2, 4))).register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            loop.model[1:](hidden).sum().backward()
        norms.append(norm_of(loop.model))
        by_norm(loop)

    loop, norms = Loop(), []
    gradtap.watch(loop.grads, tmp_path)
    clipped = [after for _, after in train(loop, fail_and_clip, [1, 1])]
    assert_logged(tmp_path, list(zip(norms, clipped, strict=True)))


@on_ranks(0)
def test_a_step_of_unforeseen_length(tmp_path):
    for dtype, tolerance in (torch.float32, 1e-5), (torch.bfloat16, 1e-2):
        loop, directory = Loop(Loop().model.to(dtype)), tmp_path / str(dtype)
        gradtap.watch(loop.grads, directory, histograms=True)
        assert_logged(directory, train(loop, by_norm, [3, 1, 5, 5, 2]), tolerance)

    for treat in by_hand, lambda loop: clip_grad_value_(loop.model.parameters(), 0.05):
        gradtap.watch((loop := Loop()).grads, directory := tmp_path / treat.__name__, histograms=True)
        assert_logged(directory, train(loop, treat, [3, 1]))
        assert all(row["histogram"] for line in strict_lines(directory)[1:] for row in line["stats"].values())


@on_ranks(0)
def test_changes_to_tensors_that_are_not_sampled(tmp_path):
    def deep():
        return Loop(torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(40))))

    def all_but_one(loop):
        clip_grad_norm_([p for p in loop.model.parameters() if p is not loop.model[-1].weight], 0.01)

    def assign(loop):
        for parameter in loop.model.parameters():
            parameter.grad = parameter.grad + 1

    gradtap.watch((loop := deep()).grads, tmp_path)
    norms = train(loop, all_but_one, [2, 1])
    assert_logged(tmp_path, norms + [(assigned, assigned) for _, assigned in train(loop, assign, [1])])


@on_ranks(0)
def test_one_pass_a_step_however_many_micro_batches(tmp_path, monkeypatch):
    loop, passes, moments = Loop(), [], measure.moments
    gradtap.watch(loop.grads, tmp_path, every=2)
    train(loop, by_norm, [8])
    monkeypatch.setattr(measure, "moments", lambda *args: passes.append(loop.grads.step) or moments(*args))
    train(loop, by_norm, [8] * 4)
    assert passes == [2, 4]


@on_ranks(0)
def test_a_nan_that_clipping_spreads_is_logged_where_it_began(tmp_path):
    loop = Loop()
    gradtap.watch(loop.grads, tmp_path)
    loop.model[0].bias.register_hook(lambda gradient: gradient * math.nan)
    train(loop, by_norm, [1])
    assert strict_lines(tmp_path)[1]["nonfinite"] == ["0.bias"]


@on_ranks(0)
def test_hooks_and_keep_still_see_the_clipped_gradient(tmp_path):
    loop, seen = Loop(), []
    grads = gradtap.attach(loop.model, loop.optimizer, keep=True)
    grads.before_step(lambda grads: grads.scale_(3.0))
    gradtap.watch(grads, tmp_path)
    grads.before_step(lambda grads: seen.append(grads.norm()))
    norms = train(loop, by_norm, [1, 1])
    assert_logged(tmp_path, [(3 * before, 3 * after) for before, after in norms])
    assert [*seen, grads.norm()] == pytest.approx([0.3] * 3, rel=1e-5)


@on_ranks(2)
def test_ranks_that_average_by_hand_or_only_at_the_last_micro_batch(tmp_path):
    for averages in False, True:
        loop, directory, norms = Loop(DistributedDataParallel(torch.nn.Linear(4, 2))), tmp_path / str(averages), []
        gradtap.watch(loop.grads, directory)
        torch.manual_seed(dist.get_rank())
        for count in 3, 2, 3:
            for micro in range(count):
                with loop.model.no_sync() if averages or micro < count - 1 else contextlib.nullcontext():
                    loop.model(torch.randn(32, 4)).square().mean().backward()
            for p in loop.model.parameters() if averages else ():
                dist.all_reduce(p.grad.div_(2))
            norms.append((float(clip_grad_norm_(loop.model.parameters(), 0.1)), norm_of(loop.model)))
            loop.optimizer.step()
            loop.optimizer.zero_grad()
        if dist.get_rank() == 0:
            assert_logged(directory, norms)


def test_the_report_tells_of_clipping(tmp_path):
    clips = [1.0, 0.5, 0.02, math.nan]
    write_log(tmp_path, [record(step, {"w": 2.0}, clip=clip) for step, clip in enumerate(clips)])
    summary = summarise(read_log(tmp_path), "a", 1)
    scaled, unknown = (message.text for message in summary.messages if message.kind == "clip")
    assert "at 2 of 4 recorded steps" in scaled and "0.02, at step 2" in scaled and "At step 3" in unknown
    assert summary.drawing["total"]["names"] == ["total", "clipped"]
