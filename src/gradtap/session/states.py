"""Noting down what a checkpoint should hold, at each step of a trial, for `verify/resume.py`. Nothing is gathered."""

from __future__ import annotations

import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradtap.catching import catching
from gradtap.engines.counting import recorded_steps
from gradtap.engines.groups import settings_by_group
from gradtap.engines.pytorch.engine import TorchEngine
from gradtap.engines.state import per_element_keys
from gradtap.errors import GradtapError
from gradtap.internals import Module
from gradtap.launch.orders import recording_of
from gradtap.layout.axes import joint_index, joint_size
from gradtap.layout.batches import tensors_in
from gradtap.record import capture
from gradtap.record.sketches import look
from gradtap.session.averages import untrained_digests
from gradtap.session.calls import ModuleCalls
from gradtap.session.notes import Notes
from gradtap.session.schedules import Schedules
from gradtap.sources.state import OptimizerState
from gradtap.step.tap import Tap
from gradtap.trace import randomness
from gradtap.trace.events import digest
from gradtap.trace.names import Names
from gradtap.verify.states import WEIGHTS, State


class States:
    """Forward changes buffers and the random state, so those are taken as a step's first forward begins."""

    def __init__(self, notes: Notes, calls: ModuleCalls, names: Names) -> None:
        self._notes, self._calls, self._names, self._counts = notes, calls, names, defaultdict[str, int](int)
        self._is_on, self._schedules = True, Schedules()
        self._forget()
        calls.listen(calls.note_input)
        calls.listen(self._forward_begins)

    def _forget(self) -> None:
        self._random: list[str] = []
        self._buffers: dict[tuple[nn.Module, str], float] = {}
        self._batch: list[float] = []
        self._calls.forget_inputs()  # Another model's turn may have called this one, and a resume would not repeat it.

    def follow(self, tap: Tap, name: str) -> None:
        def take() -> torch.Tensor:
            tap.gradients.require_readable(entries := tap.catalog.trainable)
            return look(tap, tap.gradients, entries).rows

        def write(captured: capture.Captured[torch.Tensor]) -> None:
            self._write(tap, name, captured.taken / captured.divisor)

        tap.engine.backward.follow_losses()
        capture.Capture(tap, self._notes.not_recorded, take, write, lambda: self._is_on)

    def end_audit(self) -> None:
        self._is_on = False

    def _forward_begins(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        with catching():
            if not self._random:
                # cuDNN's RNNs draw from a state that no script can save. Setting torch's own derives it anew from that.
                randomness.restore(randomness.state())
                self._random = randomness.digests()
            for inner in module.modules():
                for name, buffer in inner.named_buffers(recurse=False):
                    if (inner, name) not in self._buffers:
                        self._buffers[inner, name] = digest(buffer)
            self._batch += [digest(one) for one in tensors_in([args, kwargs]) if not one.requires_grad]

    def _write(self, tap: Tap, name: str, gradient: torch.Tensor) -> None:
        """Collective."""
        engine, ranks = tap.engine, tap.binding.ranks
        with tap.call("recording the state"):
            entries, records = tap.catalog.trainable, engine.state_records()
            tap.weights.require_readable(entries)
            own = {WEIGHTS: look(tap, tap.weights, entries).rows}
            for key in per_element_keys(records):
                with catching(kind=GradtapError):  # What is factored or quantized is compared rank by rank.
                    own[key] = look(tap, OptimizerState(tap, key), entries).rows
            rest: defaultdict[str, float] = defaultdict(float)
            for key, value in (item for record in records for item in record.state.items()):
                if key not in own and key != "step" and isinstance(value, torch.Tensor | float):
                    rest[str(key)] += digest(torch.as_tensor(value))
            inputs, has_inputs = self._calls.take_inputs(entries)
            facts = self._facts(tap) | {"shares": {key: float(rows.sum()) for key, rows in own.items()}, "rest": rest}
            epsilon = max((torch.finfo(record.stepped.dtype).eps for record in records), default=0.0)
            facts |= {"has_inputs": has_inputs, "epsilon": epsilon}
        by_rank = ranks.from_each(facts)
        keys = sorted({key for theirs in by_rank for key in theirs["shares"]})
        inputs, holders = ranks.sum(inputs).cpu(), sum(theirs["has_inputs"] for theirs in by_rank)
        state = State(
            step=tap.step,
            names=[entry.name for entry in entries],
            groups=[entry.group or "" for entry in entries],
            sketches={key: ranks.sum(own.get(key, torch.zeros_like(gradient))).cpu() for key in keys},
            gradient=ranks.sum(gradient).cpu(),
            samples=inputs * joint_size(engine.data_axes) / holders if holders else None,
            by_rank=by_rank,
            schedules=self._schedules.of(engine.torch_optimizers()) if ranks.rank == 0 else [],
        )
        number, self._counts[name] = self._counts[name], self._counts[name] + 1
        self._forget()
        with tempfile.TemporaryDirectory(prefix="gradtap-check-") as folder:
            if ranks.rank == 0:
                path = state.write(Path(folder), number)
                self._notes.send_file(f"{recording_of(name)}/{path.name}", path)

    def _untrained(self) -> dict[str, dict[str, float]]:
        slots = (slot for tap in self._names.taps for slot in tap.engine.slots)
        with catching():
            return untrained_digests({site.module for slot in slots if slot.group for site in slot.sites})
        return {}

    def _facts(self, tap: Tap) -> dict[str, Any]:
        engine, losses = tap.engine, tap.engine.backward.losses
        # DDP sends the first rank's buffers to the others in each forward.
        buffers = self._buffers if joint_index(engine.data_axes) == 0 else {}
        names = {at: f"{self._names.of_module(at[0])}.{at[1]}".lstrip(".") for at in buffers}
        return {
            "optimizer_steps": recorded_steps(*engine.torch_optimizers()),
            "engine_steps": tap.step if tap.lifecycle.has_counter else None,
            "settings": settings_by_group(engine),
            "loss_scale": float(engine.loss_scale()),
            "steady_steps": engine.steps_at_loss_scale if isinstance(engine, TorchEngine) else 0,
            "loss": sum(float(one) for one in losses.values if one is not None) if losses else 0.0,
            "precision": tap.origin().precision,
            "buffers": {names[at]: one for at, one in buffers.items()},
            "unsaved": [names[at] for at in buffers if at[1] in Module.unsaved_buffers(at[0])],
            "untrained": self._untrained(),
            "random": self._random,
            "draws": randomness.has_drawn_since(self._random),
            "batch": self._batch,
        }
