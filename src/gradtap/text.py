"""How gradtap writes numbers, lists and tables. Every message, command and report formats them here."""

from __future__ import annotations

import itertools
import re
from collections.abc import Container, Iterable, Sequence


def plural(count: int, noun: str) -> str:
    """`1 rank`, `4096 ranks`, `10,000 values`, `2 micro-batches`."""
    return (
        f"{count:{',' if count >= 10_000 else ''}} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"
    )


def listed(items: Sequence[object], limit: int = 5) -> str:
    """`a, b, c and 12 more`."""
    shown = ", ".join(printable(str(item)) for item in items[:limit])
    return shown + (f" and {len(items) - limit:,} more" if len(items) > limit else "")


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-2, 7`."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda at: at[1] - at[0])]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {', '.join(parts[:12])}{', ...' if len(parts) > 12 else ''}"


def format_bytes(nbytes: float) -> str:
    """`1.5 GB`, in powers of 1,000."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes:.0f} B"


def printable(text: str) -> str:
    """The text with its control characters escaped. Names come from files and models, and must not steer a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def table(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> str:
    """Rows in aligned columns. The columns in `left` are aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = [[(c.ljust if i in left else c.rjust)(widths[i]) for i, c in enumerate(row)] for row in rows]
    return "\n".join("  ".join(row).rstrip() for row in cells)


def unused(name: str, taken: Container[str]) -> str:
    return next(one for one in itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2))) if one not in taken)


def as_file_name(name: str) -> str:
    return re.sub(r"^\.|[^\w.-]", "_", name)
