"""The passes of a compilation, and their order. Each joins a part of `jedic.passes` to the rest."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec

from jedic.apps.tasks.registry import TaskRequest, open_application
from jedic.apps.tasks.storing import read_task, with_task
from jedic.board.cpu import is_x86
from jedic.compiler.compilation import Compilation, Extent, Pass, built_in
from jedic.compiler.decisions import record_choice, search
from jedic.compiler.embedding import embed
from jedic.compiler.preparation import fit_to_dla, guard_fp16, honour_pins, pin, place, simplify
from jedic.compiler.quantization import dequantize, float_heads, quantize, read_calibration, review
from jedic.compiler.stage_files import describe_stages, write_stage
from jedic.compiler.verification import run_source, verify
from jedic.passes.cpu import optimize_for_cpu
from jedic.passes.int8.range_table import write_table
from jedic.passes.outline import edges_of, embedding_of, tensor_spec
from jedic.passes.partition.stages import boundary_types, split_stages
from jedic.progress import Step
from jedic.search.estimate import blank_layers, on_the_gpu, record_estimates
from jedic.search.host import record_host
from jedic.search.losses import by_layer

CALIBRATION_CACHE = "stages/calibration.cache"


@built_in(Extent.STAGES)
def split(c: Compilation) -> None:
    """Cut the graph into `stages`."""
    c.stages = split_stages(c.graph, c.placed())


@built_in(Extent.STAGES)
def describe(c: Compilation) -> None:
    """Make the manifest, with the types between stages and the estimates."""
    stages, recipe, baseline, report = c.needs(c.stages, "split"), c.recipe, c.baseline, c.report
    c.precedes(c.is_written, "write")
    (inputs, outputs), embedding = edges_of(c.graph), embedding_of(c.graph)
    known = {
        (tensor.name, tensor.shape, tensor.dtype): tensor for tensor in c.outline.manifest.outputs
    }
    outputs = [known.get((t.name, t.shape, t.dtype), t) for t in outputs]  # with their batch axes
    resized = [t for t in c.graph.outputs if embedding and t.name == embedding.resized]
    # A spare output that the DLA hands to the tail keeps the narrow type of a boundary.
    crossing = {tensor.name for stage in stages for tensor in stage.graph.inputs}
    edges = [t.name for t in (*inputs, *outputs)]
    edges += [t.name for t in c.graph.outputs if t.name not in crossing]
    task = read_task(c.graph.metadata) if c.is_embedded else c.outline.task
    c.manifest = manifest = msgspec.structs.replace(
        c.outline.manifest,
        target=str(c.target),
        backend=recipe.backend,
        workspace=recipe.workspace,
        buffers=recipe.buffers,
        inputs=inputs,
        outputs=outputs,
        resized=[*map(tensor_spec, resized)],
        stages=describe_stages(stages, [x.layer for x in c.mapping.cuts if x.layer is not None]),
        boundaries=boundary_types(stages, edges, all_have_ranges=c.table is None),
        metadata=with_task(c.outline.manifest.metadata, task),
        report=report,
        profile=baseline.costs.stored(),
    )
    report.layers = blank_layers(baseline.network)
    record_estimates(manifest, stages, baseline.costs, float_heads(c))
    noise = {rules: by_layer(x, len(report.layers)) for rules, x in baseline.sensitivities.items()}
    for layer in report.layers if noise else ():
        own = noise.get("dla" if "dla" in layer.device else "gpu", next(iter(noise.values())))
        layer.sensitivity = float(own[layer.index])
    precision = max(manifest.stages, key=lambda stage: stage.macs).precision
    if any(stage.on_dla for stage in c.assignments):
        alone = on_the_gpu(baseline.with_ends(c.outline, recipe), precision, baseline.costs)
        report.estimated_gpu_only_fps = alone.throughput.fps(manifest.batch)
    record_host(open_application(manifest, TaskRequest(recipe.app)), manifest, c.target)
    record_choice(c, precision)
    if (latency := report.estimated_latency_ms or 0) > c.options.latency_limit:
        report.warnings.append(
            f"the estimated latency, {latency:.3g} ms, is above --max-latency. "
            "Use fewer --buffers, or --split auto."
        )


@built_in(Extent.FILES)
def write(c: Compilation) -> None:
    """Save the stages, those for the CPU in the form that runs fastest there."""
    manifest, draft = c.needs(c.manifest, "describe"), c.needs(c.draft, "compile")
    c.bench.progress.begin(Step.WRITE)
    if c.uses_int8:
        write_table(draft.file(CALIBRATION_CACHE), c.needs(c.table, "quantize"), c.target.tensorrt)
        manifest.calibration_cache = CALIBRATION_CACHE
    for graph, stage in c.stages:
        if stage.on_cpu and stage.precision == "fp32":
            optimize_for_cpu(graph, is_x86() and not c.target.jetson)
    with ThreadPoolExecutor(4) as pool:  # most of the time goes to the disk
        list(pool.map(partial(write_stage, draft), manifest.stages, (s.graph for s in c.stages)))
    c.is_written = True


PASSES: tuple[Pass, ...] = (
    run_source,  # before anything has changed it
    search,
    place,  # on the graph as imported, so that a cut means what it does in the user's file
    dequantize,
    pin,  # before any fusion, which stops at a cut or a pin
    read_calibration,
    simplify,
    honour_pins,
    guard_fp16,  # before the DLA's rules, which send FP32 to the GPU
    fit_to_dla,
    review,  # after the rewrites, whose tensors are rounded too
    quantize,
    embed,  # so late that the network is placed and quantized just as it is without
    split,
    describe,
    write,
    verify,
)
