"""Scripts that put tensors into `.grad`, or throw them away, by themselves."""

import functools
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradtap
from tests.api.test_torch_loops import loss_of, norm_of, sgd, two_layers
from tests.harness.ranks import on_ranks
from tests.harness.waits import waits
from tests.monitor.common import strict_lines
from tests.monitor.test_clipping import assert_logged


def assign(model, loss, combine=lambda old, new: new):
    parameters = list(model.parameters())
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        parameter.grad = combine(parameter.grad, gradient)


def sharing():
    """`w` and `delta` get one tensor, `left` and `right` parts of that, and `bias` an expanded number."""
    shapes = {"w": (4, 2), "delta": (4, 2), "left": (2, 2), "right": (2, 2), "bias": (3,)}
    model = nn.ParameterDict({name: torch.randn(shape) for name, shape in shapes.items()})
    total = model.w + model.delta + torch.cat([model.left, model.right])
    assign(model, total.square().sum() + model.bias.sum())
    assert model.w.grad.data_ptr() == model.delta.grad.data_ptr() and model.bias.grad.stride() == (0,)
    return model, gradtap.attach(model), {name: p.grad.clone() for name, p in model.items()}


@on_ranks(0)
def test_gradients_that_share_memory_are_each_edited_once():
    for name in "w", "delta", "left", "right", "bias":
        model, grads, before = sharing()
        grads.select(name).scale_(0.5)
        assert all(torch.equal(p.grad, before[own] * (0.5 if own == name else 1)) for own, p in model.items()), name
    model, grads, before = sharing()
    grads.clip_norm_(0.1)
    assert norm_of(model) == 0.1
    model, grads, before = sharing()
    grads.mask_({"bias": torch.tensor([True, False, True])})
    assert model.bias.grad.tolist() == [1, 0, 1]
    grads.update({"left": model.right.grad, "right": model.left.grad.T})
    assert torch.equal(model.left.grad, before["right"]) and torch.equal(model.right.grad, before["left"].T)
    weights = grads.weights.gather()
    grads.weights.update({"w": model.delta, "delta": model.w})
    assert torch.equal(model.w, weights["delta"]) and torch.equal(model.delta, weights["w"])


@on_ranks(0)
def test_a_gradient_that_an_edit_makes_under_inference_mode_can_be_added_to():
    grads = gradtap.attach(model := two_layers(), sgd(model))
    loss_of(model[0]).backward()
    with torch.inference_mode():
        grads.add_(grads.weights)
    loss_of(model).backward()
    assert grads.norm() == norm_of(model)


@on_ranks(0)
def test_freezing_after_backward_and_unfreezing_after_select():
    model = two_layers()
    model[0].requires_grad_(False)
    grads = gradtap.attach(model, sgd(model))
    weights, nested = grads.select("*.weight"), grads.select("1").select("*.weight")
    model[0].requires_grad_(True)
    loss_of(model).backward()
    assert (weights.names, nested.names) == (["0.weight", "1.weight"], ["1.weight"])
    assert torch.equal(weights["0.weight"], model[0].weight.grad)
    model.requires_grad_(False)
    assert grads.norms() == {}
    model.requires_grad_(True)
    assert grads.norm() == norm_of(model)


@on_ranks(0)
def test_a_closure_that_is_evaluated_again_reads_no_earlier_gradient():
    optimizer = torch.optim.LBFGS((model := two_layers()).parameters(), max_iter=3)
    grads, read = gradtap.attach(model, optimizer, keep=True), []

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        if read:
            with pytest.raises(gradtap.PhaseError, match="a further backward inside the optimizer's step"):
                grads.norm()
        read.append(None if read else grads.norm())
        return loss

    optimizer.step(closure)
    assert len(read) == 3 and grads.norm() == read[0]


