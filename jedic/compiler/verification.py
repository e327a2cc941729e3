"""Hold a draft's stages to the source model, and record a self-test."""

from __future__ import annotations

import logging
from contextlib import contextmanager
from functools import partial
from typing import Collection, Iterable, Iterator, Sequence

import numpy as np

from jedic.arrays import Array, is_uniform, partwise_error
from jedic.bundle.draft import Draft
from jedic.bundle.manifest import Manifest, SelfTest
from jedic.bundle.report import Rewrite
from jedic.compiler.compilation import Compilation, Extent, Reference, Tensors, built_in
from jedic.errors import InputError, JedicError, listed
from jedic.ir import Graph
from jedic.ir.evaluate import exactness, open_file
from jedic.ir.nodes import shape_text
from jedic.ir.observing import tensor_values
from jedic.ir.probes import add_picked, find_probes, fragile_tensors
from jedic.models.onnx.origin import run_origin
from jedic.passes.dla.rewrites import repeat_approximations
from jedic.progress import Step
from jedic.runtime.batches import rows
from jedic.runtime.host.sessions import Session

SELF_TEST = "checks/self_test.npz"

_APPROXIMATE = 2e-2  # beyond this, the user should know what the approximations cost

_log = logging.getLogger(__name__)


@built_in(Extent.SOURCE)
def run_source(c: Compilation) -> None:
    """Keep what the source model computes for a generated frame, for `verify` to compare with."""
    c.source_was_run = True
    if not c.options.verify or c.draft is None or (reference := _expect_graph(c)) is None:
        return
    manifest, app = c.outline
    outputs = {tensor.name: reference.expected[tensor.name] for tensor in c.graph.outputs}
    if not manifest.seeded and (fault := app.find_fault(rows(manifest, outputs, 0, 1))):
        c.report.warnings.append(fault)
    if c.users_passes:
        c.report.compared_with = f"the model after your {listed(c.users_passes)}"
    elif c.graph.origin is not None:
        _expect_file(c, reference)


def rerun_source(c: Compilation) -> None:
    """The stages are held to a dequantized model, so say how far that is from the given one."""
    if (quantized := c.reference) is not None and (reference := _expect_graph(c)) is not None:
        outputs = {tensor.name: quantized.expected[tensor.name] for tensor in c.graph.outputs}
        error = max(_errors(c, reference.expected, outputs).values())
        c.report.compared_with = "the dequantized model"
        _log.info(
            "in float, the model is %.1f%% from its quantized self (relative L2, worst part).",
            100 * error,
        )


def _expect_graph(c: Compilation) -> Reference | None:
    """Take the graph as it stands for the reference, if it runs here."""
    c.reference = None
    try:
        outputs = _run(c, c.graph, [tensor.name for tensor in c.graph.outputs])
        probes = find_probes(c.graph, outputs, lambda x: _run(c, c.graph, [t.name for t in x]))
    except JedicError as error:
        c.report.warnings.append(
            "the stages were not verified, and there is no self-test, because the source "
            f"model does not run here. {error.message} If it has custom operators, give "
            "their library with --plugin."
        )
    else:
        c.reference = Reference(c.sample, {**outputs, **probes}, partial(_compare, c), set(probes))
    return c.reference


def _expect_file(c: Compilation, reference: Reference) -> None:
    """Hold the imported graph to the user's file, whose values then become the reference."""
    origin, imported = c.graph.origin, reference.expected
    assert origin is not None
    try:
        given = run_origin(c.graph, origin, c.sample, reference.probes, c.bench.libraries)
    except JedicError as error:
        c.report.compared_with = f"the imported graph, not the file ({error.message.rstrip('.')})"
        return
    tolerance = exactness(c.graph.nodes).tolerance
    if origin.has_disputed_windows and any(
        x > tolerance for x in _errors(c, imported, given).values()
    ):
        c.report.compared_with = (
            "the imported graph, not the file (this ONNX Runtime misreads the padding in it)"
        )
        return
    _require_exact(c, f"{origin.path.name}'s once it is imported", given, imported)
    imported.update(given)


