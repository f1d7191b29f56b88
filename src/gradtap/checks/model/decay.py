"""A note: a group is spared weight decay, and the gains of the norms are not in it."""

from __future__ import annotations

from gradtap.checks.model.base import ModelCheck, TracedStep
from gradtap.findings.finding import Finding
from gradtap.layout.catalog import Slot, group_label
from gradtap.text import listed


class Decay(ModelCheck):
    subject = "weight decay"

    def judge(self, step: TracedStep) -> None:
        groups = [group for optimizer in step.tap.engine.torch_optimizers() for group in optimizer.param_groups]
        decays = {group_label(at, group): float(group.get("weight_decay") or 0) for at, group in enumerate(groups)}
        slots = [slot for slot in step.tap.engine.slots if slot.group in decays and slot.parameter.requires_grad]
        # One group with a decay is the optimizer's default, and says nothing of what the script means.
        spares_vectors = any(len(slot.placement.shape) == 1 and not decays[slot.group or ""] for slot in slots)
        is_empty = any(not group["params"] and not group.get("weight_decay") for group in groups)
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
