"""`gradtap run`: start a command so that every Python process in it watches what it trains."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path

from gradtap.errors import BadValueError
from gradtap.inject.process import STARTUP, run_to_end
from gradtap.inject.worker import DIRECTORY, EVERY, FAILED, NOTES, WATCHED
from gradtap.monitor.log import LogWriter

# As shells report them.
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gradtap run --watch DIRECTORY [--every N] -- COMMAND ..."
    parser.epilog = "Example: gradtap run --watch runs/a -- torchrun --nproc-per-node 8 train.py"
    parser.add_argument("--watch", required=True, metavar="DIRECTORY", type=Path, help="where the log goes")
    parser.add_argument("--every", default=1, metavar="N", type=int, help="record every Nth step (default: 1)")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="what starts the training")


def main(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise BadValueError("no command to run. Put it after --, as in: gradtap run --watch runs/a -- python train.py")
    if arguments.every < 1:
        raise BadValueError(f"--every must be a whole number of steps from 1, not {arguments.every}.")
    directory = arguments.watch.expanduser().absolute()
    _require_writable(directory)
    with tempfile.TemporaryDirectory(prefix="gradtap-run-", ignore_cleanup_errors=True) as notes:
        path = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
        settings = {"PYTHONPATH": path, DIRECTORY: str(directory), EVERY: str(arguments.every), NOTES: notes}
        try:
            status = run_to_end(command, {**os.environ, **settings})
        except OSError as error:
            _say(f"cannot start {command[0]!r}: {error.strerror}.")
            return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        if not Path(notes, WATCHED).exists():
            _say(
                "could not attach to the training, so no gradients were logged. The reason is printed above."
                if Path(notes, FAILED).exists()
                else "found nothing to attach to, so no gradients were logged. No trainer, DeepSpeed engine or torch "
                "optimizer began to train, or Python ran where PYTHONPATH does not reach: with -E, -I or -S, in a "
                "container, or in a queued job."
            )
    return status


def _require_writable(directory: Path) -> None:
    """Better now than as a warning after the model has loaded."""
    nearest = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise BadValueError(f"cannot write to {directory}: {nearest} is not a writable directory. Choose another.")
    LogWriter(directory).require_ours()


def _say(message: str) -> None:
    print(f"gradtap run: {message}", file=sys.stderr)
