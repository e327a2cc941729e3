"""Recognise Mish and GELU by what they compute, so that every exporter's spelling is found."""

from __future__ import annotations

import math
from typing import Any, Callable

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.ir.nodes import is_float, is_static, producer

# Dense where the curves bend, and far out to tell them from clipped look-alikes.
_GRID = np.concatenate([np.linspace(-8, 8, 65), [-40.0, -25.0, -16.0, 16.0, 25.0, 40.0]])
_TOLERANCE = 1e-4  # exporters round their constants
_LONGEST_SPELLING = 16  # nodes


def sigmoid(x: Array) -> Array:
    result: Array = 0.5 + 0.5 * np.tanh(0.5 * x)
    return result


def mish(x: Array) -> Array:
    result: Array = x * np.tanh(np.logaddexp(0, x))
    return result


def gelu(x: Array) -> Array:
    result: Array = 0.5 * x * (1 + _erf(x / math.sqrt(2)))
    return result


def tanh_gelu(x: Array) -> Array:
    result: Array = 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return result


_erf = np.vectorize(math.erf)
_CURVES = [("Mish", mish(_GRID)), ("GELU", gelu(_GRID)), ("GELU", tanh_gelu(_GRID))]
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "Clip": np.clip,
    "Div": np.divide,
    "Erf": _erf,
    "Exp": np.exp,
    "FastGelu": tanh_gelu,
    "Gelu": gelu,
    "Greater": np.greater,
    "Less": np.less,
    "Log": np.log,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mish": mish,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": sigmoid,
    "Softplus": lambda x: np.logaddexp(0, x),
    "Sub": np.subtract,
    "Tanh": np.tanh,
    "Where": np.where,
}


def activation_ending_at(node: gs.Node) -> tuple[str, gs.Tensor] | None:
    """If this node completes a "Mish" or a "GELU", return which, and the tensor that it takes."""
    result = node.outputs[0]
    if node.op not in _FUNCTIONS or not is_float(result) or not is_static(result):
        return None
    for x in _ancestors(node):
        if x.shape != result.shape or (len(x.outputs) < 2 and x is not node.inputs[0]):
            continue
        with np.errstate(all="ignore"):
            curve = _curve(result, {x.name: _GRID}, _LONGEST_SPELLING)
        for name, expected in () if curve is None else _CURVES:
            if np.allclose(curve, expected, rtol=_TOLERANCE, atol=_TOLERANCE):
                return name, x
    return None


def _ancestors(node: gs.Node) -> list[gs.Variable]:
    """Return the tensors that reach a node through elementwise nodes alone, nearest first."""
    found: dict[str, gs.Variable] = {}
    nodes = [node]
    for reader in nodes:
        for tensor in reader.inputs:
            if isinstance(tensor, gs.Variable) and tensor.name and tensor.name not in found:
                found[tensor.name] = tensor
                source = producer(tensor)
                if source and source.op in _FUNCTIONS and len(nodes) < _LONGEST_SPELLING:
                    nodes.append(source)
    return list(found.values())


def _curve(tensor: gs.Tensor, known: dict[str, Any], depth: int) -> Any:
    """Return a tensor's values over the grid, or None if it depends on anything else."""
    if isinstance(tensor, gs.Constant):
        return float(tensor.values.item()) if tensor.values.size == 1 else None
    if tensor.name not in known:
        node, known[tensor.name] = producer(tensor), None
        if node is None or node.op not in _FUNCTIONS or not depth:
            return None
        # An input that is left out can only be one of Clip's bounds.
        operands = [_curve(t, known, depth - 1) if t.name else -np.inf for t in node.inputs]
        if node.op == "Clip":
            operands = [*operands, *(-np.inf, np.inf)[len(operands) - 1 :]]
        arity = {"Clip": 3, "Where": 3}.get(node.op) or getattr(_FUNCTIONS[node.op], "nin", 1)
        if len(operands) == arity and all(operand is not None for operand in operands):
            known[tensor.name] = _FUNCTIONS[node.op](*operands)
    return known[tensor.name]
