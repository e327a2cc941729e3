"""The search space: a network's places to cut, and the orders of devices to try."""

from __future__ import annotations

from itertools import product
from typing import Iterator, Sequence, Tuple

from msgspec.structs import replace

from jedic.ir import Graph
from jedic.mapping import DEFAULT_STREAMS, Assignment, kind_of
from jedic.search.chain import Chain
from jedic.search.costs import InFlight
from jedic.search.losses import LOSSLESS
from jedic.targets import Dla, Target

DeviceOrder = Tuple[Assignment, ...]
_Devices = Tuple[str, ...]

_GPU = ("gpu",)
_MOST_GPU_TURNS = 4  # in a whole-network replica, for each frame that a DLA core takes
_FOR_THE_DLA, _FOR_MANY_STAGES, _FEW_STAGES = 1.05, 1.02, 3


class SearchSpace:
    """The mappings of a simplified graph that the user has left open.

    `alone` runs it on the target's main device, and lends every stage its options. With
    `any_streams` the streams are open too, and with `any_precision` each stage's precision.
    Without `dla`, no stage may use one.
    """

    def __init__(
        self,
        graph: Graph,
        target: Target,
        alone: Assignment,
        dla: Dla | None,
        in_flight: InFlight,
        *,
        exact: bool,
        any_streams: bool,
        any_precision: bool = False,
    ) -> None:
        usable = "dla0" in target.devices and alone.precision != "fp32"
        self.graph, self.in_flight, self.any_streams = graph, in_flight, any_streams
        self.any_precision, self.losses = any_precision, LOSSLESS
        self.chain = Chain(graph, alone.precision, dla if usable else None, exact=exact)
        self.orders = list(_orders(target, self.chain, alone, any_streams))
        if any_precision:  # where the GPU changes precision, it has two stages in a row
            runs = [(alone,) * count for count in (1, 2, 3) if count == 1 or not alone.on_cpu]
            variants = (each for x in (*runs, *self.orders[1:]) for each in in_any_precision(x))
            self.orders = [x for x in variants if all(a != b for a, b in zip(x, x[1:]))]


def has_dla(order: DeviceOrder) -> bool:
    return any(stage.on_dla for stage in order)


def has_int8(order: DeviceOrder) -> bool:
    return any(stage.precision == "int8" for stage in order)


def in_any_precision(order: DeviceOrder) -> Iterator[DeviceOrder]:
    """Yield the order with each stage in float or INT8, all in float first."""
    choices = [("fp32" if stage.on_cpu else "fp16", "int8") for stage in order]
    for precisions in product(*choices):
        yield tuple(replace(x, precision=each) for x, each in zip(order, precisions))


def _orders(
    target: Target, chain: Chain, alone: Assignment, any_streams: bool
) -> Iterator[DeviceOrder]:
    """Yield the target's main device alone, and then the others, simplest first.

    With `any_streams` each device gets two, so that it never waits for the host. Where loadables
    may run short, a DLA core is tried with one as well, which needs half as many.
    """
    yield (alone,)
    if chain.dla is None:
        return
    cores = tuple(device for device in target.devices if kind_of(device) == "dla")
    streams = None if any_streams else alone.streams
    most = 2 * DEFAULT_STREAMS * chain.edges.loadables.max()  # with two stages on a core
    counts = [DEFAULT_STREAMS, 1] if most > chain.dla.loadables_per_core else [DEFAULT_STREAMS]
    for order in sorted(_device_groups(cores), key=len):
        variants = (
            tuple(replace(alone, devices=d, streams=streams or _streams(d, each)) for d in order)
            for each in counts
        )
        yield from dict.fromkeys(variants)


def _streams(devices: _Devices, each: int) -> int:
    if devices == _GPU:
        return DEFAULT_STREAMS
    return len(devices) * (1 if devices.count("gpu") > 1 else each)


def _device_groups(cores: _Devices) -> Iterator[Sequence[_Devices]]:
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


def handicap(order: DeviceOrder) -> float:
    """Return by how much an order has to win. An estimate cannot vouch for a narrow lead."""
    on_dla = has_dla(order)
    more = len(order) > _FEW_STAGES if on_dla else len(order) - 1
    return (_FOR_THE_DLA if on_dla else 1) * _FOR_MANY_STAGES**more
