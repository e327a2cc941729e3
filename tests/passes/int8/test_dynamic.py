import numpy as np
import onnx
import pytest
from onnxruntime import InferenceSession, SessionOptions
from onnxruntime.quantization import QuantType, quantize_dynamic

import jedic
from jedic.arrays import relative_error
from jedic.passes.int8.dequantizing import dequantize
from jedic.report.inspection import inspect_bundle
from jedic.runtime.host.sessions import CannotLoad
from tests.graphs import (
    devices,
    kernel,
    noise,
    ops,
    parse,
    run_bundle,
    run_onnx,
    save,
    stage_graphs,
)

FRAME = {"x": noise(1, 8, 16, 16)}
MODEL = parse(
    "float[1, 8, 16, 16] x",
    "a = Conv <pads = [1, 1, 1, 1]> (x, w, b) r = Relu(a) m = MatMul(r, v) y = MatMul(m, r)",
    "float[1, 8, 16, 16] y",
    w=kernel(8, 8, 3, 3),
    b=noise(8),
    v=noise(16, 16, seed=2),
)


def dynamic(folder, optimized=False, **options):
    onnx.save(MODEL, folder / "float.onnx")
    quantize_dynamic(folder / "float.onnx", folder / "dynamic.onnx", **options)
    if not optimized:
        return folder / "dynamic.onnx"
    settings = SessionOptions()
    settings.optimized_model_filepath = str(folder / "optimized.onnx")
    settings.graph_optimization_level = type(settings.graph_optimization_level).ORT_ENABLE_EXTENDED
    InferenceSession(folder / "dynamic.onnx", settings, providers=["CPUExecutionProvider"])
    return folder / "optimized.onnx"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_channel": True, "extra_options": {"MatMulConstBOnly": False}},
        {"optimized": True, "weight_type": QuantType.QInt8, "op_types_to_quantize": ["MatMul"]},
    ],
    ids=["plain", "per channel, and two activations", "fused"],
)
def test_a_dynamically_quantized_model_becomes_float(tmp_path, options):
    graph = jedic.load(dynamic(tmp_path, **{"weight_type": QuantType.QUInt8, **options}))
    assert "dynamic" in dequantize(graph).refusal
    assert not [op for op in ops(graph) if "Quantize" in op or "Integer" in op or op == "Cast"]
    assert relative_error(graph.run(FRAME)["y"], run_onnx(MODEL, FRAME)["y"]) < 0.02


def test_it_compiles_for_the_dla_with_a_warning(build, tmp_path, caplog):
    bundle = build(onnx.load(dynamic(tmp_path, weight_type=QuantType.QUInt8)), "dla:gpu@layer3")
    assert "as it is dynamic" in caplog.text
    assert ops(stage_graphs(bundle)[0]) == ["Conv", "Relu"]
    assert relative_error(run_bundle(bundle, FRAME)["y"], run_onnx(MODEL, FRAME)["y"]) < 0.02


def test_a_published_dynamic_yolo_becomes_float(data):
    graph = jedic.load(data / "modern" / "yolov8n-seg_dynamic_int8.onnx")
    frame = {"images": np.random.default_rng(0).random((1, 3, 320, 320), np.float32)}
    given = graph.copy()
    dequantize(graph)
    assert len(graph.find("Conv")) == 76
    try:
        quantized = given.run(frame)["output0"]
    except CannotLoad:
        pytest.skip("this ONNX Runtime has no ConvInteger for signed weights to compare with")
    assert relative_error(graph.run(frame)["output0"], quantized) < 0.1


def activated(folder):
    body = " ".join(
        f"c{i} = Conv <pads = [1, 1, 1, 1]> (m{i}, w, b) m{i + 1} = Relu(c{i})" for i in range(3)
    )
    model = parse(
        "float[1, 8, 16, 16] m0", body, "float[1, 8, 16, 16] m3", w=kernel(8, 8, 3, 3), b=noise(8)
    )
    for index, node in enumerate(model.graph.node):
        node.name = f"node{index}"
    quantize_dynamic(save(model, folder / "float.onnx"), folder / "dynamic.onnx")
    return folder / "dynamic.onnx"


@pytest.mark.parametrize("offset", [0, 1], ids=["the convolution's number", "its scaling's"])
def test_a_dequantized_convolution_keeps_its_layer_type_and_name(tmp_path, offset):
    path = activated(tmp_path)
    layer = [layer for layer in jedic.load(path).layers if layer.macs][1]
    options = {"target": "orin", "split": "dla", "pin": f"{layer.index + offset}=gpu"}

    bundle = jedic.compile(path, output=tmp_path / "b", **options)

    own = stage_graphs(bundle)[1].layer(layer.index)
    assert devices(bundle) == ["dla0", "gpu", "dla0"]
    assert (own.type, own.macs, ops(own)) == (layer.type, layer.macs, ["Conv", "Relu"])
    assert bundle.manifest.report.layers[layer.index].name == layer.nodes[0].name
    assert [row.type for row in inspect_bundle(bundle).layers] == ["ConvInteger"] * 3


def test_a_cut_after_a_dequantized_convolution_leaves_it_before_the_cut(tmp_path):
    path = activated(tmp_path)
    layer = next(layer for layer in jedic.load(path).layers if layer.macs)
    options = {"target": "orin", "split": f"dla:gpu@layer{layer.index}", "output": tmp_path / "b"}
    assert ops(stage_graphs(jedic.compile(path, **options))[0]) == ["Conv", "Relu"]


def test_pinning_a_layer_that_dequantizing_has_emptied_says_so(tmp_path, caplog):
    jedic.compile(activated(tmp_path), target="orin", pin="0=gpu", output=tmp_path / "b")
    assert "--pin 0 changes nothing" in caplog.text
