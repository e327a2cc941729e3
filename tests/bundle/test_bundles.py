import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import jedic
from jedic.bundle import draft
from jedic.bundle.manifest import checksum
from jedic.compiler.build.cpu_fallback import move_to_cpu
from jedic.files import write_bytes
from tests.graphs import chain, devices, feed, load, run_bundle, stage_graphs

MODEL = chain("Conv", "Relu", "Conv", channels=2, size=4)
FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format1"


@pytest.fixture
def bundle(build):
    return build(MODEL, "gpu:gpu")


def rewrite(bundle, **changes):
    """Change the manifest as someone who knows about its checksum would."""
    fields = {**json.loads((bundle.path / "manifest.json").read_text()), **changes}
    (bundle.path / "manifest.json").write_text(json.dumps({**fields, "checksum": checksum(fields)}))


def test_a_bundle_runs_from_anywhere_without_its_source(bundle, tmp_path):
    stored = bundle.self_test()
    (tmp_path / "model.onnx").unlink()
    moved = bundle.path.rename(tmp_path / "другое место")
    assert str(tmp_path) not in (moved / "manifest.json").read_text()
    np.testing.assert_allclose(run_bundle(moved, {"x": stored["x"]})["y"], stored["y"], atol=1e-6)


def test_any_damaged_or_missing_file_is_caught_before_use(bundle):
    assert len(bundle.manifest.files) == 3
    for name in bundle.manifest.files:
        good = (bundle.path / name).read_bytes()
        (bundle.path / name).write_bytes(good[:-1] + bytes([good[-1] ^ 1]))
        with pytest.raises(jedic.InputError, match=f"{name} does not match"):
            jedic.Pipeline(bundle.path)
        (bundle.path / name).unlink()
        with pytest.raises(jedic.InputError, match=f"{name} is missing"):
            jedic.Pipeline(bundle.path)
        (bundle.path / name).write_bytes(good)


def test_a_damaged_manifest_is_refused_or_means_the_same(bundle):
    path, chance = bundle.path / "manifest.json", random.Random(0)
    good = path.read_bytes()
    for _ in range(500):
        damaged = bytearray(good)
        damaged[chance.randrange(len(good))] = chance.choice(b'019-"{[,:. ae\xff\0')
        path.write_bytes(damaged)
        try:
            assert jedic.Bundle(bundle.path).manifest == bundle.manifest
        except jedic.InputError:
            continue


def test_a_manifest_saved_by_a_windows_editor_still_opens(bundle):
    path = bundle.path / "manifest.json"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert jedic.Bundle(bundle.path).manifest == bundle.manifest


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 2}, "newer than this jedic"),
        ({"format": 0}, "damaged"),
        ({"files": {"../model.onnx": "0"}}, "outside the bundle"),
        ({"files": {"/etc/hostname": "0"}}, "outside the bundle"),
        ({"files": {}}, "no hash for"),
        ({"stages": []}, "damaged"),
        ({"buffers": 10**9}, "damaged"),
        ({"inputs": []}, "no earlier stage writes"),
        ({"inputs": [{"name": "x", "dtype": "object", "shape": [1]}]}, "damaged"),
        ({"inputs": [{"name": "x", "dtype": "int8", "shape": [10**6, 10**6]}]}, "too large"),
    ],
)
def test_a_manifest_that_asks_too_much_is_refused(bundle, changes, message):
    rewrite(bundle, **changes)
    with pytest.raises(jedic.InputError, match=message):
        jedic.Bundle(bundle.path)


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", None])
def test_something_else_at_the_output_is_never_replaced(build, tmp_path, name):
    kept = tmp_path / "out.jedic" / name if name else tmp_path / "out.jedic"
    kept.parent.mkdir(exist_ok=True)
    kept.write_text('{"name": "a web app"}')
    with pytest.raises(jedic.InputError, match="is not a bundle"):
        build(MODEL)
    assert kept.read_text() == '{"name": "a web app"}'


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_new_bundle_keeps_the_users_files_and_none_of_the_old(
    build, bundle, tmp_path, monkeypatch, can_exchange
):
    if not can_exchange:
        monkeypatch.setattr(draft, "_exchange", lambda first, second: False)
    (bundle.path / "notes").mkdir()
    (bundle.path / "notes" / "a.txt").write_text("mine")
    build(MODEL, "gpu", verify=False).check()
    files = {
        path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.*") if path.is_file()
    }
    inside = {"manifest.json", "recipe.yaml", "stages/0.onnx", "notes/a.txt"}
    assert files == {"model.onnx", *(f"out.jedic/{name}" for name in inside)}


