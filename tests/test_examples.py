import runpy
import sys
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest

import jedic
from jedic.apps.evaluation.demo_dataset import write_dataset
from tests.graphs import ops, stage_graphs

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_example(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_example


def test_edit_nodes(run):
    assert "layer2" in run("edit_nodes.py")
    edited, original = jedic.load("edited.onnx"), jedic.load("zoo:shapes")
    assert (ops(edited)[0], ops(edited).count("AveragePool")) == ("Mul", 1)
    assert len(edited.find("Tanh")) == len(original.find("Tanh")) - 1


def test_extract_and_join(run):
    assert run("extract_and_join.py") == "(1, 10) 1.0\n"
    assert jedic.compile("classifier.onnx").manifest.outputs[0].name == "scores"


def test_own_pass(run):
    assert len(run("own_pass.py").splitlines()) == 3
    used = {op for stage in stage_graphs(jedic.Bundle("silu.jedic")) for op in ops(stage)}
    assert ("Sigmoid" in used, "Softplus" in used) == (True, False)


def test_tracking_keeps_one_number_for_each_moving_shape(run, monkeypatch):
    pytest.importorskip("trackers")
    picture = cv2.imread(str(write_dataset(Path("set"), 1, seed=1).with_name("0001.jpg")))
    video = cv2.VideoWriter("v.avi", int.from_bytes(b"MJPG", "little"), 30, picture.shape[1::-1])
    for step in range(10):
        video.write(np.roll(picture, step, axis=1))
    video.release()
    bundle = jedic.compile("zoo:shapes", target="cpu", verify=False)
    monkeypatch.setattr(sys, "argv", ["tracking.py", str(bundle.path), "v.avi"])

    seen = Counter(tuple(line.split()[1:3]) for line in run("tracking.py").splitlines())

    with jedic.Predictor(bundle) as detect:
        assert len(seen) == len(detect(picture)) > 0
    assert min(seen.values()) >= 8


def test_passes(run):
    first, second, counted = run("passes.py").splitlines()[-3:]
    assert (first.split()[0], second.split()[0]) == ("dla0+dla1", "gpu")
    assert counted.endswith("nodes for orin as dla0:gpu@layer7")
    assert jedic.load("quantized.onnx").find("QuantizeLinear")
