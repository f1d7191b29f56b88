"""`audit`: the ranks meet once after an audited step, and all come to the same findings."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from gradtap.api.gradients import Gradients
from gradtap.api.view import View
from gradtap.comm.clock import Clock
from gradtap.engines.events import Phase
from gradtap.layout.axes import joint_size
from gradtap.layout.catalog import Entry
from gradtap.monitor.arguments import monitored
from gradtap.monitor.warning import warn
from gradtap.ops import arguments
from gradtap.step.callbacks import Handle
from gradtap.step.tap import Audited
from gradtap.text import listed, plural
from gradtap.verify.audit import clipping, ranks
from gradtap.verify.audit.checksum import CLEARED_IN_THE_LOOP, THE_SUM, Checksum, Context
from gradtap.verify.audit.movement import Movement
from gradtap.verify.audit.sheet import Sheet
from gradtap.verify.audit.terms import bucketed, of_all_ranks
from gradtap.verify.audit.verdict import Verdict, names_where
from gradtap.verify.audit.witness import Evidence, Witness
from gradtap.verify.comparison import Finding

_ELSEWHERE = "see the output of the other ranks"


def audit(grads: Gradients, every: int = 1) -> Audit:
    """Check, as the training goes on, that each step gets the gradient that its backwards computed.

    All ranks must call it, best before the first backward. It gathers no tensor and changes nothing. Each finding is
    warned of once, on the first rank. If a step cannot be audited, it says so once and training goes on.

    Args:
        grads: What `attach` or `select` returned.
        every: Audit the next step, and from then on one in so many. A suspicion has the step after it audited too.

    Returns:
        A handle with `findings`, `unchecked`, and a `remove()` to call on all ranks.
    """
    view, every = monitored(grads, "audit"), arguments.integer(every, "every", 1)
    view.tap.require_steps("audit()")
    return Audit(view, every)


class _AnyRank(NamedTuple):
    """What is true of the step on at least one rank."""

    is_hidden: bool
    lacks_terms: bool
    lacks_weights: bool
    is_edited: bool
    is_probing: bool
    is_reachable: bool
    is_unapplied: bool
    is_unreduced: bool
    is_unconsumed: bool
    is_lossy: bool
    is_scaled: bool


class Audit(Handle):
    """The handle of an audit."""

    def __init__(
        self, view: View, every: int, *, patient: bool = False, tell: Callable[[Finding], None] | None = None
    ) -> None:
        """A `patient` audit waits for the other ranks as long as any call does. `tell` replaces the warnings."""
        self._view, self._every, self._patient = view, every, patient
        self._tell = tell or (lambda finding: self._warn(f"the audit found {finding}"))
        self._verdict, self._witness = Verdict(), Witness(view)
        self._checksum, self._movement = Checksum(self._verdict), Movement(self._verdict)
        self._clock: Clock | None = None
        self._due = 0
        self._entries: Sequence[Entry] = ()
        self._previous: tuple[int, torch.Tensor] | None = None
        """By the clock, the last step that was judged, and the sketch of its gradient."""
        self._is_on, self._has_failed = True, False
        self.steps = 0
        """How many steps were audited and applied. One that overflows or is skipped does not count."""
        callbacks, witness = view.tap.callbacks, self._witness
        super().__init__(
            (callbacks.settled, functools.partial(self._if_on, witness.settled)),
            (callbacks.announced, functools.partial(self._if_on, witness.announced)),
            (callbacks.released, functools.partial(self._if_on, witness.released)),
            (callbacks.concluded, self._step_ended),
            (callbacks.unbound, self._start_again),
        )
        view.tap.record(self, sketches=True)

    @property
    def findings(self) -> list[Finding]:
        """Each has a `kind`, a `message`, the `parameters` that it concerns and its `step`. All ranks have them."""
        return self._verdict.findings

    @property
    def unchecked(self) -> dict[str, str]:
        """What the audit has had to leave out so far, and why."""
        unknown = {} if self._movement.has_compared else {"whether the weights move": "that takes two applied steps"}
        return self._verdict.left_out | unknown

    @property
    def has_doubts(self) -> bool:
        """Whether the last step gave a suspicion that only the next can settle."""
        return self._verdict.wants_next_step

    def remove(self) -> None:
        """End the audit. Its findings stay."""
        super().remove()
        self._witness.begin()
        self._view.tap.record(self)

    def __repr__(self) -> str:
        return f"<Audit: {plural(len(self.findings), 'finding')} in {plural(self.steps, 'step')}>"

    def _if_on(self, observe: Callable[[], None]) -> None:
        if self._is_on:
            observe()

    def _start_again(self) -> None:
        """A trainer builds a new engine for each run."""
        self._witness.begin()
        self._is_on, self._previous = True, None
        self._view.tap.record(self, sketches=True)

    def _step_ended(self) -> None:
        tap, verdict, known = self._view.tap, self._verdict, len(self.findings)
        if (clock := tap.binding.clock) is not self._clock:
            self._clock, self._due = clock, 0
        if self._is_on:
            verdict.begin(tap.step - 1)
            try:
                with torch.no_grad():
                    self._audit(self._witness.evidence)
                self._due = clock.steps + (0 if verdict.wants_next_step else self._every - 1)
            except Exception as error:  # The next step is tried, until the ranks meet again.
                self._tell_of_failure(error)
        self._witness.begin()
        self._is_on = clock.steps >= self._due
        tap.record(self, sketches=self._is_on)
        for finding in self.findings[known:]:
            tap.remarks.append(Audited(finding.kind, finding.message, tuple(finding.parameters)))
            self._tell(finding)

    def _audit(self, seen: Evidence) -> None:
        """Collective."""
        view, tap, binding = self._view, self._view.tap, self._view.tap.binding
        engine = binding.engine
        with tap.call(f"audit(every={self._every})", optional=not self._patient) as call:
            entries = view.entries_in(binding.catalog)
            if seen.entries and [entry.name for entry in seen.entries] != [entry.name for entry in entries]:
                seen = Evidence(obstacle="the trainable parameters changed during the step")
            call.require_same([entry.index for entry in entries])
            is_unapplied = seen.is_skipped or tap.lifecycle.phase is Phase.CLOSING
            own = Sheet.of(seen, entries, binding.ranks, engine.data_axes, None if is_unapplied else engine.clipping())
            flags = call.share(
                _AnyRank(
                    *(seen.released is None, seen.terms is None or seen.settled is None, seen.weights is None),
                    *(seen.is_edited, seen.is_probing, seen.is_reachable, is_unapplied),
                    *(bool(seen.unreduced), bool(seen.unconsumed), bool(engine.lossy_reduction())),
                    bool(seen.announced and seen.announced.scale >= seen.loss_scale > 1),
                )
            )
            # Pipelines and experts may give the ranks different counts, and all must judge by the same.
            counts = [len(seen.windows), seen.windows.count(seen.windows[-1]) if seen.windows else 0]
            counts += [seen.terms.sketches.shape[1] if seen.terms else 0, joint_size(engine.data_axes)]
        backwards, kept, micro_batches, data_size = binding.ranks.max(torch.tensor(counts, device="cpu")).tolist()
        own.by_data_rank = torch.nn.functional.pad(own.by_data_rank, (0, 0, 0, data_size - len(own.by_data_rank)))
        sheet = own.summed(binding.ranks)
        if entries != self._entries:
            self._entries, self._previous = entries, None
            self._movement.forget()
        if entries:
            self._judge(seen, sheet, _AnyRank(*flags.resolve()), backwards, kept, micro_batches)

    def _judge(self, seen: Evidence, sheet: Sheet, facts: _AnyRank, backwards: int, kept: int, count: int) -> None:
        """Of the step's `backwards`, the last `kept` made the gradient, in `count` micro-batches."""
        verdict, entries, steps = self._verdict, self._entries, self._view.tap.binding.clock.steps
        previous, self._previous = self._previous, None
        if facts.is_hidden:
            verdict.leave_out("everything", seen.obstacle or "no backward came before the step on some rank")
            return
        has_one_scale = ranks.judge_loss_scales(verdict, sheet)
        if not (sheet.settled.isfinite().all() and sheet.released.isfinite().all() and sheet.expected.isfinite().all()):
            verdict.leave_out("the gradient", "it is not finite")
            verdict.wants_next_step = True
            return
        self._previous = steps, sheet.released
        self.steps += not seen.is_skipped
        counts = {"the number of data-parallel ranks": len(sheet.by_data_rank), "the number of micro-batches": count}
        counts |= {"the number of ranks": len(sheet.by_rank)} if len(sheet.by_rank) != len(sheet.by_data_rank) else {}
        named = {**counts, "the loss scale": float(sheet.by_rank[0, 0])}

        self._judge_losses(seen, sheet, facts, backwards, kept)
        if reason := self._why_no_checksum(seen, facts, has_one_scale):
            verdict.leave_out(THE_SUM, reason)
        else:
            if unseen := names_where(entries, sheet.unseen > 0):
                reasons = seen.terms.unseen.values() if seen.terms else ()
                verdict.leave_out(f"{THE_SUM} to {listed(unseen)}", next(iter(reasons), _ELSEWHERE))
            fetch = functools.partial(self._terms_of_all_ranks, seen)
            lossy = (self._view.tap.engine.lossy_reduction() or "the reduction") * facts.is_lossy
            context = Context(
                named, count * len(sheet.by_data_rank), facts.is_reachable, facts.is_probing, lossy, fetch
            )
            last = previous[1] if previous and previous[0] == steps - 1 else None
            self._checksum.judge(sheet, entries, last, context)
        if not facts.lacks_terms:
            ranks.judge_duplicates(verdict, sheet)
        if has_one_scale and not seen.is_skipped:
            ranks.judge_gradients(verdict, sheet, entries, seen.unreduced)
            if not facts.is_unreduced:
                clipping.judge_factors(verdict, sheet, entries)
            if facts.is_scaled:
                clipping.judge_scaled_clipping(verdict, sheet)
            if self._view.selection is None:
                clipping.judge_norm(verdict, sheet, entries, named)
        if facts.lacks_weights:
            verdict.leave_out("the weights", "they cannot be read under this engine")
        else:
            ranks.judge_weights(verdict, sheet, entries)
            if not facts.is_unapplied:
                self._movement.judge(sheet, entries)

    def _judge_losses(self, seen: Evidence, sheet: Sheet, facts: _AnyRank, backwards: int, kept: int) -> None:
        """Whole backwards that never reach the step. A script that builds the gradient by hand clears it on purpose."""
        verdict, factors = self._verdict, sheet.by_rank[:, 1]
        if facts.is_unconsumed:
            verdict.find("unconsumed", Finding("batches", seen.unconsumed or "the step misses some of the gradient."))
        elif (factors == 0).any() and not sheet.released.any() and not seen.is_skipped:
            message = (
                "the gradient is cleared between backward and the step. The step gets nothing, so the model never "
                "learns. Call zero_grad() after the step, or before the first backward."
            )
            verdict.suspect("cleared before the step", Finding("batches", message))
            verdict.suspect("nothing steps", Finding("zero", f"no parameter is stepped on its gradient: {message}"))
        elif kept < backwards and not facts.is_probing and not facts.is_edited and (factors > 0).any():
            measured = f"the gradient was cleared between backwards, so only the last {kept} of {backwards} count"
            verdict.suspect("cleared", Finding("batches", f"{measured}{'s' * (kept == 1)}. {CLEARED_IN_THE_LOOP}"))

    def _why_no_checksum(self, seen: Evidence, facts: _AnyRank, has_one_scale: bool) -> str:
        if facts.lacks_terms:
            return seen.obstacle or "the gradient did not come from backwards that the audit saw"
        if facts.is_edited:
            return "the gradient was edited between micro-batches"
        if facts.is_unconsumed:
            return "some of the gradient is left behind at each step"
        return "" if has_one_scale else "the loss scales differ"

    def _terms_of_all_ranks(self, seen: Evidence, weights: torch.Tensor) -> torch.Tensor:
        tap = self._view.tap
        with tap.call("audit(), looking for the cause", optional=not self._patient):
            assert seen.terms is not None
            own = bucketed(seen.terms.sketches, [entry.name for entry in self._entries], weights)
        return of_all_ranks(tap.binding.ranks, own, seen.terms.data_axes)

    def _tell_of_failure(self, error: Exception) -> None:
        reason = f"{type(error).__name__}: {error}"
        self._verdict.leave_out("everything", reason)
        if not self._has_failed:
            self._has_failed = True
            self._warn(
                f"step {self._verdict.step} could not be audited ({reason}) Training goes on, and later steps are "
                "tried again."
            )

    def _warn(self, message: str) -> None:
        if self._view.tap.binding.ranks.rank == 0:
            warn(message)
