"""tkDNN's layers, which JEDI's cut points and calibration tables count.

There is one for each of darknet's, and one more for each activation that a section names.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Mapping, NamedTuple

from jedic.errors import InputError
from jedic.ir import Graph
from jedic.models.darknet.activations import before_activation

_TYPES = {
    "avgpool": "Pooling",
    "convolutional": "Conv2d",
    "deconvolutional": "DeConv2d",
    "deformable": "DeformConv2d",
    "logistic": "Activation",
    "maxpool": "Pooling",
    "relu": "Activation",
}
_OUTPUT_NAME = re.compile(r"(Activation|[A-Za-z]+2d|[A-Za-z]+)[A-Za-z]*([0-9]{1,9})_out")


class TkdnnLayer(NamedTuple):
    type: str
    layer: int  # ours
    tensor: str | None  # None if it computes nothing here: a head, or a route to one layer


def tkdnn_layers(graph: Graph) -> list[TkdnnLayer]:
    """Return them for a darknet network or CenterNet, as imported."""
    found = []
    for layer in graph.layers:
        kind = _TYPES.get(layer.type, layer.type.capitalize())
        inner = before_activation(layer.index)
        if any(node.outputs[0].name == inner for node in layer.nodes):
            found.append(TkdnnLayer(kind, layer.index, inner))
            kind = "Activation"
        found.append(TkdnnLayer(kind, layer.index, layer.output.name if layer.nodes else None))
    return found


def rename_ranges(graph: Graph, ranges: Mapping[str, float], source: Path) -> dict[str, float]:
    """Give the ranges of a tkDNN calibration table our tensors' names. Others stay as they are."""
    named = [match for name in ranges if (match := _OUTPUT_NAME.fullmatch(name))]
    if not named or not {"darknet", "centernet"} & set(graph.metadata):
        return dict(ranges)
    layers = tkdnn_layers(graph)
    ours = {"data": graph.inputs[0].name, "out": layers[-1].tensor}
    for match in named:
        kind, index = match[1], int(match[2])
        if index >= len(layers) or layers[index].type != kind:
            there = f"a {layers[index].type}" if index < len(layers) else "past its end"
            raise InputError(
                f"{source} is not a table of {graph.name}: it has {match[0]}, but in tkDNN's "
                f"numbering layer {index} is {there}.",
                "Give this network's table, or calibrate on images instead.",
            )
        ours[match[0]] = layers[index].tensor
    return {tensor: ranges[name] for name, tensor in ours.items() if tensor and name in ranges}
