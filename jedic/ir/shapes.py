"""Work out each tensor's type and shape, one node at a time.

ONNX's own inference stops at a shape that is computed (Shape, Gather, Concat, Reshape) and at
operators outside the standard. Going node by node lets us carry small values along, and ask
ONNX Runtime where ONNX has no answer. A dimension that depends on the data stays None.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, Hashable, Iterable, Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from jedic import limits
from jedic.arrays import Array
from jedic.errors import InputError, JedicError, first_line
from jedic.ir.constants import compute, is_constant
from jedic.ir.evaluate import evaluate_node
from jedic.ir.nodes import (
    OWN_OPSET,
    attributes,
    bodies,
    describe,
    elements,
    is_float,
    is_op,
    is_standard,
    is_static,
    producer,
    reads,
    shape_text,
    writes,
)
from jedic.ir.to_onnx import Opsets, export_node, export_type
from jedic.ir.windows import window_of

_SMALL = 1024  # elements; anything that could be a shape, scale or list of axes
_SIZED_BY_DATA = ("Compress", "If", "NonMaxSuppression", "NonZero", "Range", "Unique")
# Weights and scales cannot affect a shape, and would spoil the reuse of answers.
_WEIGHTED = (
    "BatchNormalization", "Conv", "ConvTranspose", "DequantizeLinear", "Gemm", "QuantizeLinear",
)  # fmt: skip
# Networks repeat their blocks, and every pass asks again.
_answers: dict[Hashable, list[tuple[Any, Any, str] | None]] = {}


class ShapeInference:
    """Annotates nodes given in order. Where nothing can be inferred, declared shapes stay."""

    def __init__(self, opsets: Opsets) -> None:
        self._opsets = opsets
        self._values: dict[str, Array] = {}

    def visit_all(self, nodes: Iterable[gs.Node]) -> None:
        for node in nodes:
            self.visit(node)

    def visit(self, node: gs.Node) -> None:
        if is_op(node, "If"):
            self._visit_if(node)
        elif all(tensor.dtype is not None for tensor in reads(node)):
            self._ask_onnx(node)
            _drop_windows_in_padding(node)
            unsure = _onnx_may_miscount(node) or not all(map(is_static, writes(node)))
            if unsure and self._has_fixed_sizes(node):
                self._ask_runtime(node)
        _check_size(node)
        if is_constant(node, self._values) and self._is_cheap(node):
            for tensor, value in zip(writes(node), compute(node, self._opsets, self._values) or ()):
                self._values[tensor.name] = value
                tensor.dtype, tensor.shape = value.dtype, list(value.shape)

    def value(self, tensor: gs.Tensor) -> Array | None:
        """Return a tensor's value if it is small and fixed."""
        if isinstance(tensor, gs.Constant):
            return tensor.values if tensor.values.size <= _SMALL else None
        return self._values.get(tensor.name)

    def _is_cheap(self, node: gs.Node) -> bool:
        return all(elements(tensor) <= _SMALL for tensor in writes(node))

    def _visit_if(self, node: gs.Node) -> None:
        branches = [node.attrs["else_branch"], node.attrs["then_branch"]]
        if (condition := self.value(node.inputs[0])) is not None:
            branches = [branches[bool(condition.item())]]
        for branch in branches:
            self.visit_all(branch.nodes)
        for tensor, *results in zip(node.outputs, *(branch.outputs for branch in branches)):
            first, last = results[0], results[-1]
            tensor.dtype, tensor.type, tensor.shape = first.dtype, first.type, None
            if None not in (first.shape, last.shape) and len(first.shape) == len(last.shape):
                tensor.shape = [a if a == b else None for a, b in zip(first.shape, last.shape)]
            if len(results) == 1 and first.name in self._values:
                self._values[tensor.name] = self._values[first.name]

    def _ask_onnx(self, node: gs.Node) -> None:
        domain = "" if is_standard(node) else node.domain
        version = max(self._opsets.get(domain, 1), node.attrs.get(OWN_OPSET, 0))
        if (schema := find_schema(node.op, version, domain)) is None or schema.deprecated:
            return  # ONNX refuses what it has deprecated, such as opset 18's GroupNormalization
        weighted = is_op(node, *_WEIGHTED)
        values = [None if weighted else self.value(tensor) for tensor in node.inputs]
        question = (
            (node.op, domain, version, repr(attributes(node)), len(node.outputs)),
            tuple((t.dtype, repr(t.shape), getattr(t, "type", "")) for t in node.inputs),
            tuple(None if value is None else value.tobytes() for value in values),
        )
        reusable = not any(isinstance(v, (gs.Graph, gs.Constant)) for v in node.attrs.values())
        answer = _answers.get(question) if reusable else None
        if answer is None:
            answer = self._infer(schema, node, values)
            if len(_answers) > 10_000:
                _answers.clear()
            _answers[question] = answer
        for tensor, found in zip(node.outputs, answer):
            if found is not None and tensor.name:
                tensor.dtype, shape, tensor.type = found
                if shape is not None:
                    tensor.shape = list(shape)

    def _infer(
        self, schema: onnx.defs.OpSchema, node: gs.Node, values: Sequence[Array | None]
    ) -> list[tuple[Any, Any, str] | None]:
        proto = export_node(node)
        for index, name in enumerate(proto.output):
            proto.output[index] = name or f"unused output {index}"
        types = {t.name: export_type(t) for t in (*node.inputs, *reads(node)) if t.name}
        data = {
            tensor.name: onnx.numpy_helper.from_array(value, tensor.name)
            for tensor, value in zip(node.inputs, values)
            if value is not None
        }
        imports = [onnx.helper.make_opsetid(*item) for item in self._opsets.items()]
        try:
            found = onnx.shape_inference.infer_node_outputs(
                schema, proto, types, data, opset_imports=imports
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            if bodies(node):
                return []  # bodies often declare stale shapes; ONNX Runtime is asked next
            raise _misfit(node, first_line(error)) from None
        return [_import_type(found[name]) if name in found else None for name in proto.output]

    def _has_fixed_sizes(self, node: gs.Node) -> bool:
        """Tell whether any one run of the node shows the sizes that every run gives."""
        unknown = [tensor for tensor in reads(node) if tensor.name not in self._values]
        if not all(map(is_static, unknown)) or is_op(node, *_SIZED_BY_DATA, "Resize"):
            return False
        if is_op(node, "Loop"):
            carried = len(node.inputs) - 2
            return len(node.outputs) == carried or self._has_fixed_trips(node)
        return not is_standard(node) or all(map(is_float, unknown))

    def _has_fixed_trips(self, loop: gs.Node) -> bool:
        body = loop.attrs["body"]
        keep_going = body.outputs[0]
        while is_op(producer(keep_going), "Identity"):
            keep_going = keep_going.i()
        fixed = all(not t.name or self.value(t) is not None for t in loop.inputs[:2])
        return fixed and (keep_going is body.inputs[1] or isinstance(keep_going, gs.Constant))

    def _ask_runtime(self, node: gs.Node) -> None:
        feed = {
            t.name: self._values[t.name] if t.name in self._values else np.ones(t.shape, t.dtype)
            for t in reads(node)
        }
        try:
            results = evaluate_node(node, self._opsets, feed)
        except JedicError:
            return  # a custom operator: only its declared shapes are known
        for tensor, result in zip(writes(node), results):
            if isinstance(result, np.ndarray):
                tensor.dtype, tensor.shape = result.dtype, list(result.shape)
        if is_op(node, "Loop") and not self._has_fixed_trips(node):
            # A carried value that changes size may do so once more with each trip.
            for start, end in zip(node.inputs[2:], node.outputs):
                if end.shape is not None and list(start.shape) != end.shape:
                    end.shape = [None] * len(end.shape)


@lru_cache(maxsize=None)
def find_schema(op: str, version: int, domain: str = "") -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op, version, domain)
    except onnx.defs.SchemaError:
        return None


