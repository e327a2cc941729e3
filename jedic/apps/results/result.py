"""What the writers ask of a result."""

from __future__ import annotations

from typing import Any, Sequence

from jedic.arrays import Array
from jedic.errors import listed

_SCORE_DIGITS = 6


class Result:
    """What a model made of one image. `names` are the names of its classes."""

    def to_json(self, names: Sequence[str] = ()) -> dict[str, Any]:
        """Return the keys that it adds to its frame's record."""
        raise NotImplementedError

    def describe(self, names: Sequence[str] = ()) -> str:
        """Return it in a line of text."""
        raise NotImplementedError

    def draw(self, image: Array, names: Sequence[str] = ()) -> Array:
        """Return the result drawn on a BGR copy of its image."""
        raise NotImplementedError

    def attachments(self) -> dict[str, Array]:
        """Return images to save beside the drawing, by the ending of their files' names."""
        return {}


def name_of(index: int, names: Sequence[str]) -> str:
    return names[index] if 0 <= index < len(names) else str(index)


def rounded(scores: Array) -> list[float]:
    values: list[float] = scores.astype(float).round(_SCORE_DIGITS).tolist()
    return values


def by_class(classes: Array, names: Sequence[str], **columns: Sequence[Any]) -> list[Any]:
    """Return a JSON object for each of `classes`, with its name and its entry in each column."""
    return [
        {"class": index, "name": name_of(index, names), **dict(zip(columns, values))}
        for index, *values in zip(classes.tolist(), *columns.values())
    ]


def scored_names(classes: Array, scores: Array, names: Sequence[str]) -> str:
    pairs = zip(classes.tolist(), scores)
    return listed(f"{name_of(index, names)} {score:.2f}" for index, score in pairs) or "nothing"
