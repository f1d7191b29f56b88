"""`cut`: a parameter moves the loss and gets no gradient, a term of the loss carries none, or all of it is zero."""

from __future__ import annotations

import math
from collections import Counter, defaultdict

import torch

from gradtap.checks.base import AuditedStep
from gradtap.checks.model.base import ModelCheck, Trace, TracedStep
from gradtap.findings.finding import Finding
from gradtap.findings.verdict import Verdict
from gradtap.layout.catalog import Slot
from gradtap.layout.names import common_module
from gradtap.places import Place
from gradtap.step.tap import Tap
from gradtap.text import listed
from gradtap.trace.events import Graph, Operation, is_plain
from gradtap.trace.flow import Cut

NO_LABELS = "no labels"

_ONE_CLASS = (
    "The cross-entropy {} is over one class, whose probability is always 1. Give the model two outputs, or use "
    "binary_cross_entropy_with_logits."
)
_TARGET = "If they are a teacher, whose results are only targets, freeze them with requires_grad_(False)."
_NO_ARRIVAL = (
    "Backward never reaches them. Look for a custom backward that returns None, or for a forward under no_grad inside "
    "the same autocast block, which caches the weights without a graph."
)


class CutGradient(ModelCheck):
    priority, subject = 10, "whether a gradient is cut off"

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._moving: dict[Slot, Cut | None] = {}
        self._connected: set[Slot] = set()
        self._feeding: set[Slot] = set()
        self._arrived: set[Slot] = set()
        self._learning: set[Slot] = set()
        self._weights: dict[Slot, torch.Tensor] = {}
        self._set_by_hand: set[Slot] = set()
        """Those whose weights change without a gradient, as a teacher's do, and not just by decay."""
        self._steps: Counter[Slot] = Counter()
        self._exits: dict[Slot, Place] = {}
        self._cancelled: set[Slot] = set()
        """Biases that a derivative inside the forward may have removed."""
        self._labelled: list[tuple[bool, Place]] = []
        """For each cross-entropy of this forward, whether it has a label."""
        self._unlabelled: tuple[Place, int, bool] | None = None
        self._cause, self._has_loss = "", False

    def after(self, operation: Operation) -> None:
        if operation.name not in ("cross_entropy", "nll_loss") or not operation.outputs[0].requires_grad:
            return
        scores, targets = operation.argument(0, "input"), operation.argument(1, "target")
        if scores.shape[min(1, scores.dim() - 1)] == 1:
            self._cause = _ONE_CLASS.format(operation.place)
        if is_plain(targets) and not targets.is_floating_point():
            has_label = bool((targets != operation.argument(4, "ignore_index", -100)).any())
            self._labelled.append((has_label, operation.place))

    def backward_begins(self, graph: Graph) -> None:
        self._has_loss |= self.tracer.has_seen_forward and any(root.numel() == 1 for root in graph.roots)
        labelled, self._labelled = self._labelled, []
        if labelled and not any(has_label for has_label, _ in labelled):
            is_nan = any(root.numel() == 1 and math.isnan(root.detach()) for root in graph.roots)
            self._unlabelled = self._unlabelled or (labelled[0][1], self.tracer.micro_batch, is_nan)

    def step_begins(self, tap: Tap) -> None:
        self._arrived.update(tap.engine.backward.arrivals.keys() - tap.engine.backward.withheld.keys())

    def judge(self, step: TracedStep) -> None:
        flow, audited = self.trace.flow, step.audited
        if flow.error:
            self.failed(flow.error)
            return
        for slot in (slot for tap in self.tracer.names.taps for slot in tap.engine.slots if flow.moves_loss(slot)):
            if flow.is_connected(slot):
                self._connected.add(slot)
            self._feeding.update([slot] * (not flow.is_target(slot)))
            self._moving[slot] = self._moving.get(slot) or (None if slot in self._connected else flow.cut_of(slot))
            if flow.is_differentiated(slot) and len(slot.placement.shape) < 2:
                self._cancelled.add(slot)
        for slot in (slot for tap in self.tracer.names.taps for slot in tap.engine.slots):
            if not flow.moves_loss(slot) and (place := flow.exit_of(slot)):
                self._exits.setdefault(slot, place)
        self._judge_labels(step, audited is not None and self._is_all_zero(audited))
        self._judge_terms()
        if audited and audited.is_finite and not audited.own.is_skipped:
            self._count(audited)
        elif not audited and not self._connected:  # A loss that was given requires_grad anew reaches nothing.
            self._steps.update(slot for slot in step.tap.engine.slots if slot.group and slot in self._moving)
        self._judge_gradient(audited, self.verdict, is_last=False)

    def conclude(self, step: TracedStep, verdict: Verdict) -> None:
        if not step.is_last and max(self._steps.values(), default=0) < 2:  # A teacher shows only once it has moved.
            verdict.unchecked[self.subject] = "that takes two applied steps"
        elif not self.trace.flow.error:
            self._judge_gradient(step.audited, verdict, is_last=True)

    def _judge_gradient(self, audited: AuditedStep | None, verdict: Verdict, *, is_last: bool) -> None:
        if audited is None or not self._is_all_zero(audited):
            self._judge_parameters(verdict, is_last)
        elif not self.verdict.has(NO_LABELS):
            self._judge_whole(audited, verdict, is_last)

    @staticmethod
    def _is_all_zero(audited: AuditedStep) -> bool:
        """Where backward has computed something, it is for the audit to say what became of it."""
        summary, facts = audited.summary, audited.any_rank
        is_known = not (facts.lacks_terms or summary.unseen.any())
        return is_known and not (summary.term_squares.any() or summary.settled.any() or summary.released.any())

    def _count(self, audited: AuditedStep) -> None:
        summary = audited.summary
        has_gradient = torch.cat([summary.settled, summary.released, summary.expected], 1).any(1).tolist()
        each = zip(audited.entries, has_gradient, summary.weights, summary.weight_precisions, strict=True)
        for entry, learns, weights, precision in each:
            if entry.slot and entry.group is not None:
                self._steps[entry.slot] += 1
                self._learning.update([entry.slot] * learns)
                first = self._weights.setdefault(entry.slot, weights)
                turned = weights - first * (weights @ first / (first @ first)).nan_to_num()
                self._set_by_hand.update([entry.slot] * bool(turned.norm() > 2 * precision * weights.norm()))
        self.tracer.not_learning = self._steps.keys() - self._learning

    def _judge_labels(self, step: TracedStep, is_zero: bool) -> None:
        unlabelled, self._unlabelled = self._unlabelled, None
        if unlabelled and (is_zero or unlabelled[2]):
            place, micro_batch, is_nan = unlabelled
            message = (
                f"all labels of micro-batch {micro_batch} on rank {step.rank} are the ignore_index, for the "
                f"cross-entropy {place}. It gives no gradient{', and a loss of NaN' * is_nan}. Look for truncation "
                "that cuts the answer off, or for a collator that masks everything."
            )
            finding = Finding("cut", message, **place.fields, rank=step.rank, micro_batch=micro_batch)
            self.verdict.find(NO_LABELS, finding)

    def _judge_whole(self, audited: AuditedStep, verdict: Verdict, is_last: bool) -> None:
        """A hinge that is satisfied, or equal rewards, may make one step's gradient zero."""
        slots = [entry.slot for entry in audited.entries if entry.slot]
        if self._learning.isdisjoint(slots) and (is_last or self._cause):
            cause = self._cause or "Look for a loss that is multiplied by zero or masked whole, or for weights of zero."
            if self._learning and not self._cause:
                names = [slot.names[0] for slot in slots]
                message = (
                    f"the gradient of {listed(names)} is exactly zero at every step, while another model learns. If "
                    "their loss begins later, as a discriminator's may, check that with --from."
                )
                verdict.note("all zero", Finding("cut", message, names))
            else:
                message = f"the whole gradient is exactly zero at every step. {cause}"
                verdict.find("all zero", Finding("cut", message))

    def _judge_terms(self) -> None:
        for term, cut in self.trace.flow.dead_terms():
            if term.value or not cut.parameters:
                message = (
                    f"a term of {term.value:.4g} is added to the loss {term.place}, and carries no gradient: "
                    f"{_how(cut)}. It is reported, and never trained on. Add the tensor that has the graph."
                )
                self.verdict.find(f"term {cut.place.location}", Finding("cut", message, **cut.place.fields))

    def _judge_parameters(self, verdict: Verdict, is_last: bool) -> None:
        by_mend: defaultdict[str, dict[str, Cut | None]] = defaultdict(dict)
        by_hand = self._set_by_hand - self._learning
        teacher = common_module([slot.names[0] for slot in by_hand])  # Some of its weights may change too little.
        for slot, cut in self._moving.items():
            if slot in self._learning or self._steps[slot] < 2 - is_last:
                continue
            if cut and (not is_last or slot in by_hand or (teacher and slot.names[0].startswith(f"{teacher}."))):
                continue
            if slot in self._connected and slot not in self._arrived and slot not in self._cancelled:
                by_mend[_NO_ARRIVAL][slot.names[0]] = None
            # Some routers have a bias that only steers their choice, and that is set by hand.
            elif slot not in self._connected and cut and not (cut.is_discrete and len(slot.placement.shape) < 2):
                is_target = cut.has_no_graph and slot not in self._feeding
                by_mend[_TARGET if is_target else _mend(cut)][slot.names[0]] = cut
        for mend, cuts in by_mend.items():
            names, cut = list(cuts), next(iter(cuts.values()))
            how, place = (f": {_how(cut)}", cut.place) if cut else ("", Place(common_module(names)))
            message = f"the loss depends on {listed(names)}, and they get no gradient{how}. They never learn. {mend}"
            (verdict.note if mend == _TARGET else verdict.find)(mend, Finding("cut", message, names, **place.fields))
        if is_last and not by_mend:
            self._pass_or_leave_out(verdict, by_hand)

    def _pass_or_leave_out(self, verdict: Verdict, by_hand: set[Slot]) -> None:
        idle = self._steps.keys() - self._learning - by_hand - self._moving.keys()
        if exits := {slot.names[0]: place for slot, place in self._exits.items() if slot in idle}:
            place = next(iter(exits.values()))
            message = (
                f"there is no gradient for {listed(list(exits))}, and what they compute leaves torch {place}. If it "
                "comes back into the loss, they never learn. Keep it in tensors."
            )
            verdict.note("leaves torch", Finding("cut", message, list(exits), **place.fields))
        elif places := self.trace.flow.unknown_numbers:
            why = f"a number {min(places)} may come from item(), and was used in one step only"
            verdict.unchecked[self.subject] = why
        elif self._connected:
            verdict.passes("what moves the loss gets a gradient")
        elif self._has_loss and not self._moving:
            verdict.unchecked[self.subject] = "the loss cannot be followed back, as through TorchScript or torch.func"
        elif self._moving:
            verdict.unchecked[self.subject] = "the gradient comes from another forward, as with gradient caching"


def _how(cut: Cut) -> str:
    if not cut.parameters:
        return f"{cut.operation} {cut.place} is given nothing that is trained"
    if cut.has_no_graph:
        return f"{cut.operation} {cut.place} runs without a graph"
    return f"{cut.operation} {cut.place} {'makes a discrete choice' if cut.is_discrete else 'passes none on'}"


def _mend(cut: Cut) -> str:
    if cut.has_no_graph:
        return (
            "That is so under no_grad, and under reentrant checkpointing of a block whose input needs no gradient: "
            "pass use_reentrant=False. If it is meant, freeze them with requires_grad_(False)."
        )
    return "Give them a differentiable path to the loss, or freeze them with requires_grad_(False)."
