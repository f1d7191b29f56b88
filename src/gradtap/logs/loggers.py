"""Where `watch(to=...)` sends its figures. No client is imported until the first rank has something to send."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import os
import sys
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from gradtap.errors import BadValueError, GradtapError
from gradtap.ops.histograms import Histogram
from gradtap.step.tap import Tap

PREFIX = "gradtap/"


class Logger(Protocol):
    name: str
    is_the_scripts: bool
    """Whether it shares state with the script's own logging, and so must be called on the training thread."""

    def write(self, step: int, figures: dict[str, float], histograms: Mapping[str, Histogram]) -> None: ...


def loggers_for(to: object, tap: Tap, directory: Path) -> list[Logger]:
    """None is passed over, since scripts often make a writer on their first rank alone."""
    targets = to if isinstance(to, Iterable) and not isinstance(to, str) else [to]
    return [_logger(target, tap, directory) for target in targets if target is not None]


def _logger(target: Any, tap: Tap, directory: Path) -> Logger:
    if target == "trainer":
        if tap.is_bound and tap.trainer_log is None:
            raise BadValueError(
                "to='trainer' needs gradtap.attach(trainer), and this attachment has no trainer. Pass 'tensorboard', "
                "'wandb', a SummaryWriter or a wandb run."
            )
        return TrainerLoggers(tap)
    shift = tap.log_shift
    if target in ("tensorboard", "wandb"):
        if importlib.util.find_spec(target) is None:
            raise GradtapError(f"to={target!r} needs a package that is not installed: pip install {target}")
        return TensorBoard(None, directory, shift) if target == "tensorboard" else WeightsAndBiases(None, shift)
    if hasattr(target, "add_scalar"):
        return TensorBoard(target, directory, shift)
    if hasattr(target, "define_metric"):
        return WeightsAndBiases(target, shift)
    shown = repr(target) if isinstance(target, str) else f"a {type(target).__name__}"
    raise BadValueError(f"to= takes 'tensorboard', 'wandb', 'trainer', a SummaryWriter or a wandb run, not {shown}.")


class TrainerLoggers:
    name = "the trainer's loggers"
    is_the_scripts = True

    def __init__(self, tap: Tap) -> None:
        self._tap = tap

    def write(self, step: int, figures: dict[str, float], histograms: Mapping[str, Histogram]) -> None:
        if self._tap.trainer_log is None:
            raise GradtapError("this attachment has no trainer")
        self._tap.trainer_log(dict(figures), step)  # trainers add to the dict that they are given


class TensorBoard:
    name = "TensorBoard"
    is_the_scripts = False

    def __init__(self, writer: Any, directory: Path, shift: int) -> None:
        self._writer, self._directory, self._shift = writer, directory, shift

    def write(self, step: int, figures: dict[str, float], histograms: Mapping[str, Histogram]) -> None:
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # No purge_step: it would also hide what other writers put into this directory.
            self._writer = SummaryWriter(str(self._directory), max_queue=2 * len(figures) + 10)
            weakref.finalize(self, _close_quietly, self._writer)
        step += self._shift
        for tag, value in figures.items():
            self._writer.add_scalar(tag, value, step)
        for tag, histogram in histograms.items():
            counts, edges = _bins(histogram)
            middles = [(low + high) / 2 for low, high in itertools.pairwise(edges)]
            total, squares = (sum(n * x**power for n, x in zip(counts, middles, strict=True)) for power in (1, 2))
            self._writer.add_histogram_raw(
                tag, edges[0], edges[-1], sum(counts), total, squares, edges[1:], counts, step
            )
        self._writer.flush()  # the last steps before a crash are the ones that people look for


class WeightsAndBiases:
    """A run has one step counter, which the script or its trainer may rely on, so the figures bring their own axis."""

    name = "Weights & Biases"
    is_the_scripts = True

    def __init__(self, run: Any, shift: int) -> None:
        self._given, self._shift = run, shift
        self._run: Any = None
        self._open_row: int | None = None
        self._shared = False

    def write(self, step: int, figures: dict[str, float], histograms: Mapping[str, Histogram]) -> None:
        wandb = sys.modules.get("wandb")
        run = self._given or getattr(wandb, "run", None)
        if wandb is None or run is None:
            raise GradtapError("there is no active run; call wandb.init(...) on the first rank")
        if run is not self._run:
            run.define_metric(f"{PREFIX}step", hidden=True)
            run.define_metric(f"{PREFIX}*", step_metric=f"{PREFIX}step")
            self._run, self._open_row, self._shared = run, None, run.settings.mode == "shared"
        drawn = {tag: wandb.Histogram(np_histogram=_bins(histogram)) for tag, histogram in histograms.items()}
        values = {**figures, **drawn, f"{PREFIX}step": step + self._shift}
        if self._shared:
            # A run that several processes write has no counter to leave alone, and `run.step` raises.
            run.log(values, commit=True)
            return
        run.log({}, commit=False)  # On a finished run this raises at once, and `run.step` only after 30 s.
        # The figures join the script's own row. Only if it has logged nothing since does the counter move for them.
        if (row := run.step) == self._open_row:
            run.log({}, commit=True)
            row = run.step
        run.log(values, commit=False)
        self._open_row = row


def import_clients(loggers: Iterable[Logger]) -> None:
    """For the training thread. A loader's worker that is forked while another thread imports would hang on its lock.

    TensorBoard imports much at its first use. No writer is made for that, since W&B would take it for the script's.
    """
    if any(isinstance(logger, TensorBoard) for logger in loggers):
        importlib.import_module("torch.utils.tensorboard.summary").scalar(PREFIX, 0.0)
        importlib.import_module("tensorboard.compat").tf.io.gfile.exists(os.curdir)


def _bins(histogram: Histogram) -> tuple[list[int], list[float]]:
    """Counts and their edges along the number line, without the empty ends. Zeros share a bin with the tiniest."""
    upper = [*Histogram.edges[1:-1], 2 * Histogram.edges[-2]]
    edges = [*(-edge for edge in reversed(upper)), *upper]
    middle = histogram.negative[0] + histogram.zeros + histogram.positive[0]
    counts = [*reversed(histogram.negative[1:]), middle, *histogram.positive[1:]]
    filled = [at for at, count in enumerate(counts) if count] or [len(counts) // 2]
    return counts[filled[0] : filled[-1] + 1], edges[filled[0] : filled[-1] + 2]


def _close_quietly(writer: Any) -> None:
    with contextlib.suppress(OSError):  # `watch` has warned of it already
        writer.close()
