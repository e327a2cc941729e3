"""The shapes that a file declares. An edit leaves them stale, so none is taken on trust."""

from __future__ import annotations

from contextlib import suppress
from typing import Iterable, Iterator, Mapping

import numpy as np
import onnx_graphsurgeon as gs

from jedic.errors import JedicError
from jedic.ir import Graph, order
from jedic.ir.equivalents import has_equivalents
from jedic.ir.evaluate import open_session
from jedic.ir.names import all_tensors
from jedic.ir.nodes import bodies, is_op, is_standard, is_static, layer_of, producer, reads, writes
from jedic.ir.seeded_inputs import noise_for
from jedic.ir.shapes import find_schema

# The mean and spread of each trial's values. A threshold passes none, all or some of them.
_TRIALS = ((0, 0), (1e3, 0), (-1e3, 0), (0.5, 0.3), (0, 1), (0, 100))


def is_fixed(size: object) -> bool:
    return isinstance(size, int) and size > 0  # exporters also write 0 or -1 for "any"


def infer_shapes(graph: Graph, symbols: Mapping[str, int], stale: bool) -> None:
    """Infer every shape. A declared one fills a gap if trials bear it out, or cannot be run."""
    for tensor in all_tensors(graph.gs):
        if (source := producer(tensor)) is not None and tensor.shape is not None:
            known = {} if is_standard(source) else symbols
            sizes = [known.get(size, size) for size in tensor.shape]
            tensor.shape = None if stale else [size if is_fixed(size) else None for size in sizes]
    declared = [(t, t.shape) for t in _computable(order.sort(graph.nodes), set())]
    for tensor, _ in declared:
        tensor.shape = None
    graph.refresh()

    if gaps := [(t, shape) for t, shape in declared if t.shape is None and shape is not None]:
        trials = _try_out(graph, {tensor.name for tensor, _ in gaps})
        for tensor, shape in gaps:
            seen = [trial[tensor.name] for trial in trials if tensor.name in trial]
            if not trials:
                tensor.shape = shape
            elif seen and all(len(other) == len(shape) for other in seen):
                tensor.shape = [
                    size if {*others} == {size} else None for size, *others in zip(shape, *seen)
                ]
        graph.refresh()


def _computable(nodes: Iterable[gs.Node], opaque: set[str]) -> Iterator[gs.Variable]:
    """Yield the tensors that no unknown operator leads to."""
    for node in nodes:
        if is_standard(node):
            is_known = any(find_schema(node.op, opset) for opset in (9, 99))
        else:
            is_known = node.domain in ("com.microsoft", "ai.onnx.ml")
        if not (is_known or has_equivalents([node])) or any(t.name in opaque for t in reads(node)):
            opaque.update(tensor.name for tensor in writes(node))
            continue
        yield from writes(node)
        for branch in bodies(node) if is_op(node, "If") else ():
            yield from _computable(branch.nodes, opaque)


def _try_out(graph: Graph, names: set[str]) -> list[dict[str, tuple[int, ...]]]:
    """Return the shapes that tensors take in trials of the part whose sizes depend on the data."""
    wanted = [t for node in graph.nodes for t in writes(node) if t.name in names]
    fixed = [
        tensor
        for node in graph.nodes
        if layer_of(node) is not None and all(map(is_static, (*reads(node), *writes(node))))
        for tensor in writes(node)
    ]
    nodes = order.needed(graph.nodes, wanted, fixed)
    read = {tensor.name for node in nodes for tensor in reads(node)}
    inputs = [tensor for tensor in (*graph.inputs, *fixed) if tensor.name in read]
    trials, random = [], np.random.RandomState(0)
    with suppress(JedicError):
        session = open_session(nodes, inputs, wanted, graph.opsets, optimize=False)
        for mean, spread in _TRIALS:
            feed = {t.name: noise_for(t, random, mean, spread) for t in inputs}
            with suppress(JedicError):  # such as a Reshape of nothing
                trials.append({name: np.shape(x) for name, x in session.run(feed).items()})
    return trials