@on_ranks(0)
def test_a_backward_between_the_scalers_step_and_its_update():
    scaler, optimizer = torch.amp.GradScaler("cpu", 1024.0, growth_interval=1), sgd(model := two_layers())
    grads = gradtap.attach(model, optimizer, scaler=scaler)
    scaler.scale(loss_of(model)).backward()
    scaler.step(optimizer)
    optimizer.zero_grad()
    scaler.scale(loss_of(model)).backward()
    assert 1024 * grads.norm() == norm_of(model)
    scaler.update()
    assert 1024 * grads.norm() == norm_of(model)


@on_ranks(0)
def test_state_of_parameters_that_share_memory_and_of_a_scalar():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight.data, model.gain = model[0].weight.data, nn.Parameter(torch.tensor(2.0))
    grads = gradtap.attach(model, optimizer := torch.optim.NAdam(model.parameters()))
    (loss_of(model) * model.gain).backward()
    optimizer.step()
    assert grads.state_keys == ["exp_avg", "exp_avg_sq"]
    assert torch.equal(grads.state("exp_avg")["0.bias"], optimizer.state[model[0].bias]["exp_avg"])
    with pytest.raises(gradtap.UnsupportedError, match="share their memory"):
        grads.state("exp_avg")["0.weight"]


class WithHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = two_layers(), nn.Linear(4, 1)

    def forward(self, x):
        return self.body(x)


@on_ranks(2)
def test_ddp_does_not_pass_off_what_a_rank_has_added_since_the_reduction():
    def replaced(model, optimizer):
        optimizer.zero_grad()
        assign(model.body, loss_of(model.body))

    def added(model, optimizer):
        assign(model.body, loss_of(model.body), torch.add)

    def unused_head(model, optimizer):
        loss_of(model.head).backward()

    for habit in replaced, added, unused_head:
        wrapped = DistributedDataParallel(model := WithHead(), find_unused_parameters=True)
        grads = gradtap.attach(wrapped, optimizer := sgd(model))
        loss_of(wrapped).backward()
        habit(model, optimizer)
        handle = grads.before_step(lambda grads: grads.norm())
        with pytest.raises(gradtap.UnsupportedError, match="each rank steps on its own gradient"):
            optimizer.step()
        handle.remove()
        held = [p for p in model.parameters() if p.grad is not None]
        for parameter in held:
            dist.all_reduce(parameter.grad.div_(2))
        assert grads.norm() == norm_of(nn.ParameterList(held)), habit.__name__


@on_ranks(2)
def test_a_gradient_that_one_rank_replaces_and_sends_to_the_others():
    wrapped = DistributedDataParallel(model := two_layers())
    grads = gradtap.attach(wrapped, sgd(model))
    loss_of(wrapped).backward()
    for parameter in model.parameters():
        if dist.get_rank() == 0:
            parameter.grad = parameter.grad.sign()
        dist.broadcast(parameter.grad, 0)
    assert grads.clip_norm_(0.1) == pytest.approx(35**0.5) and norm_of(model) == 0.1
    grads["0.bias"] = _functional_collectives.all_reduce(torch.ones(4), "sum", dist.group.WORLD)
    assert model[0].bias.grad.tolist() == [2] * 4


@on_ranks(0)
def test_gradients_that_are_set_aside_during_zero_grad_still_count():
    grads = gradtap.attach(model := two_layers(), optimizer := sgd(model), contributions=True)
    loss_of(model).backward()
    kept = [parameter.grad for parameter in model.parameters()]
    optimizer.zero_grad()
    for parameter, gradient in zip(model.parameters(), kept, strict=True):
        parameter.grad = gradient
    loss_of(model, 1).backward()
    assert len(grads.contributions()) == 2


@on_ranks(2)
def test_clipping_into_new_tensors_under_ddp(tmp_path):
    warnings.simplefilter("error", gradtap.GradtapWarning)
    for background in False, True:
        wrapped, norms = DistributedDataParallel(model := two_layers()), []
        grads = gradtap.attach(wrapped, optimizer := sgd(model))
        watch, audit = gradtap.watch(grads, tmp_path / str(background), background=background), gradtap.audit(grads)
        for step in range(3):
            loss_of(wrapped, step).backward()
            norms.append((norm := norm_of(model).expected, 0.25))
            for parameter in model.parameters():
                parameter.grad = parameter.grad * (0.25 / norm)
            assert grads.norm() == norm_of(model) and torch.equal(grads.local()["0.bias"][0], model[0].bias.grad)
            optimizer.step()
            optimizer.zero_grad()
        watch.remove()
        assert (audit.findings, audit.steps, audit.unchecked) == ([], 3, {})
        if dist.get_rank() == 0:
            assert_logged(tmp_path / str(background), norms)


