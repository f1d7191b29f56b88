"""Notes: modules whose mode does not fit whether they are trained."""

from __future__ import annotations

from torch import nn

from gradtap.checks.model.base import ModelCheck, Trace, TracedStep
from gradtap.findings.finding import Finding
from gradtap.internals import BatchNorm, Dropout
from gradtap.layout.catalog import Slot
from gradtap.places import Place
from gradtap.text import listed
from gradtap.trace.events import ModuleCall

_BATCH_NORM, _DROPOUT = BatchNorm.base(nn.modules.batchnorm), Dropout.base(nn.modules.dropout)


class Modes(ModelCheck):
    subject = "training modes"

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._tracking: dict[nn.Module, Place] = {}
        self._idle: dict[str, Place] = {}
        self._has_trained = False

    def module_begins(self, call: ModuleCall) -> None:
        module = call.module
        if isinstance(module, _BATCH_NORM) and module.training and module.track_running_stats:
            self._tracking.setdefault(module, call.place)
        if isinstance(module, _BATCH_NORM) or (isinstance(module, _DROPOUT) and module.p):
            self._has_trained |= module.training
            if not module.training and any(one.requires_grad for one in call.inputs):
                self._idle.setdefault(call.module_name, call.place)

    def judge(self, step: TracedStep) -> None:
        own: dict[nn.Module, Slot] = {site.module: slot for slot in step.tap.engine.slots for site in slot.sites}
        frozen = [place for one, place in self._tracking.items() if one in own and not own[one].parameter.requires_grad]
        if frozen:
            message = (
                f"{listed([place.module for place in frozen])} are frozen and in training mode, so their running "
                "statistics keep moving away from the pretrained ones. Call eval() on them after each model.train()."
            )
            self.verdict.note("frozen statistics", Finding("mode", message, **frozen[0].fields))
        if self._idle and not self._has_trained and not any(root.training for root in step.tap.engine.all_modules):
            message = (
                f"the model is trained in eval mode, so {listed(list(self._idle))} neither drop anything nor update "
                "their statistics. Call model.train() after loading it, and after each evaluation."
            )
            self.verdict.note("eval", Finding("mode", message, **next(iter(self._idle.values())).fields))
