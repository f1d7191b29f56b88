"""What several commands print."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence

from gradtap.findings.as_json import jsonable
from gradtap.text import listed


def json_text(**fields: object) -> str:
    return json.dumps(jsonable({"format_version": 1, **fields}), indent=2)


def tell_of_new_files(command: str, names: Sequence[str]) -> None:
    if names:
        print(f"gradtap {command}: the job has left new files: {listed(names, 10)}", file=sys.stderr)
