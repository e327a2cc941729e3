"""Import ONNX files."""

from __future__ import annotations

from pathlib import Path

from jedic.errors import InputError
from jedic.ir import Graph
from jedic.models.input_shapes import Shapes, fix_inputs
from jedic.models.onnx.opset import convert_opset
from jedic.models.onnx.reading import read_graph


def load_onnx(path: Path, shapes: Shapes, batch: int | None) -> Graph:
    graph = read_graph(path)
    try:
        fix_inputs(graph, shapes, batch)  # numbers the layers, before anything is rewritten
        convert_opset(graph)
    except InputError as error:
        raise InputError(f"{path}: {error.message}", *error.hints) from None
    return graph
