"""Single nodes on both sides of each DLA rule, as rows of a table of real boards' verdicts."""

from __future__ import annotations

from functools import partial
from typing import Any, Iterator

import onnx

from jedic.doctor.probes.experiments import Experiment
from jedic.doctor.probes.probe import SOURCE, Facts, Probe
from jedic.doctor.probes.sketches import IMAGE, INPUTS, ProbeModel, sketch
from jedic.ir.graph import OPSET
from jedic.targets import Dla

_WIDE = (1, 8, 40, 40)
_CHANNELS = (1, 8, 1, 1)


def _node(op: str, x: tuple[int, ...], operands: dict[str, Any], **attrs: Any) -> ProbeModel:
    """An operand that is None is left out."""
    settings = ", ".join(f"{key} = {value!r}".replace("'", '"') for key, value in attrs.items())
    inputs = ", ".join(["x", *("" if value is None else n for n, value in operands.items())])
    outputs = "y, y1" if op == "Split" else "y"
    given = {name: value for name, value in operands.items() if value is not None}
    return sketch(f"{outputs} = {op} {f'<{settings}>' if attrs else ''} ({inputs})", x, **given)


def _unary(op: str, x: tuple[int, ...] = IMAGE, **attrs: Any) -> ProbeModel:
    return _node(op, x, {}, **attrs)


def _binary(op: str, x: tuple[int, ...] = IMAGE, **operand: Any) -> ProbeModel:
    return _node(op, x, operand)


