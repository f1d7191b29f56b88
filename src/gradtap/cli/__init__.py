"""The `gradtap` command. Each subcommand is a module with `add_arguments(parser)` and `main(arguments) -> int`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import gradtap
from gradtap.errors import GradtapError

COMMANDS = {
    "run": "watch, audit or save the gradients of a training command, without editing its script",
    "report": "turn gradient logs into one HTML file",
    "check": "find out whether your script, or a config, trains on the right gradient",
    "diff": "compare two files or directories of saved gradients",
    "compare": "measure or estimate each engine's step time and memory",
}

BAD_INPUT = 2


def parse(words: Sequence[str]) -> argparse.Namespace:
    argv = list(words)
    parser = argparse.ArgumentParser(prog="gradtap", description=gradtap.__doc__)
    parser.add_argument("--version", action="version", version=f"gradtap {gradtap.__version__}")
    commands = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if argv[:1] == [name]:  # only the chosen command's imports are paid for
            module = importlib.import_module(f"gradtap.cli.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(main=module.main)
            if name == "check":  # argparse cannot tell a command after -- from the optional file
                argv, command = module.split_command(argv)
                subparser.set_defaults(command=command)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    try:
        return int(arguments.main(arguments))
    except GradtapError as error:
        print(f"gradtap {arguments.subcommand}: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
