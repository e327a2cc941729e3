"""Operators and modes from after opset 17, each written out in several older operators."""

from __future__ import annotations

import math
from typing import Callable

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.ir import Builder
from jedic.ir.evaluate import evaluate_node
from jedic.ir.nodes import attributes, constant, is_float, is_static, operand
from jedic.ir.resampling import resample_axis
from jedic.ir.windows import cells_counted, window_of
from jedic.models.onnx.attention import is_plain_attention, lower_attention, lower_rotary_embedding
from jedic.models.onnx.deform import lower_deform_conv

Expansion = Callable[[Builder, gs.Node], None]

_RESIZE_OPSET = 19


def expansion_of(node: gs.Node) -> Expansion | None:
    """Return how to write a node out, if it needs that and its sizes and parameters are fixed."""
    attrs, inputs = node.attrs, [tensor for tensor in node.inputs if tensor.name]
    has_parameters = all(isinstance(tensor, gs.Constant) for tensor in inputs[1:])
    if not all(map(is_static, inputs)):
        return None
    if node.op in _OF_TENSORS:
        return _OF_TENSORS[node.op] if node.op != "Attention" or is_plain_attention(node) else None
    if not has_parameters or not is_static(node.outputs[0]):
        return None
    if node.op == "Pad" and attrs.get("mode") == "wrap":
        return _wrap if (node.inputs[1].values >= 0).all() else None
    if node.op == "AveragePool" and max(attrs.get("dilations", [1])) > 1:
        return _dilated_average
    if node.op == "Resize":
        mode = attrs.get("coordinate_transformation_mode")
        is_new = attrs.get("antialias") or mode == "half_pixel_symmetric"
        is_plain = attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        is_plain &= mode != "tf_crop_and_resize" and is_float(inputs[0])
        return _filtered_resize if is_new and is_plain else None
    return _OF_PARAMETERS.get(node.op)


def _mish(new: Builder, node: gs.Node) -> None:
    x = node.inputs[0]
    new.op("Mul", x, new.op("Tanh", new.op("Softplus", x)))


def _swish(new: Builder, node: gs.Node) -> None:
    x, alpha = node.inputs[0], node.attrs.get("alpha", 1.0)
    new.op("Mul", x, new.op("Sigmoid", x if alpha == 1 else new.op("Mul", x, alpha)))


def _gelu(new: Builder, node: gs.Node) -> None:
    x = node.inputs[0]
    if node.attrs.get("approximate") == "tanh":
        inner = new.op("Add", x, new.op("Mul", new.op("Pow", x, 3.0), 0.044715))
        curve = new.op("Tanh", new.op("Mul", inner, math.sqrt(2 / math.pi)))
    else:
        curve = new.op("Erf", new.op("Div", x, math.sqrt(2)))
    new.op("Mul", new.op("Mul", x, new.op("Add", curve, 1.0)), 0.5)


def _group_norm(new: Builder, node: gs.Node) -> None:
    x, scale, bias = node.inputs
    groups, dtype = node.attrs["num_groups"], x.dtype
    normal = new.op(
        "InstanceNormalization",
        new.op("Reshape", x, [x.shape[0], groups, -1]),
        np.ones(groups, dtype),
        np.zeros(groups, dtype),
        epsilon=node.attrs.get("epsilon", 1e-5),
    )
    # Opset 18 has a scale for each group, and opset 21 one for each channel.
    rows = new.op("Reshape", normal, [x.shape[0], scale.shape[0], -1])
    scaled = new.op("Mul", rows, new.op("Reshape", scale, [-1, 1]))
    new.op("Reshape", new.op("Add", scaled, new.op("Reshape", bias, [-1, 1])), list(x.shape))


def _rms_norm(new: Builder, node: gs.Node) -> None:
    x, scale = node.inputs
    axes = list(range(node.attrs.get("axis", -1) % len(x.shape), len(x.shape)))
    power = new.op("ReduceMean", new.op("Mul", x, x), axes=axes)
    size = new.op("Sqrt", new.op("Add", power, float(node.attrs.get("epsilon", 1e-5))))
    new.op("Mul", new.op("Div", x, size), scale)


def _affine_grid(new: Builder, node: gs.Node) -> None:
    theta, sizes = node.inputs[0], node.inputs[1].values[2:].tolist()
    ends = [1 if node.attrs.get("align_corners") else 1 - 1 / size for size in sizes]
    places = np.meshgrid(*(np.linspace(-x, x, n) for x, n in zip(ends, sizes)), indexing="ij")
    points = np.stack([*places[::-1], np.ones(sizes)], axis=-1).reshape(1, -1, len(sizes) + 1)
    moved = new.op("MatMul", points.astype(theta.dtype), new.op("Transpose", theta, perm=[0, 2, 1]))
    new.op("Reshape", moved, node.outputs[0].shape)


