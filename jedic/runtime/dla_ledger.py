"""Share each DLA core's limit on loadables among all the pipelines of this process."""

from __future__ import annotations

import threading
from collections import Counter
from typing import Mapping

from jedic.targets import ORIN_DLA

LIMIT = ORIN_DLA.loadables_per_core  # the same on Xavier


class Ledger:
    def __init__(self) -> None:
        self._held: Counter[str] = Counter()
        self._lock = threading.RLock()

    def take(self, wanted: Mapping[str, int]) -> bool:
        """Take loadables on each core, or none if one core lacks the room."""
        with self._lock:
            fits = all(self._held[core] + count <= LIMIT for core, count in wanted.items())
            if fits:
                self._held.update(wanted)
            return fits

    def give_back(self, taken: Mapping[str, int]) -> None:
        with self._lock:
            self._held.subtract(taken)

    def shortage(self, wanted: Mapping[str, int]) -> str:
        core = max(wanted, key=lambda core: self._held[core] + wanted[core])
        others = f", and other open pipelines hold {self._held[core]}" if self._held[core] else ""
        return f"{core} takes {LIMIT} loadables; this bundle needs {wanted[core]}{others}."


ON_DEVICES = Ledger()
PREDICTED = Ledger()  # of reference runs, which warn of what a board would refuse
