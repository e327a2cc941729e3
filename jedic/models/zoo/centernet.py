"""CenterNet on DLA-34 (deep layer aggregation), with deformable convolutions.

It has no cfg. Its layers are numbered as JEDI numbers them, so an activation is a layer, and
its weights have the names that tkDNN's export gives them.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

from onnx_graphsurgeon import Tensor

from jedic.errors import InputError
from jedic.ir import Builder, Graph
from jedic.models.darknet.learned import convolve, normalize
from jedic.models.darknet.weights import Arrays, Shapes
from jedic.models.onnx.deform import deform_conv

Read = Callable[[str, Shapes], Arrays]  # the arrays of one named layer

_BATCH_NORM = ("bias", "scale", "mean", "variance")


def build_centernet(name: str, shape: Sequence[int], classes: int, read: Read) -> Graph:
    if shape[2] % 32 or shape[3] % 32:
        raise InputError(
            f"{name} cannot take an input of {shape[2]}x{shape[3]}.",
            "Height and width must be multiples of 32.",
        )
    net = _Network(Graph(name=name), shape, read)
    for unit, filters, size, stride in (
        ("base_layer", 16, 7, 1), ("level0", 16, 3, 1), ("level1", 32, 3, 2)
    ):  # fmt: skip
        net.conv(f"base-{unit}-0", filters, size, stride)
        net.relu()
    level2 = _tree(net, "base-level2", 64, net.down_block("base-level2", 64)[0])
    level3, level4 = _double_tree(net, "base-level3", 128), _double_tree(net, "base-level4", 256)
    _tree(net, "base-level5", 512, *net.down_block("base-level5", 512))

    a = net.up("dla_up-ida_0", 1, None, level4)
    b1 = net.up("dla_up-ida_1", 1, level4, level3)
    b2 = net.up("dla_up-ida_1", 2, a, b1)
    fine = level2
    for step, source in enumerate((level3, b1, b2), 1):
        fine = net.up("dla_up-ida_2", step, source, fine)
    for step, source in enumerate((b2, a), 1):
        fine = net.up("ida_up", step, source, fine)

    net.head("hm", classes)
    outputs = {"hm": net.layer("logistic", "Sigmoid"), "hm_max": net.maxpool(3, 1, pad=1)}
    for head in ("wh", "reg"):
        net.jump(fine)
        outputs[head] = net.head(head, 2)
    for output, layer in outputs.items():
        net.outputs[layer].name = output
        net.graph.add_output(net.outputs[layer])
    net.graph.metadata["centernet"] = {"classes": classes}
    net.graph.refresh()
    return net.graph


def _tree(net: _Network, name: str, filters: int, first: int, *extras: int) -> int:
    """Add the second block of a tree, and the root that gathers both blocks and `extras`."""
    net.plain_block(f"{name}-tree2", filters)
    net.layer("route", "Concat", *(net.outputs[n] for n in (first, *extras)), axis=1)
    net.conv(f"{name}-root-conv", filters, 1)
    return net.relu()


def _double_tree(net: _Network, name: str, filters: int) -> int:
    block, pooled = net.down_block(f"{name}-tree1", filters)
    inner = _tree(net, f"{name}-tree1", filters, block)
    block = net.plain_block(f"{name}-tree2-tree1", filters)
    return _tree(net, f"{name}-tree2", filters, block, pooled, inner)


class _Network:
    """Each method adds layers that read the last one, and returns the number of the new last."""

    def __init__(self, graph: Graph, shape: Sequence[int], read: Read) -> None:
        self.graph, self._read = graph, read
        self.outputs: list[Tensor] = []
        self._x: Tensor = graph.add_input("input", shape)

    @property
    def last(self) -> int:
        return len(self.outputs) - 1

    def layer(self, kind: str, op: str, *others: Any, **attrs: Any) -> int:
        with self.graph.append(kind) as new:
            return self._finish(new.op(op, self._x, *others, **attrs))

    def relu(self) -> int:
        return self.layer("relu", "Relu")

    def maxpool(self, size: int, stride: int, pad: int = 0) -> int:
        attrs = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
        return self.layer("maxpool", "MaxPool", **attrs)

    def add(self, other: int) -> int:
        return self.layer("shortcut", "Add", self.outputs[other])

    def jump(self, layer: int) -> None:
        with self.graph.append("route", alias=layer):
            self._x = self.outputs[layer]
            self.outputs.append(self._x)

    def conv(
        self, name: str, filters: int, size: int, stride: int = 1, batch_norm: bool = True
    ) -> int:
        with self.graph.append("convolutional") as new:
            return self._finish(self._conv(new, name, filters, size, stride, batch_norm))

    def plain_block(self, name: str, filters: int) -> int:
        start = self.last
        self._two_convs(name, filters, 1)
        self.add(start)
        return self.relu()

    def down_block(self, tree: str, filters: int) -> tuple[int, int]:
        """Add the first block of a tree. Return its result and its pooled input."""
        start, residual = self.last, self._two_convs(f"{tree}-tree1", filters, 2)
        self.jump(start)
        pooled = self.maxpool(2, 2)
        self.conv(f"{tree}-project-0", filters, 1)
        self.add(residual)
        return self.relu(), pooled

    def up(self, group: str, step: int, source: int | None, skip: int) -> int:
        """Bring `source` (by default, the last layer) to the shape of `skip`, and merge them."""
        if source is not None:
            self.jump(source)
        filters, height = self.outputs[skip].shape[1:3]
        self._deformable(f"{group}-proj_{step}-conv", filters)
        factor = height // self._x.shape[2]
        shapes = {"kernel": (filters, 1, 2 * factor, 2 * factor), "bias": (filters,)}
        self.layer(
            "deconvolutional", "ConvTranspose", *self._read(f"{group}-up_{step}", shapes).values(),
            kernel_shape=[2 * factor] * 2, strides=[factor] * 2, pads=[factor // 2] * 4,
            group=filters,
        )  # fmt: skip
        self.add(skip)
        return self._deformable(f"{group}-node_{step}-conv", filters)

    def head(self, name: str, filters: int) -> int:
        self.conv(f"{name}-0", 256, 3, batch_norm=False)
        self.relu()
        return self.conv(f"{name}-2", filters, 1, batch_norm=False)

    def _two_convs(self, block: str, filters: int, stride: int) -> int:
        self.conv(f"{block}-conv1", filters, 3, stride)
        self.relu()
        return self.conv(f"{block}-conv2", filters, 3)

    def _deformable(self, name: str, filters: int) -> int:
        vectors = dict.fromkeys(["own_bias", *_BATCH_NORM], (filters,))
        arrays = self._read(name, {"kernel": (filters, self._x.shape[1], 3, 3), **vectors})
        with self.graph.append("deformable") as new:
            steering = self._conv(new, f"{name}-conv_offset_mask", 27, 3, 1, batch_norm=False)
            offset = new.op("Slice", steering, [0], [18], [1])
            mask = new.op("Sigmoid", new.op("Slice", steering, [18], [27], [1]))
            kernel, bias = arrays["kernel"], arrays["own_bias"]
            x = deform_conv(new, self._x, kernel, offset, bias, mask, pads=[1] * 4)
            self._finish(normalize(new, x, arrays))
        return self.relu()

    def _conv(
        self, new: Builder, name: str, filters: int, size: int, stride: int, batch_norm: bool
    ) -> Tensor:
        vectors = dict.fromkeys(_BATCH_NORM if batch_norm else ["bias"], (filters,))
        arrays = self._read(name, {"kernel": (filters, self._x.shape[1], size, size), **vectors})
        return convolve(new, self._x, arrays, strides=[stride] * 2, pads=[size // 2] * 4)

    def _finish(self, output: Tensor) -> int:
        output.name = f"layer{len(self.outputs)}"
        self._x = output
        self.outputs.append(output)
        return self.last
