"""Measures over many images, from a small mark for each, so that images can be resampled."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Mapping, Sequence

import numpy as np

from jedic.arrays import Array

OVERLAPS = np.linspace(0.5, 0.95, 10)  # COCO's thresholds
_RECALLS = np.linspace(0, 1, 101)
_AT_ONCE = 2**17  # detections, over all the draws that are worked out together


class Mark:
    """What one image adds to one measure."""

    @property
    def cases(self) -> float:
        """How many things in it are right or wrong. A matter of degree has infinitely many."""
        return math.inf

    @staticmethod
    def total(marks: Sequence[Any], counts: Array) -> Array:
        """Return the measure for each row of `counts`, which says how often each image is taken.

        It is NaN where those images hold nothing to measure.
        """
        raise NotImplementedError


Marks = Mapping[str, Mark]  # by the measure's name, the main one first


class Scorecard:
    """The marks of a run's images."""

    def __init__(self) -> None:
        self._images: list[Marks] = []

    def __len__(self) -> int:
        return len(self._images)

    def add(self, marks: Marks) -> None:
        self._images.append(marks)

    def scores(self) -> dict[str, float]:
        """Return each measure for which the images hold any evidence."""
        names = dict.fromkeys(name for marks in self._images for name in marks)
        totals = {name: self._total(name, np.ones((1, len(self)), int)) for name in names}
        return {name: float(total) for name, (total,) in totals.items() if not np.isnan(total)}

    def cases(self, measure: str) -> float:
        return sum(marks[measure].cases for marks in self._images if measure in marks)

    def resampled(self, measure: str, draws: int = 200) -> Array:
        """Return a measure's bootstrap. Cards of equal length draw the same images."""
        chances = np.full(len(self), 1 / len(self))
        return self._total(measure, np.random.default_rng(0).multinomial(len(self), chances, draws))

    def _total(self, measure: str, counts: Array) -> Array:
        having = [measure in marks for marks in self._images]
        own = [marks[measure] for marks in self._images if measure in marks]
        with np.errstate(invalid="ignore"):
            return own[0].total(own, counts[:, having])


@dataclass(frozen=True)
class Mean(Mark):
    """A number to average over the images, such as whether the class was right."""

    value: float

    @property
    def cases(self) -> float:
        return 1 if isinstance(self.value, (bool, np.bool_)) else math.inf

    @staticmethod
    def total(marks: Sequence[Mean], counts: Array) -> Array:
        return np.asarray(counts @ [float(mark.value) for mark in marks] / counts.sum(axis=1))


@dataclass(frozen=True, eq=False)
class MeanIou(Mark):
    """The mean IoU of the classes that the truth shows. Each array counts each class's pixels."""

    true: Array
    found: Array
    both: Array

    @classmethod
    def of(cls, truth: Array, found: Array) -> MeanIou:
        return cls(*(np.bincount(x.ravel()) for x in (truth, found, truth[truth == found])))

    @staticmethod
    def total(marks: Sequence[MeanIou], counts: Array) -> Array:
        classes = max(max(len(mark.true), len(mark.found)) for mark in marks)
        true, found, both = (
            counts @ np.array([np.pad(row, (0, classes - len(row))) for row in rows], float)
            for rows in zip(*((mark.true, mark.found, mark.both) for mark in marks))
        )
        overlaps = both / np.maximum(true + found - both, 1)
        return np.asarray(overlaps.sum(axis=1) / (true > 0).sum(axis=1))


@dataclass(frozen=True, eq=False)
class Matches(Mark):
    """COCO's average precision, over the classes that the truth shows."""

    true_classes: Array  # of the objects that should be found
    classes: Array  # these have a row for each detection
    scores: Array
    verdicts: Array  # a column for each overlap: 1 right, -1 wrong, 0 neither

    @property
    def cases(self) -> float:
        return len(self.true_classes)

    def at(self, overlap: float) -> Matches:
        column = int(np.abs(OVERLAPS - overlap).argmin())
        return replace(self, verdicts=self.verdicts[:, column : column + 1])

    @staticmethod
    def total(marks: Sequence[Matches], counts: Array) -> Array:
        true_classes, classes, scores, verdicts = map(
            np.concatenate, zip(*((m.true_classes, m.classes, m.scores, m.verdicts) for m in marks))
        )
        true_images = np.arange(len(marks)).repeat([len(mark.true_classes) for mark in marks])
        images = np.arange(len(marks)).repeat([len(mark.classes) for mark in marks])
        sums, shown = np.zeros((2, len(counts)))
        for kind in np.unique(true_classes):
            rows = np.flatnonzero(classes == kind)
            rows = rows[np.argsort(-scores[rows], kind="stable")]
            objects = counts[:, true_images[true_classes == kind]].sum(axis=1)
            shown += objects > 0
            # Most are wrong at every overlap. A count of those spares a column for each.
            near = (verdicts[rows] >= 0).any(axis=1)
            having = np.flatnonzero(objects)
            for draws in np.array_split(having, len(having) * len(rows) // _AT_ONCE + 1):
                weights = counts[draws][:, None, images[rows]]
                weighted = verdicts[rows[near]].T * weights[..., near]
                astray = np.where(near, 0, weights).cumsum(axis=2)[..., near]
                sums[draws] += _average_precision(weighted, astray, objects[draws, None, None])
        return np.asarray(sums / shown)


def _average_precision(verdicts: Array, astray: Array, objects: Array) -> Array:
    """Average the best precision at or beyond each of 101 recalls, and over the overlaps.

    `verdicts` is draws x overlaps x detections. `astray` counts the wrong detections that come
    before each of those and have no column themselves.
    """
    right = np.maximum(verdicts, 0).cumsum(axis=2)
    judged = np.abs(verdicts).cumsum(axis=2) + astray
    best = np.maximum.accumulate((right / np.maximum(judged, 1))[..., ::-1], axis=2)[..., ::-1]
    reached = np.diff(_RECALLS.searchsorted(right / objects, "right"), prepend=0)
    return np.asarray((best * reached).sum(axis=(1, 2)) / (len(_RECALLS) * verdicts.shape[1]))
