"""Give what exporters spell in several ways the one short form that later passes know."""

from __future__ import annotations

from typing import Sequence, Tuple

import numpy as np
import onnx_graphsurgeon as gs

from jedic.ir import Graph
from jedic.ir.nodes import constant, elements, is_float, is_op, is_static, producer, reads
from jedic.passes.simplify.fusion import fusable_source

_SHUFFLES = ("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")

_Step = Tuple[int, int]  # through the first tensor's memory: how many, and how far apart


def merge_shuffles(graph: Graph) -> None:
    """Shorten a run of reshapes and transposes that comes to one of each.

    Before:  x -> Reshape -> Transpose -> Reshape -> Transpose -> Reshape -> y
    After:   x -> Reshape -> Transpose -> y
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
    return len(reads(node)) == 1 and elements(node.inputs[0]) > 0 and is_static(node.outputs[0])


def _shorten(graph: Graph, run: list[gs.Node]) -> bool:
    x, shape = run[0].inputs[0], run[-1].outputs[0].shape
    if (strides := _strides_after(run)) is None:
        return False
    # An axis of size 1 lies anywhere, so it stays where it is.
    moved = dict(zip(strides, sorted(strides, key=lambda axis: -strides[axis])))
    order = [moved.get(axis, axis) for axis in range(len(shape))]
    stored = [shape[axis] for axis in order]
    reshapes, transposes = stored != list(x.shape), order != sorted(order)
    if reshapes + transposes >= len(run):
        return False
    with graph.replace(run[-1]) as new:
        x = new.op("Reshape", x, np.array(stored, np.int64)) if reshapes else x
        new.result(new.op("Transpose", x, perm=np.argsort(order).tolist()) if transposes else x)
    return True


def _strides_after(run: list[gs.Node]) -> dict[int, int] | None:
    """Return how each long axis of the result steps through the first input, if it does evenly."""
    steps: list[_Step] = [(elements(run[0].inputs[0]), 1)]
    for node in (node for node in run if node.op == "Transpose"):
        if (axes := _by_axis(steps, node.inputs[0].shape)) is None:
            return None
        steps = [
            step for axis in node.attrs.get("perm", range(len(axes))[::-1]) for step in axes[axis]
        ]
    axes = _by_axis(steps, run[-1].outputs[0].shape)
    if axes is None or any(len(own) > 1 for own in axes):
        return None
    return {axis: own[0][1] for axis, own in enumerate(axes) if own}


def _by_axis(steps: Sequence[_Step], shape: Sequence[int]) -> list[list[_Step]] | None:
    """Join the steps that follow on from each other, and share them out among these axes."""
    left: list[_Step] = []  # the outermost last
    for count, stride in reversed(steps):
        joins = left and stride == left[-1][0] * left[-1][1]
        left.append((count * left[-1][0], left.pop()[1]) if joins else (count, stride))
    axes: list[list[_Step]] = []
    for size in shape:
        axes.append([])
        while size > 1:
            count, stride = left.pop()
            if max(count, size) % (taken := min(count, size)):
                return None
            left += [(count // taken, stride)] * (count > taken)
            axes[-1].append((taken, stride * count // taken))
            size //= taken
    return axes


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
