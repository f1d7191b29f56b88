"""What the plugins with an optimizer of their own share: the loss scale, and the course of a step."""

from __future__ import annotations

import sys
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from gradtap.engines.base import Clipping, Engine, where
from gradtap.engines.colossalai.parallel import ColossalSlot, Mesh, find_slots
from gradtap.engines.colossalai.settings import review
from gradtap.engines.counting import recorded_steps
from gradtap.engines.events import Event, Listener, Phase
from gradtap.engines.hooks import live_instances, subclasses
from gradtap.engines.refusals import not_in_optimizer, require_attributes, unsupported
from gradtap.errors import BadValueError, GradtapWarning, PhaseError
from gradtap.kernels.scales import scale_in
from gradtap.layout.catalog import Slot, group_label
from gradtap.layout.pieces import Piece, Reduction
from gradtap.places import stack_level

_BARE_BACKWARD = (
    "backward ran without ColossalAI, which then neither scales nor reduces the gradient, and silently leaves "
    "parameters out of the step ({}). Call booster.backward(loss, optimizer) in place of loss.backward()."
)


def installed_version() -> str:
    return str(sys.modules["colossalai"].__version__)


def watch_loading(engine: Engine[Any], optimizer: torch.optim.Optimizer, loaded: Callable[[], object]) -> None:
    """The booster's loaders fill the optimizer's state past torch's hooks, but end in this call, as torch's does."""
    require_attributes(engine, optimizer, "_patch_step_function")
    engine.hooks.after(optimizer, "_patch_step_function", loaded)


