"""The orders of devices that the search tries."""

from __future__ import annotations

from itertools import product
from typing import Iterator, Sequence, Tuple

from jedic.mapping import DEFAULT_STREAMS, Assignment, kind_of
from jedic.search.chain import Chain
from jedic.targets import Target

Layout = Tuple[Assignment, ...]
_Devices = Tuple[str, ...]

_GPU = ("gpu",)
_MOST_GPU_TURNS = 4  # in a whole-network replica, for each frame that a DLA core takes
_FOR_THE_DLA, _FOR_MANY_STAGES, _FEW_STAGES = 1.05, 1.02, 3


def layouts(target: Target, chain: Chain, streams: int | None) -> Iterator[Layout]:
    """Yield the target's main device alone, and then the others, simplest first.

    Unless `streams` is given, each device gets two, so that it never waits for the host. Where
    loadables may run short, a DLA core is tried with one as well, which needs half as many.
    """
    precision = chain.precision
    yield (Assignment(target.devices[:1], precision, streams or DEFAULT_STREAMS),)
    if chain.dla is None:
        return
    cores = tuple(device for device in target.devices if kind_of(device) == "dla")
    most = 2 * DEFAULT_STREAMS * chain.edges.loadables.max()  # with two stages on a core
    counts = [DEFAULT_STREAMS, 1] if most > chain.dla.loadables_per_core else [DEFAULT_STREAMS]
    for order in sorted(_orders(cores), key=len):
        variants = (
            tuple(Assignment(d, precision, streams or _streams(d, each)) for d in order)
            for each in counts
        )
        yield from dict.fromkeys(variants)


def _streams(devices: _Devices, each: int) -> int:
    if devices == _GPU:
        return DEFAULT_STREAMS
    return len(devices) * (1 if devices.count("gpu") > 1 else each)


def _orders(cores: _Devices) -> Iterator[Sequence[_Devices]]:
    """Yield one or two DLA stages with the GPU in any gap, and replicas."""
    first, last = cores[:1], cores[-1:]
    for stages in dict.fromkeys([(cores,), (first,), (cores, cores), (first, last)]):
        for gaps in product([(), (_GPU,)], repeat=len(stages) + 1):
            order = [*gaps[0], *(d for stage, gap in zip(stages, gaps[1:]) for d in (stage, *gap))]
            if all(a != b for a, b in zip(order, order[1:])):
                yield order
    for turns in range(1, _MOST_GPU_TURNS + 1):
        yield [_GPU * turns + cores]
        yield [_GPU * turns + cores, _GPU]  # for a head that the DLA refuses


def handicap(layout: Layout) -> float:
    """Return by how much a layout has to win. An estimate cannot vouch for a narrow lead."""
    return (_FOR_THE_DLA if any(stage.on_dla for stage in layout) else 1) * (
        _FOR_MANY_STAGES if len(layout) > _FEW_STAGES else 1
    )
