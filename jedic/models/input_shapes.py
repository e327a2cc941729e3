"""Read --input-shape, and fix a graph's inputs to it."""

from __future__ import annotations

import logging
import math
import re
import shlex
from typing import Any, Dict, Mapping, Optional, Sequence, Tuple, Union

import onnx_graphsurgeon as gs

from jedic import limits
from jedic.errors import InputError, listed, suggest
from jedic.ir import Graph
from jedic.ir.nodes import shape_text
from jedic.models.declared import infer_shapes, is_fixed
from jedic.models.rebatch import rebatch

ShapeOption = Union[str, Sequence[int], Sequence[str], Mapping[str, Any], None]
InputShapes = Dict[Optional[str], Tuple[int, ...]]  # by input; None stands for the only one

BATCH_AXES = "batch_axes"  # in a graph's metadata: those that the file names, if not the first

_log = logging.getLogger(__name__)


def parse_shapes(option: ShapeOption) -> InputShapes:
    if isinstance(option, Mapping):
        return {name: _parse_shape(shape) for name, shape in option.items()}
    if not option:
        return {}
    if not isinstance(option, str) and not isinstance(option[0], str):
        return {None: _parse_shape(option)}
    texts = [option] if isinstance(option, str) else map(str, option)
    parts = (text.rpartition(":") for text in texts)  # TensorFlow's names hold colons
    return {name or None: _parse_shape(shape) for name, _, shape in parts}


def _parse_shape(shape: str | Sequence[object]) -> tuple[int, ...]:
    sizes = re.split("[xX,\u00d7]", shape.strip("[]() ")) if isinstance(shape, str) else shape
    if not all(re.fullmatch(r"\s*0*[1-9][0-9]{0,9}\s*", str(size)) for size in sizes):
        raise InputError(
            f"{shape!r} is not a shape.", "Write positive sizes, like 1x3x416x416 or NAME:1x3x8x8."
        )
    parsed = tuple(int(str(size)) for size in sizes)
    _check_size(parsed)
    return parsed


def _check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > limits.TENSOR_ELEMENTS:
        raise InputError(
            f"an input of {shape_text(shape)} is over the limit of {limits.TENSOR_ELEMENTS:,} "
            "elements.",
            "Use a smaller input or batch.",
        )


def only_shape(shapes: InputShapes) -> tuple[int, ...] | None:
    """Return the shape for a darknet or zoo network, whose one input is called `input`."""
    _by_name(shapes, ["input"])
    return next(iter(shapes.values()), None)


def fix_inputs(graph: Graph, shapes: InputShapes, batch: int | None) -> tuple[int, int] | None:
    """Give every input a static shape, and infer the rest of the graph's from them.

    Return the old and the new batch size, if a fixed one had to be changed.
    """
    given = _by_name(shapes, [tensor.name for tensor in graph.inputs])
    symbols: dict[str, int] = {}  # such as "height", which other inputs may share
    for tensor in graph.inputs:
        named = zip(tensor.shape or (), given.get(tensor.name, ()))
        symbols.update({old: new for old, new in named if isinstance(old, str)})
    axes = {**graph.metadata.get(BATCH_AXES, {}), **_named_batch_axes(graph)}
    if axes:
        graph.metadata[BATCH_AXES] = axes
    wanted = [
        _static_shape(t, given.get(t.name), batch, axes.get(t.name, 0), symbols)
        for t in graph.inputs
    ]

    # A model exported for one batch size has that size written into its constants.
    batches = {
        (tensor.shape[0], shape[0])
        for tensor, shape in zip(graph.inputs, wanted)
        if len(shape) > 1 and tensor.shape and is_fixed(tensor.shape[0]) and tensor.name not in axes
    }
    old, new = next(iter(batches)) if len(batches) == 1 else (1, 1)
    resized = False
    for tensor, shape in zip(graph.inputs, wanted):
        if old != new and len(shape) > 1 and tensor.shape[0] == old:
            shape[0] = old
        resized |= any(is_fixed(a) and a != b for a, b in zip(tensor.shape or (), shape))
        tensor.shape = shape
    infer_shapes(graph, symbols, resized)
    if old == new:
        return None
    rebatch(graph, old, new)
    return old, new


def _named_batch_axes(graph: Graph) -> dict[str, int]:
    """Return those that are not first: named for the batch, or else as an image's first axis is."""
    edges = {tensor.name: [*(tensor.shape or ())] for tensor in (*graph.inputs, *graph.outputs)}
    symbols = {size for t in graph.inputs for size in edges[t.name] if isinstance(size, str)}
    named = {size for size in symbols if "batch" in size.lower()}
    named = named or symbols & {edges[t.name][0] for t in graph.inputs if len(edges[t.name]) == 4}
    found = {name: [size in named for size in shape] for name, shape in edges.items()}
    return {name: axes.index(True) for name, axes in found.items() if any(axes) and not axes[0]}


def _by_name(shapes: InputShapes, inputs: Sequence[str]) -> dict[str, tuple[int, ...]]:
    for name in shapes:
        if name is None and len(inputs) != 1:
            raise InputError(
                f"the model has several inputs: {listed(inputs)}.",
                "Say which one each shape is for: --input-shape NAME:1x3x416x416",
            )
        if name is not None and name not in inputs:
            raise InputError(
                f"the model has no input named {name!r}.",
                suggest(name, inputs),
                f"Its inputs are: {listed(inputs)}.",
            )
    return {name or inputs[0]: shape for name, shape in shapes.items()}


def _static_shape(
    tensor: gs.Variable,
    given: Sequence[int] | None,
    batch: int | None,
    axis: int,
    symbols: dict[str, int],
) -> list[int]:
    declared = None if tensor.shape is None else list(tensor.shape)
    if tensor.type != "tensor_type":
        raise InputError(f"input {tensor.name!r} is not a tensor.", "Export the model without it.")
    if given is not None:
        if declared is not None and len(given) != len(declared):
            raise InputError(
                f"input {tensor.name!r} is {shape_text(declared)}, so it cannot be "
                f"{shape_text(given)}.",
                f"Give {len(declared)} sizes.",
            )
        if batch is not None and given[axis] not in (1, batch):
            raise InputError(
                f"--batch {batch} contradicts --input-shape {shape_text(given)}.", "Give only one."
            )
    shape = list(given) if given else [symbols.get(size, size) for size in declared or ()]
    if axis and batch is not None and is_fixed((declared or shape)[axis]) and batch != shape[axis]:
        raise InputError(
            f"input {tensor.name!r} holds {shape[axis]} frames along axis {axis}, which is fixed.",
            "Leave out --batch, or start from the model with its dynamic axis.",
        )
    if batch is not None and shape and (len(shape) > 1 or not is_fixed(shape[0])):
        shape[axis] = batch
    if (declared is None and not given) or not all(map(is_fixed, shape[:axis] + shape[axis + 1 :])):
        example = [size if is_fixed(size) else 416 for size in shape[1:]] or [3, 416, 416]
        raise InputError(
            f"input {tensor.name!r} has dynamic axes ({shape_text(declared)}), and plans need "
            "fixed sizes.",
            "Pin them, for example: --input-shape "
            + shlex.quote(f"{tensor.name}:{shape_text([1, *example])}"),
        )
    if shape and not is_fixed(shape[axis]):
        _log.info("input %r has a dynamic batch; using 1 (change it with --batch).", tensor.name)
        shape[axis] = 1
    _check_size(shape)
    symbols.update({old: new for old, new in zip(declared or (), shape) if isinstance(old, str)})
    return shape
