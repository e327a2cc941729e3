"""Predict whether TensorRT will put a node on the DLA. A build on the board has the last word.

A rule changes nothing. It returns why the node is refused, or None. Where the sources conflict or
are silent, it refuses. "The guide" is TensorRT's "DLA Supported Layers and Restrictions", and
"the operator table" is that of NVIDIA/Deep-Learning-Accelerator-SW.
"""

from __future__ import annotations

import math
from typing import Callable, Iterable, Optional

import numpy as np
import onnx_graphsurgeon as gs

from jedic.ir.nodes import (
    PRECISION,
    constant,
    is_float,
    is_op,
    is_standard,
    is_static,
    operand,
    producer,
    reads,
    shape_text,
    writes,
)
from jedic.ir.windows import Window, window_of
from jedic.targets import Dla

Rule = Callable[[gs.Node, Dla], Optional[str]]

LARGEST_POOL = 8
LARGEST_KERNEL = 32
LARGEST_UPSCALE = 32


def refusal(node: gs.Node, dla: Dla) -> str | None:
    """Return why the DLA will not run a node, or None if it will."""
    if not is_standard(node) or node.op not in _RULES:
        return f"the DLA has no {node.op}" + _ADVICE.get(node.op, "")
    for rule in (_tensors_fit, _is_not_fp32, *_RULES[node.op]):
        if reason := rule(node, dla):
            return f"{node.op}: {reason}"
    return None


def int8_refusal(node: gs.Node, dla: Dla) -> str | None:
    """Return why a node that the DLA takes should run in FP16 there, or None.

    JEDI's src/onnx_model.cc keeps these in FP16 always. NVIDIA runs ResNet-50's stem in INT8 on
    Orin, so they leave INT8 only where FP16 costs little.
    """
    if not dla.slow_fp16 and is_op(node, "Conv") and max(window_of(node).pads) >= 3:
        return "in INT8, a convolution with a padding of 3 or more has lost accuracy on a DLA"
    return None


def _tensors_fit(node: gs.Node, dla: Dla) -> str | None:
    """The guide, general restrictions. Logs show GPU shuffles around layers of a lower rank."""
    ranks = (2, 4) if node.op in ("Gemm", "MatMul") else (4,)
    for tensor in (*reads(node), *writes(node)):
        if not is_static(tensor):
            return "a tensor's size depends on the data; the DLA needs fixed sizes"
        if not is_float(tensor):
            return f"a tensor is {tensor.dtype}; the DLA computes in FP16 or INT8 only"
        if len(tensor.shape) not in ranks:
            return f"a tensor has {len(tensor.shape)} dimensions; the DLA needs 4 (NCHW)"
        if (size := max(tensor.shape[1:])) > dla.max_dimension:
            return f"a dimension is {size}; the DLA takes up to {dla.max_dimension}"
        if tensor.shape[0] > dla.max_batch:
            return f"the batch is {tensor.shape[0]}; the DLA takes up to {dla.max_batch}"
    return None


def _is_not_fp32(node: gs.Node, dla: Dla) -> str | None:
    """The guide, general restrictions."""
    return "it needs FP32, which the DLA lacks" if node.attrs.get(PRECISION) == "fp32" else None


def _parameters_are_constant(node: gs.Node, dla: Dla) -> str | None:
    """The guide: weights, slopes, bounds and sizes are fixed when the loadable is built."""
    if any(t.name and not isinstance(t, gs.Constant) for t in node.inputs[1:]):
        return "an operand is computed at run time; the DLA needs it to be a constant"
    return None


def _outside(what: str, values: Iterable[int], lowest: int, highest: int) -> str | None:
    for value in values:
        if not lowest <= value <= highest:
            return f"its {what} is {value}; the DLA takes {lowest} to {highest}"
    return None


def _convolution(node: gs.Node, dla: Dla) -> str | None:
    """NvInfer.h, IConvolutionLayer."""
    window = window_of(node)
    if any(pad >= span for pad, span in zip(window.pads, window.spans * 2)):
        return "its padding is as wide as its kernel; the DLA needs less"
    return (
        _outside("kernel", window.kernel, 1, LARGEST_KERNEL)
        or _outside("stride", window.strides, 1, 8)
        or _outside("padding", window.pads, 0, 31)
        or _outside("dilation", window.dilations, 1, 32)
    )


def buffer_banks(channels: int, width: int, window: Window) -> int:
    """Return the banks of the convolution buffer that a layer needs.

    The formula is from the 2022 guide. It is applied for FP16 even in an INT8 stage: such a build
    allows both precisions, and an Orin refused a layer that would have fitted in INT8.
    """
    weight_bytes = math.ceil(channels * math.prod(window.kernel) * 2 / 128) * 128
    row_entries = math.ceil(math.ceil(channels * 2 / 32) * width / 4)
    return math.ceil(weight_bytes / 32768) + math.ceil(row_entries * window.spans[0] / 256)


