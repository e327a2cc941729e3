"""Read a darknet cfg into sections whose values can name their own line."""

from __future__ import annotations

import logging
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Iterable, Iterator, NamedTuple

from jedic import limits
from jedic.errors import InputError, choose
from jedic.text import read_text

log = logging.getLogger(__name__)

_LARGEST = 2**31 - 1  # darknet's int
_NUMBER = re.compile(r"[-+]?([0-9]{1,40}\.?[0-9]{0,40}|\.[0-9]{1,40})([eE][-+]?[0-9]{1,3})?")
_SPELLINGS = {
    "avg": "avgpool",
    "conn": "connected",
    "conv": "convolutional",
    "gaussian_yolo": "Gaussian_yolo",
    "local_avg": "local_avgpool",
    "max": "maxpool",
    "network": "net",
    "normalization": "lrn",
    "silence": "empty",
    "soft": "softmax",
}


class Entry(NamedTuple):
    text: str
    line: int | None = None  # the zoo's sections come from no file


@dataclass
class Section:
    """One `[kind]` and its keys. It notes which keys were read, so that none is lost unseen."""

    kind: str
    source: str
    line: int | None = None
    entries: dict[str, list[Entry]] = field(default_factory=dict)
    _read: set[str] = field(default_factory=set, compare=False)

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def unread(self) -> list[str]:
        return [key for key in self.entries if key not in self._read]

    def place(self, key: str | None = None) -> str:
        line = self.entries[key][0].line if key in self.entries else self.line
        return self.source if line is None else f"{self.source}, line {line}"

    def fault(self, message: str, *hints: str, key: str | None = None) -> InputError:
        """Return an error about this section, or about one of its keys."""
        subject = f"[{self.kind}]"
        if key in self.entries:
            subject += f" {key}={_shorten(self.entries[key][0].text)}"
        return InputError(f"{self.place(key)}: {subject} {message}", *hints)

    def text(self, key: str) -> str | None:
        if key not in self.entries:
            return None
        first, *repeats = self.entries[key]
        if key not in self._read and (other := [e for e in repeats if e.text != first.text]):
            log.warning(
                "%s: %s is set again on line %s; as in darknet, the first value counts.",
                self.place(key), key, other[0].line,
            )  # fmt: skip
        self._read.add(key)
        return first.text

    def word(self, key: str, default: str, choices: Iterable[str]) -> str:
        text = self.text(key)
        try:
            return default if text is None else choose(key, _shorten(text), choices)
        except InputError as error:
            raise InputError(f"{self.place(key)}: {error.message}", *error.hints) from None

    def numbers(self, key: str) -> list[float]:
        if (text := self.text(key)) is None:
            raise self.fault(f"needs {key}.", f"Add a line {key}=... to that section.")
        words = [word.strip() for word in text.rstrip(", \t").split(",")]
        if not all(_NUMBER.fullmatch(word) and abs(float(word)) < 1e38 for word in words):
            raise self.fault("is not a number, or numbers joined by commas.", _FIX, key=key)
        return [float(word) for word in words]

    def integers(self, key: str, lowest: int = -_LARGEST) -> list[int]:
        values = self.numbers(key)
        if not all(value.is_integer() and lowest <= value <= _LARGEST for value in values):
            raise self.fault(f"must be whole, from {lowest} to {_LARGEST}.", _FIX, key=key)
        return [int(value) for value in values]

    def number(self, key: str, default: float) -> float:
        return self._only(key, self.numbers(key)) if key in self else default

    def integer(self, key: str, default: int | None = None, lowest: int = 1) -> int:
        """Return a whole number. Without a default, the key is required."""
        if key not in self and default is not None:
            return default
        return int(self._only(key, [*self.integers(key, lowest)]))

    def signed(self, key: str, default: int | None = None) -> int:
        return self.integer(key, default, -_LARGEST)

    def flag(self, key: str) -> bool:
        return self.signed(key, 0) != 0

    def _only(self, key: str, values: list[float]) -> float:
        if len(values) > 1:
            raise self.fault("must be one number.", "A decimal takes a point: 1.05.", key=key)
        return values[0]


_FIX = "Correct that line."


def read_cfg(path: Path) -> list[Section]:
    """Return a cfg's sections, `[net]` first."""
    text = read_text(path, "a darknet cfg")
    if re.search(r"(?im)^[ \t]*configs\s*[=:]\s*(#.*\s*)?\{", text):
        raise InputError(
            f"{path} is a JEDI configuration file, not a darknet cfg.",
            f"Give it with -c instead: jedic run -c {shlex.quote(str(path))}",
        )
    sections: list[Section] = []
    for number, line in _statements(text):
        key, equals, value = line.partition("=")
        if header := re.fullmatch(r"\[([^\[\]]*)\]", line):
            kind = "".join(header[1].lower().split())
            sections.append(Section(_SPELLINGS.get(kind, _shorten(kind)), str(path), number))
        elif sections and equals and re.fullmatch(r"\w{1,80}", key.strip()):
            entries = sections[-1].entries.setdefault(key.strip().lower(), [])
            entries.append(Entry(value.strip().strip("\"'").strip(), number))
        else:
            expected = "[section] or key=value" if sections else "[net], which opens a darknet cfg"
            raise InputError(
                f"{path}, line {number}: expected {expected}, but found {_shorten(line)!r}.",
                "Correct that line, or make it a comment with #.",
            )
        if len(sections) > limits.LAYERS:
            raise InputError(f"{path} has over {limits.LAYERS:,} layers.", "Check the file.")
    if not sections or sections[0].kind != "net":
        place = sections[0].place() if sections else path
        raise InputError(f"{place}: a darknet cfg must open with [net].", "Check the file.")
    return sections


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Yield the lines that say something: not comments, nor rules of dashes or dots."""
    for number, line in enumerate(text.replace("\u200b", "").split("\n"), 1):
        line = re.split("[#;]", line, maxsplit=1)[0].strip()
        if re.search(r"[^\W_]", line):
            yield number, line


def _shorten(text: str) -> str:
    return text if len(text) <= 60 else text[:57] + "..."
