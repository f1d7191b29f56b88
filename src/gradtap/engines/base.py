"""The questions that an adapter answers. It does no arithmetic, no communication and no bookkeeping of the phase."""

from __future__ import annotations

import math
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from gradtap.engines.backward import Backward, S
from gradtap.engines.events import Listener
from gradtap.engines.hooks import Hooks
from gradtap.engines.refusals import unsupported
from gradtap.engines.state import Record, records_of
from gradtap.engines.structure import Structure
from gradtap.layout.axes import Axis
from gradtap.layout.pieces import Piece, Pieces, Reduction

_NOT_ADAPTED = "Its adapter does not say how the engine reduces."


class Clipping(NamedTuple):
    """How the engine's own step has clipped."""

    norm: float
    """What it took the gradient's 2-norm to be."""
    limit: float


@dataclass
class Unreduced(Generic[S]):
    """Gradients of replicated parameters that the engine has not made equal. The script may have, or its optimizer."""

    slots: Sequence[S]
    cause: str
    """With the mend."""
    is_final: bool = False
    """Whether a communication hook has had its turn, so that no reduction is still to come before the step."""
    optimizer_may_reduce: bool = False
    method: str = ""
    """The method by which the ranks are meant to step on their own gradients, if there is a sign of one."""


class Engine(ABC, Generic[S]):
    """An adapter, with its own kind of slot. Its constructor may refuse, but changes nothing before `install`.

    It must have `gradients`, `weights`, `drop_gradients` and `install`. The other methods are for engines with a loss
    scale, copies or caches, or they add a feature, which is refused without them.
    """

    name: str
    """As users know it: "DeepSpeed ZeRO-2"."""
    version: str
    model: nn.Module
    """What identifies the attachment, together with `optimizers`."""
    modules: Sequence[nn.Module] = ()
    """All that this rank trains, where that is more than `model`."""
    members: Mapping[str, int] = types.MappingProxyType({})
    """Where the user has passed several modules: their ids by name. `model` is the first."""
    optimizers: tuple[Any, ...]
    """What the loop steps. It is empty where there are no steps to follow."""
    device: torch.device
    """Where the model computes."""
    slots: Sequence[S]
    """All of this rank's parameters, frozen ones too, in the order of `named_parameters()`."""
    listener: Listener
    structure: Structure
    data_groups: tuple[dist.ProcessGroup, ...] = ()
    """The groups that together span the ranks which reduce this rank's gradients with it."""
    heterogeneous = False
    """Whether the ranks know different things about the model, as stages and experts do, and must compare notes."""
    pipelined = False
    """Whether a rank holds only some layers. If those are all frozen, it takes part in steps without any backward."""
    synced = True
    """False while the engine lets ranks run backward independently, so that they could be at different ones."""
    clearing_call = "zero_grad()"
    """How a script throws the gradient away, for messages."""

    def __init__(self) -> None:
        self.hooks = Hooks()
        self.backward: Backward[S] = Backward(self.hooks)

    @property
    def all_modules(self) -> Sequence[nn.Module]:
        return self.modules or [self.model]

    # Reading

    @abstractmethod
    def gradients(self, slots: Sequence[S]) -> list[Pieces]:
        """This rank's pieces of some trainable slots, ready to be read on the current stream."""

    @abstractmethod
    def weights(self, slots: Sequence[S]) -> list[Piece]:
        """This rank's piece of the most precise copy of each weight."""

    def working_copies(self, slots: Sequence[S]) -> list[Pieces]:
        """The other live copies of each weight."""
        return [()] * len(slots)

    def loss_scale(self) -> float:
        """What the loss is multiplied by."""
        return 1.0

    def exposed(self, slots: Sequence[S]) -> Callable[[], list[Any]]:
        """What fetches the `.grad`, a tensor or None, of those slots whose gradient a script can reach that way."""
        return list

    def require_readable(self) -> None:
        """Raise if there has been a backward, and yet the gradient cannot be known."""

    # Writing

    def require_editable(self, slots: Sequence[S]) -> None:
        """Raise if an edit of these gradients could not reach the update."""

    def open_gradients(self, slots: Sequence[S]) -> None:
        """Give each slot a writable first piece, of the same kind on all ranks, allocating zeros where needed."""
        if not all(self.gradients(slots)):
            raise unsupported(self, "giving a gradient to a parameter that has none", "Leave it out with select(...).")

    def wholes(self, slots: Sequence[S], key: str | None = None) -> list[Pieces]:
        """Where the step reads more of a gradient, or a key of the state, than this rank's piece: what that lies in."""
        return [()] * len(slots)

    def gradients_written(self, slots: Sequence[S]) -> None:
        """Refresh what the engine derived from the old values: a cached norm, an overflow flag, a second buffer."""

    def weights_written(self, slots: Sequence[S]) -> None:
        """Drop what the engine cached of the old weights."""

    def torch_optimizers(self) -> Sequence[Any]:
        """The optimizers inside the engine's, which have `param_groups` and `state` for the master weights."""
        return [one for one in self.optimizers if hasattr(one, "param_groups")]

    def state_records(self) -> list[Record]:
        """The optimizers' state, by the tensors that hold the master weights which it belongs to."""
        return records_of(self.torch_optimizers())

    def stepped_weights(self, slots: Sequence[S]) -> list[Piece]:
        """The part of each of `weights` that this rank's optimizer steps, and so keeps the state of."""
        return self.weights(slots)

    def state_written(self, slots: Sequence[S], key: str) -> None:
        """Refresh what the engine has derived from the old state ahead of the step."""

    # From autograd to the step

    def contribution(self, slot: S, gradient: torch.Tensor) -> Piece:
        """A gradient from autograd as a piece of this data-parallel rank's own, with no account of the loss scale."""
        raise unsupported(self, "telling the contributions apart", _NOT_ADAPTED)

    def averaging(self, slot: S) -> float:
        """What the engine divides the sum of all ranks' and micro-batches' contributions by."""
        raise unsupported(self, "telling the contributions apart", _NOT_ADAPTED)

    def loss_terms(self, slot: S) -> tuple[int, float]:
        """The gradient is that of the sum of so many ranks' losses, over this divisor."""
        return math.prod(group.size() for group in self.data_groups), self.averaging(slot)

    @property
    def data_axes(self) -> Sequence[Axis]:
        """The ranks along these see other samples. A rank's position in their grid follows its global rank."""
        axes = [Axis.of("data", group) for group in self.data_groups if group.size() > 1]
        return sorted(axes, key=lambda axis: axis.ranks[0] - axis.ranks[1])

    def lossy_reduction(self) -> str:
        """What makes the gradient differ from that sum by design, and by more than rounding. Nothing, as a rule."""
        return ""

    def reduced_in(self) -> Iterable[torch.dtype]:
        """What the ranks round their gradients to as they send them, where no buffer shows it."""
        return ()

    def applied_loss_scale(self) -> float:
        """While contributions are recorded: what the last backward really multiplied the loss by."""
        return self.loss_scale()

    def stepped_around_scaler(self) -> list[S]:
        """After a step: the slots whose loss scale was left for the script to take out."""
        return []

    def clipping(self) -> Clipping | None:
        """After a step that was applied: what the engine clipped by, if it clips."""
        return None

    # Late gradients

    def reduction(self, slot: S) -> Reduction:
        """What the engine would have done with a gradient from autograd."""
        raise unsupported(self, "delivering a late gradient", _NOT_ADAPTED)

    def undelivered(self) -> list[S]:
        """The slots whose late gradient the coming step will miss."""
        return list(self.backward.withheld)

    # Following the training loop

    def install(self, listener: Listener) -> None:
        """Put hooks in place, all through `self.hooks`, and report what the buffers hold already. Extend this."""
        self.listener, self.backward.report = listener, listener.report
        self.structure = Structure(self.all_modules, self.slots)

    def poll(self) -> None:
        """Before the gradient is used: report what has happened without passing a hook."""
        self.backward.poll()

    def commit_edits(self) -> None:
        """The step will be taken. Refresh what is too costly to refresh after every write."""

    @abstractmethod
    def drop_gradients(self) -> None:
        """The step is skipped. Clean up as after an overflow, without touching the loss scale."""

    def unreduced(self) -> Unreduced[S] | None:
        """What a step that began now may consume as each rank has it, if anything."""
        return None

    def replaced(self, slots: Sequence[S]) -> Unreduced[S] | None:
        """The replicated ones among these, if the script has replaced a gradient of theirs since it was reduced."""
        return None

    def step_ended(self) -> None:
        """Forget what was noted about the gradient that has just been consumed."""

    def parameters_changed(self) -> None:
        """Parameters were frozen or unfrozen. Raise unless the engine follows that."""
        raise unsupported(self, "freezing or unfreezing parameters after the engine was built", "Do it beforehand.")


def where(engine: Engine[Any]) -> str:
    """The engine and the step, as messages give them in parentheses."""
    return f"{engine.name}, step {engine.listener.steps}"
