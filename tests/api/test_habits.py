"""Ordinary habits of scripts. Each gets the right value, a warning or a clear error, and trains as it would have."""

import copy
import io
import pickle
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations, prune

import gradtap
from tests.api.test_torch_loops import loss_of, norm_of, sgd, two_layers
from tests.harness.ranks import on_ranks
from tests.monitor.common import told


def mean_norm(model):
    flat = torch.cat([p.grad.flatten() for p in model.parameters()])
    dist.all_reduce(flat)
    return pytest.approx(float(flat.norm()) / dist.get_world_size())


# Ranks that do not share one gradient


@on_ranks(2)
def test_ddp_that_reduces_nothing_has_no_gradient_unless_the_script_averages():
    for by_hand in False, True:
        model = DistributedDataParallel(two_layers())
        grads = gradtap.attach(model, optimizer := sgd(model))
        with told() as warnings:
            for step in range(3):
                loss_of(model.module, step).backward()
                for p in model.parameters() if by_hand else ():
                    dist.all_reduce(p.grad.data.div_(2))
                if step and not by_hand:
                    with pytest.raises(gradtap.UnsupportedError, match=r"its own gradient.*model\.module\(x\)"):
                        grads.norm()
                else:  # Before its first step, the script may yet average.
                    assert grads.norm() == mean_norm(model)
                optimizer.step()
                optimizer.zero_grad()
        assert ["model.module(x)" in warning for warning in warnings] == [True] * (not by_hand)


def averaging(_, bucket):
    return default_hooks.allreduce_hook(None, bucket)


@on_ranks(2)
def test_communication_hooks():
    local_sgd = post_localSGD_hook.PostLocalSGDState(None, None, 2, post_local_gradient_allreduce=False)
    for state, hook, parts_at in [
        (local_sgd, post_localSGD_hook.post_localSGD_hook, 2),
        (None, averaging, 4),
        (None, default_hooks.allreduce_hook, 4),
        (None, lambda *_: None, 0),
    ]:
        if hook.__name__ == "<lambda>":
            unsharded = {"sharding_strategy": ShardingStrategy.NO_SHARD, "device_id": torch.device("cpu")}
            model = FullyShardedDataParallel(two_layers(), **unsharded)
        else:
            model = DistributedDataParallel(two_layers())
        grads = gradtap.attach(model, optimizer := sgd(model))
        model.register_comm_hook(state, hook)
        with told() as warnings:
            for step in range(4):
                loss_of(model, step).backward()
                if step < parts_at:
                    gathered = torch.cat([g.flatten() for g in grads.gather().values()])
                    assert grads.norm() == mean_norm(model) == float(gathered.norm())
                else:
                    with pytest.raises(gradtap.UnsupportedError, match=f"its own gradient.*{hook.__name__}"):
                        grads.norm()
                own = [piece.tensor for piece in grads.local().values()]
                assert float(torch.cat([g.flatten() for g in own]).norm()) == norm_of(model)
                optimizer.step()
                optimizer.zero_grad()
        assert [hook.__name__ in warning for warning in warnings] == [True] * (parts_at == 0)


@on_ranks(2)
def test_ddp_with_gradients_from_autograd_grad():
    model, seen = DistributedDataParallel(two_layers()), []
    grads = gradtap.attach(model, optimizer := sgd(model))
    grads.before_step(lambda g: seen.append(g.norm()))
    for step, by_hand in enumerate([True, True, False]):
        with model.no_sync():
            found = torch.autograd.grad(loss_of(model, step), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), found, strict=True):
            parameter.grad = gradient.clone()
            if by_hand:
                dist.all_reduce(parameter.grad.div_(2))
        if by_hand:
            optimizer.step()
            assert seen[-1] == norm_of(model)
    with pytest.raises(gradtap.UnsupportedError, match=r"its own gradient.*torch\.autograd\.grad"):
        optimizer.step()


# The model changes


