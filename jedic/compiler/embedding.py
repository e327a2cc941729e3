"""The pass for --embed, and its part in verification."""

from __future__ import annotations

from functools import partial

from msgspec.structs import replace

from jedic.apps import Application
from jedic.apps.tasks.registry import TaskRequest, open_application
from jedic.arrays import partwise_error
from jedic.bundle.manifest import Manifest
from jedic.compiler.compilation import Compilation, Extent, Reference, Tensors, built_in
from jedic.compiler.verification import compare_graph
from jedic.errors import JedicError
from jedic.ir.evaluate import exactness
from jedic.ir.observing import tensor_values
from jedic.ir.probes import fragile_tensors
from jedic.passes.embed.deviation import head_error, network_input, tail_error
from jedic.passes.embed.ends import embed_stages, separate_resizing
from jedic.passes.outline import edges_of, embedding_of, sample_frame
from jedic.runtime.batches import rows

_GREY_LEVELS = 1.5  # OpenCV rounds its resize to bytes, and darknet's to a 32nd of a pixel
_TIES = 2e-3  # of a class map's pixels


@built_in(Extent.STAGES)
def embed(c: Compilation) -> None:
    """For --embed, put the pre- and post-processing around the network."""
    if c.recipe.embed and not c.is_embedded:
        _add_ends(c)
    if embedding_of(c.graph) is not None:  # perhaps by convert --embed
        c.assignments = separate_resizing(c.graph, c.placed())


def _add_ends(c: Compilation) -> None:
    stages, (outline, app) = c.placed(), c.outline
    c.keep_baseline()
    compare_graph(c)
    network, c.is_embedded = c.graph.copy() if c.reference else None, True
    c.assignments = embed_stages(c.graph, c.outline, c.recipe, stages)
    if network is None:
        return

    # The stages will be held to the bare network, with the NumPy code on either side of it.
    inputs, outputs = edges_of(c.graph)
    manifest = replace(outline, inputs=inputs, outputs=outputs, metadata=c.graph.metadata)
    embedded = open_application(manifest, TaskRequest(c.recipe.app))
    sample, entry = sample_frame(c.graph, manifest, embedded), network.inputs[0].name
    pixels = network_input(app, c.recipe.frame_size, sample[entry])
    if (levels := head_error(app, c.recipe.frame_size, sample[entry], pixels)) > _GREY_LEVELS:
        raise _fault(f"the embedded pre-processing is {levels:.3g} grey levels from the host's")
    names = {tensor.name for tensor in network.outputs}
    expected = tensor_values(network, names, {**c.sample, entry: pixels}, c.bench.libraries)
    may_tie = bool(fragile_tensors(network) & names)
    compare = partial(_compare_ends, c, manifest, embedded, expected, may_tie)
    c.reference = Reference(sample, {}, compare)


def _compare_ends(
    c: Compilation,
    manifest: Manifest,
    embedded: Application,
    expected: Tensors,
    may_tie: bool,
    found: Tensors,
) -> None:
    (outline, app), limits = c.outline, exactness(c.baseline.network.nodes)
    last = manifest.batch - 1, manifest.batch
    if embedded.task.embedding is not None and embedded.task.embedding.has_tail:
        error = tail_error(
            app, rows(outline, expected, *last), embedded, rows(manifest, found, *last)
        )
    else:
        error = max(partwise_error(found[n], x, limits.noise) for n, x in expected.items())
    if error > max(limits.tolerance, _TIES):
        finding = f"the results with --embed differ from those without by {error:.2%}"
        if not may_tie:
            raise _fault(finding)
        c.report.warnings.append(
            f"{finding}. The model rounds or sorts, so a tie can do that; check it."
        )


def _fault(finding: str) -> JedicError:
    return JedicError(
        f"{finding}, so no bundle was written.",
        "This is a fault in jedic. Compile without --embed, or regardless with --no-verify.",
    )
