import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import cv2
import numpy as np
import pytest

import jedic
from jedic.apps import Source, Statistics, Writer, run_bundle
from jedic.apps.evaluation.demo_dataset import write_dataset
from jedic.apps.io import saving
from tests.apps.clips import write_clip


def read(path):
    return json.loads(Path(path).read_text())


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_the_trained_detector_finds_the_shapes(detector, tmp_path):
    annotations = write_dataset(tmp_path, 30, seed=2)

    scores = run_bundle(detector, tmp_path, annotations=annotations).scores

    assert scores["AP50"] > 0.95
    assert scores["AP"] > 0.85


def test_a_run_leaves_opencv_its_threads(detector, pictures):
    cv2.setNumThreads(3)
    run_bundle(detector, pictures)
    after = cv2.getNumThreads()
    cv2.setNumThreads(-1)
    assert after == 3


def test_run_writes_coco_json_draws_and_reports(cli, detector, pictures):
    annotations = pictures / "annotations.json"

    out = cli(
        "run", detector, pictures, "-r", "a/r.json", "--draw", "drawn",
        "--threshold", 0.5, "--annotations", annotations,
    ).out  # fmt: skip

    records, truth = read("a/r.json"), read(annotations)["annotations"]
    assert {tuple(record) for record in records} == {("image_id", "category_id", "bbox", "score")}
    assert [record["image_id"] for record in records] == [box["image_id"] for box in truth]
    for words in "7 images in", "images/s", "Latency: mean", f"{len(truth)} detections", "AP50":
        assert words in out
    assert sorted(x.name for x in Path("drawn").iterdir()) == [f"000{n}.jpg" for n in range(1, 8)]
    before, after = (cv2.imread(str(Path(x, "0001.jpg"))).astype(int) for x in (pictures, "drawn"))
    assert 0.005 < np.mean(np.abs(before - after).max(axis=2) > 30) < 0.3


def test_without_a_file_the_results_are_printed(cli, detector, pictures):
    first = cli("run", detector, pictures / "0001.jpg").out.splitlines()[0]

    assert first.startswith(f"{pictures / '0001.jpg'}: ")
    assert first.split(": ")[1].split()[0] in ("circle", "square", "triangle")


@pytest.mark.parametrize(
    ("compiling", "running"),
    [
        ({"split": "cpu:cpu:cpu@layer4,layer14", "streams": 3}, {"pre_workers": 5, "buffers": 9}),
        ({"batch": 4}, {"pre_workers": 1, "post_workers": 3}),
        ({"split": "dla0+dla1:gpu@layer7", "batch": 3, "exact": True}, {"buffers": 1}),
    ],
)
def test_results_do_not_depend_on_the_mapping(detector, pictures, tmp_path, compiling, running):
    other = jedic.compile("zoo:shapes", verify=False, output=tmp_path / "m", **compiling)

    run_bundle(detector, pictures, results=tmp_path / "a.json")
    run_bundle(other, pictures, results=tmp_path / "b.json", **running)

    a, b = (
        [[x["image_id"], x["category_id"], 100 * x["score"], *x["bbox"]] for x in read(path)]
        for path in (tmp_path / "a.json", tmp_path / "b.json")
    )
    np.testing.assert_allclose(a, b, atol=0.021)


def test_unreadable_images_are_named_counted_and_skipped(cli, detector, pictures):
    shutil.copytree(pictures, "set")
    Path("set/0002.jpg").write_text("not found")
    Path("set/0005.jpg").write_bytes((pictures / "0005.jpg").read_bytes()[:2000])

    outcome = cli("run", detector, "set", "-r", "r.json", status=2)

    assert {record["image_id"] for record in read("r.json")} == {1, 3, 4, 6, 7}
    assert outcome.err.count("It is skipped") == 2
    assert "0005.jpg" in outcome.err
    assert "Skipped 2 unreadable images" in outcome.out


def test_no_detections_are_an_empty_array(cli, detector, pictures):
    Path("bad.jpg").touch()
    for image, status in (pictures / "0001.jpg", 0), ("bad.jpg", 2):
        cli("run", detector, image, "-r", f"{status}.json", "--threshold", 1, status=status)
        assert read(f"{status}.json") == []


def test_odd_names_stay_text_and_keep_their_own_drawings(cli, detector, pictures):
    names = ['a/"},{ é.jpg', 'b/"},{ é.jpg', os.fsdecode(b"a/caf\xe9.jpg")]
    for name in names:
        Path(name).parent.mkdir(exist_ok=True)
        shutil.copy(pictures / "0001.jpg", name)

    cli("run", detector, *names, "-r", "r.json", "--draw", "drawn")

    pairs = {(record["image_id"], record["file_name"]) for record in read("r.json")}
    assert pairs == {(0, names[0]), (1, names[1]), (2, "a/caf\\udce9.jpg")}
    assert len(list(Path("drawn").iterdir())) == 3


def count_frames(path):
    capture = cv2.VideoCapture(str(path))
    return len(list(iter(capture.grab, False)))


def test_video_goes_in_and_comes_out(cli, detector, pictures):
    cli("run", detector, pictures, "--draw", "clip.avi", "--threshold", 1)

    cli("run", detector, "clip.avi", "-r", "r.jsonl", "--draw", "drawn", "--limit", 5)

    records = read_lines("r.jsonl")
    assert [(record["frame"], record["width"]) for record in records] == [
        (n, 384) for n in range(5)
    ]
    assert all(record["detections"] for record in records)
    assert (count_frames("clip.avi"), count_frames("drawn/clip.mp4")) == (7, 5)


