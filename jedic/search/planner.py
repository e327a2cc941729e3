"""Choose a mapping by the estimates, and choose again as mappings turn out otherwise."""

from __future__ import annotations

import math
from typing import Callable, Collection, Iterator, Sequence

from msgspec.structs import replace

from jedic.bundle.report import Accuracy, Candidate
from jedic.errors import InputError
from jedic.mapping import Mapping, kind_of
from jedic.passes.partition.stages import StageGraph
from jedic.search.branch_and_bound import Found, Search
from jedic.search.costs import CostModel, InFlight
from jedic.search.estimate import Workload
from jedic.search.losses import LOSSLESS, LossModel
from jedic.search.space import DeviceOrder, SearchSpace, has_dla, has_int8

SHOWN = 4  # candidates
CLEAR_GAIN = 1.15  # of the DLA over the GPU alone; a smaller one is within the estimate's error

_WORTH_REDOING, _WORTH_RECALIBRATING = 1.03, 1.1  # what a mapping must gain for that
_MOST_TRIED, _MOST_CHECKED = 4, 2  # beyond those, the main device alone gets one more of each

Filter = Callable[[DeviceOrder], bool]


class Planner:
    """Chooses among the space's orders, with any cuts, and the mappings that it has learnt of."""

    def __init__(self, space: SearchSpace, model: CostModel, embedded_ms: float = 0) -> None:
        self.space, self.model, self.embedded_ms = space, model, embedded_ms
        self.tried: dict[Mapping, Found] = {}  # as they turned out
        self.checked: set[Mapping] = set()  # those that were quantized, and kept to the budget
        self._failed: list[DeviceOrder] = []

    def choose(self) -> Found | None:
        """Return the fastest, unless a more accurate one is as fast for all that can be told."""
        best_of = self._ranking(self.space.losses)
        best = best_of(_any)
        if best is None or not (self.space.any_precision and has_int8(best.order)):
            return best
        alone, in_float = best_of(_without(has_dla)), best_of(_without(has_int8))
        if alone and has_dla(best.order) and _gain(best, alone) < CLEAR_GAIN:
            best = alone
        if in_float is None:
            return best
        _, most = self.model.spread({kind_of(x) for stage in in_float.order for x in stage.devices})
        return best if _gain(best, in_float) > most else in_float

    def learn(
        self,
        mapping: Mapping,
        stages: Sequence[StageGraph],
        in_fp16: Collection[int],
        moved: Collection[int],
    ) -> None:
        """Take note that a mapping has become these stages, with `moved` layers off the DLA."""
        space = self.space
        space.chain.learn(stages, moved)
        estimate = Workload(stages, in_fp16).estimate(self.model, space.in_flight, self.embedded_ms)
        self.tried[mapping] = Found(mapping, estimate.throughput, space.losses.noise_of(stages))

    def learn_accuracy(
        self, mapping: Mapping, without_fallback: Accuracy | None, *, is_met: bool
    ) -> None:
        if without_fallback is not None and self.space.losses.noise:
            noise = self.tried[mapping].noise
            self.space.losses = self.space.losses.corrected(noise, without_fallback)
        if is_met:
            self.checked.add(mapping)
        else:
            self._failed.append(mapping.stages)

    def refuse_too_slow(self) -> None:
        limits = self.space.in_flight
        search = self._search(self.space.losses, InFlight(limits.buffers or 1))
        found = [self.tried.get(x.mapping, x) for x in search.ranked(self.space.orders, 1)]
        if limits.max_latency < math.inf and (found := found or [*self.tried.values()]):
            least = min(found, key=lambda x: x.throughput.latency)
            raise InputError(
                f"no mapping is estimated to stay within {limits.max_latency:g} ms; the quickest, "
                f"{least.mapping}, takes {least.throughput.latency:.3g} ms.",
                "Raise --max-latency, or use INT8, a smaller input or batch, or fewer --buffers.",
            )

    def reasons(self, chosen: Found) -> Iterator[str]:
        """Say why INT8 and the DLA are not used, where they could be."""
        allowed, at_any_loss = (
            self._ranking(self.space.losses),
            self._ranking(LOSSLESS, afresh=True),
        )
        for name, has in (("INT8", has_int8), ("the DLA", has_dla)):
            if has(chosen.order) or (fastest := at_any_loss(has)) is None:
                continue
            gain, rival = _gain(fastest, chosen), allowed(has)
            if gain < 1.005:
                why = "no mapping with it is estimated to be faster"
            elif rival is None or _gain(fastest, rival) > _WORTH_REDOING:
                why = "where it would be faster, it loses more accuracy than --max-loss allows"
            else:
                why = f"its estimated gain of {gain - 1:.0%} is within the estimate's own error"
            yield f"{name} is not worth it here: {why}."

    def candidates(self, chosen: Found, batch: int) -> list[Candidate]:
        """Return the chosen one, its rivals or the ends of its trade, and the GPU alone."""
        losses, best_of = self.space.losses, self._ranking(self.space.losses)
        on_the_gpu = [order for order in self.space.orders if not has_dla(order)]
        at_any_latency = self._search(losses, InFlight(self.space.in_flight.buffers))
        alone = best_of(_without(has_dla)) or next(iter(at_any_latency.ranked(on_the_gpu, 1)), None)
        shown: list[tuple[Found | None, str]]
        if losses.noise:
            fastest = self._ranking(LossModel(losses.noise), afresh=True)(_any)
            shown = [(chosen, "chosen"), (best_of(_without(has_int8)), "most accurate")]
            shown += [(fastest, "fastest"), (alone, "GPU alone")]
        else:
            rivals = map(self._as_known, self._search(losses).ranked(self.space.orders, SHOWN))
            others = [x for x in rivals if x.mapping.split.devices != chosen.mapping.split.devices]
            others = [x for x in others if alone is None or _gain(x, alone) >= 1]
            rows = [chosen, *others][:SHOWN]
            is_new = alone and all(x.mapping.split != alone.mapping.split for x in rows)
            shown = [(x, "") for x in (*rows, alone if is_new else None)]
        return [
            Candidate(
                split=str(found.mapping),
                streams=":".join(str(stage.streams) for stage in found.order),
                precision=":".join(stage.precision for stage in found.order),
                fps=found.throughput.fps(batch),
                latency_ms=found.throughput.latency,
                loss=losses.loss(found.noise) if role else None,
                role=role,
            )
            for found, role in shown
            if found is not None
        ]

    def _ranking(
        self, losses: LossModel, *, afresh: bool = False
    ) -> Callable[[Filter], Found | None]:
        """Return a function that gives the best of a kind. `afresh` ignores what has been tried."""
        search = self._search(losses)

        def merit(found: Found) -> float:
            if afresh:
                return found.score
            if self.checked and has_int8(found.order) and found.mapping not in self.checked:
                return found.score * _WORTH_RECALIBRATING
            return found.score * (1 if found.mapping in self.tried else _WORTH_REDOING)

        def is_in_play(tried: Found) -> bool:
            is_hopeful = tried.noise <= losses.most_noise and (
                afresh or self._may_work(tried.order)
            )
            return is_hopeful or tried.mapping in self.checked

        def best_of(is_wanted: Filter) -> Found | None:
            orders = [x for x in self.space.orders if is_wanted(x) and (afresh or self._may_try(x))]
            found = [*map(self._as_known, search.ranked(orders, 1))]
            found += [x for x in self.tried.values() if is_wanted(x.order) and is_in_play(x)]
            return min((x for x in found if x.score < math.inf), key=merit, default=None)

        return best_of

    def _may_work(self, order: DeviceOrder) -> bool:
        """INT8 that fails on the DLA may do on the GPU, which rounds less. Not so the other way."""
        return not has_int8(order) or all(has_dla(x) and not has_dla(order) for x in self._failed)

    def _may_try(self, order: DeviceOrder) -> bool:
        """Each check of INT8 takes a calibration, so there can be only a few."""
        spare = not has_dla(order)
        may_check = len(self.checked) < _MOST_CHECKED + spare or not has_int8(order)
        return self._may_work(order) and may_check and (spare or len(self.tried) < _MOST_TRIED)

    def _search(self, losses: LossModel, in_flight: InFlight | None = None) -> Search:
        in_flight = in_flight or self.space.in_flight
        return Search(self.space.chain, self.model, in_flight, self.embedded_ms, losses)

    def _as_known(self, found: Found) -> Found:
        """With one batch in flight, a second stream has nothing to do."""
        if found.throughput.buffers == 1 and self.space.any_streams:
            stages = tuple(replace(stage, streams=len(stage.devices)) for stage in found.order)
            found = found._replace(mapping=Mapping(stages, found.mapping.cuts))
        return self.tried.get(found.mapping, found)


def _any(order: DeviceOrder) -> bool:
    return True


def _without(has: Filter) -> Filter:
    return lambda order: not has(order)


def _gain(found: Found, over: Found) -> float:
    return float(over.throughput.interval / found.throughput.interval)
