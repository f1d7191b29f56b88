"""What the plugins with an optimizer of their own share: the loss scale, and the course of a step."""

from __future__ import annotations

import sys
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from gradtap.engines.base import Engine
from gradtap.engines.colossalai.parallel import ColossalSlot, Mesh, find_slots
from gradtap.engines.counting import recorded_steps
from gradtap.errors import BadValueError, GradtapWarning, PhaseError
from gradtap.layout.catalog import Slot, group_label
from gradtap.layout.pieces import Reduction
from gradtap.step.phase import Phase

_BARE_BACKWARD = (
    "backward ran without ColossalAI, which then neither scales nor reduces the gradient, and silently leaves "
    "parameters out of the step ({}). Call booster.backward(loss, optimizer) in place of loss.backward()."
)


def installed_version() -> str:
    return str(sys.modules["colossalai"].__version__)


def watch_loading(engine: Engine, optimizer: torch.optim.Optimizer, loaded: Callable[[], object]) -> None:
    """The booster's loaders fill the optimizer's state past torch's hooks, but end in this call, as torch's does."""
    engine.require_attributes(optimizer, "_patch_step_function")
    engine.hooks.after(optimizer, "_patch_step_function", loaded)


class Colossal(Engine):
    slots: list[ColossalSlot]

    def __init__(self, model: Any, optimizer: Any, mesh: Mesh, precision: Any) -> None:
        """`precision` is the optimizer's mixed-precision mixin, if it has one."""
        super().__init__()
        self.model, self.optimizer, self.mesh, self.version = model, optimizer, mesh, installed_version()
        self.scaling = precision if hasattr(precision, "grad_scaler") else None
        """The mixin, under fp16."""
        self.device = torch.device(sys.modules["colossalai.accelerator"].get_accelerator().get_current_device())
        if self.device.type == "cpu":
            self.device = torch.device("cpu")  # a tensor on the host has no index to compare equal to
        self.data_groups = mesh.data
        self.staged = getattr(model, "stage_manager", None) is not None
        self.refuse_unknown_settings()
        self.slots = find_slots(self, mesh)
        groups = zip(optimizer.param_groups, self.optimized_parameters(), strict=False)
        labels = {id(p): group_label(index, group) for index, (group, some) in enumerate(groups) for p in some}
        for slot in self.slots:
            slot.group = labels.get(id(slot.parameter))
        if labels and not any(slot.group for slot in self.slots):
            raise BadValueError("the optimizer belongs to another model. Pass the pair that booster.boost returned.")
        self.bare = False
        """Whether a backward has bypassed the engine since the gradient was last cleared."""
        self._in_backward = self._beginning = self._warned = False
        self._count_steps()

    # What each plugin answers

    @abstractmethod
    def optimized_parameters(self) -> Iterable[Iterable[torch.Tensor]]:
        """For each of the optimizer's groups, the model's parameters that it updates."""

    def backward_ended(self) -> None:
        """The engine's own backward has returned."""

    def needs_own_backward(self) -> bool:
        """Whether the engine's backward does anything that `loss.backward()` does not."""
        return True

    def ignores_step(self) -> bool:
        """Whether `step()` would do nothing now."""
        return False

    def prepare_step(self) -> None:
        """The hooks have run, and the step will be taken."""

    def drop_gradients(self) -> None:
        """Clean up as the optimizer does after an overflow, without touching the loss scale."""
        self.optimizer.zero_grad()
        if self.scaling:
            self.scaling.optim_state = type(self.scaling.optim_state).UNSCALED

    def refuse_unknown_settings(self) -> None:
        model: Any = self.model
        config = getattr(model, "shard_config", None)
        if getattr(model, "use_fp8", False) or getattr(config, "fp8_communication", False):
            raise self.unsupported("fp8")
        mode = config.sequence_parallelism_mode if config and config.enable_sequence_parallelism else None
        if mode not in (None, "split_gather"):
            raise self.unsupported(f"sequence_parallelism_mode={mode!r}", 'Use "split_gather".')
        if self.staged and getattr(model.stage_manager, "use_zbv", False):
            raise self.unsupported('pp_style="zbv"', 'Use "1f1b" or "interleaved".')

    # Reading and writing

    def loss_scale(self) -> float:
        return float(self.scaling.loss_scale) if self.scaling else 1.0

    def awaits_unscaling(self) -> bool:
        """Under fp16 the engine records whether its own backward has run since the last step."""
        return bool(self.scaling and self.scaling.optim_state.name == "SCALED")

    def has_gradients(self) -> bool:
        return any(slot.parameter.grad is not None for slot in self.slots)

    def require_gradient(self) -> None:
        where = f"{self.name}, step {self.steps}"
        if self.bare:
            raise PhaseError(_BARE_BACKWARD.format(where))
        if self.arrivals and not self.withheld and not self.has_gradients():
            raise PhaseError(f"the gradient was cleared after backward ({where}). Do this before zero_grad().")
        if self._beginning and not self.synced:
            raise PhaseError(
                f"this step will miss some of the gradient ({where}): the last backward was not reduced. Run it, and "
                "its forward, outside no_sync()."
            )

    def reduction(self, slot: Any) -> Reduction:
        if slot.partial_over:
            raise self.unsupported(f"delivering to {slot.names[0]!r}, whose gradient other stages or slices add to,")
        return Reduction(self.data_groups, self.loss_scale() * self.mesh.data_size)

    def autograd_shape(self, slot: Slot) -> tuple[int, ...]:
        return tuple(slot.parameter.shape)

    def local_gradient(self, slot: Slot, value: Any) -> Any:
        # A ColoTensor turns `add_` into `add`, and passes its class on to whatever it is copied into.
        return value.data if isinstance(value, torch.Tensor) else value

    def require_optimized(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            if slot.group is None:
                raise BadValueError(
                    f"{slot.names[0]!r} is not in the optimizer, so {self.name} keeps no gradient for it. Freeze it, "
                    "or leave it out with select(...)."
                )

    # The course of a step

    def watch_backward(self) -> None:
        super().watch_backward()
        for name in ("backward", "backward_by_grad"):
            self.hooks.wrap(self.optimizer, name, self._backward)

    def watch_step(self) -> None:
        self.hooks.wrap(self.optimizer, "step", self._step)
        watch_loading(self, self.optimizer.optim, self._count_steps)

    def note_arrival(self, slot: Slot) -> None:
        super().note_arrival(slot)
        if not self._in_backward:
            self.bare |= self.needs_own_backward()

    def note_step(self) -> None:
        super().note_step()
        self.bare = False

    def _backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.bare and not self.has_gradients():
            self.bare = False
        self.note_backward()
        self._in_backward = True
        try:
            result = backward(*args, **kwargs)
        finally:
            self._in_backward = False
        self.backward_ended()
        return result

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.ignores_step():
            return step(*args, **kwargs)
        if self.bare and not self._warned:
            self._warned = True
            warnings.warn(_BARE_BACKWARD.format(f"{self.name}, step {self.steps}"), GradtapWarning, stacklevel=3)
        if self.phase is Phase.UNPROVEN:
            self.note_backward()  # whatever the buffers hold, this step consumes it
        self._beginning = True
        try:
            proceed = self.listener.begin_step()
        finally:
            self._beginning = False
        result = None
        if proceed:
            self.prepare_step()
            result = step(*args, **kwargs)
        else:
            self.drop_gradients()
        self.listener.end_step()
        return result

    def _count_steps(self) -> None:
        self.steps = recorded_steps(self.optimizer.optim) or self.steps
