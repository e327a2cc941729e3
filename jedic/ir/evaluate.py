"""Run nodes on ONNX Runtime, the judge of what a graph means."""

from __future__ import annotations

import ctypes
import tempfile
from pathlib import Path
from typing import Any, Collection, Iterable, Mapping, NamedTuple, Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.ir.equivalents import substitute_equivalents
from jedic.ir.nodes import reads, walk, writes
from jedic.ir.to_onnx import Opsets, export_model
from jedic.ir.wire import fits_one_file, read_lean_model, write_model, write_one_file
from jedic.runtime.host.sessions import Session

_IR_VERSION = 10  # the newest that ONNX Runtime 1.19 loads
_LARGE_SESSION = 2**25  # bytes of weights


class Exactness(NamedTuple):
    """How far two spellings of one computation may differ, by `partwise_error`."""

    tolerance: float
    noise: float


def exactness(nodes: Iterable[gs.Node]) -> Exactness:
    """Sums in another order stay far below these limits, even where all but rounding cancels."""
    tensors = (tensor for node in walk(nodes) for tensor in (*node.inputs, *node.outputs))
    half = any(tensor.dtype == np.float16 for tensor in tensors)
    return Exactness(2e-2, 1e-3) if half else Exactness(1e-3, 5e-5)


def open_session(
    nodes: Sequence[gs.Node],
    inputs: Sequence[gs.Tensor],
    outputs: Sequence[gs.Tensor],
    opsets: Opsets,
    **options: Any,
) -> Session:
    """Load nodes as a `Session` with these options. `outputs` may be any of their tensors."""
    options.setdefault("threads", 0 if len(nodes) > 1 else 1)
    return _open(*export_model(nodes, inputs, outputs, opsets), options)


def open_file(
    path: Path, inputs: Mapping[str, Array], watched: Collection[str] = (), **options: Any
) -> Session:
    """Load a file for inputs of these shapes, and with those of `watched` that it has as outputs.

    The shapes that it declares are dropped: ONNX Runtime would fold a wrong one into the graph.
    """
    model, weights = read_lean_model(path)
    graph, model.ir_version = model.graph, min(model.ir_version, _IR_VERSION)
    for info in (*graph.output, *graph.value_info):
        if info.type.HasField("tensor_type"):
            info.type.tensor_type.ClearField("shape")
    for info in (info for info in graph.input if info.name in inputs):
        element, shape = info.type.tensor_type.elem_type, inputs[info.name].shape
        info.type.CopyFrom(onnx.helper.make_tensor_type_proto(element, shape))
    made = {name for node in graph.node for name in node.output}
    for name in sorted(made.intersection(watched) - {info.name for info in graph.output}):
        graph.output.add(name=name)
    return _open(model, weights, options)


def _open(model: onnx.ModelProto, weights: dict[str, Array], options: Mapping[str, Any]) -> Session:
    """Empty `weights` as soon as they are on disk, since the session makes its own copy."""
    substitute_equivalents(model)
    if not weights:
        return Session(model.SerializeToString(), **options)
    if fits_one_file(model, weights):
        with tempfile.TemporaryFile() as file:  # it has no name, so even a kill leaves nothing
            write_one_file(file, model, weights)
            _let_go(weights)
            file.seek(0)
            return Session(Path(f"/dev/fd/{file.fileno()}"), **options)
    with tempfile.TemporaryDirectory(prefix="jedic-") as folder:
        path = Path(folder) / "model.onnx"
        write_model(path, model, weights)
        _let_go(weights)
        return Session(path, **options)


def _let_go(weights: dict[str, Array]) -> None:
    """glibc keeps what earlier sessions freed, and a large one would come on top of that."""
    is_large = sum(array.nbytes for array in weights.values()) > _LARGE_SESSION
    weights.clear()
    if is_large and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def evaluate_node(node: gs.Node, opsets: Opsets, values: Mapping[str, Array]) -> list[Array]:
    """Run one node, given a value for each variable that it reads."""
    feed = {tensor.name: values[tensor.name] for tensor in reads(node)}
    inputs = [gs.Variable(name, array.dtype, array.shape) for name, array in feed.items()]
    outputs = [gs.Variable(tensor.name) for tensor in writes(node)]
    return list(open_session([node], inputs, outputs, opsets, optimize=False).run(feed).values())
