"""`watch`: its arguments, and which watch may write to which directory."""

from __future__ import annotations

import gc
import numbers
import os
import weakref
from collections.abc import Iterable
from pathlib import Path

from gradtap.api.gradients import Gradients
from gradtap.api.view import View
from gradtap.errors import BadValueError
from gradtap.logs.loggers import loggers_for
from gradtap.logs.writer import LogWriter
from gradtap.monitors.arguments import monitored
from gradtap.monitors.turns import for_each_turn
from gradtap.monitors.watch_handle import Options, Watch
from gradtap.monitors.watch_outputs import Outputs
from gradtap.ops import arguments, statistics
from gradtap.ops.statistics import By
from gradtap.record.activations import module_names
from gradtap.text import as_file_name

# The latest watch of each directory. Its attachment's callbacks keep it alive.
_watches: weakref.WeakValueDictionary[str, Watch] = weakref.WeakValueDictionary()


def watch(
    grads: Gradients,
    directory: str | os.PathLike[str],
    every: int = 1,
    *,
    to: object = (),
    by: By = None,
    histograms: bool = False,
    ratios: bool = False,
    updates: bool = False,
    noise: float | None = None,
    background: bool = False,
    activations: bool | str | Iterable[str] = False,
) -> Watch:
    """Record the loss and the gradient's statistics in `directory/gradients.jsonl`, and warn of NaNs and spikes.

    All ranks must call it, at any moment; the first rank writes. The gradient is recorded as the script's clipping
    gets it, and that clipping as a factor. It adds a `before_step` hook, and sees the edits of the hooks that were
    added before it. An existing log is continued. If measuring or writing fails, it warns and training goes on.

    Args:
        grads: What `attach` or `select` returned.
        directory: Is made if need be. `gradtap report DIRECTORY` draws what is in it.
        every: Record the steps that are multiples of this.
        to: Where else the norms go: "tensorboard" (into `directory`), "wandb" (the active run), "trainer" (its own
            loggers), a `SummaryWriter`, a wandb run, or a list of these.
        by: Record groups in place of parameters, as `stats(by=...)` does. Warnings of NaNs still name parameters.
        histograms: Also record counts by sign and power of two.
        ratios: Also record the gradient's norm over the weight's norm.
        updates: Also record the update's norm over the weight's, and the gradient's over what Adam expected. That
            costs a copy of this rank's share of the master weights.
        noise: The number of samples in one rank's micro-batch. Also record the noise scale, and which rank and
            micro-batch brought the most. That costs a pass over each gradient that autograd hands over.
        background: Leave the figures on the device, for another thread to collect and write. Training then waits for
            neither the device, another rank nor the disk, and the log is a step or so behind.
        activations: Also record the size of some modules' outputs and of their gradients, and so name the module and
            the sample at a NaN or a spike: True for the blocks that `by="layer"` names, or globs of modules' names.

    Returns:
        A handle whose `log(name=value)` adds figures of your own, and whose `remove()`, on all ranks, ends the watch.
    """
    view = monitored(grads, "watch", "To set them against the weights, pass ratios=True.")
    if not isinstance(directory, str | os.PathLike):
        raise BadValueError(f"directory must be a path, not {type(directory).__name__}.")
    if isinstance(every, bool) or not isinstance(every, numbers.Integral) or every < 1:
        raise BadValueError(f"every must be a whole number of steps from 1, not {every!r}.")
    statistics.labels([], by)
    if isinstance(noise, bool) and noise:
        raise BadValueError("noise= takes the number of samples in one rank's micro-batch, such as noise=8.")
    batch_size = None if noise is None or noise is False else arguments.positive(noise, "noise")
    home = Path(directory).expanduser().absolute()
    LogWriter(home).require_ours()
    loggers = loggers_for(to, view.tap, home)
    view.tap.require_steps("watch()")
    flags = bool(histograms), bool(ratios), bool(updates)
    options = Options(int(every), by, *flags, batch_size, bool(background), _patterns(activations))
    if options.activations and view.tap.knows_model:
        module_names(view.tap.catalog.entries, options.activations)

    def make(view: View, turn: str) -> Watch:
        _make_way(folder := home / as_file_name(turn), view, options)
        outputs = Outputs(LogWriter(folder), loggers, options.every, options.background, turn)
        _watches[os.path.realpath(folder)] = made = Watch(view, outputs, options)
        return made

    return for_each_turn(view, make)


def _patterns(activations: object) -> tuple[str, ...] | None:
    if activations is None or isinstance(activations, bool):
        return () if activations else None
    patterns = tuple(activations) if isinstance(activations, list | tuple | set) else (activations,)
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise BadValueError(
            f"activations= takes True, or globs of modules' names such as '*.mlp', not {activations!r}."
        )
    return tuple(sorted(map(str, patterns)))


def _make_way(home: Path, view: View, options: Options) -> None:
    """Two watches cannot share a log. One that is repeated replaces itself, and a later run continues the log."""
    key = os.path.realpath(home)
    if key in _watches:
        gc.collect()  # The watch of a model that was discarded is no obstacle.
    if (other := _watches.get(key)) is None or not other.is_active:
        return
    if other.view.tap is view.tap and (other.view.chosen, other.options) == (view.chosen, options):
        other.remove()
    elif other.view.tap is view.tap or not other.has_begun:
        raise BadValueError(
            f"another watch writes to {home}, and their steps would overwrite each other. Give this one a directory of "
            "its own, or call remove() on the handle of the other."
        )
