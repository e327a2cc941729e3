"""Decide what to measure next. Every decision follows from the study, so a new run resumes."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass
from typing import Callable, Iterator, Protocol, Sequence

from msgspec.structs import replace

from jedic import limits
from jedic.errors import JedicError
from jedic.mapping import Mapping, default_buffers, kind_of
from jedic.search.branch_and_bound import Found, Search
from jedic.search.costs import CostModel, InFlight
from jedic.search.profiles import Build, Setting, StageTime, Study, Trial
from jedic.search.space import DeviceOrder, SearchSpace
from jedic.targets import Target
from jedic.tuning.corrections import correct, places_of, probe

_SHORTLIST = 3
_ROUNDS = 4  # of searching and correcting
_GAIN = 0.01  # a smaller one is noise
_CONFIRMATIONS, _DUEL = 2, 5  # runs of a new leader, and of it and the default at the end
_EXPLORING = 0.8  # of the budget; the rest is for the duel
_NEARLY = 1.1  # a moved cut is tried if the model finds it at most this much slower
_STEPS = (1, -1, 2, -2)  # by which a cut is moved

_log = logging.getLogger(__name__)


class Rig(Protocol):
    """The machine."""

    def time_stages(self, setting: Setting) -> list[StageTime]: ...

    def run(self, setting: Setting) -> Trial: ...

    def keep(self, settings: Sequence[Setting]) -> None:
        """Take note of the builds that will be needed again."""

    def can_afford(self, setting: Setting, share: float) -> bool:
        """Tell whether a measurement would end within this share of the budget."""


@dataclass(frozen=True)
class Goal:
    energy: bool = False
    max_latency: float = math.inf

    def merit(self, trial: Trial) -> float:
        """More is better. It is negative for a trial whose latency is too high."""
        if trial.p99_ms > self.max_latency:
            return -trial.p99_ms
        return 1 / (trial.joules or math.inf) if self.energy else trial.fps


@dataclass(frozen=True)
class Tunable:
    """What the user has left to be tuned."""

    orders: Sequence[DeviceOrder]  # none if the cuts are given
    devices: bool
    streams: bool
    buffers: bool


class Tuner:
    def __init__(
        self,
        space: SearchSpace,
        target: Target,
        study: Study,
        rig: Rig,
        goal: Goal,
        tunable: Tunable,
        save: Callable[[], None],
    ) -> None:
        self._chain, self._target, self._study, self._rig = space.chain, target, study, rig
        self._in_flight, self._losses = space.in_flight, space.losses
        self._goal, self._tunable, self._save = goal, tunable, save
        self._failed: set[Build] = set()
        self.out_of_time = False

    def tune(self, default: Setting) -> Setting:
        """Return the best setting found. It is the default unless another beat that in turns."""
        self._default = self._best = default
        self._rig.keep([default])
        if not self._runs(default):
            self._study.trials.append(self._rig.run(default))
            self._learn()
        for setting in dict.fromkeys(trial.setting for trial in self._study.trials):
            self._challenge(setting)
        if self._tunable.orders:
            self._time_stages(default)
            if self._tunable.devices:
                self._profile()
        tried: set[tuple[int, int]] = set()
        # While the host is the limit all mappings tie, so other workers call for another look.
        while (workers := (self._best.pre_workers, self._best.post_workers)) not in tried:
            tried.add(workers)
            if self._tunable.orders:
                self._follow_the_model()
            while any(
                self._challenge(s)
                for s in (*self._other_precisions(), *self._moved_cuts(), *self._turned_knobs())
            ):
                pass
        return self._duel()

    def typical(self, setting: Setting) -> Trial:
        """Return a setting's median trial; of two, the worse."""
        trials = sorted(self._runs(setting), key=self._goal.merit)
        return trials[(len(trials) - 1) // 2]

    # What to try

    def _profile(self) -> None:
        stages = (stage for order in self._tunable.orders for stage in order)
        for kind in dict.fromkeys(kind_of(device) for stage in stages for device in stage.devices):
            if (mapping := probe(self._chain, self._target, kind)) is not None:
                self._time_stages(self._setting(mapping, 1))

    def _follow_the_model(self) -> None:
        for _ in range(_ROUNDS):
            known = len(self._study.stage_times)
            for found in self._shortlist():
                setting = self._setting(found.mapping, int(found.throughput.buffers))
                self._challenge(setting)
                self._time_stages(setting)
            if len(self._study.stage_times) == known:
                return

    def _shortlist(self) -> list[Found]:
        search, orders = self._search(self._in_flight), self._tunable.orders
        # Replicas come in many near copies, which would crowd the pipelines out.
        replicas = [x for x in orders if x[0].on_dla and "gpu" in x[0].devices]
        others = [x for x in orders if x not in replicas]
        shortlist = [*search.ranked(others, _SHORTLIST), *search.ranked(replicas, 1)]
        # The model may be wrong about the latency too, so the limit alone never empties the list.
        shortlist = shortlist or self._search(InFlight(1)).ranked(orders, 1)
        shortlist.sort(key=lambda found: found.score)
        if self._goal.energy:  # which the model knows nothing of: add mappings that rest the GPU
            frugal = [x for x in others if x[0].on_dla and len(x) <= 2]
            shortlist += search.ranked(frugal, 2 * _SHORTLIST)
        return shortlist

    def _moved_cuts(self) -> Iterator[Setting]:
        best, search = self._best, self._search(InFlight())
        if not self._tunable.orders or (places := places_of(best, self._chain)) is None:
            return
        order = best.stages(self._chain.precision)
        moves = [
            search.price(order, [*places[:index], places[index] + step, *places[index + 1 :]])
            for index in range(1, len(places) - 1)
            for step in _STEPS
            if places[index - 1] < places[index] + step < places[index + 1]
        ]
        moves += [  # a whole stage, which keeps the balance where moving one of its ends does not
            search.price(order, [*places[:n], start + step, end + step, *places[n + 2 :]])
            for n, (start, end) in enumerate(zip(places[1:-2], places[2:-1]), 1)
            for step in (1, -1)
            if places[n - 1] < start + step and end + step < places[n + 2]
        ]
        moves = [found for found in moves if found.noise <= self._losses.most_noise]
        now = search.price(order, places).throughput.interval
        for found in sorted(moves, key=lambda found: found.throughput.interval):
            if found.throughput.interval < _NEARLY * now:
                yield replace(best, split=found.mapping.split)

    def _other_precisions(self) -> Iterator[Setting]:
        """The model may be wrong about what INT8 gains, so change one stage at a time."""
        best, search = self._best, self._search(InFlight())
        if (places := places_of(best, self._chain)) is None:
            return
        now = best.stages(self._chain.precision)
        for order in self._tunable.orders:
            if tuple(stage.devices for stage in order) != best.split.devices:
                continue
            changes = sum(a.precision != b.precision for a, b in zip(order, now))
            if (
                changes == 1
                and (found := search.price(order, places)).noise <= self._losses.most_noise
            ):
                yield replace(self._setting(found.mapping, best.buffers), streams=best.streams)

    def _turned_knobs(self) -> Iterator[Setting]:
        best = self._best
        order = best.stages(self._chain.precision)
        for devices in dict.fromkeys(stage.devices for stage in order if self._tunable.streams):
            each = next(stage.streams for stage in order if stage.devices == devices) // len(
                devices
            )
            for count in _around(each, limits.STREAMS // len(devices)):
                streams = count * len(devices)
                other = [replace(s, streams=streams) if s.devices == devices else s for s in order]
                more = (
                    default_buffers(other) - default_buffers(order) if self._tunable.buffers else 0
                )
                buffers = min(max(best.buffers + more, 1), limits.BUFFERS)
                yield replace(best, streams=tuple(s.streams for s in other), buffers=buffers)
        for count in _around(best.buffers, limits.BUFFERS) if self._tunable.buffers else ():
            yield replace(best, buffers=count)
        most = min(best.buffers, limits.WORKERS)  # a worker needs a buffer to work on
        for knob in ("pre_workers", "post_workers"):
            for count in _around(getattr(best, knob), most):
                yield replace(best, **{knob: count})

    def _setting(self, mapping: Mapping, buffers: int) -> Setting:
        streams = tuple(stage.streams for stage in mapping.stages)
        precisions = tuple(stage.precision for stage in mapping.stages)
        own = () if set(precisions) == {self._chain.precision} else precisions
        return replace(
            self._best, split=mapping.split, streams=streams, buffers=buffers, precisions=own
        )

    def _search(self, in_flight: InFlight) -> Search:
        model = CostModel(self._target).corrected(self._study.corrections, self._study.precision)
        return Search(self._chain, model, in_flight, losses=self._losses)

    # Measuring

    def _challenge(self, setting: Setting) -> bool:
        """Make a setting the best if it leads after one run, and still leads after another."""
        to_beat = self._goal.merit(self.typical(self._best))
        for count in range(1, _CONFIRMATIONS + 1):
            if not self._measure(setting, count, _EXPLORING):
                return False
            if self._goal.merit(self.typical(setting)) <= to_beat + _GAIN * abs(to_beat):
                return False
        self._best = setting
        self._rig.keep([self._default, setting])
        return True

    def _duel(self) -> Setting:
        """The best of many noisy runs was lucky, and the machine's speed drifts: take turns."""
        pair = self._default, self._best
        for count in range(2, _DUEL + 1) if self._best != self._default else ():
            for setting in pair:
                self._measure(setting, count, 1.0)
        return max(pair, key=lambda setting: self._goal.merit(self.typical(setting)))

    def _measure(self, setting: Setting, count: int, share: float) -> bool:
        """Have `count` trials of a setting, given that there is one fewer."""
        if len(self._runs(setting)) < count:
            self._attempt(setting, share, lambda: self._study.trials.append(self._rig.run(setting)))
        return len(self._runs(setting)) >= count

    def _time_stages(self, setting: Setting) -> None:
        times = self._study.stage_times
        if setting.split not in times and not setting.precisions:  # a study times one precision
            self._attempt(
                setting,
                _EXPLORING,
                lambda: times.update({setting.split: self._rig.time_stages(setting)}),
            )

    def _attempt(self, setting: Setting, share: float, measure: Callable[[], None]) -> None:
        if setting.build in self._failed:
            return
        if not self._rig.can_afford(setting, share):
            self.out_of_time = True
            return
        try:
            measure()
        except JedicError as error:
            _log.warning("%s is left out: %s", setting.split, error.message)
            self._failed.add(setting.build)
        else:
            self._learn()

    def _learn(self) -> None:
        self._study.corrections = correct(self._chain, self._target, self._study)
        self._save()

    def _runs(self, setting: Setting) -> list[Trial]:
        return [trial for trial in self._study.trials if trial.setting == setting]


def _around(value: int, most: int) -> list[int]:
    near = dict.fromkeys([2 * value, value + 1, value // 2, value - 1])
    return [count for count in near if 1 <= count <= most]
