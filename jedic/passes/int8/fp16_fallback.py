"""Choose the layers that fall back to FP16: the most noise for each millisecond first."""

from __future__ import annotations

from itertools import accumulate
from operator import or_
from typing import Callable, Collection, Iterable, Iterator, Mapping, NamedTuple, Sequence

from jedic.bundle.report import Accuracy
from jedic.errors import JedicError, listed
from jedic.ir import Graph
from jedic.ir.work import effort
from jedic.passes.int8.accuracy import deciding, overshoot
from jedic.passes.int8.sensitivity import Sensitivity

# Within the budget, a fallback must take this share of the noise that is left. All together may add
# this share to the time, and touch this share of the work: the user did choose INT8.
_CLEAR_GAIN, _LITTLE_TIME, _LITTLE_WORK = 0.15, 0.05, 0.125
_STEP = 0.15  # of the noise that is left; the check could not tell a smaller one from chance
_OF_THE_WORK = 0.5  # the least that FP16 is taken to add, as it has half of INT8's peak rate
_NONE: frozenset[int] = frozenset()

WorkShares = Mapping[int, float]  # the share of the multiply-adds in each INT8 layer with weights


class OverBudget(JedicError):
    """No choice of layers keeps the loss within the budget."""


class Prices:
    """What leaving INT8 costs where no board is known. `search.prices` knows better."""

    def __init__(self, graph: Graph) -> None:
        self._work = {x.index: effort(x.nodes) for x in graph.layers}

    def cost(self, layers: Collection[int]) -> float:
        """Return the time that FP16 for these layers adds, as a share of the network's."""
        return sum(self._work[layer] for layer in layers) / (sum(self._work.values()) or 1)

    def stays_slow(self, layers: Collection[int]) -> bool:
        """Tell whether any of these layers would run on a device that is very slow in FP16."""
        return False


class _Offer(NamedTuple):
    layers: frozenset[int]
    merit: float  # noise taken away, over the time added


def _ranked(
    sensitivities: Sequence[Sensitivity], prices: Prices, working: WorkShares
) -> list[frozenset[int]]:
    """Return sets of layers, best first. Each is one source's cure, or the start of the network."""

    def cost(layers: Collection[int]) -> float:
        """A small network waits for its launches, so by time alone all of it would seem cheap."""
        return max(prices.cost(layers), _OF_THE_WORK * sum(working.get(x, 0) for x in layers))

    offers = [
        _Offer(each.layers, each.noise / (cost(each.layers) + 1e-9)) for each in sensitivities
    ]
    offers += _longer_starts(sensitivities, cost)
    return [offer.layers for offer in sorted(offers, key=lambda offer: -offer.merit)]


def _longer_starts(
    sensitivities: Sequence[Sensitivity], cost_of: Callable[[Collection[int]], float]
) -> Iterator[_Offer]:
    """The first layers cost only a later cut, and are often the most sensitive."""
    starts = [*accumulate((each.layers for each in sensitivities), or_, initial=_NONE)]
    noise, cost = (
        [0.0, *accumulate(each.noise for each in sensitivities)],
        [*map(cost_of, starts)],
    )
    at = 0
    while at < len(sensitivities):
        merits = {
            end: (noise[end] - noise[at]) / (max(cost[end] - cost[at], 0) + 1e-9)
            for end in range(at + 1, len(starts))
        }
        at = max(merits, key=merits.__getitem__)
        yield _Offer(starts[at], merits[at])


def cheap_fallback(
    sensitivities: Sequence[Sensitivity], prices: Prices, working: WorkShares, harmless: float
) -> frozenset[int]:
    """Return the layers whose fallback is worth it even within the budget.

    It stops once no more than the `harmless` share of the noise is left.
    """
    chosen = _NONE
    for offer in _ranked(sensitivities, prices, working):
        more, left = chosen | offer, _left(sensitivities, chosen)
        if (
            left > harmless * _left(sensitivities, _NONE)
            and _left(sensitivities, more) < (1 - _CLEAR_GAIN) * left
            and sum(working.get(layer, 0) for layer in more) <= _LITTLE_WORK
            and prices.cost(more) <= _LITTLE_TIME
            and not prices.stays_slow(more)
        ):
            chosen = more
    return chosen


def least_fallback(
    measure: Callable[[frozenset[int]], Accuracy],
    sensitivities: Sequence[Sensitivity],
    prices: Prices,
    working: WorkShares,
) -> frozenset[int]:
    """Return the fewest of the best offers that meet the budget, by doubling and then bisecting.

    Some of the `working` layers, which have weights, must be left in INT8.
    """
    choices, more = [_NONE], _NONE
    for offer in _ranked(sensitivities, prices, working):
        more = more if (more | offer).issuperset(working) else more | offer
        if _left(sensitivities, more) < (1 - _STEP) * _left(sensitivities, choices[-1]):
            choices.append(more)
    choices += [more] * (more != choices[-1])
    too_few, enough = 0, len(choices)
    while too_few + 1 < enough:
        count = (
            min(2 * too_few or 1, enough - 1) if enough == len(choices) else (too_few + enough) // 2
        )
        is_enough = overshoot(measure(choices[count])) <= 1
        too_few, enough = (too_few, count) if is_enough else (count, enough)
    if enough < len(choices):
        return choices[enough]
    last = deciding(measure(choices[too_few]))
    raise OverBudget(
        f"INT8 cannot meet --max-loss {last.budget:.3g}: the loss in {last.measure} is "
        f"still {last.loss:.4f} with hardly a layer left in INT8.",
        f"The most sensitive layers are {listed(most_sensitive(sensitivities))}.",
        "Raise --max-loss, calibrate on more images, or use --precision fp16 or auto.",
    )


def _left(sensitivities: Iterable[Sensitivity], in_fp16: frozenset[int]) -> float:
    return sum(each.noise for each in sensitivities if not each.layers <= in_fp16)


def most_sensitive(sensitivities: Iterable[Sensitivity], count: int = 5) -> list[int]:
    worst = sorted(sensitivities, key=lambda each: -each.noise)
    return list(dict.fromkeys(layer for each in worst for layer in sorted(each.layers)))[:count]
