"""`attach`: from the user's objects to a tap."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from gradtap.api.gradients import Gradients
from gradtap.comm.call import Call
from gradtap.comm.coverage import exchange_catalog
from gradtap.comm.ranks import Ranks
from gradtap.engines.base import Engine
from gradtap.engines.detect import detect
from gradtap.errors import BadValueError
from gradtap.layout.catalog import Pattern
from gradtap.layout.names import derives_from
from gradtap.ops import arguments
from gradtap.step.tap import Binding, Tap
from gradtap.trainers import Link, link_for
from gradtap.trainers.fabric import follow_direct_steps
from gradtap.trainers.wrappers import unwrap

# By the ids of model and optimizer. The engine's hooks keep a tap alive, and the tap keeps those ids taken.
_taps: weakref.WeakValueDictionary[tuple[int, int], Tap] = weakref.WeakValueDictionary()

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
) -> Gradients:
    """Attach to the engine that trains `model`. All ranks must call it, best before the first backward.

    Attaching again adds no hooks: it returns a view of the same attachment, sets `timeout`, and adds to `keep`.

    Args:
        model: A DeepSpeed engine; a model as the training loop uses it; a pipeline schedule or a list of this rank's
            chunks; or a Transformers or Lightning trainer, before `train()` or `fit()`.
        optimizer: The optimizer that the loop steps. DeepSpeed engines and trainers know theirs.
        scaler: The torch `GradScaler`, if the loop uses one. A trainer's, Accelerate's and Fabric's are found.
        keep: True, or patterns as for `select`: gradients that stay readable from the step until the next backward.
            They cost a copy of this rank's share.
        timeout: Seconds that a call waits for the other ranks before it raises `RankMismatchError`.
        group: The ranks that train this model, where those are not all.
    """
    if not (timeout := arguments.number(timeout, "timeout")) > 0:
        raise BadValueError(f"timeout must be a positive number of seconds, not {timeout}.")
    patterns, fresh = keep_patterns(keep), Tap(timeout)
    if link_for(model):
        if optimizer is not None or scaler is not None:
            raise BadValueError("a trainer knows its optimizer and its scaler. Call attach(trainer) without them.")
        return Gradients(follow(model, timeout, patterns, group).tap)
    under_fabric = derives_from(model, "_FabricModule") or derives_from(optimizer, "_FabricOptimizer")
    model, optimizer, own_scaler = unwrap(model, optimizer)
    if own_scaler is not None and scaler is not None and scaler is not own_scaler:
        raise BadValueError(
            "this optimizer's wrapper scales the loss with a scaler of its own. Attach without scaler=."
        )
    fresh.keep(patterns)
    tap = connect(fresh, model, optimizer, scaler=own_scaler or scaler, group=group)
    if under_fabric:
        follow_direct_steps(tap)
    tap.keep(patterns)
    tap.timeout = timeout
    return Gradients(tap)


def follow(trainer: Any, timeout: float, keep: list[object], group: dist.ProcessGroup | None = None) -> Link:
    """The link to a trainer, which is made once. Collective only if it is made while the trainer trains."""
    link, kind = _links.get(id(trainer)), link_for(trainer)
    assert kind is not None
    if link is not None and not link.tap.detached:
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
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD

    with Call(Ranks(group, torch.device("cpu")), "attach()", "attaching", tap.timeout) as call:
        engine = detect(model, optimizer)
        existing = None if tap.trainer_steps else _taps.get(_key(engine))  # users hold a trainer's tap already
        if existing is not None and existing.is_bound and _key(existing.binding.engine) == _key(engine):
            engine = existing.binding.engine
        else:
            existing = None
        if scaler is not None and scaler.is_enabled() and not engine.takes_scaler:
            raise BadValueError(f"{engine.name} scales the loss itself. Attach without scaler=.")
        described = () if engine.staged else [(slot.names, slot.placement.shape) for slot in engine.slots]
        call.require_same((existing is None, described))
    if existing is None:
        ranks = Ranks(group, engine.device)
        catalog = exchange_catalog(
            ranks, engine.slots, staged=engine.staged, engine=f"{engine.name} (version {engine.version})"
        )
        if ranks.has_peers:  # a rank that owns no optimizer state cannot know
            engine.steps = int(ranks.max(torch.tensor([engine.steps])))
        number = 1
        if group is not None:
            number = _attachments[group] = _attachments.get(group, 0) + 1
        tap.bind(Binding(engine, ranks, catalog, f"attachment {number}"))
        _taps[_key(engine)] = tap
    if scaler is not None:
        engine.use_scaler(scaler)
    return existing or tap


def _key(engine: Engine) -> tuple[int, int]:
    return id(engine.model), id(engine.optimizer)
