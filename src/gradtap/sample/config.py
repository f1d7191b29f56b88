"""Reads a config file, in JSON or YAML, as people have it, and keeps a list of all that is changed in it."""

from __future__ import annotations

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gradtap.errors import BadValueError, UnsupportedError

_MAX_BYTES = 1 << 20

# hjson, the parser that DeepSpeed itself uses, takes an unknown word for a string that runs to the end of the line. So
# the words that logs and Python put there are translated first. Strings and comments are matched to pass over them.
_WORDS = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]"}
_TOKEN = re.compile(
    r"""  "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*' | (?:\#|//)[^\n]* | /\*.*?\*/
        | (?<![^\s:,\[(]) (?P<word> True | False | None | auto | -?inf | -?Infinity | nan | NaN ) (?![^\s,}\])#/])
        | (?P<bracket> (?<=[\s:])\((?=[\d\s.,e+-]+\)) | (?<=\d)\)(?=\s*[,}]) )
    """,
    re.VERBOSE | re.DOTALL,
)
# hjson would take such a file too, and lose its nesting without a word.
_ACCELERATE_YAML = re.compile(rb"^distributed_type *:", re.MULTILINE)
_YAML_MEND = "Look there and a line above for a tab, a no-break space, or a missing colon or quote."
_NUMBER = re.compile(r"[-+]?((\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)", re.IGNORECASE)


class Config:
    """Keys are dotted paths. A value of null counts as absent."""

    def __init__(self, values: dict[str, Any], source: str | None = None) -> None:
        self.values, self.source = values, source
        self.changes: list[str] = []
        self.replaced: list[str] = []
        """The keys whose value, as the user gave it, will not run."""
        self.as_written: Config | None = None
        """The file as DeepSpeed's own reader takes it, if that can read it."""

    @classmethod
    def of_stage(cls, stage: int) -> Config:
        return cls({"zero_optimization": {"stage": stage}})

    @classmethod
    def read(cls, path: Path) -> Config:
        try:
            with path.open("rb") as file:
                data = file.read(_MAX_BYTES + 1)
        except OSError as error:
            raise BadValueError(f"cannot read {path}: {error.strerror}.") from error
        if len(data) > _MAX_BYTES:
            raise BadValueError(f"{path} is larger than 1 MB, so it is no DeepSpeed config and no Accelerate config.")
        is_yaml = path.suffix.lower() in (".yaml", ".yml") or _ACCELERATE_YAML.search(data)
        values, written = (_parse_yaml(data, path), None) if is_yaml else _parse(_decode(data), path)
        if not isinstance(values, dict) or not values:
            raise BadValueError(f"{path} holds no settings, so it is no DeepSpeed config and no Accelerate config.")
        config = cls(values, str(path))
        config.as_written = cls(written) if isinstance(written, dict) else None
        return config

    def get(self, key: str) -> Any:
        node: Any = self.values
        for depth, part in enumerate(parts := key.split(".")):
            if node is None:
                break
            if not isinstance(node, dict):
                raise self.wrong(".".join(parts[:depth]), "an object, in { }")
            node = node.get(part)
        return node

    def set(self, key: str, value: object, reason: str, *, same: bool = False) -> None:
        """None removes the key. `same` says that the new value is another way to write the old."""
        if (old := self.get(key)) == value and type(old) is type(value):
            return
        self.put(key, value)
        if old not in (None, "auto", value) and not same:
            self.replaced.append(key)
        before = "" if old is None or isinstance(old, dict) else f"{_shown(old)} -> "
        self.changes.append(f"{key}: {before}{'removed' if value is None else _shown(value)} ({reason})")

    def put(self, key: str, value: object) -> None:
        """As `set`, for a value that the user asked for and that is therefore no change."""
        *sections, last = key.split(".")
        node = self.values
        for section in sections:
            node[section] = node.get(section) or {}
            node = node[section]
        if value is None:
            del node[last]
        else:
            node[last] = value

    def leaves(self, node: dict[str, Any] | None = None, prefix: str = "") -> Iterator[tuple[str, Any]]:
        for name, value in list((self.values if node is None else node).items()):
            if isinstance(value, dict):
                yield from self.leaves(value, f"{prefix}{name}.")
            elif "." not in name:  # no setting has a dot in its name
                yield prefix + name, value

    # These return None for "auto" too.

    def flag(self, key: str) -> bool | None:
        value = self._checked(key, "true or false", lambda value: value in (True, False))
        return None if value is None else bool(value)

    def whole(self, key: str, low: int, high: float = math.inf) -> int | None:
        expected = f"a whole number of {low} or more" if high == math.inf else f"a whole number from {low} to {high}"
        value = self._checked(key, expected, lambda value: type(value) is int and low <= value <= high)
        return None if value is None else int(value)

    def number(self, key: str) -> float | None:
        value = self._checked(key, "a number of 0 or more", lambda value: type(value) in (int, float) and value >= 0)
        return None if value is None else float(value)

    def choice(self, key: str, *choices: str) -> str | None:
        value = self._checked(key, f"one of {', '.join(choices)}", lambda value: value in choices)
        return None if value is None else str(value)

    def wrong(self, key: str, expected: str) -> BadValueError:
        return BadValueError(f"{self.source}: {key} must be {expected}, not {_shown(self.get(key))}.")

    def _checked(self, key: str, expected: str, is_right: Callable[[Any], bool]) -> Any:
        if (value := self.get(key)) is None or value == "auto":
            return None
        if not is_right(value):
            raise self.wrong(key, expected)
        return value


