"""An engine and one process, trained in step on the same data."""

import dataclasses
from collections import Counter

import torch
import torch.distributed as dist

import gradtap
from tests.harness.job import TOLERANCE
from tests.harness.model import LATE, Recipe

MOST_UNSEEN = 0.25
"""A comparison must be able to show an error of this share of the largest tensor, such as one lost term of three."""


def assert_close(actual, expected, tolerance, what="", floor=0.0):
    """The error relative to the norm of `expected`, or to `floor` if that is larger."""
    assert actual.shape == expected.shape, f"{what}: shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    error, size = (actual.cpu().double() - expected.cpu().double()).norm(), max(expected.double().norm(), floor)
    assert error <= tolerance * size, f"{what}: error {error:.3g} on a norm of {size:.3g}"


def assert_all_close(actual, expected, tolerance, slack=None, *, may_drown=False):
    """Dicts of tensors, in which None stands for zeros. `slack` has absolute errors to allow on top.

    A tensor whose terms nearly cancel has the rounding error of its terms, so a small one is measured against a
    tenth of the largest norm. `may_drown` is for weights and state in 16 bits, whose rounding can exceed an update.
    """
    assert list(actual) == list(expected)
    floor = max((float(value.norm()) for value in expected.values() if value is not None), default=0.0) / 10
    if floor and not may_drown:
        unseen = tolerance + max((slack or {}).values(), default=0.0) / (10 * floor)
        assert unseen <= MOST_UNSEEN, f"an error of {unseen:.0%} would pass unseen"
    for name, value in expected.items():
        if value is None:
            assert actual[name] is None or not actual[name].any(), f"{name} should have no gradient"
        elif actual[name] is None:
            assert not value.any(), f"{name} has no gradient"
        else:
            extra = slack[name] / tolerance if slack else 0.0
            assert_close(actual[name], value, tolerance, name, max(floor, float(value.norm())) + extra)


def saved_precision(job, folder):
    """What a file of the job's first gradient says that it was computed in."""
    grads = job.attach()
    grads.before_step(lambda grads: grads.save(folder / "gradient"))
    job.backward(job.batch((0, 0, dist.get_rank())), last=True)
    job.step()
    return gradtap.load(folder / "gradient").metadata["precision"]


class Run:
    def __init__(self, setup, *, attach=True, keep=False, timeout=60.0, **recipe):
        self.setup, self.recipe = setup, Recipe(**{**recipe, **setup.recipe})
        self.tolerance = TOLERANCE[setup.precision]
        self.job = setup.job(self.recipe)
        # The reference computes its weight gradients the ordinary way.
        self.job.recipe = dataclasses.replace(self.recipe, late=False)
        self.model = self.job.reference_model()
        self.job.recipe = self.recipe
        self.optimizer = self.job.reference_optimizer(self.model)
        self.parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.steps, self.losses, self.grads = 0, [], None
        self.reference_losses, self.is_reference_training = Counter(), False
        LATE.clear()
        if attach:
            self.attach(keep=keep, timeout=timeout)
            self.check_weights()
            self.follow_weights()

    def attach(self, **options):
        self.grads = self.job.attach(**options)
        assert f", {self.setup.engine} on " in repr(self.grads)
        return self.grads

    def expected(self):
        return {name: None if p.grad is None else p.grad.clone() for name, p in self.parameters.items()}

    def check_gradients(self):
        assert_all_close(self.grads.gather(), self.expected(), self.tolerance)

    def check_weights(self):
        weights = {name: p.detach() for name, p in self.parameters.items()}
        assert_all_close(self.grads.weights.gather(), weights, self.tolerance)

    def follow_weights(self):
        """Give the reference the engine's weights, so that rounding does not build up over the steps."""
        self.weights = self.grads.weights.gather(device="cpu")
        for name, parameter in self.parameters.items():
            parameter.data.copy_(self.weights[name])

    def follow_gradients(self):
        """Check the gradients, then give them to the reference, so that an edit starts from equal values."""
        gathered = self.grads.gather(device="cpu")
        assert_all_close(gathered, self.expected(), self.tolerance)
        for name, parameter in self.parameters.items():
            if parameter.grad is not None and gathered[name] is not None:
                parameter.grad = gathered[name]

    def backward(self, micro, *, last=None):
        """One micro-batch on both sides."""
        self._reference_backward(micro)
        last = micro == self.recipe.accumulation - 1 if last is None else last
        self._record(self.job.backward(self.job.batch((self.steps, micro, self.job.data_rank)), last))

    def step(self, between=None, after=None, *, skipped=False, check=True):
        """One whole step on both sides, then a comparison of the updates.

        `between()` runs after each micro-batch but the last, where the engine allows that; `after()` after the last.
        """
        micros = range(self.recipe.accumulation)

        def at_boundary(_=None):
            if after:
                after()
            if self.grads and check:
                self.match_absence()
                if self.job.amplifies_rounding and not skipped:
                    self.follow_gradients()

        if self.setup.pipeline:
            for micro in micros:
                self._reference_backward(micro)
            handle = self.grads.before_step(at_boundary) if self.setup.opaque and self.grads else None
            self._record(self.job.window([self.job.batch((self.steps, m, self.job.data_rank)) for m in micros]))
            if handle:
                handle.remove()
        else:
            for micro in micros:
                self.backward(micro)
                if between and micro != micros[-1]:
                    between()
        if not self.setup.opaque:
            at_boundary()
            self.job.step()
        self.finish(skipped=skipped, check=check)

    def finish(self, *, skipped=False, check=True):
        """The reference's step, after the engine has taken its own."""
        if not skipped:
            if self.recipe.clip:
                torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.recipe.clip)
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1
        if self.grads and check:
            before, expected = self.weights, {name: p.detach().clone() for name, p in self.parameters.items()}
            self.follow_weights()
            # An update is a difference of stored weights, so it carries their rounding.
            epsilon = torch.finfo(getattr(self.job, "master_dtype", torch.float32)).eps
            assert_all_close(
                {name: self.weights[name] - before[name] for name in before},
                {name: expected[name] - before[name] for name in before},
                self.tolerance,
                slack={name: epsilon * float(weight.norm()) for name, weight in expected.items()},
                may_drown=epsilon > 1e-6,
            )

    def _reference_backward(self, micro):
        self.is_reference_training = True
        for rank in range(self.job.data_size):
            loss = self.job.loss(self.model, self.job.batch((self.steps, micro, rank)))
            (share := loss / (self.job.data_size * self.recipe.accumulation)).backward()
            self.reference_losses[self.steps] += float(share.detach())
        self.is_reference_training = False

    def _record(self, loss):
        self.losses.append(None if loss is None else float(loss.detach()))

    def match_absence(self):
        """Engines with flat buffers step an unused parameter on zeros, where one process passes it over."""
        for name, parameter in self.parameters.items():
            if parameter.grad is None and self.grads[name] is not None:
                parameter.grad = torch.zeros_like(parameter)
