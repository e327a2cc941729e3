"""The cache saves work, and changes no result."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import List

import onnx
import pytest

import jedic
from jedic.analysis_cache import AnalysisCache
from tests.graphs import kernel, save
from tests.passes.int8.test_quantizing import PLAIN, SAMPLES

ANALYSES = ("Calibrating", "Measuring", "Reconstructing", "Checking")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/jedic/analyses"


@pytest.fixture
def analysed(build):
    """Compile, and return the kinds of analysis that had to run."""

    def run(model=PLAIN, split="dla:gpu@layer1", **options):
        steps = set()
        options = {"precision": "int8", "calibration": SAMPLES, "target": "xavier", **options}
        run.bundle = build(model, split, progress=lambda x, *_: steps.add(x.split()[0]), **options)
        return steps.intersection(ANALYSES)

    return run


def test_a_recompile_pays_only_for_what_changed(analysed):
    other_weights = onnx.ModelProto.FromString(PLAIN.SerializeToString())
    other_weights.graph.initializer[0].raw_data = kernel(8, 8, 3, 3, seed=9).tobytes()
    other_samples = SAMPLES.copy()
    other_samples[-1, 0, 0, 0] += 1

    assert analysed() == set(ANALYSES)
    assert analysed(streams=3, buffers=4, max_loss=0.5) == set()
    assert "Measuring" not in analysed(split="gpu:dla@layer0")
    assert "Checking" in analysed(calibration_method="max")
    assert analysed(other_weights) == set(ANALYSES)
    assert analysed(calibration=other_samples) == set(ANALYSES)


def test_a_bundle_is_the_same_from_a_full_damaged_absent_or_unwritable_cache(
    analysed, folder, monkeypatch, tmp_path
):
    def made():
        return analysed(), (analysed.bundle.path / "manifest.json").read_bytes()

    steps, expected = made()
    assert made() == (set(), expected)
    for index, path in enumerate(sorted(folder.iterdir())):
        data = path.read_bytes()
        path.write_bytes([b"", data[:-9], data[:-1] + bytes([data[-1] ^ 1])][index % 3])
    assert made() == (steps, expected)
    assert made() == (set(), expected)
    monkeypatch.setenv("JEDIC_CACHE_MB", "0")
    assert made() == (steps, expected)
    monkeypatch.delenv("JEDIC_CACHE_MB")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "model.onnx"))
    assert made() == (steps, expected)


def test_two_compiles_can_share_it(tmp_path):
    model = save(PLAIN, tmp_path / "m.onnx")

    def files(name):
        options = {"precision": "int8", "calibration": SAMPLES, "target": "orin"}
        return jedic.compile(model, output=tmp_path / name, **options).manifest.files

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(files, ["a", "b"])
    assert first == second == files("c")


def test_the_least_recently_used_go_when_it_is_full(folder, monkeypatch):
    monkeypatch.setenv("JEDIC_CACHE_MB", "1")
    made = []

    def use(key, size=300_000):
        for path in folder.glob("*"):  # the clock may be too coarse to tell
            os.utime(path, ns=(0, path.stat().st_mtime_ns - 10**9))
        AnalysisCache().remember(key, List[bytes], lambda: made.append(key) or [bytes(size)])

    for key in "abcadacb":
        use(key)
    use("too large", 2_000_000)
    assert made == [*"abcdb", "too large"]
    assert 900_000 < sum(path.stat().st_size for path in folder.iterdir()) <= 10**6


def test_a_limit_that_is_no_number_is_refused(build, monkeypatch):
    monkeypatch.setenv("JEDIC_CACHE_MB", "2G")
    with pytest.raises(jedic.InputError, match="JEDIC_CACHE_MB cannot be '2G'"):
        build(PLAIN)


def test_progress_is_one_measure_that_only_rises_and_a_log_gets_plain_lines(build, cli):
    calls = []
    build(PLAIN, precision="auto", calibration=SAMPLES, progress=lambda *x: calls.append(x))
    done = [done / total for _, done, total in calls]
    assert done == sorted(done)
    assert done[0] == 0
    assert cli("compile", "model.onnx", "--target", "orin").err.splitlines() == [
        "Loading the model...",
        "Writing the stages...",
        "Verifying the stages...",
    ]
