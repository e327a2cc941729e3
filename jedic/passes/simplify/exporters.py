"""Give what exporters spell in several ways the one short form that later passes know."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.ir import Graph
from jedic.ir.nodes import constant, is_float, is_op, is_static, producer, reads
from jedic.passes.simplify.fusion import fusable_source

_SHUFFLES = ("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def merge_shuffles(graph: Graph) -> None:
    """Shorten a run of reshapes and transposes that comes to one of each.

    Before:  x -> Reshape -> Transpose -> Reshape -> Transpose -> Reshape -> y
    After:   x -> Reshape -> Transpose -> y

    It does so if NumPy can follow it without a copy, and the strides then tell the order.
    """
    for last in graph.find(where=_is_shuffle):
        run = [last]
        while _is_shuffle(source := fusable_source(graph, run[0].inputs[0], run[0])):
            run.insert(0, source)
        for start in range(len(run) - 1):
            if _shorten(graph, run[start:]):
                break


def _is_shuffle(node: gs.Node | None) -> bool:
    if node is None or not is_op(node, *_SHUFFLES):
        return False
    return len(reads(node)) == 1 and is_static(node.inputs[0]) and is_static(node.outputs[0])


def _shorten(graph: Graph, run: list[gs.Node]) -> bool:
    x = run[0].inputs[0]
    view = memory = np.empty(x.shape, np.uint8)
    for node in run:
        is_turn, shape = node.op == "Transpose", node.outputs[0].shape
        view = view.transpose(node.attrs.get("perm")) if is_turn else view.reshape(shape)
    if not np.may_share_memory(view, memory):
        return False
    order = _order_in_memory(view)
    stored = [view.shape[axis] for axis in order]
    reshapes, transposes = stored != list(x.shape), order != sorted(order)
    if reshapes + transposes >= len(run):
        return False
    with graph.replace(run[-1]) as new:
        x = new.op("Reshape", x, np.array(stored, np.int64)) if reshapes else x
        new.result(new.op("Transpose", x, perm=np.argsort(order).tolist()) if transposes else x)
    return True


def _order_in_memory(view: Array) -> list[int]:
    """An axis of size 1 lies anywhere, so it stays where it is."""
    longer = [axis for axis, size in enumerate(view.shape) if size > 1]
    moved = dict(zip(longer, sorted(longer, key=lambda axis: -view.strides[axis])))
    return [moved.get(axis, axis) for axis in range(view.ndim)]


def clear_attention(graph: Graph) -> None:
    """Leave nothing between an attention's two products that keeps TensorRT from fusing them.

    Before:  scores -> Add(zeros) -> Softmax -> Where(IsNaN, 0, .) -> MatMul
    After:   scores -> Softmax -> MatMul

    Only a row that a mask shuts out whole gives NaN. Where the data can do that, the guard goes
    after the product, whose same rows are NaN.
    """
    for softmax in graph.find("Softmax"):
        if (masking := producer(softmax.inputs[0])) and _adds_zeros(masking):
            graph.redirect(masking.outputs[0], masking.inputs[0], [softmax])
        shares, guard = softmax.outputs[0], _nan_guard(graph, softmax)
        if guard is None or (product := graph.sole_reader(guard.outputs[0])) is None:
            continue
        if not _may_hide_a_row(softmax.inputs[0]):
            graph.redirect(guard.outputs[0], shares)
        elif is_op(product, "MatMul") and product.inputs[0] is guard.outputs[0]:
            with graph.replace(product) as new:
                y = new.op("MatMul", shares, product.inputs[1])
                new.op("Where", new.op("IsNaN", y), 0.0, y)


def _nan_guard(graph: Graph, softmax: gs.Node) -> gs.Node | None:
    """Return the Where that makes zeros of the NaN in a softmax along the last axis."""
    shares = softmax.outputs[0]
    if softmax.attrs.get("axis", -1) not in (-1, len(shares.shape or ()) - 1):
        return None
    for test in (node for node in shares.outputs if is_op(node, "IsNaN")):
        guard = graph.sole_reader(test.outputs[0])
        if guard is not None and is_op(guard, "Where") and guard.inputs[2] is shares:
            zero = constant(guard, 1)
            return guard if zero is not None and zero.size == 1 and not zero.any() else None
    return None


def _adds_zeros(node: gs.Node) -> bool:
    mask = constant(node, 1) if is_op(node, "Add") else None
    return mask is not None and not mask.any() and node.inputs[0].shape == node.outputs[0].shape


def _may_hide_a_row(scores: gs.Tensor) -> bool:
    """A product is finite, and a scale or a fixed mask leaves some of each row so, or not."""
    node, hidden = producer(scores), np.zeros(1, bool)
    while node and is_op(node, "Add", "Div", "Mul") and (values := constant(node, 1)) is not None:
        node, hidden = producer(node.inputs[0]), hidden | np.isinf(values)
    return not is_op(node, "MatMul") or bool(hidden.all(axis=-1).any())


def pool_means(graph: Graph) -> None:
    """Write a mean over a map's height and width as the pool that it is.

    Before:  x -> ReduceMean(axes=[2, 3]) -> y
    After:   x -> GlobalAveragePool -> y
    """
    for node in graph.find("ReduceMean", where=lambda node: len(node.inputs) == 1):
        x = node.inputs[0]
        is_map = is_float(x) and is_static(x) and len(x.shape) == 4
        if is_map and sorted(axis % 4 for axis in node.attrs.get("axes", ())) == [2, 3]:
            with graph.replace(node) as new:
                pooled = new.op("GlobalAveragePool", x)
                if not node.attrs.get("keepdims", 1):
                    new.op("Flatten", pooled)
