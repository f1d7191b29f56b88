"""`attach`: from the user's objects to a tap."""

from __future__ import annotations

import functools
import secrets
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from gradtap.api.gradients import Gradients
from gradtap.comm.call import Call
from gradtap.comm.clock import Clock
from gradtap.comm.coverage import exchange_catalog
from gradtap.comm.ranks import Ranks
from gradtap.engines.base import Engine
from gradtap.engines.detect import detect
from gradtap.engines.pytorch.engine import TorchEngine
from gradtap.engines.scope import Scope
from gradtap.errors import BadValueError, UnsupportedError
from gradtap.layout.catalog import Catalog, Pattern
from gradtap.layout.names import derives_from
from gradtap.ops import arguments
from gradtap.sources import replicas
from gradtap.step.tap import Tap
from gradtap.text import listed
from gradtap.trainers import Link, link_for
from gradtap.trainers.fabric import follow_direct_steps
from gradtap.trainers.wrappers import unwrap

# By the ids of model and optimizers. The engine's hooks keep a tap alive, and the tap keeps those ids taken.
_taps: weakref.WeakValueDictionary[tuple[object, ...], Tap] = weakref.WeakValueDictionary()

# By the id of the trainer, whose hooks keep the link alive.
_links: weakref.WeakValueDictionary[int, Link] = weakref.WeakValueDictionary()

# How many attachments each process group has had. Attaching is collective, so all its ranks count alike.
_attachments: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()


def attach(
    model: Any,
    optimizer: Any = None,
    *,
    scaler: torch.amp.GradScaler | None = None,
    keep: bool | str | Iterable[Pattern] = False,
    timeout: float = 120.0,
    group: dist.ProcessGroup | None = None,
    contributions: bool = False,
    updates: bool = False,
) -> Gradients:
    """Attach to the engine that trains `model`. All ranks must call it, best before the first backward.

    Attaching again adds no hooks: it returns a view of the same attachment, sets `timeout`, and adds to the rest.

    Args:
        model: A DeepSpeed engine; a model as the training loop uses it, or a dict of several by name; a pipeline
            schedule or a list of this rank's chunks; or a Transformers or Lightning trainer, before it trains.
        optimizer: The optimizer that the loop steps, or a list of those that make one step together. All that they
            step is covered, in the model or not. DeepSpeed engines and trainers know theirs. A PyTorch model needs
            none: its gradient then lasts until it is cleared.
        scaler: The torch `GradScaler`, if the loop uses one. A trainer's, Accelerate's and Fabric's are found.
        keep: True, or patterns as for `select`: gradients that stay readable from the step until the next backward.
            They cost a copy of this rank's share.
        timeout: Seconds that a call waits for the other ranks before it raises `RankMismatchError`.
        group: The ranks that train this model, where those are not all.
        contributions: Record the norm of what each micro-batch brings, for `contributions()` and `noise_scale()`. That
            costs a pass over each gradient that autograd hands over.
        updates: Record what each step does to the master weights, for `updates`. That costs an fp32 copy of this rank's
            share of them.
    """
    if not (timeout := arguments.number(timeout, "timeout")) > 0:
        raise BadValueError(f"timeout must be a positive number of seconds, not {timeout}.")
    patterns, fresh = keep_patterns(keep), Tap(timeout)
    if link_for(model):
        if optimizer is not None or scaler is not None:
            raise BadValueError("a trainer knows its optimizer and its scaler. Call attach(trainer) without them.")
        return _with_options(follow(model, timeout, patterns, group).tap, contributions, updates)
    under_fabric = any(derives_from(given, "_FabricModule", "_FabricOptimizer") for given in (model, optimizer))
    model, optimizer, own_scaler = unwrap(model, optimizer)
    if own_scaler is not None and scaler is not None and scaler is not own_scaler:
        raise BadValueError(
            "this optimizer's wrapper scales the loss with a scaler of its own. Attach without scaler=."
        )
    fresh.keep(patterns)
    tap = connect(fresh, model, optimizer, scaler=own_scaler or scaler, group=group)
    if (patterns or updates) and not tap.engine.optimizers:
        try:
            tap.require_steps("keep=" if patterns else "updates=")
        finally:
            fresh.detach()
    if under_fabric:
        follow_direct_steps(tap)
    tap.keep(patterns)
    tap.timeout = timeout
    return _with_options(tap, contributions, updates)


def _with_options(tap: Tap, contributions: bool, updates: bool) -> Gradients:
    if contributions:
        tap.record("attach", norms=True)
    if updates:
        tap.record_updates("attach")
    return Gradients(tap)


def follow(trainer: Any, timeout: float, keep: list[object], group: dist.ProcessGroup | None = None) -> Link:
    """The link to a trainer, which is made once. Collective only if it is made while the trainer trains."""
    link, kind = link_of(trainer), link_for(trainer)
    assert kind is not None
    if link is not None:
        link.tap.keep(keep)
        link.tap.timeout = timeout
        return link
    tap = Tap(timeout)
    link = kind(trainer, tap, functools.partial(connect, tap, group=group))
    try:
        link.install()
        tap.keep(keep)
        if link.is_training():
            link.bind()
    except BaseException:
        tap.detach()
        raise
    _links[id(trainer)] = link
    return link


