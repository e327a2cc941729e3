"""`jedic run -c`, and several instances at once."""

import json
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import cv2
import numpy as np
import pytest

import jedic
from jedic import InputError
from jedic.apps import Instance, Source, Writer, run_bundle, run_instances
from jedic.jedi import run_config
from jedic.models.darknet.tkdnn_layers import tkdnn_layers
from tests.jedi.writing import write_config


def records(path):
    return json.loads(Path(path).read_text())


def image_ids(path):
    return list(dict.fromkeys(record["image_id"] for record in records(path)))


def test_a_file_gives_what_compile_and_run_give(cli, shapes, pictures):
    last = len(tkdnn_layers(jedic.load("shapes.cfg"))) - 1
    keys = {"devices": "DLA,GPU", "dla_cores": "2,0", "cut_points": f"10,{last}"}
    config = write_config({**shapes, **keys, "annotation_path": pictures / "annotations.json"})
    out = cli("run", "-c", config, "-r", "result.json", "-t", "time.txt").out

    cli("compile", "shapes.cfg", "--split", "dla0+dla1:gpu@layer5")
    cli("run", "shapes.jedic", pictures / "all.txt", "-r", "plain.json", "--threshold", "0.01")
    assert records("result.json") == records("plain.json")
    assert float(re.search(r"AP50 (\S+)", out)[1]) > 0.8
    assert f"inference time: {Path('time.txt').read_text()}average latency (0): " in out


@pytest.mark.parametrize(
    ("keys", "frames", "ids"),
    [
        ({"sample_size": None}, 8, [1, 2, 3, 4, 5, 6, 7, 8]),
        ({"batch": 2, "offset": 1, "sample_size": 2}, 4, [3, 4, 5, 6]),
        ({"offset": 14, "sample_size": 11}, 11, [7, 8, 1, 2, 3, 4, 5, 6]),
    ],
)
def test_offset_and_sample_size_count_batches_and_wrap(shapes, keys, frames, ids):
    outcome = run_config(write_config({**shapes, **keys}))
    assert (outcome.frames, image_ids("coco_results.json")) == (frames, ids)
    found = [json.dumps(record) for record in records("coco_results.json")]
    assert len(set(found)) == len(found)


def test_an_onnx_classifier_is_scored_by_label_path(shapes):
    graph = jedic.Graph()
    x = graph.add_input("x", (1, 3, 8, 8))
    with graph.append() as new:  # the class is the strongest of red, green and blue
        graph.add_output(new.op("Flatten", new.op("GlobalAveragePool", x)))
    graph.save("colour.onnx")
    for path, bgr in {"red/a": (0, 0, 200), "blue/b": (200, 0, 0), "blue/c": (0, 200, 0)}.items():
        Path("photos", path).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(f"photos/{path}.png", np.full((20, 30, 3), bgr, np.uint8))
    Path("labels.txt").write_text("red\ngreen\nblue\n")
    keys = {
        "app_type": "ImageClsOnnxApplication",
        "onnx_file_path": "colour.onnx",
        "image_preprocessing": "resize_crop",
        "image_path": "photos",
        "label_path": "labels.txt",
        "sample_size": 3,
    }
    (statistics,) = run_config(write_config({**shapes, **keys})).statistics
    assert statistics.scores["top-1"] == pytest.approx(2 / 3)


def test_no_detections_make_an_empty_list(shapes):
    run_config(write_config({**shapes, "threshold": 1}), results="r.json")
    assert records("r.json") == []


def test_instances_that_divide_a_list_share_a_file_and_others_get_their_own(shapes):
    run_config(write_config(shapes), results="whole.json")
    parts = [{**shapes, "offset": n, "sample_size": size} for n, size in ((0, 3), (3, 4), (7, 1))]
    other = {**shapes, "cfg_path": "zoo:shapes", "bin_path": None, "offset": 6, "sample_size": 2}
    outcome = run_config(write_config(parts[0], other, *parts[1:], shapes), results="r.json")

    assert [each.frames for each in outcome.statistics] == [3, 2, 4, 1, 8]
    assert outcome.results == [Path("r.json"), Path("r.1.json"), Path("r.4.json")]
    assert records("r.json") == records("r.4.json") == records("whole.json")
    assert image_ids("r.1.json") == [7, 8]


def test_an_unreadable_image_is_skipped_and_shows_in_the_status(cli, shapes, pictures):
    Path("0009.jpg").write_bytes(b"not an image")
    Path("list.txt").write_text(f"0009.jpg\n{pictures / '0002.jpg'}\n")
    config = write_config({**shapes, "image_path": "list.txt", "sample_size": 2})
    assert "0009.jpg" in cli("run", "-c", config, status=2).err
    assert image_ids("coco_results.json") == [2]
    cli("run", "-c", write_config({**shapes, "image_path": "list.txt", "sample_size": 1}), status=2)
    assert records("coco_results.json") == []


@pytest.mark.parametrize("flag", ["-r", "-p", "-t"])
def test_an_output_never_overwrites_an_input(cli, shapes, flag):
    before = Path("shapes.cfg").read_bytes()
    outcome = cli("run", "-c", write_config(shapes), flag, "shapes.cfg", status=2)
    assert "would overwrite an input" in outcome.err
    assert Path("shapes.cfg").read_bytes() == before


def test_each_kind_of_cfg_is_recognised_in_the_others_place(cli, shapes):
    assert "is a darknet cfg" in cli("run", "-c", "shapes.cfg", status=2).err
    assert "jedic run -c" in cli("compile", write_config(shapes), status=2).err
    assert "does not exist" in cli("run", "-c", "gone.cfg", status=2).err


def test_ctrl_c_ends_an_endless_run_and_keeps_the_results(shapes):
    frames = []

    def progress(task, done, total):
        if task == "Instance 1":
            frames.append(total)
            if done == 20:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    endless = {**shapes, "sample_size": 0}
    outcome = run_config(write_config(endless, endless), time_file="t.txt", progress=progress)
    assert (outcome.status, set(frames)) == (130, {None})
    assert image_ids("coco_results.1.json") == [1, 2, 3, 4, 5, 6, 7, 8]
    assert float(Path("t.txt").read_text()) > 0


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return jedic.compile("zoo:shapes", output=tmp_path_factory.mktemp("b") / "x", verify=False)


def test_instances_from_python_run_at_the_same_time(bundle, pictures, tmp_path):
    meeting = threading.Barrier(2, timeout=60)

    class Meets(Writer):
        def write(self, prepared):
            meeting.wait()

    files = [tmp_path / "a.json", tmp_path / "b.json"]
    outcome = run_instances(
        [Instance(bundle, pictures, results=f, writers=[Meets()]) for f in files]
    )
    run_bundle(bundle, pictures, results=tmp_path / "alone.json")
    assert outcome.frames == 16
    assert records(files[0]) == records(files[1]) == records(tmp_path / "alone.json")
    with pytest.raises(InputError, match="one results file"):
        run_instances([Instance(bundle, pictures, results=files[0])] * 2)


def test_an_error_in_one_instance_stops_the_others(bundle, pictures):
    class Fails(Writer):
        def write(self, prepared):
            raise ZeroDivisionError

    endless = Instance(bundle, Source(pictures, repeat=True))
    with pytest.raises(ZeroDivisionError):
        run_instances([endless, Instance(bundle, pictures, writers=[Fails()])])


def test_running_instances_needs_no_compiler():
    code = "import sys; from jedic.apps import run_instances; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
