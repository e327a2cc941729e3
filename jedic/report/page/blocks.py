"""Find the blocks that a network repeats, so that a drawing can fold them."""

from __future__ import annotations

from typing import Hashable, NamedTuple, Sequence

import numpy as np

from jedic.arrays import Array

_LONGEST = 256  # layers in a block
_FEWEST = 6  # layers that are worth a fold
_OWN_FOLD = 6  # layers, from which each block of a run folds by itself too


class Fold(NamedTuple):
    """Layers that follow one another, by their places in the list."""

    start: int
    stop: int
    repeats: int  # 1 for one block of a run


def find_folds(kinds: Sequence[Hashable], crossing: Sequence[int]) -> list[Fold]:
    """Return runs of equal blocks, and what repeats within those. An outer fold comes first.

    `kinds` tells equal layers. A block ends where few tensors are `crossing` after a layer.
    """
    numbers = {kind: number for number, kind in enumerate(dict.fromkeys(kinds))}
    codes, folds = np.array([numbers[kind] for kind in kinds]), []
    waiting = [(0, len(kinds))]
    for first, last in waiting:
        if run := _widest_run(codes[first:last], crossing[first:last]):
            start, stop, period = first + run.start, first + run.stop, _period(run)
            blocks = [Fold(at, at + period, 1) for at in range(start, stop, period)]
            blocks = blocks if period >= _OWN_FOLD else []
            folds += [Fold(start, stop, run.repeats), *blocks]
            waiting += [(first, start), (stop, last), *(block[:2] for block in blocks)]
    return sorted(folds, key=lambda fold: (fold.start, -fold.stop))


def _period(run: Fold) -> int:
    return (run.stop - run.start) // run.repeats


def _widest_run(codes: Array, crossing: Sequence[int]) -> Fold | None:
    """Return the run that hides the most layers behind its first block."""
    runs = []
    for period in range(1, min(len(codes) // 2, _LONGEST) + 1):
        edges = np.flatnonzero(np.diff(codes[period:] == codes[:-period], prepend=0, append=0))
        for start, stop in zip(edges[::2].tolist(), edges[1::2].tolist()):
            if stop - start >= period:
                runs.append(_best_phase(start, stop + period, period, crossing))
    wide = (run for run in runs if run.stop - run.start >= _FEWEST)
    return max(wide, key=lambda run: run.stop - run.start - _period(run), default=None)


def _best_phase(start: int, stop: int, period: int, crossing: Sequence[int]) -> Fold:
    """A stretch that repeats can be cut into blocks from any of its first layers on."""
    phases = range(start, min(start + period, stop - 2 * period + 1))
    first = min(phases, key=lambda at: (-((stop - at) // period), crossing[at + period - 1]))
    repeats = (stop - first) // period
    return Fold(first, first + repeats * period, repeats)
