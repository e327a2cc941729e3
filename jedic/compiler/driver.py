"""The order of a compilation."""

from __future__ import annotations

import logging
import tempfile
from dataclasses import fields
from pathlib import Path
from typing import Any, Callable, Sequence

from jedic import limits
from jedic.apps import configure
from jedic.compiler.build import build_plans
from jedic.compiler.checking import compare_with_source, record_self_test, run_stages
from jedic.compiler.options import Options
from jedic.compiler.placing import Placement, place_on_dla, start_placement
from jedic.compiler.planning import choose_target
from jedic.compiler.precision import Precision, check_int8_options
from jedic.compiler.source import source_graph
from jedic.compiler.stages import boundary_types, describe_stages, tensor_spec, write_stage
from jedic.errors import JedicError, suggest
from jedic.files import StrPath
from jedic.ir import Graph
from jedic.ir.evaluate import open_session
from jedic.ir.nodes import Array
from jedic.ir.samples import sample_inputs
from jedic.mapping import whole_number
from jedic.models import model_name
from jedic.passes import SIMPLIFY
from jedic.passes.int8.cache import write_cache
from jedic.passes.placement import honour_pins
from jedic.passes.splitting import split_stages
from jedic.runtime.bundle import Bundle
from jedic.runtime.draft import Draft
from jedic.runtime.manifest import Manifest, Report, TensorSpec
from jedic.targets import Target

CALIBRATION_CACHE = "stages/calibration.cache"

_log = logging.getLogger(__name__)


def compile(model: StrPath | Graph, **options: Any) -> Bundle:
    """Compile a file, `zoo:NAME` or a graph into a bundle. A graph is left as it was.

    Every option of `jedic compile` is a keyword: `--input-shape` is `input_shape`, `-o` is
    `output`, and `--no-verify` is `verify=False`.
    """
    settings = _settings(options)
    target = choose_target(settings)
    draft = Draft(settings.output or f"{model_name(model)}.jedic")
    graph = source_graph(model, settings)
    with draft, tempfile.TemporaryDirectory(prefix="jedic-") as scratch:
        manifest = _Compilation(graph, target, settings, draft).run(Path(scratch))
        del graph  # TensorRT's builder needs the memory
        build_plans(draft, manifest, settings)
        return draft.commit(manifest)


def convert(model: StrPath | Graph, output: StrPath, **options: Any) -> Graph:
    """Save a model as simplified ONNX, and return that graph."""
    graph = source_graph(model, _settings(options))
    graph.apply(*SIMPLIFY)
    graph.save(output)
    return graph


def _settings(options: dict[str, Any]) -> Options:
    known = [field.name for field in fields(Options)]
    for name in options.keys() - known:
        raise TypeError(f"unexpected keyword argument {name!r}. {suggest(name, known)}".strip())
    return Options(**options)


class _Compilation:
    def __init__(self, graph: Graph, target: Target, options: Options, draft: Draft) -> None:
        self._graph, self._target, self._options, self._draft = graph, target, options, draft
        self._report = Report()
        self._dumps = 0

    def run(self, scratch: Path) -> Manifest:
        options, report = self._options, self._report
        self._dump("import")
        placement = start_placement(self._graph, self._target, options, report)
        check_int8_options(options, placement.stages, has_scales=bool(placement.imported_ranges))
        manifest = self._outline()
        precision = Precision(self._graph, manifest, options, placement.imported_ranges, scratch)
        sample = sample_inputs(self._graph.inputs) if options.verify else None
        expected = self._run_source(sample) if sample is not None else None

        for simplify in SIMPLIFY:
            self._apply(simplify)
        stages = honour_pins(self._graph, placement.stages)
        precision.check_cache(self._graph)
        # Before the DLA's rules, which send what needs FP32 to the GPU.
        precision.keep_overflows_in_fp32(self._graph, stages, sample if expected else None)
        if any(stage.on_dla for stage in stages):
            self._graph, stages = place_on_dla(self._graph, stages, self._target, options, report)
            self._dump("fit_to_dla")
        # After the rewrites, whose tensors need ranges too.
        if any(stage.precision == "int8" for stage in stages):
            ranges = precision.quantize(self._graph, stages)
            write_cache(self._draft.file(CALIBRATION_CACHE), ranges, self._target.tensorrt)
            manifest.calibration_cache = CALIBRATION_CACHE
            self._dump("quantize")

        self._write_stages(manifest, placement._replace(stages=stages))
        if sample is not None and expected is not None:
            self._verify(manifest, sample, expected)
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

    def _outline(self) -> Manifest:
        """Return the manifest as far as it is known before there are stages."""
        graph, options = self._graph, self._options
        inputs = [tensor_spec(tensor) for tensor in graph.inputs]
        outputs = [tensor_spec(tensor) for tensor in graph.outputs]
        metadata = {k: v for k, v in graph.metadata.items() if not k.startswith("int8_")}
        application = configure(
            inputs,
            outputs,
            metadata,
            graph.properties,
            app=options.app,
            names=options.names,
            options=options.app_options,
        )
        manifest = Manifest(
            model=graph.name,
            target=str(self._target),
            backend=options.backend,
            batch=_batch_size(inputs, outputs),
            inputs=inputs,
            outputs=[],
            stages=[],
            metadata={**metadata, "application": application},
            report=self._report,
        )
        manifest.outputs = outputs
        if options.buffers is not None:
            manifest.buffers = whole_number("--buffers", options.buffers, 1, limits.BUFFERS)
        if options.workspace is not None:
            manifest.workspace = whole_number("--workspace", options.workspace, 1, 2**24)
        return manifest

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

    def _write_stages(self, manifest: Manifest, placement: Placement) -> None:
        graphs = split_stages(self._graph, len(placement.stages))
        manifest.stages = describe_stages(graphs, placement.stages, placement.cut_layers)
        for index, (stage, graph) in enumerate(zip(manifest.stages, graphs)):
            write_stage(self._draft, stage, graph)
            self._dump(f"stage{index}", graph)
        edges = [tensor.name for tensor in (*manifest.inputs, *manifest.outputs)]
        manifest.boundaries = boundary_types(graphs, placement.stages, edges)

    def _verify(
        self, manifest: Manifest, sample: dict[str, Array], expected: dict[str, Array]
    ) -> None:
        report, plugins = self._report, self._options.libraries
        tensors = run_stages(self._draft, manifest, sample, plugins, quantized=False)
        approximated = any(rewrite.max_error is not None for rewrite in report.rewrites)
        report.error, warning = compare_with_source(
            self._graph, tensors, expected, approximated=approximated
        )
        report.warnings += [warning] if warning else []
        if any(stage.reference for stage in manifest.stages):
            tensors = run_stages(self._draft, manifest, sample, plugins, quantized=True)
        record_self_test(self._draft, manifest, tensors)


def _batch_size(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int:
    """Return the first dimension, if every input and output can be divided along it."""
    if any(len(tensor.shape or ()) < 2 for tensor in inputs):
        return 1
    firsts = [(tensor.shape or (1,))[0] or 0 for tensor in (*inputs, *outputs)]
    return firsts[0] if inputs and all(n % firsts[0] == 0 for n in firsts) else 1
