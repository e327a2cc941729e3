"""The accuracy gate: how much worse the quantized model is in its task's terms, and how surely."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Iterable, Mapping, NamedTuple, Sequence

import numpy as np

from jedic.apps import Application
from jedic.apps.evaluation.agreement import as_truth
from jedic.apps.evaluation.scorecard import Mark, Scorecard
from jedic.arrays import Array
from jedic.errors import InputError
from jedic.files import StrPath
from jedic.ir import Graph
from jedic.ir.evaluate import open_session
from jedic.passes.int8.samples import Sample, SampleReader
from jedic.runtime.host.sessions import Session

SIGNAL_TO_NOISE = "signal-to-noise (dB)"

# A loss is large from here on. docs/int8.md has the evidence.
_LARGE = {
    "top-1 agreement": 0.3,
    "depth agreement": 0.3,
    "mIoU": 0.15,
    "cosine": 0.05,
    SIGNAL_TO_NOISE: 0.3,
}
_LARGE_FOR_OBJECTS = 0.4
_LARGE_SHARE_OF_SCORE = 0.1


class Judgement(NamedTuple):
    measure: str
    float_score: float | None  # signal-to-noise has none
    int8_score: float
    loss: float  # the score's fall, or the noise as a share of the signal
    interval: tuple[float, float]  # that holds the loss on all such samples, 19 times in 20
    large: float  # the loss that would deserve a warning
    samples: int
    found_nothing: bool = False  # so that the task's own measure had nothing to go by

    @property
    def is_alarming(self) -> bool:
        """A few objects in a few images can make a large loss by chance."""
        return self.loss > self.large and (self.samples < 2 or self.interval[0] > self.large / 2)


class Gate:
    """Keeps a few numbers for each sample, and no results."""

    def __init__(
        self,
        graph: Graph,
        reader: SampleReader,
        frames: Sequence[Sample],
        annotations: StrPath | None,
    ) -> None:
        self._reader, self._scorer = reader, reader.scorer
        self._has_task = type(reader.app) is not Application and all(f.is_image for f in frames)
        if annotations is not None and not (self._has_task and all(f.is_file for f in frames)):
            raise InputError(
                "--annotations needs image files, and a model with an application.",
                "Give those, naming the application with --app, or leave --annotations out.",
            )
        self._float = self._open(graph)

    def judge(self, trials: Iterable[tuple[Graph, Sequence[Sample]]]) -> Judgement:
        """Pool the marks of quantized graphs, each on the samples that it has not seen."""
        before, after, noise = Scorecard(), Scorecard(), Scorecard()
        for graph, frames in trials:
            session, waiting = self._open(graph), iter(frames)
            for inputs, contexts in self._reader.batches(frames, "checking accuracy"):
                outputs = self._float.run(inputs), session.run(inputs)
                for index, (context, frame) in enumerate(zip(contexts, waiting)):
                    rows = [self._reader.row(each, index) for each in outputs]
                    noise.add({SIGNAL_TO_NOISE: _Noise.of(*rows)})
                    if not self._has_task:
                        continue
                    exact, found = (self._reader.app.postprocess(context, row) for row in rows)
                    mark = (
                        partial(self._scorer.mark, frame.path) if self._scorer else as_truth(exact)
                    )
                    if mark is not None and (marks := mark(exact)) is not None:
                        before.add(marks)
                        after.add(mark(found) or {})
        return self._by_task(before, after) or _by_noise(noise, found_nothing=len(before) > 0)

    def _open(self, graph: Graph) -> Session:
        edges, plugins = (graph.inputs, graph.outputs), self._reader.libraries
        return open_session(graph.nodes, *edges, graph.opsets, simulate=True, plugins=plugins)

    def _by_task(self, before: Scorecard, after: Scorecard) -> Judgement | None:
        """Go by the worst of boxes, masks and keypoints; other measures only repeat the first."""
        exact, found = before.scores(), after.scores()
        if not exact:
            return None
        kinds = [name for name in exact if name.endswith(next(iter(exact)))]
        measure = max(kinds, key=lambda name: exact[name] - found[name])
        loss = exact[measure] - found[measure]
        draws = before.resampled()[measure] - after.resampled()[measure]
        low, high = _interval(loss, draws, len(before))
        # The rule of three: no miss among n cases shows only that fewer than 3 in n are missed.
        high = min(max(high, 3 / before.cases(measure)), exact[measure])
        large = (
            _LARGE_SHARE_OF_SCORE * exact[measure]
            if self._scorer
            else _LARGE.get(measure, _LARGE_FOR_OBJECTS)
        )
        span = low if self._scorer else max(low, 0), max(high, loss)
        return Judgement(measure, exact[measure], found[measure], loss, span, large, len(before))


def _by_noise(card: Scorecard, *, found_nothing: bool) -> Judgement:
    loss = card.scores()[SIGNAL_TO_NOISE]
    low, high = _interval(loss, card.resampled()[SIGNAL_TO_NOISE], len(card))
    decibels, span = -20 * math.log10(max(loss, 1e-7)), (max(low, 0), high)
    return Judgement(
        SIGNAL_TO_NOISE,
        None,
        decibels,
        loss,
        span,
        _LARGE[SIGNAL_TO_NOISE],
        len(card),
        found_nothing,
    )


def _interval(loss: float, draws: Array, samples: int) -> tuple[float, float]:
    """Widen the bootstrap's spread by Student's t, since it is too narrow on few samples."""
    if samples < 2:
        return min(loss, 0), max(loss, 1)
    freedom = samples - 1
    t = 1.96 + 2.4 / freedom + 8.3 / freedom**3  # its 97.5th percentile, within 4%
    reach = t * float(np.nanstd(draws)) * math.sqrt(samples / freedom)
    return loss - reach, loss + reach


@dataclass(frozen=True, eq=False)
class _Noise(Mark):
    """Noise over signal in the worst output, so that a small one cannot hide behind a large one."""

    energies: Array  # of the noise and the signal, for each output

    @classmethod
    def of(cls, exact: Mapping[str, Array], found: Mapping[str, Array]) -> _Noise:
        energies = []
        for name, array in exact.items():
            signal = np.nan_to_num(array.astype(float), posinf=0, neginf=0)
            noise = found[name] - signal if found[name].shape == signal.shape else signal
            noise = np.where(np.isfinite(noise), noise, signal)
            energies.append([np.square(noise).sum(), np.square(signal).sum()])
        return cls(np.array(energies).T)

    @staticmethod
    def total(marks: Sequence[_Noise], counts: Array) -> Array:
        noise, signal = np.einsum("di,iko->kdo", counts, [mark.energies for mark in marks])
        return np.asarray(np.sqrt(noise / np.where(signal > 0, signal, 1)).max(axis=1))