def allow_approximations(c: Compilation, rewrites: Sequence[Rewrite]) -> None:
    """An approximation must not excuse anything else: both sides of it are held to exactness."""
    if c.reference is None or c.target.dla is None or all(x.max_error is None for x in rewrites):
        return
    graph, expected = c.graph.copy(), c.reference.expected
    _require_exact(c, "the source model's", expected, _run(c, graph, expected))
    repeat_approximations(graph, c.target.dla, {each.name: each.layers for each in rewrites})
    c.reference.approximated = _run(c, graph, expected)


def compare_graph(c: Compilation) -> None:
    if c.reference is not None:
        c.reference.compare(_run(c, c.graph, c.reference.expected))


@contextmanager
def changing_the_results(c: Compilation, whose: str) -> Iterator[None]:
    """Hold the graph to the reference up to this block, and to the block's results after it."""
    compare_graph(c)
    yield
    if (old := c.reference) is not None:
        expected = _run(c, c.graph, old.expected)
        c.reference = Reference(
            old.inputs, expected, partial(_require_exact, c, whose, expected), old.probes
        )


@built_in(Extent.FILES)
def verify(c: Compilation) -> None:
    """Compare the stages, as they were written, with the reference. Record the self-test."""
    c.needs(c.is_written, "write")
    if c.options.verify:
        c.needs(c.source_was_run, "run_source")
    if c.reference is None or c.draft is None or c.manifest is None:
        return
    c.bench.progress.begin(Step.VERIFY)
    run = partial(run_stages, c.draft, c.manifest, c.reference.inputs, c.bench.libraries)
    tensors = run(quantized=False, watched=c.reference.expected)
    _require_described_shapes(c.manifest, tensors)
    c.reference.compare(tensors)
    if any(stage.precision == "int8" for stage in c.manifest.stages):
        tensors = run(quantized=True)
    record_self_test(c.draft, c.manifest, tensors, (graph for graph, _ in c.stages))


def _require_described_shapes(manifest: Manifest, tensors: Tensors) -> None:
    """Buffers are sized by the manifest, so a wrong shape there would fail on the first frame."""
    for spec in (spec for stage in manifest.stages for spec in stage.outputs):
        if spec.static_shape not in (None, shape := np.shape(tensors[spec.name])):
            raise JedicError(
                f"tensor {spec.name!r} comes out as {shape_text(shape)}, where "
                f"{shape_text(spec.shape)} was worked out, so no bundle was written.",
                "If a custom operator leads to it, correct the shape that the file declares. "
                "Otherwise this is a fault in jedic.",
            )


def run_stages(
    draft: Draft,
    manifest: Manifest,
    inputs: Tensors,
    plugins: Sequence[str],
    *,
    quantized: bool,
    watched: Collection[str] = (),
) -> dict[str, Array]:
    """Chain the files as they were written. Return the inputs, all outputs, and those `watched`."""
    tensors = dict(inputs)
    inner = set(watched) - {tensor.name for stage in manifest.stages for tensor in stage.outputs}
    for stage in manifest.stages:
        if quantized and stage.reference:
            session = Session(draft.folder / stage.reference, simulate=True, plugins=plugins)
        elif inner or stage.reference:
            session = open_file(draft.folder / stage.onnx, tensors, inner, plugins=plugins)
        else:
            session = Session(draft.folder / stage.onnx, plugins=plugins)
        tensors.update(session.run(tensors))
        del session  # before the next one takes its memory
    return tensors


