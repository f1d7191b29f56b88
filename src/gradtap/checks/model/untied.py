"""`untied`: weights that are meant to be one tensor are two."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from torch import nn

from gradtap.checks.model.base import ModelCheck, TracedStep
from gradtap.findings.finding import Finding
from gradtap.layout.catalog import Slot
from gradtap.text import listed
from gradtap.trace.events import is_plain

_TIE_AGAIN = (
    "Each gets only its part of the gradient, and they drift apart. Tie them again after to_empty(), a load with "
    "assign=True or a resize, and before the optimizer is built."
)


class Untied(ModelCheck):
    subject = "tied weights"

    def judge(self, step: TracedStep) -> None:
        slots = step.tap.engine.slots
        weights = {site.module: slot for slot in slots for site in slot.sites if site.attribute == "weight"}
        for module in (module for root in step.tap.engine.all_modules for module in root.modules()):
            for setting, first, second in _meant_to_be_tied(module, weights):
                if first.parameter.requires_grad or second.parameter.requires_grad:
                    cause = f"the config says {setting}, and {first.names[0]} and {second.names[0]} are two tensors"
                    self._find([first, second], cause, _TIE_AGAIN)
        by_memory = defaultdict(list)
        for slot in slots:
            if slot.is_steady and is_plain(weight := slot.parameter) and weight.requires_grad and weight.numel():
                by_memory[weight.device, weight.data_ptr()].append(slot)
        for sharing in (some for some in by_memory.values() if len(some) > 1):
            cause = f"{listed([slot.names[0] for slot in sharing])} are separate parameters in the same memory"
            mend = "Each is stepped on its own part of the gradient. Assign the parameter itself, and not its .data."
            self._find(sharing, cause, mend)

    def _find(self, slots: list[Slot], cause: str, mend: str) -> None:
        names = [slot.names[0] for slot in slots]
        self.verdict.find(
            f"untied {names}", Finding("untied", f"{cause}. {mend}", names, module=names[-1].rpartition(".")[0])
        )


def _meant_to_be_tied(module: nn.Module, weights: Mapping[nn.Module, Slot]) -> Iterator[tuple[str, Slot, Slot]]:
    """Transformers' models name their embeddings. In any other, the shapes must leave no doubt."""
    config = vars(module).get("config")
    settings = config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
    ties = (
        key for key, value in settings.items() if value is True and {"tie", "tied", "tying"} & set(str(key).split("_"))
    )
    if (setting := next((key for key in ties if "embed" in key or "weight" in key), None)) is None:
        return
    if hasattr(module, "get_output_embeddings"):
        head = module.get_output_embeddings() if getattr(module, "_tied_weights_keys", True) else None  # type: ignore[operator]
        ends = [[module.get_input_embeddings()], [head]] if head else [[], []]  # type: ignore[operator]
    else:
        ends = [[one for one in module.modules() if isinstance(one, kind)] for kind in (nn.Embedding, nn.Linear)]
    embeddings, heads = ([weights[one] for end in some for one in end.modules() if one in weights] for some in ends)
    pairs = [(a, b) for a in embeddings for b in heads if a.placement.shape == b.placement.shape]
    is_known = hasattr(module, "get_output_embeddings") or len(pairs) == 1
    trained = [pair for pair in pairs if pair[0].parameter.requires_grad == pair[1].parameter.requires_grad is True]
    if is_known and pairs and not any(a is b for a, b in trained or pairs):
        yield setting, *(trained or pairs)[0]
