"""Turn a quantized model back into a float graph and a table of ranges."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.ir import Builder, Graph
from jedic.ir.nodes import attributes, constant, is_op, layer_of, operand, producer, reads
from jedic.limits import INT8_LEVELS
from jedic.passes.int8.dynamic import DYNAMIC, undo_dynamic_quantization
from jedic.passes.int8.qdq import WEIGHTS_ON_GRID
from jedic.passes.int8.scheme import BOUNDED, MOVES_VALUES, is_weighted
from jedic.passes.simplify import simplify
from jedic.passes.simplify.folding import fold_constants, remove_identities


class _Fused(NamedTuple):
    """An operator on integers: where its operands are, each followed by scale and zero point."""

    op: str
    operands: tuple[int, ...]
    result_scale: int
    bias: int | None = None


_FUSED = {
    "QGemm": _Fused("Gemm", (0, 3), 7, bias=6),
    "QLinearAdd": _Fused("Add", (0, 3), 6),
    "QLinearAveragePool": _Fused("AveragePool", (0,), 3),
    "QLinearConcat": _Fused("Concat", (), 0),
    "QLinearConv": _Fused("Conv", (0, 3), 6, bias=8),
    "QLinearGlobalAveragePool": _Fused("GlobalAveragePool", (0,), 3),
    "QLinearLeakyRelu": _Fused("LeakyRelu", (0,), 3),
    "QLinearMatMul": _Fused("MatMul", (0, 3), 6),
    "QLinearMul": _Fused("Mul", (0, 3), 6),
    "QLinearSigmoid": _Fused("Sigmoid", (0,), 3),
    "QLinearSoftmax": _Fused("Softmax", (0,), 3),
}
_QDQ = ("QuantizeLinear", "DequantizeLinear")


class Dequantized(NamedTuple):
    ranges: dict[str, float]  # empty if TensorRT could not use the model's scales
    float_layers: list[int]  # those whose weights its author left in float
    refusal: str | None  # why TensorRT could not use them


def simplified_copy(graph: Graph) -> Graph:
    """Return a model as the compiler's first passes leave it: in float, and simplified."""
    if is_quantized(copy := graph.copy()):
        dequantize(copy)
    simplify(copy)
    return copy


def is_quantized(graph: Graph) -> bool:
    return bool(graph.find(*_QDQ, *_FUSED, *DYNAMIC))


def dequantize(graph: Graph) -> Dequantized:
    fold_constants(graph)
    fused = graph.find(*_FUSED, where=lambda node: not node.attrs.get("channels_last"))
    for node in graph.find(*_QDQ):
        node.domain = None  # ONNX Runtime's own spelling of them means the same
    for node in fused:
        with graph.replace(node) as new:
            _expand(new, node)
        next(each for each in new.nodes if each.op not in _QDQ).name = node.name
    refusal = "it uses QLinear operators" if fused else _asymmetry(graph)
    if graph.find(*DYNAMIC):
        refusal = "it is dynamic (its ranges are measured as it runs)"
        undo_dynamic_quantization(graph)

    float_layers = sorted({layer_of(node) or 0 for node in graph.find(where=is_weighted)})
    _fold_weights(graph)
    quantizers = graph.find("QuantizeLinear", where=lambda node: _is_undone(graph, node.outputs[0]))
    undone = [node for node in graph.find("DequantizeLinear") if _is_made_by(node, quantizers)]
    measured = [
        (node.outputs[0], np.max(node.inputs[1].values) * INT8_LEVELS) for node in quantizers
    ]
    for node in quantizers:
        _dequantize_fillers(graph, node)
    for node in undone:
        measured.append((node.outputs[0], np.max(node.inputs[1].values) * INT8_LEVELS))
        with graph.replace(node) as new:
            new.result(node.inputs[0])
    for node in quantizers:
        with graph.replace(node) as new:
            new.result(_clamped(new, node))
    for node in graph.find("DequantizeLinear", where=lambda node: _scalar_parameters(node)):
        with graph.replace(node) as new:  # the model is given integers
            as_float = new.op("Cast", node.inputs[0], to=node.inputs[1].dtype)
            new.op("Mul", new.op("Sub", as_float, float(_zero_point(node))), node.inputs[1])
    graph.refresh()

    # Each range goes to the tensor that will stand once the identities are gone.
    owners = [(_before_identities(tensor), float(value)) for tensor, value in measured]
    remove_identities(graph)
    graph.metadata[WEIGHTS_ON_GRID] = refusal is None
    if refusal:
        return Dequantized({}, [], refusal)
    # Of two quantizers on one tensor, the wider wins: it clips nothing that either kept.
    ranges = {tensor.name: value for tensor, value in sorted(owners, key=lambda pair: pair[1])}
    return Dequantized(ranges, float_layers, None)


