"""No command removes or overwrites what it did not write, and each replaces what it did."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

import jedic
from jedic.apps.evaluation.demo_dataset import write_dataset
from tests.graphs import chain, noise, save


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    write_dataset(folder / "photos", 2, seed=0)
    model = save(chain("Conv", "Conv"), folder / "net.onnx")
    np.save(folder / "x.npy", noise(1, 8, 16, 16))
    for name, source in ("net", model), ("shapes", "zoo:shapes"):
        jedic.compile(source, target="cpu", verify=False, output=folder / f"{name}.jedic")
    return folder


@pytest.fixture(autouse=True)
def _files(prepared, tmp_path):
    shutil.copytree(prepared, tmp_path, dirs_exist_ok=True)


def someone_elses(path):
    """Write a sound file of the kind that the name says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".jpg", ".png"):
        cv2.imwrite(str(path), np.zeros((8, 8), np.uint8))
    elif path.suffix in (".npy", ".npz"):
        (np.save if path.suffix == ".npy" else np.savez)(path, noise(1, 8, 16, 16))
    elif path.suffix == ".onnx":
        save(chain("Conv"), path)
    elif path.suffix == ".jsonl":
        path.write_text('{"image_id":1,"file_name":"a.jpg","caption":"mine"}\n')
    else:
        path.write_text(json.dumps([{"image_id": 1, "jedic": "mine"}]))
    return path.read_bytes()


@pytest.mark.parametrize(
    ("command", "written"),
    [
        ("convert net.onnx -o out.onnx", "out.onnx"),
        ("compile net.onnx --no-verify --dump-passes dumps", "dumps/00-import.onnx"),
        ("inspect net.onnx --html page.html", "page.html"),
        ("inspect net.jedic --html page.html", "page.html"),
        ("bench net.jedic --seconds 0.01 --warm-up 0 --trace trace.json", "trace.json"),
        ("run net.jedic x.npy -r y.npy", "y.npy"),
        ("run net.jedic x.npy -r y.npz", "y.npz"),
        ("run shapes.jedic photos -r r.json", "r.json"),
        ("run shapes.jedic photos -r r.json --threshold 1", "r.json"),
        ("run shapes.jedic photos -r r.jsonl", "r.jsonl"),
        ("run shapes.jedic photos --draw drawn", "drawn/0002.jpg"),
        ("run shapes.jedic photos --draw drawn.mp4", "drawn.mp4"),
        ("export triton net.jedic -o models", "models/net_stage0/1/model.onnx"),
        ("export triton net.jedic -o models", "models/net/config.pbtxt"),
        ("export deepstream shapes.jedic -o ds", "ds/labels.txt"),
        ("export deepstream shapes.jedic -o ds", "ds/triton/shapes_stage0/1/model.onnx"),
    ],
)
def test_a_command_replaces_its_own_file_and_no_other(cli, command, written):
    for _ in range(2):
        cli(*command.split())
    theirs = someone_elses(Path(written))

    assert "will not be replaced" in cli(*command.split(), status=2).err
    assert Path(written).read_bytes() == theirs


@pytest.mark.parametrize(
    ("command", "kept"),
    [
        (
            "compile net.onnx",
            ["net.jedic/stages/mine.onnx", "net.jedic/plans/old/0.plan", ".net.jedic.old/a"],
        ),
        (
            "export triton net.jedic -o m",
            ["m/net/labels.txt", "m/net_stage0/2/model.onnx", "m/net_stage7/a"],
        ),
        ("export deepstream shapes.jedic -o ds", ["ds/triton/other/a", "ds/calibration.cache"]),
    ],
)
def test_what_was_put_beside_our_files_stays(cli, command, kept):
    cli(*command.split())
    theirs = [someone_elses(Path(name)) for name in kept]

    cli(*command.split())

    assert [Path(name).read_bytes() for name in kept] == theirs


def test_a_file_in_the_way_of_a_new_stage_stays(cli):
    theirs = someone_elses(path := Path("net.jedic/stages/1.onnx"))

    cli("compile", "net.onnx", "--split", "cpu:cpu", status=2)

    assert path.read_bytes() == theirs
    jedic.Bundle("net.jedic").check()


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("compile net.onnx -o app", "app/manifest.json"),
        ("demo", "out/pictures/0001.jpg"),
        ("doctor --report board.json", "board.json"),
        ("tune net.onnx --profile notes.json", "notes.json"),
    ],
)
def test_other_commands_refuse_too(cli, command, name):
    theirs = someone_elses(Path(name))

    cli(*command.split(), status=2)

    assert Path(name).read_bytes() == theirs


def test_appending_removes_no_line_of_someone_elses(cli):
    Path("r.jsonl").write_text("# started by hand")

    cli("run", "shapes.jedic", "photos", "-r", "r.jsonl", "--append")

    assert Path("r.jsonl").read_text().splitlines()[0] == "# started by hand"


def test_an_empty_file_may_be_written(cli):
    Path("r.json").touch()  # as mktemp leaves it

    cli("run", "shapes.jedic", "photos", "-r", "r.json")

    assert json.loads(Path("r.json").read_text())