def _onnx_may_miscount(node: gs.Node) -> bool:
    """ONNX and its runtime may differ on a window that is padded to fit, and more besides."""
    if not is_standard(node) or not node.attrs.get("auto_pad", "").startswith("SAME"):
        return False
    if node.op == "ConvTranspose":
        return any(node.attrs.get("output_padding", ()))
    return node.op.endswith("Pool") and bool(
        "dilations" in node.attrs or node.attrs.get("ceil_mode")
    )


def _drop_windows_in_padding(node: gs.Node) -> None:
    """Before opset 22, `ceil_mode` counts a window that starts in the padding. PyTorch does not."""
    if not is_op(node, "AveragePool", "MaxPool") or not node.attrs.get("ceil_mode"):
        return
    if all(map(is_static, (node.inputs[0], *writes(node)))):
        window = window_of(node)
        axes = zip(node.inputs[0].shape[2:], window.before, window.strides)
        starts = [math.ceil((size + before) / stride) for size, before, stride in axes]
        for tensor in writes(node):
            tensor.shape = [*tensor.shape[:2], *map(min, tensor.shape[2:], starts)]


def _import_type(proto: onnx.TypeProto) -> tuple[Any, Any, str] | None:
    kind = proto.WhichOneof("value")
    tensor = (proto.sequence_type.elem_type if kind == "sequence_type" else proto).tensor_type
    if kind is None or not tensor.elem_type:
        return None
    shape = [dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim]
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return dtype, shape if tensor.HasField("shape") else None, kind


def _check_size(node: gs.Node) -> None:
    """Catch what ONNX's inference lets through."""
    for tensor in writes(node):
        sizes = [size for size in tensor.shape or () if isinstance(size, int)]
        is_too_wide = is_op(node, "AveragePool", "MaxPool") and 0 in sizes[2:]
        if is_too_wide or (is_standard(node) and min(sizes, default=0) < 0):
            raise _misfit(node, f"its result would be {shape_text(tensor.shape)}")
        if math.prod(sizes) > limits.TENSOR_ELEMENTS:
            raise limits.OverLimit(
                f"{describe(node)} gives a tensor of {shape_text(tensor.shape)}, over the limit "
                f"of {limits.TENSOR_ELEMENTS:,} elements.",
                "Use a smaller input or batch.",
            )
    if is_op(node, "Reshape") and is_static(node.inputs[0]) and is_static(node.outputs[0]):
        before, after = node.inputs[0], node.outputs[0]
        if elements(before) != elements(after):
            raise _misfit(node, f"it cannot make {shape_text(after.shape)} of that")


def _misfit(node: gs.Node, reason: str) -> InputError:
    shapes = ", ".join(shape_text(tensor.shape) for tensor in node.inputs if tensor.name)
    return InputError(
        f"{describe(node)} does not fit its inputs ({shapes}): {reason.rstrip('.')}.",
        "Check the input shape against the one that the model was made for, and any edits.",
    )
