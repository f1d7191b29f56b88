"""`leak` and `labels`: what a next-token prediction depends on.

In a probe, the script's own backward is given no gradient from the loss, and one at the scores of a few predictions.
Where that arrives in the embeddings is what those predictions have seen. If no call shows the targets beside their
scores, they are read from the gradient that the head gets.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from gradtap.api.attach import world
from gradtap.checks.model.base import ModelCheck, Trace, TracedStep
from gradtap.findings.finding import Finding
from gradtap.findings.verdict import Verdict
from gradtap.layout.batches import tensors_in
from gradtap.places import Place
from gradtap.text import plural
from gradtap.trace import tokens
from gradtap.trace.events import Graph, ModuleCall, Operation
from gradtap.trace.token_probe import DOCUMENT, LATER, SAMPLE, Probe
from gradtap.trace.tokens import Embedded, Head, Prediction, Scored

_ATTENTION = ("scaled_dot_product_attention", "flex_attention", "multi_head_attention_forward")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_MIXING = (*_ATTENTION, *_RECURRENT, "softmax", "conv1d", "batch_norm")

_WARM_UP = " If these steps only warm kernels up, check later ones with --from."
_MENDS = {
    LATER: "Look at the causal mask, at is_causal, and at anything that pools or normalises over the sequence.",
    DOCUMENT: "Give attention a mask by document. With Transformers, pass position_ids and no attention_mask.",
    SAMPLE: "Look for batch_first, for a view in place of a transpose, and for statistics over the batch.",
}


@dataclass
class _Block:
    """One of the model's numbered modules."""

    name: str
    place: Place
    """That of its attention, if it has one."""
    given: GradientEdge
    shape: torch.Size
    mixes: bool = False

    def is_around(self, operation: Operation) -> bool:
        return not self.mixes and f"{operation.module_name}.".startswith(f"{self.name}.")


@dataclass
class _Forward:
    embedded: list[Embedded] = field(default_factory=list)
    scored: list[Scored] = field(default_factory=list)
    head: Head | None = None
    """The last product, if it is one."""
    heads: int = 0
    has_labels: bool = False
    """Whether integers were seen to become targets. A teacher's favourite may well be the token that it is given."""
    has_fft: bool = False
    named: dict[str, torch.Tensor] = field(default_factory=dict)
    blocks: list[_Block] = field(default_factory=list)
    mixing: Place | None = None
    initial_states: list[Any] = field(default_factory=list)
    """The nodes that have made those of the recurrences."""


