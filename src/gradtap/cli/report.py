"""`gradtap report`: the findings of gradient logs, and one HTML file that opens offline, or a page that follows."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from gradtap.cli.output import json_text
from gradtap.errors import BadValueError, GradtapError
from gradtap.logs.format import origin_as_json
from gradtap.logs.incidents import Incident
from gradtap.logs.reader import Log, NoStepsError, logs_in, read_runs
from gradtap.report.review import BADGES, UNFOLDED, Review, labelled, labels_for, review
from gradtap.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="+",
        type=Path,
        metavar="DIRECTORY",
        help="a directory that gradtap.watch wrote to, or its gradients.jsonl; several are overlaid, with those inside",
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="the page (default: report.html)")
    parser.add_argument(
        "--json", action="store_true", help="print all findings as JSON; a page is written only with -o"
    )
    parser.add_argument(
        "--follow", action="store_true", help="serve the page on 127.0.0.1 and keep it current, until Ctrl-C"
    )
    parser.add_argument("--port", type=int, metavar="N", help="the port for --follow (default: a free one)")


def main(arguments: argparse.Namespace) -> int:
    if arguments.follow:
        return _follow(arguments)
    if arguments.port is not None:
        raise BadValueError("--port is for the server of --follow. Add --follow, or leave --port out.")
    paths = logs_in(arguments.runs)
    output = arguments.output or (None if arguments.json else Path("report.html"))
    origins: list[Path] = []

    def runs() -> Iterator[tuple[Log, str]]:
        """Only one file is in memory at a time."""
        for path, label in zip(paths, labels_for(paths), strict=True):
            try:
                logs = read_runs(path)
            except NoStepsError as error:
                if path in arguments.runs or (path == paths[-1] and not origins):
                    raise
                print(f"gradtap report: leaving one out. {printable(str(error))}", file=sys.stderr)
                continue
            for run in labelled(logs, label):
                origins.append(path)
                yield run

    reviews, size = _draw(paths, runs(), output) if output else (list(itertools.starmap(review, runs())), 0)
    if arguments.json:
        found = [_run_as_json(path, one) for path, one in zip(origins, reviews, strict=True)]
        print(json_text(page=output and str(output), runs=found))
        return 0
    lines = [*itertools.chain.from_iterable(map(_lines, reviews)), f"Wrote {output} ({size / 1e6:.1f} MB)."]
    encoding = sys.stdout.encoding or "utf-8"  # A name may have letters that the terminal lacks.
    print("\n".join(map(printable, lines)).encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _follow(arguments: argparse.Namespace) -> int:
    if arguments.json or arguments.output:
        raise BadValueError("--follow serves the page, and writes no file and no JSON. Leave out -o and --json.")
    _require_extra()
    from gradtap.report.following import Follower
    from gradtap.report.server import ReportServer

    # Ctrl-C is the way to end it, and no failure.
    with contextlib.suppress(KeyboardInterrupt), ReportServer(Follower(arguments.runs), arguments.port or 0) as server:
        print(f"The report is at {server.url} until you press Ctrl-C.", flush=True)
        server.serve_forever()
    return 0


def _require_extra() -> None:
    if missing := [name for name in ("numpy", "plotly") if importlib.util.find_spec(name) is None]:
        raise GradtapError(f"the report needs {' and '.join(missing)}: pip install {' '.join(missing)}")


def _draw(paths: Sequence[Path], runs: Iterator[tuple[Log, str]], output: Path) -> tuple[Sequence[Review], int]:
    """Writes the page, and returns its size too."""
    _require_extra()
    from gradtap.report.page import build_page, page_data
    from gradtap.report.summary import summarise

    if output.suffix == ".jsonl" or os.path.realpath(output) in map(os.path.realpath, paths):
        raise BadValueError(f"-o {output} would put the page in the place of a log. Name an .html file.")
    summaries = [summarise(log, label, len(paths)) for log, label in runs]
    page = build_page(page_data(summaries)).encode(errors="replace")
    try:
        _write(output, page)
    except OSError as error:
        raise BadValueError(f"cannot write {output}: {error.strerror or error}.") from error
    return summaries, len(page)


def _lines(run: Review) -> Iterator[str]:
    yield f"{run.label}: {run.facts}"
    width = max((len(BADGES[message.kind]) for message in run.messages), default=0)
    for kind, alike in itertools.groupby(run.messages, lambda message: message.kind):
        texts = [message.text for message in alike]
        yield from (f"  {BADGES[kind]:{width}}  {text}" for text in texts[:UNFOLDED])
        if len(texts) > UNFOLDED:
            count = sum(finding.kind == kind for finding in run.findings) or len(texts)
            yield f"  {'':{width}}  The page and --json have {count - UNFOLDED:,} more of this kind."
    yield ""


def _run_as_json(path: Path, run: Review) -> dict[str, object]:
    findings = [_finding_as_json(finding) for finding in sorted(run.findings, key=lambda finding: finding.first)]
    notes = [message.text for message in run.messages if message.kind in ("clip", "note")]
    return {"label": run.label, "path": str(path), "findings": findings, "notes": notes}


def _finding_as_json(finding: Incident) -> dict[str, object]:
    found: dict[str, object] = {"kind": finding.kind, "first": finding.first, "last": finding.last}
    if finding.kind == "spike":
        found |= {"peak": finding.peak, "times": finding.times, "in_total": finding.size[0]}
    elif finding.kind in ("nonfinite", "overflow"):
        found |= {"began_in": finding.names[: finding.began_in]}
    elif finding.kind == "audit":
        found |= {"audit_kind": finding.audit_kind}
    if source := finding.source:
        found |= {"largest": {"step": source.step, **source.largest._asdict(), "stands_out": source.stands_out}}
    if finding.origin:
        found |= {"origin": origin_as_json(finding.origin)}
    return {**found, "message": str(finding), "names": finding.names}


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
