"""`audit` on habits that are no faults, and on what the gallery's scripts do not reach."""

import warnings

import pytest
import torch
import torch._dynamo  # optimizers import it on first use, which would cost every forked rank a second
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradtap
from gallery.common import Model, adamw, batches, loss_of, micro_batches, mine
from tests.harness.ranks import on_ranks
from tests.harness.traffic import traffic
from tests.monitor.common import told


class Loop:
    def __init__(self, wrap=DistributedDataParallel, every=1, optimizer=adamw):
        torch.manual_seed(0)
        self.model = wrap(Model())
        self.optimizer = optimizer(self.model.parameters())
        self.grads = gradtap.attach(self.model, self.optimizer)
        self.audit = gradtap.audit(self.grads, every) if every else None

    def backward(self, batch):
        loss_of(self.model, batch).backward()

    def train(self, body=None, steps=4, clear=True):
        for _, batch in zip(range(steps), batches(), strict=False):
            (body or Loop.backward)(self, mine(batch))
            self.optimizer.step()
            if clear:
                self.optimizer.zero_grad()
        return self

    @property
    def is_sound(self):
        return (self.audit.findings, self.audit.steps, self.audit.unchecked) == ([], 4, {})

    @property
    def kinds(self):
        return [finding.kind for finding in self.audit.findings]


def clip_by_value(loop, batch):
    loop.backward(batch)
    for parameter in loop.model.parameters():
        parameter.grad.clamp_(-1e-3, 1e-3)


def clip_each_tensor(loop, batch):
    loop.backward(batch)
    for parameter in loop.model.parameters():
        nn.utils.clip_grad_norm_(parameter, 0.01)


def edit_between_micro_batches(loop, batch):
    for part in micro_batches(batch, 2):
        loop.backward(part)
        loop.grads.scale_(0.5)


def zero_without_a_trace(loop):
    for parameter in loop.model.parameters():
        if parameter.grad is not None:
            parameter.grad.data.zero_()


def sharpness_aware(loop, batch):
    loop.backward(batch)
    moves = [0.05 * parameter.grad for parameter in loop.model.parameters()]
    torch._foreach_add_([parameter.data for parameter in loop.model.parameters()], moves)
    loop.optimizer.zero_grad() if loop.grads.step < 2 else zero_without_a_trace(loop)
    loop.backward(batch)
    torch._foreach_sub_([parameter.data for parameter in loop.model.parameters()], moves)


def one_bad_batch(loop, batch):
    loop.backward(batch)
    if loop.grads.step == 1:
        loop.optimizer.zero_grad()


def a_probe(loop, batch):
    torch.autograd.grad(loss_of(loop.model.module, batch), list(loop.model.parameters()))
    loop.backward(batch)


def average_by_hand(loop, batch):
    with loop.model.no_sync():
        loop.backward(batch)
    for parameter in loop.model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= dist.get_world_size()


def skip_every_step(loop, batch):
    loop.backward(batch)
    loop.grads.skip_step()


def warm_up(loop, batch):
    loop.optimizer.param_groups[0]["lr"] = 1e-12 * loop.grads.step
    loop.backward(batch)


def overflow(loop, batch):
    loop.backward(batch)
    loop.grads.scale_(torch.inf if loop.grads.step == 3 else 1.0)


SOUND = [clip_by_value, clip_each_tensor, edit_between_micro_batches, sharpness_aware, one_bad_batch, a_probe]
SOUND += [average_by_hand, skip_every_step, warm_up, overflow]
COVERED = {
    edit_between_micro_batches: (4, ["the gradient was edited between micro-batches"]),
    sharpness_aware: (4, ["weights move between its backwards, as in SAM, so some may be probes"]),
    one_bad_batch: (4, ["the gradient did not come from backwards that the audit saw"]),
    skip_every_step: (0, ["that takes two applied steps"]),
    warm_up: (4, ["some had no update that was large enough to show"]),
    overflow: (3, ["it is not finite"]),
}


@on_ranks(3)
def test_ordinary_habits_are_no_faults():
    for habit in SOUND:
        loop = Loop().train(habit)
        assert loop.audit.findings == [], (habit.__name__, loop.audit.findings)
        steps, left_out = COVERED.get(habit, (4, []))
        assert (loop.audit.steps, list(loop.audit.unchecked.values())) == (steps, left_out), habit.__name__
    assert Loop(fully_shard).train(clip_each_tensor).is_sound

    def head_by_hand(loop, batch):
        loop.backward(batch)
        loop.model.module.head.bias.data -= 0.1 * loop.model.module.head.bias.grad

    assert Loop(optimizer=lambda parameters: adamw(list(parameters)[:-1])).train(head_by_hand).is_sound

    def compressed(model):
        model, state = DistributedDataParallel(model), powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return model

    loop = Loop(compressed).train()
    assert loop.kinds == [] and "powerSGD_hook changes the gradient" in str(loop.audit.unchecked)


@on_ranks(3)
def test_it_changes_no_bit_and_gathers_nothing():
    for wrap in (DistributedDataParallel, fully_shard):
        plain, state = Loop(wrap, every=0).train(), torch.get_rng_state()
        audited = Loop(wrap).train()
        assert torch.equal(state, torch.get_rng_state())
        for ours, theirs in zip(
            audited.grads.weights.gather().values(), plain.grads.weights.gather().values(), strict=True
        ):
            assert torch.equal(ours, theirs)
        assert (audited.audit.steps, audited.audit.unchecked) == (4, {})

    loop = Loop(every=3)
    with traffic() as seen:
        loop.train(steps=7)
    assert loop.audit.steps == 3
    assert seen.names and not [name for name in seen.names if "gather" in name]
    loop.audit.remove()
    assert loop.train().audit.steps == 3 and loop.grads._view.tap.engine.backward.recorder is None


