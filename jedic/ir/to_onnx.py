"""Turn GraphSurgeon's objects into ONNX messages.

GraphSurgeon's exporter copies every weight, keeps our tags (which TensorRT rejects), and defines
a constant twice when an If or Loop body shares it with the outer graph.
"""

from __future__ import annotations

from typing import Any, Iterable, Mapping, Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.ir.nodes import OWN_OPSET, attributes, is_standard, walk, writes
from jedic.ir.wire import PRODUCER, is_large

Opsets = Mapping[str, int]  # version by domain; the standard one is ""

GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}  # as opset 20 renamed them


def export_model(
    nodes: Sequence[gs.Node],
    inputs: Sequence[gs.Tensor],
    outputs: Sequence[gs.Tensor],
    opsets: Opsets,
    name: str = "graph",
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """Return a model without its large initializers, and those arrays by name."""
    used = {"", *(node.domain for node in walk(nodes) if not is_standard(node))}
    needed = {**opsets, "": opset_for(nodes, opsets)}
    imports = [onnx.helper.make_opsetid(domain, needed.get(domain, 1)) for domain in sorted(used)]
    oldest = onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)
    model = onnx.ModelProto(ir_version=max(oldest, 8), producer_name=PRODUCER, opset_import=imports)
    constants = _fill(model.graph, name, nodes, inputs, outputs, {})
    if needed[""] > opsets[""]:
        _respell(model.graph, needed[""])
    weights = {name: array for name, array in constants.items() if is_large(array)}
    _add_initializers(model.graph, {n: a for n, a in constants.items() if n not in weights})
    return model, weights


def opset_for(nodes: Iterable[gs.Node], opsets: Opsets) -> int:
    """Return the opset of a file of these nodes: the graph's, unless one needs a newer."""
    return max([opsets[""], *(node.attrs.get(OWN_OPSET, 0) for node in walk(nodes))])


def _respell(graph: onnx.GraphProto, opset: int) -> None:
    """A file has one opset, so beside a newer node those of opset 17 are written as it wants."""
    for node in (node for node in graph.node if not node.domain):
        attrs = {item.name: item for item in node.attribute}
        for item in (item for item in node.attribute if item.HasField("g")):
            _respell(item.g, opset)
        if node.op_type.startswith("Reduce") and "axes" in attrs:
            _make_input(graph, node, 1, attrs["axes"])
        elif node.op_type == "DFT" and opset >= 20 and not any(node.input[2:]):
            _make_input(graph, node, 2, attrs.get("axis", onnx.helper.make_attribute("axis", 1)))
        elif node.op_type == "Split" and not any(node.input[1:]) and "num_outputs" not in attrs:
            node.attribute.append(onnx.helper.make_attribute("num_outputs", len(node.output)))
        elif node.op_type == "GridSample" and opset >= 20 and (mode := attrs.get("mode")):
            mode.s = GRID_MODES.get(mode.s.decode(), mode.s.decode()).encode()


def _make_input(
    graph: onnx.GraphProto, node: onnx.NodeProto, index: int, attribute: onnx.AttributeProto
) -> None:
    name, value = f"{node.output[0]}/{attribute.name}", onnx.helper.get_attribute_value(attribute)
    _add_initializers(graph, {name: np.array(value, np.int64)})
    node.input[:] = [*[*node.input, ""][:index], name]
    if attribute in node.attribute:
        node.attribute.remove(attribute)


def export_node(node: gs.Node, renamed: Mapping[str, str] | None = None) -> onnx.NodeProto:
    renamed = renamed or {}
    proto = onnx.NodeProto(
        op_type=node.op,
        name=node.name,
        input=[renamed.get(tensor.name, tensor.name) for tensor in node.inputs],
        output=[tensor.name for tensor in node.outputs],
    )
    if not is_standard(node):
        proto.domain = node.domain
    for key, value in attributes(node).items():
        proto.attribute.append(_export_attribute(node, key, value))
    return proto


def export_type(tensor: gs.Tensor) -> onnx.TypeProto:
    if tensor.dtype is None:
        return onnx.TypeProto()
    element = tensor.dtype
    if not isinstance(element, int):  # GraphSurgeon keeps ONNX's number for types that NumPy lacks
        element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(element))
    proto = onnx.helper.make_tensor_type_proto(element, tensor.shape)
    if getattr(tensor, "type", None) == "sequence_type":
        return onnx.helper.make_sequence_type_proto(proto)
    return proto


def _export_attribute(node: gs.Node, key: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, gs.Graph):
        value = _export_body(value, f"{node.name}/{key}")
    elif isinstance(value, gs.Constant):
        value = onnx.numpy_helper.from_array(value.values)
    elif isinstance(value, (type, np.dtype)):
        value = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(value))
    elif isinstance(value, (list, tuple)) and not value:
        return onnx.AttributeProto(name=key, type=onnx.AttributeProto.INTS)
    return onnx.helper.make_attribute(key, value)


def _export_body(body: gs.Graph, scope: str) -> onnx.GraphProto:
    own = {id(node) for node in body.nodes}
    shared = {
        tensor.name: f"{scope}/{tensor.name}"
        for node in body.nodes
        for tensor in node.inputs
        if isinstance(tensor, gs.Constant) and any(id(user) not in own for user in tensor.outputs)
    }
    proto = onnx.GraphProto()
    _add_initializers(proto, _fill(proto, scope, body.nodes, body.inputs, body.outputs, shared))
    return proto


def _fill(
    proto: onnx.GraphProto,
    name: str,
    nodes: Sequence[gs.Node],
    inputs: Sequence[gs.Tensor],
    outputs: Sequence[gs.Tensor],
    renamed: Mapping[str, str],
) -> dict[str, Array]:
    """Write everything but the initializers, and return those."""
    proto.name = name
    proto.input.extend(_value_info(tensor) for tensor in inputs)
    proto.output.extend(_value_info(tensor) for tensor in outputs)
    declared = {tensor.name for tensor in outputs}
    constants = {}
    for node in nodes:
        proto.node.append(export_node(node, renamed))
        for tensor in node.inputs:
            if isinstance(tensor, gs.Constant):
                constants[renamed.get(tensor.name, tensor.name)] = tensor.values
        # A reader can infer the rest, but knows nothing of a custom operator's results.
        for tensor in () if is_standard(node) else writes(node):
            if tensor.name not in declared and tensor.dtype is not None:
                proto.value_info.append(_value_info(tensor))
    return constants


def _value_info(tensor: gs.Tensor) -> onnx.ValueInfoProto:
    info = onnx.ValueInfoProto(name=tensor.name)
    if tensor.dtype is not None:
        info.type.CopyFrom(export_type(tensor))
    return info


def _add_initializers(proto: onnx.GraphProto, arrays: Mapping[str, Array]) -> None:
    proto.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in arrays.items())
