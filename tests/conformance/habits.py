"""What scripts do besides backward and step. Each takes a `Run` and the draw, and leaves the run able to go on.

With `run.grads` None, each does the same to the training and leaves gradtap out. Jobs are told by their
classes' names, since PyTorch's fixtures cannot be imported beside Megatron's.
"""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import gradtap
from gradtap.layout.names import derives_from, walk_modules


def layer(run, name):
    return dict(walk_modules(run.job.model))[f"{name}."]


def split_optimizer(job, draw):
    """Give each group of parameters an optimizer of its own, and step them in an order that changes."""
    optimizers = [torch.optim.AdamW([group]) for group in job.optimizer.param_groups]
    scaler = job.scaler or torch.amp.GradScaler(enabled=False)

    def step():
        if job.recipe.clip:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            job.clip()
        for optimizer in draw.sample(optimizers, len(optimizers)):
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()

    job.step = step
    job.attach = lambda **options: gradtap.attach(job.model, optimizers, scaler=job.scaler, **options)


def can_split(job):
    is_usual = type(job.optimizer) is torch.optim.AdamW and "zero_grad" not in vars(job.optimizer)
    return derives_from(job, "TorchJob") and is_usual and not job.unscale_early


# Between two steps


def drop_a_batch(run, draw):
    job, batch = run.job, run.job.batch((-1, 0, run.job.data_rank))
    if derives_from(job, "TorchJob") and not job.unscale_early:
        job.backward(batch, True)
        job.optimizer.zero_grad()
        if run.grads:
            with contextlib.suppress(gradtap.PhaseError):
                assert run.grads.norm() == 0
    else:  # These engines have no way to throw a gradient away, so the script decides on seeing the loss.
        with torch.no_grad():
            job.loss(job.model, batch)


def interrupt_a_backward(run, draw):
    """The wrappers do not survive this themselves."""
    if type(job := run.job).__name__ != "Plain":
        return
    handle = layer(run, "blocks.0").register_full_backward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        job.backward(job.batch((-1, 0, 0)), False)
    handle.remove()
    if run.grads:
        with pytest.raises(gradtap.PhaseError):
            run.grads.norm()
    job.optimizer.zero_grad()


def add_a_layer_and_take_it_away(run, draw):
    (block := layer(run, "blocks.1")).extra = nn.Linear(2, 2)
    if run.grads:
        with pytest.raises(gradtap.UnsupportedError, match="attach again"):
            run.grads.weights.norm()
    del block.extra


def freeze_a_layer(run, draw):
    name = f"blocks.{draw.randint(0, 1)}.down.bias"
    if type(run.job).__name__ == "Plain" and name in run.parameters:
        layer(run, name.removesuffix(".bias")).bias.requires_grad_(False)
        run.parameters.pop(name).requires_grad_(False)
        if run.grads:
            run.follow_weights()


def prune_a_layer(run, draw):
    if derives_from(run.job, "Plain") and not prune.is_pruned(module := layer(run, "blocks.0.lora_a")):
        prune.identity(module, "weight")


def attach_anew(run, draw):
    """A new attachment would know a pruned weight by its new name, which the one process does not have."""
    if run.grads and not prune.is_pruned(run.job.model):
        run.grads.detach()
        run.attach()


BETWEEN_STEPS = [
    drop_a_batch,
    interrupt_a_backward,
    add_a_layer_and_take_it_away,
    freeze_a_layer,
    prune_a_layer,
    attach_anew,
]


# While there is a gradient


def interrupt(*_):
    raise KeyboardInterrupt


def interrupt_calls(run):
    with pytest.raises(KeyboardInterrupt):
        run.grads.stats(by=interrupt)
    with pytest.raises(KeyboardInterrupt), run.grads.materialize():
        for _, parameter in run.job.named_parameters():
            if parameter.requires_grad and parameter.grad is not None:
                parameter.grad.zero_()
        interrupt()
    next(iter(run.grads.items()))
    run.check_gradients()
