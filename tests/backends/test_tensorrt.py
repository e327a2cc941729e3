"""What jedic asks of TensorRT's builder, and reads back from it, on the doubles."""

import sys

import numpy as np
import pytest

import jedic
from jedic import build as build_again
from jedic.runtime.selftest import verify
from tests.backends.models import embedded, frames
from tests.doubles.machines import JETPACKS, WITH_DLA
from tests.graphs import assert_same, devices, kernel, noise, parse, run_bundle, run_onnx

MIDDLE = "gpu:dla:gpu@tensor:a,tensor:b"


def dla_plan(bundle):
    (plan,) = (stage.plans["dla"] for stage in bundle.manifest.stages if "dla" in stage.plans)
    return plan


def int8(shape):
    samples = [{"x": noise(*shape, seed=seed)} for seed in range(4)]
    return {"precision": "int8", "calibration": samples, "max_loss": 1}


def around(body, **constants):
    """Nodes from `a` to `b`, with a layer for the GPU on each side."""
    return parse("float[1, 4, 8, 8] x", f"a = Softmax(x) {body} y = Softmax(b)", **constants)


@pytest.mark.parametrize("version", ["8.5.2.2", "10.3.0"])
@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("b = Slice(a, start, end, axis)", {"start": [1], "end": [2**62], "axis": [1]}),
        ("b = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (a)", {}),
        ("b = PRelu(a, slope)", {"slope": noise(4, 1, 1)}),
        ("b = Mul(a, half)", {"half": 0.5}),
        ("b = Add(shift, a)", {"shift": noise(4, 1, 1)}),
    ],
    ids=["Slice", "AveragePool", "PRelu", "Mul", "Add"],
)
def test_a_dla_stage_between_gpu_stages_needs_no_gpu(machines, build, version, body, constants):
    builds = machines.jetson(version).trt.builds
    bundle = build(around(body, **constants), MIDDLE, target=None)

    assert "DIRECT_IO" in builds[-1]["flags"]
    assert "GPU_FALLBACK" not in builds[-1]["flags"]
    assert (dla_plan(bundle).fallbacks, dla_plan(bundle).reformats) == ([], [])
    verify(bundle).require_pass()


def test_a_refused_strict_build_keeps_the_formats(machines, compiled):
    trt = machines.jetson().trt
    trt.refused = {"DIRECT_IO"}
    assert dla_plan(compiled()).reformats == []
    assert "GPU_FALLBACK" in trt.builds[-1]["flags"]


def test_a_constant_beside_an_int8_layer_gets_a_range(machines, build):
    builds = machines.jetson().trt.builds
    model = around("b = PRelu(a, slope)", slope=np.float32([0.1, 0.2, -0.75, 0]).reshape(4, 1, 1))
    build(model, MIDDLE, layer_precision={"0-1": "int8"}, **int8((1, 4, 8, 8)))
    assert 0.75 in builds[-1]["ranges"].values()


@pytest.mark.parametrize(
    ("module", "pad", "chosen", "lifted", "passes"),
    [
        ("xavier", 3, {}, [[1]], True),
        ("xavier", 2, {}, [], True),
        ("xavier", 3, {"1": "int8"}, [], False),
        ("orin", 3, {}, [], True),
    ],
)
def test_xavier_runs_a_widely_padded_convolution_in_fp16(
    machines, build, module, pad, chosen, lifted, passes
):
    machines.jetson("8.5.2.2", module)
    body = f"a = Erf(x) b = Conv <pads = {[pad] * 4}> (a, w) c = Conv(b, v) y = Softmax(c)"
    model = parse("float[1, 3, 8, 16] x", body, w=kernel(8, 3, 7, 7), v=kernel(8, 8, 1, 1))
    options = {"layer_precision": {"2": "int8", **chosen}, **int8((1, 3, 8, 16))}
    bundle = build(model, "gpu:dla:gpu@layer0,layer2", target=None, **options)

    plan = dla_plan(bundle)
    assert [part.layers for part in plan.lifts] == lifted
    assert (plan.layouts["a"].format, plan.kept_linear) == ("CHW32" if lifted else "DLA_HWC4", [])
    assert all(check.passed for check in verify(bundle).checks) == passes


