"""What the conformance suite leaves out of DeepSpeed: its other training loops, its checkpoints, and refusals."""

import contextlib
import copy
import warnings
from functools import partial

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradtap
from tests.cli.forked import checked, kinds
from tests.cli.test_run import run_on_ranks, start_as_worker
from tests.harness import model as harness_model
from tests.harness.faults import engine_fault
from tests.harness.model import Net, Recipe, make_model
from tests.harness.ranks import on_ranks
from tests.harness.run import Run, assert_all_close
from tests.monitor.common import strict_lines
from tests.setups.deepspeed import FP32_SUMS, DeepSpeed, make_config, setup

OVERLAP = {"zero": {"overlap_comm": True}}
UNUSED = "unused.weight"


def runs(*modes, job=DeepSpeed, recipe=(), attach=True, **common):
    """A run for each mode, which is a ZeRO stage or a stage with options. They share the ranks, which saves time."""
    for mode in modes:
        stage, options = mode if isinstance(mode, tuple) else (mode, {})
        print(f"ZeRO-{stage} with {options}")  # shown on failure
        yield Run(setup("", stage, job=job, **options, **common), attach=attach, **dict(recipe))


def read_and_edit(run):
    """Two steps with a read and an edit at every moment, and a skipped one between them."""

    def edit():
        run.match_absence()
        run.check_gradients()
        run.grads.add_(run.grads.weights, alpha=0.01)
        for parameter in run.parameters.values():
            parameter.grad = 0.01 * parameter.detach() + (0 if parameter.grad is None else parameter.grad)

    run.grads.before_step(lambda grads: grads.step != 1 and run.check_gradients())
    run.step(edit, edit)
    run.step(None, run.grads.skip_step, skipped=True)
    run.step(edit, edit)
    assert run.grads.step == 3


class TorchStyle(DeepSpeed):
    def backward(self, batch, last):
        if self._unfinished:
            self.model.step()
        self.model.scale(self.loss(self.model, batch)).backward()
        self._unfinished = not last


class Unmanaged(DeepSpeed):
    def __init__(self, recipe, **options):
        super().__init__(recipe, managed_gradient_accumulation=False, **options)

    def backward(self, batch, last):
        self.model.backward(self.loss(self.model, batch))


class ManualBoundary(DeepSpeed):
    """As Accelerate drives the engine."""

    def backward(self, batch, last):
        loss = self.loss(self.model, batch)
        self.model.set_gradient_accumulation_boundary(last)
        self.model.backward(loss)


class NoSync(ManualBoundary):
    def backward(self, batch, last):
        with contextlib.nullcontext() if last else self.model.no_sync():
            super().backward(batch, True)


@pytest.mark.parametrize(
    ("job", "modes"),
    [
        (TorchStyle, [1, (2, {"precision": "fp16"}), 3]),
        (Unmanaged, [0, 1, 2, (2, {"offload": True}), (3, {"offload": True})]),
        (ManualBoundary, [0, 1, (2, {"offload": True}), 3]),
        (NoSync, [0, 1]),
    ],
    ids=["torch-style", "unmanaged", "manual-boundary", "no-sync"],
)
@on_ranks(2)
def test_other_training_loops(job, modes):
    for run in runs(*modes, job=job, recipe={"clip": 0.05, "accumulation": 2}):
        read_and_edit(run)
        assert run.job.model.global_samples == 3 * run.job.model.train_batch_size()


@on_ranks(2)
def test_coalesced_reduction():
    for run in runs(1, 2, 3, job=ManualBoundary, recipe={"accumulation": 2}):
        with run.job.model.coalesce_grad_reduction():
            for micro in range(2):
                run.backward(micro)
            with pytest.raises(gradtap.PhaseError, match="coalesce_grad_reduction"):
                run.grads.norm()
        run.check_gradients()
        assert run.grads.local()


class Summed(DeepSpeed):
    """With a loss that is divided by the number of ranks, so that the sum equals the reference's mean."""

    def __init__(self, recipe, **options):
        super().__init__(recipe, gradient_allreduce_op="sum", **options)

    def loss(self, model, batch):
        return super().loss(model, batch) / (self.data_size if model is self.model else 1)


@on_ranks(2)
def test_sums_and_prescaling():
    recipe = {"accumulation": 2}
    for run in runs(0, (1, OVERLAP), 2, job=Summed, recipe=recipe):
        read_and_edit(run)
    for run in runs((0, {"prescale_gradients": True}), (0, {"gradient_predivide_factor": 4.0}), recipe=recipe):
        read_and_edit(run)


class SometimesNet(Net):
    """Reaches its unused layer only in a batch of four tokens."""

    def forward(self, tokens):
        logits = super().forward(tokens)
        if tokens.shape[-1] != 4:
            return logits
        return logits * (1 + self.unused(self.embed(tokens)).mean(-1, keepdim=True))


