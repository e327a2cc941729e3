"""Change the batch size of a model that was exported for a fixed one."""

from __future__ import annotations

import math
from typing import Callable, Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array, partwise_error, relative_error
from jedic.errors import InputError, JedicError
from jedic.ir import Graph
from jedic.ir.evaluate import exactness, open_session
from jedic.ir.names import all_tensors
from jedic.ir.nodes import describe, is_op, is_static, layer_of, operand, writes
from jedic.ir.probes import fragile_tensors
from jedic.ir.seeded_inputs import sample_inputs
from jedic.ir.shapes import ShapeInference
from jedic.limits import OverLimit

_ALONG_AN_AXIS = {  # and their default
    "ArgMax": 0, "ArgMin": 0, "Hardmax": -1, "LogSoftmax": -1, "LpNormalization": -1,
    "Softmax": -1, "TopK": -1,
}  # fmt: skip
_BROADCASTING = ("Add", "Div", "Max", "Min", "Mul", "Pow", "Sub", "Sum", "Where")
_AFTER_ROUNDING = 0.02  # quantized models round differently at another batch size


def rebatch(graph: Graph, old: int, new: int) -> None:
    """Follow the batch axis through the graph, and resize the constants that hold its length.

    That is a guess where a Reshape merges axes, so the result is run against the original.
    """
    original = graph.copy()
    before = {t.name: list(t.shape) for t in all_tensors(graph.gs) if is_static(t)}
    for tensor in graph.inputs:
        if len(tensor.shape) > 1 and tensor.shape[0] == old:
            tensor.shape = [new, *tensor.shape[1:]]
    shapes = ShapeInference(graph.opsets)
    try:
        for node in graph.nodes:
            _adapt(graph, node, before, old, new)
            for tensor in writes(node):
                tensor.shape = None
            shapes.visit(node)
        graph.refresh()
    except OverLimit:
        raise
    except InputError as error:
        raise _tied_to_batch(graph, old, error.message) from None
    _check_frames_stay_apart(original, graph, old, new)


def _adapt(
    graph: Graph, node: gs.Node, before: Mapping[str, list[int]], old: int, new: int
) -> None:
    axes = {
        index: axis
        for index, tensor in enumerate(node.inputs)
        if is_static(tensor)
        for axis, (was, now) in enumerate(zip(before.get(tensor.name, ()), tensor.shape))
        if was != now
    }
    if 0 in axes and _acts_along(node, axes[0], graph.opsets[""]):
        raise InputError(f"{describe(node)} would mix the frames.")
    if not axes or node.outputs[0].name not in before:
        return
    result = list(before[node.outputs[0].name])
    if is_op(node, "Reshape") and 0 in axes and result:
        outer = math.prod(before[node.inputs[0].name][: axes[0]])
        starts = (axis for axis in range(len(result)) if math.prod(result[:axis]) >= outer)
        axis = next(starts, len(result) - 1)
        result[axis] = result[axis] * new // old
        graph.set_input(node, 1, np.array(result, np.int64))
    elif is_op(node, "Resize") and operand(node, 3) is not None and "axes" not in node.attrs:
        graph.set_input(node, 3, np.array([node.inputs[0].shape[0], *result[1:]], np.int64))
    elif is_op(node, "Concat", "Gemm", *_BROADCASTING):
        index, axis = next(iter(axes.items()))
        axis = 0 if node.op == "Gemm" else axis + len(result) - len(node.inputs[index].shape)
        if node.op != "Concat" or axis != node.attrs["axis"] % len(result):
            for other in [2] if node.op == "Gemm" else range(len(node.inputs)):
                if other not in axes:
                    _repeat_operand(graph, node, other, axis - len(result), result[axis], old, new)


def _acts_along(node: gs.Node, axis: int, opset: int) -> bool:
    """Tell whether a node combines the values along this axis of its first input."""
    rank = len(node.inputs[0].shape)
    if is_op(node, "Hardmax", "LogSoftmax", "Softmax") and opset < 13:
        return bool(axis >= node.attrs.get("axis", 1) % rank)
    return is_op(node, *_ALONG_AN_AXIS) and (
        axis == node.attrs.get("axis", _ALONG_AN_AXIS[node.op]) % rank
    )


def _repeat_operand(
    graph: Graph, node: gs.Node, index: int, axis: int, rows: int, old: int, new: int
) -> None:
    """An operand with a value for each row needs the first frame's again for every frame.

    `axis` counts from the end, as broadcasting does.
    """
    tensor = operand(node, index)
    if tensor is None or not is_static(tensor) or len(tensor.shape) < -axis or rows % old:
        return
    if tensor.shape[axis] == rows and (rows > 1 or node.op == "Concat"):
        again = np.arange(rows // old * new) % (rows // old)
        with graph.append() as added:
            repeated = added.op("Gather", tensor, again, axis=len(tensor.shape) + axis)
            graph.set_input(node, index, repeated)


def in_batches(inputs: Mapping[str, Array], old: int, new: int) -> list[dict[str, Array]]:
    """Divide a batch of `new` frames into ones of `old`. The first frames fill up the last."""
    batched = {name for name, array in inputs.items() if array.ndim > 1 and len(array) == new}
    return [
        {
            name: array[np.arange(start, start + old) % new] if name in batched else array
            for name, array in inputs.items()
        }
        for start in range(0, new, old)
    ]


def run_in_batches(
    run: Callable[[Mapping[str, Array]], Mapping[str, Array]],
    inputs: Mapping[str, Array],
    outputs: Sequence[gs.Tensor],
    old: int,
    new: int,
) -> dict[str, Array]:
    """Return what the static `outputs` should be, from a model that takes `old` frames at once."""
    results = [run(batch) for batch in in_batches(inputs, old, new)]
    joined = {}
    for tensor in filter(is_static, outputs):
        parts = [result[tensor.name] for result in results]
        if any(layer_of(node) is None for node in tensor.inputs):
            joined[tensor.name] = parts[0]  # a constant, such as the anchors
        else:
            rows = np.concatenate([np.atleast_1d(part) for part in parts])
            joined[tensor.name] = rows[: max(len(rows) // len(parts) * new // old, 1)]
    return joined


def _check_frames_stay_apart(original: Graph, graph: Graph, old: int, new: int) -> None:
    """Each frame must give what it gives in the original."""
    batch = sample_inputs(graph.inputs)
    try:
        session = open_session(original.nodes, original.inputs, original.outputs, original.opsets)
        expected = run_in_batches(session.run, batch, graph.outputs, old, new)
    except JedicError:
        return  # it has a custom operator, so only its shapes can be checked
    try:
        found = graph.run(batch)
    except JedicError as error:
        raise _tied_to_batch(graph, old, error.message) from None
    fragile, (tolerance, noise) = fragile_tensors(graph), exactness(graph.nodes)
    for name, value in expected.items():
        if name in fragile:
            differs = relative_error(found[name], value) > _AFTER_ROUNDING
        else:
            differs = partwise_error(found[name], value, noise) > tolerance
        if differs:
            raise _tied_to_batch(graph, old, f"output {name!r} would mix the frames.")


def _tied_to_batch(graph: Graph, old: int, reason: str) -> InputError:
    return InputError(
        f"{graph.name} works only with a batch of {old}: {reason}",
        "Export it again with a dynamic batch axis, or with the batch size that you need.",
    )