def _decode(data: bytes) -> str:
    """Anything outside ASCII is in a comment or a path, so a legacy encoding does no harm."""
    text = data.decode(json.detect_encoding(data), errors="replace")
    return re.sub(r"\r\n?", "\n", text).replace("\u00a0", " ").lstrip("\ufeff")


def _parse(text: str, path: Path) -> tuple[Any, Any]:
    """As it is meant, and as hjson alone takes it."""
    try:
        import hjson
    except ImportError as error:
        raise UnsupportedError("reading a config needs hjson, as DeepSpeed does. Run: pip install hjson") from error

    def translate(match: re.Match[str]) -> str:
        word = match["word"] or match["bracket"]
        return _WORDS.get(word, f'"{word}"') if word else match[0]

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        names = [name for name, _ in pairs]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise BadValueError(f"{path}: {repeated} is given twice. DeepSpeed refuses that; keep one.")
        return {name: _plain(value) for name, value in pairs}

    log_prefix = r"\A([^{]*?)[^\n{]*\bjson = (?=\{)"
    text = re.sub(log_prefix, lambda match: "\n" * match[1].count("\n"), text)
    text = re.sub(r"^```\w*[ \t]*$", "", text, flags=re.MULTILINE)  # from a chat or an issue
    written = None
    try:
        with contextlib.suppress(hjson.HjsonDecodeError, IndexError):
            written = hjson.loads(text)
        return hjson.loads(_TOKEN.sub(translate, text), object_pairs_hook=without_repeats), written
    except hjson.HjsonDecodeError as error:
        raise BadValueError(
            f"{path}, line {error.lineno}: {error.msg}. A config is JSON, or YAML in a file named *.yaml."
        ) from error
    except (OverflowError, RecursionError, IndexError) as error:
        raise BadValueError(f"{path} cannot be read as JSON: {error}.") from error


def _parse_yaml(data: bytes, path: Path) -> Any:
    try:
        import yaml
    except ImportError as error:
        raise UnsupportedError(f"reading {path} needs PyYAML, the extra `yaml`. Run: pip install pyyaml") from error

    try:
        # A Markdown fence is dropped. The values go by way of JSON, as they will to the ranks, so dates become strings.
        text = json.dumps(yaml.safe_load(re.sub(rb"(?m)^```\w*\s*?$", b"", data)), default=str)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BadValueError(f"{path}{line} is not valid YAML: {error.problem}. {_YAML_MEND}") from error
    except yaml.YAMLError as error:
        raise BadValueError(f"{path} is not text in UTF-8, or has control characters. Save it as UTF-8.") from error
    except (TypeError, ValueError, RecursionError) as error:
        raise BadValueError(f"{path} holds more than plain settings: {error}.") from error
    return json.loads(text, object_pairs_hook=lambda pairs: {name: _plain(value) for name, value in pairs})


def _plain(value: Any) -> Any:
    """Numbers and truth values in quotes become what they say, and 2e8 an integer."""
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        value = float(value.replace("_", ""))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _shown(value: object) -> str:
    text = str(value) if isinstance(value, float) else json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
