"""Find out what rounding alone can do to the self-test, so that `verify` allows for it.

That depends on the model: one that expects pixels up to 255 is ten times as sensitive to FP16 when
the self-test gives it values up to 1.
"""

from __future__ import annotations

import math
from contextlib import suppress
from pathlib import Path
from typing import Sequence

from jedic.arrays import relative_error
from jedic.bundle.manifest import Manifest, plan_kinds
from jedic.errors import JedicError
from jedic.ir.evaluate import open_session
from jedic.ir.probes import add_picked
from jedic.models import load
from jedic.passes.lowering import lower
from jedic.runtime.selftest import is_selection


def record_rounding(folder: Path, manifest: Manifest, plugins: Sequence[str]) -> None:
    """Run the stages again with other rounding, unless that has been done, and compare.

    An FP16 stage was stored in float32, and now runs in FP16. An INT8 stage was stored rounded, and
    now runs in float, since a device that rounds a few values the other way soon rounds all anew.
    """
    test, stages = manifest.self_test, manifest.stages
    narrow = [stage.precision != "fp32" and bool(plan_kinds(stage)) for stage in stages]
    if test is None or test.rounding is not None or not any(narrow):
        return
    expected = test.read(folder)
    tensors = {tensor.name: expected[tensor.name] for tensor in manifest.inputs}
    picked: set[str] = set()  # found again, as a stored bundle may not list them
    rounding = []
    with suppress(JedicError):  # ONNX Runtime cannot run here, so the usual limits hold
        for stage, is_narrow in zip(stages, narrow):
            graph = load(folder / stage.onnx)
            add_picked(graph, picked)
            if is_narrow and stage.precision == "fp16":
                graph = lower(graph, "fp16", strongly_typed=True, dla=False, io_types={}).graph
            edges = graph.inputs, graph.outputs
            session = open_session(graph.nodes, *edges, graph.opsets, plugins=plugins)
            tensors.update(session.run(tensors))
            names = [t.name for t in stage.outputs if not is_selection(t, picked)]
            errors = [relative_error(tensors[name], expected[name]) for name in names]
            rounding.append(max(filter(math.isfinite, errors), default=0.0))
        test.rounding, test.selections = rounding, sorted(picked.intersection(test.tensors))
