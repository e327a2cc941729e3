"""Copy nodes, so that two graphs never share one."""

from __future__ import annotations

from typing import Callable

import onnx_graphsurgeon as gs


class Cloner:
    """Copies nodes and their tensors, each tensor once. Weight arrays stay shared."""

    def __init__(self, rename: Callable[[str], str] = str) -> None:
        self._rename = rename
        self._copies: dict[int, gs.Tensor] = {}

    def substitute(self, tensor: gs.Tensor, replacement: gs.Tensor) -> None:
        """Have copies read `replacement` wherever the originals read `tensor`."""
        self._copies[id(tensor)] = replacement

    def tensor(self, tensor: gs.Tensor) -> gs.Tensor:
        if not tensor.name:
            return gs.Variable.empty()
        if id(tensor) not in self._copies:
            name = self._rename(tensor.name)
            if isinstance(tensor, gs.Constant):
                self._copies[id(tensor)] = gs.Constant(name, tensor.values)
            else:
                shape = None if tensor.shape is None else list(tensor.shape)
                self._copies[id(tensor)] = gs.Variable(name, tensor.dtype, shape, tensor.type)
        return self._copies[id(tensor)]

    def node(self, node: gs.Node) -> gs.Node:
        attrs = {
            key: self.graph(value) if isinstance(value, gs.Graph) else value
            for key, value in node.attrs.items()
        }
        inputs = [self.tensor(tensor) for tensor in node.inputs]
        outputs = [self.tensor(tensor) for tensor in node.outputs]
        return gs.Node(node.op, self._rename(node.name), attrs, inputs, outputs, node.domain)

    def graph(self, graph: gs.Graph) -> gs.Graph:
        return gs.Graph(
            nodes=[self.node(node) for node in graph.nodes],
            inputs=[self.tensor(tensor) for tensor in graph.inputs],
            outputs=[self.tensor(tensor) for tensor in graph.outputs],
            name=graph.name,
            opset=graph.opset,
            import_domains=graph.import_domains,
        )
