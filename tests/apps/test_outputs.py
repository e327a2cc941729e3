"""No output spoils an input, and none fails in silence."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest

import jedic
from jedic.apps import Source, run_bundle
from jedic.bundle.draft import Draft
from tests.graphs import graph, kernel, parse
from tests.models.darknet.naive import Naive

TALKATIVE = """import ctypes
from jedic.apps.tasks.darknet import Yolo
print("from Python")
ctypes.CDLL(None).puts(b"from C")
"""


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number, noise in enumerate(np.random.default_rng(0).integers(0, 255, (6, 256, 256, 3))):
        cv2.imwrite(str(folder / f"{number}.png"), noise.astype(np.uint8))
    return folder


@pytest.mark.parametrize("ending", ["mp4", "avi", "mkv"])
def test_a_video_that_does_not_fit_on_the_disk_fails_the_run(detector, photos, tmp_path, ending):
    drawn, limits = tmp_path / f"drawn.{ending}", resource.getrlimit(resource.RLIMIT_FSIZE)
    assert run_bundle(detector, photos, draw=drawn).status == 0
    before = drawn.read_bytes()
    with jedic.Pipeline(detector) as pipeline:
        resource.setrlimit(resource.RLIMIT_FSIZE, (drawn.stat().st_size // 2, limits[1]))
        try:
            with pytest.raises(jedic.JedicError, match="cannot write the video"):
                run_bundle(pipeline, photos, draw=drawn)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert drawn.read_bytes() == before


@pytest.mark.parametrize(("before", "status"), [(signal.SIG_DFL, 130), (signal.SIG_IGN, 0)])
def test_sighup_ends_a_command_unless_nohup_ignores_it(cli, monkeypatch, before, status):
    commit = Draft.commit
    monkeypatch.setattr(
        Draft, "commit", lambda *given: signal.raise_signal(signal.SIGHUP) or commit(*given)
    )
    ours = signal.signal(signal.SIGHUP, before)
    try:
        cli("compile", "zoo:shapes", "--no-verify", status=status)
    finally:
        signal.signal(signal.SIGHUP, ours)
    assert [path.name for path in Path().iterdir()] == ["shapes.jedic"] * (status == 0)


def test_results_on_standard_output_are_alone_there(detector, pictures, tmp_path):
    (log := tmp_path / "log").write_text("earlier\n")
    (tmp_path / "talkative.py").write_text(TALKATIVE)
    command = [sys.executable, "-m", "jedic", "run", detector, pictures, "-r", "-"]
    command += ["--app", f"{tmp_path}/talkative.py:Yolo"]
    with log.open("a") as appended:
        done = subprocess.run(command, stdout=appended, stderr=subprocess.PIPE, text=True)
    earlier, results = log.read_text().split("\n", 1)
    assert earlier == "earlier"
    assert f"{len(json.loads(results))} detections" in done.stderr
    assert "from C" in done.stderr


@pytest.mark.parametrize("output", ["-r names.txt", "--draw linked", "-r x.mp4 --draw x.mp4"])
def test_no_output_replaces_what_a_run_reads(cli, detector, photos, output):
    Path("names.txt").write_text("a\nb\nc\n")
    Path("linked").mkdir()
    Path("linked/3.png").symlink_to(photos / "3.png")
    before = [path.read_bytes() for path in (Path("names.txt"), photos / "3.png")]
    cli("run", detector, photos, "--names", "names.txt", *output.split(), status=2)
    assert [path.read_bytes() for path in (Path("names.txt"), photos / "3.png")] == before


def test_no_output_replaces_what_compile_or_bench_reads(cli, detector, photos):
    shutil.copytree(detector, "x.jedic")
    cli("compile", "zoo:shapes", "--dump-passes", "dumps", "--no-verify")
    for arguments in (
        ["compile", "x.jedic/stages/0.onnx", "-o", "x.jedic"],
        ["compile", "dumps/00-import.onnx", "--dump-passes", "dumps"],
        ["bench", "x.jedic", photos, "--trace", photos / "0.png"],
    ):
        assert "would overwrite the input" in cli(*arguments, status=2).err


def test_no_output_replaces_a_file_that_belongs_to_the_model(cli, tmp_path):
    model = parse("float[1, 8, 4, 4] x", "y = Conv(x, w)", w=kernel(8, 8, 3, 3))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="weights.bin")
    Naive().conv(2).save(tmp_path)
    Path("net.names").write_text("a\nb\n")
    for arguments in (
        ["convert", "m.onnx", "-o", "weights.bin"],
        ["convert", "net.cfg", "-o", "net.weights"],
        ["inspect", "net.cfg", "--html", "net.names"],
    ):
        assert "would overwrite the input" in cli(*arguments, status=2).err


def test_the_name_of_a_tensor_stays_inside_an_archive(cli):
    net = graph("float[1, 2] x", "y = Relu(x)")
    net.outputs[0].name = "../../a..b/c../.."
    jedic.compile(net, output="m.jedic")
    np.save("x.npy", np.ones((1, 2), np.float32))
    cli("run", "m.jedic", "x.npy", "-r", "y.npz")
    with zipfile.ZipFile("y.npz") as archive:
        assert archive.namelist() == ["%2E%2E/%2E%2E/a..b/c%2E%2E/%2E%2E.npy"]


def test_the_longest_file_names_are_drawn(detector, photos, tmp_path):
    names = [f"{'é' * 125}{last}.bmp" for last in "ab"] + ["c" * 253 + ".x"]
    for name in names:
        shutil.copy(photos / "0.png", photos / name)
    run_bundle(detector, [photos / name for name in names], draw=tmp_path / "drawn")
    assert len(os.listdir(tmp_path / "drawn")) == 3  # noqa: PTH208


def test_a_video_is_known_by_its_content_where_its_name_says_nothing(detector, photos, tmp_path):
    run_bundle(detector, photos, draw=tmp_path / "clip.avi")
    given = [tmp_path / "clip.part", tmp_path / "photo"]
    (tmp_path / "clip.avi").rename(given[0])
    shutil.copy(photos / "0.png", given[1])
    assert Source(given).images == given[1:]
    assert run_bundle(detector, given).frames == 7


def test_a_bad_video_is_skipped_unless_it_is_all_there_is(cli, detector, photos):
    run_bundle(detector, photos, draw="clips/b.avi")
    Path("clips/b.avi").rename("clips/b.flv")  # the content decides how it is read
    Path("clips/a.mp4").write_bytes(b"\0\0\0\x18ftypmp42" + bytes(99))

    outcome = cli("run", detector, "clips", status=2)

    assert "a.mp4. It is skipped" in outcome.err
    assert "6 images" in outcome.out
    with pytest.raises(jedic.InputError, match="cannot open"):
        run_bundle(detector, Source("clips/a.mp4", repeat=True))
