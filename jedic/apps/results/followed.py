"""Detections, with what a second model made of each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping, Sequence

import numpy as np

from jedic.apps.results.detections import Detections
from jedic.apps.results.painting import caption
from jedic.apps.results.result import Result
from jedic.apps.results.whole_image import Ranking
from jedic.arrays import Array
from jedic.errors import listed


@dataclass(frozen=True, eq=False)
class Followed(Detections):
    then: Sequence[Any] = ()  # each object's result, or None where its class was left out
    then_names: Sequence[str] = ()  # of the second model's classes

    def __getitem__(self, chosen: Array | slice) -> Followed:
        then = [self.then[index] for index in np.arange(len(self))[chosen]]
        return Followed(*super().__getitem__(chosen).as_kept(), then, self.then_names)

    def to_coco(self, categories: Mapping[int, int]) -> list[dict[str, Any]]:
        return self._with_then(super().to_coco(categories))

    def to_json(self, names: Sequence[str] = ()) -> dict[str, Any]:
        return {"detections": self._with_then(super().to_json(names)["detections"])}

    def describe(self, names: Sequence[str] = ()) -> str:
        return listed(self._caption(index, names) for index in range(len(self))) or "nothing"

    def _caption(self, index: int, names: Sequence[str]) -> str:
        own, then = super()._caption(index, names), self.then[index]
        if not isinstance(then, (Ranking, Detections)) or not len(then.scores):
            return own
        return f"{own} ({caption(int(then.classes[0]), then.scores[0], self.then_names)})"

    def _with_then(self, records: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for record, then in zip(records, self.then):
            if then is not None:
                is_known = isinstance(then, Result)
                record["then"] = then.to_json(self.then_names) if is_known else {"result": then}
        return records
