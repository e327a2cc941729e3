"""Approximate activations with the only curve that the DLA has at speed: the sigmoid."""

from __future__ import annotations

import onnx_graphsurgeon as gs

from jedic.ir import Builder
from jedic.ir.activation_curves import activation_ending_at
from jedic.ir.affine import scale_and_shift
from jedic.targets import Dla

# Largest absolute errors on [-16, 16], which the tests measure. FP16's own rounding gives 2e-3.
MISH_ERROR = 3.6e-4
GELU_ERROR = 7.5e-4  # against the tanh spelling; 2.8e-4 against Erf's


def mish(new: Builder, node: gs.Node, dla: Dla) -> gs.Tensor | None:
    """Mish is exactly `x * s(x + softplus(x - ln 2))`, with `s` the sigmoid.

    The outer sigmoid forgives a rough softplus, so a fitted `(a x + b) * s(c x + d)` will do.
    """
    if (x := _argument(node, "Mish")) is None:
        return None
    gate = new.op("Sigmoid", scale_and_shift(new, x, 0.76911, -1.52328))
    softplus = new.op("Mul", scale_and_shift(new, x, 0.40804, 2.26601), gate)
    return new.op("Mul", x, new.op("Sigmoid", new.op("Add", x, softplus)))


def gelu(new: Builder, node: gs.Node, dla: Dla) -> gs.Tensor | None:
    """`x * s(x * (a + b x^2))`: the usual tanh form as a sigmoid, refitted to the true GELU."""
    if (x := _argument(node, "GELU")) is None:
        return None
    slope = scale_and_shift(new, new.op("Mul", x, x), 0.06940179, 1.60031416)
    return new.op("Mul", x, new.op("Sigmoid", new.op("Mul", x, slope)))


def _argument(node: gs.Node, name: str) -> gs.Tensor | None:
    found = activation_ending_at(node) if len(node.outputs[0].shape) == 4 else None
    return found[1] if found and found[0] == name else None
