"""One attachment: the engine, the ranks, and what happens around each step. All views of a model share it."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from gradtap.comm.agreement import WARN_AFTER, Ballot
from gradtap.comm.call import Call, describe_error
from gradtap.comm.ranks import Ranks
from gradtap.engines.base import Engine
from gradtap.engines.hooks import Hooks
from gradtap.errors import GradtapError, GradtapWarning, PhaseError, RankMismatchError
from gradtap.layout.catalog import Catalog, Entry, Slot
from gradtap.layout.names import find_parameters
from gradtap.layout.pieces import Source
from gradtap.layout.placement import Placement
from gradtap.ops.snapshot import Stored
from gradtap.sources.engine import EngineGradients, EngineWeights
from gradtap.step.phase import Phase


class Handle:
    """A hook that was added with `before_step` or `after_step`."""

    def __init__(self, hooks: dict[Handle, Callable[[], object]], hook: Callable[[], object]) -> None:
        self._hooks = hooks
        hooks[self] = hook

    def remove(self) -> None:
        """Take the hook off. Never communicates, and may be called again."""
        self._hooks.pop(self, None)


@dataclass
class Binding:
    """What a tap knows once there is an engine. Under a trainer, that is some time after attaching."""

    engine: Engine
    ranks: Ranks
    catalog: Catalog
    label: str
    """Tells this model from others in messages and in the agreement."""

    def __post_init__(self) -> None:
        self.gradients, self.weights = EngineGradients(self.engine), EngineWeights(self.engine)
        self.snapshots = itertools.count(1)
        self.steps_seen = 0
        """Unlike `engine.steps`, this is alike on all ranks whatever checkpoints they load."""


class Tap:
    """Listens to an engine, and opens the calls that are made on it."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.before_step: dict[Handle, Callable[[], object]] = {}
        self.after_step: dict[Handle, Callable[[], object]] = {}
        self.hooks = Hooks()
        """Hooks on a trainer, which outlast any one engine."""
        self.trainer_log: Callable[[dict[str, float], int], None] | None = None
        """Under a trainer: writes figures to its own loggers. It is given `step` as it stands in `before_step`."""
        self.log_shift = 0
        """What to add to that step, for figures to lie beside the same step's loss in a logger."""
        self.trainer_steps: Callable[[], int] | None = None
        """Under a trainer: its own count of steps."""
        self.trainer_model: Callable[[], nn.Module | None] = lambda: None
        """Under a trainer: the model, if it has one yet."""
        self.uncounted_steps = 0
        """Steps that were taken behind the engine's back."""
        self.skip = False
        self.detached = False
        self._binding: Binding | None = None
        self._keep: list[object] = []
        self._kept: Stored | GradtapError | None = None
        self._kept_facts: dict[str, object] = {}
        self._last_step = 0
        self._finished = 0  # a trainer counts a step only some time after it has ended
        self.began = False
        self._failure: Exception | None = None
        self._warned: set[str] = set()

    # Binding

    def bind(self, binding: Binding) -> None:
        self.unbind()
        self._kept_entries(binding.catalog, self._keep)
        self._binding = binding
        binding.engine.install(self)

    def unbind(self) -> None:
        self._last_step = self.step
        if self._binding:
            self._binding.engine.hooks.remove()
        self._binding, self._kept, self.began, self.skip, self._finished = None, None, False, False, 0

    def detach(self) -> None:
        self.unbind()
        self.hooks.remove()
        self.before_step.clear()
        self.after_step.clear()
        self.trainer_log, self.trainer_steps, self.trainer_model = None, None, lambda: None
        self.detached = True

    @property
    def is_bound(self) -> bool:
        return self._binding is not None

    def require_attached(self) -> None:
        if self.detached:
            raise GradtapError("this object was detached. Call gradtap.attach(...) again.")

    @property
    def binding(self) -> Binding:
        self.require_attached()
        if self._binding is None:
            raise PhaseError("the trainer has not built its engine yet. Do this in grads.before_step(...).")
        return self._binding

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
        if not binding.catalog.is_current():
            binding.engine.parameters_changed()
            binding.catalog = Catalog(binding.engine.slots)
        return binding.catalog

    @property
    def step(self) -> int:
        if self.trainer_steps:
            return max(self.trainer_steps(), self._finished)
        return self._binding.engine.steps + self.uncounted_steps if self._binding else self._last_step

    def facts(self) -> dict[str, object]:
        """Where the gradient that can be read now comes from, for files."""
        if isinstance(self._kept, Stored):
            return self._kept_facts
        engine = self.binding.engine
        return {
            "engine": engine.name,
            "engine_version": engine.version,
            "step": self.step,
            "world_size": self.binding.ranks.size,
            "accumulation": max(engine.backwards, 1),
            "loss_scale": engine.loss_scale(),
        }

    def keep(self, patterns: Sequence[object]) -> None:
        """Add to what is kept after each step."""
        if self.knows_model:
            entries = self._kept_entries(self.catalog, patterns)
            if not self._binding and any(not isinstance(pattern, str | nn.Module) for pattern in patterns):
                patterns = [entry.name for entry in entries]  # sharding may yet replace the parameters
        self._keep += [pattern for pattern in patterns if not any(_same(pattern, old) for old in self._keep)]

    # Calls

    def call(self, request: str, ranks: Ranks | None = None) -> Call:
        return Call(ranks or self.binding.ranks, request, self._moment(), self.timeout)

    def gradients(self, entries: Sequence[Entry]) -> Source:
        """Where to read these gradients now: the engine, or what was kept of the last step."""
        binding = self.binding
        binding.engine.notice()
        if self._kept is None:
            return binding.gradients
        if isinstance(self._kept, GradtapError):
            raise type(self._kept)(f"keep= could not hold the last gradient: {self._kept}")
        for entry in entries:
            if entry.name not in self._kept.values:
                raise PhaseError(
                    f"no gradient to read: the optimizer has already stepped ({binding.gradients.where()}), and keep= "
                    f"does not cover {entry.name!r}. Narrow the call with select(...), widen keep=, or read it in "
                    "grads.before_step(...)."
                )
        return self._kept

    @contextlib.contextmanager
    def materializing(self) -> Iterator[None]:
        binding = self.binding
        binding.gradients.materialized = binding.weights.materialized = True
        try:
            yield
        finally:
            binding.gradients.materialized = binding.weights.materialized = False

    # The listener's side

    def backward_began(self) -> None:
        if self.began:  # a trainer began a step and then left it out
            self.skip = False
        self._kept, self.began = None, False

    def begin_step(self) -> bool:
        """Run the hooks, once a step: a trainer calls this before it clips, and the engine again before it steps."""
        binding = self.binding
        if not self.began:
            if binding.engine.phase is Phase.GRADIENT or binding.engine.staged:
                self._run_before_step()
                if self.detached:
                    return True
                self._warn_of_withheld()
                self._kept = self._copy_kept()
            self.began, binding.engine.phase = True, Phase.STEPPED
        return not self.skip

    def end_step(self) -> None:
        if not self.began:
            return
        self.began = self.skip = False
        self._finished = self.step + 1
        self.binding.engine.note_step()
        self.binding.steps_seen += 1
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure
        for hook in list(self.after_step.values()):
            hook()

    def _run_before_step(self) -> None:
        try:
            for hook in list(self.before_step.values()):
                hook()
        except Exception as error:
            if self.detached or self._all_ranks_failed(error):
                raise
            # The others are in the step's collectives by now. Leaving them there would be a hang, so this rank steps
            # with them and raises afterwards.
            self._failure = error

    def _all_ranks_failed(self, error: Exception) -> bool:
        """Meet each call that the other ranks' hooks still make, which fails it, until they fail too or go on."""
        ballot = Ballot("an exception in a before_step hook", self._moment(), error=describe_error(error))
        with contextlib.suppress(RankMismatchError):
            while True:
                verdict = self.binding.ranks.agree(ballot, min(self.timeout, WARN_AFTER))
                if not verdict.mismatch or not verdict.same_moment:
                    return not verdict.mismatch
        return False

    def _warn_of_withheld(self) -> None:
        names = [slot.names[0] for slot in self.binding.engine.undelivered() if slot.names[0] not in self._warned]
        if names:
            self._warned.update(names)
            listed = ", ".join(itertools.islice(names, 20)) + (f" and {len(names) - 20} more" if names[20:] else "")
            warnings.warn(
                f"backward gave None for the gradient of {listed}, and nothing was delivered before the step, so the "
                "step does not see it. Unless the loss does not depend on it, hand the late gradient over with "
                "grads.deliver(...) or `with grads.delivering():`.",
                GradtapWarning,
                stacklevel=2,
            )

    def _copy_kept(self) -> Stored | GradtapError | None:
        if not self._keep:
            return None
        binding, catalog = self.binding, self.catalog
        entries = self._kept_entries(catalog, self._keep) + [entry for entry in catalog.entries if not entry.trainable]
        try:
            binding.gradients.require_readable(entries)
            self._kept_facts = self.facts()
            return _Kept.verbatim(binding.gradients, entries, binding.engine.device)
        except GradtapError as error:
            return error.with_traceback(None)  # keeping must not stop the step; a later read raises it

    @staticmethod
    def _kept_entries(catalog: Catalog, patterns: Sequence[object]) -> list[Entry]:
        chosen = set(catalog.select(patterns, catalog.entries)) if patterns else set()
        return [entry for entry in catalog.trainable if entry in chosen]

    def _moment(self) -> str:
        binding = self.binding
        engine = binding.engine
        moment = f"{binding.label}, {binding.steps_seen} steps after attaching"
        return moment if engine.synced or engine.staged else f"{moment}, backward {engine.backwards}"


class _Kept(Stored):
    def require_writable(self, entries: Sequence[Entry]) -> None:
        raise PhaseError(
            "no gradient to edit: the optimizer has already stepped, and what keep= holds can only be read. Edit in "
            "grads.before_step(...); weights can be edited at any time."
        )


def _same(pattern: object, other: object) -> bool:
    return pattern is other or (isinstance(pattern, str) and isinstance(other, str) and pattern == other)
