"""Bundles built and run on the doubles of TensorRT and CUDA."""

import json
import math
from itertools import count

import numpy as np
import pytest
from onnx import helper

import jedic
from jedic import JedicError, Pipeline
from jedic.backends import Unavailable
from jedic.runtime.cuda.streams import CudaFence, DeviceStream
from jedic.runtime.host.sessions import Session
from jedic.runtime.selftest import verify
from jedic.runtime.tensorrt import engines
from jedic.runtime.tensorrt.library import TENSORRT, Library, open_library
from tests.backends.models import frames, save, with_determinant, with_selection, worst_error
from tests.doubles.machines import JETPACKS, WITH_DLA
from tests.marks import slow_but

FP16_ERROR = 3e-3
MACHINES = [*JETPACKS, "workstation", "rtx"]


def become(machines, name):
    if name in JETPACKS:
        return machines.jetson(name)
    return machines.workstation(*([name] if name == "rtx" else []))


def check_a_duplicated_dla_stage(board, bundle, model):
    with Pipeline(bundle) as pipeline:
        assert not pipeline.is_reference
        error = worst_error(model, pipeline)
    assert board.gpu.take_faults() == ""
    assert error < FP16_ERROR
    assert board.trt.runs["dla0"] == board.trt.runs["dla1"] == 4


@pytest.mark.parametrize("version", WITH_DLA)
def test_a_duplicated_dla_stage_runs_on_both_cores(machines, compiled, model, version):
    board = machines.jetson(version)
    check_a_duplicated_dla_stage(board, compiled(), model)
    assert sum(build["core"] >= 0 for build in board.trt.builds) == 1
    assert board.gpu.counts["cudaGraphLaunch"] == 2 * 8


def plant_a_missing_wait(patch):
    patch.setattr(DeviceStream, "_follow", lambda self, fence: None)


def plant_a_slot_reused_early(patch):
    patch.setattr(CudaFence, "wait", lambda self: None)


def plant_a_shared_context(patch):
    create = engines.Engine.new_context
    patch.setattr(
        engines.Engine,
        "new_context",
        lambda self, stream: (
            setattr(self, "_spare", self._contexts[0]._context if self._contexts else None)
            or create(self, stream)
        ),
    )


def plant_a_wrong_core(patch):
    deserialize = engines.deserialize
    patch.setattr(
        engines, "deserialize", lambda library, plan, _: deserialize(library, plan, "gpu")
    )


def plant_a_buffer_sized_from_its_shape(patch):
    patch.setattr(
        engines.Engine,
        "_elements",
        lambda self, name: math.prod(self._engine.get_tensor_shape(name)),
    )


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (plant_a_missing_wait, "unordered access"),
        (plant_a_slot_reused_early, "unordered access"),
        (plant_a_shared_context, "ran after its execution context had changed"),
        (plant_a_wrong_core, "8 == 0"),
        (plant_a_buffer_sized_from_its_shape, "runs past the end"),
    ],
)
def test_a_planted_fault_fails_that_test(machines, compiled, model, monkeypatch, plant, symptom):
    board = machines.jetson()
    bundle = compiled(buffers=3)
    plant(monkeypatch)

    with pytest.raises((AssertionError, JedicError)) as failure:
        check_a_duplicated_dla_stage(board, bundle, model)

    assert symptom in f"{failure.value}{board.gpu.take_faults()}"


@pytest.mark.parametrize("name", MACHINES)
@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-6), ("fp16", FP16_ERROR)])
def test_gpu_stages_run_on_every_tensorrt(machines, compiled, model, name, precision, error):
    become(machines, name)
    bundle = compiled("gpu:gpu@layer2", precision=precision)
    with Pipeline(bundle) as pipeline:
        assert not pipeline.is_reference
        assert worst_error(model, pipeline) < error


@pytest.mark.parametrize("version", slow_but(["10.3.0", "11.4.1.5"], WITH_DLA))
@pytest.mark.parametrize("precision", ["int8", "int8:int8:fp16", "fp32:int8:int8"])
def test_int8_crosses_stages_with_one_scale(machines, compiled, model, version, precision):
    machines.jetson(version)
    bundle = compiled(precision=precision, calibration=[{"x": x} for x in frames(8)], max_loss=1)

    layouts = bundle.manifest.stages[1].plans["dla"].layouts.values()
    assert ("int8", "CHW32", 32 * 8 * 8) in [(x.dtype, x.format, x.nbytes) for x in layouts]
    with Pipeline(bundle) as pipeline:
        assert worst_error(model, pipeline) < 0.05
    assert max(check.error for check in verify(bundle).checks) < 0.05