@on_ranks(2)
def test_a_write_in_place_that_differs_by_rank_leaves_no_one_gradient():
    rank = dist.get_rank()
    torch.manual_seed(rank)
    for dtype, rounding in (torch.float32, 1e-4), (torch.bfloat16, 2**-8):
        grads = gradtap.attach(wrapped := DistributedDataParallel(two_layers().to(dtype)), optimizer := sgd(wrapped))

        def written(write, wrapped=wrapped, optimizer=optimizer, dtype=dtype):
            optimizer.zero_grad()
            wrapped(torch.randn(8, wrapped.module[0].in_features, dtype=dtype)).square().mean().backward()
            for parameter in wrapped.parameters():
                write(parameter.grad)

        for write in (
            lambda g: g.div_(100 + 10 * rank),
            lambda g: g.data.div_(100 + 10 * rank),
            lambda g: g.add_(torch.randn_like(g)),
            lambda g: rank or g.mul_(0.5),
        ):
            written(write)
            for read in grads.norm, grads.gather, grads.snapshot, functools.partial(grads.clip_norm_, 1.0):
                with pytest.raises(gradtap.UnsupportedError, match="not alike on all ranks"):
                    read()
        for _ in range(50):
            written(lambda g, rounding=rounding: g.mul_(0.3 * (1 + rank * rounding)))
            own = torch.cat([parameter.grad.float().flatten() for parameter in wrapped.parameters()])
            assert grads.norm() == pytest.approx(float(own.norm()), rel=3 * rounding)


@on_ranks(2)
def test_edits_wait_for_no_device_and_hide_no_write_of_the_script():
    for views in False, True:
        wrapped = DistributedDataParallel(two_layers(), gradient_as_bucket_view=views)
        grads = gradtap.attach(wrapped, sgd(wrapped))
        loss_of(wrapped).backward()
        copy = grads.snapshot()
        torch.nn.utils.clip_grad_norm_(wrapped.parameters(), 0.1)
        with waits() as found:
            grads.scale_(0.5).clip_value_(0.1).copy_(copy)
        assert found == set()
        wrapped.module[0].weight.grad.div_(1 + dist.get_rank())
        with pytest.raises(gradtap.UnsupportedError, match="not alike on all ranks"):
            grads.scale_(0.5).norm()


@on_ranks(2)
def test_what_is_kept_of_a_step_on_each_ranks_own_gradient_is_no_gradient_either():
    warnings.simplefilter("ignore", gradtap.GradtapWarning)
    wrapped = DistributedDataParallel(model := two_layers())
    grads = gradtap.attach(wrapped, optimizer := torch.optim.SGD(model.parameters(), 0), keep=True)

    def step(forward, divisor=1):
        optimizer.zero_grad()
        loss_of(forward, dist.get_rank()).backward()
        for parameter in model.parameters():
            parameter.grad.data /= divisor
        optimizer.step()

    for forward, divisor, cause in (wrapped, 1 + dist.get_rank(), "not alike"), (model, 1, "went around DDP"):
        step(forward, divisor)
        with pytest.raises(gradtap.UnsupportedError, match=cause):
            grads.norm()
        step(wrapped)
        assert grads.norm() == norm_of(model)


