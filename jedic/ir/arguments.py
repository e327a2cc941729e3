"""Read what users hand to a graph's methods."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from typing import Any, Callable, Iterable, Mapping, Sequence, Union

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.errors import InputError, listed, suggest, wrong_kind
from jedic.ir.layers import Layer
from jedic.ir.nodes import is_static, shape_text

TensorLike = Union[gs.Tensor, Layer, str]  # a text is a tensor's name, or like "layer20"
TensorsLike = Union[TensorLike, Iterable[TensorLike], None]

_OPERATOR = re.compile("[A-Z][A-Za-z0-9]*")


def several(given: TensorsLike) -> list[Any]:
    """One tensor stands for a list of one."""
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def require_node(given: object) -> None:
    hint = "Take one from graph.find(...), or from a layer's nodes."
    if not isinstance(given, gs.Node):
        raise wrong_kind(given, "a node", hint)
    if not given.outputs:
        raise InputError(f"node {given.name!r} has been taken out of its graph.", hint)


def node_filter(
    words: Sequence[str], name: str | None, where: Callable[[gs.Node], bool] | None
) -> Callable[[gs.Node], bool]:
    """Return the test of `Graph.find`. A word that no operator could be is a pattern."""
    for word in (*words, "" if name is None else name):
        if not isinstance(word, str):
            hint = 'Write it like find("Conv", "Gemm", name="*/head/*", where=function).'
            raise wrong_kind(word, "an operator or a pattern", hint)
    if not (where is None or callable(where)):
        raise wrong_kind(where, "a function", "Give where= a function of a node.")
    patterns = [word for word in words if not _OPERATOR.fullmatch(word)]

    def is_named(node: gs.Node, pattern: str) -> bool:
        names = (node.name, *(tensor.name for tensor in node.outputs))
        return any(each == pattern or fnmatchcase(each, pattern) for each in names)

    def matches(node: gs.Node) -> bool:
        return any(fnmatchcase(node.op, each) or is_named(node, each) for each in patterns)

    def fits(node: gs.Node) -> bool:
        is_wanted = not words or node.op in words or (bool(patterns) and matches(node))
        return is_wanted and (name is None or is_named(node, name)) and (not where or where(node))

    return fits


def is_image(given: object, inputs: Sequence[gs.Variable]) -> bool:
    """Tell a file or OpenCV's pixels from arrays that are meant as the inputs themselves."""
    if not isinstance(given, np.ndarray):
        return not isinstance(given, (Mapping, list, tuple)) and not hasattr(given, "__array__")
    is_ready = len(inputs) == 1 and (inputs[0].dtype, inputs[0].shape) == (np.uint8, [*given.shape])
    return given.dtype == np.uint8 and given.ndim in (2, 3) and not is_ready


def input_arrays(given: Any, inputs: Sequence[gs.Variable]) -> dict[str, Array]:
    """A bare array stands for a model's only input."""
    names = [tensor.name for tensor in inputs]
    arrays = given if isinstance(given, Mapping) else dict(zip(names, [given]))
    if missing := [name for name in names if name not in arrays]:
        raise InputError(
            f"the model's inputs are {listed(names)}, but {missing[0]!r} was not given.",
            suggest(missing[0], map(str, arrays.keys() - names)),
            "Pass a dict with one array for each input.",
        )
    return {tensor.name: _fitted(arrays[tensor.name], tensor) for tensor in inputs}


def _fitted(value: Any, tensor: gs.Variable) -> Array:
    """Add a missing batch axis, and convert between the widths of one kind of number."""
    array = np.asarray(value)
    if not is_static(tensor):
        return array
    array = array[None] if [1, *array.shape] == list(tensor.shape) else array
    if list(array.shape) != list(tensor.shape) or array.dtype.kind != np.dtype(tensor.dtype).kind:
        raise InputError(
            f"input {tensor.name!r} takes {tensor.dtype} {shape_text(tensor.shape)}, but was given "
            f"{array.dtype} {shape_text(array.shape)}.",
            "Pre-process it as the model expects, or give an image: a path, or BGR bytes.",
        )
    return array.astype(tensor.dtype, copy=False)