class Sometimes(DeepSpeed):
    """The layer is used in the first micro-batch of step 0, not in step 1, and in the last micro-batch of step 2."""

    def make_model(self):
        torch.manual_seed(0)
        return SometimesNet(self.recipe)

    reference_model = make_model

    def batch(self, key):
        length = 4 if key[:2] in ((0, 0), (2, 1)) else 5
        return [part[:, :length] for part in super().batch(key)]


def train_sometimes(run):
    for step in range(3):
        run.step(run.check_gradients, run.check_gradients)
        assert run.grads.step == step + 1


@on_ranks(3)
def test_a_parameter_that_only_some_micro_batches_use():
    offloaded = [(stage, {"offload": True}) for stage in (1, 2, 3)]
    for run in runs(0, 1, 2, 3, *offloaded, job=Sometimes, recipe={"accumulation": 2, "clip": 0.05}):
        train_sometimes(run)


@engine_fault(
    reason="DeepSpeed ZeRO-1 with overlap_comm never reduces what the last micro-batch does not reach",
)
@on_ranks(2)
def test_a_parameter_that_only_some_micro_batches_use_with_overlap():
    for run in runs((1, OVERLAP), job=Sometimes, recipe={"accumulation": 2}):
        train_sometimes(run)


@on_ranks(2)
def test_early_writes_survive_a_reduction_that_overlaps_backward():
    """The last backward never reaches the unused layer, so nothing but the write makes the engine reduce it."""
    modes = (1, OVERLAP), (1, {**OVERLAP, "offload": True}), (1, {**OVERLAP, **FP32_SUMS, "precision": "fp16"})
    for run in runs(*modes, recipe={"accumulation": 2, "clip": 0.05}):
        scale = run.job.optimizer.loss_scale
        weight, bias = run.parameters[UNUSED], run.parameters["unused.bias"]

        def write(run=run, scale=scale, weight=weight, bias=bias):
            run.grads["unused.bias"] = bias.grad = torch.tensor([0.5, -1.0, 0.25])
            run.grads.deliver({UNUSED: torch.full(weight.shape, scale * dist.get_rank())})
            weight.grad = torch.full(weight.shape, 0.5)

        run.step(write, run.check_gradients)
        run.step(None, run.check_gradients)


@on_ranks(2)
def test_a_layer_that_sets_its_own_gradient_inside_backward_raises_no_alarm():
    class Store(list):
        """Computes each weight gradient at once, as zero-bubble schedules do for some micro-batches."""

        def append(self, late):
            weight, gradient = late
            weight.grad = gradient if weight.grad is None else weight.grad + gradient

    harness_model.LATE = Store()
    warnings.simplefilter("error", gradtap.GradtapWarning)
    for run in runs(1, 3, recipe={"late": True, "accumulation": 2}):
        run.step(run.check_gradients, run.check_gradients)


class ChannelsLast(DeepSpeed):
    """`initialize` cannot broadcast such weights, so they are converted afterwards, or only the images are."""

    def __init__(self, recipe, weights=False, **options):
        super().__init__(recipe, **options)
        if weights:
            self.model.to(memory_format=torch.channels_last)

    def make_model(self):
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 5, 3), nn.Tanh(), nn.Conv2d(5, 2, 2))

    reference_model = make_model

    def batch(self, key):
        images = torch.randn(2, 3, 5, 5, generator=torch.Generator().manual_seed(hash(key) % 2**31))
        return images.to(memory_format=torch.channels_last)

    def loss(self, model, batch):
        return model(batch.to(next(model.parameters()).device)).square().mean()


@on_ranks(2)
def test_channels_last():
    for run in runs((0, {"weights": True}), 1, 2, 3, job=ChannelsLast, recipe={"accumulation": 2}):

        def figures(run=run):
            norms = {name: float(gradient.norm()) for name, gradient in run.expected().items()}
            assert run.grads.norms() == pytest.approx(norms, rel=1e-5)
            assert {name: stat.norm for name, stat in run.grads.stats().items()} == pytest.approx(norms, rel=1e-5)

        read_and_edit(run)
        run.step(figures, figures)
    with pytest.raises(gradtap.UnsupportedError, match="no longer lies in the optimizer's flat buffer"):
        next(runs(2, job=ChannelsLast, weights=True))