def resize(model):
    model[1].weight.data, model[1].bias.data = torch.randn(5, 4), torch.randn(5)


CHANGES = {
    r"shape of '1.weight' from \(3, 4\) to \(5, 4\)": resize,
    "adding '2.weight'": lambda model: model.append(nn.Linear(3, 3)),
    "replacing or removing '1.weight'": lambda model: model.__setitem__(1, nn.Linear(4, 2)),
    "replacing or removing '0.weight'": lambda model: model.load_state_dict(two_layers().state_dict(), assign=True),
    "replacing or removing '1.bias'": lambda model: setattr(model[1], "bias", None),
}


@on_ranks(0)
def test_a_changed_model_asks_to_be_attached_again_and_then_keeps_its_hooks():
    for message, change in CHANGES.items():
        model, seen = two_layers(), []
        grads = gradtap.attach(model, optimizer := sgd(model))
        grads.before_step(lambda g, seen=seen: seen.append((g.step, g.norm())))
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        snapshot = grads.weights.snapshot()
        change(model)
        with pytest.raises(gradtap.UnsupportedError, match=f"{message}.*attach again"):
            grads.weights.norm()
        optimizer.param_groups[0]["params"] = list(model.parameters())
        gradtap.attach(model, optimizer)
        loss_of(model).backward()
        assert grads.names == [name for name, _ in model.named_parameters()]
        optimizer.step()
        assert seen[1:] == [(1, norm_of(model))]
        if change is resize:
            with pytest.raises(ValueError, match="take a new snapshot"):
                snapshot.gather()


@on_ranks(2)
def test_a_layer_that_is_added_under_a_wrapper():
    for wrap in DistributedDataParallel, fully_shard:
        model = wrap(inner := two_layers())
        grads = gradtap.attach(model, sgd(model))
        inner[0].extra = nn.Linear(3, 3).requires_grad_(False)
        loss_of(model).backward()
        assert len(grads.norms()) == 4
        inner[0].extra.requires_grad_()
        loss_of(model).backward()
        with pytest.raises(gradtap.UnsupportedError, match=r"adding '0\.extra\.weight'"):
            grads.norm()


@on_ranks(0)
def test_a_parameter_that_only_moves_is_followed():
    model = two_layers()
    grads = gradtap.attach(model, sgd(model))
    prune.l1_unstructured(model[0], "weight", 0.5)
    parametrizations.spectral_norm(model[1])
    loss_of(model).backward()
    assert grads.norm() == norm_of(model)
    with grads.materialize():
        model[0].weight_orig.grad.fill_(2.0)
    assert grads["0.weight"].unique().tolist() == model[0].weight_orig.grad.unique().tolist() == [2.0]


@on_ranks(0)
def test_materializing_after_all_of_a_layer_was_pruned():
    model = two_layers()
    grads = gradtap.attach(model, sgd(model))
    for _ in range(2):
        for name in "weight", "bias":
            prune.l1_unstructured(model[0], name, 0.2)
        loss_of(model).backward()
        with grads.materialize():
            model[0].bias_orig.grad.fill_(2.0)
        assert grads["0.bias"].unique().tolist() == [2.0]
        assert [name for name, _ in model[0].named_parameters()] == ["weight_orig", "bias_orig"]


@on_ranks(0)
def test_the_step_that_creates_a_checkpoints_state_is_not_counted():
    for taken in 0, 1, 3:
        model = two_layers()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(taken):
            loss_of(model).backward()
            optimizer.step()
        saved, fresh = get_optimizer_state_dict(model, optimizer), two_layers()
        grads = gradtap.attach(fresh, optimizer := torch.optim.AdamW(fresh.parameters()))
        set_optimizer_state_dict(fresh, optimizer, saved)
        assert grads.step == taken


