"""What an engine's fixture provides. A `Job` drives the engine as a user's loop would, and knows no gradtap inside."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

import gradtap
from tests.harness.model import loss_of, make_batch, make_model, make_optimizer
from tests.harness.ranks import device

LOSS_SCALE = 128.0

# Relative error against one process in fp32. The 16-bit ones are a few times the formats' own rounding.
TOLERANCE = {"fp32": 1e-5, "fp16": 1e-2, "bf16": 6e-2}


class Job:
    """One rank of one engine. A subclass sets `model` and `optimizer`, and provides `backward` and `step`."""

    divides_afterwards = False
    """Whether the engine applies 1/accumulation to the gradient, and not to the loss."""

    amplifies_rounding = False
    """Whether the optimizer does, as Muon's does. The reference then steps on the engine's gradient, once checked."""

    def __init__(self, recipe):
        self.recipe = recipe
        self.data_rank, self.data_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    def attach(self, **options):
        return gradtap.attach(self.model, self.optimizer, **options)

    def backward(self, batch, last):
        """Forward and backward of one micro-batch, with its 1/accumulation. Returns the loss if this rank has it."""
        raise NotImplementedError

    def step(self):
        """Clip, step and clear. With `Setup.opaque` this is never called."""
        raise NotImplementedError

    def window(self, batches):
        """For pipelines: all micro-batches in one call, and with `Setup.opaque` the step too."""
        raise NotImplementedError

    def save(self, folder):
        """The model and the optimizer, in the engine's own way."""
        raise NotImplementedError

    def load(self, folder):
        raise NotImplementedError

    def own_gradients(self):
        """After the last backward: whole gradients by name, from the engine's own getters, without the loss scale."""
        return {}

    def named_parameters(self):
        """Of the modules on this rank, as user code finds them."""
        return self.model.named_parameters()

    # The same training in one process. Engines that need a model of their own replace these.

    def reference_model(self):
        return make_model(self.recipe)

    def reference_optimizer(self, model):
        return make_optimizer(model, self.recipe)

    def batch(self, key):
        return make_batch(self.recipe, key)

    def loss(self, model, batch):
        target = torch.device("cpu") if model is not self.model else device()
        return loss_of(model(batch[0].to(target)), batch[1].to(target))


@dataclass(frozen=True)
class Setup:
    """One way to run one engine."""

    name: str
    job: Callable
    """Makes the `Job` from a recipe, on each rank."""
    engine: str
    """What gradtap must call it, which proves that this engine really ran."""
    precision: str = "fp32"
    ranks: int = 3
    depth: int = 1
    """0: reads and edits alone, and the rest with `--long`; 1: the whole suite; 2: also in the quick subset.

    -1: everything only with `--long`; -2, for a variant of another set-up: reads and the audit alone, with `--long`.
    """
    pipeline: bool = False
    """The micro-batches run in one call, `Job.window`."""
    opaque: bool = False
    """That call takes the step too, so gradients can only be reached from `before_step`."""
    lacks: frozenset[str] = frozenset()
    """What the engine or the fixture's model cannot do, of the `needs` that conformance tests name."""
    faults: Mapping[str, str | tuple[str, str]] = field(default_factory=dict)
    """The engine's own faults, by the need that they break, with the error unless that is a wrong gradient or update.
    Tests with that need are strict expected failures."""
    recipe: Mapping[str, object] = field(default_factory=dict)
    """What this set-up changes in every recipe."""
    resumable: Mapping[str, object] = field(default_factory=dict)
    """What it changes further, so that the engine can save and load a checkpoint."""
    loses_masters: bool = False
    """Whether that holds the weights in 16 bits alone."""

    def __repr__(self):
        return self.name
