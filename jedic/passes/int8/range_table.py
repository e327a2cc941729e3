"""A network's table of INT8 ranges, to and from TensorRT's calibration caches.

Caches that we write also hold entries that name no tensor, and that TensorRT so ignores: marks of
the model's weights, the layers that were kept in FP16, and the channels' factors.
"""

from __future__ import annotations

import hashlib
import math
import os
import re
from numbers import Real
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.errors import InputError, listed
from jedic.ir import Graph
from jedic.ir.affine import as_affine
from jedic.ir.nodes import constant, is_float, is_op, reads, writes
from jedic.models.calibration_cache import (
    factor_entries,
    is_cache,
    read_cache,
    read_factors,
    write_cache,
)
from jedic.models.darknet.tkdnn_layers import rename_ranges
from jedic.passes.int8.channels import gated_product
from jedic.passes.int8.scheme import MOVES_VALUES, is_weighted, output_heads
from jedic.targets import Version

_MARK = "jedic-model-"
_FP16_LAYER = "jedic-fp16-layer"
_SIZE = "jedic-size-"
_SAME_SIZE = 1e-3  # another machine may round a fused batch norm otherwise
SIGMOID_RANGE = 6.0  # beyond it, a sigmoid is within half a step of 0 or 1


class RangeTable(NamedTuple):
    ranges: Mapping[str, float]
    fp16_layers: Sequence[int] = ()
    origin: str = ""  # in words
    mark: str | None = None
    sizes: Mapping[str, float] = {}
    factors: Mapping[str, Array] = {}


def read_table(calibration: Any, graph: Graph) -> RangeTable | None:
    """Return the table if `calibration` is a cache or a dict of ranges, and None for samples."""
    if isinstance(calibration, Mapping):
        numbers = calibration and all(isinstance(v, Real) for v in calibration.values())
        return _given_table(calibration) if numbers else None
    if not isinstance(calibration, (str, os.PathLike)) or not is_cache(path := Path(calibration)):
        return None
    entries = read_cache(path)
    ranges = {name: value for name, value in entries.items() if not name.startswith("jedic-")}
    layers = (re.fullmatch(_FP16_LAYER + "([0-9]{1,9})", name) for name in entries)
    return RangeTable(
        rename_ranges(graph, ranges, path),
        [int(match[1]) for match in layers if match],
        f"the calibration cache {path.name}",
        next((name for name in entries if name.startswith(_MARK)), None),
        {name: value for name, value in entries.items() if name.startswith(_SIZE)},
        read_factors(entries),
    )


def _given_table(ranges: Mapping[str, float]) -> RangeTable:
    for name, value in ranges.items():
        if not 0 <= value < math.inf:
            raise InputError(
                f"the range of {name!r} cannot be {value}.",
                "Give each tensor's largest magnitude, as a finite number.",
            )
    return RangeTable(
        {name: float(value) for name, value in ranges.items()}, origin="the given table"
    )


def write_table(path: Path, table: RangeTable, tensorrt: Version | None) -> None:
    notes = [table.mark, *(f"{_FP16_LAYER}{layer}" for layer in table.fp16_layers)]
    factors = factor_entries(table.factors)
    entries = {**table.ranges, **dict.fromkeys(filter(None, notes), 1.0), **table.sizes, **factors}
    write_cache(path, entries, tensorrt)


def model_mark(graph: Graph) -> str:
    """Return a name for a simplified model's weights. It does not depend on the input size."""
    digest = hashlib.sha256()
    for weights in (node.inputs[1].values for node in graph.find(where=is_weighted)):
        # Signs survive a batch norm being fused or not, up to a flip of the whole channel.
        first = np.sign(weights[0].ravel()[:64])
        digest.update(repr(weights.shape).encode() + (first == first[0]).tobytes())
    return _MARK + digest.hexdigest()[:16]