@pytest.mark.parametrize(
    "split",
    [
        "gpu:cpu:gpu@layer1,layer3",
        "dla:gpu+cpu:dla@layer1,layer3",
        "gpu+dla0+dla1",
        "gpu+gpu:cpu+cpu@layer2",
        "dla0:gpu+dla1:gpu@layer1,layer3",
    ],
)
def test_any_devices_mix(machines, compiled, model, split):
    machines.jetson()
    bundle = compiled(split)
    with Pipeline(bundle) as pipeline:
        assert worst_error(model, pipeline) < FP16_ERROR
    checked = {(check.stage, check.device) for check in verify(bundle).checks if check.passed}
    assert checked == {(i, d) for i, s in enumerate(bundle.manifest.stages) for d in s.devices}


@pytest.mark.parametrize("name", ["8.5.2.2", "10.3.0", "11.4.1.5", "workstation"])
def test_an_output_may_take_its_size_from_the_data(machines, compiled, tmp_path, name):
    become(machines, name)
    source = with_selection(tmp_path / "select.onnx")
    inputs = [x * brightness for x, brightness in zip(frames(9), [0.6, 0, 1, 9, 0.7] * 2)]
    expected = [Session(source).run({"x": x}) for x in inputs]

    with Pipeline(compiled("gpu", source, precision="fp32"), buffers=2) as pipeline:
        actual = list(pipeline.map(inputs))

    assert len({outputs["found"].shape for outputs in expected}) > 4
    for ours, theirs in zip(actual, expected):
        for output in ("found", "best"):
            np.testing.assert_array_equal(ours[output], theirs[output], strict=True)


@pytest.mark.parametrize("version", ["8.5.2.2", "10.3.0"])
def test_a_refused_operator_falls_back_when_the_board_builds(
    machines, compiled, tmp_path, cli, version
):
    machines.laptop()
    source = with_determinant(tmp_path / "det.onnx")
    bundle = compiled("gpu", source, target="orin")
    machines.jetson(version)

    assert "leave out --strict" in cli("build", bundle.path, "--strict", status=2).err
    assert "back to ONNX Runtime" in cli("build", bundle.path).err

    assert "passed on this machine's devices" in cli("verify", bundle.path).out
    with Pipeline(bundle) as pipeline:
        assert [stage.devices[0] for stage in pipeline.bundle.manifest.stages] == [
            "gpu",
            "cpu",
            "gpu",
        ]
        assert worst_error(source, pipeline) < FP16_ERROR


@pytest.mark.parametrize("refused", ["NonZero", "Transpose"])
def test_a_fallback_takes_data_sized_tensors_whole(machines, compiled, tmp_path, refused):
    machines.jetson().trt.unparsed = {refused}
    nodes = [
        helper.make_node("Floor", ["x"], ["whole"], "floor"),
        helper.make_node("NonZero", ["whole"], ["found"], "find"),
        helper.make_node("Transpose", ["found"], ["places"], "turn"),
        helper.make_node("GatherND", ["x", "places"], ["y"], "pick"),
    ]
    source = save(tmp_path / "pick.onnx", nodes, [("y", 1, [None])])
    inputs = [x * gain for x, gain in zip(frames(4), [2, 0.5, 9, 1.2])]

    with Pipeline(compiled("gpu", source, precision="fp32")) as pipeline:
        assert [stage.devices for stage in pipeline.bundle.manifest.stages] == [["gpu"], ["cpu"]]
        for x, outputs in zip(inputs, pipeline.map(inputs)):
            np.testing.assert_array_equal(outputs["y"], x[x >= 1])


def test_cuda_graphs_can_be_turned_off_or_fail_without_harm(machines, compiled, model, caplog):
    caplog.set_level("INFO", "jedic")
    board = machines.jetson()
    with Pipeline(compiled(cuda_graphs=False)):
        assert board.gpu.counts["cudaStreamBeginCapture"] == 0

    board.trt.capturable = False
    check_a_duplicated_dla_stage(board, compiled(), model)
    assert "stage 0 runs without a CUDA graph" in caplog.text


def test_a_launch_error_names_the_stage_and_the_reason(machines, compiled):
    board = machines.jetson()
    with Pipeline(compiled()) as pipeline:
        board.gpu.fail("execute_async_v3", "cudaErrorInvalidValue")
        with pytest.raises(JedicError, match=r"stage 1 on dla. failed: .*cudaErrorInvalidValue"):
            list(pipeline.map(frames(1)[0] for _ in count()))