@on_ranks(0)
def test_a_scaler_that_is_made_or_first_used_after_a_read():
    for is_made_early in False, True:
        model, scaler = two_layers(), torch.amp.GradScaler("cpu") if is_made_early else None
        grads = gradtap.attach(model, optimizer := sgd(model))
        loss_of(model).backward()
        assert grads.norm() == norm_of(model)
        optimizer.zero_grad()
        scaler = scaler or torch.amp.GradScaler("cpu")
        scaler.scale(loss_of(model)).backward()
        with pytest.raises(ValueError, match="scaler=scaler"):
            grads.norm()
        assert gradtap.attach(model, optimizer, scaler=scaler).norm() * 65536 == norm_of(model)
        grads.detach()


@on_ranks(2)
def test_converting_a_sharded_model_between_steps():
    mesh = init_device_mesh("cpu", (2,))
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    model, seen = parallelize_module(two_layers(), mesh, plan), []
    grads = gradtap.attach(model, optimizer := sgd(model))
    grads.after_backward(lambda g: seen.append(g["0.weight"]))
    for dtype in torch.float32, torch.float64, torch.float64:
        model.to(dtype)
        with pytest.raises(gradtap.PhaseError):
            grads.norm()
        optimizer.zero_grad()
        model(torch.ones(2, 4, dtype=dtype)).square().sum().backward()
        torch.testing.assert_close(seen.pop(), model[0].weight.grad.full_tensor())
        optimizer.step()


# Gradients that no ordinary backward brings


@on_ranks(0)
def test_gradients_that_are_added_by_hand_into_zeroed_buffers():
    model = two_layers()
    grads = gradtap.attach(model, optimizer := sgd(model), keep=True)
    loss_of(model).backward()
    for seed in 1, 2:
        kept = norm_of(model)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        assert grads.norm() == kept
        found = torch.autograd.grad(loss_of(model, seed), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), found, strict=True):
            parameter.grad += gradient
        assert grads.norm() == norm_of(model) != kept.expected


@on_ranks(0)
def test_an_unscaled_probe_and_an_update_without_a_step():
    model, scaler = two_layers(), torch.amp.GradScaler("cpu", growth_interval=1)
    grads = gradtap.attach(model, optimizer := sgd(model), scaler=scaler)
    for set_to_none in True, False:
        scaler.scale(loss_of(model)).backward()
        scaler.unscale_(optimizer)
        scaler.update()
        assert grads.norm() == norm_of(model)
        optimizer.zero_grad(set_to_none)
        loss_of(model, 1).backward()
        assert grads.norm() == norm_of(model)
        optimizer.zero_grad(set_to_none)
        scaler.scale(loss_of(model, 2)).backward()
        assert grads.norm() * scaler.get_scale() == norm_of(model)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none)


@on_ranks(0)
def test_skipping_with_an_optimizer_whose_zero_grad_takes_no_argument():
    class Fused(torch.optim.SGD):
        def zero_grad(self):
            super().zero_grad()

    model = two_layers()
    grads, before = gradtap.attach(model, optimizer := Fused(model.parameters(), 0.1)), model[0].bias.tolist()
    loss_of(model).backward()
    grads.skip_step()
    optimizer.step()
    assert model[0].bias.tolist() == before


# Copies and other libraries


@on_ranks(2)
def test_copies_of_what_is_attached_are_plain():
    model, scaler, calls = DistributedDataParallel(two_layers()), torch.amp.GradScaler("cpu"), []
    grads = gradtap.attach(model, optimizer := sgd(model), scaler=scaler)
    grads.after_backward(calls.append)
    torch.save((model, optimizer, scaler), file := io.BytesIO())
    assert b"gradtap" not in file.getvalue()
    weights = grads.weights.gather()
    twin, twin_optimizer, twin_scaler = copy.deepcopy((model, optimizer, scaler))
    twin_scaler.scale(loss_of(twin)).backward()
    twin_scaler.step(twin_optimizer)
    twin.double()
    assert b"gradtap" not in pickle.dumps(twin.module) and not calls and scaler._scale is None
    assert all(torch.equal(weights[name], p) and p.grad is None for name, p in model.module.named_parameters())