def _compare(c: Compilation, found: Tensors) -> None:
    """Report the worst error. Raise unless rounding, ties and the approximations explain it."""
    assert c.reference is not None
    expected, approximated = c.reference.expected, c.reference.approximated
    errors = _errors(c, found, expected)
    if all(map(is_uniform, (expected[name] for name in errors))) and not any(errors.values()):
        c.report.warnings.append(
            "the stages were not verified, as all that could be compared was empty or constant. "
            "Check that the model has its weights."
        )
        return
    worst = max(errors, key=errors.__getitem__)
    c.report.error = errors[worst] if np.isfinite(errors[worst]) else None
    if errors[worst] <= exactness(c.graph.nodes).tolerance:
        return
    if approximated is None:
        _require_exact(c, "the source model's", expected, found)
        return
    _require_exact(c, "the source model's, beyond the approximations,", approximated, found)
    if steady := errors.keys() - fragile_tensors(c.graph):  # sorted rows change places
        worst = max(sorted(steady), key=errors.__getitem__)
        c.report.error = errors[worst] if np.isfinite(errors[worst]) else None
    if errors[worst] > _APPROXIMATE:
        finding = _finding(c, worst, errors[worst], "the source model's")
        c.report.warnings.append(
            f"{finding}, with approximated activations. --exact turns them off."
        )


def _errors(c: Compilation, found: Tensors, expected: Tensors) -> dict[str, float]:
    """A pass may merge a probe into its neighbour, or pad it. An output must be there."""
    noise = exactness(c.graph.nodes).noise
    return {
        name: partwise_error(found[name], value, noise) if name in found else np.inf
        for name, value in expected.items()
        if name not in _probes(c) or (name in found and found[name].shape == value.shape)
    }


def _require_exact(c: Compilation, whose: str, expected: Tensors, found: Tensors) -> None:
    """Raise at a difference, unless a tie can have caused it."""
    errors, tolerance = _errors(c, found, expected), exactness(c.graph.nodes).tolerance
    if not (wrong := [name for name, error in errors.items() if error > tolerance]):
        return
    fragile = fragile_tensors(c.graph) - _probes(c)
    worst = max(wrong, key=lambda name: (name not in fragile, errors[name]))
    finding = _finding(c, worst, errors[worst], whose)
    if worst in fragile:
        c.report.warnings.append(
            f"{finding}. The model rounds or sorts, so a tie can do that; check it."
        )
    elif c.users_passes:
        raise InputError(
            f"{finding}, so no bundle was written. Your passes were: {listed(c.users_passes)}.",
            "A pass that is meant to change the results goes first, before run_source.",
        )
    else:
        raise JedicError(
            f"{finding}, so no bundle was written.",
            "This is a fault in jedic. --dump-passes DIR shows the graph after each pass, and "
            "--no-verify compiles regardless.",
        )


def _finding(c: Compilation, name: str, error: float, whose: str) -> str:
    size = f"value by {error:.2%}" if np.isfinite(error) else "shape or in its infinities"
    return f"{'tensor' if name in _probes(c) else 'output'} {name!r} differs from {whose} in {size}"


def _probes(c: Compilation) -> set[str]:
    return c.reference.probes if c.reference else set()


def _run(c: Compilation, graph: Graph, names: Collection[str]) -> dict[str, Array]:
    return tensor_values(graph, set(names), c.sample, c.bench.libraries)


def record_self_test(
    draft: Draft, manifest: Manifest, tensors: Tensors, graphs: Iterable[Graph]
) -> None:
    """Store the bundle's inputs and each stage's outputs, out of `tensors`."""
    specs = (*manifest.inputs, *(tensor for stage in manifest.stages for tensor in stage.outputs))
    names = list(dict.fromkeys(spec.name for spec in specs))
    path = draft.file(SELF_TEST)
    path.unlink(missing_ok=True)  # it may be a link to the previous bundle's
    np.savez(path, **{str(i): tensors[name] for i, name in enumerate(names)})  # type: ignore[arg-type]
    picked: set[str] = set()  # in FP32 too, a last bit reorders what nearly ties
    for graph in graphs:
        add_picked(graph, picked)
    selections = sorted(picked.intersection(names))
    manifest.self_test = SelfTest(file=SELF_TEST, tensors=names, selections=selections)
