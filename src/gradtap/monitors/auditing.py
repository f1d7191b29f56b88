"""`audit`: the ranks add up their sketches after an audited step, and all come to the same findings."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from gradtap.api.gradients import Gradients
from gradtap.api.view import View
from gradtap.catching import catching, reason_of
from gradtap.checks import all_checks
from gradtap.checks.base import AnyRank, AuditedStep, Check
from gradtap.comm.call import Call
from gradtap.comm.clock import Clock
from gradtap.engines.events import Phase
from gradtap.findings.finding import Finding
from gradtap.findings.verdict import Verdict
from gradtap.layout.axes import joint_size
from gradtap.layout.catalog import Entry
from gradtap.monitors.arguments import monitored
from gradtap.monitors.turns import for_each_turn
from gradtap.ops import arguments
from gradtap.record.monitor import Monitor
from gradtap.record.sketches import Evidence, SketchCollector
from gradtap.record.step import Needs, StepRecord
from gradtap.record.summary import Summary
from gradtap.record.terms import bucketed, of_all_ranks
from gradtap.text import plural

# A fault that is there from the start shows within so many steps. A later one must outlast a patch of bad batches.
_SETTLED_IN, _BAD_PATCH = 3, 8

_MOST_OVERFLOWS = 50
"""No loss scale takes so many steps running to come down."""


def audit(grads: Gradients, every: int = 1) -> Audit:
    """Check, as the training goes on, that each step gets the gradient that its backwards computed.

    All ranks must call it, best before the first backward. It gathers no tensor and changes nothing. Each finding is
    warned of once, on the first rank. If a step cannot be audited, it says so once and training goes on.

    Args:
        grads: What `attach` or `select` returned.
        every: Audit the next step, and from then on one in so many. A suspicion has the step after it audited too.

    Returns:
        A handle with `findings`, `notes`, `unchecked`, and a `remove()` to call on all ranks.
    """
    view, every = monitored(grads, "audit"), arguments.integer(every, "every", 1)
    view.tap.require_steps("audit()")
    return for_each_turn(view, lambda view, _: Audit(view, every))


class Audit(Monitor):
    """The handle of an audit."""

    def __init__(
        self, view: View, every: int, *, patient: bool = False, tell: Callable[[Finding], None] | None = None
    ) -> None:
        """A `patient` audit waits for the other ranks as long as any call does. `tell` replaces the warnings."""
        self._every, self.is_patient, self.request = every, patient, f"audit(every={every})"
        self._tell = tell or (lambda finding: self.warn(f"the audit found {finding}"))
        self._verdict, self._collector = Verdict(), SketchCollector(view)
        self._checks = [check(self._verdict) for check in all_checks(Check)]
        self._clock: Clock | None = None
        self._due = 0
        self._entries: Sequence[Entry] = ()
        self._previous: tuple[int, torch.Tensor] | None = None
        """By the clock, the last step that was judged, and the sketch of its gradient."""
        self._is_on = True
        self._nonfinite_steps = 0
        """Of the latest. One alone is a loss scale's routine."""
        self.steps = 0
        """How many steps were audited and applied. One that overflows or is skipped does not count."""
        self.refusal = ""
        """What has kept the last step from being audited, if that was unsupported."""
        self.last_step: AuditedStep | None = None
        """The one that has just ended, if it could be audited."""
        callbacks, collector = view.tap.callbacks, self._collector
        super().__init__(
            view,
            (callbacks.settled, functools.partial(self._if_on, collector.settled)),
            (callbacks.clipping, functools.partial(self._if_on, collector.clipping)),
            (callbacks.announced, functools.partial(self._if_on, collector.announced)),
            (callbacks.released, functools.partial(self._if_on, collector.released)),
            (callbacks.concluded, self._step_ended),
            (callbacks.unbound, self._start_again),
        )
        view.tap.record(self, sketches=True)

    @property
    def findings(self) -> list[Finding]:
        """Each has a `kind`, a `message`, the `parameters` that it concerns and its `step`. All ranks have them."""
        return [*self._verdict.findings, *(finding for turn in self.turns for finding in turn.findings)]

    @property
    def notes(self) -> list[Finding]:
        """The methods that were recognised where a fault would look the same, such as local SGD."""
        return [*self._verdict.notes, *(note for turn in self.turns for note in turn.notes)]

    @property
    def passed(self) -> list[str]:
        """What has held so far, in words."""
        return list(self._verdict.passed | {what: None for turn in self.turns for what in turn.passed})

    @property
    def unchecked(self) -> dict[str, str]:
        """What the audit has had to leave out so far, and why."""
        if self.turns:
            return {what: why for turn in self.turns for what, why in turn.unchecked.items()}
        return self._verdict.left_out | {what: why for check in self._checks for what, why in check.pending().items()}

    @property
    def wants_next_step(self) -> bool:
        """Whether the last step has left something open that only the next can settle."""
        return self._verdict.wants_next_step

    @property
    def unsettled(self) -> str:
        """What stands in the way of a verdict if the script ends here, or nothing."""
        if suspicions := self._verdict.suspicions:
            return f"the command ended, and it takes one more to confirm that {suspicions[0].message}".removesuffix(".")
        return "the command ended on gradients that are not finite" * (self._nonfinite_steps > 1)

    @property
    def may_withdraw(self) -> bool:
        """Whether a few more steps could show that a finding is a method."""
        return any(check.may_withdraw for check in self._checks)

    def remove(self) -> None:
        """End the audit. Its findings stay."""
        super().remove()
        self._collector.begin()
        self.view.tap.record(self)

    def __repr__(self) -> str:
        return f"<Audit: {plural(len(self.findings), 'finding')} in {plural(self.steps, 'step')}>"

    def _if_on(self, observe: Callable[[], None]) -> None:
        if self._is_on:
            observe()

    def _start_again(self) -> None:
        """A trainer builds a new engine for each run."""
        known = list(self.findings)
        self._end_checks()
        self._tell_of_all_but(known)
        self._collector.begin()
        self._is_on, self._previous = True, None
        self.view.tap.record(self, sketches=True)

    def needs(self) -> Needs | None:
        """Where another monitor has the ranks meet before the step, that spares the audit its own agreement."""
        return Needs(statistics=False) if self._is_on else None

    def on_failure(self, record: StepRecord, error: Exception) -> None:
        """The audit then tries an agreement of its own."""

    def _step_ended(self) -> None:
        tap, verdict, known = self.view.tap, self._verdict, list(self.findings)
        if (clock := tap.binding.clock) is not self._clock:
            self._clock, self._due = clock, 0
        self.last_step = None
        if self._is_on:
            verdict.begin(tap.step - 1)
            self._collector.concluded()
            # After a failure the next step is tried, until the ranks meet again.
            with catching(self._tell_of_failure), torch.no_grad():
                self._audit(self._collector.evidence)
                self._due = clock.steps + (0 if verdict.wants_next_step else self._every - 1)
        self._collector.begin(with_inputs=verdict.is_about_to_find("cleared"))
        self._is_on = clock.steps >= self._due
        tap.record(self, sketches=self._is_on)
        self._tell_of_all_but(known)

    def _tell_of_all_but(self, known: Sequence[Finding]) -> None:
        for finding in [finding for finding in self.findings if finding not in known]:
            self.view.tap.findings.append(finding)
            self._tell(finding)

    def _end_checks(self) -> None:
        for check in self._checks:
            check.end()

    def _audit(self, seen: Evidence) -> None:
        """Collective."""
        tap, ranks = self.view.tap, self.view.tap.binding.ranks
        entries: Sequence[Entry] = self.view.entries_in(tap.binding.catalog)
        if seen.entries and [entry.name for entry in seen.entries] != [entry.name for entry in entries]:
            seen = Evidence(obstacle="the trainable parameters changed during the step")
        call, part = self._call(self.request), None
        if (agreed := self.recorder.take_agreement(self)) is None:
            with call:
                call.require_same([entry.index for entry in entries])
                part = self._own_part(seen, entries)
        else:
            entries = agreed
            with catching(lambda error: setattr(seen, "obstacle", reason_of(error))):
                part = self._own_part(seen, entries)
        with call.communicating():
            # After a failure the other ranks are waiting, so this one joins them with nothing.
            own, counts = part or self._own_part(Evidence(), entries)
            any_rank = AnyRank(*ranks.max(counts).tolist())
            summary = own.summed(ranks, any_rank.data_size)
        # Freezing a model for another's turn makes new entries, of the same parameters.
        if [(one.name, one.shape) for one in entries] != [(one.name, one.shape) for one in self._entries]:
            self._end_checks()
            self._checks = [check(self._verdict) for check in all_checks(Check)]
            self._previous = self._previous and (
                self._previous[0],
                _rows_for(entries, self._entries, self._previous[1]),
            )
        self._entries = entries
        if entries:
            self._judge(seen, summary, any_rank)

    def _own_part(self, seen: Evidence, entries: Sequence[Entry]) -> tuple[Summary, torch.Tensor]:
        tap, engine = self.view.tap, self.view.tap.engine
        is_unapplied = seen.is_skipped or tap.lifecycle.phase is Phase.CLOSING
        clipping = None if is_unapplied or seen.released is None else engine.clipping()
        facts = AnyRank(
            is_hidden=seen.released is None,
            lacks_terms=seen.terms is None or seen.settled is None,
            lacks_weights=seen.weights is None,
            is_edited=seen.is_edited,
            is_probing=seen.is_probing,
            is_reachable=seen.is_reachable,
            is_unapplied=is_unapplied,
            is_unreduced=bool(seen.unreduced),
            may_reduce_in_step=seen.may_reduce_in_step,
            has_local_steps=bool(seen.method),
            reaches_inputs=seen.attacks_inputs,
            is_unconsumed=bool(seen.unconsumed),
            is_lossy=bool(engine.lossy_reduction()),
            is_scaled=seen.is_scaled,
            is_clipped_scaled=seen.is_clipped_scaled,
            is_left_scaled=seen.is_left_scaled,
            backwards=len(seen.windows),
            lost_backwards=len(seen.windows) - seen.kept_backwards,
            micro_batches=seen.terms.sketches.shape[1] if seen.terms else 0,
            data_size=joint_size(engine.data_axes),
        )
        own = Summary.of(seen, entries, tap.binding.ranks, engine.data_axes, clipping)
        return own, torch.tensor(facts, dtype=torch.int64, device="cpu")

    def _judge(self, seen: Evidence, summary: Summary, any_rank: AnyRank) -> None:
        verdict, tap = self._verdict, self.view.tap
        steps, previous, self._previous = tap.binding.clock.steps, self._previous, None
        self.refusal = seen.obstacle * (seen.is_refused and any_rank.is_hidden)
        if any_rank.is_hidden:
            reason = seen.obstacle or "on some rank no backward reached a parameter before the step"
            self._leave_step_out(reason) if self.refusal else verdict.leave_out("everything", reason)
            return
        self.last_step = step = AuditedStep(
            *(self._entries, summary, any_rank, seen),
            previous=previous[1] if previous and previous[0] == steps - 1 else None,
            lossy=(tap.engine.lossy_reduction() or "the reduction") * any_rank.is_lossy,
            is_whole_model=self.view.selection is None,
            clearing_call=tap.engine.clearing_call,
            mishaps=2 if self.is_patient or self.steps < _SETTLED_IN else _BAD_PATCH,
            fetch_terms=functools.partial(self._terms_of_all_ranks, seen),
        )
        is_finite = step.is_finite
        self._nonfinite_steps = 0 if is_finite else self._nonfinite_steps + 1
        if is_finite:
            self._previous = steps, summary.released
            self.steps += not seen.is_skipped
        else:
            verdict.leave_out("the gradient", "it is not finite")
            verdict.wants_next_step = True
            if self._nonfinite_steps == _MOST_OVERFLOWS:
                self.warn(
                    f"the gradient has not been finite for {_MOST_OVERFLOWS} steps, so the audit has checked nothing. "
                    "Look for a NaN in the weights, or for a missing zero_grad() that keeps an old overflow."
                )
        for check in self._checks:
            if is_finite or check.takes_nonfinite:
                check.judge(step)

    def _call(self, request: str) -> Call:
        return self.view.tap.monitors_call(request, patient=self.is_patient)

    def _terms_of_all_ranks(self, seen: Evidence, weights: torch.Tensor) -> torch.Tensor:
        with self._call("audit(), looking for the cause") as call:
            assert seen.terms is not None
            own = bucketed(seen.terms.sketches, [entry.name for entry in self._entries], weights)
        with call.communicating():
            return of_all_ranks(call.ranks, own, seen.terms.data_axes)

    def _tell_of_failure(self, error: Exception) -> None:
        self._leave_step_out(f"{type(error).__name__}: {error}")

    def _leave_step_out(self, reason: str) -> None:
        self._verdict.leave_out("everything", reason)
        if not self._has_failed:
            self._has_failed = True
            self.warn(
                f"step {self._verdict.step} could not be audited ({reason}) Training goes on, and later steps are "
                "tried again."
            )


def _rows_for(entries: Sequence[Entry], earlier: Sequence[Entry], rows: torch.Tensor) -> torch.Tensor:
    """A table of the earlier entries, with zeros for those that are new."""
    positions = {(entry.name, entry.shape): at for at, entry in enumerate(earlier)}
    padded = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
    return padded[[positions.get((entry.name, entry.shape), len(rows)) for entry in entries]]
