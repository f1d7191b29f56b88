"""`check` goes from a NaN to the operation, the line and the sample, and `--from` looks closer at a step."""

import json
import shlex
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from gallery.common import adamw
from gradtap import cli
from tests.cli.forked import checked, kinds


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 8), nn.Linear(8, 8)

    def forward(self, x, divisors, hidden):
        scores = self.first(x).masked_fill(hidden, -torch.inf).softmax(-1)
        return self.second(scores) / divisors  # The line that divides.


LINE = f"tests/cli/test_nonfinite.py:{Net.forward.__code__.co_firstlineno + 2}"


def batch(spoil=None):
    given = {"x": torch.randn(6, 4), "divisors": torch.ones(6, 1), "hidden": (torch.arange(8) > 5).repeat(6, 1)}
    if spoil:
        given[spoil[0]][4] = spoil[1]
    return given


def train(spoil=None, at=12, scaler=None, prepare=lambda model: model):
    """The second micro-batch of the last rank is spoilt, in its sample 4."""
    torch.manual_seed(0)
    model, rank, last = prepare(Net()), *((dist.get_rank(), 1) if dist.is_initialized() else (0, 0))
    model, scaler = DistributedDataParallel(model) if last else model, scaler or torch.amp.GradScaler(enabled=False)
    optimizer = adamw(model.parameters())
    torch.manual_seed(rank)
    for step in range(50):
        for micro in range(2):
            with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
                output = model(**batch(spoil if (step, micro, rank) == (at, 1, last) else None))
            scaler.scale(output.float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@pytest.mark.parametrize("flags", [("--steps", 20), ("--from", 12)])
def test_a_late_nan_is_followed_to_its_line_and_its_sample(flags):
    result = checked(lambda: train(("divisors", 0)), flags=flags)
    (found,) = result.findings
    assert (found.kind, found.step, found.rank, found.micro_batch, found.sample) == ("nonfinite", 12, 1, 1, 4)
    assert found.location == LINE and "It begins in div at" in found.message and " and 0. " in found.message


@pytest.mark.parametrize(
    ("spoil", "says"),
    [(("hidden", True), "It begins in softmax"), (("x", torch.nan), "the batch or a buffer: linear in first")],
    ids=["a row that is masked whole", "the data"],
)
def test_a_mask_is_not_blamed(spoil, says):
    (found,) = checked(lambda: train(spoil, at=1), 0).findings
    assert (found.kind, found.sample) == ("nonfinite", 4) and says in found.message


def test_a_weight_that_starts_as_nan_is_named():
    def spoil(model):
        model.second.weight.data[3, 1] = torch.nan
        return model

    (found,) = checked(lambda: train(prepare=spoil), 0).findings
    assert found.parameters == ["second.weight"] and "nan at [3, 1]" in found.message


def test_a_routine_overflow_is_not_blamed_and_a_scale_that_never_works_is():
    result = checked(lambda: train(scaler=torch.amp.GradScaler("cpu", 2.0**30)), 0)
    assert kinds(result) == [] and result.trial.steps == 3 and "the gradient at step 0" in str(result.left_out)
    (found,) = checked(lambda: train(scaler=torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=0.999)), 0).findings
    assert found.kind == "nonfinite" and "No step has been finite" in found.message


def test_a_compiled_model_is_traced_from_the_step_that_is_named():
    def script():
        train(("divisors", 0), at=1, prepare=lambda model: torch.compile(model, backend="aot_eager"))

    assert checked(script, 0).findings[0].message.endswith("gradtap check --from 1.")
    assert checked(script, 0, flags=("--from", 1)).findings[0].location == LINE


def test_a_finite_step_has_its_samples_listed():
    def script():
        train(("divisors", 0.01))

    (note,) = (result := checked(script, flags=("--from", 12))).trial.notes
    assert kinds(result) == [] and (note.kind, note.step, note.rank, note.micro_batch, note.sample) == (
        "samples",
        12,
        1,
        1,
        4,
    )
    assert "of 24 samples" in note.message
    assert "ended before step 99" in checked(script, 0, flags=("--from", 99)).error