def weight_sizes(graph: Graph) -> dict[str, float]:
    """Return a number for each learned constant, which nearly any change to it changes.

    Unlike a hash, it can be compared within rounding.
    """
    sizes = {}
    heads = output_heads(graph)  # whose decoding may depend on the input size
    for node in graph.find(where=lambda node: is_weighted(node) or node.name not in heads):
        for index, tensor in enumerate(node.inputs):
            values = constant(node, index)
            if values is None or not is_float(tensor) or not values.size or node.op == "Resize":
                continue
            if is_weighted(node) or values.size == max(values.shape, default=1):
                flat = values.ravel()[:: values.size // 4096 + 1].astype(float)
                mixed = np.abs(flat + np.abs(flat).mean() * np.cos(np.arange(flat.size))).mean()
                if np.isfinite(mixed) and mixed < 1e30:
                    sizes[f"{_SIZE}{index}-{node.op}-{node.outputs[0].name}"] = float(mixed)
    return sizes


def changed_weights(
    first: Mapping[str, float], second: Mapping[str, float], tolerance: float = _SAME_SIZE
) -> set[str]:
    """Return the outputs of the nodes whose `weight_sizes` differ."""
    return {
        key[len(_SIZE) :].split("-", 2)[-1]
        for key in first.keys() & second.keys()
        if not math.isclose(first[key], second[key], rel_tol=tolerance, abs_tol=tolerance / 1e3)
    }


def check_table_fits(table: RangeTable, graph: Graph) -> None:
    """Refuse another model's table, given the graph as simplified but not yet rewritten."""
    needed = list({node.inputs[0].name: None for node in graph.find(where=is_weighted)})
    missing = [name for name in needed if name not in table.ranges]
    is_changed = table.sizes and changed_weights(table.sizes, weight_sizes(graph))
    if is_changed or table.mark not in (None, model_mark(graph)):
        reason = "it was made for other weights"
    elif table.mark is None and missing and len(needed) - len(missing) <= max(len(needed) / 2, 1):
        reason = (
            f"it has no scale for {len(missing)} of the {len(needed)} tensors that need one "
            f"({listed(missing, 3)})"
        )
    else:
        return
    raise InputError(
        f"{table.origin} belongs to another model: {reason}.",
        "Give the cache of this model, or calibrate from images.",
    )


def with_derived_ranges(graph: Graph, given: Mapping[str, float]) -> dict[str, float]:
    """Add the ranges that follow from given ones. A tensor that has none is never guessed."""
    ranges = dict(given)
    for node in reversed(graph.nodes):
        for tensor in reads(node):
            if tensor.name not in ranges and (needed := _needed(graph, node, tensor, ranges)):
                ranges[tensor.name] = needed
    for node in graph.nodes:
        if any(t.name not in ranges for t in writes(node)) and (bound := _bound(node, ranges)):
            for tensor in writes(node):
                ranges.setdefault(tensor.name, bound)
    return ranges


def _needed(graph: Graph, node: gs.Node, x: gs.Tensor, ranges: Mapping[str, float]) -> float | None:
    """Return how much of an input a node needs: what its result cannot hold need not be held."""
    result = ranges.get(node.outputs[0].name)
    if result is None:
        return None
    gate = next((reader for reader in x.outputs if is_op(reader, "Sigmoid")), None)
    if gate is not None and gated_product(gate) is node and len(x.outputs) == 2:
        return max(result, SIGMOID_RANGE)
    passes_on = is_op(node, "Clip", "Concat", "MaxPool", "Relu", "Resize")
    return result if passes_on and graph.sole_reader(x) is node else None


def _bound(node: gs.Node, ranges: Mapping[str, float]) -> float | None:
    if is_op(node, "Sigmoid", "Softmax", "Tanh"):
        return 1.0
    if not reads(node) or any(tensor.name not in ranges for tensor in reads(node)):
        return None
    largest = max(ranges[tensor.name] for tensor in reads(node))
    if is_op(node, "Abs", "AveragePool", "Clip", "LeakyRelu", "Max", "Relu", *MOVES_VALUES):
        return largest
    if (affine := as_affine(node)) is not None:
        return float(np.max(np.abs(affine.scale) * largest + np.abs(affine.shift)))
    if is_op(node, "Add", "Mul", "Sub"):
        sizes = [
            np.abs(t.values).max() if isinstance(t, gs.Constant) else ranges[t.name]
            for t in node.inputs
        ]
        return float(np.prod(sizes) if node.op == "Mul" else np.sum(sizes))
    weights = constant(node, 1) if is_op(node, "Conv") and len(node.inputs) == 2 else None
    # Only for convolutions that select or average: for learned ones this bound is far too loose.
    if (
        weights is not None
        and np.abs(weights).sum(axis=tuple(range(1, weights.ndim))).max() < 1.001
    ):
        return largest
    return None
