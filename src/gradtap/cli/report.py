"""`gradtap report`: gradient logs as one HTML file that opens offline."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
from pathlib import Path

from gradtap.errors import BadValueError, GradtapError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="+",
        type=Path,
        metavar="DIRECTORY",
        help="a directory that gradtap.watch wrote to, or its gradients.jsonl; several are overlaid",
    )
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("report.html"), metavar="FILE", help="default: %(default)s"
    )


def main(arguments: argparse.Namespace) -> int:
    if missing := [name for name in ("numpy", "plotly") if importlib.util.find_spec(name) is None]:
        raise GradtapError(f"the report needs {' and '.join(missing)}: pip install {' '.join(missing)}")
    from gradtap.monitor.report.page import build_page

    output, runs = arguments.output, list(dict.fromkeys(arguments.runs))
    if output.suffix == ".jsonl" or os.path.realpath(output) in map(os.path.realpath, runs):
        raise BadValueError(f"-o {output} would put the page in the place of a log. Name an .html file.")
    page = build_page(runs)
    try:
        _write(output, page.encode(errors="replace"))
    except OSError as error:
        raise BadValueError(f"cannot write {output}: {error.strerror or error}.") from error
    print(f"Wrote {output} ({len(page) / 1e6:.1f} MB).")
    return 0


def _write(path: Path, data: bytes) -> None:
    """An earlier report stays whole if this one cannot be written."""
    if path.exists() and not path.is_file():
        path.write_bytes(data)  # a device or a pipe must not be replaced; a directory raises
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
