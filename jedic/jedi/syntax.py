"""Read libconfig files into groups whose values can name their own line."""

from __future__ import annotations

import io
import re
import shlex
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterable, Iterator, NamedTuple

import libconf

from jedic.errors import InputError, choose, first_line, suggest
from jedic.limits import whole_number
from jedic.text import read_text

_SYNTAX = 'A setting looks like key = "value"; with straight quotes. Check the brackets too.'


class ConfigValue(NamedTuple):
    value: Any
    place: str  # file and line


class Group:
    """The settings between two braces. It notes which were read, so that none is lost unseen."""

    def __init__(self, place: str) -> None:
        self.place = place
        self.settings: dict[str, ConfigValue] = {}
        self._asked: set[str] = set()

    def __contains__(self, key: str) -> bool:
        self._asked.add(key)
        return key in self.settings

    def unread(self) -> dict[str, str]:
        """Return the keys that nothing asked for, each with a hint at the one that was meant."""
        return {key: suggest(key, self._asked) for key in self.settings if key not in self._asked}

    def where(self, key: str) -> str:
        return self.settings[key].place if key in self.settings else self.place

    def fault(self, key: str, message: str, *hints: str) -> InputError:
        return InputError(f"{self.where(key)}: {key} {message}", *hints)

    def missing(self, key: str) -> InputError:
        near = suggest(key, set(self.settings) - self._asked).replace("Did you mean", "Is it")
        return self.fault(key, "is missing from this group.", near, f'Add: {key} = "...";')

    @contextmanager
    def locating(self, key: str) -> Iterator[None]:
        """Put a key's line before any error about its value."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.where(key)}: {error.message}", *error.hints) from None

    def groups(self, key: str) -> list[Group]:
        if key not in self:
            raise self.missing(key)
        value = self.settings[key].value
        groups = list(value) if isinstance(value, tuple) else [value]
        if not groups or not all(isinstance(group, Group) for group in groups):
            raise self.fault(key, "must hold settings in braces.", _SYNTAX)
        return groups

    def text(self, key: str) -> str:
        """Return a value, or nothing. JEDI quotes numbers and lists; here they may be bare too."""
        value = self.settings[key].value if key in self else ""
        parts = value if isinstance(value, (list, tuple)) else [value]
        if not all(isinstance(part, (str, int, float)) and "\0" not in str(part) for part in parts):
            raise self.fault(key, "must be text or a number.", _SYNTAX)
        return ",".join(map(str, parts)).strip()

    def items(self, key: str) -> list[str]:
        text = self.text(key).rstrip(", \t")
        return [item.strip() for item in text.split(",")] if text else []

    def word(self, key: str, default: str, choices: Iterable[str]) -> str:
        text = self.text(key)
        with self.locating(key):
            return choose(key, text, choices) if text else default

    def words(self, key: str, choices: Iterable[str]) -> list[str]:
        items = self.items(key)
        with self.locating(key):
            return [choose(f"item of {key}", item, choices) for item in items]

    def number(self, key: str, lowest: int, highest: int) -> int | None:
        text = self.text(key)
        with self.locating(key):
            return whole_number(key, text, lowest, highest) if text else None

    def numbers(self, key: str, lowest: int, highest: int, most: int) -> list[int]:
        """Return up to `most` numbers of a list. Real files have more, which nothing reads."""
        items = self.items(key)[:most]
        with self.locating(key):
            return [whole_number(f"an item of {key}", item, lowest, highest) for item in items]

    def path(self, key: str) -> Path | None:
        text = self.text(key)
        return Path(re.sub("^~(?=/|$)", lambda _: str(Path.home()), text)) if text else None


class _Parser(libconf.Parser):  # type: ignore[misc]
    """libconf's own keeps no lines, and lets the last of two equal keys win in silence."""

    def setting_list_or_empty(self) -> Group:
        group = Group(_place(self.tokens.tokens[max(self.tokens.position - 1, 0)]))
        while (token := self.tokens.peek()) and (pair := self.setting()):
            key, setting = pair[0].lower(), ConfigValue(pair[1], _place(token))
            if group.settings.setdefault(key, setting).value != setting.value:
                raise InputError(
                    f"{setting.place}: {key} is set again, after {group.where(key)}.",
                    "Remove one of the two.",
                )
        return group


def read_configs(path: Path, what: str) -> Group:
    """Return the group `configs`, which holds everything in JEDI's files."""
    text = read_text(path, what).replace("\u200b", "")
    if re.search(r"(?im)^[ \t]*\[[ \t]*net(work)?[ \t]*\]", text):
        raise InputError(
            f"{path} is a darknet cfg, not {what}.",
            "Name it as cfg_path in a JEDI file, or compile it directly: "
            f"jedic compile {shlex.quote(str(path))}",
        )
    try:
        tokens = libconf.TokenStream.from_file(io.StringIO(text), str(path))
        root = _Parser(tokens).parse() if tokens.tokens else Group(str(path))
    except (libconf.ConfigParseError, ValueError, RecursionError) as error:
        raise InputError(_syntax_error(path, first_line(error)), _SYNTAX) from None
    if "configs" not in root:
        raise InputError(f"{path} is not {what}: it has no configs = {{...}}.", "Check the path.")
    return root.groups("configs")[0]


def _place(token: Any) -> str:
    return f"{token.filename}, line {token.row}"


def _syntax_error(path: Path, reason: str) -> str:
    if place := re.search(r"row (\d+), column (\d+)", reason):
        return f"{path}, line {place[1]}: cannot read what starts at column {place[2]}."
    if reason.startswith("Unexpected end"):
        return f"{path} ends before its last setting or bracket does."
    return f"{path} is not in libconfig's syntax: {reason[:200]}."
