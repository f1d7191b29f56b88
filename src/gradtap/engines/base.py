"""The questions that an adapter answers. It does no arithmetic and no communication of its own."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn

from gradtap.engines.hooks import Hooks, WeakHook
from gradtap.errors import UnsupportedError
from gradtap.layout.catalog import Slot
from gradtap.layout.pieces import Piece, Pieces, Reduction
from gradtap.step.phase import Phase


class Listener(Protocol):
    """Whom an adapter tells about the training loop."""

    began: bool
    """True from `begin_step` to `end_step`."""

    def backward_began(self) -> None:
        """The first backward since the last step."""

    def begin_step(self) -> bool:
        """The step is about to clip and consume the gradient. If this returns False, it must not run."""

    def end_step(self) -> None:
        """The step is over, whether it was applied, overflowed or was skipped."""


class Engine(ABC):
    """An adapter. Its constructor inspects and may refuse, but changes nothing: that is left to `install`."""

    name: str
    """As users know it: "DeepSpeed ZeRO-2"."""
    version: str
    model: nn.Module
    """What identifies the attachment, together with `optimizer`."""
    optimizer: Any
    device: torch.device
    """Where the model computes."""
    slots: Sequence[Slot]
    """All of this rank's parameters, frozen ones too, in the order of `named_parameters()`."""
    data_groups: tuple[dist.ProcessGroup, ...] = ()
    """The groups that together span the ranks which reduce this rank's gradients with it."""
    staged = False
    """Whether ranks hold different parameters, as pipeline stages and experts do."""
    takes_scaler = False
    """Whether the loss scale is that of a torch `GradScaler`, which the user passes."""
    synced = True
    """False while the engine lets ranks run backward independently, so that they could be at different ones."""

    def __init__(self) -> None:
        self.hooks = Hooks()
        self.phase = Phase.IDLE
        """A constructor sets it further if the engine's state proves that."""
        self.arrivals: dict[Slot, int] = {}
        """How often autograd has accumulated into each slot since the last step, in the order of backward."""
        self.withheld: dict[Slot, None] = {}
        """Trainable slots that autograd handed None, and that nothing has been written to since."""
        self._steps = 0
        self._watched: dict[str, Slot] = {}  # hooks know their slot by name, or they would keep the model alive

    # Reading

    @abstractmethod
    def gradients(self, slots: Sequence[Slot]) -> list[Pieces]:
        """This rank's pieces of some trainable slots, ready to be read on the current stream."""

    @abstractmethod
    def weights(self, slots: Sequence[Slot]) -> list[Piece]:
        """This rank's piece of the most precise copy of each weight."""

    @abstractmethod
    def loss_scale(self) -> float:
        """What the loss is multiplied by."""

    def notice(self) -> None:  # noqa: B027
        """Before a call: catch up with what has changed the phase without passing a hook."""

    def require_gradient(self) -> None:  # noqa: B027
        """Raise if there has been a backward, and yet the gradient cannot be known."""

    @property
    def steps(self) -> int:
        """Finished steps. Engines that count them, and save the count in their checkpoints, report their own."""
        return self._steps

    @steps.setter
    def steps(self, count: int) -> None:
        self._steps = count

    @property
    def backwards(self) -> int:
        """Backward passes since the last step."""
        return max(self.arrivals.values(), default=0)

    # Writing

    def require_editable(self, slots: Sequence[Slot]) -> None:  # noqa: B027
        """Raise if an edit of these gradients could not reach the update."""

    @abstractmethod
    def open_gradients(self, slots: Sequence[Slot]) -> None:
        """Give each slot a writable first piece, of the same kind on all ranks, allocating zeros where needed."""

    def gradients_written(self, slots: Sequence[Slot]) -> None:  # noqa: B027
        """Refresh what the engine derived from the old values: a cached norm, an overflow flag, a second buffer."""

    def working_copies(self, slots: Sequence[Slot]) -> list[Pieces]:
        """The other live copies of each weight."""
        return [()] * len(slots)

    def weights_written(self, slots: Sequence[Slot]) -> None:  # noqa: B027
        """Drop what the engine cached of the old weights."""

    @contextlib.contextmanager
    def standing_in(self, parameters: Mapping[Slot, nn.Parameter]) -> Iterator[None]:
        """Make the modules show `parameters` in place of their own."""
        originals = [(site, site.get(), parameters[slot]) for slot in parameters for site in slot.sites]
        try:
            for site, _, parameter in originals:
                site.module._parameters[site.attribute] = parameter
            yield
        finally:
            for site, original, _ in originals:
                site.module._parameters[site.attribute] = original  # type: ignore[assignment]

    # Late gradients

    @abstractmethod
    def reduction(self, slot: Slot) -> Reduction:
        """What the engine would have done with a gradient from autograd."""

    def autograd_shape(self, slot: Slot) -> tuple[int, ...]:
        """The shape that autograd gives the gradient: that of the tensor-parallel slice, with its padding."""
        return slot.placement.region

    def delivery_signature(self, slots: Sequence[Slot]) -> object:
        """What must be the same on all ranks of `data_groups` when they deliver. Their experts have other names."""
        return [slot.names[0] for slot in slots]

    def receivers(self, slot: Slot) -> list[torch.Tensor]:
        """The tensors whose `.grad` unmodified code may set for this slot."""
        return [slot.parameter]

    def local_gradient(self, slot: Slot, value: Any) -> Any:
        """A delivered gradient as a plain tensor, for engines whose autograd produces another type."""
        return value

    def undelivered(self) -> list[Slot]:
        """The slots whose late gradient the coming step will miss."""
        return list(self.withheld)

    # Following the training loop

    def install(self, listener: Listener) -> None:
        """Put the hooks in place, all through `self.hooks`."""
        self.listener = listener
        self.watch_backward()
        self.watch_step()

    def watch_backward(self) -> None:
        for slot in self.slots:
            self.watch_parameter(slot, slot.parameter)

    @abstractmethod
    def watch_step(self) -> None:
        """Have `listener.begin_step` and `end_step` called once a real step, and drop a skipped step's gradient."""

    def watch_parameter(self, slot: Slot, leaf: torch.Tensor) -> None:
        """Notice when autograd reaches `leaf`, which is the slot's parameter or what stands for it in forward."""
        if not leaf.is_floating_point() or leaf.is_inference():
            return
        trainable = leaf.requires_grad
        leaf.requires_grad = True  # torch hooks no frozen tensor, but this one may be unfrozen later
        self.hooks.add(leaf.register_hook(WeakHook(self._offered, slot.names[0])))
        self.hooks.add(leaf.register_post_accumulate_grad_hook(WeakHook(self._accumulated, slot.names[0])))
        leaf.requires_grad = trainable
        self._watched[slot.names[0]] = slot

    def note_backward(self) -> None:
        if self.phase is not Phase.GRADIENT:
            self.phase = Phase.GRADIENT
            self.listener.backward_began()

    def note_arrival(self, slot: Slot) -> None:
        self.note_backward()
        self.arrivals[slot] = self.arrivals.get(slot, 0) + 1

    def note_step(self) -> None:
        self.phase = Phase.STEPPED
        self.arrivals, self.withheld = {}, {}
        self._steps += 1

    def parameters_changed(self) -> None:
        """Parameters were frozen or unfrozen. Raise unless the engine follows that."""
        raise self.unsupported("freezing or unfreezing parameters after the engine was built", "Do it beforehand.")

    def use_scaler(self, scaler: Any) -> None:  # noqa: B027
        """Follow a torch `GradScaler`, if `takes_scaler`. Called after `install`, perhaps more than once."""

    def _offered(self, name: str, gradient: torch.Tensor | None) -> None:
        # This also runs under `torch.autograd.grad`, which leaves no gradient behind, so it is no sign of a backward.
        # Pipeline schedules are the exception: they assign what it returns.
        if gradient is None:
            self.withheld[self._watched[name]] = None
        if gradient is None or self.staged:
            self.note_backward()

    def _accumulated(self, name: str, _: torch.Tensor) -> None:
        self.note_arrival(self._watched[name])

    # Errors

    def unsupported(self, setting: str, mend: str = "") -> UnsupportedError:
        return UnsupportedError(f"{self.name} (version {self.version}): {setting} is not supported. {mend}".rstrip())

    def require_attributes(self, target: object, *names: str) -> None:
        for name in names:
            if not hasattr(target, name):
                raise self.unknown_release(f"{type(target).__name__}.{name}")

    def unknown_release(self, missing: str) -> UnsupportedError:
        mend = "Install a release that gradtap's docs/engines.md lists, or a newer gradtap."
        return self.unsupported(f"a release without {missing}", mend)
