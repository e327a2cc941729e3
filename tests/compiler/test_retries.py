"""What a build gives up when TensorRT makes no plan, and in which order."""

import numpy as np
import pytest

from jedic import InputError, JedicError, Pipeline, build
from jedic.runtime.selftest import verify
from tests.backends.models import frames, worst_error
from tests.graphs import devices, kernel, parse

INT8 = {"precision": "int8", "calibration": [{"x": x} for x in frames(8)], "max_loss": 1}


def formats(plan):
    return {layout.format for layout in plan.layouts.values()}


def test_a_loadable_that_fails_for_its_edges_keeps_every_layer(machines, compiled):
    trt = machines.jetson().trt
    trt.refused, trt.off_the_dla = {"CHW16"}, {"relu4"}  # so that it is less than the whole stage
    plan = compiled("gpu:dla:gpu@layer0,layer4").manifest.stages[1].plans["dla"]
    assert (formats(plan), plan.loadables) == ({"LINEAR"}, 1)
    assert [part.name for part in plan.fallbacks] == ["PWN(relu4)"]


@pytest.mark.parametrize("broken", [["conv1"], ["conv3"], ["relu4"], ["conv2", "conv4"]])
def test_only_the_layers_that_break_a_loadable_leave_it(machines, compiled, model, broken):
    machines.jetson().trt.breaking = set(broken)
    bundle = compiled("gpu:dla:gpu@layer0,layer4")

    plan = bundle.manifest.stages[1].plans["dla"]
    assert [part.name for part in plan.fallbacks] == [f"PWN({name})" for name in broken]
    assert formats(plan) == {"CHW16"}
    with Pipeline(bundle) as pipeline:
        assert worst_error(model, pipeline) < 3e-3


def test_a_lack_of_memory_is_blamed_on_no_format_and_no_layer(machines, compiled):
    trt = machines.jetson().trt
    trt.out_of_memory = True
    with pytest.raises(JedicError, match=r"stage 0 .*lacks memory[\s\S]*--workspace"):
        compiled()
    assert trt.attempts == 1


@pytest.mark.parametrize("version", ["8.5.2.2", "11.4.1.5"])
def test_a_layer_without_an_int8_kernel_is_built_in_fp16(machines, compiled, caplog, version):
    machines.jetson(version).trt.no_int8_kernel = {"conv1", "conv3"}
    bundle = compiled("gpu", layer_precision={"0-4": "int8"}, **INT8)

    assert devices(bundle) == ["gpu"]
    assert [part.layers for part in bundle.manifest.stages[0].plans["gpu"].lifts] == [[1], [3]]
    assert "layer 3 of stage 0 runs in FP16, since it does not build in INT8" in caplog.text
    verify(bundle).require_pass()


@pytest.mark.parametrize(
    ("node", "layer", "stages"),
    [("conv0", 0, "cpu gpu"), ("conv3", 3, "gpu cpu gpu"), ("skip", 6, "gpu cpu")],
)
def test_a_node_that_breaks_a_build_unnamed_is_found_and_moved(
    machines, compiled, model, node, layer, stages
):
    trt = machines.jetson().trt
    trt.breaking, trt.names_the_node = {node}, False
    with pytest.raises(InputError, match=f"cannot run layer {layer} of stage 0"):
        compiled("gpu", strict=True)
    assert trt.attempts <= 6  # for 13 nodes

    bundle = compiled("gpu")

    assert devices(bundle) == stages.split()
    assert [move.layers for move in bundle.manifest.report.moves] == [[layer]]
    with Pipeline(bundle) as pipeline:
        assert worst_error(model, pipeline) < 3e-3


def test_a_node_is_not_blamed_for_being_named_like_an_error_code(machines, request):
    machines.jetson().trt.breaking = {"last"}
    model = parse("float[1, 4, 4, 4] x", "a = Conv(x, w) y = Erf(a)", w=kernel(4, 4, 1, 1))
    model.graph.node[0].name, model.graph.node[1].name = "10", "last"
    assert devices(request.getfixturevalue("build")(model, "gpu")) == ["gpu", "cpu"]


def test_building_needs_no_onnx_runtime(machines, compiled, monkeypatch):
    machines.laptop()
    bundle = compiled()
    machines.jetson()
    with monkeypatch.context() as patch:
        patch.setattr("jedic.runtime.host.sessions.import_onnxruntime", pytest.fail)
        built = build(bundle)
    assert np.all(np.array(built.manifest.self_test.rounding) > 0)
    verify(built).require_pass()


@pytest.mark.parametrize("version", ["8.5.2.2", "11.4.1.5"])
def test_with_cores_off_int8_is_built_the_same_and_verified(
    machines, compiled, monkeypatch, version
):
    builds = machines.jetson(version, "orin").trt.builds
    bundle = compiled(**INT8)
    machines.write("sys/devices/system/cpu/present", "0-11")
    machines.write("sys/devices/system/cpu/online", "0-7")
    monkeypatch.setattr("jedic.runtime.host.libraries.onnxruntime_version", lambda: "1.23.2")

    verify(build(bundle, force=True)).require_pass()

    assert [each["plan"] for each in builds[3:]] == [each["plan"] for each in builds[:3]]
