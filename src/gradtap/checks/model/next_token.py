"""`leak` and `labels`: what a next-token prediction depends on.

In a probe, the script's own backward is given no gradient from the loss, and one at the scores of a few predictions.
Where that arrives in the embeddings is what those predictions have seen.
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
from gradtap.trace.tokens import Embedded, Prediction, Scored

_FAINT = 1e-5
"""A mask leaves exact zeros, but a convolution by FFT leaves rounding. This is relative to the strongest position."""
_ATTENTION = ("scaled_dot_product_attention", "flex_attention", "multi_head_attention_forward")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_MIXING = (*_ATTENTION, *_RECURRENT, "softmax", "conv1d", "batch_norm")

_LATER, _DOCUMENT, _SAMPLE = "later tokens", "the tokens of another packed document", "the tokens of other samples"
_MENDS = {
    _LATER: "Look at the causal mask, at is_causal, and at anything that pools or normalises over the sequence.",
    _DOCUMENT: "Give attention a mask by document. With Transformers, pass position_ids and no attention_mask.",
    _SAMPLE: "Look for batch_first, for a view in place of a transpose, and for statistics over the batch.",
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
class _Probe:
    prediction: Prediction
    row: int
    columns: torch.Tensor
    """Of the targets whose predictions are probed."""
    document: int
    """The position at which their document begins."""
    first_block: Place
    at_embeddings: torch.Tensor | None = None
    """By row and position, the norm of their gradient."""
    leaks: list[tuple[str, float, Place]] = field(default_factory=list)
    """In the order of backward."""

    @property
    def target(self) -> int:
        """The position of the last of those targets."""
        return int(self.columns[-1]) + self.prediction.offset


class NextToken(ModelCheck):
    priority, subject = 90, "what a next-token prediction sees"  # Its probe spoils the gradient, so it comes last.

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._probe: _Probe | None = None
        self.ends_with = 0
        self._has_latent = False
        """Whether there is a sign of a code for the whole text: normal noise, or a recurrence that begins from one."""
        self._obstacle = ""
        """Why a next-token loss would go unrecognised."""
        self._forget()

    def _forget(self) -> None:
        self._embedded: list[Embedded] = []
        self._scored: list[Scored] = []
        self._named: dict[str, torch.Tensor] = {}
        self._blocks: list[_Block] = []
        self._mixing: Place | None = None
        self._initial_states: list[Any] = []
        """The nodes that have made those of the recurrences."""

    def module_begins(self, call: ModuleCall) -> None:
        if not self.is_probing or not self.tracer.is_in_forward:
            return
        if call.depth < 4 and any(not one.is_floating_point() for one in call.inputs):
            names = inspect.signature(call.module.forward).parameters
            self._named = tokens.named_integers(dict(zip(names, call.args, strict=False)) | call.kwargs) | self._named
        given, name = next(iter(call.inputs), None), call.module_name
        is_inner = any(name.startswith(f"{block.name}.") for block in self._blocks[-1:])
        if name.rpartition(".")[2].isdigit() and not is_inner and given is not None and given.grad_fn:
            self._blocks.append(_Block(name, call.place, get_gradient_edge(given), given.shape))

    def after(self, operation: Operation) -> None:
        if not self.tracer.is_in_forward or (self.wants_probe and not self.is_probing):
            return
        if operation.name == "embedding":
            self._note_obstacle(operation)
        if operation.name == "embedding" and tokens.is_whole(operation.result) and torch.is_grad_enabled():
            if self.is_probing and not operation.result.requires_grad:
                operation.result = operation.result + operation.result.new_zeros((), requires_grad=True)
            self._embedded += tokens.embedded(operation, self.tracer.batch_size)
        elif self._embedded:
            self._scored += tokens.scored(operation)
            self._has_latent |= operation.name in ("randn", "randn_like", "normal")
            if operation.name in _RECURRENT:  # A packed sequence comes with its lengths, ahead of the state.
                states = [one for one in tensors_in(operation.args[1:3]) if one.dim() == 3]
                self._initial_states += [state.grad_fn for state in states]
        if operation.name in _MIXING:
            self._mixing = self._mixing or operation.place
            if self._blocks and self._blocks[-1].is_around(operation):
                self._blocks[-1].place, self._blocks[-1].mixes = operation.place, True
        if self.is_probing and operation.node and len(sizes := [one.numel() for one in operation.inputs]) > 1:
            # An auxiliary loss that a function carries gets its gradient whatever comes in.
            operation.node.register_hook(functools.partial(_without_scalars, sizes))

    def _note_obstacle(self, embedding: Operation) -> None:
        names, weight = self.tracer.names, embedding.argument(1, "weight")
        slot = names.slot_of(weight, self.tracer.running)
        if embedding.result.is_nested:
            self._obstacle = "the tokens are a nested tensor"
        elif not tokens.is_whole(embedding.result) or (slot and weight.shape != slot.placement.shape):
            self._obstacle = "tensor parallelism splits the embedding"
        elif any(tap.engine.pipelined for tap in names.taps):
            self._obstacle = "the embedding and the loss are on different stages"

    def backward_begins(self, graph: Graph) -> None:
        if graph.is_nested:
            return
        prediction = tokens.next_token_prediction(self._embedded, self._scored, graph)
        if not prediction and tokens.may_shift_inside(self._embedded, self._scored, graph):
            self._obstacle = "a custom function is given labels that are not shifted, and may shift them itself"
        if prediction and not self.wants_probe:
            self.wants_probe, self.ends_with = True, self.tracer.micro_batch
        if self.is_probing and self.tracer.micro_batch >= (self.ends_with or 0):
            for root in graph.roots:
                if root.grad_fn:
                    root.grad_fn.register_prehook(_zeros)
            # Under context parallelism, the other ranks' probes would arrive here.
            if prediction and not self._probe and not ((group := world()) and group.rank()):
                downstream = graph.depending_on(prediction.embedded.edge.node)  # An encoder sees all that it is given.
                self._blocks = [block for block in self._blocks if block.given.node in downstream]
                self._has_latent |= not downstream.isdisjoint(self._initial_states)
                self._begin_probe(prediction)
        self._forget()

    def _begin_probe(self, prediction: Prediction) -> None:
        starts = None if prediction.is_time_first else tokens.document_starts(self._named, prediction.ids)
        if (chosen := prediction.choose(starts)) is None:
            return
        first = next((block.place for block in self._blocks if block.mixes), self._mixing or prediction.embedded.place)
        self._probe = probe = _Probe(prediction, *chosen, first)
        _on_gradient(prediction.scored.edge, lambda gradient: prediction.impulse(gradient, probe.row, probe.columns))
        self._watch(prediction.embedded.edge, functools.partial(self._at_embeddings, probe))
        shape = prediction.embedded.shape
        # Where two sizes are equal, a block might as well be given the same tensor transposed.
        for block in self._blocks if len(set(shape)) == len(shape) else ():
            if block.shape == shape:
                self._watch(block.given, functools.partial(self._at_block, probe, block.place))

    def _watch(self, edge: GradientEdge, look: Callable[[torch.Tensor], torch.Tensor]) -> None:
        def excused(gradient: torch.Tensor) -> torch.Tensor:
            with self.tracer.excusing(self):
                gradient = look(gradient)
            return gradient

        _on_gradient(edge, excused)

    def _at_block(self, probe: _Probe, place: Place, gradient: torch.Tensor) -> torch.Tensor:
        """What has leaked is taken out, so that each block before it answers for itself."""
        prediction = probe.prediction
        norms, last = prediction.by_position(gradient), int(probe.columns[-1]) + prediction.slack
        probe.leaks += [(what, size, place) for what, size in _leaks(norms, probe, last + 1).items()]
        is_allowed = torch.zeros_like(norms, dtype=torch.bool)
        is_allowed[probe.row, probe.document : last + 1] = True
        is_allowed = (is_allowed.T if prediction.is_time_first else is_allowed).reshape(*gradient.shape[:-1], 1)
        return torch.where(is_allowed.to(gradient.device), gradient, 0)

    def _at_embeddings(self, probe: _Probe, gradient: torch.Tensor) -> torch.Tensor:
        probe.at_embeddings = probe.prediction.by_position(gradient)
        return gradient

    def share(self) -> int | None:
        return self.ends_with if self.wants_probe else None

    def judge(self, step: TracedStep) -> None:
        if not self.is_probing:  # All ranks must end their probe at one backward, best at that of the first.
            self.ends_with = next((one for one in step.shared if one is not None), 0)
        if not self.is_probing or step.rank:
            return
        probe, self._probe = self._probe, None
        if probe is None or (norms := probe.at_embeddings) is None or not norms.isfinite().all() or not norms.any():
            self.left_out[self.subject] = "the probe's gradient did not reach the embeddings"
            return
        prediction, row = probe.prediction, norms[probe.row]
        last = int((row > _FAINT * norms.max()).nonzero()[-1]) if row.any() else -1
        leaks = [*probe.leaks, *((*leak, probe.first_block) for leak in _leaks(norms, probe, probe.target).items())]
        sees_ahead = last > probe.target or any(what == _LATER for what, *_ in probe.leaks)
        is_own_input = last >= probe.target and row[probe.target] > row.max() / 10
        looks_back = bool(row[: int(probe.columns[0])].any())
        if prediction.offset == 0 and (not looks_back or (sees_ahead and not prediction.is_sparse)):
            return  # It reconstructs its input, as an autoencoder does.
        if ((prediction.offset < 1 or prediction.slack) and is_own_input and not sees_ahead) or prediction.offset < 0:
            how = "the wrong way" if prediction.offset < 0 else "not at all"
            self._find_labels(
                prediction, f"shifted {how}: the target of each prediction is among its own inputs", "copy"
            )
        elif leaks:
            self._find_leaks(probe, leaks)
        elif last < probe.target - 1 and prediction.offset > 1 and not prediction.has_other_offsets:
            measured = f"shifted {'twice' if prediction.offset == 2 else 'too far'}: a prediction sees the tokens"
            self._find_labels(
                prediction, f"{measured} up to position {last}, and its target is at {probe.target}", "skip"
            )
        else:
            self.verdict.passes("no prediction sees its target")

    def conclude(self, step: TracedStep, verdict: Verdict) -> None:
        if self._obstacle and not self.probes and step.is_last and all(one is None for one in step.shared):
            verdict.unchecked[f"{self.subject}, if there is one"] = self._obstacle

    def _find_labels(self, prediction: Prediction, measured: str, learns: str) -> None:
        message = (
            f"the labels of the next-token loss {prediction.scored.place} are {measured}. The model learns to {learns} "
            "tokens. Shift them once: Transformers' models do that themselves, so give those labels=input_ids. If "
            "these steps only warm kernels up, check later ones with --from."
        )
        self.verdict.find("labels", Finding("labels", message, **prediction.scored.place.fields))

    def _find_leaks(self, probe: _Probe, leaks: Sequence[tuple[str, float, Place]]) -> None:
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
                doubt = " It is no fault if they go through a latent code." * (what == _LATER and self._has_latent)
                tell = self.verdict.note if doubt else self.verdict.find
                tell(f"leak {what}", Finding("leak", message + doubt, **place.fields, rank=0, sample=probe.row))


def _leaks(norms: torch.Tensor, probe: _Probe, first_hidden: int) -> dict[str, float]:
    row, others = norms[probe.row], torch.cat([norms[: probe.row], norms[probe.row + 1 :]])
    parts = {_LATER: row[first_hidden:], _DOCUMENT: row[: probe.document], _SAMPLE: others}
    sizes = {what: float(part.max() / norms.max()) for what, part in parts.items() if part.numel()}
    return {what: size for what, size in sizes.items() if size > _FAINT}


def _on_gradient(edge: GradientEdge, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    def hook(gradients: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(
            change(one) if at == edge.output_nr and one is not None else one for at, one in enumerate(gradients)
        )

    edge.node.register_prehook(hook)


def _zeros(gradients: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(one if one is None else torch.zeros_like(one) for one in gradients)


def _without_scalars(sizes: Sequence[int], results: Sequence[Any], _: object) -> tuple[Any, ...]:
    return tuple(_zeros([one])[0] if size == 1 else one for size, one in zip(sizes, results, strict=False))