def _conv(size: int, x: tuple[int, ...] = _WIDE, op: str = "Conv", **attrs: Any) -> ProbeModel:
    weights = (8, x[1] // attrs.get("group", 1), size, size)
    return _node(op, x, {"w": weights}, kernel_shape=[size, size], **attrs)


def _deconv(size: int, **attrs: Any) -> ProbeModel:
    return _conv(size, (1, 8, 4, 4), "ConvTranspose", **attrs)


def _pool(op: str, size: int, **attrs: Any) -> ProbeModel:
    return _unary(op, _WIDE, kernel_shape=[size, size], **attrs)


def _resize(scale: float, mode: str, grid: str, **attrs: Any) -> ProbeModel:
    operands = {"region": None, "scales": [1.0, 1.0, float(scale), float(scale)]}
    attrs.update(mode=mode, coordinate_transformation_mode=grid)
    return _node("Resize", (1, 8, 4, 4), operands, **attrs)


def _slice(axis: int, step: int = 1, x: tuple[int, ...] = IMAGE) -> ProbeModel:
    return _node("Slice", x, {"starts": [1], "ends": [5], "axes": [axis], "steps": [step]})


_FLOOR = {"grid": "asymmetric", "nearest_mode": "floor"}

NODES = {
    # Every layer
    "relu": _unary("Relu"),
    "relu-3d": _unary("Relu", (1, 8, 16)),
    "relu-width-8192": _unary("Relu", (1, 1, 1, 8192)),
    "relu-width-8193": _unary("Relu", (1, 1, 1, 8193)),
    "relu-batch-4096": _unary("Relu", (4096, 1, 1, 1)),
    "relu-batch-4097": _unary("Relu", (4097, 1, 1, 1)),
    # Convolutions and products
    "conv-3x3": _conv(3, pads=[1] * 4),
    "conv-depthwise": _conv(3, group=8),
    "conv-kernel-32": _conv(32),
    "conv-kernel-33": _conv(33),
    "conv-stride-8": _conv(3, strides=[8, 8]),
    "conv-stride-9": _conv(3, strides=[9, 9]),
    "conv-padding-as-wide-as-kernel": _conv(3, pads=[3] * 4),
    "conv-padding-31": _conv(2, dilations=[32, 32], pads=[31] * 4),
    "conv-padding-32": _conv(2, dilations=[32, 32], pads=[32] * 4),
    "conv-dilation-32": _conv(2, dilations=[32, 32]),
    "conv-dilation-33": _conv(2, dilations=[33, 33]),
    "conv-15-banks": _conv(1, (1, 256, 2, 896)),
    "conv-16-banks": _conv(1, (1, 256, 2, 960)),
    "conv-computed-weights": _binary("Conv", z=(1, 8, 3, 3)),
    "deconv-stride-2": _deconv(2, strides=[2, 2]),
    "deconv-padded": _deconv(4, strides=[2, 2], pads=[1] * 4),
    "deconv-grouped": _deconv(2, strides=[2, 2], group=2),
    "deconv-dilated": _deconv(2, dilations=[2, 2]),
    "deconv-kernel-22": _deconv(22),
    "deconv-kernel-23": _deconv(23),
    "deconv-kernel-1x64": _binary("ConvTranspose", w=(8, 8, 1, 64)),
    "gemm": _node("Gemm", (1, 64), {"w": (16, 64), "b": (16,)}, transB=1),
    "matmul-constant": _binary("MatMul", w=(16, 16)),
    "matmul-constant-4d": _binary("MatMul", w=(1, 8, 16, 16)),
    "matmul-two-tensors": _binary("MatMul", z=IMAGE),
    # Pools
    "maxpool-window-8": _pool("MaxPool", 8),
    "maxpool-window-9": _pool("MaxPool", 9),
    "maxpool-stride-16": _pool("MaxPool", 2, strides=[16, 16]),
    "maxpool-stride-17": _pool("MaxPool", 2, strides=[17, 17]),
    "maxpool-padding-7": _pool("MaxPool", 8, pads=[7] * 4),
    "maxpool-dilated": _pool("MaxPool", 2, dilations=[2, 2]),
    "averagepool-unpadded": _pool("AveragePool", 2, strides=[2, 2]),
    "averagepool-counting-padding": _pool("AveragePool", 3, pads=[1] * 4, count_include_pad=1),
    "averagepool-leaving-padding-out": _pool("AveragePool", 3, pads=[1] * 4),
    "globalaveragepool": _unary("GlobalAveragePool", (1, 8, 4, 4)),
    "globalmaxpool": _unary("GlobalMaxPool", (1, 8, 4, 4)),
    # Activations
    **{op.lower(): _unary(op) for op in ("Abs", "LeakyRelu", "Sigmoid", "Tanh")},
    **{op.lower(): _unary(op) for op in ("Erf", "Exp", "HardSigmoid", "Sin", "Softplus")},
    "prelu": _binary("PRelu", slope=(8, 1, 1)),
    "clip-0-6": _binary("Clip", low=0.0, high=6.0),
    "clip-0-127": _binary("Clip", low=0.0, high=127.0),
    "clip-0-128": _binary("Clip", low=0.0, high=128.0),
    "clip-0-half": _binary("Clip", low=0.0, high=0.5),
    "clip-negative": _binary("Clip", low=-1.0, high=1.0),
    "softmax-channels": _unary("Softmax", axis=1),
    "softmax-batch": _unary("Softmax", (4, 8, 4, 4), axis=0),
    "softmax-width-1024": _unary("Softmax", (1, 2, 2, 1024), axis=3),
    "softmax-width-1025": _unary("Softmax", (1, 2, 2, 1025), axis=3),
    "softmax-8192-alone": _unary("Softmax", (1, 8192, 1, 1), axis=1),
    "lrn-9": _unary("LRN", (1, 16, 8, 8), size=9),
    "lrn-11": _unary("LRN", (1, 16, 8, 8), size=11),
    # Arithmetic
    "batchnorm": _binary("BatchNormalization", s=(8,), b=(8,), m=(8,), v=(8,)),
    **{op.lower(): _binary(op, z=IMAGE) for op in ("Add", "Max", "Min", "Mul", "Sub", "Sum")},
    "mul-by-channel": _binary("Mul", z=_CHANNELS),
    "mul-by-cell": _binary("Mul", z=(1, 1, 16, 16)),
    "mul-scalar-constant": _binary("Mul", k=0.5),
    "mul-full-constant": _binary("Mul", k=IMAGE),
    "add-larger-constant": _binary("Add", _CHANNELS, k=IMAGE),
    "sub-constant": _binary("Sub", k=_CHANNELS),
    "div-scalar-constant": _binary("Div", k=2.0),
    "pow-scalar-constant": _binary("Pow", k=2.0),
    # Movement
    "concat-channels": _node("Concat", IMAGE, {"z": IMAGE}, axis=1),
    "concat-height": _node("Concat", IMAGE, {"z": IMAGE}, axis=2),
    "concat-constant": _node("Concat", IMAGE, {"k": IMAGE}, axis=1),
    "resize-nearest-32": _resize(32, "nearest", **_FLOOR),
    "resize-nearest-33": _resize(33, "nearest", **_FLOOR),
    "resize-nearest-fraction": _resize(1.5, "nearest", **_FLOOR),
    "resize-nearest-half-pixel": _resize(2, "nearest", "half_pixel"),
    "resize-linear-4": _resize(4, "linear", "half_pixel"),
    "resize-linear-5": _resize(5, "linear", "half_pixel"),
    "resize-linear-align-corners": _resize(2, "linear", "align_corners"),
    "slice-channels": _slice(1),
    "slice-width": _slice(3),
    "slice-step-2": _slice(3, step=2),
    "slice-batch": _slice(0, x=(8, 8, 4, 4)),
    "split-channels": _node("Split", IMAGE, {"sizes": [3, 5]}, axis=1),
    "reshape": _binary("Reshape", shape=[1, 4, 32, 16]),
    "reshape-batch": _binary("Reshape", shape=[2, 4, 16, 16]),
    "transpose": _unary("Transpose", perm=[0, 2, 3, 1]),
    "transpose-batch": _unary("Transpose", (2, 8, 4, 4), perm=[1, 0, 2, 3]),
}
# Those for which some source makes the precision matter.
_IN_INT8_TOO = (
    "conv-3x3", "conv-depthwise", "conv-16-banks", "deconv-stride-2", "averagepool-unpadded",
    "leakyrelu", "prelu", "sin", "softmax-channels", "div-scalar-constant", "resize-linear-4",
    "slice-channels", "transpose",
)  # fmt: skip


def verdict_probes(dla: Dla, tensorrt: str) -> Iterator[Probe]:
    for precision, names in (("fp16", tuple(NODES)), ("int8", _IN_INT8_TOO)):
        for name in names:
            run = partial(_verdict, NODES[name], precision, dla.name, tensorrt)
            yield Probe("verdicts", f"{dla.name}-{name}-{precision}", run)


def _verdict(model: ProbeModel, precision: str, dla: str, tensorrt: str) -> Facts:
    comparison = Experiment(model, precision=precision, as_written=True)()
    predicted, found = comparison
    accepted = found.get("loadables", 0) > 0
    return {
        **_describe(model),
        "precision": precision,
        "dla": dla,
        "tensorrt": tensorrt,
        "accepted": accepted,
        "reason": found.get("reason", ""),
        "source": SOURCE,
        "assumed": [],
        "evidence": "inspector",
        "context": "Needs GPU layers beside it." if accepted and not found["on_dla"] else None,
        "predicted": predicted["on_dla"],
        "error": found.get("error"),
        "agrees": comparison.agrees,
    }


def _describe(model: ProbeModel) -> Facts:
    graph = model.model().graph
    (node,) = graph.node
    shapes = {x.name: list(x.dims) for x in graph.initializer}
    shapes.update({name: list(model.tensors[name]) for name in INPUTS if name in model.tensors})
    attrs = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
    return {
        "op": node.op_type,
        "opset": OPSET,
        "attrs": {key: x.decode() if isinstance(x, bytes) else x for key, x in attrs.items()},
        "input_shapes": [shapes.get(name) for name in node.input],
        "constant_inputs": {
            str(index): _values(model.tensors[name])
            for index, name in enumerate(node.input)
            if name and name not in INPUTS
        },
    }


def _values(given: Any) -> list[Any] | None:
    """Seeded weights stand for any."""
    return None if isinstance(given, tuple) else given if isinstance(given, list) else [given]