@on_ranks(2)
def test_one_step_with_each_ranks_own_divisor_stops_no_monitor(tmp_path):
    grads = gradtap.attach(wrapped := DistributedDataParallel(two_layers()), optimizer := sgd(wrapped))
    watch, guard, audit = gradtap.watch(grads, tmp_path), gradtap.guard(grads), gradtap.audit(grads)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(4):
            loss_of(wrapped, step).backward()
            for parameter in wrapped.parameters():
                parameter.grad /= 8 - 3 * (step == 2 and dist.get_rank())
            optimizer.step()
            optimizer.zero_grad()
    watch.remove()
    assert (guard.skipped, audit.steps) == ([], 4) and "replicas" in {one.kind for one in audit.findings}
    if dist.get_rank() == 0:
        assert [(line["step"], line.get("gap")) for line in strict_lines(tmp_path)[1:]] == [
            (0, None),
            (1, None),
            (3, 1),
        ]
        assert sum("guard goes" in str(one.message) and "not alike" in str(one.message) for one in caught) == 1


@on_ranks(2)
def test_a_guard_still_skips_where_the_ranks_step_apart():
    warnings.simplefilter("ignore", gradtap.GradtapWarning)
    grads = gradtap.attach(
        wrapped := DistributedDataParallel(two_layers()), optimizer := torch.optim.SGD(wrapped.parameters(), 0)
    )
    guard = gradtap.guard(grads)
    for step in range(16):
        (loss_of(wrapped) * (50 if step == 12 else 1)).backward()
        for parameter in wrapped.parameters():
            parameter.grad /= 0 if (step, dist.get_rank()) == (14, 1) else 100 + dist.get_rank()
        optimizer.step()
        optimizer.zero_grad()
    assert guard.skipped == [12, 14]


@on_ranks(2)
def test_a_batch_that_is_zeroed_in_place_is_no_contribution():
    def views(model):
        return DistributedDataParallel(model, gradient_as_bucket_view=True)

    def fsdp(model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)

    def flat(model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))

    def zero2(model):
        options = {"use_orig_params": True, "sharding_strategy": ShardingStrategy.SHARD_GRAD_OP}
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)

    for wrap, by_module in itertools.product((views, fsdp, flat, zero2, DistributedDataParallel), (False, True)):
        wrapped = wrap(two_layers())
        grads = gradtap.attach(wrapped, optimizer := sgd(wrapped), contributions=True)
        (100 * loss_of(wrapped)).backward()
        (wrapped if by_module else optimizer).zero_grad(set_to_none=False)
        loss_of(wrapped).backward()
        rows = [row.norm for row in grads.contributions()]
        optimizer.zero_grad()
        loss_of(wrapped).backward()
        assert rows == pytest.approx([row.norm for row in grads.contributions()]) and len(rows) == 2, wrap


@on_ranks(0)
def test_a_new_tensor_is_noticed_although_it_has_the_id_of_the_old_one(tmp_path):
    def renew(model, factor):
        for parameter in model.parameters():
            values, old, writes = factor * parameter.grad, id(parameter.grad), parameter.grad._version
            parameter.grad = None
            candidates = [values.clone() for _ in range(1000)]
            parameter.grad = next((one for one in candidates if id(one) == old), values)
            for _ in range(writes):
                parameter.grad.mul_(1)

    grads = gradtap.attach(model := two_layers(), sgd(model), contributions=True)
    loss_of(model).backward()
    renew(model, 0)
    loss_of(model).backward()
    assert [row.norm for row in grads.contributions()] == pytest.approx([norm_of(model)])

    grads = gradtap.attach(model := two_layers(), optimizer := sgd(model))
    grads.before_step(lambda _: renew(model, 3))
    watch = gradtap.watch(grads, tmp_path)
    loss_of(model).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1e6)
    optimizer.step()
    watch.remove()
    assert [line["norm"] for line in strict_lines(tmp_path)[1:]] == pytest.approx([norm_of(model)])


@pytest.mark.parametrize("divisor", [1, 1024])
@on_ranks(0)
def test_a_step_that_goes_around_the_scaler_consumes_grad_as_it_is(divisor):
    scaler, seen = torch.amp.GradScaler("cpu", 1024), []
    grads = gradtap.attach(model := two_layers(), optimizer := torch.optim.SGD(model.parameters(), 0), scaler=scaler)
    grads.before_step(lambda grads: seen.append(grads.norm()))
    for step in range(2):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step)).backward()
        for parameter in model.parameters():
            parameter.grad /= divisor
        optimizer.step()
        assert seen[-1] == norm_of(model)
    optimizer.zero_grad()
    scaler.scale(loss_of(model)).backward()
    scaler.step(optimizer)
    assert seen[-1] == norm_of(model)


