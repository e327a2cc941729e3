"""A bundle as one zip file."""

import json
import os
import random
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path
from zipfile import ZIP_BZIP2, ZipFile, ZipInfo

import numpy as np
import pytest

import jedic
from jedic.apps.evaluation.demo_dataset import write_dataset
from tests.doubles.machines import WITH_DLA
from tests.graphs import chain, noise, run_bundle
from tests.passes.int8.test_budget import CLASSIFY, classifier

MODEL, X = chain("Conv", "Relu", "Conv", "Conv"), noise(1, 8, 16, 16)
INT8 = {"precision": "int8", "calibration": X, "max_loss": 1}


@pytest.fixture(autouse=True)
def _nothing_stays_unpacked(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path_factory.mktemp("tmp")))
    yield
    assert not any(scratch.rglob("manifest.json"))


@pytest.fixture
def packed(build, tmp_path):
    return jedic.pack(build(MODEL, "gpu:gpu"), tmp_path / "net.zip")


def names_in(path):
    with ZipFile(path) as archive:
        return archive.namelist()


def test_it_runs_as_its_folder_does_and_holds_nothing_unpacked(packed, tmp_path):
    expected = run_bundle(tmp_path / "out.jedic", {"x": X})["y"]
    shutil.rmtree(tmp_path / "out.jedic")
    with jedic.Pipeline(packed) as pipeline:
        assert not any(Path(tempfile.gettempdir()).rglob("manifest.json"))
        packed.path.write_bytes(b"the next version, half copied")
        np.testing.assert_array_equal(pipeline.run(X)["y"], expected)


def test_two_compiles_give_the_same_bytes_whatever_their_files_times_and_modes(build, tmp_path):
    first = jedic.pack(build(MODEL, "dla:gpu", **INT8), tmp_path / "a.zip")
    again = build(MODEL, "dla:gpu", output=tmp_path / "elsewhere/b.jedic", **INT8)
    for file in filter(Path.is_file, again.path.rglob("*")):
        os.utime(file, (1e9, 1e9))
        file.chmod(0o700)
    (again.path / "notes.txt").write_text("private")
    for source in (again, first):
        assert jedic.pack(source, tmp_path / "b.zip").path.read_bytes() == first.path.read_bytes()


def test_every_command_takes_it(cli, tmp_path):
    write_dataset(tmp_path / "photos", 2, seed=0)
    int8 = "--precision", "int8", "--calibration", "photos", "--max-loss", 1
    cli("compile", "zoo:shapes", "--target", "cpu", "--input-shape", "1x3x64x64", *int8)
    assert "Wrote shapes.zip" in cli("pack", "shapes.jedic").out

    def outputs(bundle):
        for command in (
            "inspect {} --html page.html",
            "build {}",
            "verify {}",
            "bench {} --seconds 0.01 --warm-up 0 --layers",
            "export triton {} -o triton",
            "export deepstream {} -o deepstream",
            "convert {} -o joined.onnx",
            "run {} photos --threshold 0.01 -r results.json",
        ):
            cli(*command.format(bundle).split())
        layers = json.loads(cli("compare", "zoo:shapes", bundle, "photos", "--json").out)["layers"]
        return layers, Path("results.json").read_text(), cli("inspect", bundle, "--json").out

    assert outputs("shapes.zip") == outputs("shapes.jedic")


