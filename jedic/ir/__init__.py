"""The editable graph, on ONNX GraphSurgeon's nodes and tensors."""

from jedic.ir.builder import Builder
from jedic.ir.graph import OPSET, Graph
from jedic.ir.layers import Layer

__all__ = ["OPSET", "Builder", "Graph", "Layer"]
