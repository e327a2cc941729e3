"""The kinds of failure that users see, and help with wording them."""

from __future__ import annotations

from typing import Iterable


class JedicError(Exception):
    """A failure that is explained to the user. The command exits with status 1.

    The message says what went wrong; each hint is a further line, the last one the next step.
    """

    def __init__(self, message: str, *hints: str) -> None:
        self.message = message
        self.hints = tuple(hint for hint in hints if hint)
        super().__init__("\n  ".join([message, *self.hints]))


class InputError(JedicError):
    """A fault in a file, option or array that the user gave. The command exits with status 2."""


class Unavailable(JedicError):
    """This machine lacks a library or device that a back end needs."""


def wrong_kind(value: object, what: str, hint: str) -> InputError:
    """Return the error for an argument that is not `what`, such as "a graph"."""
    return InputError(f"a value of type {type(value).__name__} is not {what}.", hint)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a hint that names the closest choice, or nothing when none is close."""
    from difflib import get_close_matches  # every start of jedic imports this module

    by_lower_case = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower(), by_lower_case, n=1)
    return f"Did you mean {by_lower_case[close[0]]}?" if close else ""


def choose(kind: str, word: str, choices: Iterable[str]) -> str:
    """Return the choice that `word` spells in any letter case, or refuse it."""
    choices = list(choices)
    for choice in choices:
        if choice.lower() == word.strip().lower():
            return choice
    raise InputError(
        f"unknown {kind} {word!r}.", suggest(word, choices), f"Choose from: {', '.join(choices)}."
    )


def listed(names: Iterable[object], most: int = 6) -> str:
    """Join names for a message, counting those beyond the first few."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def first_line(error: BaseException) -> str:
    """Return the gist of another library's exception."""
    return str(error).strip().split("\n")[0] or type(error).__name__
