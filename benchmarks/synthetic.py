"""ONNX files of any length and any size."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import jedic


def write_residual_chain(path: Path, nodes: int) -> None:
    """Write blocks of Conv, BatchNormalization, Relu and Add, each with weights of its own."""
    rng = np.random.default_rng(0)
    made, weights, x = [], [], "input"
    for block in range(nodes // 4):
        arrays = [rng.normal(0, 0.01, (4, 4, 1, 1)), *rng.uniform(0.5, 1, (4, 4))]
        kernel, *statistics = names = [f"{kind}{block}" for kind in "wsbmv"]
        weights += [numpy_helper.from_array(a.astype("f"), n) for a, n in zip(arrays, names)]
        conv, norm, relu, total = (f"{kind}{block}" for kind in ("conv", "norm", "relu", "sum"))
        made += [
            helper.make_node("Conv", [x, kernel], [conv]),
            helper.make_node("BatchNormalization", [conv, *statistics], [norm]),
            helper.make_node("Relu", [norm], [relu]),
            helper.make_node("Add", [relu, x], [total]),
        ]
        x = total
    _save(path, made, weights, [1, 4, 8, 8])


def write_heavy_chain(path: Path, layers: int, width: int) -> None:
    """Write 1x1 convolutions of `width` channels, with their weights in a file beside the model."""
    kernel = np.random.default_rng(0).standard_normal((width, width, 1, 1), np.float32) / width
    data = path.with_suffix(".data")
    made, weights, x = [], [], "input"
    with data.open("wb") as file:
        for layer in range(layers):
            weight = TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=kernel.shape)
            weight.data_location = TensorProto.EXTERNAL
            place = {"location": data.name, "offset": file.tell(), "length": kernel.nbytes}
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            file.write(kernel.data)
            weights.append(weight)
            made.append(helper.make_node("Conv", [x, weight.name], [x := f"conv{layer}"]))
    _save(path, made, weights, [1, width, 2, 2])


def write_empty_stages(path: Path, count: int) -> None:
    """Write a chain whose layers do next to nothing."""
    weight = numpy_helper.from_array(np.ones((1, 1, 1, 1), np.float32), "w")
    names = ["input", *(f"conv{layer}" for layer in range(count))]
    made = [helper.make_node("Conv", [x, "w"], [y]) for x, y in zip(names, names[1:])]
    _save(path, made, [weight], [1, 1, 2, 2])


def write_yolov5_layout(path: Path) -> None:
    """Write a seeded network with YOLOv5n's multiply-adds, and the head of its export."""
    graph, rng = jedic.Graph(name="yolov5-layout"), np.random.default_rng(0)
    x, tables = graph.add_input("images", [1, 3, 640, 640]), []
    with graph.append(layer="network") as new:

        def conv(x: Any, width: int, side: int, stride: int = 1, bias: float = 0) -> Any:
            kernel = rng.normal(0, (2 / x.shape[1]) ** 0.5 / side, (width, x.shape[1], side, side))
            window = {"strides": [stride] * 2, "pads": [side // 2] * 4}
            return new.op("Conv", x, kernel.astype("f"), np.full(width, bias, "f"), **window)

        for width, more in ((16, 0), (32, 1), (64, 2), (128, 2), (256, 1)):
            for stride in (2, *[1] * more):
                x = conv(x, width, 3, stride)
                x = new.op("Mul", x, new.op("Sigmoid", x))
            if (side := x.shape[2]) <= 80:
                raw = new.op("Reshape", conv(x, 255, 1, bias=-1.3), [1, 3, 85, side, side])
                active = new.op("Sigmoid", new.op("Transpose", raw, perm=[0, 1, 3, 4, 2]))
                centres, sizes, scores = new.ops("Split", 3, active, [2, 2, 81], axis=4)
                cells = np.stack(np.meshgrid(range(side), range(side)), -1).astype("f") - 0.5
                centres = new.op(
                    "Mul", new.op("Add", new.op("Mul", centres, 2.0), cells), 640 / side
                )
                sizes = new.op("Mul", new.op("Mul", sizes, sizes), 8000 / side)
                table = new.op("Concat", centres, sizes, scores, axis=4)
                tables.append(new.op("Reshape", table, [1, -1, 85]))
        graph.add_output(new.op("Concat", *tables, axis=1, name="output0"))
    graph.save(path)


def write_tiny_classifier(path: Path) -> None:
    """Write a model that scores three classes by the mean of each channel."""
    pool = helper.make_node("GlobalAveragePool", ["input"], ["means"])
    _save(path, [pool, helper.make_node("Flatten", ["means"], ["y"])], [], [1, 3, 16, 16], [1, 3])


def _save(
    path: Path,
    nodes: Sequence[onnx.NodeProto],
    weights: Sequence[TensorProto],
    shape: list[int],
    output: list[int] | None = None,
) -> None:
    first, last = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, sizes)
        for name, sizes in (("input", shape), (nodes[-1].output[0], output or shape))
    )
    graph = helper.make_graph(nodes, path.stem, [first], [last], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    path.write_bytes(model.SerializeToString())
