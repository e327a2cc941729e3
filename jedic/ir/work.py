"""Count the arithmetic and the weights of a node."""

from __future__ import annotations

import math
from typing import Iterable

import onnx_graphsurgeon as gs

from jedic.ir.nodes import (
    bodies,
    elements,
    is_float,
    is_op,
    is_static,
    layer_of,
    operand,
    producer,
    reads,
    writes,
)

# The input that holds the kernel or the right-hand matrix.
_KERNEL = {"Conv": 1, "ConvInteger": 1, "DeformConv": 1, "FusedConv": 1, "QLinearConv": 3}
_PRODUCTS = (
    "DynamicQuantizeMatMul", "FusedGemm", "FusedMatMul", "Gemm", "MatMul", "MatMulInteger",
    "MatMulIntegerToFloat", "MatMulNBits", "QGemm", "QLinearMatMul",
)  # fmt: skip
_RECURRENT = ("DynamicQuantizeLSTM", "GRU", "LSTM", "RNN")

_MACS_FOR_AN_ELEMENT = 40  # that take as long as moving it


def macs(node: gs.Node) -> int:
    """Return the multiply-adds of what convolves or multiplies matrices, and 0 for the rest."""
    if inner := bodies(node):
        return max(sum(map(macs, body.nodes)) for body in inner)
    if node.op in _KERNEL and is_static(kernel := node.inputs[_KERNEL[node.op]]):
        return elements(node.outputs[0]) * int(math.prod(kernel.shape[1:]))
    if node.op == "ConvTranspose" and is_static(kernel := node.inputs[1]):
        return elements(node.inputs[0]) * int(math.prod(kernel.shape[1:]))
    if node.op in _PRODUCTS and is_static(left := node.inputs[0]):
        return elements(node.outputs[0]) * int(left.shape[0 if node.attrs.get("transA") else -1])
    if node.op in _RECURRENT and is_static(steps := node.inputs[0]):
        return int(math.prod(steps.shape[:2])) * sum(map(elements, node.inputs[1:3]))
    if node.op == "Einsum" and len(node.inputs) == 2 and all(map(is_static, node.inputs)):
        return _contraction(node)
    if node.op in ("Attention", "MultiHeadAttention") and all(map(is_static, reads(node))):
        return _attention(node)
    return 0


def _contraction(node: gs.Node) -> int:
    """Each element of the result sums over the letters that only the operands have."""
    operands, _, result = node.attrs["equation"].replace(" ", "").partition("->")
    first, second = operands.split(",")
    before, _, after = first.partition("...")
    shape = node.inputs[0].shape
    sizes = {**dict(zip(before, shape)), **dict(zip(after[::-1], shape[::-1]))}
    summed = [size for letter, size in sizes.items() if letter in second and letter not in result]
    return elements(node.outputs[0]) * math.prod(summed) if summed else 0


def _attention(node: gs.Node) -> int:
    """Each query meets each key, and mixes as many values. ONNX Runtime's own may project first."""
    queries, keys, mixed = node.inputs[0], operand(node, 1), elements(node.outputs[0])
    if keys is None or len(keys.shape) == 2:  # all three are packed, or these are weights
        projection = math.prod(queries.shape[:2]) * elements(keys) if keys else 0
        return int(projection + 2 * mixed * queries.shape[1])
    return int((elements(queries) + mixed) * keys.shape[-2 if len(keys.shape) < 5 else 1])


def parameters(node: gs.Node) -> int:
    """Return the number of learned values that a node reads."""
    if is_op(node, "Clip", "DequantizeLinear", "Pad", "QuantizeLinear", "Resize"):
        return 0
    count = 0
    for tensor in node.inputs:
        source = producer(tensor)  # one without a layer computes from constants alone
        fixed = isinstance(tensor, gs.Constant) if source is None else layer_of(source) is None
        if fixed and (is_float(tensor) or node.op in _KERNEL):
            count += elements(tensor)
    return count


def effort(nodes: Iterable[gs.Node]) -> int:
    """Return a rough measure of time on any device: multiply-adds, with memory traffic as such."""
    return sum(macs(n) + _MACS_FOR_AN_ELEMENT * sum(map(elements, writes(n))) for n in nodes)
