"""How long work tells its caller how far it has come."""

from __future__ import annotations

from enum import Enum
from typing import Callable, Optional

Progress = Callable[[str, int, Optional[int]], None]  # task, steps done, steps in all

_WHOLE = 1000


def no_progress(task: str, done: int, total: int | None) -> None:
    """Stands where nobody watches."""


class Step(Enum):
    """A part of a compilation, and its usual share of the time that is left as it begins."""

    LOAD = "Loading the model", 0.02
    SEARCH = "Searching for a mapping", 0.04
    SENSITIVITY = "Measuring sensitivity", 0.06
    CALIBRATE = "Calibrating", 0.06
    RECONSTRUCT_HALF = "Reconstructing weights for the accuracy check", 0.2
    CHECK = "Checking accuracy", 0.12
    RECONSTRUCT = "Reconstructing weights", 0.88
    WRITE = "Writing the stages", 0.3
    VERIFY = "Verifying the stages", 0.9


class Overall:
    """Shows the parts of a job as one. Each takes a share of what is left, so any may repeat."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._taken = progress, 0.0

    def part(self, share: float) -> Progress:
        start, span = self._taken, share * (1 - self._taken)
        self._taken += span

        def report(task: str, done: int, total: int | None) -> None:
            self._progress(task, int(_WHOLE * (start + span * done / (total or 1))), _WHOLE)

        return report

    def begin(self, step: Step) -> Callable[[int, int], None]:
        """Return a function that takes how much of the step is done, and how much there is."""
        task, share = step.value
        report = self.part(share)
        report(task, 0, 1)
        return lambda done, total: report(task, done, total)
