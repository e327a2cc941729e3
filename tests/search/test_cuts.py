import itertools
import math
import random

import numpy as np
import pytest

from jedic import Graph
from jedic.ir.nodes import layer_of
from jedic.mapping import Cut, Mapping
from jedic.options import Options
from jedic.passes.dla.fitting import slow_heads
from jedic.passes.dla.loadables import loadables
from jedic.passes.dla.rules import refusal
from jedic.passes.partition.cuts import tag_stages
from jedic.passes.partition.stages import StageGraph, split_stages
from jedic.search import chain as chains
from jedic.search.branch_and_bound import Found, Search
from jedic.search.costs import CostModel, InFlight
from jedic.search.estimate import Workload
from jedic.search.losses import LossModel
from jedic.search.operations import float_layers
from jedic.targets import TARGETS
from tests.search.graphs import convolutions, random_network, space_of

XAVIER = TARGETS["xavier"]


def every_mapping(space, model, in_flight):
    """Really cut the graph in every way, and price the pieces. No table of the search is used."""
    graph, dla = space.graph, space.chain.dla
    for count in range(5):
        for layers in itertools.combinations(range(len(graph.layers) - 1), count):
            cuts = tuple(Cut(layer=layer) for layer in layers)
            tag_stages(graph, cuts)
            parts = [stage.graph for stage in split_stages(graph, space.orders[0] * (count + 1))]
            refused = [any(refusal(node, dla) for node in part.nodes) for part in parts]
            pieces = [len(loadables(part.nodes)) for part in parts]
            for order in (order for order in space.orders if len(order) == count + 1):
                loaded = [
                    sum(n * s.streams_per_turn for n, s in zip(pieces, order) if core in s.devices)
                    for core in ("dla0", "dla1")
                ]
                illegal = any(bad and stage.on_dla for bad, stage in zip(refused, order))
                if not illegal and max(loaded) <= dla.loadables_per_core:
                    throughput = (
                        Workload([*map(StageGraph, parts, order)], float_layers(graph))
                        .estimate(model, in_flight)
                        .throughput
                    )
                    yield Found(Mapping(order, cuts), throughput)


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 200))]
)
def test_the_search_equals_the_exhaustive_optimum(seed):
    chance = random.Random(seed)
    target = TARGETS[chance.choice(["xavier", "xavier-nx", "xavier-nx"])]
    options = Options(
        max_loadables=chance.choice([1, 2, 16]), streams=chance.choice([None, None, 2])
    )
    space, model = space_of(random_network(seed), target, options), CostModel(target)
    alone = Search(space.chain, model, InFlight()).best(space.orders[0]).throughput.interval
    in_flight = chance.choice(
        [
            InFlight(),
            InFlight(),
            InFlight(buffers=2),
            InFlight(max_latency=alone * chance.uniform(1.3, 4)),
        ]
    )

    best = {}
    for found in every_mapping(space, model, in_flight):
        order = tuple(stage.devices for stage in found.mapping.stages)
        best[order] = min(found.score, best.get(order, math.inf))
    expected = sorted(score for score in best.values() if score < math.inf)[:4]

    ranking = Search(space.chain, model, in_flight).ranked(space.orders, 4)
    assert [found.score for found in ranking] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_no_bound_hides_the_best_cuts_of_a_longer_network(seed):
    space = space_of(random_network(seed, layers=16), XAVIER, Options())
    search, last = Search(space.chain, CostModel(XAVIER), InFlight()), space.chain.places - 1
    for order in [order for order in space.orders if len(order) == 4][seed::5]:
        cuts = itertools.combinations(range(1, last), 3)
        least = min(search.price(order, [0, *places, last]).throughput.interval for places in cuts)
        found = search.best(order)
        assert (found.throughput.interval if found else math.inf) == pytest.approx(least)


def test_the_graph_is_not_copied_for_each_candidate(monkeypatch):
    copies, subgraph = [], Graph.subgraph
    monkeypatch.setattr(Graph, "subgraph", lambda *given: copies.append(1) or subgraph(*given))

    space = space_of(convolutions(20), XAVIER, Options())
    assert len(Search(space.chain, CostModel(XAVIER), InFlight()).ranked(space.orders, 4)) == 4
    assert len(copies) == 4  # the user's own, to simplify, as the baseline, and to rewrite


def test_a_very_long_network_is_cut_at_fewer_places(monkeypatch):
    monkeypatch.setattr(chains, "_MOST_CUTS", 10)
    chain = space_of(convolutions(60), XAVIER, Options()).chain
    assert len(chain.cuts) == 10
    assert np.diff([0, *chain.cuts, 59]).max() <= 12


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 60))]
)
def test_the_search_over_precisions_equals_the_exhaustive_optimum(seed):
    chance, target = np.random.default_rng(seed), TARGETS[["xavier-nx", "orin-nx"][seed % 2]]
    space, model = (
        space_of(random_network(seed, 5), target, Options(precision="auto")),
        CostModel(target),
    )
    chain = space.chain
    harm = chance.exponential(size=chain.layer_count) ** 2
    noises = {"gpu": harm * chance.random(len(harm)), "dla": harm}
    losses = LossModel(noises, 1, (chance.uniform(0.1, 0.8) * harm.sum()) ** 0.5)
    heads = {layer_of(node) for node in slow_heads(space.graph, space.graph.nodes, chain.dla)}

    def is_allowed(mapping):
        ends = [0, *(cut.layer + 1 for cut in mapping.cuts), chain.layer_count]
        in_int8 = [
            (x, range(i, j))
            for x, i, j in zip(mapping.stages, ends, ends[1:])
            if x.precision == "int8"
        ]
        noise = sum(noises["dla" if x.on_dla else "gpu"][span].sum() for x, span in in_int8)
        return noise <= losses.most_noise and not any(
            x.on_dla and heads & {*span} for x, span in in_int8
        )

    expected = min(
        x.score for x in every_mapping(space, model, InFlight()) if is_allowed(x.mapping)
    )

    (found,) = Search(chain, model, InFlight(), losses=losses).ranked(space.orders, 1)
    assert found.score == pytest.approx(expected, rel=1e-6)
    assert is_allowed(found.mapping)