@on_ranks(0)
def test_the_first_line_of_a_script_that_unscales_by_hand_and_clips(tmp_path):
    scaler, norms = torch.amp.GradScaler("cpu", 1024), []
    grads = gradtap.attach(model := two_layers(), optimizer := sgd(model), scaler=scaler)
    watch = gradtap.watch(grads, tmp_path)
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step)).backward()
        for parameter in model.parameters():
            parameter.grad /= 1024
        norms.append((float(nn.utils.clip_grad_norm_(model.parameters(), 0.1)), 0.1))
        optimizer.step()
    watch.remove()
    assert_logged(tmp_path, norms)


@on_ranks(0)
def test_a_plain_backward_after_the_scaler_has_stepped_another_model():
    scaler, other = torch.amp.GradScaler("cpu", 1024), two_layers()
    grads, theirs = gradtap.attach(model := two_layers(), sgd(model), scaler=scaler), sgd(other)
    scaler.scale(loss_of(other)).backward()
    scaler.step(theirs)
    loss_of(model).backward()
    assert grads.norm() == norm_of(model)


@pytest.mark.parametrize(("is_first", "divisor"), [(True, None), (False, None), (True, 1024), (False, 1024)])
@on_ranks(0)
def test_one_of_two_optimizers_goes_around_the_scaler(is_first, divisor):
    model, scaler, seen = two_layers(), torch.amp.GradScaler("cpu", 1024), []
    around, through = (torch.optim.SGD(layer.parameters(), 0) for layer in (model[0], model[-1]))
    grads = gradtap.attach(model, [around, through], scaler=scaler)
    grads.before_step(lambda grads: seen.append(grads.scale_(1.0).norm()))

    def step_around():
        for parameter in model[0].parameters() if divisor else ():
            parameter.grad /= divisor
        around.step()

    for step in range(3):
        model.zero_grad()
        scaler.scale(loss_of(model, step)).backward()
        for act in (step_around, functools.partial(scaler.step, through))[:: 1 if is_first else -1]:
            act()
        scaler.update()
        model.zero_grad()
        loss_of(model, step).backward()
        assert seen[-1] == norm_of(model)


@on_ranks(0)
def test_a_backward_that_carries_the_scale_on_after_the_scaler_has_stepped_the_head():
    scaler, head, x = torch.amp.GradScaler("cpu", 1024), nn.Linear(4, 1), torch.randn(8, 4)
    grads = gradtap.attach(body := nn.Linear(4, 4), sgd(body), scaler=scaler)
    cut = (hidden := body(x)).detach().requires_grad_()
    scaler.scale(head(cut).square().mean()).backward()
    scaler.step(sgd(head))
    hidden.backward(cut.grad)
    assert 1024 * grads.norm() == norm_of(body)


@on_ranks(2)
def test_ranks_that_each_unscale_the_share_that_they_step():
    wrapped, scaler = DistributedDataParallel(model := two_layers()), torch.amp.GradScaler("cpu", 1024)
    grads = gradtap.attach(wrapped, optimizer := sgd(model[-dist.get_rank()]), scaler=scaler)
    scaler.scale(loss_of(wrapped, dist.get_rank())).backward()
    expected = norm_of(model)
    scaler.unscale_(optimizer)
    assert 1024 * grads.norm() == expected


@on_ranks(2)
def test_whole_replicas_on_a_mesh_that_were_written_apart():
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    grads = gradtap.attach(model := fully_shard(two_layers(), mesh=mesh), sgd(model))
    loss_of(model, dist.get_rank()).backward()
    assert grads.norm() > 0
    for parameter in model.parameters():
        parameter.grad.div_(3 + dist.get_rank())
    with pytest.raises(gradtap.UnsupportedError, match="not alike on all ranks"):
        grads.norm()
