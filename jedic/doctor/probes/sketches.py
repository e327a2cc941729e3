"""Small models, written in ONNX's text syntax."""

from __future__ import annotations

import math
import re
import tempfile
from pathlib import Path
from typing import Any, Mapping, NamedTuple

import numpy as np
import onnx
import onnx.parser

from jedic.arrays import Array
from jedic.ir.graph import OPSET, Graph
from jedic.models import load

IMAGE = (1, 8, 16, 16)
INPUTS = ("x", "z")


class ProbeModel(NamedTuple):
    """The inputs are `x` and `z`, and the outputs `y`, `y1` and so on.

    A tuple in `tensors` is a shape: an input's, or that of seeded weights. All else is a value.
    """

    body: str
    tensors: Mapping[str, Any]

    def model(self) -> onnx.ModelProto:
        inputs = [f"float{list(x)} {name}" for name, x in self.tensors.items() if name in INPUTS]
        outputs = [f"float[] {name}" for name in dict.fromkeys(re.findall(r"\by\d?\b", self.body))]
        model = onnx.parser.parse_model(
            f'<ir_version: 8, opset_import: ["" : {OPSET}]> '
            f"probe ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {self.body} }}"
        )
        for node in model.graph.node:
            node.name = f"{node.op_type}_{node.output[0]}"
        for seed, (name, given) in enumerate(self.tensors.items()):
            if name not in INPUTS:
                values = _weights(given, seed) if isinstance(given, tuple) else np.array(given)
                values = values.astype(np.float32 if values.dtype.kind == "f" else np.int64)
                model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
        return model

    def graph(self) -> Graph:
        """Import it as a user's file would be."""
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(self.model(), path := str(Path(folder, "probe.onnx")))
            return load(path)


def sketch(body: str, x: tuple[int, ...] = IMAGE, **tensors: Any) -> ProbeModel:
    return ProbeModel(body, {"x": x, **tensors})


def _weights(shape: tuple[int, ...], seed: int) -> Array:
    """A kernel keeps the signal's size. A vector is positive, as it may be a variance."""
    random = np.random.default_rng(seed)
    if math.prod(shape) == max(shape):
        return random.uniform(0.5, 1.5, shape)
    return random.normal(0, math.prod(shape[1:]) ** -0.5, shape)