@on_ranks(2)
def test_attaching_at_every_moment():
    fp32_sums = {"precision": "fp16", **FP32_SUMS}
    modes = 0, 1, (1, {"offload": True}), (1, fp32_sums), (1, {**fp32_sums, "offload": True}), 2, 3
    for mode, run in zip(modes, runs(*modes, attach=False, recipe={"accumulation": 2}), strict=True):
        run.backward(0)
        run.attach()
        run.check_gradients()
        run.grads.detach()
        run.backward(1)
        run.attach()
        run.check_gradients()
        pieces = run.grads
        if mode == 0:  # whole gradients look the same before and after their reduction
            with pytest.raises(gradtap.PhaseError, match=r"snapshot\(\).local"):
                pieces.local()
            pieces = pieces.snapshot()
        whole, local = run.grads.gather(), pieces.local()
        assert local and all(torch.equal(tensor, at.take(whole[name])) for name, (tensor, at) in local.items())


def beside_a_teacher(calls_autograd, folder=None):
    """The loss of each step. The teacher's engine has no optimizer, and is called with gradients enabled."""
    if folder:
        start_as_worker(folder)
    torch.manual_seed(0)
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 3, "reduce_bucket_size": 100}}
    teacher = deepspeed.initialize(model=nn.Linear(4, 3).requires_grad_(False), config=config)[0]
    config = config | {"gradient_accumulation_steps": 2, "zero_optimization": {"stage": 2, "reduce_bucket_size": 100}}
    model, losses = nn.Linear(4, 3), []
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)[0]
    for x in torch.randn(12, 2, 4, 4)[:, dist.get_rank()].to(engine.device):
        losses.append(loss := nn.functional.cross_entropy(engine(x), teacher(x).argmax(1)))
        loss.backward() if calls_autograd else engine.backward(loss)
        engine.step()
    return torch.stack(losses).detach().view(-1, 2).mean(1).tolist()


@pytest.mark.parametrize("calls_autograd", [False, True])
def test_the_logged_loss_has_the_division_by_the_accumulation_count(calls_autograd, tmp_path):
    losses = run_on_ranks(lambda: beside_a_teacher(calls_autograd, tmp_path / "log"), 2)
    logged = [line["loss"] for line in strict_lines(tmp_path / "log") if "step" in line]
    assert logged == pytest.approx(torch.tensor(losses).mean(0).tolist(), rel=1e-5)


def test_check_passes_a_plain_backward_beside_a_teacher():
    result = checked(lambda: beside_a_teacher(True))
    assert (kinds(result), result.trial.notes, result.trial.steps) == ([], [], 3), result


@on_ranks(2)
def test_a_batch_that_zero_grad_throws_away():
    for run, owner in zip(runs(0, 0, 3, recipe={"accumulation": 1}), ("engine", "optimizer", "optimizer"), strict=True):
        engine = run.job.model
        grads = gradtap.attach(engine, contributions=True)
        engine.backward(100 * run.job.loss(engine, run.job.batch((7, 0, dist.get_rank()))))
        (engine if owner == "engine" else engine.optimizer).zero_grad()
        with pytest.raises(gradtap.PhaseError, match="cleared after backward"):
            grads.norm()
        run.backward(0)
        run.check_gradients()
        assert len(grads.contributions()) == 2


@on_ranks(2)
def test_attaching_to_sums_that_may_have_been_reduced():
    (run,) = runs(0, job=Summed, attach=False, recipe={"accumulation": 1})
    run.backward(0)
    with pytest.raises(gradtap.PhaseError, match="Attach before backward"):
        run.attach().norm()


@on_ranks(2)
def test_resuming_from_a_checkpoint(tmp_path):
    for run in runs((2, {"precision": "fp16"}), 3, recipe={"accumulation": 1}):
        run.attach(keep=True)
        run.step()
        run.step()
        run.job.save(tmp_path / run.setup.engine)
        saved = run.grads.weights.gather(device="cpu")
        state = copy.deepcopy(run.optimizer.state_dict())
        run.step()
        assert (run.grads.step, run.grads.norm() > 0) == (3, True)

        run.job.load(tmp_path / run.setup.engine)
        assert run.grads.step == 2
        with pytest.raises(gradtap.PhaseError, match="no backward yet"):
            run.grads.norm()  # what was kept belongs to step 2 of another history
        run.follow_weights()
        assert_all_close(run.weights, saved, 1e-7)
        run.optimizer.load_state_dict(state)
        run.step(after=run.check_gradients)
        assert run.grads.step == 3


@on_ranks(2)
def test_a_skipped_step_leaves_the_scheduler_alone():
    schedule = {"type": "WarmupLR", "params": {"warmup_num_steps": 10}}
    (run,) = runs(2, scheduler=schedule, recipe={"accumulation": 1})
    engine = run.job.model
    run.step(check=False)
    position = engine.lr_scheduler.last_batch_iteration
    run.step(after=run.grads.skip_step, skipped=True, check=False)
    assert (engine.lr_scheduler.last_batch_iteration, engine.skipped_steps, engine.global_steps) == (position, 1, 2)
    assert not engine.was_step_applied()


