"""What every command prints under `--json`."""

from __future__ import annotations

import json

from gradtap.findings.as_json import jsonable


def json_text(**fields: object) -> str:
    return json.dumps(jsonable({"format_version": 1, **fields}), indent=2)
