import random

import numpy as np
import pytest

from jedic import InputError
from jedic.ir import observing
from jedic.models.calibration_cache import read_cache, write_cache
from jedic.passes.int8.histograms import METHODS, Histogram
from tests.graphs import assert_same, feed, load, noise, random_model

CACHE = "TRT-100300-EntropyCalibration2\ninput:0: 3c010204\n(Unnamed Layer* 3) #1: 3d418306\n"
RANGES = {"input:0": pytest.approx(1), "(Unnamed Layer* 3) #1": pytest.approx(6)}


def histogram_of(*batches):
    histogram = Histogram()
    for batch in batches:
        histogram.add(batch)
    return histogram


def test_the_order_of_frames_does_not_matter():
    batches = [noise(5000, seed=i, scale=scale) for i, scale in enumerate([1e-3, 0, 1, 40, 3])]
    np.testing.assert_array_equal(
        histogram_of(*batches).counts, histogram_of(*batches[::-1]).counts
    )


def test_each_method_finds_what_it_is_named_for():
    values = np.random.RandomState(0).laplace(size=100_000).astype(np.float32)
    found = {method: histogram_of(values).range(method) for method in METHODS}

    def squared_error(limit):
        return np.mean(
            (np.clip(np.round(values / limit * 127), -127, 127) * limit / 127 - values) ** 2
        )

    assert found["max"] == np.abs(values).max()
    assert found["percentile"] == pytest.approx(np.percentile(np.abs(values), 99.99), rel=0.01)
    assert squared_error(found["mse"]) <= 1.02 * min(map(squared_error, np.linspace(4, 14, 40)))
    assert 4 < found["entropy"] <= found["max"]


@pytest.mark.parametrize("method", ["percentile", "entropy"])
def test_one_outlier_does_not_set_the_range(method):
    assert histogram_of(noise(100_000), np.float32([30])).range(method) < 8


def test_a_graph_observed_in_pieces_gives_the_same_tensors(monkeypatch):
    monkeypatch.setattr(observing, "_PIECE_ELEMENTS", 200)
    net = load(random_model(3))
    names = [node.outputs[0].name for node in net.nodes if node.outputs[0].name.startswith("t")]
    seen = dict(observing.Observer(net, names).run(feed(net)))
    assert_same(seen, net.run(feed(net), names), 1e-4)


@pytest.mark.parametrize(
    "saved",
    [
        CACHE.encode(),
        CACHE.replace("\n", "\r\n").encode("utf-8-sig"),
        CACHE.encode("utf-16"),
        CACHE.replace(": 3c", " :\t3C").replace("\n", "  # a note\n\n").rstrip().encode(),
    ],
    ids=["clean", "BOM and CRLF", "UTF-16", "untidy"],
)
def test_a_cache_reads_however_it_was_saved(tmp_path, saved):
    (tmp_path / "a.cache").write_bytes(saved)
    assert read_cache(tmp_path / "a.cache") == RANGES


@pytest.mark.parametrize(("version", "header"), [((10, 3), "100300"), ((8, 5, 2), "8502")])
def test_a_cache_is_written_as_tensorrt_writes_it(tmp_path, version, header):
    write_cache(tmp_path / "a.cache", {"input:0": 1.0, "(Unnamed Layer* 3) #1": 6.0}, version)
    assert (tmp_path / "a.cache").read_text() == CACHE.replace("100300", header)


@pytest.mark.parametrize("name", ["mobileone_s1", "yolov11_n_best"])
def test_real_caches_survive_a_round_trip(data, tmp_path, name):
    real = data / "jedi" / "calibration_tables" / f"{name}.table"
    write_cache(tmp_path / "a.cache", read_cache(real), (10, 7))
    assert (tmp_path / "a.cache").read_text().splitlines() == real.read_text().splitlines()


def test_a_damaged_cache_is_read_or_refused_but_never_crashes(tmp_path):
    chance, refused = random.Random(0), 0
    for _ in range(1000):
        damaged = bytearray(CACHE.encode())
        start = chance.randrange(len(damaged))
        damaged[start : start + chance.randrange(3)] = bytes([chance.randrange(256)])
        (tmp_path / "a.cache").write_bytes(damaged)
        try:
            assert all(0 <= value < np.inf for value in read_cache(tmp_path / "a.cache").values())
        except InputError:
            refused += 1
    assert 300 < refused < 1000
