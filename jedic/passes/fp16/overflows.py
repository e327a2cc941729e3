"""Find the nodes whose values FP16 cannot hold."""

from __future__ import annotations

from contextlib import suppress
from typing import Iterable, Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.bundle.report import PrecisionFallback
from jedic.errors import JedicError
from jedic.ir import Graph
from jedic.ir.nodes import PRECISION, elements, is_float, is_op, layer_of, reads, writes
from jedic.ir.observing import Observer
from jedic.ir.work import macs
from jedic.runtime.frames import ImageShape

FP16_MAX = float(np.finfo(np.float16).max)
_LARGEST_WHOLE_NUMBER = 2048
_HEADROOM = 2  # a few frames do not show the largest value that will ever come
_STANDS_FOR_INFINITY = 1e9  # masks and open bounds, which may saturate


def keep_in_fp32(
    graph: Graph, nodes: Sequence[gs.Node], largest: Mapping[str, float]
) -> list[PrecisionFallback]:
    """Tag those of `nodes` that FP16 would spoil, by weights and tensors' `largest` values."""
    found = find_overflows(nodes, largest)
    widened = []
    if found:
        _, name, size = max(found, key=lambda entry: entry[2])
        reason = f"would overflow FP16 ({name} reaches {size:.3g}; FP16 ends at {FP16_MAX:g})"
        widened.append(_widen([node for node, _, _ in found], reason))
    narrow = {id(node) for node in nodes}
    if counting := [node for node in find_index_arithmetic(graph.nodes) if id(node) in narrow]:
        reason = "they hold indices as floats, and FP16 has whole numbers only up to 2048"
        widened.append(_widen(counting, reason))
    return widened


def _widen(nodes: Sequence[gs.Node], reason: str) -> PrecisionFallback:
    for node in nodes:
        node.attrs[PRECISION] = "fp32"
    return PrecisionFallback(
        layers=sorted({layer_of(node) or 0 for node in nodes}), to="fp32", reason=reason
    )


def largest_values(
    graph: Graph, frames: Iterable[Mapping[str, Array]], plugins: Sequence[str]
) -> dict[str, float]:
    """Return each float tensor's largest magnitude, or none if a custom operator cannot run."""
    touched = (tensor for node in graph.nodes for tensor in (*reads(node), *writes(node)))
    largest: dict[str, float] = {}
    with suppress(JedicError):
        observer = Observer(
            graph, {t.name for t in touched if is_float(t) and t.dtype == np.float32}, plugins
        )
        for name, values in (each for frame in frames for each in observer.run(frame)):
            largest[name] = max(largest.get(name, 0), largest_magnitude(values))
    return largest


def with_pixel_values(frame: Mapping[str, Array]) -> list[dict[str, Array]]:
    """Return the frame with its images from 0 to 255 instead of to 1, if it has any."""
    floats = {name: values for name, values in frame.items() if values.dtype.kind == "f"}
    images = {name: 255 * values for name, values in floats.items() if ImageShape.of(values.shape)}
    return [{**frame, **images}] if images else []


def find_overflows(
    nodes: Sequence[gs.Node], largest: Mapping[str, float]
) -> list[tuple[gs.Node, str, float]]:
    """Return those of `nodes` that touch a tensor too large for FP16, with its name and size."""
    found = []
    for node in nodes:
        sizes = {t.name: largest.get(t.name, 0) * _HEADROOM for t in (*node.inputs, *node.outputs)}
        constants = (t for t in node.inputs if isinstance(t, gs.Constant) and t.dtype == np.float32)
        sizes.update({tensor.name: largest_magnitude(tensor.values) for tensor in constants})
        name = max(sizes, key=sizes.__getitem__)
        if sizes[name] > FP16_MAX:
            found.append((node, name, sizes[name] / (_HEADROOM if name in largest else 1)))
    return found


def find_index_arithmetic(nodes: Sequence[gs.Node]) -> list[gs.Node]:
    """Return the nodes that hold indices as floats. FP16 has whole numbers only up to 2048."""
    found = []
    indices: set[str] = set()
    for node in nodes:
        if is_op(node, "ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "TopK"):
            if not 0 < elements(node.inputs[0]) <= _LARGEST_WHOLE_NUMBER:
                indices.add(node.outputs[-1].name)
            continue
        # What is looked up by an index is no index itself.
        passed_on = node.inputs[:1] if node.op.startswith(("Gather", "Scatter")) else node.inputs
        if any(tensor.name in indices for tensor in passed_on) and not macs(node):
            indices.update(tensor.name for tensor in writes(node) if tensor.dtype != np.bool_)
            if any(tensor.dtype == np.float32 for tensor in (*node.inputs, *node.outputs)):
                found.append(node)
    return found


def largest_magnitude(values: Array) -> float:
    """Return the largest magnitude, without those that stand for infinity."""
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    if not (low > -_STANDS_FOR_INFINITY and high < np.finfo(np.float32).max):
        values = values[(values > -_STANDS_FOR_INFINITY) & (values < np.finfo(np.float32).max)]
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
    return max(-low, high)
