"""Layer normalization for TensorRT 8.5, whose parser lacks the operator."""

from __future__ import annotations

from jedic.ir import Graph
from jedic.ir.nodes import is_static, operand, writes


def expand_layer_norms(graph: Graph) -> None:
    """Spell it as exporters did before opset 17, which TensorRT recognises and fuses.

    Before:  LayerNormalization(x, scale, bias)
    After:   d = x - mean(x);  d / sqrt(mean(d ** 2) + epsilon) * scale + bias
    """
    for node in graph.find("LayerNormalization", where=lambda n: len(writes(n)) == 1):
        x, scale = node.inputs[:2]
        if not is_static(x):
            continue
        axes = list(range(node.attrs.get("axis", -1) % len(x.shape), len(x.shape)))
        with graph.replace(node) as new:
            centred = new.op("Sub", x, new.op("ReduceMean", x, axes=axes))
            variance = new.op("ReduceMean", new.op("Pow", centred, 2.0), axes=axes)
            spread = new.op("Sqrt", new.op("Add", variance, node.attrs.get("epsilon", 1e-5)))
            scaled = new.op("Mul", new.op("Div", centred, spread), scale)
            if (bias := operand(node, 2)) is not None:
                new.op("Add", scaled, bias)
