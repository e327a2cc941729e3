"""`compile` and `convert`: from what the user named to what is left on disk."""

from __future__ import annotations

import gc
import logging
import shutil
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterable, Iterator

from jedic.bundle.draft import Draft
from jedic.bundle.manifest import Manifest
from jedic.bundle.reader import Bundle, files_of
from jedic.compiler.build.driver import build_plans
from jedic.compiler.compilation import Compilation, Pass
from jedic.compiler.options import Options
from jedic.compiler.passes import PASSES
from jedic.errors import InputError
from jedic.files import StrPath
from jedic.ir import Graph
from jedic.ir.wire import refuse_foreign_model
from jedic.models import load_model, model_files, model_name
from jedic.models.input_shapes import fix_inputs, parse_shapes
from jedic.overwriting import refuse_overwriting
from jedic.passes import embed, simplify
from jedic.passes.outline import batch_size
from jedic.runtime.host.libraries import check_onnxruntime

_RARELY = 200_000  # allocations between collections

_log = logging.getLogger(__name__)


def compile(model: StrPath | Graph, *, passes: Iterable[Pass] = PASSES, **options: Any) -> Bundle:
    """Compile a file, `zoo:NAME` or a graph into a bundle. A graph is left as it was.

    Every option of `jedic compile` is a keyword: `--input-shape` is `input_shape`, `-o` is
    `output`, and `--no-verify` is `verify=False`.
    """
    settings = Options.of(options)
    with Draft(settings.output or f"{model_name(model)}.jedic") as draft:
        _refuse_losing(model_files(model, settings.weights), draft, settings)
        with _collecting_rarely():
            manifest = _write_stages(model, passes, settings, draft)
        build_plans(draft, manifest, settings)  # with the graphs gone, as it needs the memory
        return draft.commit(manifest)


def _refuse_losing(model: list[StrPath], draft: Draft, options: Options) -> None:
    """A model may be a stage of the bundle that is to be replaced, or an earlier dump."""
    dumps = Path(options.dump_passes).glob("[0-9][0-9]-*.onnx") if options.dump_passes else ()
    for replaced in (*dumps, *(files_of(draft.previous) if draft.previous else ())):
        refuse_overwriting(replaced, model)


def _write_stages(
    model: StrPath | Graph, passes: Iterable[Pass], options: Options, draft: Draft
) -> Manifest:
    target = options.choose_target()
    options.choose_dla(target)  # refuses --max-loadables before the model takes any memory
    scratch = draft.folder / "stages/scratch"  # so a killed run's is cleared with its draft
    compilation = Compilation(source_graph(model, options), target, options, draft, scratch)
    compilation.run(passes)
    if compilation.manifest is None or not compilation.is_written:
        raise InputError("these passes write no bundle.", "End them as jedic.PASSES ends.")
    shutil.rmtree(scratch, ignore_errors=True)
    for warning in compilation.report.warnings:
        _log.warning("%s", warning)
    return compilation.manifest


def convert(model: StrPath | Graph, output: StrPath, **options: Any) -> Graph:
    """Save a model as simplified ONNX, and return that graph."""
    settings = Options.of(options)
    names = [settings.names] if isinstance(settings.names, (str, Path)) else []
    refuse_overwriting(output, [*model_files(model, settings.weights), *names])
    refuse_foreign_model(Path(output))
    graph = source_graph(model, settings)
    simplify(graph)
    of_task = {key: getattr(settings, key) for key in ("app", "app_options", "names")}
    if settings.embed:
        embed(graph, frame_size=settings.frame_size, top_k=settings.top_k, **of_task)
    elif any(of_task.values()):
        raise InputError(
            "a converted model has an application only if it is embedded.", "Add: --embed"
        )
    graph.save(output)
    return graph


def source_graph(model: StrPath | Graph, options: Options, *, shapes_only: bool = False) -> Graph:
    """Return a graph of our own for what the user named."""
    check_onnxruntime()  # now, as passes take its absence for a model that does not run
    shapes = parse_shapes(options.input_shape)
    # Twice, since a model's own batch is known only once it is loaded, and changing it runs it.
    options.embedding.check_batch(
        options.batch or next((x[0] for x in shapes.values() if len(x) == 4), 1)
    )
    if isinstance(model, Graph):
        graph = _own_copy(model, options)
    else:
        shape, batch = options.input_shape, options.batch
        graph = load_model(
            model, options.weights, shape, batch, options.classes, shapes_only=shapes_only
        )
    options.embedding.check_batch(batch_size(graph, options.batch))
    return graph


def _own_copy(model: Graph, options: Options) -> Graph:
    if options.weights is not None or options.classes is not None:
        raise InputError(
            "a graph already has its weights and classes.", "Give them to jedic.load instead."
        )
    graph = model.copy()
    graph.refresh()  # the user may have edited it through GraphSurgeon
    if options.batch is not None or options.input_shape is not None:
        fix_inputs(graph, parse_shapes(options.input_shape), options.batch)
    return graph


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