def picture_bundle(build, channels=3, width=16, first="int8", reader="Conv(a, w)"):
    body = f"a = Erf(x) b = {reader} c = Conv(b, v) y = Softmax(c)"
    weights = {"w": kernel(3, channels, 3, 3), "v": kernel(8, 3, 1, 1)}
    model = parse(f"float[1, {channels}, 6, {width}] x", body, **weights)
    options = {"layer_precision": {"1": first, "2": "int8"}, **int8((1, channels, 6, width))}
    return build(model, "gpu:dla:gpu@layer0,layer2", target=None, **options)


@pytest.mark.parametrize(
    ("version", "channels", "width", "written_as"),
    [*((version, 3, 16, "CHW4") for version in WITH_DLA), ("10.3.0", 1, 64, "LINEAR")],
)
def test_an_image_enters_the_dla_in_its_own_format(
    machines, build, version, channels, width, written_as
):
    builds = machines.jetson(version).trt.builds
    bundle = picture_bundle(build, channels, width)

    gpu, *_, dla = (each["edges"].get("a") for each in builds)
    assert (gpu["format"], dla["format"], dla["dtype"]) == (written_as, "DLA_HWC4", "INT8")
    assert str(dla_plan(bundle).layouts["a"]) == "int8 DLA_HWC4, 384 bytes"
    assert max(check.error for check in verify(bundle).checks) < 0.05


@pytest.mark.parametrize(
    "unfit",
    [{"width": 20}, {"first": "fp16"}, {"reader": "MaxPool <kernel_shape = [2, 2]> (a)"}],
    ids=str,
)
def test_the_image_format_is_not_tried_where_it_cannot_work(machines, build, unfit):
    trt = machines.jetson().trt
    bundle = picture_bundle(build, **unfit)
    assert dla_plan(bundle).layouts["a"].format in ("CHW16", "CHW32")
    assert trt.attempts == 3


def test_a_refused_image_format_gives_way_to_chw32_for_good(machines, build):
    trt = machines.jetson().trt
    trt.refused = {"DLA_HWC4"}
    bundle = picture_bundle(build)
    assert {layout.format for layout in dla_plan(bundle).layouts.values()} == {"CHW32"}
    verify(bundle).require_pass()

    before = trt.attempts
    build_again(bundle)
    assert trt.attempts == before


@pytest.mark.parametrize(("split", "copies"), [("dla", 0), ("dla:gpu@layer2", 2)])
def test_an_edge_that_is_reformatted_is_not_copied_first(machines, compiled, split, copies):
    gpu = machines.jetson().gpu
    with jedic.Pipeline(compiled(split), buffers=3) as pipeline:
        assert len(list(pipeline.map(frames(5)))) == 5
    assert gpu.counts["copy"] == 5 * copies


@pytest.mark.parametrize(
    ("zeros", "refused", "expected"),
    [
        ([0, 2, 5, 6], set(), True),
        ([0, 2, 5, 6], {"SPARSE_WEIGHTS"}, False),
        ([0, 1, 2, 3], set(), False),
        ([], set(), False),
    ],
)
@pytest.mark.parametrize("device", ["gpu", "dla"])
def test_weights_pruned_two_in_four_are_declared(machines, build, device, zeros, refused, expected):
    trt = machines.jetson().trt
    trt.refused, weights = refused, kernel(4, 8, 3, 3)
    weights[:, zeros] = 0
    build(parse("float[1, 8, 6, 6] x", "y = Conv(x, w)", w=weights), device)
    assert ("SPARSE_WEIGHTS" in trt.builds[0]["flags"]) == expected