def _centre_crop_pad(new: Builder, node: gs.Node) -> None:
    x = node.inputs[0]
    sizes, wanted = np.array(x.shape), np.array(node.outputs[0].shape)
    starts, spare = (sizes - wanted).clip(min=0) // 2, (wanted - sizes).clip(min=0)
    kept = new.op("Slice", x, starts, starts + wanted)
    new.op("Pad", kept, np.append(spare // 2, spare - spare // 2))


def _col2im(new: Builder, node: gs.Node) -> None:
    """A transposed convolution whose every input channel has one tap puts the blocks back."""
    x, sizes, block = node.inputs[0], node.inputs[1].values, node.inputs[2].values
    ones, taps = [1] * len(block), int(block.prod())
    pads = np.reshape(node.attrs.get("pads", [0] * 2 * len(block)), (2, -1))
    spans = (block - 1) * node.attrs.get("dilations", ones) + 1
    steps, left = np.divmod(sizes + pads.sum(axis=0) - spans, node.attrs.get("strides", ones))
    blocks = new.op("Reshape", x, [-1, taps, *steps + 1])
    kernel = np.eye(taps, dtype=x.dtype).reshape(taps, 1, *block)
    whole = new.op(
        "ConvTranspose", blocks, kernel, output_padding=left.tolist(), **attributes(node)
    )
    new.op("Reshape", whole, node.outputs[0].shape)


def _wrap(new: Builder, node: gs.Node) -> None:
    x, pads, axes = node.inputs[0], node.inputs[1].values.reshape(2, -1), constant(node, 3)
    for axis, before, after in zip(range(len(x.shape)) if axes is None else axes, *pads):
        if before or after:
            places = np.arange(-before, x.shape[axis] + after) % x.shape[axis]
            x = new.op("Gather", x, places, axis=int(axis))
    new.result(x)


def _dilated_average(new: Builder, node: gs.Node) -> None:
    x, window = node.inputs[0], window_of(node)
    ones = np.ones((x.shape[1], 1, *window.kernel), x.dtype)
    _, strides, dilations, *_ = window
    sums = new.op(
        "Conv", x, ones, group=x.shape[1], strides=strides, dilations=dilations, pads=window.pads
    )
    new.op("Div", sums, cells_counted(node).astype(x.dtype)[None, None])


def _filtered_resize(new: Builder, node: gs.Node) -> None:
    x, rank = node.inputs[0], len(node.inputs[0].shape)
    scales = np.ones(rank, np.float32)
    if has_scales := (operand(node, 2) is not None and node.inputs[2].values.size > 0):
        scales[node.attrs.get("axes", slice(None))] = node.inputs[2].values
    for axis, (size, wanted) in enumerate(zip(list(x.shape), node.outputs[0].shape)):
        if size != wanted or scales[axis] != 1:
            to = [1, 1, scales[axis], 1] if has_scales else [1, 1, wanted, size]
            weights = _filter_of(node, size, np.array(to, np.float32 if has_scales else np.int64))
            x = resample_axis(new, x, axis, weights)
    new.result(x)


def _filter_of(node: gs.Node, size: int, scales_or_sizes: Array) -> Array:
    """Return the weights along one axis, by having ONNX Runtime resize an identity matrix."""
    identity = np.eye(size, dtype=np.float32)[None, None]
    left_out = [gs.Variable.empty() for _ in range(1 if scales_or_sizes.dtype.kind == "f" else 2)]
    inputs = [gs.Constant("x", identity), *left_out, gs.Constant("to", scales_or_sizes)]
    attrs = {key: value for key, value in attributes(node).items() if key != "axes"}
    probe = gs.Node("Resize", "probe", attrs, inputs, [gs.Variable("y")])
    return np.asarray(evaluate_node(probe, {"": _RESIZE_OPSET}, {})[0][0, 0])


_OF_TENSORS: dict[str, Expansion] = {
    "Attention": lower_attention,
    "DeformConv": lower_deform_conv,
    "Gelu": _gelu,
    "GroupNormalization": _group_norm,
    "Mish": _mish,
    "RMSNormalization": _rms_norm,
    "RotaryEmbedding": lower_rotary_embedding,
    "Swish": _swish,
}
_OF_PARAMETERS: dict[str, Expansion] = {  # whose inputs after the first must be constants
    "AffineGrid": _affine_grid,
    "CenterCropPad": _centre_crop_pad,
    "Col2Im": _col2im,
}