@pytest.mark.parametrize(("flags", "begins"), [((), 2), (("--from", 10), 10)])
def test_a_note_from_inside_a_forward_has_that_forwards_step(flags, begins):
    def script():
        optimizer = adamw((model := nn.Linear(4, 4)).parameters())
        for step in range(20):
            output = model(torch.randn(6, 4))
            (output * (output[:, :1].softmax(-1) if step >= begins else 1)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    result = checked(script, 0, flags=flags)
    assert [note.step for note in result.trial.notes if note.kind == "zero"] == [begins]


def test_a_samples_norm_is_that_of_its_own_gradient():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3, bias=False))

    model, tokens = build(), torch.randint(9, (5, 7))
    each = [torch.autograd.grad(model(row).square().sum(), list(model.parameters())) for row in tokens]
    norms = [float(nn.utils.get_total_norm(gradients)) for gradients in each]

    def script():
        optimizer = adamw((model := build()).parameters())
        for _ in range(4):
            model(tokens).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    (note,) = checked(script, 0, flags=("--from", 0)).trial.notes
    assert all(f"sample {sample}: {norm:.3g}" in note.message for sample, norm in enumerate(norms)), (note, norms)


def test_torchs_own_layers_are_traced_inside_a_wrapper():
    def script():
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        model[2].weight.data[0, 3] = torch.nan
        model, optimizer = DistributedDataParallel(model), adamw(model.parameters())
        for _ in range(4):
            model(torch.rand(6, 4)).square().mean().backward()
            optimizer.step()

    assert checked(script).findings[0].parameters == ["2.weight"]


def test_a_position_in_time_is_not_taken_for_the_sample():
    def script():
        optimizer, x = adamw((model := nn.GRU(8, 8)).parameters()), torch.randn(12, 4, 8)
        x[9, 2] = torch.nan
        for _ in range(4):
            model(x)[0].sum().backward()
            optimizer.step()

    (found,) = checked(script, 0).findings
    assert (found.kind, found.sample) == ("nonfinite", None) and "at [9, 2, 0]" in found.message