def _fits_the_buffer(node: gs.Node, dla: Dla) -> str | None:
    _, channels, _, width = node.inputs[0].shape
    if (banks := buffer_banks(channels, width, window_of(node))) > dla.buffer_banks:
        return (
            f"it needs {banks} banks of the convolution buffer, which has {dla.buffer_banks}; "
            "use fewer channels or a narrower input"
        )
    return None


def _transposed_convolution(node: gs.Node, dla: Dla) -> str | None:
    """NvInfer.h, IDeconvolutionLayer; the 2022 guide for dilation and the disabled sizes."""
    window = window_of(node)
    if any(window.pads) or any(node.attrs.get("output_padding", ())):
        return "it has padding; the DLA takes none"
    if node.attrs.get("group", 1) != 1:
        return "it has groups; the DLA takes one"
    for what, sizes in (("kernel", window.kernel), ("stride", window.strides)):
        if sorted(sizes) in ([1, 64], [1, 96], [1, 128]):
            continue
        if reason := _outside(what, sizes, 1, 22 if sizes[0] == sizes[1] else LARGEST_KERNEL):
            return reason
    return _outside("dilation", window.dilations, 1, 1)


def _matrix_product(node: gs.Node, dla: Dla) -> str | None:
    """The guide: it runs as a 1x1 convolution."""
    if len(node.inputs[1].shape) != 2 or node.attrs.get("transA"):
        return "it is not a plain product with one matrix, so it cannot become a convolution"
    return None


def _pool(node: gs.Node, dla: Dla) -> str | None:
    """NvInfer.h, IPoolingLayer. Xavier's rule on padding in a mean is assumed for Orin too."""
    window = window_of(node)
    counts_padding = node.attrs.get("count_include_pad") and window.pads == list(
        node.attrs.get("pads", window.pads if "auto_pad" in node.attrs else [0] * 4)
    )
    if node.op == "AveragePool" and any(window.pads) and not counts_padding:
        return "it leaves padding out of the mean; the DLA needs count_include_pad=1"
    return (
        _outside("window", window.kernel, 1, LARGEST_POOL)
        or _outside("stride", window.strides, 1, 16)
        or _outside("padding", window.pads, 0, 7)
        or _outside("dilation", window.dilations, 1, 1)
    )


def _clip(node: gs.Node, dla: Dla) -> str | None:
    """The 2022 guide: a clipped ReLU whose limit is 1 to 127."""
    low, high = constant(node, 1), constant(node, 2)
    if low is None or high is None or low != 0 or not 1 <= high <= 127:
        return "the DLA clips only from 0 up to a limit of 1 to 127"
    return None


def _elementwise(node: gs.Node, dla: Dla) -> str | None:
    """The guide, ElementWise and Scale. A Xavier refused to subtract a constant by channel."""
    full = list(node.outputs[0].shape)
    for index, tensor in enumerate(node.inputs):
        shape = [1] * (4 - len(tensor.shape)) + list(tensor.shape)
        fixed = isinstance(tensor, gs.Constant)
        if fixed and node.op == "Sub" and (index == 0 or not dla.subtracts_constants):
            return "this DLA does not subtract with a constant; use Mul and Add"
        if shape[1:] == full[1:] and (fixed or shape[0] == full[0]):
            continue
        if shape[2:] != [1, 1] or (not fixed and shape[0] != full[0]):
            return f"the DLA cannot broadcast {shape_text(shape)} to {shape_text(full)}"
        if not dla.broadcasts and not (fixed and node.op in ("Add", "Mul")):
            return "this DLA needs operands of equal shape"
    if not any(list(tensor.shape) == full for tensor in reads(node)):
        return "the DLA needs one run-time operand of the result's shape"
    return None


def _concat(node: gs.Node, dla: Dla) -> str | None:
    """The guide, Concatenation."""
    if node.attrs["axis"] % 4 != 1:
        return "the DLA joins along the channel axis only"
    if len(node.inputs) < 2 or any(isinstance(tensor, gs.Constant) for tensor in node.inputs):
        return "the DLA joins two or more run-time tensors, and no constants"
    return None


