"""`gradtap run`: start a command so that every Python process in it watches, audits or saves what it trains."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path

from gradtap.cli import values
from gradtap.errors import BadValueError
from gradtap.launch.launchers import launching
from gradtap.launch.orders import ATTACHED, FAILED, FINDINGS, Orders
from gradtap.launch.process import run_to_end
from gradtap.launch.supervision import NOTHING_TRAINED
from gradtap.logs.writer import LogWriter
from gradtap.verify.files import saved_steps

# As shells report them.
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126

_STEPS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gradtap run [--watch DIRECTORY] [--audit] [--every N] [--save DIRECTORY [--steps N]] -- COMMAND ..."
    parser.epilog = "Example: gradtap run --watch runs/a -- torchrun --nproc-per-node 8 train.py"
    add = parser.add_argument
    add("--watch", metavar="DIRECTORY", type=Path, help="where the log goes")
    add("--audit", action="store_true", help="keep the audit on, and tell of what it finds")
    add("--every", default=1, metavar="N", type=int, help="record and audit every Nth step (default: 1)")
    add("--save", metavar="DIRECTORY", type=Path, help="save the first steps' gradients there, for `gradtap diff`")
    add("--steps", metavar="N", type=values.positive_int, help=f"how many steps to save (default: {_STEPS})")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="what starts the training")


def main(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise BadValueError("no command to run. Put it after --, as in: gradtap run --watch runs/a -- python train.py")
    orders = _orders(arguments)
    with tempfile.TemporaryDirectory(prefix="gradtap-run-", ignore_cleanup_errors=True) as folder:
        try:
            with launching(command, orders, Path(folder)) as launch:
                status = run_to_end(launch.command, launch.environment)
        except OSError as error:
            _say(f"cannot start {command[0]!r}: {error.strerror}.")
            return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        lost = f"no gradients were {'logged' if orders.watch else 'saved' if orders.save else 'audited'}"
        if Path(folder, FINDINGS).exists():
            _say("the audit found a fault in this job. It is printed above.")
        elif Path(folder, ATTACHED).exists():
            pass
        elif Path(folder, FAILED).exists():
            _say(f"could not attach to the training, so {lost}. The reason is printed above.")
        else:
            _say(f"found nothing to attach to, so {lost}. {NOTHING_TRAINED}")
    return status


def _orders(arguments: argparse.Namespace) -> Orders:
    if not (arguments.watch or arguments.audit or arguments.save):
        raise BadValueError("nothing to do. Pass --watch DIRECTORY, --audit or --save DIRECTORY.")
    if arguments.every < 1:
        raise BadValueError(f"--every must be a whole number of steps from 1, not {arguments.every}.")
    if arguments.steps and not arguments.save:
        raise BadValueError("--steps says how many steps to save. Pass --save DIRECTORY too, or leave it out.")
    watch, save = (_writable(path) if path else None for path in (arguments.watch, arguments.save))
    if watch:
        LogWriter(watch).require_ours()
    if save and saved_steps(save):
        raise BadValueError(f"{save} holds saved gradients already, which these would mix with. Choose another.")
    return Orders(str(watch or ""), arguments.every, arguments.audit, str(save or ""), arguments.steps or _STEPS)


def _writable(directory: Path) -> Path:
    """Better now than as a warning after the model has loaded."""
    directory = directory.expanduser().absolute()
    nearest = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise BadValueError(f"cannot write to {directory}: {nearest} is not a writable directory. Choose another.")
    return directory


def _say(message: str) -> None:
    print(f"gradtap run: {message}", file=sys.stderr)
