"""Map several networks to one board, so that their rates leave the most room to spare.

Loads add up over networks as they do over stages. So each network offers the mappings that no
other beats on every device, and a branch and bound takes one of each.
"""

from __future__ import annotations

import math
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
from msgspec.structs import replace

from jedic.arrays import Array
from jedic.mapping import Mapping
from jedic.search.branch_and_bound import Partial, Search, copies, weightings
from jedic.search.costs import DEVICES, CostModel, InFlight
from jedic.search.space import DeviceOrder, SearchSpace

_MOST_STAGES = 3  # of which every cut is offered
_SOLO = 4  # the network's best on a board of its own, which may have more
_AT_ONCE = 64  # unfinished plans that grow by a network together
_MOST_GROWN = 20_000_000  # many plans can tie; the most promising are looked at first
_TIE = 1 - 1e-9


class Offers(NamedTuple):
    """A network's mappings, one in each row."""

    mappings: list[Mapping]
    loads: Array  # ms for each frame, on each device
    loadables: Array


def offers(space: SearchSpace, model: CostModel, batch: int, embedded_ms: float = 0) -> Offers:
    chain, search = space.chain, Search(space.chain, model, InFlight(), embedded_ms, space.losses)
    rows: list[tuple[DeviceOrder, list[Any]]] = []
    for order in dict.fromkeys(sharing_orders(space, model)):
        cuts = search.every(order)
        rows += [(order, cuts.places[row].tolist()) for row in _unbeaten(cuts)]
    for found in search.ranked(space.orders, _SOLO):
        places = [chain.place_after(cut.layer) for cut in found.mapping.cuts]
        rows.append((found.mapping.stages, [0, *places, chain.places - 1]))
    loadables = np.zeros((len(rows), len(DEVICES)))
    for held, (order, places) in zip(loadables, rows):
        for stage, *span in zip(order, places, places[1:]):
            held += chain.edges.loadables[tuple(span)] * copies(stage)
    return Offers(
        [Mapping(order, chain.cuts_at(places)) for order, places in rows],
        np.array([search.totals(*row).loads / batch for row in rows]),
        loadables,
    )


def sharing_orders(space: SearchSpace, model: CostModel) -> Iterator[DeviceOrder]:
    """Yield the short orders with one DLA stage or none: on either core, and with fewer streams."""
    for order in space.orders:
        if len(order) > _MOST_STAGES or sum(stage.on_dla for stage in order) > 1:
            continue
        variants = [order]
        if "dla1" in model.target.devices:
            variants.append(
                tuple(replace(x, devices=("dla1",)) if x.devices == ("dla0",) else x for x in order)
            )
        yield from variants
        for variant in variants if space.any_streams else ():
            yield tuple(replace(x, streams=len(x.devices)) if x.on_dla else x for x in variant)


def _unbeaten(cuts: Partial) -> list[int]:
    """Return the rows that no other with as many loadables beats on both the GPU and the DLA."""
    gpu, held = cuts.loads[:, 0], cuts.loadables.sum(axis=1)
    rest = cuts.loads[:, 1:].sum(axis=1)
    kept: list[int] = []
    for count in np.unique(held):
        (rows,) = np.nonzero(held == count)
        rows = rows[np.lexsort([rest[rows], gpu[rows]])]
        least_before = np.minimum.accumulate([np.inf, *rest[rows[:-1]]])
        kept += rows[rest[rows] < least_before].tolist()
    return kept


class _Plans(NamedTuple):
    """Plans whose first networks have their mappings, one in each row."""

    choices: Array
    loads: Array
    loadables: Array
    bound: Array

    def rows(self, which: Array | slice) -> _Plans:
        return _Plans(*(column[which] for column in self))


def share(
    networks: Sequence[Offers], rates: Sequence[float], model: CostModel, room: int
) -> list[int] | None:
    """Return each network's row, or None if no plan keeps each core within `room` loadables."""
    weights = weightings(model).T
    loads = [network.loads * rate for network, rate in zip(networks, rates)]
    least = [(each @ weights).min(axis=0, initial=np.inf) for each in loads]

    def grow(plans: _Plans, to_beat: float) -> _Plans:
        done = plans.choices.shape[1]
        total = plans.loads[:, None] + loads[done]
        held = plans.loadables[:, None] + networks[done].loadables
        ahead = (total @ weights + sum(least[done + 1 :])).max(axis=-1)
        bound = np.maximum(model.period(total), ahead)
        before, row = hopeful = np.nonzero((bound < to_beat) & (held.max(axis=-1) <= room))
        choices = np.column_stack([plans.choices[before], row])
        grown = _Plans(choices, total[hopeful], held[hopeful], bound[hopeful])
        return grown.rows(np.argsort(grown.bound, kind="stable"))

    nothing = np.zeros((1, len(DEVICES)))
    waiting = [_Plans(np.zeros((1, 0), int), nothing, nothing, np.zeros(1))]
    best, to_beat, grown = None, math.inf, 0
    while waiting and (grown < _MOST_GROWN or best is None):
        plans = waiting.pop()
        plans = plans.rows(plans.bound < to_beat * _TIE)
        if not len(plans.bound):
            continue
        if (done := plans.choices.shape[1]) == len(networks):
            best, to_beat = plans.choices[0].tolist(), plans.bound[0]
            continue
        waiting += [plans.rows(slice(_AT_ONCE, None)), grow(plans.rows(slice(_AT_ONCE)), to_beat)]
        grown += min(len(plans.bound), _AT_ONCE) * len(loads[done])
    return best
