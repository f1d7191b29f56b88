"""One attachment: the engine, the ranks, and what happens around each step. All views of a model share it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from gradtap.comm import agreement
from gradtap.comm.agreement import WARN_AFTER
from gradtap.comm.call import Call, describe_error
from gradtap.comm.clock import Clock
from gradtap.comm.proposals import Proposal
from gradtap.comm.ranks import Ranks
from gradtap.engines import clipping
from gradtap.engines.base import Engine
from gradtap.engines.events import WITHOUT_GRADIENT, Event, Phase
from gradtap.engines.hooks import Hooks
from gradtap.engines.pytorch.join import may_leave_steps_out
from gradtap.engines.refusals import unknown_release, unsupported
from gradtap.errors import BadValueError, GradtapError, PhaseError, RankMismatchError
from gradtap.findings.finding import Finding
from gradtap.layout.catalog import Catalog, Entry, Slot
from gradtap.layout.names import find_parameters
from gradtap.layout.placement import Placement
from gradtap.ops.stand_ins import StandIns
from gradtap.ops.transform import Owners
from gradtap.sources.base import Origin, Source
from gradtap.sources.engine import EngineGradients, EngineWeights
from gradtap.sources.replicas import SteppingApartError
from gradtap.sources.updates import Updates
from gradtap.step.callbacks import StepCallbacks
from gradtap.step.contributions import ContributionLog
from gradtap.step.keep import Kept, kept_entries
from gradtap.step.lifecycle import Lifecycle
from gradtap.step.reduction import ReductionCheck


@dataclass
class Binding:
    """What a tap knows once there is an engine. Under a trainer, that is some time after attaching."""

    engine: Engine[Slot]
    ranks: Ranks
    catalog: Catalog
    lifecycle: Lifecycle
    snapshots: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    token: int = 0
    """A random number that all ranks share, once they have finished attaching."""
    background_numbers: Iterator[int] = field(default_factory=itertools.count)
    """Numbers the connections that other threads make between the ranks."""
    checked_at: int = -1
    """The lifecycle's count of transitions when the model was last found unchanged."""
    reduction_check: ReductionCheck = field(default_factory=ReductionCheck)
    contribution_log: ContributionLog = field(init=False)

    def __post_init__(self) -> None:
        self.contribution_log = ContributionLog(self.engine, lambda: self.lifecycle.backwards, self._name_of)

    def _name_of(self, slot: Slot) -> str:
        return self.catalog.find(slot.names[0]).name

    @property
    def clock(self) -> Clock:
        return self.lifecycle.clock


