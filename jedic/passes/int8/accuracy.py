"""The accuracy check: how much worse the quantized model is in its task's terms, and how surely."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
from msgspec.structs import replace

from jedic.apps import Application
from jedic.apps.evaluation.agreement import as_truth
from jedic.apps.evaluation.scorecard import Mark, Marks, Scorecard
from jedic.arrays import Array
from jedic.bundle.report import Accuracy
from jedic.ir import Graph
from jedic.ir.evaluate import open_session
from jedic.passes.int8.channels import without_factors
from jedic.passes.int8.samples import Sample, SampleReader
from jedic.passes.int8.sensitivity import comparable_heads, what_decides
from jedic.progress import Step

SIGNAL_TO_NOISE = "signal-to-noise (dB)"
AT_THE_HEADS = "signal-to-noise at the heads (dB)"
EXPECTED_AGREEMENT = "top-1 agreement, as the noise at the head predicts it"

# The default loss budgets, by measure. docs/int8.md has the evidence.
USUAL_BUDGET = 0.1
_BUDGETS = {"cosine": 0.05 / 3}
_FOR_OBJECTS = 0.4 / 3
_AT_A_DETECTORS_HEADS = 0.2  # where most of the noise falls on the background
_ANSWERS_FOR_NOISE = 0.7  # the share that change, over the noise in a classifier's logits
_SHARE_OF_A_SCORE = 0.1 / 3  # against labels
_UNSTEADY = "mIoU"  # in which a class of a few pixels counts like any, however many the images
_CHANCE_MISSES = 2  # that are forgiven where the cases are too few
_MOST_VALUES = 2**14, 2**20  # of one tensor, by which its noise is judged: in a sample, and in all


class _Reference(NamedTuple):
    """The little that is kept of the float model's results for one sample."""

    truth: Callable[[Any], Marks | None] | None
    marks: Marks | None
    values: list[Array]