def test_the_writer_of_an_int8_edge_keeps_its_pin(machines, compiled):
    builds = machines.jetson().trt.builds
    calibration = [{"x": x} for x in frames(4)]
    options = {"precision": "int8", "calibration": calibration, "layer_precision": {"2": "fp16"}}
    compiled("dla0:dla1@layer2", max_loss=1, strict=True, **options)
    assert (builds[0]["edges"]["r2"]["dtype"], builds[0]["pins"]["relu2"]) == ("INT8", "HALF")


def test_an_fp32_stage_with_an_fp16_edge_stays_in_fp32(machines, build):
    builds = machines.jetson().trt.builds
    model = parse("float16[1, 4] x", "a = Cast <to = 1> (x) b = Erf(a) y = Mul(b, k)", k=3.0)
    build(model, "gpu", precision="fp32")
    assert "FP16" in builds[0]["flags"]
    assert list(builds[0]["pins"].values()) == ["FLOAT"] * 5  # with the constant and its shuffle


def test_the_graph_compilers_kernels_are_traced_to_their_layers(machines, compiled):
    machines.jetson("11.4.1.5").trt.off_the_dla = {"relu2"}
    (part,) = dla_plan(compiled("dla")).fallbacks
    assert (part.name[:5], part.layers) == ("__myl", [2])
    assert "Unsupported on DLA" in part.reason


@pytest.mark.parametrize("names_the_loadable", [True, False])
def test_a_log_that_lists_each_layer_counts_one_loadable(
    machines, compiled, monkeypatch, names_the_loadable
):
    machines.jetson()
    inspector = sys.modules["tensorrt"].EngineInspector
    monkeypatch.setattr(inspector, "get_engine_information", lambda self, format: "")
    if not names_the_loadable:
        monkeypatch.setattr("tests.doubles.tensorrt.placement.loadable_name", lambda _: "node")
    plan = dla_plan(compiled("dla"))
    assert (plan.loadables, plan.gpu_edges) == (1, [])


@pytest.mark.parametrize("version", JETPACKS)
def test_a_plan_takes_bytes_and_gives_candidates(machines, build, version):
    builds = machines.jetson(version).trt.builds
    model, frame = embedded()
    bundle = build(model, "gpu", target=None, precision="fp32")

    assert devices(bundle) == ["gpu"]
    assert [builds[0]["edges"][name]["dtype"] for name in ("x", "mask")] == ["UINT8"] * 2
    assert_same(run_bundle(bundle, frame), run_onnx(model, frame))


def test_below_fp32_only_the_sorted_scores_are_compared(machines, build):
    machines.jetson()
    verdict = verify(build(embedded()[0], "gpu"))
    assert sorted(verdict.skipped) == ["boxes", "classes", "mask"]
    assert [(check.tensor, check.passed) for check in verdict.checks] == [("scores", True)]


def test_every_layer_that_the_parser_makes_of_an_fp32_node_is_pinned(machines, build):
    builds = machines.jetson().trt.builds
    body = "a = Mul(x, two) b = Softmax(a) c = Mul(b, three) y, i = TopK(c, k)"
    model = parse("float[1, 8] x", body, two=2.0, three=3.0, k=[4])
    for node in model.graph.node:
        node.name = f"{node.output[0]}_node"
    build(model, "gpu", layer_precision={"1-2": "fp32"})
    assert builds[0]["pins"] == dict.fromkeys(
        ["b_node", "three", "Broadcast_5", "c_node", "y_node"], "FLOAT"
    )


@pytest.mark.parametrize(
    ("inputs", "body", "stages"),
    [
        ("uint8[1, 4, 4000] x", "t = Transpose(x) f = Cast <to = 1> (t) y = Erf(f)", "cpu gpu"),
        ("float[1, 4, 4000] x", "e = Erf(x) y, i = TopK(e, k)", "gpu cpu"),
    ],
)
def test_what_tensorrt_refuses_of_such_work_goes_to_the_cpu(machines, build, inputs, body, stages):
    machines.jetson()
    assert devices(build(parse(inputs, body, k=[3841]), "gpu")) == stages.split()
