"""Names, arguments and the ways of torch's optimizers, none of which needs a second rank."""

import copy
import gc
import io
import math
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import gradtap
from gradtap.ops import memory
from tests.harness.ranks import on_ranks
from tests.harness.run import Run
from tests.setups.pytorch import SETUPS

pytestmark = pytest.mark.quick
alone = on_ranks(0)


def after_backward(**recipe):
    run = Run(SETUPS[0], accumulation=1, **recipe)
    run.backward(0)
    return run, run.grads


def linear(kind=torch.optim.Adam, **options):
    model = nn.Linear(3, 2)
    return model, kind(model.parameters(), **options), lambda: model(torch.ones(3)).square().sum().backward()


@alone
def test_names_and_keys():
    run, grads = after_backward()
    model = run.job.model
    tied = grads["embed.weight"]
    for key in ("head.weight", "module.embed.weight", "_orig_mod.module.head.weight", model.head.weight):
        assert key in grads and torch.equal(grads[key], tied)
    assert "head.weight" not in grads.names and len(grads) == len(run.parameters)
    assert "blocks.0.up.weight" not in grads and grads["blocks.0.up.weight"] is None
    assert torch.equal(grads.weights["blocks.0.up.weight"], model.blocks[0].up.weight)
    assert grads["unused.bias"] is None and grads.norms()["unused.bias"] == 0.0
    assert 3 not in grads and torch.ones(2) not in grads
    with pytest.raises(KeyError, match=r"Did you mean 'embed\.weight'") as caught:
        grads["embed.wieght"]
    assert isinstance(caught.value, gradtap.GradtapError)
    with pytest.raises(KeyError, match="not a parameter of the attached model"):
        grads[model.gain.data]


@alone
def test_wrappers_leave_the_names_and_a_users_own_module_keeps_its():
    model = nn.ModuleDict({"module": checkpoint_wrapper(nn.Linear(2, 2))})
    grads = gradtap.attach(torch.compile(nn.DataParallel(model), backend="eager"), torch.optim.Adam(model.parameters()))
    assert grads.names == ["module.weight", "module.bias"]


@alone
def test_select():
    run, grads = after_backward()
    model = run.job.model
    assert grads.select("*.lora_?.*").names == [f"blocks.{i}.lora_{x}.weight" for i in "01" for x in "ab"]
    assert grads.select(model.blocks[1].down, model.gain).names == [
        "gain",
        "blocks.1.down.weight",
        "blocks.1.down.bias",
    ]
    assert grads.select("blocks.0").select("*bias").names == [f"blocks.0.{m}.bias" for m in ("norm", "up", "down")]
    assert grads.select("head.*").weights.names == ["embed.weight"]
    for patterns, message in [(("gain", "lora"), "matches no parameter"), (("*up.weight",), "frozen"), ((), "nothing")]:
        with pytest.raises(gradtap.GradtapError, match=message):
            grads.select(*patterns)
    with pytest.raises(KeyError, match="not in this selection"):
        grads.select("gain")["embed.weight"]


@alone
def test_grouped_statistics():
    run, grads = after_backward()
    assert list(grads.stats(by="layer")) == ["gain", "embed", "blocks.0", "blocks.1", "unused"]
    assert list(grads.stats(by=1)) == ["gain", "embed", "blocks", "unused"]
    biases = [p.grad for name, p in run.parameters.items() if name.endswith("bias") and p.grad is not None]
    by_group = grads.stats(by="group")
    assert by_group["group 1"].norm == pytest.approx(float(torch.cat(biases).norm()))
    assert by_group["group 1"].absent == 3
    header, *rows = str(by_group).splitlines()
    assert header.split() == ["name", "numel", "norm", "mean", "std", "min", "max", "zeros", "nonfinite", "absent"]
    assert [row[:7] for row in rows] == ["group 0", "group 1"]


@alone
def test_a_nan_shows_and_a_mask_clears_it():
    _, grads = after_backward()
    grads["blocks.0.norm.bias"] = torch.tensor([math.nan, math.inf, 0, 1e-20, -3, 1e9, 1])
    stat, found = grads.stats()["blocks.0.norm.bias"], grads.histograms()["blocks.0.norm.bias"]
    assert (stat.nonfinite, stat.zeros, found.nonfinite, found.zeros) == (2, 1, 2, 1)
    assert (found.positive[0], found.positive[-1], found.negative[found.edges.index(2)]) == (1, 1, 1)
    assert all(map(math.isnan, (stat.norm, stat.max, grads.norm(), grads.norm(math.inf), grads.clip_norm_(1e-3))))
    grads.mask_({"blocks.0.norm.bias": torch.arange(7) == 4})
    assert grads.norms()["blocks.0.norm.bias"] == 3


