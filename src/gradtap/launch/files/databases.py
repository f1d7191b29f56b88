"""SQLite opens its files from C, and keeps recent writes in further files beside them."""

import os
import shutil
import urllib.parse
from pathlib import Path
from typing import Any

from .overlay import STAND_IN, Overlay, resolved

_LOGS = ("-wal", "-journal")


def uri_for(files: Overlay, database: Any, is_uri: bool) -> str | None:
    """The URI to connect to in its place, unless it will do as it is."""
    name, query = os.fsdecode(database), dict[str, str]()
    if is_uri and name.startswith("file:"):
        parts = urllib.parse.urlsplit(name)
        name, query = urllib.parse.unquote(parts.path), dict(urllib.parse.parse_qsl(parts.query))
    if name in ("", ":memory:") or query.get("mode") == "memory" or not (path := resolved(name, None, follow=True)):
        return None
    is_old = files.existed(path) and path.is_file() and not files.is_gone(path) and not files.stand_in(path).exists()
    # A connection does not say whether it will write. A large database is taken for a data set.
    if is_old and (files.is_large(path) or not os.access(path.parent, os.W_OK)):
        query["mode"] = "ro"
    with files.locked("databases"):  # No process may connect to a copy that another is still making.
        target = Path(files.target(name, 0 if query.get("mode") == "ro" else os.O_RDWR | os.O_CREAT)).absolute()
        if target.name.endswith(files.suffix) and not files.has(STAND_IN, Path(f"{target}-shm")):
            for ending in *_LOGS, "-shm":
                files.note(STAND_IN, Path(f"{target}{ending}"))
            for ending in (one for one in _LOGS if is_old and Path(f"{path}{one}").exists()):
                shutil.copyfile(f"{path}{ending}", f"{target}{ending}")
    return f"{target.as_uri()}?{urllib.parse.urlencode(query)}"
