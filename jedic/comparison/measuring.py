"""Run both sides on the frames, and keep the sums and the few frames that a comparison needs."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np
from msgspec.structs import replace

from jedic.apps.evaluation.agreement import as_truth
from jedic.apps.evaluation.scorecard import Scorecard
from jedic.apps.io.frame import Frame
from jedic.apps.results import Detections, Features
from jedic.apps.results.detections import CONFIDENT
from jedic.arrays import Array
from jedic.comparison.layer_noise import (
    SAME,
    LazyTensors,
    Noise,
    Pair,
    Watch,
    are_alike,
    joined,
    pair_layers,
)
from jedic.comparison.sides import SampleBatch, Side
from jedic.runtime.batches import rows
from jedic.runtime.selftest import is_selection

Plans = Callable[[Mapping[str, Array]], "dict[str, Array]"]  # a batch through a bundle's devices

_WORST = 12  # frames. On fewer, what is peculiar to each would choose the layers to blame.


class Difference(NamedTuple):
    """One frame's results. Of two, the lesser differs more."""

    agreement: float
    snr_db: float  # of its worst output
    number: int
    frame: Frame
    results: Sequence[Any]


class Edge(NamedTuple):
    """An output of a stage that runs on its devices here."""

    side: int
    stage: int
    tensor: str


class Measurements:
    """The first side is the reference. Layers go by the numbers of the `suspect`."""

    def __init__(
        self, sides: Sequence[Side], plans: Sequence[Plans | None], libraries: Sequence[str]
    ) -> None:
        self.sides, self._plans = sides, plans
        self._suspect = int(_altered(sides[1]) >= _altered(sides[0]))
        self.suspect, self.other = sides[self._suspect], sides[1 - self._suspect]
        self.pairs = pair_layers(self.suspect, self.other)
        self.layers = {pair.layer.index: Noise() for pair in self.pairs}
        self._output_pairs = _pair_outputs(*sides)
        self.outputs = {name: Noise() for name in self._output_pairs}
        paired = {*self._output_pairs}, {*self._output_pairs.values()}
        shown = [{t.name for t in side.outputs} - own for side, own in zip(sides, paired)]
        # A side with --embed keeps only some of its model's outputs.
        self.unpaired = (
            [] if any(x.app.task.embedding for x in sides) else sorted(set.union(*shown))
        )
        self.largest_errors: dict[str, float] = defaultdict(float)
        # By the plans, and by the simulation:
        self.edges = {edge: (Noise(), Noise()) for edge in self._edges()}
        self.results, self.cosines = Scorecard(), Scorecard()
        self.worst: list[Difference] = []
        self.frames = self.invented = 0  # the second counts those in which only B finds anything
        self._watches = []
        for index, side in enumerate(sides):
            kept = [t.name for stage in side.manifest.stages for t in stage.outputs]
            kept += [t.name for t in (*side.manifest.outputs, *side.outputs)]
            kept += [name for x in self.edges for name in (x.tensor, side.handed_over(x.tensor))]
            self._watches.append(Watch(side, self._names(self.pairs, index), kept, libraries))

    def add(self, frames: Sequence[Frame], batches: Sequence[Sequence[SampleBatch]]) -> None:
        """Measure frames, given each side's batches of them."""
        simulated: list[list[dict[str, Array]]] = [[{} for _ in own] for own in batches]
        runs = [*map(Watch.run, self._watches, batches, simulated)]
        names = [self._names(self.pairs, index) for index in range(2)]
        exact, found = map(LazyTensors, runs, names)
        for noise, first, second in zip(self.layers.values(), *names):
            noise.add(found.take(second), exact.take(first))
        for run in runs:
            deque(run, 0)  # on to the outputs
        real = [
            [{**kept, **plans(batch.inputs)} for batch, kept in zip(own, tensors)]
            if plans
            else tensors
            for plans, own, tensors in zip(self._plans, batches, simulated)
        ]
        for (index, _, name), noises in self.edges.items():
            side, other = self.sides[index], self.sides[1 - index]
            reference = joined(other, name, [x[name] for x in simulated[1 - index]], len(frames))
            for noise, own, key in zip(noises, (real, simulated), (name, side.handed_over(name))):
                noise.add(joined(side, name, [x[key] for x in own[index]], len(frames)), reference)
        for row, frame in enumerate(frames):
            self._judge(frame, *zip(*map(_read, self.sides, batches, real, [row] * 2)))

    def _judge(
        self, frame: Frame, outputs: Sequence[Mapping[str, Array]], results: Sequence[Any]
    ) -> None:
        exact = {name: outputs[0][name] for name in self._output_pairs}
        found = {name: outputs[1][twin] for name, twin in self._output_pairs.items()}
        snr_db = SAME
        for name in exact:
            # An output whose size depends on the data, and differs, has nothing right.
            values = found[name] if found[name].shape == exact[name].shape else 0 * exact[name]
            snr_db = min(snr_db, Noise().add(values, exact[name]).snr_db)
            self.outputs[name].add(values, exact[name])
            largest = _largest_error(values, exact[name])
            self.largest_errors[name] = max(self.largest_errors[name], largest)
        alone = Scorecard()
        is_decoded = type(results[0]) is type(results[1]) and not isinstance(results[0], Features)
        if is_decoded and (truth := as_truth(results[0])) is not None:
            self.results.add(marks := truth(results[1]))
            alone.add(marks)
        # mAP says nothing of an image in which the reference finds nothing.
        is_invented = isinstance(results[1], Detections) and not alone.scores()
        is_invented = is_invented and bool((results[1].scores >= CONFIDENT).any())
        self.invented += is_invented
        if exact and (truth := as_truth(Features(exact))) is not None:
            self.cosines.add(truth(Features(found)))
        agreement = min(alone.scores().values(), default=float(not is_invented))
        difference = Difference(agreement, snr_db, self.frames, frame, results)
        # Many results change by chance, so the frame with the most noise always keeps its place.
        first, *others = sorted([*self.worst, difference])
        noisiest = sorted(others, key=lambda each: each.snr_db)[:1]
        self.worst = [first, *noisiest, *(x for x in others if x is not noisiest[0])][:_WORST]
        self.frames += 1

    def scores(self) -> dict[str, float]:
        """Return the agreement in the task's own measures, or else in the best that is left."""
        if scores := self.results.scores():
            return scores
        if self.invented:
            return {"share in which both find nothing": 1 - self.invented / self.frames}
        return self.cosines.scores()

    def _names(self, pairs: Sequence[Pair], side: int) -> list[str]:
        return [pair.own if side == self._suspect else pair.other for pair in pairs]

    def _edges(self) -> list[Edge]:
        """Leave out what rounding may reorder, which would make a sound plan look far off."""
        tests = (side.manifest.self_test for side in self.sides)
        picked = [test.selections if test else [] for test in tests]
        return [
            Edge(index, number, tensor.name)
            for index, (side, other) in enumerate((self.sides, self.sides[::-1]))
            if self._plans[index] is not None
            for number, stage in enumerate(side.manifest.stages)
            for tensor in stage.outputs
            if are_alike(side, tensor.name, other, tensor.name)
            and not is_selection(tensor, picked[index])
        ]


