"""The order of a compilation."""

from __future__ import annotations

import gc
import logging
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

from jedic.apps import open_application
from jedic.compiler.boundaries import boundary_types
from jedic.compiler.build import build_plans
from jedic.compiler.checking import compare_with_source, record_self_test, run_stages
from jedic.compiler.estimating import add_estimates, resolve_auto
from jedic.compiler.frames import FrameReader
from jedic.compiler.options import Options
from jedic.compiler.outline import batch_size, outline, sample_frame
from jedic.compiler.placing import place_on_dla, start_placement
from jedic.compiler.planning import choose_target, is_auto
from jedic.compiler.precision import Precision, check_int8_options
from jedic.compiler.source import source_graph
from jedic.compiler.stages import describe_stages, write_stage
from jedic.compiler.tables import write_table
from jedic.errors import JedicError, suggest
from jedic.files import StrPath, refuse_overwriting
from jedic.ir import Graph
from jedic.ir.evaluate import open_session
from jedic.ir.nodes import Array
from jedic.mapping import Assignment
from jedic.models import model_files, model_name
from jedic.passes import SIMPLIFY
from jedic.passes.cpu import channel_block, optimize_for_cpu
from jedic.passes.half import widen_to_float32
from jedic.passes.int8.dequantizing import is_quantized
from jedic.passes.placement import honour_pins
from jedic.passes.splitting import split_stages
from jedic.runtime.bundle import Bundle
from jedic.runtime.compare import relative_error
from jedic.runtime.draft import Draft
from jedic.runtime.manifest import Manifest, Report
from jedic.targets import Target

CALIBRATION_CACHE = "stages/calibration.cache"
_RARELY = 200_000  # allocations between collections

_log = logging.getLogger(__name__)


def compile(model: StrPath | Graph, **options: Any) -> Bundle:
    """Compile a file, `zoo:NAME` or a graph into a bundle. A graph is left as it was.

    Every option of `jedic compile` is a keyword: `--input-shape` is `input_shape`, `-o` is
    `output`, and `--no-verify` is `verify=False`.
    """
    settings = _settings(options)
    target = choose_target(settings)
    draft = Draft(settings.output or f"{model_name(model)}.jedic")
    with draft:
        # Inside the draft, which the next run clears away if this one is killed.
        with tempfile.TemporaryDirectory(dir=draft.folder) as scratch, _collecting_rarely():
            compilation = _Compilation(source_graph(model, settings), target, settings, draft)
            manifest = compilation.run(Path(scratch))
        del compilation  # TensorRT's builder needs the memory
        build_plans(draft, manifest, settings)
        return draft.commit(manifest)


def convert(model: StrPath | Graph, output: StrPath, **options: Any) -> Graph:
    """Save a model as simplified ONNX, and return that graph."""
    settings = _settings(options)
    refuse_overwriting(output, model_files(model, settings.weights))
    graph = source_graph(model, settings)
    graph.apply(*SIMPLIFY)
    graph.save(output)
    return graph


