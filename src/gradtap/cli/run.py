"""`gradtap run`: start a command so that every Python process in it watches, audits or saves what it trains."""

from __future__ import annotations

import argparse
import os
import shlex
import tempfile
from pathlib import Path

from gradtap.cli import values
from gradtap.errors import BadValueError
from gradtap.findings.warning import say
from gradtap.launch.launchers import launching
from gradtap.launch.orders import ATTACHED, FAILED, FINDINGS, Orders
from gradtap.launch.process import run_to_end
from gradtap.launch.supervision import NOTHING_TRAINED
from gradtap.logs.writer import LogWriter
from gradtap.verify.files import saved_steps

# As shells report them.
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126

_STEPS = 3
_WATCH_OPTIONS = ("activations", "by", "to", "updates", "ratios", "histograms", "noise", "background")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gradtap run [--watch DIRECTORY [options]] [--audit] [--guard] [--save DIRECTORY] -- COMMAND ..."
    parser.epilog = "Example: gradtap run --watch runs/a -- torchrun --nproc-per-node 8 train.py"
    add = parser.add_argument
    add("--watch", metavar="DIRECTORY", type=Path, help="where the log goes")
    add("--audit", action="store_true", help="keep the audit on, and tell of what it finds")
    add("--guard", action="store_true", help="skip the steps whose gradient spikes or is not finite")
    add("--every", default=1, metavar="N", type=int, help="record and audit every Nth step (default: 1)")
    add("--save", metavar="DIRECTORY", type=Path, help="save the first steps' gradients there, for `gradtap diff`")
    add("--steps", metavar="N", type=values.positive_int, help=f"how many steps to save (default: {_STEPS})")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="what starts the training")
    add = parser.add_argument_group("with --watch", argument_default=argparse.SUPPRESS).add_argument
    about = "also the outputs of the layers, or of the modules that match, and so the origin's module and sample"
    add("--activations", nargs="?", const="", action="append", metavar="GLOB", help=about)
    add("--by", type=_grouping, help="log groups in place of parameters: layer, group, or a depth such as 2")
    add("--to", action="append", choices=("tensorboard", "wandb", "trainer"), help="send the figures there too")
    add("--updates", action="store_true", help="also the size of each update, and Adam's surprise")
    add("--ratios", action="store_true", help="also the gradient's norm over the weight's")
    add("--histograms", action="store_true", help="also counts by sign and power of two")
    add("--noise", type=values.positive, metavar="N", help="also the noise scale, for N samples in a micro-batch")
    add("--foreground", dest="background", action="store_false", help="measure and write on the training thread")


def _grouping(text: str) -> str | int:
    if text not in ("layer", "group") and not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not layer, group, or a depth from 1")
    return int(text) if text.isdecimal() else text


def main(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise BadValueError("no command to run. Put it after --, as in: gradtap run --watch runs/a -- python train.py")
    orders = _orders(arguments, command)
    with tempfile.TemporaryDirectory(prefix="gradtap-run-", ignore_cleanup_errors=True) as folder:
        try:
            with launching(command, orders, Path(folder)) as launch:
                status = run_to_end(launch.command, launch.environment)
        except OSError as error:
            _say(f"cannot start {command[0]!r}: {error.strerror}.")
            return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        verb = "logged" if orders.watch else "saved" if orders.save else "audited" if orders.audit else "guarded"
        lost = f"no gradients were {verb}"
        if Path(folder, FINDINGS).exists():
            _say("the audit found a fault in this job. It is printed above.")
        elif Path(folder, ATTACHED).exists():
            pass
        elif Path(folder, FAILED).exists():
            _say(f"could not attach to the training, so {lost}. The reason is printed above.")
        else:
            _say(f"found nothing to attach to, so {lost}. {NOTHING_TRAINED}")
    return status


def _orders(arguments: argparse.Namespace, command: list[str]) -> Orders:
    options = {name: value for name, value in vars(arguments).items() if name in _WATCH_OPTIONS}
    if options and not arguments.watch:
        flag = next(iter(options)).replace("background", "foreground")
        raise BadValueError(f"--{flag} says what to log. Pass --watch DIRECTORY too, or leave it out.")
    if "activations" in options:
        options["activations"] = list(filter(None, options["activations"])) or True
    if not (arguments.watch or arguments.audit or arguments.save or arguments.guard):
        raise BadValueError("nothing to do. Pass --watch DIRECTORY, --audit, --guard or --save DIRECTORY.")
    if arguments.every < 1:
        raise BadValueError(f"--every must be a whole number of steps from 1, not {arguments.every}.")
    if arguments.steps and not arguments.save:
        raise BadValueError("--steps says how many steps to save. Pass --save DIRECTORY too, or leave it out.")
    watch, save = (_writable(path) if path else None for path in (arguments.watch, arguments.save))
    if watch:
        LogWriter(watch).require_ours()
    if save and saved_steps(save):
        raise BadValueError(f"{save} holds saved gradients already, which these would mix with. Choose another.")
    return Orders(
        watch=str(watch or ""),
        every=arguments.every,
        watch_options=options,
        command="--guard " * arguments.guard + f"-- {shlex.join(command)[:2000]}",
        guard=arguments.guard,
        audit=arguments.audit,
        save=str(save or ""),
        steps=arguments.steps or _STEPS,
    )


def _writable(directory: Path) -> Path:
    """Better now than as a warning after the model has loaded."""
    directory = directory.expanduser().absolute()
    nearest = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise BadValueError(f"cannot write to {directory}: {nearest} is not a writable directory. Choose another.")
    return directory


def _say(message: str) -> None:
    say(f"gradtap run: {message}")