def _largest_error(found: Array, exact: Array) -> float:
    differs = (found != exact) & ((found == found) | (exact == exact))  # NaN is unequal to itself
    errors = np.abs(found[differs].astype(float) - exact[differs])
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0))


def _altered(side: Side) -> tuple[bool, bool]:
    """Rank a side by how likely it is to be the one that has moved."""
    return bool(side.rounded), side.bundle is not None


def _pair_outputs(first: Side, second: Side) -> dict[str, str]:
    """Pair them by name, or else in order."""
    names = [[tensor.name for tensor in side.outputs] for side in (first, second)]
    shared = [name for name in names[0] if name in names[1]]
    pairs = zip(shared, shared) if shared or len(names[0]) != len(names[1]) else zip(*names)
    shapes = [
        {t.name: [n for axis, n in enumerate(t.shape or ()) if axis != t.batch_axis] for t in own}
        for own in (first.outputs, second.outputs)
    ]
    return {one: other for one, other in pairs if shapes[0][one] == shapes[1][other]}


def _read(
    side: Side, batches: Sequence[SampleBatch], tensors: Sequence[Mapping[str, Array]], frame: int
) -> tuple[Mapping[str, Array], Any]:
    """Return a frame's part of the model's outputs, and its result."""
    number, row = divmod(frame, side.manifest.batch)
    whole, manifest = tensors[number], side.manifest
    shown = rows(manifest, {t.name: whole[t.name] for t in manifest.outputs}, row, row + 1)
    shown.peek = whole.__getitem__
    own = rows(replace(manifest, outputs=side.outputs, stages=[]), whole, row, row + 1)
    return own, side.app.postprocess(batches[number].contexts[row], shown)
