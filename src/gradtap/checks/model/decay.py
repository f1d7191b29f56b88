"""A note: a group is spared weight decay, and the gains of the norms are not in it."""

from __future__ import annotations

from gradtap.checks.model.base import ModelCheck, TracedStep
from gradtap.engines.groups import settings_by_group
from gradtap.findings.finding import Finding
from gradtap.layout.catalog import Slot
from gradtap.text import listed


class Decay(ModelCheck):
    subject = "weight decay"

    def judge(self, step: TracedStep) -> None:
        decays = {label: group.get("weight_decay") for label, group in settings_by_group(step.tap.engine).items()}
        slots = [slot for slot in step.tap.engine.slots if slot.group in decays and slot.parameter.requires_grad]
        # One group with a decay is the optimizer's default, and says nothing of what the script means.
        spares_vectors = any(len(slot.placement.shape) == 1 and not decays[slot.group or ""] for slot in slots)
        is_empty = any(not decays[label] for label in decays.keys() - {slot.group for slot in slots})
        names = [slot.names[0] for slot in slots if decays[slot.group or ""] and _is_gain(slot)]
        if names and (spares_vectors or is_empty):
            message = (
                f"the optimizer has a group without weight decay, and yet decays the gains of the norms: "
                f"{listed(names)}. If a list of names chooses the group, this model spells them otherwise. Choose by "
                "the number of dimensions."
            )
            self.verdict.note("decay", Finding("decay", message, names))


def _is_gain(slot: Slot) -> bool:
    is_in_norm = any("Norm" in type(site.module).__name__ and site.attribute != "bias" for site in slot.sites)
    return is_in_norm and len(slot.placement.shape) == 1