def keep_patterns(keep: object) -> list[object]:
    if keep is None or isinstance(keep, bool):
        return ["*"] if keep else []
    several = isinstance(keep, Iterable) and not isinstance(keep, str | torch.Tensor | torch.nn.Module)
    return list(keep) if several else [keep]  # type: ignore[call-overload]


def connect(tap: Tap, model: Any, optimizer: Any, *, scaler: Any = None, group: dist.ProcessGroup | None = None) -> Tap:
    """Bind `tap` to the engine, and return it; or return the tap that is bound to that engine already. Collective."""
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise BadValueError("group= must be a process group that this rank is in. Ranks outside it do not attach.")
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise BadValueError(f"scaler= must be a torch GradScaler, not {type(scaler).__name__}.")
    group = group or world()

    with Call(Ranks(group, torch.device("cpu")), "attach()", "attaching", tap.timeout) as call:
        engine = detect(model, optimizer, Scope(group))
        existing = None if tap.trainer_steps else _taps.get(_key(engine))  # users hold a trainer's tap already
        if existing is None or not existing.is_bound or _key(existing.engine) != _key(engine):
            existing = None
        elif not existing.materialized and existing.engine.structure.changes():
            tap, existing = existing, None  # It is bound anew, and keeps its hooks and its count of steps.
        else:
            engine = existing.engine
        if scaler is not None and scaler.is_enabled() and not (isinstance(engine, TorchEngine) and engine.takes_scaler):
            raise BadValueError(f"{engine.name} scales the loss itself. Attach without scaler=.")
        call.require_same((existing is None, described(engine)))
        if existing is None:
            _require_replicas(call, engine)
    if existing is None:
        ranks = Ranks(group, engine.device)
        steps = tap.step if tap.is_bound else 0
        tap.bind(engine, ranks, _exchange_catalog(engine, ranks))
        tap.lifecycle.go_on_from(steps)
        _join(tap)
        _taps[_key(engine)] = tap
    if scaler is not None and isinstance(engine, TorchEngine):
        engine.follow_scaler(scaler)
    return existing or tap


def connect_alone(
    tap: Tap, model: Any, optimizer: Any, takes_turns: frozenset[int], group: dist.ProcessGroup | None = None
) -> None:
    """Bind `tap` without communicating, at a moment at which the ranks may be apart. `confirm` must follow."""
    engine = detect(model, optimizer, Scope(group := group or world(), takes_turns))
    tap.bind(engine, Ranks(group, engine.device), Catalog(engine.slots))


def confirm(tap: Tap) -> None:
    """The collective part of attaching, for a tap that `connect_alone` has bound."""
    binding = tap.binding
    with Call(Ranks(binding.ranks.group, torch.device("cpu")), "attach()", "attaching", tap.timeout) as call:
        call.require_same(described(binding.engine))
        _require_replicas(call, binding.engine)
    catalog = _exchange_catalog(binding.engine, binding.ranks)
    if binding.engine.heterogeneous:
        binding.catalog = catalog
    _join(tap)


def attached() -> list[Tap]:
    """The attachments that `attach` has made in this process."""
    return [tap for tap in _taps.values() if tap.is_bound]


def link_of(trainer: Any) -> Link | None:
    """What `attach` has made for a trainer, if it still stands."""
    link = _links.get(id(trainer))
    return None if link is None or link.tap.detached else link


def world() -> dist.ProcessGroup | None:
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


def _require_replicas(call: Call, engine: Engine[Any]) -> None:
    slots = engine.unwrapped() if isinstance(engine, TorchEngine) else ()
    differ = replicas.differ(call, replicas.weights_of(engine, slots) if slots else None)

    def judge() -> None:
        if differ():
            raise UnsupportedError(
                f"the ranks hold different weights in {listed([slot.names[0] for slot in slots])}, which no wrapper "
                "manages. If they train one model, give them the same weights first, by one seed or a broadcast. If "
                "each trains its own, attach with a group of that rank alone as group=. If they hold slices of one, "
                "wrap it in their engine's data-parallel wrapper."
            )

    call.once_agreed(judge)


def described(engine: Engine[Any]) -> object:
    return () if engine.heterogeneous else [(slot.names, slot.placement.shape) for slot in engine.slots]


def _exchange_catalog(engine: Engine[Any], ranks: Ranks) -> Catalog:
    name = f"{engine.name} (version {engine.version})"
    return exchange_catalog(ranks, engine.slots, heterogeneous=engine.heterogeneous, engine=name)


def _join(tap: Tap) -> None:
    """Give the attachment the number and the step count that it has on the other ranks."""
    binding, number = tap.binding, 1
    if binding.ranks.has_peers:  # a rank that owns no optimizer state cannot know the count
        steps, binding.token = binding.ranks.max(torch.tensor([tap.step, secrets.randbits(62)])).tolist()
        binding.lifecycle.go_on_from(steps)
    if (group := binding.ranks.group) is not None:
        number = _attachments[group] = _attachments.get(group, 0) + 1
    groups = () if binding.engine.heterogeneous else binding.engine.data_groups
    binding.lifecycle.clock = Clock(f"attachment {number}", groups)


def _key(engine: Engine[Any]) -> tuple[object, ...]:
    return id(engine.model), frozenset(map(id, engine.optimizers)), *engine.members.items()