class Colossal(Engine[ColossalSlot]):
    def __init__(self, model: Any, optimizer: Any, mesh: Mesh, precision: Any) -> None:
        """`precision` is the optimizer's mixed-precision mixin, if it has one."""
        super().__init__()
        self.model, self.optimizer, self.mesh, self.version = model, optimizer, mesh, installed_version()
        self.optimizers = (optimizer,)
        self.scaling = precision if hasattr(precision, "grad_scaler") else None
        """The mixin, under fp16."""
        self.device = torch.device(sys.modules["colossalai.accelerator"].get_accelerator().get_current_device())
        if self.device.type == "cpu":
            # A tensor on the host has no device index, so "cpu:0" would not compare equal to its device.
            self.device = torch.device("cpu")
        self.data_groups = mesh.data
        self.heterogeneous = self.pipelined = getattr(model, "stage_manager", None) is not None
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
        self._in_backward = self._warned = False
        self._clipping: Clipping | None = None

    # What each plugin answers

    @abstractmethod
    def optimized_parameters(self) -> Iterable[Iterable[torch.Tensor]]:
        """For each of the optimizer's groups, the model's parameters that it updates."""

    @abstractmethod
    def inspect_buffers(self) -> Event | None:
        """What the buffers hold, if anything, for an attachment that has seen no backward yet."""

    def backward_ended(self) -> None:
        """The engine's own backward has returned."""

    def needs_own_backward(self) -> bool:
        """Whether the engine's backward does anything that `loss.backward()` does not."""
        return True

    def ignores_step(self) -> bool:
        """Whether `step()` would do nothing now."""
        return False

    def max_norm(self) -> float:
        """What the step clips the norm to; zero if it does not clip."""
        return float(self.optimizer.max_norm)

    def drop_gradients(self) -> None:
        """Clean up as the optimizer does after an overflow, without touching the loss scale."""
        self.optimizer.zero_grad()
        if self.scaling:
            self.scaling.optim_state = type(self.scaling.optim_state).UNSCALED

    def refuse_unknown_settings(self) -> None:
        model: Any = self.model
        review(self, model, self.optimizer)
        config = getattr(model, "shard_config", None)
        mode = config.sequence_parallelism_mode if config and config.enable_sequence_parallelism else None
        if mode not in (None, "split_gather"):
            raise unsupported(self, f"sequence_parallelism_mode={mode!r}", 'Use "split_gather".')

    # Reading and writing

    def loss_scale(self) -> float:
        return scale_in(self.scaling.grad_scaler.scale) if self.scaling else 1.0

    def awaits_unscaling(self) -> bool:
        """Under fp16 the engine records whether its own backward has run since the last step."""
        return bool(self.scaling and self.scaling.optim_state.name == "SCALED")

    def has_gradients(self) -> bool:
        return any(slot.parameter.grad is not None for slot in self.slots)

    def require_readable(self) -> None:
        if self.bare:
            raise PhaseError(_BARE_BACKWARD.format(where(self)))
        if self.listener.phase is Phase.BEFORE_STEP and not self.synced:
            raise PhaseError(
                f"this step will miss some of the gradient ({where(self)}): the last backward was not reduced. Run it, "
                "and its forward, outside no_sync()."
            )

    def torch_optimizers(self) -> Sequence[Any]:
        return [self.optimizer.optim]

    def contribution(self, slot: ColossalSlot, gradient: torch.Tensor) -> Piece:
        placement = slot.region.summed(*slot.partial_over)
        return Piece(placement.in_region(gradient.data), placement)

    def averaging(self, slot: ColossalSlot) -> float:
        return self.mesh.data_size

    def clipping(self) -> Clipping | None:
        return self._clipping

    def reduction(self, slot: ColossalSlot) -> Reduction:
        if slot.partial_over:
            raise unsupported(
                self,
                f"delivering to {slot.names[0]!r}, whose gradient other stages or slices add to,",
                "Let backward compute this parameter's gradient.",
            )
        return Reduction(self.data_groups, self.loss_scale() * self.mesh.data_size)

    def require_optimized(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            if slot.group is None:
                raise not_in_optimizer(self, slot.names[0])

    # The course of a step

    def install(self, listener: Listener) -> None:
        super().install(listener)
        for slot in self.slots:
            self.backward.watch(slot, slot.parameter)
        self.backward.on_arrival(self._arrived, self.slots)
        for name in ("backward", "backward_by_grad"):
            self.hooks.wrap(self.optimizer, name, self._backward)
        if self.pipelined:
            self._watch_schedule()
        self.hooks.wrap(self.optimizer, "step", self._step)
        watch_loading(self, self.optimizer.optim, self._count_steps)
        self._count_steps()
        if found := self.inspect_buffers():
            listener.report(found)

    def poll(self) -> None:
        super().poll()
        if self.backward.arrivals and not (self.bare or self.backward.withheld or self.has_gradients()):
            self.listener.report(Event.CLEARED)

    def step_ended(self) -> None:
        self.bare = False

    def _watch_schedule(self) -> None:
        """Neither the model nor the optimizer knows the plugin, which runs the schedule and then reduces."""
        self.backward.ends_with_autograd = False
        plugins = subclasses(sys.modules["colossalai.booster.plugin"].HybridParallelPlugin)
        manager = self.model.stage_manager
        for plugin in live_instances(plugins, lambda found: getattr(found, "stage_manager", None) is manager):
            self.hooks.wrap(plugin, "execute_pipeline", self._schedule)

    def _schedule(self, execute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        ours = any(given is self.model for given in (*args, *kwargs.values()))
        if ours and torch.is_grad_enabled():  # With autograd off, the schedule only evaluates.
            return self.backward.run(execute, *args, **kwargs)
        return execute(*args, **kwargs)

    def _arrived(self, slot: ColossalSlot) -> None:
        if not self._in_backward:
            self.bare |= self.needs_own_backward()

    def _backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.bare and not self.has_gradients():
            self.bare = False

        def run() -> Any:
            self._in_backward = True
            try:
                result = backward(*args, **kwargs)
            finally:
                self._in_backward = False
            self.backward_ended()
            return result

        return self.backward.run(run)

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.ignores_step():
            return step(*args, **kwargs)
        if self.bare and not self._warned:
            self._warned = True
            warnings.warn(_BARE_BACKWARD.format(where(self)), GradtapWarning, stacklevel=stack_level())
        if self.listener.phase is Phase.UNPROVEN:
            self.listener.report(Event.GRADIENT_FOUND)  # Whatever the buffers hold, this step consumes it.

        self._clipping = None
        return self.listener.run_step(lambda: self._noting_clipping(lambda: step(*args, **kwargs)))

    def _noting_clipping(self, step: Callable[[], Any]) -> Any:
        if self.max_norm() <= 0:
            return step()
        # The optimizer's norm holds the loss scale. After an overflow it is still the object of an earlier step.
        scale, earlier = self.loss_scale(), getattr(self.optimizer, "_current_grad_norm", None)
        result = step()
        if (norm := getattr(self.optimizer, "_current_grad_norm", None)) is not None and norm is not earlier:
            self._clipping = Clipping(float(norm) / scale, self.max_norm())
        return result

    def _count_steps(self) -> None:
        self.listener.resume(recorded_steps(self.optimizer.optim))