def test_every_output_of_seeded_weights_says_so(cli):
    jedic.compile("zoo:yolov4-tiny", input_shape="1x3x32x32", verify=False, output="m.jedic")
    cv2.imwrite("black.png", np.zeros((200, 400, 3), np.uint8))
    np.save("x.npy", np.zeros((1, 3, 32, 32), np.float32))

    texts = [
        cli("run", "m.jedic", "black.png", "-r", "r.json", "--threshold", 0.001).out,
        cli("run", "m.jedic", "black.png", "-r", "r.jsonl", "--draw", "d", "--threshold", 1).out,
        cli("run", "m.jedic", "x.npy", "-r", "r.npz").out,
    ]

    assert all("seeded" in text for text in texts)
    for record in read("r.json")[0], read_lines("r.jsonl")[0], dict(np.load("r.npz")):
        assert record["seeded_weights"]
    assert read("r.json")[0]["category_id"] > 0  # 80 classes are numbered as COCO's
    assert cv2.imread("d/black.png")[-20:].any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--threshold", 2], "threshold cannot be 2"),
        (["--nms", "nan"], "nms cannot be"),
        (["--app-option", "resize"], "KEY=VALUE"),
        (["--app", "yolov8"], "needs"),
        (["--app", "tensors"], "takes .npy"),
        (["--pre-workers", 0], "pre_workers cannot be 0"),
        (["--draw", "set"], "overwrite the input"),
        (["--draw", "kept.json"], "it is a file"),
        (["--draw", "new.jpg"], "Give a folder"),
        (["--annotations", "kept.json"], "COCO annotations"),
        (["--annotations", "set/annotations.json", "-r", "set/annotations.json"], "overwrite"),
        (["-r", "set"], "it is a folder"),
        (["-r", "kept.json/r.json"], "cannot write"),
        (["-r", "r.npz"], "cannot hold"),
        (["--drop-oldest"], "cameras and streams"),
        (["-p", "power.log"], "--power-log needs a JEDI"),
        (["-c", "jedi.cfg"], "cannot be used with -c"),
    ],
)
def test_a_run_that_cannot_start_spoils_nothing(cli, detector, pictures, arguments, message):
    shutil.copytree(pictures, "set")
    Path("kept.json").write_text("[1]")

    assert message in cli("run", detector, "set", "-r", "kept.json", *arguments, status=2).err

    assert read("kept.json") == [1]
    assert all(Path("set", x.name).read_bytes() == x.read_bytes() for x in pictures.iterdir())


class Watcher(Writer):
    def __init__(self, look):
        self.write = look


def test_the_file_is_valid_after_every_frame(detector, pictures, tmp_path):
    path, counts = tmp_path / "r.json", []

    def look(result):
        counts.append(len({x["image_id"] for x in read(path)}) if path.exists() else 0)

    run_bundle(detector, pictures, results=path, writers=[Watcher(look)])

    assert counts == list(range(7))


def test_a_full_disk_leaves_the_frames_before(detector, pictures, tmp_path, monkeypatch):
    def write_all(file, data):
        file.write(data[: 900 - file.tell()])
        if file.tell() == 900:
            raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(saving, "_write_all", write_all)

    with pytest.raises(OSError, match="full"):
        run_bundle(detector, pictures, results=tmp_path / "r.json")

    assert read(tmp_path / "r.json")[0]["image_id"] == 1


def test_ctrl_c_leaves_the_results_so_far(detector, pictures, tmp_path):
    (tmp_path / "list.txt").write_text(f"{pictures / '0001.jpg'}\n" * 20_000)
    path = tmp_path / "r.json"
    command = [sys.executable, "-m", "jedic", "run", detector, tmp_path / "list.txt", "-r", path]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not (path.exists() and path.stat().st_size > 1000):
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        out = process.communicate()[0]

    assert process.returncode == 130
    assert "Interrupted" in out
    assert 0 < len(read(path)) < 20_000


def test_an_endless_run_can_be_stopped_and_holds_no_more_memory(detector, pictures, tmp_path):
    stop, held = threading.Event(), {}

    def progress(task, done, total):
        if done in (50, 250):
            held[done] = tracemalloc.get_traced_memory()[0]
        if done == 250:
            stop.set()

    source = Source(pictures, repeat=True)
    tracemalloc.start()
    try:
        statistics = run_bundle(
            detector, source, results=tmp_path / "r.jsonl", buffers=1, progress=progress, stop=stop
        )
    finally:
        tracemalloc.stop()

    assert len(read_lines(tmp_path / "r.jsonl")) == statistics.frames >= 250
    assert held[250] - held[50] < 1_000_000  # the images alone would be 22 MB


def test_latency_percentiles():
    statistics = Statistics()
    for milliseconds in range(1, 201):
        statistics.add_frame(milliseconds / 1000)

    assert statistics.latency_ms == pytest.approx(
        {"mean": 100.5, "p50": 100, "p99": 198}, rel=0.003
    )


def test_results_never_replace_a_file_of_the_bundle(cli, detector, pictures):
    manifest = jedic.Bundle(detector).path / "manifest.json"
    assert "overwrite" in cli("run", detector, pictures, "-r", manifest, status=2).err
    jedic.Bundle(detector).check()


def test_paths_that_are_not_utf8_serve_for_bundles_and_videos(cli):
    folder, name = Path(os.fsdecode(b"caf\xe9")), os.fsdecode(b"\xe9t\xe9.avi")
    cli("compile", "zoo:shapes", "-o", folder / "x.jedic")
    clip = write_clip("clip.avi", 3).rename(folder / name)

    cli("run", folder / "x.jedic", clip, "--draw", name)

    assert "3 images" in cli("run", folder / "x.jedic", name).out
