"""Find the best cuts for each order of devices, by branch and bound on the chain's tables.

The period is at least any weighted mean of the devices' loads, and the least such mean of the
remaining stages is a shortest path. So a few weightings bound each unfinished mapping tightly.
"""

from __future__ import annotations

import math
from typing import Iterable, NamedTuple, Sequence

import numpy as np

from jedic.arrays import Array
from jedic.mapping import Assignment, Mapping, kind_of
from jedic.passes.int8.scheme import int8_rules
from jedic.search.chain import Chain
from jedic.search.costs import DEVICES, CostModel, InFlight, StageCost, Throughput
from jedic.search.losses import LOSSLESS, LossModel
from jedic.search.space import DeviceOrder, handicap

_GPU_WEIGHTS = (0.0, 0.3, 0.45, 0.55, 0.65, 0.75, 0.87, 1.0)
_AT_ONCE = 32  # unfinished mappings that grow by a stage together
# Thousands of cuts can tie in a very even network. The most promising are looked at first.
_MOST_GROWN = 500_000  # for each order
_TIE = 1 - 1e-8
_NOISE, _MS = -2, -1  # the tables that follow those of the weightings


class Found(NamedTuple):
    mapping: Mapping
    throughput: Throughput
    noise: float = 0.0

    @property
    def order(self) -> DeviceOrder:
        return self.mapping.stages

    @property
    def score(self) -> float:
        """Less is better. It is rounded, so that what ties on paper ties here."""
        return float(f"{self.throughput.interval * handicap(self.order):.9g}")


class Partial(NamedTuple):
    """Mappings whose first stages are cut, one in each row."""

    places: Array
    loads: Array
    path: Array
    noise: Array
    loadables: Array  # on each device
    bound: Array  # no way to finish has a shorter interval

    def rows(self, which: Array | slice) -> Partial:
        return Partial(*(column[which] for column in self))


def weightings(model: CostModel) -> Array:
    """Return rows of weights for the devices' loads. No weighted sum exceeds the period."""
    shares = np.array([[gpu, (1 - gpu) / 2, (1 - gpu) / 2, 0] for gpu in _GPU_WEIGHTS])
    return np.asarray(model.constants.contention + (1 - model.constants.contention) * shares)


def copies(stage: Assignment) -> Array:
    """Return how often each device loads each of a stage's loadables."""
    cores = [kind_of(device) == "dla" and device in stage.devices for device in DEVICES]
    return np.multiply(cores, stage.streams_per_turn)


