"""Count what each node costs a kind of device, once neighbours are fused. No rate enters here."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from typing import Collection, Iterable, NamedTuple, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.ir import Graph
from jedic.ir.layers import ELEMENTWISE
from jedic.ir.nodes import PRECISION, elements, is_op, is_static, layer_of, reads, writes
from jedic.ir.work import macs
from jedic.passes.int8.scheme import RANGES, output_heads

_BYTES = {"fp32": 4, "fp16": 2, "int8": 1}
_VIEWS = frozenset({
    "Dropout", "Expand", "Flatten", "Identity", "Reshape", "Shape", "Squeeze", "Unsqueeze",
})  # fmt: skip
# How many elements each of these reads, at most, for one that it writes.
_SELECTIONS = {"Gather": 1, "GatherElements": 1, "GatherND": 1, "Resize": 4, "Slice": 1}
# What a convolution or matrix product applies to its result as it writes it.
_LINEAR = frozenset({"Add", "BatchNormalization"})
_RECTIFIERS = frozenset({"Clip", "Relu"})
# TensorRT has no INT8 kernels for these.
_FLOAT_ONLY = frozenset({"LayerNormalization", "ReduceMax", "ReduceMean", "Softmax", "TopK"})
# The input and output channels that the multipliers take at once. Fewer leave some idle.
_BLOCKS = {
    ("gpu", "fp32"): (16, 64),
    ("gpu", "fp16"): (32, 64),
    ("gpu", "int8"): (32, 64),
    ("dla", "fp16"): (64, 16),
    ("dla", "int8"): (64, 32),
}
_IMAGE_CHANNELS = 4  # up to here, a row of the kernel is read as further channels
_TOP_K_PASSES = 4  # of a radix selection, each a kernel


class Operation(NamedTuple):
    """A node, as far as its cost depends on it. Tensors go by name, so stages can be joined."""

    op: str
    layer: int
    precision: str
    reads: dict[str, int]  # elements, by tensor
    writes: dict[str, int]
    weights: int
    macs: int
    channels: tuple[int, int] | None  # into and out of one group of a convolution
    depthwise: bool


class Work(NamedTuple):
    """Each array has an entry for each step."""

    layers: Array
    precisions: Array
    macs: Array  # with the idle multipliers counted
    depthwise_macs: Array  # not among `macs`
    traffic: Array  # bytes
    weights: Array  # the bytes of that traffic which no cache keeps from one frame to the next
    kernels: Array


def float_layers(graph: Graph) -> set[int]:
    """Return the layers that INT8 will leave in FP16, where their nodes do not say so yet."""
    heads = set() if RANGES in graph.metadata else output_heads(graph)
    return {layer_of(node) or 0 for node in graph.nodes if node.name in heads}


def steps_of(nodes: Iterable[gs.Node], precision: str, in_fp16: Collection[int]) -> list[Operation]:
    steps = []
    for node in nodes:
        if (layer := layer_of(node)) is None:
            continue
        usual = "fp16" if precision == "int8" and layer in in_fp16 else precision
        constants = (tensor for tensor in node.inputs if isinstance(tensor, gs.Constant))
        steps.append(
            Operation(
                node.op,
                layer,
                node.attrs.get(PRECISION, usual),
                {tensor.name: elements(tensor) for tensor in reads(node)},
                {tensor.name: elements(tensor) for tensor in writes(node)},
                sum(math.prod(tensor.shape) for tensor in constants),
                macs(node),
                _channels(node),
                _is_depthwise(node),
            )
        )
    return steps


def _channels(node: gs.Node) -> tuple[int, int] | None:
    if not is_op(node, "Conv") or not is_static(node.inputs[1]):
        return None
    filters, depth, *_, width = node.inputs[1].shape
    groups = node.attrs.get("group", 1)
    return depth * (width if groups == 1 and depth <= _IMAGE_CHANNELS else 1), filters // groups


def _is_depthwise(node: gs.Node) -> bool:
    channels = _channels(node)
    return channels is not None and channels[0] == 1 and node.attrs.get("group", 1) > 1


def count_work(steps: Sequence[Operation], kind: str) -> Work:
    """Count as if one kind of device ran all steps. A fusion that a cut breaks is a hand-over."""
    fusion = {"gpu": _GpuFusion, "dla": _DlaFusion, "cpu": _CpuFusion}[kind](steps)
    precisions = [_precision(step, kind) for step in steps]
    rows = []
    for step, precision in zip(steps, precisions):
        moved, kernels = fusion.add(step)
        weights = step.weights if step.macs else 0
        dense = 0 if step.depthwise else _padded_macs(step, kind, precision)
        sizes = ((moved + weights) * _BYTES[precision], weights * _BYTES[precision])
        rows.append((dense, step.macs * step.depthwise, *sizes, kernels))
    layers = np.array([step.layer for step in steps], int)
    return Work(layers, np.array(precisions, str), *np.array(rows, float).reshape(-1, 5).T)


def _precision(step: Operation, kind: str) -> str:
    if kind == "cpu":
        return "fp32"
    is_float = step.op in _FLOAT_ONLY or (step.op == "MatMul" and len(step.reads) > 1)
    return "fp16" if kind == "gpu" and step.precision == "int8" and is_float else step.precision


def _padded_macs(step: Operation, kind: str, precision: str) -> float:
    count = float(step.macs)
    for channels, block in zip(step.channels or (), _BLOCKS.get((kind, precision), ())):
        count *= math.ceil(channels / block) * block / max(channels, 1)
    return count


class _Fusion:
    """Takes steps in running order, and joins each to the kernel before it where it can."""

    def __init__(self, steps: Sequence[Operation]) -> None:
        self._readers = Counter(name for step in steps for name in step.reads)
        self._open: set[str] = set()  # results to which their kernel can still apply something
        self._placed: set[str] = set()  # in the result of a Concat

    def add(self, step: Operation) -> tuple[int, int]:
        """Return the activations that the step adds to the memory traffic, and its new kernels."""
        read, written = sum(step.reads.values()), sum(step.writes.values())
        if step.op in _VIEWS:
            return 0, 0
        if step.op in _SELECTIONS:
            return min(read + step.weights, _SELECTIONS[step.op] * written) + written, 1
        if step.op == "Concat":
            return self._concat(step)
        if step.macs:
            self._open.update(step.writes)
        elif step.op in ELEMENTWISE and (held := self._join(step)) is not None:
            return sum(count for name, count in step.reads.items() if name not in held), 0
        return read + written, 1

    def _concat(self, step: Operation) -> tuple[int, int]:
        """Each part is written straight into its place, unless it already has one."""
        copies = [count for name, count in step.reads.items() if name in self._placed]
        self._placed.update(step.reads, step.writes)
        return 2 * sum(copies), len(copies)

    def _join(self, step: Operation) -> Collection[str] | None:
        """Return the tensors that the kernel which takes this step in has at hand, if one does."""
        result = self._open_result(step)
        if result and step.op in _LINEAR:
            self._open.update(step.writes)
        return result if step.op in _LINEAR | _RECTIFIERS else None

    def _open_result(self, step: Operation) -> list[str] | None:
        alone = (name for name in step.reads if self._readers[name] == 1)
        return [name for name in alone if name in self._open][:1] or None


class _CpuFusion(_Fusion):
    def _concat(self, step: Operation) -> tuple[int, int]:
        return 2 * sum(step.writes.values()), 1

    def _join(self, step: Operation) -> Collection[str] | None:
        return self._open_result(step) if step.op == "LeakyRelu" else super()._join(step)


class _DlaFusion(_Fusion):
    """Only a ReLU joins the layer before it, as in the INT8 simulation."""

    def _join(self, step: Operation) -> Collection[str] | None:
        if step.op in _LINEAR:
            self._open.update(step.writes)
        return self._open_result(step) if step.op in _RECTIFIERS else None


class _GpuFusion(_Fusion):
    """TensorRT generates a kernel for each chain of pointwise operators, and for attention."""

    def __init__(self, steps: Sequence[Operation]) -> None:
        super().__init__(steps)
        self._chains: dict[str, tuple[int, set[str]]] = {}  # a pointwise kernel's layer and tensors
        self._scores = _attention_scores(steps)

    def add(self, step: Operation) -> tuple[int, int]:
        if not self._scores.isdisjoint([*step.reads, *step.writes]):
            tensors = {**step.reads, **step.writes}
            moved = sum(count for name, count in tensors.items() if name not in self._scores)
            return moved, int(self._scores.isdisjoint(step.reads))
        if step.op == "TopK":
            return _TOP_K_PASSES * sum(step.reads.values()), _TOP_K_PASSES
        return super().add(step)

    def _join(self, step: Operation) -> Collection[str] | None:
        if (result := super()._join(step)) is not None:
            return result
        alone = [name for name in step.reads if self._readers[name] == 1]
        chains = ((name, *self._chains[name]) for name in step.reads if name in self._chains)
        held = next((held for name, at, held in chains if at == step.layer or name in alone), None)
        at_hand = None if held is None else held.intersection(step.reads)
        held = set() if held is None else held
        held.update(step.reads, step.writes)
        self._chains.update(dict.fromkeys(step.writes, (step.layer, held)))
        return at_hand


def _attention_scores(steps: Sequence[Operation]) -> set[str]:
    """Return the tensors between the two products of an attention, which never reach memory.

    They run from a MatMul through a Softmax, with any scaling or mask, to another MatMul.
    """
    readers: dict[str, list[Operation]] = defaultdict(list)
    for step in steps:
        for name in step.reads:
            readers[name].append(step)
    found: set[str] = set()
    for first in steps:
        if first.op != "MatMul" or len(first.reads) < 2 or first.precision == "fp32":
            continue
        path = [first]
        while len(following := [r for name in path[-1].writes for r in readers[name]]) == 1:
            path += following
            if path[-1].op not in _VIEWS | ELEMENTWISE | {"Softmax", "Transpose"}:
                break
        if path[-1].op == "MatMul" and any(step.op == "Softmax" for step in path):
            found.update(name for step in path[:-1] for name in step.writes)
    return found
