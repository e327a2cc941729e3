"""Implicit quantization, as on the DLA: a layer rounds by the dynamic ranges of its tensors."""

from collections import Counter

import numpy as np


def round_by_ranges(graph, layers):
    """Rewrite an ONNX graph. A layer is INT8 unless it is pinned, or a tensor has no range."""
    import onnx  # running plans must not need it

    in_int8 = {
        layer.name: {tensor.name: tensor._range for tensor in (*layer._inputs, *layer._outputs)}
        for layer in layers
        if not getattr(layer, "precision", None)
        and all(tensor._range for tensor in (*layer._inputs, *layer._outputs))
    }
    fused, nodes = _before_a_relu(graph, in_int8), []
    weights = {x.name: x for x in graph.initializer}

    def constant(name, values):
        graph.initializer.append(onnx.numpy_helper.from_array(values, name))
        return name

    def round_trip(source, result, limit):
        scale = constant(f"{result}/scale", np.array(limit / 127, np.float32))
        zero = constant(f"{result}/zero", np.array(0, np.int8))
        steps = (
            ("QuantizeLinear", source, f"{result}/int8"),
            ("DequantizeLinear", f"{result}/int8", result),
        )
        nodes.extend(onnx.helper.make_node(op, [x, scale, zero], [y], y) for op, x, y in steps)
        return result

    for node in list(graph.node):
        ranges = {k: v for k, v in in_int8.get(node.name, {}).items() if k not in fused}
        for index, name in enumerate(node.input):
            if name in ranges:
                node.input[index] = round_trip(name, f"{node.name}/read{index}", ranges[name])
        if node.name in in_int8 and node.op_type == "Conv":
            kernel = _by_channel(onnx.numpy_helper.to_array(weights[node.input[1]]))
            node.input[1] = constant(f"{node.name}/int8_kernel", kernel)
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in ranges:
                node.output[index] = f"{name}/accumulated"
                round_trip(node.output[index], name, ranges[name])
    del graph.node[:]
    graph.node.extend(nodes)


def _before_a_relu(graph, in_int8):
    """Return the tensors that are never stored, as the layer that makes them applies the ReLU."""
    nodes = [node for node in graph.node if node.name in in_int8]
    readers = Counter(name for node in graph.node for name in node.input)
    readers.update(output.name for output in graph.output)
    sums = {node.output[0] for node in nodes if node.op_type in ("Add", "Conv", "ConvTranspose")}
    rectified = {node.input[0] for node in nodes if node.op_type in ("Clip", "Relu")}
    return {name for name in sums & rectified if readers[name] == 1}


def _by_channel(kernel):
    steps = np.abs(kernel).max(axis=(1, 2, 3), keepdims=True) / 127
    return np.round(kernel / np.where(steps > 0, steps, 1)) * steps
