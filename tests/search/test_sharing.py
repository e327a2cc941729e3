"""Several networks on one board."""

import itertools
import json
import random

import numpy as np
import pytest

import jedic
from jedic.apps import Instance, run_instances
from jedic.apps.evaluation.demo_dataset import write_dataset
from jedic.options import Options
from jedic.search.branch_and_bound import Search
from jedic.search.costs import CostModel, InFlight
from jedic.search.sharing import offers, share, sharing_orders
from jedic.targets import TARGETS
from tests.search.graphs import convolutions, random_network, space_of

BOARD = TARGETS["xavier-nx"]


def every_load(space, model):
    """Return the loads and loadables of every short mapping, with none left out as beaten."""
    search, last, rows = Search(space.chain, model, InFlight()), space.chain.places - 1, []
    for order in set(sharing_orders(space, model)):
        for cuts in itertools.combinations(range(1, last), len(order) - 1):
            places = [0, *cuts, last]
            loads, ms = search.totals(order, places)
            pieces = [space.chain.edges.loadables[span] for span in zip(places, places[1:])]
            held = [
                sum(n * x.streams_per_turn for n, x in zip(pieces, order) if core in x.devices)
                for core in ("dla0", "dla1")
            ]
            rows += [[*loads, *held]] if ms < np.inf else []
    return np.array(rows)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 100))]
)
def test_the_plan_for_two_networks_equals_the_exhaustive_optimum(seed, monkeypatch):
    monkeypatch.setattr(Search, "ranked", lambda *_: [])  # which would add longer mappings
    chance, model = random.Random(seed), CostModel(BOARD)
    room, rates = chance.choice([1, 2, 3, 16]), [1, chance.uniform(0.2, 5)]
    spaces = [
        space_of(random_network(2 * seed + n), BOARD, Options(max_loadables=room)) for n in (0, 1)
    ]
    first, second = (every_load(x, model) * [*[r] * 4, 1, 1] for x, r in zip(spaces, rates))
    pairs = first[:, None] + second
    expected = model.period(pairs[..., :4])[pairs[..., 4:].max(axis=-1) <= room].min()

    networks = [offers(space, model, 1) for space in spaces]
    rows = share(networks, rates, model, room)

    found = sum(x.loads[row] * rate for x, row, rate in zip(networks, rows, rates))
    assert model.period(found) == pytest.approx(expected)
    assert sum(x.loadables[row] for x, row in zip(networks, rows)).max() <= room


def test_networks_share_the_devices_that_each_would_fill_alone():
    plan = jedic.plan([convolutions(), convolutions(6)], [200, 100], target="xavier")
    first, second = plan.models
    assert first.estimated_fps == pytest.approx(2 * second.estimated_fps)
    assert first.estimated_fps == pytest.approx(200 * plan.headroom)
    assert 0.5 * first.estimated_alone_fps < first.estimated_fps < 0.9 * first.estimated_alone_fps
    assert plan.busy.keys() == {"gpu", "dla0", "dla1"}


def test_rates_that_cannot_be_met_are_named(cli):
    models = "zoo:shapes", "zoo:yolov4-tiny"
    flags = "--target", "orin-nano", "--rate", 5, "--rate", 90_000, "--json"
    _, out, err = cli("plan", *models, *flags, status=1)
    facts = json.loads(out)
    assert [(x["model"], x["split"], x["dla_loadables"]) for x in facts["models"]] == [
        ("shapes", "gpu", 0),
        ("yolov4-tiny", "gpu", 0),
    ]
    assert f"reach {facts['headroom']:.0%}" in err
    assert "Even alone, yolov4-tiny" in err
    assert "Even alone, shapes" not in err


def test_a_plan_is_compiled_as_printed_and_runs_together(cli, tmp_path):
    pictures = write_dataset(tmp_path / "pictures", 2, seed=0).parent
    flags = "--target", "xavier", "--rate", 30, "--embed", "-o", "board"
    facts = json.loads(cli("plan", "zoo:shapes", "zoo:shapes", *flags, "--json").out)

    bundles = [jedic.Bundle(model["bundle"]) for model in facts["models"]]
    assert [x.path.name for x in bundles] == ["shapes-0.jedic", "shapes-1.jedic"]
    assert [x.manifest.report.split for x in bundles] == [x["split"] for x in facts["models"]]
    assert run_instances([Instance(bundle, pictures) for bundle in bundles]).frames == 4


@pytest.mark.parametrize(
    ("models", "keywords", "words"),
    [
        ([], {}, "one or more"),
        (["zoo:shapes"], {"rates": [1, 2]}, "2 rates for 1 model"),
        (["zoo:shapes"], {"rates": [0]}, "--rate cannot be 0"),
        (["zoo:shapes"], {"pin": ["0=gpu"]}, "pin belongs to one model"),
    ],
)
def test_what_makes_no_plan_is_refused(models, keywords, words):
    with pytest.raises(jedic.InputError, match=words):
        jedic.plan(models, **keywords)