@alone
def test_bad_edits_write_nothing():
    _, grads = after_backward()
    _, other = after_backward()
    freed = torch.ones(1)
    freed.untyped_storage().resize_(0)  # as Gemini leaves a parameter
    before, good = grads.gather(), {"gain": torch.ones(1)}
    for edit, kind, message in [
        (lambda: grads.update({**good, "embed.weight": torch.ones(7, 11)}), ValueError, r"shape \(11, 7\)"),
        (lambda: grads.update({**good, "nope": torch.ones(1)}), KeyError, "nope"),
        (lambda: grads.update({**good, "blocks.0.up.weight": torch.ones(13, 7)}), ValueError, "frozen"),
        (
            lambda: grads.update({"head.weight": torch.ones(11, 7), "embed.weight": torch.zeros(11, 7)}),
            ValueError,
            "twice",
        ),
        (lambda: grads.update({"gain": freed}), ValueError, "no storage"),
        (lambda: grads.scale_(freed), ValueError, "no storage"),
        (lambda: grads.update([good]), ValueError, "expected a dict"),
        (lambda: grads.__setitem__("gain", None), ValueError, "must be a tensor"),
        (lambda: grads.mask_({"embed.weight": torch.ones(11)}), ValueError, r"mask\[:, None\]"),
        (lambda: grads.scale_({"gain": 2, "embed.weight": "half"}), ValueError, "must be a number"),
        (lambda: grads.clip_value_(-1), ValueError, "zero or more"),
        (lambda: grads.clip_norm_(1, ord=0), ValueError, "positive"),
        (lambda: grads.add_(other.snapshot()), ValueError, "another model"),
        (lambda: grads.add_(grads.select("gain").snapshot()), ValueError, "select"),
        (lambda: grads.copy_(good), ValueError, "update"),
        (lambda: grads.deliver({"gain": torch.ones(2)}), ValueError, "local gradient"),
        (lambda: grads.stats(by="block"), ValueError, "'layer'"),
        (lambda: grads.gather(dst=1), ValueError, "not one of"),
        (lambda: grads.gather(device="gpu"), ValueError, "device="),
    ]:
        with pytest.raises(kind, match=message) as caught:
            edit()
        assert isinstance(caught.value, gradtap.GradtapError)
    assert all(value is None or torch.equal(value, before[name]) for name, value in grads.items())


@alone
def test_what_cannot_fit_is_refused():
    _, grads = after_backward()
    memory.available_bytes = lambda device: 1000
    for call in (grads.gather, grads.materialize().__enter__):
        with pytest.raises(gradtap.GradtapError, match=r"needs .* 1\.0 kB is free") as caught:
            call()
        assert "select" in str(caught.value) and "items" in str(caught.value)
    assert len(dict(grads.items())) == len(grads)


@alone
def test_materialize_takes_a_replaced_parameter_and_refuses_other_edits():
    run, grads = after_backward()
    model, own = run.job.model, run.job.model.embed.weight
    with grads.select("embed", "gain").materialize():
        assert model.head.weight is model.embed.weight is not own
        model.head.weight = nn.Parameter(torch.ones(11, 7))
        model.gain.grad = None
        for refused in (grads.zero_, grads.materialize().__enter__):
            with pytest.raises(gradtap.PhaseError, match="materialize"):
                refused()
    assert model.head.weight is own and own.eq(1).all() and grads["gain"] == 0
    with pytest.raises(ValueError, match="shape"), grads.materialize():
        model.gain.data = torch.ones(2)


@alone
def test_fp64_sparse_and_channels_last():
    model = nn.ModuleDict({"table": nn.Embedding(5, 3, sparse=True), "conv": nn.Conv2d(3, 4, 2).double()})
    model.conv.to(memory_format=torch.channels_last)
    grads = gradtap.attach(model, torch.optim.SGD(model.parameters()))
    (model.table(torch.tensor([1, 1, 3])).sum() + model.conv(torch.rand(1, 3, 4, 4).double()).sum()).backward()
    assert torch.equal(grads["table.weight"], model.table.weight.grad.to_dense())
    expected = model.conv.weight.grad * model.conv.weight
    grads.select("conv").mul_(grads.weights)
    assert grads["conv.weight"].dtype == torch.float64 and torch.equal(grads["conv.weight"], expected)
    with pytest.raises(gradtap.UnsupportedError, match="sparse"):
        grads.zero_()


