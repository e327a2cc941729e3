import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import jedic
from jedic.arrays import relative_error
from jedic.ir.nodes import PRECISION
from jedic.ir.seeded_inputs import sample_inputs
from jedic.passes import simplify
from jedic.passes.int8.scheme import RANGES
from jedic.passes.lowering import lower
from tests.graphs import chain, feed, kernel, load, ops, parse, random_model, run_onnx

AWKWARD = """
    a = Conv(x, w) r = Resize(a, , scales) p, q = Split <axis = 1> (r)
    m = ReduceMean <axes = [2]> (p)
    i = ArgMax(q) f = Cast <to = 1> (i) big = Greater(f, limit) n = Mul(f, zero) s = Add(m, n)
    c = If(yes) <then_branch = t () => (float[] u) { u = Add(s, limit) },
                 else_branch = e () => (float[] u) { u = Neg(s) }>
    y = Clip(c, lowest)
"""
CONSTANTS = {
    "scales": [1.0, 1.0, 2.0, 2.0],
    "limit": 0.5,
    "zero": 0.0,
    "yes": True,
    "lowest": -3e38,
}


def checked(net, tmp_path):
    net.save(tmp_path / "lowered.onnx")
    onnx.checker.check_model(str(tmp_path / "lowered.onnx"), full_check=True)
    return tmp_path / "lowered.onnx"


def run_reference(path, inputs):
    """ONNX Runtime 1.19 quantizes float16 inexactly."""
    evaluator = ReferenceEvaluator(str(path))
    return dict(zip(evaluator.output_names, evaluator.run(None, inputs)))


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("seed", [None, *range(8)])
def test_a_strongly_typed_graph_passes_the_checker_and_computes_the_same(tmp_path, precision, seed):
    awkward = parse("float[1, 4, 6, 6] x", AWKWARD, w=kernel(4, 4, 3, 3), **CONSTANTS)
    net = load(awkward if seed is None else random_model(seed))
    inputs = feed(net)
    if seed is not None:
        net.apply(simplify)
    read = [node.inputs[0].name for node in net.find("Conv")]
    seen = {**inputs, **(net.run(inputs, read) if read else {})}
    net.metadata[RANGES] = {name: float(np.abs(seen[name]).max()) for name in read}

    lowered = lower(net, precision, strongly_typed=True, dla=False, io_types={}).graph

    assert all(node.outputs[0].dtype == np.float16 for node in lowered.find("Conv"))
    run = run_onnx if precision == "fp16" else run_reference
    found = run(checked(lowered, tmp_path), inputs)
    for name, expected in net.run(inputs).items():
        assert found[name].dtype == np.float32
        assert relative_error(found[name], expected) < (0.01 if precision == "fp16" else 0.04)


@pytest.fixture
def stage():
    net = load(chain("Conv", "Relu", "Conv", "Conv"))
    net.metadata[RANGES] = dict.fromkeys(["x", "t0", "t1", "t2", "y"], 4.0)
    net.nodes[2].attrs[PRECISION] = "fp32"
    return net


@pytest.mark.parametrize("strong", [True, False])
def test_int8_edges_are_written_into_a_graph_with_qdq(stage, tmp_path, strong):
    edges = {"x": "int8", "y": "int8"}
    lowered = lower(stage, "int8", strongly_typed=strong, dla=False, io_types=edges)
    checked(lowered.graph, tmp_path)
    tensors = lowered.graph.inputs + lowered.graph.outputs
    assert [(t.name, t.dtype) for t in tensors] == [("x", np.int8), ("y", np.int8)]
    assert lowered.ranges == {}


def test_a_weakly_typed_dla_stage_carries_scales_only(stage):
    lowered = lower(stage, "int8", strongly_typed=False, dla=True, io_types={"y": "int8"})
    assert ops(lowered.graph) == ops(stage)
    assert (lowered.ranges, lowered.precisions) == (
        stage.metadata[RANGES],
        {stage.nodes[2].name: "fp32"},
    )


def test_a_layer_in_fp32_gets_casts_around_it(stage, tmp_path):
    edges = {"x": "float16", "y": "float16"}
    net = lower(stage, "fp16", strongly_typed=True, dla=False, io_types=edges).graph
    checked(net, tmp_path)
    assert ops(net) == ["Conv", "Relu", "Cast", "Conv", "Cast", "Conv"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize(
    "model", ["zoo:yolov4", "darknet/trained/yolo-fastest-1.1.cfg", "onnx/yolox_nano.onnx"]
)
def test_the_real_builder_takes_every_stage(data, tmp_path, model, precision):
    pytest.importorskip("tensorrt_rtx")
    net = jedic.load(model if model.startswith("zoo:") else data / model)
    calibration = sample_inputs(net.inputs) if precision == "int8" else None
    options = {"precision": precision, "calibration": calibration, "verify": False}
    bundle = jedic.compile(
        net, split="gpu:gpu", target="rtx", output=tmp_path / "a.jedic", **options
    )
    assert [list(stage.plans) for stage in bundle.manifest.stages] == [["gpu"], ["gpu"]]