@on_ranks(3)
def test_faults_come_once_on_all_ranks_and_stop_nothing():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loop = Loop(every=3).train(clear=False, steps=8)
    (finding,) = loop.audit.findings
    assert (finding.kind, finding.step) == ("leftover", 4)  # Step 3 had no earlier sketch to be explained by.
    assert [str(warning.message) for warning in caught] == [f"the audit found {finding}"] * (dist.get_rank() == 0)

    warnings.simplefilter("error", gradtap.GradtapWarning)

    def two_share_their_samples(loop, batch):
        loop.backward(next(batches()) if dist.get_rank() != 1 else batch)

    (finding,) = Loop(fully_shard).train(two_share_their_samples).audit.findings
    assert "ranks 0, 2 made the same contribution" in finding.message

    for zero, says in (
        (zero_without_a_trace, "only micro-batch 2 of 2 counts"),
        (lambda loop: loop.optimizer.zero_grad(set_to_none=False), "only the last 1 of 2 counts"),
    ):

        def zeroing_in_the_loop(loop, batch, zero=zero):
            for part in micro_batches(batch, 2):
                zero(loop)
                loop.backward(part)

        (finding,) = Loop().train(zeroing_in_the_loop).audit.findings
        assert finding.kind == "batches" and says in finding.message

    def clip_each_local_shard(loop, batch):
        loop.backward(batch)
        for parameter in loop.model.parameters():
            parameter.grad.to_local().div_(parameter.grad.to_local().norm())

    assert Loop(fully_shard).train(clip_each_local_shard).kinds == ["clipping"]

    def one_rank_adds_noise(loop, batch):
        loop.backward(batch)
        loop.model.module.head.bias.grad.add_(0.01 * (dist.get_rank() == 1))

    (finding,) = Loop().train(one_rank_adds_noise).audit.findings
    assert (finding.kind, finding.parameters) == ("replicas", ["head.bias"])


@on_ranks(2)
def test_one_lost_micro_batch_among_256_is_found():
    for dtype, lost in (torch.float32, None), (torch.float32, 77), (torch.bfloat16, None):
        torch.manual_seed(0)
        model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)).to(dtype))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        audit = gradtap.audit(gradtap.attach(model, optimizer))
        torch.manual_seed(dist.get_rank())
        for micro in range(256):
            before = [parameter.grad.clone() for parameter in model.parameters()] if micro == lost else ()
            model.require_backward_grad_sync = micro == 255
            model(torch.randn(4, 16, dtype=dtype)).square().mean().backward()
            for parameter, old in zip(model.parameters(), before, strict=False):
                parameter.grad.copy_(old)
        optimizer.step()
        assert [finding.message[:30] for finding in audit.findings] == ["micro-batch 78 of 256 is lost."] * bool(lost)
        assert any("single micro-batch" in what for what in audit.unchecked) == (dtype is torch.bfloat16)


@pytest.mark.quick
@on_ranks(0)
def test_bad_arguments():
    model = Model()
    grads = gradtap.attach(model, adamw(model.parameters()))
    for arguments, message in [
        ((model,), "takes what gradtap.attach"),
        ((grads.weights,), "takes gradients, not weights"),
        ((grads, 0), "every must be a whole number"),
        ((gradtap.attach(Model()),), "needs the optimizer"),
    ]:
        with pytest.raises(ValueError, match=message):
            gradtap.audit(*arguments)


def clearing(steps, ranks=(0, 1)):
    """A body whose first micro-batch is thrown away at these steps."""

    def body(loop, batch):
        with loop.model.no_sync():
            loop.backward(batch)
        if loop.grads.step in steps and dist.get_rank() in ranks:
            loop.optimizer.zero_grad()
        loop.backward(batch)

    return body


@pytest.mark.filterwarnings("ignore::gradtap.GradtapWarning")
@on_ranks(2)
def test_micro_batches_lost_on_one_rank_and_a_bad_patch_before_a_late_fault():
    assert Loop().train(clearing(range(4), ranks=[1])).kinds == ["batches"]
    loop, body = Loop(), clearing({*range(4, 11), *range(18, 32)} - {22})
    for _ in range(8):
        loop.train(body)
    assert [(finding.kind, finding.step) for finding in loop.audit.findings] == [("batches", 27)]


@on_ranks(0)
def test_an_audit_that_can_see_nothing_any_more_says_so():
    def replace(model):
        model.load_state_dict({name: one.clone() for name, one in model.state_dict().items()}, assign=True)

    for spoil, says in (replace, "attach again"), (lambda model: model.bias.data.fill_(torch.nan), "for 50 steps"):
        optimizer = torch.optim.SGD((model := nn.Linear(4, 4)).parameters(), 0.1)
        gradtap.audit(gradtap.attach(model, optimizer))
        with told() as texts:
            for step in range(60):
                step == 3 and spoil(model)
                model(torch.randn(8, 4)).square().mean().backward()
                optimizer.step(), optimizer.zero_grad()
        assert len(texts) == 1 and says in texts[0], texts


@on_ranks(1)
def test_updates_too_small_to_show_are_listed_as_not_checked():
    def slow(parameters):
        *rest, last = parameters
        return torch.optim.SGD([{"params": rest}, {"params": [last], "lr": 1e-12}], 0.1)

    audit = Loop(optimizer=slow).train().audit
    assert audit.findings == [] and "the weights move" not in audit.passed
    assert list(audit.unchecked) == ["whether the weights move"]