class AccuracyCheck:
    """Runs the float graph once, however many quantized ones it judges."""

    def __init__(self, graph: Graph, reader: SampleReader, frames: Sequence[Sample]) -> None:
        self._reader, self._scorer = reader, reader.scorer
        self._has_task = reader.app.takes_images and all(f.is_image for f in frames)
        self._is_detector = self._has_task and reader.app.kind == "detection"
        # A task's outputs may be decoded, and then say little about the noise in what decides them.
        heads = comparable_heads(graph) if self._has_task else []
        self._watched = [tensor.name for tensor in heads or graph.outputs]
        self._values = min(_MOST_VALUES[0], _MOST_VALUES[1] // len(frames) + 1)
        self._references = {}
        for frame, result, values in self._run(graph, frames, {}):
            truth = partial(self._scorer.mark, frame.path) if self._scorer else as_truth(result)
            self._references[frame] = _Reference(truth, truth(result) if truth else None, values)

    def measure(
        self,
        trials: Iterable[tuple[Graph, Sequence[Sample], Mapping[str, Array]]],
        *,
        held_out: bool,
    ) -> Accuracy:
        """Pool the marks of graphs, each with the samples that it has not seen, and its factors."""
        before, after, noise = Scorecard(), Scorecard(), Scorecard()
        name = AT_THE_HEADS if self._has_task else SIGNAL_TO_NOISE
        for frame, result, values in (each for trial in trials for each in self._run(*trial)):
            truth, marks, exact = self._references[frame]
            noise.add({name: (_HeadNoise if self._has_task else _Noise).of(exact, values)})
            if truth is not None and marks is not None:
                before.add(marks)
                after.add(truth(result) or {})
        loss = noise.scores()[name]
        low, high = _interval(loss, noise.resampled(name), len(noise))
        by_noise = Accuracy(
            measure=name,
            float_score=None,
            int8_score=-20 * math.log10(max(loss, 1e-7)),
            loss=loss,
            samples=len(noise),
            held_out=held_out,
            interval=(max(low, 0), high),
            budget=noise_budget(self._reader.app) if self._has_task else USUAL_BUDGET,
        )
        if self._has_task and self._reader.app.is_shift_invariant:
            by_noise = _as_changed_answers(by_noise)
        return self._by_task(before, after, by_noise) if before.scores() else by_noise

    def _run(
        self, graph: Graph, frames: Sequence[Sample], factors: Mapping[str, Array]
    ) -> Iterator[tuple[Sample, Any, list[Array]]]:
        reader, waiting, watched = self._reader, iter(frames), [*map(graph.tensor, self._watched)]
        edges = graph.inputs, [*{t.name: t for t in (*graph.outputs, *watched)}.values()]
        session = open_session(
            graph.nodes, *edges, graph.opsets, simulate=True, plugins=reader.libraries
        )
        for inputs, contexts in reader.batches(frames, Step.CHECK):
            found = session.run(inputs)
            plain = [without_factors(t, found[t.name], factors) for t in watched]
            plain = [what_decides(x, reader.app) for x in plain] if self._has_task else plain
            outputs = {tensor.name: found[tensor.name] for tensor in graph.outputs}
            for index, context in enumerate(contexts):
                row = reader.row(outputs, index)
                result = reader.app.postprocess(context, row) if self._has_task else None
                own = (x[index] if x.shape[:1] == (reader.batch,) else x for x in plain)
                yield next(waiting), result, [_thinned(x, self._values) for x in own]

    def _by_task(self, before: Scorecard, after: Scorecard, by_noise: Accuracy) -> Accuracy:
        """Go by the worst of boxes, masks and keypoints; other measures only repeat the first."""
        exact, found = before.scores(), after.scores()
        kinds = [name for name in exact if name.endswith(next(iter(exact)))]
        measure = max(kinds, key=lambda name: exact[name] - found[name])
        loss, cases = exact[measure] - found[measure], before.cases(measure)
        draws = before.resampled(measure) - after.resampled(measure)
        low, high = _interval(loss, draws, len(before))
        budget = _BUDGETS.get(measure, _FOR_OBJECTS if self._is_detector else USUAL_BUDGET)
        budget = _SHARE_OF_A_SCORE * exact[measure] if self._scorer else budget
        # The rule of three: no miss among n cases shows only that fewer than 3 in n are missed.
        high = min(max(high, 3 / cases), exact[measure])
        is_steady = 3 / cases <= budget and measure != _UNSTEADY
        # Objects come in clusters, so chance moves their measure further than a few misses would.
        chance = max(_CHANCE_MISSES / cases, (loss - low) * self._is_detector)
        forgiven = 0 if is_steady else chance
        return replace(
            by_noise,
            measure=measure,
            float_score=exact[measure],
            int8_score=found[measure],
            loss=loss,
            samples=len(before),
            interval=(low if self._scorer else max(low, 0), max(high, loss)),
            budget=None if measure == _UNSTEADY else budget + forgiven,
            steadier=None if is_steady else by_noise,
        )


def _as_changed_answers(by_noise: Accuracy) -> Accuracy:
    """Put the noise in a classifier's logits in the terms of its budget."""
    loss, (low, high) = _ANSWERS_FOR_NOISE * by_noise.loss, by_noise.interval or (0, 0)
    return replace(
        by_noise,
        measure=EXPECTED_AGREEMENT,
        float_score=1.0,
        int8_score=max(1 - loss, 0),
        loss=loss,
        interval=(_ANSWERS_FOR_NOISE * low, _ANSWERS_FOR_NOISE * high),
    )


def noise_budget(app: Application) -> float:
    """Return the noise that the heads may have by default, over their standard deviation."""
    return _AT_A_DETECTORS_HEADS if app.kind == "detection" else USUAL_BUDGET


def with_budget(measured: Accuracy, max_loss: float | None, *, has_labels: bool) -> Accuracy:
    """Return what is held to a budget and shown. `max_loss` is in the task's own measure."""
    steadier = measured.steadier
    if max_loss is not None:
        steadier = steadier and replace(steadier, budget=max(steadier.budget or 0, max_loss))
        return replace(measured, budget=max_loss, steadier=steadier)
    tells_more = has_labels or _share_of_budget(measured) > 1
    return measured if tells_more or steadier is None else steadier


def deciding(accuracy: Accuracy) -> Accuracy:
    """Return it in the measure that fares worst."""
    return max(accuracy, accuracy.steadier or accuracy, key=_share_of_budget)


def overshoot(accuracy: Accuracy) -> float:
    """Return the loss over its budget. Up to 1, it is kept to."""
    return _share_of_budget(deciding(accuracy))


def _share_of_budget(accuracy: Accuracy) -> float:
    return 0 if accuracy.budget is None else accuracy.loss / max(accuracy.budget, 1e-30)


def _thinned(values: Array, count: int) -> Array:
    """Take the same few values each time, from all over the tensor."""
    flat = values.ravel()
    if flat.size > count:
        flat = flat[np.random.default_rng(0).integers(flat.size, size=count)]
    return flat.astype(np.float32)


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

    sums: Array  # for each tensor: of the noise's squares, the signal's, the signal, and 1

    @classmethod
    def of(cls, exact: Sequence[Array], found: Sequence[Array]) -> _Noise:
        sums = []
        for array, other in zip(exact, found):
            signal = np.nan_to_num(array.astype(float), posinf=0, neginf=0)
            noise = other - signal if other.shape == signal.shape else signal
            noise = np.where(np.isfinite(noise), noise, signal)
            sums.append([noise @ noise, signal @ signal, signal.sum(), signal.size])
        return cls(np.array(sums).T)

    @staticmethod
    def total(marks: Sequence[_Noise], counts: Array) -> Array:
        noise, signal, _, _ = np.einsum("di,iko->kdo", counts, [mark.sums for mark in marks])
        return np.asarray(np.sqrt(noise / np.where(signal > 0, signal, 1)).max(axis=1))


class _HeadNoise(_Noise):
    """Noise over the heads' own variation, since an offset decides nothing. All count the same."""

    @staticmethod
    def total(marks: Sequence[_Noise], counts: Array) -> Array:
        noise, power, total, size = np.einsum("di,iko->kdo", counts, [x.sums for x in marks])
        variation = power - (size > 1) * total**2 / size
        return np.asarray(np.sqrt((noise / np.maximum(variation, 1e-30)).mean(axis=1)))