class Search:
    """`embedded_ms` is the GPU's load from the work around the network, whatever the mapping."""

    def __init__(
        self,
        chain: Chain,
        model: CostModel,
        in_flight: InFlight,
        embedded_ms: float = 0,
        losses: LossModel = LOSSLESS,
    ) -> None:
        self._losses = losses
        self._chain, self._model, self._in_flight = chain, model, in_flight
        self._fixed = StageCost(embedded_ms * (np.array(DEVICES) == "gpu"), embedded_ms)
        self._room = chain.dla.loadables_per_core if chain.dla else 0
        self._weights = weightings(model)
        self._tables: dict[Assignment, StageCost] = {}
        self._means: dict[Assignment, Array] = {}
        at_end = np.full((len(_GPU_WEIGHTS) + 2, chain.places), np.inf)
        at_end[:, -1] = 0
        self._rests: dict[DeviceOrder, Array] = {(): at_end}

    def ranked(self, orders: Iterable[DeviceOrder], count: int) -> list[Found]:
        """Return the best orders of devices, each with its best cuts. A tie goes to the first."""
        best: dict[object, Found] = {}
        ranking: list[Found] = []
        for order in orders:
            devices = tuple(stage.devices for stage in order)
            rivals = [*ranking[count - 1 : count], *([best[devices]] if devices in best else [])]
            to_beat = min((rival.score for rival in rivals), default=math.inf) / handicap(order)
            if (found := self.best(order, to_beat)) is not None:
                best[devices] = found
                ranking = sorted(best.values(), key=lambda found: found.score)
        return ranking[:count]

    def best(self, order: DeviceOrder, to_beat: float = math.inf) -> Found | None:
        """Return the best cuts for an order, if they give a shorter interval than `to_beat`."""
        waiting, places, grown = [self._start()], None, 0
        while waiting and (grown < _MOST_GROWN or to_beat == math.inf):
            partial = waiting.pop()
            partial = partial.rows(partial.bound < to_beat * _TIE)
            if not len(partial.bound):
                continue
            if partial.places.shape[1] > len(order):  # finished, so the bound is the interval
                places, to_beat = partial.places[0], partial.bound[0]
                continue
            if partial.places.shape[1] == len(order):  # there is one way to finish each
                waiting.append(self._grow(order, partial, to_beat))
                continue
            waiting.append(partial.rows(slice(_AT_ONCE, None)))
            waiting.append(self._grow(order, partial.rows(slice(_AT_ONCE)), to_beat))
            grown += min(len(partial.bound), _AT_ONCE) * self._chain.places
        return None if places is None else self.price(order, places.tolist())

    def every(self, order: DeviceOrder) -> Partial:
        """Return all the ways to cut for an order. Each stage multiplies them by the places."""
        partial = self._start()
        for _ in order:
            partial = self._grow(order, partial, math.inf)
        return partial

    def totals(self, order: DeviceOrder, places: Sequence[int]) -> StageCost:
        """Add up one mapping's stages. `places` has its cuts, between the first and last place."""
        spans = list(zip(map(self._table, order), places, places[1:]))
        costs = [self._fixed, *((table.loads[i, j], table.ms[i, j]) for table, i, j in spans)]
        return StageCost(*(np.sum(column, axis=0) for column in zip(*costs)))

    def price(self, order: DeviceOrder, places: Sequence[int]) -> Found:
        loads, path = self.totals(order, places)
        throughput = self._in_flight.throughput(order, self._model.period(loads), path)
        noise = sum(self._weighted(x)[_NOISE, i, j] for x, i, j in zip(order, places, places[1:]))
        return Found(
            Mapping(order, self._chain.cuts_at(places)), Throughput(*map(float, throughput)), noise
        )

    def _start(self) -> Partial:
        nothing, zero, (loads, ms) = np.zeros((1, len(DEVICES))), np.zeros(1), self._fixed
        return Partial(np.zeros((1, 1), int), nothing + loads, zero + ms, zero, nothing, zero)

    def _grow(self, order: DeviceOrder, partial: Partial, to_beat: float) -> Partial:
        """Add the next stage in every way that may still win, the most promising first."""
        done = partial.places.shape[1]
        stage, rest = order[done - 1], self._rest(order[done:])
        starts = partial.places[:, -1]
        so_far = (partial.loads[:, None] * self._weights).sum(axis=-1).T
        (open_ends,) = np.nonzero(rest[_MS] < np.inf)
        ahead = (
            self._weighted(stage)[:_MS, starts[:, None], open_ends] + rest[:_MS, None, open_ends]
        )
        means = (so_far[..., None] + ahead[:-1]).max(axis=0)
        is_quiet = partial.noise[:, None] + ahead[-1] <= self._losses.most_noise
        rows, columns = np.nonzero((means < to_beat) & is_quiet)
        ends = open_ends[columns]

        table, spans = self._table(stage), (starts[rows], ends)
        loads = partial.loads[rows] + table.loads[spans]
        path = partial.path[rows] + table.ms[spans]
        noise = partial.noise[rows] + self._weighted(stage)[_NOISE][spans]
        added = np.outer(self._chain.edges.loadables[spans], copies(stage))
        loadables = partial.loadables[rows] + added
        period = np.maximum(self._model.period(loads), means[rows, columns])
        bound = self._in_flight.throughput(order, period, path + rest[_MS, ends]).interval

        hopeful = np.nonzero((bound < to_beat) & (loadables.max(axis=1) <= self._room))[0]
        places = np.column_stack([partial.places[rows], ends])
        grown = Partial(places, loads, path, noise, loadables, bound)
        return grown.rows(hopeful[np.argsort(bound[hopeful], kind="stable")])

    def _table(self, stage: Assignment) -> StageCost:
        if stage not in self._tables:
            loads, ms = self._chain.stage_costs(self._model, stage)
            is_quiet = self._noise(stage) <= self._losses.most_noise
            self._tables[stage] = StageCost(loads, np.where(is_quiet, ms, np.inf))
        return self._tables[stage]

    def _noise(self, stage: Assignment) -> Array:
        layers = np.arange(self._chain.layer_count)
        return self._chain.totals(
            layers, self._losses.noise.get(int8_rules(stage) or "", 0 * layers)
        )

    def _weighted(self, stage: Assignment) -> Array:
        """Return a stage's table of mean loads for each weighting, then those of noise and time."""
        if stage not in self._means:
            loads, ms = self._table(stage)
            means = np.einsum("wd,dij->wij", self._weights, np.moveaxis(loads, -1, 0).copy())
            tables = np.concatenate([means, [self._noise(stage), ms]])
            self._means[stage] = np.where(ms < np.inf, tables, np.inf)
        return self._means[stage]

    def _rest(self, stages: DeviceOrder) -> Array:
        """Return the least of each of those, from each place to the end by these stages."""
        if stages not in self._rests:
            totals = self._weighted(stages[0]) + self._rest(stages[1:])[:, None]
            self._rests[stages] = totals.min(axis=-1)
        return self._rests[stages]