@on_ranks(2)
def test_unfreezing_later():
    for stage, run in zip((0, 2), runs(0, 2, recipe={"accumulation": 1}), strict=True):
        name = "blocks.0.up.weight"
        run.job.model.module.get_parameter(name).requires_grad_()
        if stage:  # its buffers were laid out without the parameter
            with pytest.raises(gradtap.UnsupportedError, match="unfreezing"):
                run.grads.norms()
            continue
        run.model.get_parameter(name).requires_grad_()
        run.backward(0)
        assert_all_close({name: run.grads[name]}, {name: run.model.get_parameter(name).grad}, run.tolerance)


@on_ranks(2)
def test_the_unwrapped_model_stands_for_its_engine():
    for run in runs(2, 3, attach=False, recipe={"accumulation": 1}):
        engine = run.job.model
        run.job.attach = partial(gradtap.attach, engine.module)
        run.attach()
        run.backward(0)
        run.check_gradients()
        assert gradtap.attach(engine.module, engine.optimizer).norm() == gradtap.attach(engine).norm()


def initialize(model, stage, **config):
    return deepspeed.initialize(model=model, config=make_config(Recipe(), stage, **config))[0]


@on_ranks(2)
def test_refusals():
    for stage in (0, 3):
        with pytest.raises(ValueError, match="has no optimizer"):
            gradtap.attach(initialize(make_model(Recipe()), stage))
    adam = {"optimizer": {"type": "Adam", "params": {"torch_adam": True}}}
    with pytest.raises(gradtap.UnsupportedError, match="sparse=False"):
        gradtap.attach(initialize(nn.Embedding(4, 4, sparse=True), 0, **adam))
    with pytest.raises(gradtap.UnsupportedError, match="16-bit grad_accum_dtype"):
        gradtap.attach(initialize(nn.Linear(4, 4), 1, data_types={"grad_accum_dtype": "bf16"}, **adam))


@on_ranks(2)
def test_a_release_that_lacks_an_attribute():
    lacking = {1: "micro_step_id", 2: "averaged_gradients", 3: "grad_position"}
    for name, run in zip(lacking.values(), runs(*lacking, attach=False), strict=True):
        value = vars(run.job.optimizer).pop(name)
        with pytest.raises(gradtap.UnsupportedError, match=rf"{deepspeed.__version__}.*{name}.*Install a release"):
            run.attach()
        setattr(run.job.optimizer, name, value)
    run.attach()
    del run.job.optimizer.fp32_partitioned_groups_flat  # first needed long after attaching
    with pytest.raises(gradtap.UnsupportedError, match="fp32_partitioned_groups_flat"):
        run.grads.weights.norm()


class ScalesItsLoss(DeepSpeed):
    def loss(self, model, batch):
        scale = self.optimizer.loss_scale_config.cur_scale if model is self.model else 1  # not for the reference
        return super().loss(model, batch) * scale


@on_ranks(2)
def test_zero0_in_fp16_with_the_loss_scaled_by_hand():
    """The engine leaves the scale out, and so fails every conformance test at its first comparison."""
    (run,) = runs((0, {"precision": "fp16"}), job=ScalesItsLoss, recipe={"accumulation": 2, "clip": 0.05})
    read_and_edit(run)


@engine_fault(
    reason="DeepSpeed ZeRO-0 in 16 bits takes an Adam step on zeros at start", error=r'not any\(state\["step"\]'
)
@on_ranks(1)
def test_adam_starts_at_step_zero_in_16_bits():
    (run,) = runs((0, {"precision": "bf16"}), attach=False)
    assert not any(state["step"] for state in run.job.model.basic_optimizer.state.values())


@on_ranks(1)
def test_a_weight_edit_under_zero3_waits_for_the_streams_before_and_after():
    """A CPU has no streams, so this notes what the weight was at each wait."""
    (run,) = runs(3)
    seen, gain = [], run.job.model.module.gain
    run.grads._view.tap.engine.wait_for_streams = lambda: seen.append(gain.ds_tensor.item())
    run.grads.weights.scale_(2.0)
    assert (seen[0], seen[-1]) == (0.5, 1.0)


@on_ranks(2)
def test_stage_0_has_no_one_gradient_once_each_rank_has_divided_its_own():
    (run,) = runs(0, recipe={"accumulation": 1})
    run.backward(0)
    run.check_gradients()
    for parameter in run.job.model.parameters():
        if parameter.grad is not None:
            parameter.grad.div_(1 + dist.get_rank())
    with pytest.raises(gradtap.UnsupportedError, match="not alike on all ranks"):
        run.grads.norms()
