"""Results of a whole image: its likeliest classes, or the model's outputs as they are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping, Sequence

import numpy as np

from jedic.apps.results.painting import WHITE, caption, label
from jedic.apps.results.result import Result, by_class, rounded, scored_names
from jedic.arrays import Array
from jedic.errors import listed


@dataclass(frozen=True, eq=False)
class Ranking(Result):
    """The likeliest classes of an image, best first."""

    classes: Array
    scores: Array

    def to_json(self, names: Sequence[str] = ()) -> dict[str, Any]:
        return {"top": by_class(self.classes, names, score=rounded(self.scores))}

    def describe(self, names: Sequence[str] = ()) -> str:
        return scored_names(self.classes, self.scores, names)

    def draw(self, image: Array, names: Sequence[str] = ()) -> Array:
        canvas, bottom = image.copy(), 0
        for index, score in zip(self.classes.tolist(), self.scores):
            bottom += label(canvas, caption(index, score, names), (0, bottom), WHITE, below=True)
        return canvas


@dataclass(frozen=True, eq=False)
class Features(Result):
    """Each output by its name, as a batch of one."""

    arrays: Mapping[str, Array]

    @property
    def vector(self) -> Array:
        """All of the numbers in a row: an embedding."""
        return np.concatenate([array.ravel() for array in self.arrays.values()])

    def to_json(self, names: Sequence[str] = ()) -> dict[str, Any]:
        rows = {name: x[0] if x.shape[:1] == (1,) else x for name, x in self.arrays.items()}
        return {"features": {name: row.tolist() for name, row in rows.items()}}

    def describe(self, names: Sequence[str] = ()) -> str:
        return listed(f"{name} {list(array.shape)}" for name, array in self.arrays.items())

    def draw(self, image: Array, names: Sequence[str] = ()) -> Array:
        return image.copy()
