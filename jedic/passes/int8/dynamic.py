"""Undo dynamic quantization, which measures each activation's range anew on every run."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.ir import Builder, Graph
from jedic.ir.layers import MERGED
from jedic.ir.nodes import LAYER, STAGE, attributes, constant, is_op, layer_of, operand
from jedic.passes.int8.scheme import MOVES_VALUES
from jedic.passes.simplify.folding import fold_constants

DYNAMIC = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul")
_PRODUCTS = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}


def undo_dynamic_quantization(graph: Graph) -> None:
    """Compute in float what was computed in integers and then scaled.

    Before:  x -> DynamicQuantizeLinear -> ConvInteger(w) -> Cast -> Mul(x's scale * w's) -> y
    After:   x -> Conv(w * w's scale) -> y

    A float tensor is its own quantization, with a scale of 1 and a zero point of 0.
    """
    for node in graph.find("DynamicQuantizeMatMul", "MatMulIntegerToFloat"):
        with graph.replace(node) as new:
            _unfuse(new, node)
        next(each for each in new.nodes if each.op in _PRODUCTS).name = node.name
    quantizers = graph.find(
        "DynamicQuantizeLinear", where=lambda n: _is_undone(graph, n.outputs[0])
    )
    casts = [cast for node in quantizers for cast in _casts_after(node.outputs[0])]
    for node in quantizers:
        _, scale, zero = node.outputs
        graph.redirect(scale, graph.constant(scale.name, np.ones((), np.float32)))
        graph.redirect(zero, graph.constant(zero.name, np.zeros((), np.uint8)))
    fold_constants(graph)
    for cast in casts:
        if cast.outputs:  # a product of two activations is listed twice
            _multiply_in_float(graph, cast)
    for node in quantizers:
        graph.redirect(node.outputs[0], node.inputs[0])
    graph.prune()


def _unfuse(new: Builder, node: gs.Node) -> None:
    """Spell out the operators into which ONNX Runtime's optimizer fuses the pattern."""
    given = [operand(node, index) for index in range(7)]
    if node.op == "DynamicQuantizeMatMul":
        x, weights, weight_scale, weight_zero, bias, *_ = given
        x, scale, zero = new.ops("DynamicQuantizeLinear", 3, x)
    else:
        x, weights, scale, weight_scale, zero, weight_zero, bias = given
    product = new.op("Cast", new.op("MatMulInteger", x, weights, zero, weight_zero), to=np.float32)
    y = new.op("Mul", product, new.op("Mul", scale, weight_scale))
    if bias is not None:
        new.op("Add", y, bias)


def _is_undone(graph: Graph, whole: gs.Tensor) -> bool:
    """Tell whether every path from an integer tensor leads back to float."""
    return not graph.is_output(whole) and all(
        is_op(reader, "DequantizeLinear")
        or (is_op(reader, *_PRODUCTS) and is_op(graph.sole_reader(reader.outputs[0]), "Cast"))
        or (is_op(reader, *MOVES_VALUES) and all(_is_undone(graph, t) for t in reader.outputs))
        for reader in whole.outputs
    )


def _casts_after(whole: gs.Tensor) -> list[gs.Node]:
    """Return the Cast that follows each integer product of a tensor."""
    casts = [reader.o() for reader in whole.outputs if is_op(reader, *_PRODUCTS)]
    moved = [t for reader in whole.outputs if is_op(reader, *MOVES_VALUES) for t in reader.outputs]
    return casts + [cast for tensor in moved for cast in _casts_after(tensor)]


def _multiply_in_float(graph: Graph, cast: gs.Node) -> None:
    product, last = cast.i(), cast
    scale = one = np.ones((), np.float32)
    scaler = graph.sole_reader(cast.outputs[0])
    if scaler is not None and is_op(scaler, "Mul") and constant(product, 1) is not None:
        factors = [tensor.values for tensor in scaler.inputs if isinstance(tensor, gs.Constant)]
        if factors:  # folded at once, or a cut could hand over sums that overflow FP16
            last, scale = scaler, factors[0]
            _join_layer_of(graph, product, scaler)
    with graph.replace(last) as new:
        operands = _operand(new, product, 0, one), _operand(new, product, 1, scale)
        new.op(_PRODUCTS[product.op], *operands, **attributes(product))
    new.nodes[-1].name = product.name


def _join_layer_of(graph: Graph, product: gs.Node, scaler: gs.Node) -> None:
    """The scaling opened a layer, with the bias and activation. In float they are the product's."""
    own, opened, stage = product.attrs[LAYER], scaler.attrs[LAYER], scaler.attrs.get(STAGE)
    if opened != own:
        for node in graph.find(where=lambda node: layer_of(node) == opened):
            node.attrs[LAYER] = own
            if stage is not None and node.attrs[STAGE] == stage:
                node.attrs[STAGE] = product.attrs[STAGE]
        graph.metadata.setdefault(MERGED, {})[str(opened)] = own


def _operand(new: Builder, product: gs.Node, index: int, scale: Array) -> gs.Tensor | Array:
    values, zero = constant(product, index), constant(product, index + 2)
    if values is None:
        return new.op("Cast", product.inputs[index], to=np.float32)
    by_column = product.op == "MatMulInteger" and index == 1
    shape = (-1,) if by_column else (-1, *[1] * (values.ndim - 1))
    steps = values.astype(np.float32) - (0 if zero is None else zero.reshape(shape))
    return np.asarray(steps * scale.reshape(shape), np.float32)