@alone
def test_no_stale_gradient_passes():
    model, optimizer, backward = linear(torch.optim.SGD)
    backward()
    optimizer.step()
    grads = gradtap.attach(model, optimizer)
    with pytest.raises(gradtap.PhaseError, match="Attach before backward"):
        grads.norm()
    backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    torch.autograd.grad(model(torch.ones(3)).sum(), model.weight)
    with pytest.raises(gradtap.PhaseError, match="already stepped"):
        grads.norm()
    backward()
    optimizer.zero_grad()
    with pytest.raises(gradtap.PhaseError, match="cleared"):
        grads.norm()
    model.bias.register_hook(lambda _: grads.norm())
    with pytest.raises(gradtap.PhaseError, match="inside backward"):
        backward()


@alone
def test_a_scaler_that_was_not_passed():
    model, optimizer, _ = linear()
    grads, scaler = gradtap.attach(model, optimizer), torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.ones(3)).sum()).backward()
    with pytest.raises(ValueError, match="scaler=scaler"):
        grads.norm()
    assert gradtap.attach(model, optimizer, scaler=scaler)["bias"].tolist() == [1, 1]


@alone
def test_closures_and_gradients_set_by_hand():
    model, optimizer, backward = linear(torch.optim.LBFGS, max_iter=3)
    grads, seen = gradtap.attach(model, optimizer, keep=True), []
    grads.before_step(lambda g: seen.append(g.norm()))

    def closure():
        optimizer.zero_grad()
        backward()
        return model(torch.ones(3)).square().sum().detach()

    optimizer.step(closure)
    assert seen == [grads.norm()] and grads.step == 1

    model, optimizer, _ = linear()
    gradtap.attach(model, optimizer).before_step(lambda g: seen.append(g.norm()))
    get_optimizer_state_dict(model, optimizer)  # steps once, only to create the state
    model.bias.grad = torch.tensor([3.0, 4.0])
    optimizer.step()
    assert seen[1:] == [5]


@alone
def test_unfreezing():
    run, grads = after_backward()
    weight = run.job.model.blocks[0].up.weight.requires_grad_()
    run.job.optimizer.add_param_group({"params": [weight]})
    run.job.step()
    run.backward(0)
    assert "blocks.0.up.weight" in grads.names
    assert grads.stats(by="group")["group 2"].norm == pytest.approx(float(weight.grad.norm()))


@alone
def test_a_resumed_optimizer_gives_the_step():
    run = Run(SETUPS[0], accumulation=1)
    run.step(), run.step()
    resumed = Run(SETUPS[0])
    resumed.job.optimizer.load_state_dict(run.job.optimizer.state_dict())
    assert resumed.grads.step == 2
    with pytest.raises(gradtap.PhaseError):
        resumed.grads.norm()


@alone
def test_an_optimizer_with_a_tensor_in_its_state():
    model, optimizer, backward = linear()
    optimizer.state["k"] = torch.zeros(1)  # as MADGRAD has
    grads = gradtap.attach(model, optimizer)
    backward()
    optimizer.step()
    assert grads.step == 1


@alone
def test_the_model_can_be_copied_saved_and_freed():
    model, optimizer, backward = linear()
    grads = gradtap.attach(model, optimizer, keep=True)
    torch.save(model, io.BytesIO())
    copy.deepcopy(model)(torch.ones(3)).sum().backward()
    with pytest.raises(gradtap.PhaseError):
        grads.norm()
    backward()
    optimizer.step()
    alive = weakref.ref(model.weight)
    del model, optimizer, backward, grads
    gc.collect()
    assert alive() is None


@alone
def test_detach_leaves_nothing_behind():
    model, optimizer, backward = linear()
    scaler = torch.amp.GradScaler("cpu")
    grads = gradtap.attach(model, optimizer, scaler=scaler)
    gradtap.attach(model, optimizer, scaler=scaler)
    assert len(model.weight._backward_hooks) == len(optimizer._optimizer_step_pre_hooks) == 1
    backward()
    snapshot = grads.snapshot()
    grads.detach()
    assert not (model.weight._backward_hooks or model.weight._post_accumulate_grad_hooks or "step" in vars(scaler))
    assert not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
    assert repr(grads) == "<Gradients: detached>"
    assert gradtap.attach(model, optimizer).cosine(snapshot) == pytest.approx(1)
