"""Choose what to profile, and correct the cost model with what was measured."""

from __future__ import annotations

from dataclasses import replace
from itertools import cycle, groupby
from statistics import median
from typing import Iterator, Sequence

import numpy as np

from jedic.arrays import Array
from jedic.mapping import Assignment, Mapping, kind_of
from jedic.search.branch_and_bound import Search
from jedic.search.chain import Chain
from jedic.search.costs import CostModel, Edges, InFlight
from jedic.search.profiles import Corrections, Setting, StageTime, Study, Trial
from jedic.targets import Target

_PARTS = 16  # of a network, timed one by one: together they build as fast as the whole
# How far a factor is expected to stray from its device's mean, and a timing from the truth.
_LAYER_SPREAD, _HAND_OVER_SPREAD, _NOISE = 0.5, 2.0, 0.02
_LEAST_FACTOR = 0.05
_MOST_SHARE = 0.9


def probe(chain: Chain, target: Target, kind: str) -> Mapping | None:
    """Return a split that runs the network in even parts on one kind of device, where it can."""
    ms = chain.layer_ms(CostModel(target), kind, rewritten=kind == "dla")
    done = chain.totals(np.arange(chain.layer_count), ms)[0]
    able = [chain.allows(kind, start, start + 1) for start in range(chain.places - 1)]
    if not any(able):
        return None
    few = len(able) <= _PARTS

    def part_of(segment: int) -> int | None:
        middle = (done[segment] + done[segment + 1]) / 2
        return (
            (segment if few else int(_PARTS * middle / (done[-1] or 1))) if able[segment] else None
        )

    runs = [(part, list(run)) for part, run in groupby(range(len(able)), part_of)]
    own = (run for part, run in runs if part is not None)
    largest = sorted(own, key=lambda run: done[run[0]] - done[run[-1] + 1])[:_PARTS]
    devices = cycle(device for device in target.devices if kind_of(device) == kind)
    stages, places = [], [0]
    for run, members in groupby(runs, lambda pair: pair[1] if pair[1] in largest else None):
        stages.append(
            Assignment((next(devices) if run else "gpu",), precision=chain.precision, streams=1)
        )
        places.append(list(members)[-1][1][-1] + 1)
    return Mapping(tuple(stages), chain.cuts_at(places))


def places_of(setting: Setting, chain: Chain) -> list[int] | None:
    """Return where a setting cuts, unless the search would not cut there."""
    inner = [chain.place_after(cut.layer) for cut in setting.split.cuts]
    found = [place for place in inner if place is not None]
    return [0, *found, chain.places - 1] if found == inner else None


def correct(chain: Chain, target: Target, study: Study) -> Corrections:
    """Take layers from the stages' own times, and what they do to each other from the trials."""
    corrections, times = Corrections(), [t for each in study.stage_times.values() for t in each]
    for kind in sorted({time.device for time in times}):
        own = [time for time in times if time.device == kind]
        if (fitted := _fit_layers(chain, CostModel(target), kind, own)) is not None:
            corrections.layer_ms[kind], corrections.hand_over[kind] = fitted

    def model() -> CostModel:
        return CostModel(target).corrected(corrections, chain.precision)

    corrections.overlap = _share(_overlaps(chain, model(), study))
    corrections.contention = _share(_contentions(chain, model(), study))
    return corrections


def _fit_layers(
    chain: Chain, model: CostModel, kind: str, times: Sequence[StageTime]
) -> tuple[list[float], tuple[float, float]] | None:
    """Return each layer's time, and factors for the launch and the reformat.

    A stage's time is a sum over its layers. Of all factors for the layers that explain the sums,
    this takes those nearest to the device's mean factor.
    """
    layer_ms = chain.layer_ms(model, kind, rewritten=kind == "dla")
    rows = []
    for time in times:
        first, last = time.layers
        start, end = chain.place_after(first - 1), chain.place_after(last)
        if start is not None and end is not None and chain.allows(kind, start, end):
            edges = Edges(*(table[start, end] for table in chain.edges))
            row = np.append(np.zeros_like(layer_ms), model.hand_over_ms(kind, edges))
            row[first : last + 1] = layer_ms[first : last + 1]
            rows.append(row / time.ms)
    if not rows:
        return None
    mean = 1 / np.median(np.sum(rows, axis=1))
    shares = mean * np.array(rows)
    spread = shares * np.array([*[_LAYER_SPREAD] * len(layer_ms), *[_HAND_OVER_SPREAD] * 2]) ** 2
    covariance = spread @ shares.T + _NOISE**2 * np.eye(len(rows))
    strays = spread.T @ np.linalg.solve(covariance, 1 - shares.sum(axis=1))
    *factors, launch, reformat = (mean * np.maximum(1 + strays, _LEAST_FACTOR)).tolist()
    return [float(f"{ms:.5g}") for ms in layer_ms * factors], (launch, reformat)


def _saturated(chain: Chain, model: CostModel, study: Study) -> Iterator[tuple[Trial, Array]]:
    """Yield each split's fastest trial with its modelled loads, if the devices were its limit."""
    search = Search(chain, model, InFlight())
    fastest = {t.setting.split: t for t in sorted(study.trials, key=lambda trial: trial.fps)}
    for trial in fastest.values():
        order, places = trial.setting.stages(chain.precision), places_of(trial.setting, chain)
        roomy = trial.setting.buffers > sum(trial.setting.streams)
        if places is None or trial.host_bound or not roomy:
            continue
        if np.isfinite((totals := search.totals(order, places)).ms):
            yield trial, totals.loads


def _overlaps(chain: Chain, model: CostModel, study: Study) -> Iterator[float]:
    without = replace(model, constants=replace(model.constants, overlap=0))
    for trial, loads in _saturated(chain, without, study):
        if trial.setting.split.devices == (("gpu",),) and trial.setting.streams[0] > 1:
            yield 1 - 1e3 * trial.batch / trial.fps / loads.max()


def _contentions(chain: Chain, model: CostModel, study: Study) -> Iterator[float]:
    for trial, loads in _saturated(chain, model, study):
        if (others := loads.sum() - loads.max()) > loads.max() / 2:
            yield (1e3 * trial.batch / trial.fps - loads.max()) / others


def _share(readings: Iterator[float]) -> float | None:
    values = list(readings)
    return float(np.clip(median(values), 0, _MOST_SHARE)) if values else None