ENDS_AT_A_NAN = """
import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(9):
    x = torch.ones(6, 4)
    x[4] = float("nan") if step == 5 else 1
    loss = model(x).square().mean()
    assert loss.isfinite()
    (loss * (float("nan") if step == 2 else 1)).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_the_command_of_a_guarded_run_leads_to_a_nan_at_which_the_script_ends(tmp_path, capfd):
    command = [sys.executable, "-c", ENDS_AT_A_NAN]
    assert cli.main(["run", "--guard", "--watch", str(tmp_path), "--", *command]) == 1
    assert f"gradtap check --from 2 --guard -- {shlex.quote(sys.executable)}" in capfd.readouterr().err
    assert cli.main(["check", "--json", "--from", "4", "--guard", "--", *command]) == 1
    (found,) = json.loads(capfd.readouterr().out)["findings"]
    assert (found["kind"], found["step"], found["sample"]) == ("nonfinite", 5, 4)


def test_the_memory_on_which_a_pipeline_infers_its_shapes_is_not_blamed():
    def loss_with_a_backward_of_its_own(output, target):
        """As a chunked loss has."""
        if (hidden := output.detach().requires_grad_(output.requires_grad)).requires_grad:
            (hidden - target).square().mean().backward()
            return (output * hidden.grad).sum()
        return output.sum()

    def script():
        torch.use_deterministic_algorithms(True)  # That fills such memory with NaN.
        model, rank = nn.Sequential(), dist.get_rank()
        model.add_module(f"stage{rank}", nn.Linear(4, 4))
        schedule = ScheduleGPipe(PipelineStage(model, rank, 2, torch.device("cpu")), 2, loss_with_a_backward_of_its_own)
        optimizer = adamw(model.parameters())
        for _ in range(8):
            schedule.step(target=torch.randn(6, 4)) if rank else schedule.step(torch.randn(6, 4))
            optimizer.step()
            optimizer.zero_grad()

    assert kinds(result := checked(script)) == [] and result.trial.steps == 3, result


def with_a_root(*, skips=False, scale=0, spoilt=0.0, first=0):
    """At batch 5, sample 4 makes a gradient that is not finite, from a finite loss. At the next, sample 1 is large."""
    torch.manual_seed(0)
    optimizer = adamw((model := nn.Linear(4, 4)).parameters())
    scaler = torch.amp.GradScaler("cpu", scale or 1, enabled=bool(scale))
    for parameter in model.parameters() if first else ():
        optimizer.state[parameter] = {"step": torch.tensor(float(first)), "exp_avg": torch.ones_like(parameter)}
        optimizer.state[parameter]["exp_avg_sq"] = torch.ones_like(parameter)
    for number in range(first, 30):
        factors = torch.ones(6, 1)
        factors[4], factors[1] = spoilt if number == 5 else 1, 50 if number == 6 else 1
        with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
            output = model(torch.randn(6, 4))
        scaler.scale((output.float() * factors).square().sum(1).sqrt().mean()).backward()
        if not (skips and number == 5):
            scaler.step(optimizer)
            scaler.update()
        optimizer.zero_grad()


@pytest.mark.parametrize("options", [{"skips": True}, {"scale": 256}], ids=["skips", "fp16"])
def test_a_nan_from_backward_is_found_although_no_step_takes_it(options):
    (found,) = checked(lambda: with_a_root(**options), 0, flags=("--from", 5)).findings
    assert (found.kind, found.step, found.micro_batch, found.sample) == ("nonfinite", 5, 0, 4)
    assert "the backward of sqrt" in found.message and ("thrown" in found.message) == ("skips" in options)


def test_the_samples_are_those_that_the_step_takes_even_if_it_overflows():
    (note,) = checked(lambda: with_a_root(skips=True, spoilt=1e3), 0, flags=("--from", 5)).trial.notes
    assert (note.micro_batch, note.sample) == (0, 1) and "of 6 samples" in note.message
    result = checked(lambda: with_a_root(scale=256, spoilt=1e6), 0, flags=("--from", 5))
    assert kinds(result) == [] and [note.sample for note in result.trial.notes] == [4]


def test_a_job_that_resumes_past_the_step_gets_no_verdict():
    assert "the job begins at step 8" in checked(lambda: with_a_root(first=8), 0, flags=("--from", 5)).error
    assert kinds(checked(lambda: with_a_root(first=8), 0, flags=("--from", 8))) == []


def test_a_model_that_steps_more_seldom_is_checked_from_where_it_is():
    def script():
        torch.manual_seed(0)
        critic, actor = nn.Linear(4, 4), nn.Linear(4, 2)
        turns = [(model, adamw(model.parameters())) for model in (critic, actor)]
        for number in range(40):
            for model, optimizer in turns[: 1 + (number % 2 == 0)]:
                model(torch.randn(6, 4)).square().mean().backward()
                optimizer.step(), optimizer.zero_grad()

    result = checked(script, 0, flags=("--from", 10))
    assert kinds(result) == [] and len(result.trial.models) == 2, result
    ((what, why),) = result.left_out.items()
    assert what == f"step 10 of {list(result.trial.models)[1]}" and "audited at earlier steps" in why


def test_an_infinity_that_is_masked_or_in_an_inputs_gradient_is_not_blamed():
    def masked():
        torch.manual_seed(0)
        optimizer, scaler = adamw((model := nn.Linear(4, 4)).parameters()), torch.amp.GradScaler("cpu", 2.0**22)
        for _ in range(30):
            with torch.autocast("cpu", torch.float16):
                scaler.scale(model(torch.randn(6, 4)).relu().float().sqrt().mean()).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()

    class Roots(nn.Linear):
        def forward(self, x):
            return super().forward(x.sqrt()).square().mean()

    def adversarial():
        torch.manual_seed(0)
        optimizer = adamw((model := Roots(4, 4)).parameters())
        for _ in range(12):
            model(x := torch.randn(6, 4).relu().requires_grad_()).backward()
            optimizer.zero_grad()
            model((x + 0.01 * x.grad.sign()).detach().relu()).backward()
            optimizer.step(), optimizer.zero_grad()

    assert kinds(checked(masked, 0)) == kinds(checked(adversarial, 0)) == []


def root(output):
    return output.square().sum(1).sqrt()


class Head(nn.Linear):
    """Its slope is infinite for a sample of zeros."""

    def __init__(self, head):
        super().__init__(4, 4, bias=False)
        self.head = head

    def forward(self, x):
        return self.head(super().forward(x)).mean()


HEADS = {
    "acos": lambda output: torch.acos(1 - output.tanh().square().mean(1)),
    "recomputed": lambda output: checkpoint(root, output, use_reentrant=False),
    "reentrant": lambda output: checkpoint(root, output, use_reentrant=True),
}


@pytest.mark.parametrize("case", [*HEADS, "input", "plain tensor", "second model"])
def test_a_nan_that_the_script_keeps_from_the_step(case):
    def script():
        torch.manual_seed(0)
        gain, other = torch.ones(6, 1, requires_grad=case == "plain tensor"), nn.Linear(4, 1)
        model = Head(HEADS.get(case) or (lambda output: root(output * gain)))
        optimizer, others = adamw([*model.parameters(), *[gain] * gain.requires_grad]), adamw(other.parameters())
        for step in range(12):
            x = torch.randn(6, 4).index_fill(0, torch.tensor([2]), float(step != 1))
            model(x.requires_grad_(case == "input")).backward()
            if model.weight.grad.isfinite().all():
                optimizer.step()
            optimizer.zero_grad()
            if case == "second model":
                other(x).square().mean().backward()
                others.step(), others.zero_grad()

    (found,) = checked(script, 0).findings
    assert (found.kind, found.step, found.sample) == ("nonfinite", 1, 2)
    assert f"backward of {'acos' if case == 'acos' else 'sqrt'}" in found.message.lower()


class Mixed(nn.Linear):
    def __init__(self, case):
        super().__init__(4, 8)
        self.case, self.gate = case, nn.Parameter(torch.ones(()))

    def forward(self, x, step):
        hidden = super().forward(x.sqrt() if self.case == "attack" else x)
        if self.case == "gate":  # Its gradient is added up in fp16, and comes out in fp32.
            return (x.half() * self.gate).float().square().mean() + 1e-3 * hidden.float().mean()
        if self.case == "prototypes":
            prototypes = torch.cat([torch.randn(2, 8), hidden[2:3].detach() + (step != 1)])
            return self.gate * (hidden[:, None] - prototypes).square().sum(-1).sqrt().mean() / 1e4
        hidden = hidden.relu()  # It masks the root's infinity.
        return (hidden * 40).float().square().mean() * self.gate + 1e-3 * hidden.float().sqrt().mean()


@pytest.mark.parametrize("case", ["gate", "branches", "attack", "prototypes"])
def test_in_fp16_a_routine_overflow_is_told_from_a_root_of_zero(case):
    def script():
        torch.manual_seed(0)
        optimizer, scaler = adamw((model := Mixed(case)).parameters()), torch.amp.GradScaler("cpu", 2.0**18)
        for step in range(60):
            x = torch.randn(64, 4).relu()
            with torch.autocast("cpu", torch.float16):
                if case == "attack":
                    model(x.requires_grad_(), step).backward()
                    optimizer.zero_grad()
                loss = model(x.detach(), step)
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()

    assert kinds(checked(script, 0)) == ["nonfinite"] * (case == "prototypes")


def test_a_second_model_that_counts_from_zero_does_not_hide_a_resume_past_the_step():
    def script():
        resumed, plain = nn.Linear(4, 4), nn.Linear(4, 2)
        turns = (resumed, adamw(resumed.parameters())), (plain, torch.optim.SGD(plain.parameters(), 0.01))
        for one in resumed.parameters():
            turns[0][1].state[one] = {"step": torch.tensor(8.0), "exp_avg": 0 * one.data, "exp_avg_sq": one.data**2}
        for model, optimizer in turns * 20:
            model(torch.randn(6, 4)).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()

    assert "the job begins at step 8" in checked(script, 0, flags=("--from", 5)).error


@pytest.mark.parametrize("case", ["hook", "nobody's"])
def test_beside_a_second_model_a_nan_that_reaches_no_optimizer_is_not_blamed(case):
    def script():
        torch.manual_seed(0)
        gain = nn.Parameter(torch.arange(4.0))
        model, other = Head(root if case == "hook" else lambda output: (output * gain.sqrt()) ** 2), nn.Linear(4, 1)
        if case == "hook":
            model.weight.register_hook(torch.nan_to_num)
        turns = [(one, adamw(one.parameters())) for one in (other, model)]
        for one, optimizer in turns * 12:
            one(torch.randn(6, 4).index_fill(0, torch.tensor([2]), 0)).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()

    assert kinds(checked(script, 0)) == []


def test_under_fsdp2_a_nan_is_traced_in_the_model_that_steps_second():
    def script():
        torch.manual_seed(0)
        encoder, decoder = (fully_shard(nn.Linear(4, 4)) for _ in range(2))
        optimizers = [adamw(one.parameters()) for one in (decoder, encoder)]
        torch.manual_seed(dist.get_rank())
        for _ in range(12):
            code = encoder(torch.randn(6, 4))
            (decoder(code).square().mean() + root(code - code.detach()).sum()).backward()
            for optimizer in optimizers:
                optimizer.step(), optimizer.zero_grad()

    assert "the backward of sqrt" in checked(script).findings[0].message
