"""Deformable convolution against ONNX's reference evaluator."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import jedic


@pytest.mark.parametrize(
    ("attrs", "optional", "fed"),
    [
        ({"pads": [1, 1, 1, 1]}, ["bias", "mask"], []),  # as in CenterNet
        ({}, [], []),
        ({"strides": [2, 1], "dilations": [1, 2], "pads": [2, 0, 1, 1]}, ["", "mask"], []),
        ({"group": 2, "offset_group": 2, "kernel_shape": [3, 3]}, ["bias", "mask"], []),
        ({"group": 2}, ["bias"], ["kernel", "bias"]),
    ],
)
def test_the_lowered_operator_matches_the_reference(tmp_path, attrs, optional, fed):
    rng, taps = np.random.default_rng(0), 9 * attrs.get("offset_group", 1)
    pads = np.reshape(attrs.get("pads", [0] * 4), (2, 2)).sum(axis=0)
    reach = 2 * np.array(attrs.get("dilations", [1, 1])) + 1
    cells = ((np.array([5, 7]) + pads - reach) // attrs.get("strides", 1) + 1).tolist()
    shapes = {
        "x": (2, 4, 5, 7),
        "kernel": (2, 4 // attrs.get("group", 1), 3, 3),
        "offset": (2, 2 * taps, *cells),
        "bias": (2,),
        "mask": (2, taps, *cells),
    }
    names = ["x", "kernel", "offset", *optional]
    arrays = {n: 1.5 * rng.standard_normal(shapes[n]).astype(np.float32) for n in names if n}
    feed = {n: array for n, array in arrays.items() if n in ("x", "offset", "mask", *fed)}
    body = helper.make_graph(
        [helper.make_node("DeformConv", names, ["y"], **attrs)],
        "deform",
        [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, shapes[n]) for n in feed],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, (2, 2, *cells))],
        [numpy_helper.from_array(array, n) for n, array in arrays.items() if n not in feed],
    )
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    onnx.save(model, tmp_path / "deform.onnx")
    (expected,) = ReferenceEvaluator(model).run(None, feed)

    graph = jedic.load(tmp_path / "deform.onnx")

    assert not graph.find("DeformConv")
    np.testing.assert_allclose(graph.run(feed)["y"], expected, atol=1e-4)