@pytest.mark.parametrize("version", WITH_DLA)
def test_a_board_builds_into_the_file_and_runs_its_plans_alone(machines, build, cli, version):
    bundle = build(MODEL, "dla:gpu:cpu", **INT8)
    cli("pack", bundle.path, "-o", "net.zip")
    assert "jedic build" in cli("pack", "net.zip", "--plans-only", "-o", "x.zip", status=2).err
    with ZipFile("net.zip", "a") as archive:
        archive.writestr("notes.txt", "mine")
    board = machines.jetson(version, "orin")

    cli("verify", "net.zip")  # which builds first, as for a folder
    cli("pack", "net.zip", "--plans-only")
    Path("net.plans.zip").rename("fleet.zip")

    assert {"notes.txt", "plans/0.dla.plan", "stages/0.onnx"} < set(names_in("net.zip"))
    graphs = [name for name in names_in("fleet.zip") if name.startswith("stages/")]
    last = bundle.manifest.stages[-1]
    assert graphs == [last.reference or last.onnx]
    builds = len(board.trt.builds)
    for command in ("build", "verify", "inspect"):
        cli(command, "fleet.zip")
    whole, slim = (run_bundle(name, {"x": X})["y"] for name in ("net.zip", "fleet.zip"))
    np.testing.assert_array_equal(slim, whole)
    assert len(board.trt.builds) == builds


def test_without_graphs_whatever_needs_them_says_so(machines, build, cli):
    machines.jetson("10.3.0")
    cli("pack", build(MODEL, "dla:gpu").path, "--plans-only", "-o", "fleet.zip")
    np.save("x.npy", X)
    for command in (
        "build fleet.zip --force",
        "compare fleet.zip model.onnx x.npy",
        "convert fleet.zip -o x.onnx",
        "inspect fleet.zip --html x.html",
        "bench fleet.zip --layers",
        "export triton fleet.zip -o x",
        "export deepstream fleet.zip -o x",
    ):
        assert "--plans-only" in cli(*command.split(), status=2).err
    machines.jetson("8.6.2")
    assert "TensorRT 8.6.2" in cli("run", "fleet.zip", "x.npy", status=2).err
    with pytest.raises(jedic.InputError, match="--plans-only"):
        jedic.Pipeline("fleet.zip")
    assert jedic.Bundle("fleet.zip")._repr_html_() is None
    machines.laptop()
    error = cli("run", "fleet.zip", "x.npy", status=2).err
    assert ("--plans-only" in error, "warning" in error) == (True, False)


def test_a_failed_build_leaves_the_file_as_it_was(machines, packed, tmp_path):
    before = packed.path.read_bytes()
    machines.jetson().trt.out_of_memory = True
    with pytest.raises(jedic.JedicError, match="memory"):
        jedic.build(packed)
    assert (packed.path.read_bytes(), [*tmp_path.glob(".net*")]) == (before, [])


def test_a_build_keeps_the_files_mode_and_a_version_that_arrived_meanwhile(machines, packed, build):
    newer = jedic.pack(build(MODEL), packed.path.with_name("next.zip"))
    packed.path.chmod(0o600)
    machines.jetson()
    assert stat.S_IMODE(jedic.build(packed).path.stat().st_mode) == 0o600

    with pytest.raises(jedic.JedicError, match="replaced meanwhile"):
        jedic.build(packed, force=True, progress=lambda *_: shutil.copy(newer, packed))
    assert jedic.Bundle(packed).manifest == newer.manifest


def test_a_predictor_is_of_one_version_though_the_file_is_replaced_as_it_loads(build, monkeypatch):
    bundles = (build(classifier(seed), target="cpu", **CLASSIFY) for seed in (0, 1))
    old, new = (jedic.pack(x, f"{x.path}{number}.zip") for number, x in enumerate(bundles))

    def replace_and_open(*arguments, **options):
        new.path.replace(old.path)
        pipeline = jedic.Pipeline(*arguments, **options)
        assert len([*Path(tempfile.gettempdir()).rglob("manifest.json")]) == 1
        return pipeline

    monkeypatch.setattr("jedic.apps.predictor.Pipeline", replace_and_open)
    with jedic.Predictor(old.path) as classify:
        assert classify._pipeline.bundle.manifest == classify.bundle.manifest == old.manifest


