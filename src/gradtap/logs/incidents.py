"""Something that went wrong over some steps of a log, in words. `judge` has the rules that find it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gradtap.logs.record import Largest, Origin
from gradtap.text import listed, plural, printable

Kind = Literal["nonfinite", "audit", "spike", "expert", "absent", "zero", "skipped", "overflow"]

STANDS_OUT = 3.0
"""How many times the norm of the others a contribution must have, to be blamed."""

_IDLE = {
    "absent": (
        "No gradient",
        "The loss does not depend on them: look for an unused module or a detach(), or freeze them.",
    ),
    "zero": (
        "A gradient of exactly zero",
        "Look for an unused module, a detach(), a mask, dead activations or underflow.",
    ),
}


class Source(NamedTuple):
    """The largest contribution of one of a finding's steps."""

    step: int
    largest: Largest

    @property
    def stands_out(self) -> bool:
        _, _, norm, usual = self.largest
        return math.isfinite(usual) and (not math.isfinite(norm) or norm > STANDS_OUT * usual)

    @property
    def place(self) -> str:
        return f"rank {self.largest.rank}, micro-batch {self.largest.micro_batch}"


@dataclass(eq=False)
class Incident:
    """It covers the steps from `first` to `last`, and grows while what it tells of goes on."""

    kind: Kind
    first: int
    last: int
    names: Sequence[str]
    """All parameters, rows or experts that it has touched, the most telling first."""
    detail: str = ""
    size: tuple[bool, float] = (False, 0.0)
    """Ranks spikes: whether the total norm has it, and how far it stands out."""
    times: float = math.nan
    """How many times its median a spike's norm or loss is."""
    where: str = ""
    """The rows of a spike, in words."""
    peak: int | None = None
    """The step at which a spike was highest."""
    source: Source | None = None
    origin: Origin | None = None
    began_in: int = 0
    """In how many of `names` a NaN began."""
    spread_until: int | None = None
    """The last step at which a NaN reached another parameter."""
    ended: dict[str, int] = field(default_factory=dict)
    """For those of `names` that have had a gradient since, the last step without one."""
    experts: Mapping[str, int] = field(default_factory=dict)
    """For each parameter with a dead expert, how many experts it holds."""
    audit_kind: str = ""
    count: int = 1
    """How many steps were skipped, or how often the audit found this."""
    discarded: int = 0
    """How many gradients it is of, if no step has taken them."""

    @property
    def when(self) -> str:
        return f"step {self.first}" if self.first == self.last else f"steps {self.first} to {self.last}"

    def include(self, names: Iterable[str]) -> None:
        self.names = list(dict.fromkeys([*self.names, *names]))

    def __str__(self) -> str:
        return " ".join(filter(None, self._sentences()))

    def _sentences(self) -> list[str]:
        back = f"{len(self.ended)} of them later had one again, or were frozen." if self.ended else ""
        if self.kind == "spike":
            source = self._own_words() or self._source_of_spike()
            return [f"Spike at {self.when}: {self.detail}", source, self.where]
        if self.kind in ("nonfinite", "overflow"):
            what = "Real NaN or infinity" if self.kind == "nonfinite" else "Routine fp16 overflow"
            source = self._own_words() or self._source_of_nan()
            return [f"{what} at {self.when}, {self.extent}.", source, self.detail]
        if self.kind == "expert":
            what = f"Dead expert{'s' * (len(self.names) > 1)} at {self.when}"
            advice = "The router seems to send them no tokens: look at its load-balancing loss and its logits."
            return [f"{what}, with no gradient: {self._dead_experts()}.", back, advice]
        if self.kind == "skipped":
            steps = self.when if self.count == 1 else f"{plural(self.count, 'step')}, from {self.first} to {self.last}"
            return [f"Skipped {steps}: {printable(self.detail).rstrip('.')}."]
        if self.kind == "audit":
            often = f", {self.count:,} times" if self.count > 1 else ""
            return [f"Audit ({printable(self.audit_kind)}) at {self.when}{often}: {printable(self.detail)}"]
        (what, advice), count = _IDLE[self.kind], plural(len(self.names), "parameter")
        return [f"{what} at {self.when}, for {count} with requires_grad=True: {listed(self.names)}.", back, advice]

    def _own_words(self) -> str:
        """The contributions say more than an origin that has only the rank."""
        origin = self.origin
        return in_words(origin) if origin and (origin.direction or origin.inputs or not self.source) else ""

    @property
    def extent(self) -> str:
        if not self.names:
            return f"in {plural(self.discarded, 'gradient')} that no step took" if self.discarded else "in the loss"
        count, origin = plural(len(self.names), "parameter"), listed(self.names[: self.began_in])
        if self.spread_until is None:
            return f"in {count}; in backward order: {origin}"
        return (
            f"in {count} by step {self.spread_until}. It began in {self.began_in} of them; in backward order: {origin}"
        )

    def _source_of_spike(self) -> str:
        if (source := self.source) is None:
            return ""
        _, _, norm, usual = source.largest
        at = "" if self.first == self.last else f" at step {source.step}"
        if source.stands_out:
            excess = f"{many(norm / usual)} times the norm of the others" if usual else "the others at zero"
            return f"It came from {source.place}{at}, with {excess}."
        if math.isnan(usual):
            return f"It came from {source.place}{at}, the step's only contribution."
        if not self.size[0]:
            return ""  # A spike that the total norm hides is hidden in a contribution's norm too.
        excess = f", with {norm / usual:.1f} times the norm of the others" if usual else ""
        return f"No one micro-batch stands out{at}: the largest was {source.place}{excess}."

    def _source_of_nan(self) -> str:
        if (source := self.source) is None:
            return ""
        if source.stands_out and not math.isfinite(source.largest.norm):
            return f"It came first from {source.place}."
        if not math.isfinite(source.largest.norm):
            return f"No contribution was finite, from the first ({source.place}) on."
        return (
            f"Every contribution was finite, so it arose in their sum or in an edit. The largest ({source.place}) had "
            f"a norm of {source.largest.norm:.3g}."
        )

    def _dead_experts(self) -> str:
        """The parameters of one layer lose the same experts, and are named together."""
        numbers, owners = defaultdict(list), defaultdict(list)
        for owner, number in filter(None, map(split_expert, self.names)):
            numbers[owner].append(number)
        for owner, some in numbers.items():
            owners[tuple(some), self.experts[owner]].append(owner)
        parts = [
            f"{len(some)} of {count} (number{'s' * (len(some) > 1)} {listed(some, 8)}) in {listed(names, 3)}"
            for (some, count), names in owners.items()
        ]
        rest = sum(map(len, list(owners.values())[3:]))
        return "; ".join(parts[:3]) + (f"; and others in {plural(rest, 'more parameter')}" if rest else "")


def without_step(step: int, count: int) -> Incident:
    detail = "The script has left the step out, or has ended. To get its figures, call the step under guard."
    return Incident("nonfinite", step, step, (), detail, discarded=count)


def many(times: float) -> str:
    return f"{times:,.0f}" if times < 1e9 else f"{times:.2g}"


def in_words(origin: Origin) -> str:
    if origin.weight:
        state = f", or the optimizer's {printable(origin.state)} for it," * bool(origin.state)
        return f"The weight {printable(origin.weight)}{state} was not finite before this step."
    within = f"the {printable(origin.direction)} pass" if origin.direction else ""
    within += f"{' of ' * bool(within)}{printable(origin.module)}" * bool(origin.module)
    saved = f" Its inputs are in {printable(origin.inputs)}." * bool(origin.inputs)
    found = ", ".join(filter(None, [within, *origin.places]))
    return f"It began in {found}.{saved}" if found else ""


def split_expert(name: str) -> tuple[str, int] | None:
    """`moe.up[3]` as the parameter and the number, or None if the name has no such form."""
    owner, _, number = name.rpartition("[")
    return (owner, int(number[:-1])) if owner and number.endswith("]") and number[:-1].isdecimal() else None