def _resize(node: gs.Node, dla: Dla) -> str | None:
    """NvInfer.h, IResizeLayer, and onnx-tensorrt's importer."""
    scales = constant(node, 2)
    if scales is None or scales.size != 4 or operand(node, 3) is not None:
        return "it is given by sizes; the DLA needs constant scales"
    if (scales != np.round(scales)).any() or (scales[:2] != 1).any():
        return "the DLA scales only height and width, by whole numbers"
    mode = node.attrs.get("mode", "nearest")
    grid = node.attrs.get("coordinate_transformation_mode", "half_pixel")
    rounding = node.attrs.get("nearest_mode", "round_prefer_floor")
    if mode == "linear" and grid in ("half_pixel", "pytorch_half_pixel"):
        return _outside("scale", map(int, scales), 1, 4)
    rounds = grid == "half_pixel" and rounding.startswith("round")
    if mode == "nearest" and (rounds or (grid, rounding) == ("asymmetric", "floor")):
        return _outside("scale", map(int, scales), 1, LARGEST_UPSCALE)
    how = f"{grid}, {rounding}" if mode == "nearest" else grid
    return f"the DLA has no {mode} resize with {how}; use nearest or half-pixel linear"


def _keeps_the_batch(node: gs.Node, dla: Dla) -> str | None:
    """The guide: the batch is the same throughout a loadable."""
    moved = node.op == "Transpose" and node.attrs.get("perm", [3])[0] != 0
    if moved or any(t.shape[0] != node.inputs[0].shape[0] for t in writes(node)):
        return "it changes the batch axis, which the DLA cannot"
    return None


def _slice(node: gs.Node, dla: Dla) -> str | None:
    """NvInfer.h, ISliceLayer."""
    steps = constant(node, 4)
    return "it has a step; the DLA takes 1" if steps is not None and (steps != 1).any() else None


def _reshape(node: gs.Node, dla: Dla) -> str | None:
    """Build logs of both generations with TensorRT 8.5; assumed for later versions."""
    if any(map(is_view, (producer(node.inputs[0]), *node.outputs[0].outputs))):
        return "the DLA refuses one next to a Slice, Split or Concat"
    return None


def is_view(node: gs.Node | None) -> bool:
    return is_op(node, "Concat", "Slice", "Split")


def _softmax(node: gs.Node, dla: Dla) -> str | None:
    """NvInfer.h, ISoftMaxLayer."""
    shape, axis = node.inputs[0].shape, node.attrs.get("axis", -1) % 4
    if not dla.softmax:
        return "only Orin's DLA has it"
    if axis == 0:
        return "the DLA cannot take it over the batch"
    alone = math.prod(shape[1:]) == shape[axis]
    return _outside("axis length", [shape[axis]], 1, dla.max_dimension if alone else 1024)


def _lrn(node: gs.Node, dla: Dla) -> str | None:
    """The guide, LRN."""
    size = node.attrs["size"]
    return None if size in (3, 5, 7, 9) else f"its window is {size}; the DLA takes 3, 5, 7 or 9"


# The operator table. Left out: Min (the sources conflict); Div, Pow and comparisons (refused in
# FP16); Sin, Cos and ReduceMax (known only from a DRIVE release).
_RULES: dict[str, tuple[Rule, ...]] = {
    "Abs": (),
    "Add": (_elementwise,),
    "AveragePool": (_pool,),
    "BatchNormalization": (_parameters_are_constant,),
    "Clip": (_parameters_are_constant, _clip),
    "Concat": (_concat,),
    "Conv": (_parameters_are_constant, _convolution, _fits_the_buffer),
    "ConvTranspose": (_parameters_are_constant, _transposed_convolution),
    "Gemm": (_parameters_are_constant, _matrix_product),
    "LeakyRelu": (),
    "LRN": (_lrn,),
    "MatMul": (_parameters_are_constant, _matrix_product),
    "Max": (_elementwise,),
    "MaxPool": (_pool,),
    "Mul": (_elementwise,),
    "PRelu": (_parameters_are_constant,),
    "Relu": (),
    "Reshape": (_parameters_are_constant, _keeps_the_batch, _reshape),
    "Resize": (_parameters_are_constant, _resize),
    "Sigmoid": (),
    "Slice": (_parameters_are_constant, _keeps_the_batch, _slice),
    "Softmax": (_softmax,),
    "Split": (_parameters_are_constant, _keeps_the_batch),
    "Sub": (_elementwise,),
    "Sum": (_elementwise,),
    "Tanh": (),
    "Transpose": (_keeps_the_batch,),
}

_ADVICE = {
    "Erf": "; as part of GELU it is approximated, unless --exact is given",
    "Softplus": "; as part of Mish it is approximated, unless --exact is given",
    "Pad": "; pad inside the convolution or pool that follows",
    "Flatten": ", as it needs 4 dimensions (NCHW)",
}