def _expand(new: Builder, node: gs.Node) -> None:
    fused = _FUSED[node.op]
    starts = fused.operands or range(2, len(node.inputs), 3)
    operands = []
    for start in starts:
        axis = 0 if fused.op == "Conv" or node.attrs.get("transB") else -1
        operands.append(new.op("DequantizeLinear", *node.inputs[start : start + 3], axis=axis))
    if fused.bias is not None and (bias := constant(node, fused.bias)) is not None:
        scale = node.inputs[1].values * node.inputs[4].values * node.attrs.get("alpha", 1)
        operands.append((bias * scale).astype(np.float32))
    attrs = {k: v for k, v in attributes(node).items() if k not in ("channels_last", "opset")}
    result = new.op(fused.op, *operands, **attrs)
    if operand(node, fused.result_scale) is not None:
        new.op("QuantizeLinear", result, *node.inputs[fused.result_scale : fused.result_scale + 2])


def _asymmetry(graph: Graph) -> str | None:
    for node in graph.find("QuantizeLinear"):
        if node.outputs[0].dtype != np.int8:
            return f"its activations are {node.outputs[0].dtype}, not int8"
    if any(_zero_point(node).any() for node in graph.find(*_QDQ)):
        return "it is asymmetric (its zero points are not 0)"
    return None


def _zero_point(node: gs.Node) -> Array:
    given = constant(node, 2)
    return np.zeros((), np.int64) if given is None else given.astype(np.int64).squeeze()


def _scalar_parameters(node: gs.Node) -> bool:
    scale = constant(node, 1)
    return scale is not None and scale.size == 1


def _fold_weights(graph: Graph) -> None:
    for node in graph.find(*_QDQ):
        if not all(isinstance(tensor, gs.Constant) for tensor in node.inputs if tensor.name):
            continue
        values, scale = node.inputs[0].values, node.inputs[1].values
        shape = [1] * values.ndim
        if scale.size > 1:
            shape[node.attrs.get("axis", 1)] = -1
        scale, zero = scale.reshape(shape), _zero_point(node)
        zero = zero.reshape(shape) if zero.size > 1 else zero
        dtype = node.outputs[0].dtype
        if node.op == "DequantizeLinear":
            result = (values.astype(np.int64) - zero).astype(dtype) * scale
        else:
            result = np.clip(
                np.round(values / scale) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max
            )
        folded = graph.constant(node.outputs[0].name, np.asarray(result, dtype))
        graph.redirect(node.outputs[0], folded)
    graph.prune()
    fold_constants(graph)


def _is_undone(graph: Graph, whole: gs.Tensor) -> bool:
    """Tell whether every path from an integer tensor only moves it, until it is dequantized."""
    return not graph.is_output(whole) and all(
        is_op(reader, "DequantizeLinear")
        or (
            is_op(reader, "Gather", *MOVES_VALUES)
            and all(_is_undone(graph, tensor) for tensor in reader.outputs)
        )
        for reader in whole.outputs
    )


def _dequantize_fillers(graph: Graph, quantizer: gs.Node) -> None:
    """What a Pad or Concat adds to the quantizer's integers must become float with them."""
    whole, scale = quantizer.outputs[0].dtype, np.max(quantizer.inputs[1].values)
    movers = list(quantizer.outputs[0].outputs)
    for mover in movers:
        if not is_op(mover, "Gather", *MOVES_VALUES):
            continue
        movers += [reader for tensor in mover.outputs for reader in tensor.outputs]
        if is_op(mover, "Pad") and operand(mover, 2) is None:
            graph.set_input(mover, 2, np.zeros((), whole))
        for index, tensor in enumerate(mover.inputs):
            if isinstance(tensor, gs.Constant) and tensor.dtype == whole:
                steps = tensor.values.astype(np.int64) - np.max(_zero_point(quantizer))
                graph.set_input(mover, index, np.asarray(steps * scale, scale.dtype))


def _is_made_by(node: gs.Node, quantizers: list[gs.Node]) -> bool:
    source = producer(node.inputs[0])
    while source is not None and is_op(source, "Gather", *MOVES_VALUES):
        source = producer(source.inputs[0])
    return any(source is quantizer for quantizer in quantizers)


def _clamped(new: Builder, node: gs.Node) -> gs.Tensor:
    """Quantizers drop a Relu or Clip whose work the ends of the range can do. Put it back.

    A range that starts at 0 may be a Relu's, and one whose width is a whole number is a Clip's.
    """
    x, whole = node.inputs[0], np.iinfo(node.outputs[0].dtype)
    origin = _origin(x)
    if not _scalar_parameters(node) or origin is None or is_op(origin, *BOUNDED):
        return x
    scale, zero = node.inputs[1].values.item(), int(_zero_point(node))
    low, high = (whole.min - zero) * scale, (whole.max - zero) * scale
    if zero != 0 or whole.min == 0:  # a symmetric range is never made to stand in for one
        if round(high - low) and abs(high - low - round(high - low)) < 1e-4:
            return new.op("Clip", x, low, high)
        if low == 0 and not is_op(origin, "Relu"):
            return new.op("Relu", x)
    return x


def _origin(tensor: gs.Tensor) -> gs.Node | None:
    """Return the node that computed a tensor's values, whatever has moved them since."""
    source = producer(tensor)
    while source is not None and is_op(source, "Gather", *MOVES_VALUES) and len(reads(source)) == 1:
        source = producer(source.inputs[0])
    return source


def _before_identities(tensor: gs.Tensor) -> gs.Tensor:
    while is_op(producer(tensor), "Identity"):
        tensor = tensor.i()
    return tensor
