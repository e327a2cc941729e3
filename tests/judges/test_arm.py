"""`make test-arm`: the Jetson install, on a mock AGX Orin that has neither CUDA nor TensorRT."""

import json
import re
import signal
from functools import partial

import cv2
import numpy as np
import pytest

import jedic
from jedic.apps.evaluation.demo_dataset import paint
from tests.backends.models import frames
from tests.graphs import assert_same, run_onnx
from tests.judges import arm
from tests.runtime.chains import OnHost, answer, chain, frame, name_of

pytestmark = pytest.mark.arm


@pytest.fixture(scope="module")
def tools():
    return arm.install()


@pytest.fixture
def machine(tools, tmp_path):
    return partial(arm.Machine, tools, tmp_path, online=arm.CORES, jetson=True)


def test_a_model_is_compiled_verified_and_run(machine, model, tmp_path):
    orin = machine()
    np.save(tmp_path / "x.npy", x := frames(1)[0])

    orin.jedic("compile", model, "--split", "cpu:cpu", "-o", "net.jedic")
    assert "self-test passed" in orin.jedic("verify", "net.jedic")
    orin.jedic("run", "net.jedic", "x.npy", "-r", "y.npz")

    with np.load(tmp_path / "y.npz") as found:
        assert_same(dict(found), run_onnx(model, {"x": x}))


def test_a_detector_from_x86_passes_its_self_test_and_finds_the_same(machine, cli, tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), paint(np.random.default_rng(0), 128, 128)[0])
    jedic.compile("zoo:shapes", target="orin", split="cpu:cpu", output="shapes.jedic")
    cli("run", "shapes.jedic", "a.png", "-r", "x86.json")
    orin = machine()

    assert "passed on this machine's devices" in orin.jedic("verify", "shapes.jedic")
    orin.jedic("run", "shapes.jedic", "a.png", "-r", "arm.json")

    here, there = (
        sorted(json.loads((tmp_path / f"{name}.json").read_text()), key=lambda box: box["bbox"])
        for name in ("x86", "arm")
    )
    assert here
    for ours, theirs in zip(here, there):
        assert theirs["category_id"] == ours["category_id"]
        assert theirs["bbox"] == pytest.approx(ours["bbox"], abs=0.1)
    assert len(there) == len(here)


def test_a_dla_bundle_from_x86_passes_its_self_test_as_a_reference(machine, compiled):
    calibration = [{"x": x} for x in frames(8)]
    bundle = compiled(target="orin", precision=["fp16", "int8", "int8"], calibration=calibration)
    assert "passed as a reference run" in machine(jetson=False).jedic("verify", bundle.path)


@pytest.mark.parametrize(
    ("online", "facts"),
    [
        (12, ["power mode MAXN CUDA", r"ONNX Runtime [\d.]+ compiler"]),
        (8, ["MODE_30W", "sudo nvpmodel -m 0", "4 CPU cores are switched off"]),
    ],
)
def test_the_doctor_describes_the_board(machine, online, facts):
    report = machine(online=online).jedic("doctor", status=1)  # for want of CUDA and TensorRT
    for fact in ["Python 3.10", "AGX Orin", "L4T 36.4.3", "compiler installed", "OpenCV 4", *facts]:
        assert re.search(fact, report), report


def test_with_cores_off_onnx_runtime_does_abort(machine):
    """Or the tests with cores off would show nothing."""
    orin = machine(online=8)
    if "0xd42" not in orin.python("-c", "print(open('/proc/cpuinfo').read())"):
        pytest.skip("this qemu hides the mock board's /proc/cpuinfo")
    orin.python("-c", "import onnxruntime", status=-signal.SIGABRT)


def test_with_cores_off_what_needs_onnx_runtime_names_the_cure(machine, compiled, model, tmp_path):
    orin, bundle = machine(online=8), compiled("cpu", target="orin").path
    np.save(tmp_path / "x.npy", frames(1)[0])

    for command in (["compile", model], ["verify", bundle], ["run", bundle, "x.npy"]):
        assert re.search("cores are switched off.*sudo nvpmodel -m", orin.jedic(*command, status=1))


def test_with_cores_off_a_built_bundle_runs(machine, tmp_path):
    bundle = chain(tmp_path / "net.jedic", "gpu:dla0").path
    np.save(tmp_path / "x.npy", frame(3))

    machine(online=8).jedic("run", bundle, "x.npy", "--backend", name_of(OnHost), "-r", "y.npz")

    with np.load(tmp_path / "y.npz") as found:
        np.testing.assert_array_equal(found["t2"], frame(answer(3, 2)))