def test_a_full_disk_leaves_the_old_bundle(bundle, cli, tmp_path, monkeypatch):
    def full(handle):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in cli("compile", "model.onnx", "-o", bundle.path, status=1).err
    assert jedic.Bundle(bundle.path).manifest == bundle.manifest
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "out.jedic"]


KILLED = """
import os, signal, sys, jedic
from jedic.bundle import draft
setattr(draft.Draft, sys.argv[1], lambda *_: os.kill(os.getpid(), signal.SIGKILL))
jedic.compile("model.onnx", output="out.jedic")
"""


@pytest.mark.parametrize(("moment", "stages"), [("_swap", 2), ("__exit__", 1)])
def test_a_kill_leaves_a_whole_bundle_and_the_next_run_cleans_up(
    build, bundle, tmp_path, moment, stages
):
    environment = {**os.environ, "PYTHONPATH": str(Path(jedic.__file__).parents[1])}
    killed = subprocess.run([sys.executable, "-c", KILLED, moment], cwd=tmp_path, env=environment)
    assert killed.returncode == -signal.SIGKILL
    survivor = jedic.Bundle(bundle.path)
    survivor.check()
    assert (len(survivor.manifest.stages), len(list(tmp_path.glob(".*.draft")))) == (stages, 1)
    build(MODEL)
    assert not list(tmp_path.glob(".*"))


def test_compiles_to_one_path_do_not_mix(tmp_path):
    net, splits = load(MODEL), ["gpu", "dla:gpu", "cpu:gpu"] * 3

    def compile_as(split):
        return devices(jedic.compile(net, split=split, target="orin", output=tmp_path / "a.jedic"))

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(compile_as, splits))
    assert [":".join(names).replace("dla0", "dla") for names in found] == splits
    last = jedic.Bundle(tmp_path / "a.jedic")
    assert run_bundle(last, feed(net))["y"].shape == (1, 2, 4, 4)
    assert [path.name for path in tmp_path.iterdir()] == ["a.jedic"]


def test_a_stage_can_be_divided_again_and_again(build):
    bundle = build(chain("Conv", "Conv", "Conv", "Conv", channels=2, size=4), "gpu")
    names, manifest = [node.name for node in stage_graphs(bundle)[0].nodes], bundle.manifest
    latency_before = manifest.report.estimated_latency_ms
    with draft.Draft(bundle) as new:
        for name in manifest.files:
            new.keep(name)
        for refused in (names[3], names[1]):
            move_to_cpu(new, manifest, 0, "TensorRT", {refused: "no"}, [])
        divided = new.commit(manifest)
    stored = divided.self_test()
    assert devices(divided) == ["gpu", "cpu", "gpu", "cpu"]
    assert all(stage.estimated_ms for stage in divided.manifest.stages)
    assert divided.manifest.report.estimated_latency_ms != latency_before
    np.testing.assert_allclose(run_bundle(divided, {"x": stored["x"]})["y"], stored["y"], atol=1e-6)


def test_sigterm_ends_a_command_as_ctrl_c_does(bundle, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(draft.Draft, "commit", lambda *_: signal.raise_signal(signal.SIGTERM))
    cli("compile", "model.onnx", "-o", bundle.path, status=130)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "out.jedic"]


def test_a_bundle_of_format_1_still_opens_and_runs(cli, tmp_path):
    path = shutil.copytree(FORMAT_1 / "tiny.jedic", tmp_path / "tiny.jedic")
    stored = jedic.Bundle(path).self_test()
    cli("verify", path)
    cli("inspect", path, "--html", "page.html")
    found = run_bundle(path, {"input": stored["input"]})
    assert list(found) == ["layer2"]
    np.testing.assert_allclose(found["layer2"], stored["layer2"], atol=0.05)


def test_a_graph_and_a_cache_of_format_1_still_compile(tmp_path):
    net = jedic.load(FORMAT_1 / "tiny.onnx")
    assert [layer.type for layer in net.layers] == ["convolutional"] * 3 + ["yolo"]
    cache = FORMAT_1 / "tiny.jedic" / "stages" / "calibration.cache"
    options = {"split": "dla:gpu@layer0", "precision": "int8", "calibration": cache}
    manifest = jedic.compile(net, target="orin", output=tmp_path / "a.jedic", **options).manifest
    assert manifest.metadata["application"]["name"] == "yolo"
    assert all(stage.int8_macs for stage in manifest.stages)


def test_the_longest_names_can_be_written_and_replaced(build, tmp_path):
    for _ in range(2):
        build(MODEL, output=tmp_path / ("b" * 255)).check()
        write_bytes(tmp_path / ("f" * 255), b"whole")
    assert sorted(path.name[0] for path in tmp_path.iterdir()) == ["b", "f", "m"]