class Tap:
    """Holds what outlasts any one engine, and opens the calls that are made on the present one."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.callbacks = StepCallbacks()
        self.gradients, self.weights = EngineGradients(self), EngineWeights(self)
        self.updates = Updates(self, self.weights, lambda: self.catalog.trainable)
        self.stand_ins, self.owners = StandIns(), Owners()
        self.hooks = Hooks()
        """The hooks on a trainer."""
        self.trainer_log: Callable[[dict[str, float], int], None] | None = None
        """Under a trainer: writes figures to its own loggers. It is given `step` as it stands in `before_step`."""
        self.log_shift = 0
        """What to add to that step, for figures to lie beside the same step's loss in a logger."""
        self.trainer_steps: Callable[[], int] | None = None
        """Under a trainer: its own count of steps, which serves until it has built an engine."""
        self.trainer_model: Callable[[], nn.Module | None] = lambda: None
        """Under a trainer: the model, if it has one yet."""
        self.resumed_from: Path | None = None
        """Under a trainer: where it may have loaded the optimizer from, if that was a distributed checkpoint."""
        self.findings: list[Finding] = []
        """What audits have found, for the watches to log."""
        self.detached = self.materialized = self._observes_clipping = False
        self._binding: Binding | None = None
        self._keep: list[object] = []
        self._for_norms: set[object] = set()
        self._for_sketches: set[object] = set()
        self._for_updates: set[object] = set()
        self._last_step = 0

    # Binding

    def bind(self, engine: Engine[Slot], ranks: Ranks, catalog: Catalog) -> None:
        """Begin to follow an engine. This does not communicate."""
        self.unbind()
        kept_entries(catalog, self._keep)
        self._binding = Binding(engine, ranks, catalog, Lifecycle(engine, self))
        try:
            engine.install(self._binding.lifecycle)
            self._update_contribution_log()
            if self._observes_clipping:
                clipping.observe(engine)
            self.callbacks.bound.run()
        except BaseException as error:
            self.unbind()
            if isinstance(error, AttributeError):
                raise unknown_release(engine, f"{type(error.obj).__name__}.{error.name}") from error
            raise

    def unbind(self) -> None:
        self._last_step = self.step
        if self._binding:
            self.callbacks.unbound.run()
            self._binding.engine.hooks.remove()
            self._binding.lifecycle.report(Event.DETACHED)
        self._binding = None
        self.updates.forget()

    def detach(self) -> None:
        self.unbind()
        self.hooks.remove()
        self.callbacks.clear()
        self.trainer_log, self.trainer_steps, self.trainer_model = None, None, lambda: None
        self.detached = True

    @property
    def is_bound(self) -> bool:
        return self._binding is not None

    def require_attached(self) -> None:
        if self.detached:
            raise GradtapError("this object was detached. Call gradtap.attach(...) again.")

    def require_steps(self, request: str) -> None:
        self.require_attached()
        if self._binding and not self.engine.optimizers:
            raise BadValueError(
                f"{request} needs the optimizer, to know where a step begins: call attach(model, optimizer). Without "
                "one, use the gradient after backward or in grads.after_backward(...)."
            )

    @property
    def binding(self) -> Binding:
        if self._binding is None:
            self.require_attached()
            raise PhaseError("the trainer has not built its engine yet. Do this in grads.before_step(...).")
        return self._binding

    @property
    def engine(self) -> Engine[Slot]:
        return self.binding.engine

    @property
    def lifecycle(self) -> Lifecycle:
        return self.binding.lifecycle

    @property
    def knows_model(self) -> bool:
        return self.is_bound or self.trainer_model() is not None

    @property
    def catalog(self) -> Catalog:
        """Until a trainer has built its engine, this is of the plain model, and good for names alone."""
        self.require_attached()
        if self._binding is None:
            if (model := self.trainer_model()) is None:
                raise PhaseError("the trainer gets its model only in fit(). Do this in grads.before_step(...).")
            found = find_parameters(model)
            return Catalog([Slot(tuple(f.names), f.parameter, tuple(f.sites), Placement(())) for f in found])
        binding = self.binding
        # A gradient is of the model as its backward found it, so one look serves until there is another.
        if binding.checked_at != binding.lifecycle.transitions or binding.lifecycle.phase in WITHOUT_GRADIENT:
            self.require_same_model()
            binding.checked_at = binding.lifecycle.transitions
        if not binding.catalog.is_current():
            binding.engine.parameters_changed()
            binding.catalog = Catalog(binding.engine.slots)
        return binding.catalog

    @property
    def step(self) -> int:
        if self._binding:
            return self._binding.lifecycle.steps
        return self.trainer_steps() if self.trainer_steps else self._last_step

    def observe_clipping(self) -> None:
        """From now on. Only monitors ask for it, since it reaches into torch's own functions."""
        if self._binding and not self._observes_clipping:
            clipping.observe(self.engine)
        self._observes_clipping = True

    # Recording contributions

    def record(self, user: object, *, norms: bool = False, sketches: bool = False) -> None:
        """Say what `user` needs the contribution log to record from now on. It records what any of its users need."""
        for users, needed in ((self._for_norms, norms), (self._for_sketches, sketches)):
            (users.add if needed else users.discard)(user)
        self._update_contribution_log()

    @property
    def records_norms(self) -> bool:
        return bool(self._for_norms)

    @property
    def records_sketches(self) -> bool:
        return bool(self._for_sketches)

    def _update_contribution_log(self) -> None:
        if self._binding:
            self._binding.contribution_log.record(norms=self.records_norms, sketches=self.records_sketches)

    # Recording updates

    def record_updates(self, user: object, needed: bool = True) -> None:
        """Say whether `user` needs the updates of the steps that begin from now on. They are kept while any does."""
        (self._for_updates.add if needed else self._for_updates.discard)(user)
        self.updates.is_on = bool(self._for_updates)
        if not self.updates.is_on:
            self.updates.forget()

    # For the sources

    def require_same_model(self) -> None:
        if not self.materialized and (change := self.engine.structure.changes()):
            mend = "Once the model is wrapped and the optimizer has its new parameters, attach again; hooks stay."
            raise unsupported(self.engine, f"{change} after attaching", mend)

    @property
    def steps_apart(self) -> bool:
        return self.binding.reduction_check.steps_apart

    def origin(self) -> Origin:
        engine, size = self.engine, self.binding.ranks.size
        count, scale = max(engine.backward.count, 1), engine.loss_scale()
        dtypes = {*(slot.parameter.dtype for slot in engine.slots), *(engine.reduced_in() if size > 1 else ())}
        precision = engine.backward.arithmetic.precision(engine.model, engine.device, dtypes, float(scale) != 1)
        return Origin(engine.name, engine.version, self.step, size, count, scale, precision)

    @property
    def kept(self) -> Source | None:
        return self.lifecycle.kept

    def keep(self, patterns: Sequence[object]) -> None:
        """Add to what is kept after each step."""
        if self.knows_model:
            entries = kept_entries(self.catalog, patterns)
            if not self._binding and any(not isinstance(pattern, str | nn.Module) for pattern in patterns):
                patterns = [entry.name for entry in entries]  # sharding may yet replace the parameters
        self._keep += [pattern for pattern in patterns if not any(_same(pattern, old) for old in self._keep)]

    @contextlib.contextmanager
    def materializing(self) -> Iterator[None]:
        self.materialized = True
        try:
            yield
        finally:
            self.materialized = False

    # For the lifecycle

    def copy_kept(self) -> Source | None:
        def choose() -> list[Entry]:
            catalog = self.catalog
            return kept_entries(catalog, self._keep) + [entry for entry in catalog.entries if not entry.trainable]

        return Kept(self.gradients, choose) if self._keep else None

    def check_reduction(self) -> None:
        self.binding.reduction_check.run(self.engine, functools.partial(self.monitors_call, patient=False))

    def all_ranks_failed(self, error: Exception) -> bool:
        """Meet each call that the other ranks' hooks still make, which fails it, until they fail too or go on."""
        proposal = Proposal("an exception in a before_step hook", self._moment(), error=describe_error(error))
        proposal = proposal._replace(time=self.binding.clock.now())
        with contextlib.suppress(RankMismatchError):
            while True:
                verdict = self.binding.ranks.agree(proposal, min(self.timeout, WARN_AFTER))
                if not verdict.mismatch or not verdict.same_moment:
                    return not verdict.mismatch
        return False

    # Calls

    @property
    def may_leave_steps_out(self) -> bool:
        return may_leave_steps_out(self.engine)

    def excuses(self, error: Exception) -> bool:
        """Whether a monitor's call may have failed only because ranks step apart, or one has run out of input."""
        is_missing = isinstance(error, RankMismatchError) and self.may_leave_steps_out
        return is_missing or isinstance(error, SteppingApartError)

    def monitors_call(self, request: str, *, patient: bool = True) -> Call:
        """One that is not `patient` is optional. So are all where a rank may have run out of input."""
        return self.call(request, optional=not patient or self.may_leave_steps_out)

    def call(self, request: str, ranks: Ranks | None = None, *, optional: bool = False) -> Call:
        """An `optional` call soon gives up. Only a pipeline's stages may well be far apart."""
        binding, timeout = self.binding, self.timeout
        if optional and not binding.engine.pipelined:
            timeout = min(timeout, agreement.OPTIONAL_TIMEOUT)
        call = Call(ranks or binding.ranks, request, self._moment(), timeout, binding.clock, optional=optional)
        if self.kept is not None:
            call.require_same_last_step()
        return call

    def _moment(self) -> str:
        engine, label = self.engine, self.binding.clock.label
        is_together = engine.synced or engine.heterogeneous or self.lifecycle.phase is Phase.BEFORE_STEP
        return label if is_together else f"{label}, backward {self.lifecycle.backwards}"


def _same(pattern: object, other: object) -> bool:
    return pattern is other or (isinstance(pattern, str) and isinstance(other, str) and pattern == other)