@on_ranks(0)
def test_a_quantized_weight_is_refused_and_its_adapter_reads():
    sys.path.append(str(Path(sys.prefix).with_name("bitsandbytes-0.51.0")))
    import bitsandbytes

    for base in bitsandbytes.nn.Linear4bit(64, 64), bitsandbytes.nn.Linear8bitLt(64, 64, has_fp16_weights=False):
        model = nn.Sequential(nn.Linear(4, 64), base.requires_grad_(False).to("cpu"))
        grads = gradtap.attach(model, sgd(model[0]))
        loss_of(model).backward()
        assert grads.norm() == norm_of(model[0]) and grads["1.weight"] is None
        with pytest.raises(gradtap.UnsupportedError, match=r"'1\.weight', which bitsandbytes has quantized"):
            grads.weights["1.weight"]


@on_ranks(0)
def test_a_copy_through_a_deepcopy_of_its_own_converts_itself():
    model = parametrizations.weight_norm(nn.Linear(4, 1))
    for _ in range(400):  # Nor do attachments that were dropped pile up.
        gradtap.attach(model, sgd(model))
    twin = copy.deepcopy(model).half()
    assert (twin.bias.dtype, model.to("cpu").bias.dtype) == (torch.float16, torch.float32)


@on_ranks(0)
def test_a_scripted_layer_and_keep_after_a_change():
    model = two_layers()
    if hasattr(torch.jit, "script"):  # torch 2.16 has removed it, and this file runs on 2.13 too
        model[0] = torch.jit.script(model[0])
    grads = gradtap.attach(model, optimizer := sgd(model), keep=True)
    loss_of(model).backward()
    assert grads.norm() == norm_of(model)
    loss_of(model.append(nn.Linear(3, 3))).backward()
    optimizer.step()
    with pytest.raises(gradtap.UnsupportedError, match="attach again"):
        grads.norm()


@on_ranks(0)
def test_scaled_backwards_that_do_not_meet_the_scaled_loss():
    model, scaler = two_layers(), torch.amp.GradScaler("cpu")
    bound_early = scaler.scale
    grads = gradtap.attach(model, optimizer := sgd(model), scaler=scaler)
    for _ in range(2):
        optimizer.zero_grad()
        bound_early(loss_of(model)).backward()
        assert grads.norm() * scaler.get_scale() == norm_of(model)

    output = model(torch.ones(4))
    (cached,) = torch.autograd.grad(scaler.scale((detached := output.detach().requires_grad_()).sum()), detached)
    for _ in range(2):
        optimizer.zero_grad()
        output.backward(cached, retain_graph=True)
        assert grads.norm() * scaler.get_scale() == norm_of(model)
    scaler.step(optimizer)
    scaler.update()

    optimizer.zero_grad()
    (other := torch.amp.GradScaler("cpu", init_scale=8.0)).scale(loss_of(model)).backward()
    with pytest.raises(ValueError, match="scaler=scaler"):
        grads.norm()
    assert gradtap.attach(model, optimizer, scaler=other).norm() * 8 == norm_of(model)


@on_ranks(0)
def test_unscaling_through_an_optimizer_that_is_not_attached_or_shares_parameters():
    for attached in (lambda model, used: None), (lambda model, used: [used, sgd(model)]):
        model, scaler = two_layers(), torch.amp.GradScaler("cpu")
        grads = gradtap.attach(model, attached(model, optimizer := sgd(model)), scaler=scaler)
        scaler.scale(loss_of(model)).backward()
        scaler.unscale_(optimizer)
        assert grads.norm() == norm_of(model)


@on_ranks(0)
def test_an_optimizer_that_counts_from_one_has_taken_no_step():
    optimizer = torch.optim.SGD([{"params": (model := two_layers()).parameters(), "step": 1}], 0.1)
    assert gradtap.attach(model, optimizer).step == 0