class NextToken(ModelCheck):
    priority, subject = 90, "what a next-token prediction sees"  # Its probe spoils the gradient, so it comes last.

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._probe: Probe | None = None
        self.ends_with = 0
        self._has_latent = False
        """Whether there is a sign of a code for the whole text: normal noise, or a recurrence that begins from one."""
        self._obstacle = ""
        """Why a next-token loss would go unrecognised."""
        self._has_head = self._has_told = False
        """Whether tokens were scored, and whether their targets could be held against the ids."""
        self._forward = _Forward()

    def module_begins(self, call: ModuleCall) -> None:
        if not self.is_probing or not self.tracer.is_in_forward:
            return
        forward = self._forward
        if call.depth < 4 and any(not one.is_floating_point() for one in call.inputs):
            arguments = dict(zip(inspect.signature(call.module.forward).parameters, call.args, strict=False))
            forward.named = tokens.named_integers(arguments | call.kwargs) | forward.named
        given, name = next(iter(call.inputs), None), call.module_name
        is_inner = any(name.startswith(f"{block.name}.") for block in forward.blocks[-1:])
        if name.rpartition(".")[2].isdigit() and not is_inner and given is not None and given.grad_fn:
            forward.blocks.append(_Block(name, call.place, get_gradient_edge(given), given.shape))

    def after(self, operation: Operation) -> None:
        if not self.tracer.is_in_forward or (self.wants_probe and not self.is_probing):
            return
        forward = self._forward
        if operation.name == "embedding":
            self._note_obstacle(operation)
        if operation.name == "embedding" and tokens.is_whole(operation.result) and torch.is_grad_enabled():
            if self.is_probing and not operation.result.requires_grad:
                operation.result = operation.result + operation.result.new_zeros((), requires_grad=True)
            forward.embedded += tokens.embedded(operation, self.tracer.batch_size)
        elif forward.embedded:
            forward.scored += tokens.scored(operation)
            if operation.name in ("linear", "matmul") and torch.is_grad_enabled():
                forward.head = tokens.head(operation, forward.embedded)
                forward.heads += forward.head is not None
            forward.has_labels |= bool(forward.scored)
            if operation.name in ("scatter", "one_hot"):
                classes = operation.result.shape[-1:].numel()
                forward.has_labels |= any(one.vocabulary == classes > 1 for one in forward.embedded)
            forward.has_fft |= operation.name.startswith("fft")
            self._has_latent |= operation.name in ("randn", "randn_like", "normal")
            if operation.name in _RECURRENT:  # A packed sequence comes with its lengths, ahead of the state.
                forward.initial_states += [one.grad_fn for one in tensors_in(operation.args[1:3]) if one.dim() == 3]
        if operation.name in _MIXING:
            forward.mixing = forward.mixing or operation.place
            if forward.blocks and forward.blocks[-1].is_around(operation):
                forward.blocks[-1].place, forward.blocks[-1].mixes = operation.place, True
        if self.is_probing and operation.node and len(scalars := [one.numel() == 1 for one in operation.inputs]) > 1:
            # An auxiliary loss that a function carries gets its gradient whatever comes in.
            operation.node.register_hook(functools.partial(_without, scalars))

    def _note_obstacle(self, embedding: Operation) -> None:
        names, weight = self.tracer.names, embedding.argument(1, "weight")
        slot = names.slot_of(weight, self.tracer.running)
        if embedding.result.is_nested:
            self._obstacle = "the tokens are a nested tensor"
        elif not tokens.is_whole(embedding.result) or (slot and weight.shape != slot.placement.shape):
            self._obstacle = "tensor parallelism splits the embedding"
        elif any(tap.engine.pipelined for tap in names.taps):
            self._obstacle = "the embedding and the loss are on different stages"

    @property
    def _is_probing_now(self) -> bool:
        return self.is_probing and self.tracer.micro_batch >= (self.ends_with or 0)

    def backward_begins(self, graph: Graph) -> None:
        if graph.is_nested:
            return
        forward, self._forward = self._forward, _Forward()
        prediction = tokens.next_token_prediction(forward.embedded, forward.scored, graph)
        self._has_head |= not prediction and forward.head is not None
        if not prediction and tokens.may_shift_inside(forward.embedded, forward.scored, graph):
            self._obstacle = "a custom function is given labels that are not shifted, and may shift them itself"
        # Of several heads, each may have an offset of its own.
        if not prediction and (head := forward.head) and forward.heads == 1 and head.edge.node in graph.nodes:
            self._watch(head.edge, functools.partial(self._at_head, head, forward, graph))
            for node, edges in graph.around(head.edge.node).items() if self._is_probing_now else ():
                node.register_hook(functools.partial(_without, edges))
            return
        for root in graph.roots if self._is_probing_now else ():
            if root.grad_fn:
                root.grad_fn.register_prehook(_zeros)
        if prediction and (probe := self._take_up(prediction, forward, graph)):
            self._watch(prediction.scored.edge, probe.impulse)

    def _at_head(self, head: Head, forward: _Forward, graph: Graph, gradient: torch.Tensor) -> torch.Tensor:
        embedded, scored = [one for one in forward.embedded if one.vocabulary == head.vocabulary], head.scored(gradient)
        self._has_told |= tokens.can_be_told(embedded, scored)
        prediction = tokens.next_token_prediction(embedded, [scored], graph)
        is_meant = prediction is not None and (prediction.offset == 1 or forward.has_labels)
        if prediction and is_meant and (probe := self._take_up(prediction, forward, graph)):
            return probe.impulse(gradient)
        return torch.zeros_like(gradient) if self._is_probing_now else gradient

    def _take_up(self, prediction: Prediction, forward: _Forward, graph: Graph) -> Probe | None:
        """Ask for a probe, or begin it. Its impulse is left to the caller."""
        if not self.wants_probe:
            self.wants_probe, self.ends_with = True, self.tracer.micro_batch
        # Under context parallelism, the other ranks' probes would arrive here.
        if not self._is_probing_now or self._probe or ((group := world()) and group.rank()):
            return None
        downstream = graph.depending_on(prediction.embedded.edge.node)  # An encoder sees all that it is given.
        blocks = [block for block in forward.blocks if block.given.node in downstream]
        self._has_latent |= not downstream.isdisjoint(forward.initial_states)
        starts = None if prediction.is_time_first else tokens.document_starts(forward.named, prediction.ids)
        if (chosen := prediction.choose(starts)) is None:
            return None
        first = next((block.place for block in blocks if block.mixes), forward.mixing)
        self._probe = probe = Probe(prediction, *chosen, first, forward.has_fft)
        self._watch(prediction.embedded.edge, probe.arrives)
        shape = prediction.embedded.shape
        # Where two sizes are equal, a block might as well be given the same tensor transposed.
        for block in blocks if len(set(shape)) == len(shape) else ():
            if block.shape == shape:
                self._watch(block.given, functools.partial(probe.passes_block, block.place))
        return probe

    def _watch(self, edge: GradientEdge, look: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Once, since the hook holds the graph where no collector looks."""

        def hook(gradients: Sequence[Any]) -> tuple[Any, ...]:
            handle.remove()
            changed = list(gradients)
            with self.tracer.excusing(self):
                if changed[edge.output_nr] is not None:
                    changed[edge.output_nr] = look(changed[edge.output_nr])
            return tuple(changed)

        handle = edge.node.register_prehook(hook)

    def share(self) -> int | None:
        return self.ends_with if self.wants_probe else None

    def judge(self, step: TracedStep) -> None:
        if not self.is_probing:  # All ranks must end their probe at one backward, best at that of the first.
            self.ends_with = next((one for one in step.shared if one is not None), 0)
        if not self.is_probing or step.rank:
            return
        probe, self._probe = self._probe, None
        if probe is None:
            self.left_out[self.subject] = "the first rank's micro-batch had too few targets in the probe's step"
            return
        if (norms := probe.at_embeddings) is None or not norms.isfinite().all() or not norms.any():
            self.left_out[self.subject] = "the probe's gradient did not reach the embeddings"
            return
        prediction, row = probe.prediction, norms[probe.row]
        last = int((row > probe.faint(norms)).nonzero()[-1]) if row.any() else -1
        place = probe.first_block or prediction.embedded.place
        leaks = [*probe.leaks, *((*leak, place) for leak in probe.leaks_in(norms, probe.target).items())]
        sees_ahead = last > probe.target or any(what == LATER for what, *_ in probe.leaks)
        is_own_input = last >= probe.target and row[probe.target] > row.max() / 10
        looks_back = bool(row[: int(probe.columns[0])].any())
        if prediction.offset == 0 and (not looks_back or (sees_ahead and not prediction.is_sparse)):
            return  # It reconstructs its input, as an autoencoder does.
        is_reversed = prediction.offset < 0 and last >= probe.target
        if is_reversed or ((prediction.offset < 1 or prediction.slack) and is_own_input and not sees_ahead):
            how = "the wrong way" if is_reversed else "not at all"
            measured = f"shifted {how}: the target of each prediction is among its own inputs"
            self._find_labels(prediction, measured, "copy", _WARM_UP)
        elif leaks:
            self._find_leaks(probe, leaks)
        elif last < probe.target - 1 and prediction.offset > 1 and not prediction.has_other_offsets:
            measured = f"shifted {'twice' if prediction.offset == 2 else 'too far'}: a prediction sees the tokens"
            self._find_labels(
                prediction, f"{measured} up to position {last}, and its target is at {probe.target}", "skip"
            )
        elif probe.first_block and len(context := probe.context(norms)) and not context.any():
            self.left_out[self.subject] = "so far it depends on no other token at all. Check a later step with --from"
        else:
            self.verdict.passes("no prediction sees its target")

    def conclude(self, step: TracedStep, verdict: Verdict) -> None:
        untold = "there are too few targets, several heads, or scores that cannot be set beside the tokens"
        obstacle = self._obstacle or untold * (self._has_head and not self._has_told)
        if obstacle and not self.probes and step.is_last and all(one is None for one in step.shared):
            verdict.unchecked[f"{self.subject}, if there is one"] = obstacle

    def _find_labels(self, prediction: Prediction, measured: str, learns: str, doubt: str = "") -> None:
        message = (
            f"the labels of the next-token loss {prediction.scored.place} are {measured}. The model learns to {learns} "
            "tokens. Shift them once: Transformers' models do that themselves, so give those labels=input_ids."
        )
        self.verdict.find("labels", Finding("labels", message + doubt, **prediction.scored.place.fields))

    def _find_leaks(self, probe: Probe, leaks: Sequence[tuple[str, float, Place]]) -> None:
        for what, mend in _MENDS.items():
            if found := [(size, place) for own, size, place in leaks if own == what]:
                size, place = found[-1]
                count = len({one for _, one in found}) - 1
                others = f", and in {plural(count, 'later block')}" * bool(count)
                message = (
                    f"a next-token prediction depends on {what}: their gradient is {size:.2g} of that of the tokens "
                    f"which it may see. They leak {place}{others}. The loss falls without the model learning to "
                    f"predict. {mend}"
                )
                doubt = " It is no fault if they go through a latent code." * (what == LATER and self._has_latent)
                tell = self.verdict.note if doubt else self.verdict.find
                tell(f"leak {what}", Finding("leak", message + doubt, **place.fields, rank=0, sample=probe.row))


def _zeros(gradients: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(one if one is None else torch.zeros_like(one) for one in gradients)


def _without(unwanted: Sequence[bool], results: Sequence[Any], _: object) -> tuple[Any, ...]:
    return tuple(_zeros([one])[0] if is_out else one for is_out, one in zip(unwanted, results, strict=False))
