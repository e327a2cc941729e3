"""Run a draft's stages, to compare them with the source model and to record a self-test."""

from __future__ import annotations

from typing import Mapping, Sequence

import numpy as np

from jedic.errors import JedicError
from jedic.ir import Graph
from jedic.ir.nodes import Array, walk
from jedic.runtime.compare import relative_error
from jedic.runtime.draft import Draft
from jedic.runtime.manifest import Manifest, SelfTest
from jedic.runtime.sessions import Session

SELF_TEST = "checks/self_test.npz"

_EXACT = 1e-3  # float32 sums in another order stay far below this
_EXACT_IN_FP16 = 2e-2
_APPROXIMATE = 2e-2
# After one of these, a difference in the last bit can grow to any size.
_DISCONTINUOUS = (
    "ArgM", "Bernoulli", "Ceil", "Floor", "Greater", "Less", "Multinomial", "NonMaxSuppression",
    "NonZero", "QLinear", "Quantize", "DynamicQuantize", "Random", "Round", "Sign", "TopK",
)  # fmt: skip


def run_stages(
    draft: Draft,
    manifest: Manifest,
    inputs: Mapping[str, Array],
    plugins: Sequence[str],
    *,
    quantized: bool,
) -> dict[str, Array]:
    """Chain the files as they were written. Return the inputs and every stage's outputs."""
    tensors = dict(inputs)
    for stage in manifest.stages:
        simulate = quantized and stage.reference is not None
        path = draft.folder / ((simulate and stage.reference) or stage.onnx)
        tensors.update(Session(path, simulate=simulate, plugins=plugins).run(tensors))
    return tensors


def compare_with_source(
    graph: Graph, found: Mapping[str, Array], expected: Mapping[str, Array], *, approximated: bool
) -> tuple[float | None, str | None]:
    """Return the worst output's error, and a warning if it is large. Raise if it shows a fault."""
    errors = {name: relative_error(found[name], value) for name, value in expected.items()}
    worst = max(errors, key=errors.__getitem__)
    error = errors[worst] if np.isfinite(errors[worst]) else None
    nodes = list(walk(graph.nodes))
    half = any(
        tensor.dtype == np.float16 for node in nodes for tensor in node.inputs + node.outputs
    )
    if errors[worst] <= (_APPROXIMATE if approximated else _EXACT_IN_FP16 if half else _EXACT):
        return error, None
    size = "shape or in its infinities" if error is None else f"value by {error:.2%}"
    finding = f"output {worst!r} departs from the source model's in {size}"
    if approximated:
        return error, f"{finding}, with approximated activations. --exact turns them off."
    if any(node.op.startswith(_DISCONTINUOUS) for node in nodes):
        return error, f"{finding}. The model rounds or sorts, so a tie can do that; check it."
    raise JedicError(
        f"{finding}, so no bundle was written.",
        "This is a fault in jedic. --dump-passes DIR shows the graph after each pass, and "
        "--no-verify compiles regardless.",
    )


def record_self_test(draft: Draft, manifest: Manifest, tensors: Mapping[str, Array]) -> None:
    path = draft.file(SELF_TEST)
    path.unlink(missing_ok=True)  # it may be a link to the previous bundle's
    np.savez(path, **{str(i): value for i, value in enumerate(tensors.values())})  # type: ignore[arg-type]
    manifest.self_test = SelfTest(file=SELF_TEST, tensors=list(tensors))
