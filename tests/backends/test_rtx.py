"""The real TensorRT-RTX builder, which needs no GPU."""

import json

import numpy as np
import pytest
from onnx import helper

import jedic
from jedic.backends.tensorrt.engine_builder import TensorRTRtx
from tests import graphs
from tests.backends.models import convolutions, embedded, frames, with_determinant, worst_error

pytest.importorskip("tensorrt_rtx")


@pytest.fixture(autouse=True)
def _no_gpu(machines):
    machines.uninstall("cuda.bindings.runtime", "cuda.cudart")


@pytest.mark.parametrize(
    ("precision", "edge"), [("fp32", "float32"), ("fp16", "float16"), ("int8", "int8")]
)
def test_each_plan_file_is_exactly_what_the_builder_made(compiled, monkeypatch, precision, edge):
    made, build = [], TensorRTRtx.build

    def recording(self, job):
        made.append(built := build(self, job))
        return built

    monkeypatch.setattr(TensorRTRtx, "build", recording)
    options = {"calibration": [{"x": x} for x in frames(8)]} if precision == "int8" else {}
    bundle = compiled("gpu:gpu@layer2", target="rtx", precision=precision, **options)

    plans = [stage.plans["gpu"] for stage in bundle.manifest.stages]
    assert [(bundle.path / plan.file).read_bytes() for plan in plans] == [
        bytes(x.plan) for x in made
    ]
    assert all(len(built.plan) > 10_000 for built in made)
    assert plans[0].layouts["r2"].dtype == plans[1].layouts["r2"].dtype == edge


def test_an_operator_that_the_parser_refuses_runs_on_the_cpu(compiled, tmp_path, caplog):
    source = with_determinant(tmp_path / "det.onnx")

    bundle = compiled("gpu", source, target="rtx")

    assert [stage.devices for stage in bundle.manifest.stages] == [["gpu"], ["cpu"], ["gpu"]]
    assert "back to ONNX Runtime" in caplog.text
    assert "Det: the operator is not supported" in caplog.text
    with jedic.Pipeline(bundle) as pipeline:
        assert worst_error(source, pipeline) < 1e-5


@pytest.mark.parametrize("operator", ["QuickGelu", "NobodyHasThis"])
def test_so_does_a_custom_operator(compiled, tmp_path, operator):
    middle = [helper.make_node(operator, ["r2"], ["m"], "custom", domain="com.microsoft")]
    source = convolutions(tmp_path / "custom.onnx", middle=middle)

    bundle = compiled("gpu", source, target="rtx")

    assert [stage.devices for stage in bundle.manifest.stages] == [["gpu"], ["cpu"], ["gpu"]]
    if operator == "QuickGelu":
        with jedic.Pipeline(bundle) as pipeline:
            assert worst_error(source, pipeline) < 1e-5
    else:
        with pytest.raises(jedic.JedicError, match=r"stage 1 .*NobodyHasThis[\s\S]*--plugin"):
            jedic.Pipeline(bundle)


def test_without_a_gpu_the_bundle_is_built_and_verifies_as_a_reference(cli, model):
    cli("compile", model, "--target", "rtx", "--split", "gpu:gpu@layer2", "-o", "rtx.jedic")

    stages = json.loads(cli("inspect", "rtx.jedic", "--json").out)["stages"]
    assert [stage["plan"] for stage in stages] == ["plans/0.gpu.plan", "plans/1.gpu.plan"]
    assert "passed as a reference run" in cli("verify", "rtx.jedic").out
    assert cli("build", "rtx.jedic").err.count("its plan is kept") == 2


def test_progress_is_reported_as_it_is_made(compiled):
    steps = []
    compiled("gpu", target="rtx", progress=lambda *step: steps.append(step))

    done = [done for task, done, _ in steps if task == "Building stage 0 for the GPU"]
    assert done == sorted(set(done))
    assert (done[0], done[-1]) == (0, 100)
    assert len(done) > 4


def test_an_operator_that_parses_but_has_no_kernel_falls_back(tmp_path):
    body = """a = Conv(x, w) boxes = Reshape(a, rows) s = Sigmoid(x) scores = Reshape(s, classes)
        y = NonMaxSuppression(boxes, scores, most, overlap)"""
    constants = {"rows": [1, 16, 4], "classes": [1, 4, 16], "most": [5], "overlap": [0.5]}
    model = graphs.parse("float[1, 4, 4, 4] x", body, w=graphs.kernel(4, 4, 1, 1), **constants)
    bundle = jedic.compile(graphs.load(model), target="rtx", output=tmp_path / "a.jedic")
    assert graphs.devices(bundle) == ["gpu", "cpu"]
    assert "NonMaxSuppression" in bundle.manifest.report.moves[0].reason


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_plan_takes_bytes_and_gives_candidates(build, precision):
    bundle = build(embedded()[0], "gpu", target="rtx", precision=precision, strict=True)
    assert bundle.manifest.stages[0].plans["gpu"].layouts["mask"].dtype == "uint8"


def test_an_int32_slice_without_steps_parses(build):
    bounds = {name: np.int32([value]) for name, value in [("start", 1), ("end", 3)]}
    model = graphs.parse("float[4, 4] x", "y = Slice(x, start, end)", **bounds)
    assert graphs.devices(build(model, "gpu", target="rtx")) == ["gpu"]


@pytest.mark.parametrize(("weights", "stages"), [("w", "gpu"), ("a", "gpu cpu gpu")])
def test_a_strided_and_dilated_deconvolution_is_respelled_or_found(build, weights, stages):
    """The builder's error names no node, and only constant weights can be respelled."""
    body = f"""a = Erf(x) b = ConvTranspose <strides = [2, 2], dilations = [2, 2]> (a, {weights})
        y = Erf(b)"""
    model = graphs.parse("float[4, 4, 3, 3] x", body, w=graphs.kernel(4, 4, 3, 3))
    assert graphs.devices(build(model, "gpu", target="rtx")) == stages.split()