def _settings(options: dict[str, Any]) -> Options:
    known = [field.name for field in fields(Options)]
    for name in options.keys() - known:
        raise TypeError(f"unexpected keyword argument {name!r}. {suggest(name, known)}".strip())
    return Options(**options)


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """A graph is a great many small objects, which Python's collector would walk over and over."""
    young, *older = gc.get_threshold()
    if not 0 < young < _RARELY:  # it is off, or another compilation will restore it
        yield
        return
    gc.set_threshold(_RARELY, *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


class _Compilation:
    def __init__(self, graph: Graph, target: Target, options: Options, draft: Draft) -> None:
        self._report = report = Report()
        if is_auto(options.split):
            batch = batch_size(graph, options)
            options = resolve_auto(graph, target, options, report, batch)
        self._graph, self._target, self._options, self._draft = graph, target, options, draft
        self._manifest = outline(graph, target, options)
        self._manifest.report = report
        self._dumps = 0

    def run(self, scratch: Path) -> Manifest:
        options, manifest, report = self._options, self._manifest, self._report
        self._dump("import")
        settings = manifest.metadata["application"]
        app = open_application(
            settings, manifest.inputs, manifest.outputs, app=options.app, scoring=True
        )
        sample = sample_frame(self._graph, manifest, app) if options.verify else None
        expected = self._run_source(sample) if sample is not None else None
        was_quantized = is_quantized(self._graph)
        placement = start_placement(self._graph, self._target, options, report)
        if sample and expected and was_quantized and not is_quantized(self._graph):
            expected = self._run_dequantized(sample, expected)
        check_int8_options(options, placement.stages, has_scales=bool(placement.imported.ranges))
        reader = FrameReader(app, manifest, scratch)
        precision = Precision(self._graph, placement.imported, reader, options, report)

        for simplify in SIMPLIFY:
            self._apply(simplify)
        if any(stage.precision == "int8" for stage in placement.stages):
            self._apply(widen_to_float32)  # opset 17 quantizes nothing else
        stages = honour_pins(self._graph, placement.stages)
        precision.check_cache(self._graph)
        # Before the DLA's rules, which send what needs FP32 to the GPU.
        precision.keep_overflows_in_fp32(self._graph, stages, sample if expected else None)
        source = self._graph  # fitting to the DLA works on a copy
        if any(stage.on_dla for stage in stages):
            self._graph, stages = place_on_dla(self._graph, stages, self._target, options, report)
            self._dump("fit_to_dla")
        # After the rewrites, whose tensors need ranges too.
        if any(stage.precision == "int8" for stage in stages):
            table = precision.quantize(self._graph, stages)
            write_table(self._draft.file(CALIBRATION_CACHE), table, self._target.tensorrt)
            manifest.calibration_cache = CALIBRATION_CACHE
            self._dump("quantize")

        self._write_stages(source, stages, placement.cut_layers)
        if sample is not None and expected is not None:
            self._verify(sample, expected)
        for warning in report.warnings:
            _log.warning("%s", warning)
        return manifest

    def _apply(self, run: Callable[[Graph], None]) -> None:
        run(self._graph)
        try:
            self._graph.check()
        except JedicError as error:
            raise JedicError(
                f"pass {run.__name__} broke the graph: {error.message}",
                "This is a fault in jedic. --dump-passes DIR shows the graph after each pass.",
            ) from error
        self._dump(run.__name__)

    def _dump(self, name: str, graph: Graph | None = None) -> None:
        if self._options.dump_passes is not None:
            path = Path(self._options.dump_passes) / f"{self._dumps:02}-{name}.onnx"
            (graph or self._graph).copy().save(path)
            self._dumps += 1

    def _run_source(self, sample: dict[str, Array]) -> dict[str, Array] | None:
        graph = self._graph
        try:
            return open_session(
                graph.nodes,
                graph.inputs,
                graph.outputs,
                graph.opsets,
                plugins=self._options.libraries,
            ).run(sample)
        except JedicError as error:
            self._report.warnings.append(
                "the stages were not verified, and there is no self-test, because the source "
                f"model does not run here. {error.message} If it has custom operators, give "
                "their library with --plugin."
            )
            return None

    def _run_dequantized(
        self, sample: dict[str, Array], quantized: dict[str, Array]
    ) -> dict[str, Array] | None:
        """The stages are held to the float model, so say how far that is from the given one."""
        floats = self._run_source(sample)
        error = max(relative_error(x, quantized[name]) for name, x in (floats or quantized).items())
        _log.info(
            "in float, the model is %.1f%% from its quantized self (relative L2).", 100 * error
        )
        return floats

    def _write_stages(
        self, source: Graph, stages: Sequence[Assignment], cut_layers: Sequence[int]
    ) -> None:
        manifest = self._manifest
        graphs = split_stages(self._graph, len(stages))
        manifest.stages = describe_stages(graphs, stages, cut_layers)
        edges = [tensor.name for tensor in (*manifest.inputs, *manifest.outputs)]
        manifest.boundaries = boundary_types(graphs, stages, edges)
        add_estimates(
            source,
            graphs,
            manifest.stages,
            self._target,
            self._options,
            self._report,
            manifest.batch,
        )
        for graph, stage in zip(graphs, stages):
            if stage.on_cpu and stage.precision == "fp32":
                optimize_for_cpu(graph, None if self._target.jetson else channel_block())
        with ThreadPoolExecutor(4) as pool:  # most of the time goes to the disk
            list(pool.map(partial(write_stage, self._draft), manifest.stages, graphs))
        for index, graph in enumerate(graphs):
            self._dump(f"stage{index}", graph)

    def _verify(self, sample: dict[str, Array], expected: dict[str, Array]) -> None:
        manifest, report, plugins = self._manifest, self._report, self._options.libraries
        tensors = run_stages(self._draft, manifest, sample, plugins, quantized=False)
        approximated = any(rewrite.max_error is not None for rewrite in report.rewrites)
        report.error, warning = compare_with_source(
            self._graph, tensors, expected, approximated=approximated
        )
        report.warnings += [warning] if warning else []
        if any(stage.reference for stage in manifest.stages):
            tensors = run_stages(self._draft, manifest, sample, plugins, quantized=True)
        record_self_test(self._draft, manifest, tensors)