@pytest.mark.parametrize("make", [Library.new_builder, Library.new_runtime])
def test_tensorrt_that_cannot_start_gives_its_reason(machines, make):
    machines.workstation("8.5.2.2").trt.has_driver = False
    with pytest.raises(Unavailable, match="cannot start: CUDA initialization failure with error"):
        make(open_library(TENSORRT))


def test_a_context_that_cannot_be_made_frees_the_others(machines, compiled):
    board = machines.jetson()
    bundle = compiled()
    for after in range(6):
        board.gpu.fail("create_execution_context", "cudaErrorMemoryAllocation", after)
        with pytest.raises(JedicError, match=r"OutOfMemory[\s\S]*fewer --streams"):
            Pipeline(bundle)
        assert board.gpu.leaks() == []


def test_a_plan_from_another_tensorrt_shows_both_and_is_rebuilt(machines, compiled, tmp_path, cli):
    machines.jetson("8.6.2")
    bundle = compiled()
    board = machines.jetson("10.3.0")

    with pytest.raises(JedicError, match=r"TensorRT 8\.6\.2.*TensorRT 10\.3\.0.*\n.*jedic build"):
        Pipeline(bundle)
    np.save(tmp_path / "x.npy", frames(1)[0])
    assert "building the plans" in cli("run", bundle.path, "x.npy").err
    assert "building the plans" not in cli("run", bundle.path, "x.npy").err
    assert len(board.trt.builds) == 3


def test_a_plan_that_tensorrt_rejects_gives_its_reason(machines, compiled, monkeypatch):
    machines.jetson()
    monkeypatch.setattr(engines.TensorRTLoader, "identity", lambda self: {})
    bundle = compiled()
    machines.jetson("8.6.2")
    with pytest.raises(JedicError, match=r"stage 0 on gpu: .*not compatible.*\n.*build --force"):
        Pipeline(bundle)


@pytest.mark.slow
@pytest.mark.parametrize("name", MACHINES)
def test_yolo_fastest_finds_the_same_on_twenty_photos(machines, data, tmp_path, cli, name):
    compare_detections(machines, data, tmp_path, cli, name, 20)


@pytest.mark.parametrize("name", slow_but(["8.5.2.2", "11.4.1.5"], MACHINES))
def test_yolo_fastest_finds_what_onnx_runtime_does(machines, data, tmp_path, cli, name):
    compare_detections(machines, data, tmp_path, cli, name, 2)


def compare_detections(machines, data, tmp_path, cli, name, photos):
    become(machines, name)
    split = "gpu:dla0+dla1:gpu" if name in WITH_DLA else "gpu:gpu"
    cfg = data / "darknet" / "trained" / "yolo-fastest-1.1.cfg"
    bundle = jedic.compile(cfg, split=split, output="yolo.jedic", verify=False).path
    images = sorted((data / "coco" / "val2017").iterdir())[:photos]

    def detect():
        # Every candidate is compared, since in FP16 either of two close rivals may win NMS.
        outcome = cli("run", bundle, *images, "-r", "found.json", "--threshold=0.1", "--nms=1")
        return json.loads((tmp_path / "found.json").read_text()), "reference run" in outcome.text

    actual, is_reference = detect()
    assert not is_reference
    machines.laptop()
    expected, is_reference = detect()
    assert is_reference

    def near(a, b):
        same = (a["image_id"], a["category_id"]) == (b["image_id"], b["category_id"])
        close = np.allclose(a["bbox"], b["bbox"], atol=2) and abs(a["score"] - b["score"]) < 0.02
        return same and close

    assert sum(box["score"] > 0.15 for box in expected) >= photos
    for ours, theirs in ((actual, expected), (expected, actual)):
        assert all(any(near(a, b) for b in theirs) for a in ours if a["score"] > 0.15)


def test_dla_work_is_queued_by_one_thread_at_a_time(machines, compiled, model):
    board = machines.jetson()
    board.trt.queueing_seconds = 0.005
    check_a_duplicated_dla_stage(board, compiled(), model)


@pytest.mark.parametrize("version", ["8.5.2.2", "10.3.0"])
def test_each_cuda_graph_has_a_context_and_each_stream_one_activation_buffer(
    machines, compiled, version
):
    gpu = machines.jetson(version).gpu
    with Pipeline(compiled("gpu", streams=2), buffers=3):
        held = gpu.leaks()
    assert held.count("Graph") == held.count("IExecutionContext") == 2 * 3
    assert held.count("device memory of 1024 bytes") == 2


def test_a_capture_that_fails_late_leaves_no_stale_graph(machines, compiled, model):
    board = machines.jetson()
    bundle = compiled()
    board.gpu.fail("cudaStreamBeginCapture", "cudaErrorInvalidValue", after=4)
    check_a_duplicated_dla_stage(board, bundle, model)
