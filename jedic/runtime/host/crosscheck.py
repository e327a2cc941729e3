"""Hold OpenVINO to ONNX Runtime, on one frame, before it is given any other.

It accepts some graphs that it then runs wrongly, such as those with QLinear operators.
"""

from __future__ import annotations

import numpy as np

from jedic.arrays import Array, relative_error, selection_error
from jedic.bundle.manifest import Stage
from jedic.bundle.reader import Bundle
from jedic.errors import JedicError, Unavailable
from jedic.runtime.host.openvino import OpenVinoProgram
from jedic.runtime.host.sessions import Session
from jedic.runtime.programs import HostProgram

# Relative L2. Integer sums round some values the other way, and each is a whole step.
_FLOAT_TOLERANCE, _INT8_TOLERANCE, _RANKED_TOLERANCE = 1e-3, 0.25, 0.5
_NEAR_TIES = 0.05  # the share of whole numbers that a last bit may change


def cross_check(program: HostProgram, bundle: Bundle, stage: Stage) -> None:
    """Raise Unavailable if the results differ. The frame is the self-test's, if there is one."""
    if not (expected := bundle.self_test() or _reference_run(bundle, stage)):
        return
    arrays = {t.name: np.array(expected[t.name], order="C") for t in stage.inputs}
    arrays.update((t.name, np.zeros_like(expected[t.name], order="C")) for t in stage.outputs)
    program.run(arrays)
    ranks = isinstance(program, OpenVinoProgram) and program.ranks
    for name in (tensor.name for tensor in stage.outputs):
        if _differs(arrays[name], expected[name], stage.precision == "int8", ranks):
            raise Unavailable(f"on OpenVINO, {name!r} differs from the reference for a test frame.")


def _reference_run(bundle: Bundle, stage: Stage) -> dict[str, Array] | None:
    random = np.random.default_rng(0)
    inputs = {}
    for tensor in stage.inputs:
        values = random.uniform(0, 256 if tensor.dtype == "uint8" else 1, tensor.static_shape)
        inputs[tensor.name] = np.asarray(values, tensor.dtype)
    try:
        path = bundle.file(stage.cpu_graph)
        return {**inputs, **Session(path, simulate=stage.precision == "int8").run(inputs)}
    except JedicError:  # then it could not take the stage over, either
        return None


def _differs(found: Array, expected: Array, in_int8: bool, ranked: bool) -> bool:
    if ranked and not in_int8:
        return selection_error(found, expected) > _FLOAT_TOLERANCE
    if ranked:  # INT8's rounding picks many other rows
        found, expected = np.sort(found, axis=None), np.sort(expected, axis=None)
        return expected.dtype.kind == "f" and relative_error(found, expected) > _RANKED_TOLERANCE
    if expected.dtype.kind == "f":
        return relative_error(found, expected) > (_INT8_TOLERANCE if in_int8 else _FLOAT_TOLERANCE)
    return not in_int8 and int(np.sum(found != expected)) > _NEAR_TIES * expected.size