def test_what_a_killed_process_had_unpacked_is_removed_and_no_living_ones(packed):
    code = "import jedic, os, sys\nwith jedic.Bundle(sys.argv[1]).held(): os._exit(0)"
    scratch = Path(tempfile.gettempdir())
    with packed.held():
        environment = {**os.environ, "TMPDIR": str(scratch)}
        subprocess.run([sys.executable, "-c", code, packed.path], env=environment, check=True)
        assert len([*scratch.rglob("manifest.json")]) == 2
        jedic.Bundle(packed.path).check()
        assert [*scratch.rglob("manifest.json")] == [packed.file("manifest.json")]


def test_it_opens_under_any_name(packed):
    assert jedic.Bundle(packed.path.rename(f"{packed.path}.new")).manifest == packed.manifest


def test_a_folder_that_was_zipped_by_hand_opens(build, tmp_path):
    bundle = build(MODEL)
    path = shutil.make_archive(tmp_path / "by-hand", "zip", tmp_path, bundle.path.name)
    with ZipFile(path, "a") as archive:
        archive.writestr(f"__MACOSX/{bundle.path.name}/._manifest.json", "")
    (opened := jedic.Bundle(path)).check()
    assert opened.manifest == bundle.manifest


def test_a_damaged_archive_is_refused_or_means_the_same(packed):
    good, chance = packed.path.read_bytes(), random.Random(0)
    expected, refusals = packed.self_test()["y"], 0
    for trial in range(150):
        at = chance.randrange(len(good)) if trial % 2 else len(good) - chance.randrange(1, 400)
        flipped = good[:at] + bytes([good[at] ^ 1 << chance.randrange(8)]) + good[at + 1 :]
        packed.path.write_bytes(flipped if trial % 5 else good[:at])
        try:
            (opened := jedic.Bundle(packed)).check()
        except jedic.JedicError:
            refusals += 1
        else:
            assert opened.manifest == packed.manifest
            np.testing.assert_array_equal(opened.self_test()["y"], expected)
    assert refusals > 75


def entry(name, **fields):
    made = ZipInfo(name)
    for key, value in fields.items():
        setattr(made, key, value)
    return made


@pytest.mark.parametrize(
    ("added", "reason"),
    [
        (entry("../escaped"), "leads outside"),
        (entry("stages/../../escaped"), "leads outside"),
        (entry("..\\escaped"), "leads outside"),
        (entry("/escaped"), "leads outside"),
        (entry("link", external_attr=stat.S_IFLNK << 16), "is a link"),
        (entry("./stages/0.onnx"), "comes twice"),
        (entry("notes", compress_type=ZIP_BZIP2), "Deflate"),
        (entry("manifest.json/x"), "comes twice"),
    ],
)
def test_a_strange_entry_is_refused(packed, added, reason):
    with ZipFile(packed, "a") as archive:
        archive.writestr(added, "x")
    with pytest.raises(jedic.InputError, match=reason):
        jedic.Pipeline(packed.path)
    assert not any(Path(tempfile.gettempdir()).parent.rglob("escaped"))


def test_an_archive_that_would_fill_the_disk_is_not_unpacked(packed, monkeypatch):
    usage = shutil.disk_usage(packed.path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(jedic.JedicError, match="TMPDIR"):
        packed.check()


def test_it_replaces_only_a_packed_bundle_and_never_its_input(packed, cli):
    with ZipFile("photos.zip", "w") as archive:
        archive.writestr("a.jpg", "mine")
    cli("pack", "out.jedic", "-o", "net.zip")
    with ZipFile(shutil.copy("net.zip", "added-to.zip"), "a") as archive:
        archive.writestr("notes.txt", "mine")
    for command, reason in {
        "pack out.jedic -o photos.zip": "will not be replaced",
        "pack out.jedic -o added-to.zip": "will not be replaced",
        "pack net.zip": "overwrite the input",
        "pack out.jedic -o net.tar": "End the name in .zip",
        "compile model.onnx -o net.zip": "jedic pack",
        "inspect photos.zip": "no bundle",
        "inspect nett.zip": "net.zip",
    }.items():
        assert reason in cli(*command.split(), status=2).err
    assert names_in("photos.zip") == ["a.jpg"]
