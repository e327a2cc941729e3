"""`compile` and `convert`: from what the user named to what is left on disk."""

from __future__ import annotations

import gc
import logging
import shutil
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterable, Iterator

from jedic import limits
from jedic.bundle.draft import Draft
from jedic.bundle.manifest import RECIPE, Manifest
from jedic.bundle.reader import Bundle, files_of
from jedic.compiler.build.driver import build_plans
from jedic.compiler.compilation import Compilation, Extent, Pass
from jedic.compiler.passes import PASSES
from jedic.compiler.provenance import model_sha256, provenance, settled_recipe
from jedic.compiler.recipe_files import read_options, recipe_text, require_architecture
from jedic.errors import InputError
from jedic.files import StrPath, sha256
from jedic.ir import Graph
from jedic.ir.digests import architecture_digest
from jedic.ir.wire import refuse_foreign_model
from jedic.mapping import Split, kind_of
from jedic.models import lacks_weights, load_model, model_files, model_name
from jedic.models.input_shapes import fix_inputs, parse_shapes
from jedic.options import AUTO, Options, Recipe
from jedic.overwriting import refuse_overwriting
from jedic.passes import embed, simplify
from jedic.passes.int8.samples import Workbench
from jedic.passes.outline import batch_size
from jedic.progress import Overall, Step, no_progress
from jedic.runtime.host.libraries import check_onnxruntime
from jedic.runtime.machine import this_target
from jedic.runtime.registry import known_backend
from jedic.search.profiles import read_studies
from jedic.targets import TARGETS, Target, find_target

_BATCHES = 1, 2, 4, 8, 16, 32  # that --batch auto chooses from
_WORTH_DOUBLING = 1.05
_BEFORE_PLANS = 0.3  # of the time, where TensorRT builds them too
_RARELY = 200_000  # allocations between collections

_log = logging.getLogger(__name__)


def compile(model: StrPath | Graph, *, passes: Iterable[Pass] = PASSES, **options: Any) -> Bundle:
    """Compile a file, `zoo:NAME` or a graph into a bundle. A graph is left as it was.

    Every option of `jedic compile` is a keyword: `--input-shape` is `input_shape`, `-o` is
    `output`, and `--no-verify` is `verify=False`.
    """
    return compile_with(model, read_options(options), passes)


def compile_with(
    model: StrPath | Graph, options: Options, passes: Iterable[Pass] = PASSES
) -> Bundle:
    target, whole = choose_target(options), Overall(options.progress)
    builds_here = target.gpu and target.name == this_target().name
    with Draft(options.output or f"{model_name(model)}.jedic") as draft:
        refuse_losing(model, draft, options)
        with _collecting_rarely():
            own = replace(options, progress=whole.part(_BEFORE_PLANS if builds_here else 1))
            manifest = _write_stages(model, target, own, list(passes), draft)
        # With the graphs gone, as it needs the memory.
        build_plans(draft, manifest, replace(options, progress=whole.part(1)))
        return draft.commit(manifest)


def refuse_losing(model: StrPath | Graph, draft: Draft, options: Options) -> None:
    """A model may be a stage of the bundle that is to be replaced, or an earlier dump."""
    dumps = Path(options.dump_passes).glob("[0-9][0-9]-*.onnx") if options.dump_passes else ()
    for replaced in (*dumps, *(files_of(draft.previous) if draft.previous else ())):
        refuse_overwriting(replaced, model_files(model, options.weights))
    if draft.previous and draft.previous.has_edited_recipe:
        edited = draft.previous.path / RECIPE
        if options.recipe is None or sha256(Path(options.recipe)) != sha256(edited):
            raise InputError(
                f"{edited} has been edited, and would be replaced.",
                "Compile by it with --recipe, or move it away.",
            )


def _write_stages(
    model: StrPath | Graph, target: Target, options: Options, passes: list[Pass], draft: Draft
) -> Manifest:
    scratch = draft.folder / "stages/scratch"  # so a killed run's is cleared with its draft
    c = _begin(model, target, options, passes, scratch, draft)
    architecture, model_hash = (
        architecture_digest(c.graph),
        model_sha256(model, options.weights, c.graph),
    )
    if c.run().manifest is None or not c.is_written:
        raise InputError("these passes write no bundle.", "End them as jedic.PASSES ends.")
    assert c.manifest is not None
    c.manifest.provenance = provenance(c, model_hash)
    draft.file(RECIPE).write_text(recipe_text(settled_recipe(c), architecture), "utf-8")
    shutil.rmtree(scratch, ignore_errors=True)
    for warning in c.report.warnings:
        _log.warning("%s", warning)
    return c.manifest


@contextmanager
def dry_run(
    model: StrPath | Graph, target: Target, options: Options, passes: Iterable[Pass] = PASSES
) -> Iterator[Compilation]:
    """Yield a compilation that writes nothing, and has run no pass. It needs no weights file."""
    with tempfile.TemporaryDirectory(prefix="jedic-") as scratch, _collecting_rarely():
        yield _begin(model, target, options, list(passes), Path(scratch), None)


def _begin(
    model: StrPath | Graph,
    target: Target,
    options: Options,
    passes: list[Pass],
    scratch: Path,
    draft: Draft | None,
) -> Compilation:
    with options.blame("max_loadables", "backend"):  # before the model takes any memory
        options.dla(target)
        if options.backend is not None and options.target == "cpu":  # no build would look it up
            known_backend(options.backend)
    if options.batch == AUTO:
        options = reusable(options)
    recipe, bench = options.first_recipe(), Workbench.of(options, scratch)
    bench.progress.begin(Step.LOAD)
    if options.batch == AUTO:
        recipe = replace(recipe, batch=_choose_batch(model, target, options, passes, scratch))
    return _load(model, target, options, recipe, passes, bench, draft)


def _load(
    model: StrPath | Graph,
    target: Target,
    options: Options,
    recipe: Recipe,
    passes: list[Pass],
    bench: Workbench,
    draft: Draft | None,
) -> Compilation:
    # Real weights decide the stages too, as what overflows FP16 leaves the DLA.
    is_bare = options.weights is None and options.calibration is None and lacks_weights(model)
    shapes_only = draft is None and is_bare
    graph = source_graph(model, replace(options, batch=recipe.batch), shapes_only=shapes_only)
    options = replace(options, verify=False) if shapes_only else options
    return Compilation(graph, target, options, recipe, passes, bench, draft)


def _choose_batch(
    model: StrPath | Graph, target: Target, options: Options, passes: list[Pass], scratch: Path
) -> int:
    """Double it while that gains by the estimates. Then halve it until INT8's fallback fits too."""

    def fps(options: Options, batch: int) -> float:
        recipe, bench = replace(options.first_recipe(), batch=batch), Workbench.of(options, scratch)
        try:
            with logging_only_errors():
                c = _load(model, target, options, recipe, passes, bench, None).run(Extent.STAGES)
        except InputError:
            if batch == 1:
                raise
            return 0  # it is too slow, or the model takes no such batch
        return (c.report.estimated_fps or 0) * (
            (c.report.estimated_latency_ms or 0) <= options.latency_limit
        )

    options = replace(options, dump_passes=None)
    unchecked: dict[str, Any] = dict.fromkeys(
        ["calibration", "validation", "annotations", "max_loss"]
    )
    quick = replace(options, **unchecked, profile=None, verify=False, progress=no_progress)
    rates = {1: fps(quick, 1)}
    for half, batch in zip(_BATCHES, _BATCHES[1:]):
        if (rate := fps(quick, batch)) <= _WORTH_DOUBLING * rates[half]:
            break
        rates[batch] = rate
    is_unsure = options.max_latency is not None and options.calibration is not None
    return next(x for x in reversed(rates) if x == 1 or not is_unsure or fps(options, x))


def reusable(options: Options) -> Options:
    """Return options that serve many compilations, which an iterator of samples would not."""
    given: dict[str, Any] = {
        k: list(v) for k, v in vars(options).items() if isinstance(v, Iterator)
    }
    return replace(options, **given)


def choose_target(options: Options) -> Target:
    """The default is a profile's board, or this machine, or an Orin if this lacks a device."""
    if options.target is not None:
        return find_target(options.target)
    if options.profile is not None and (studies := read_studies(Path(options.profile))):
        return find_target(studies[-1].target)
    here, split = this_target(), options.split
    named = split.devices if isinstance(split, Split) else [["dla"]] if split else []
    wanted = {kind_of(device) for stage in named for device in stage}
    lacking = sorted(wanted - set(map(kind_of, here.devices)))
    if here.jetson or not lacking:
        return here
    _log.info(
        "this machine has no %s, so the target is orin. Choose another with --target.",
        " or ".join(kind.upper() for kind in lacking),
    )
    return TARGETS["orin"]


def convert(model: StrPath | Graph, output: StrPath, **options: Any) -> Graph:
    """Save a model as simplified ONNX, and return that graph."""
    settings = read_options(options)
    if settings.batch == AUTO:
        raise InputError("only compile can choose the batch.", "Give a number, like --batch 8.")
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
    with options.blame("input_shape"):
        shapes = parse_shapes(options.input_shape)
    # Twice, since a model's own batch is known only once it is loaded, and changing it runs it.
    _check_frames(options, options.batch or next((x[0] for x in shapes.values() if len(x) == 4), 1))
    if isinstance(model, Graph):
        graph = _own_copy(model, options)
    else:
        shape, batch = options.input_shape, options.batch
        graph = load_model(
            model, options.weights, shape, batch, options.classes, shapes_only=shapes_only
        )
    _check_frames(options, batch_size(graph, options.batch))
    require_architecture(graph, options)
    return graph


def _check_frames(options: Options, batch: int) -> None:
    width, height = options.frame_size or (1, 1)
    if (most := limits.TENSOR_ELEMENTS // (3 * width * height)) < batch:
        raise limits.OverLimit(
            f"a batch of {batch:,} frames of {width}x{height} is over the limit of "
            f"{limits.TENSOR_ELEMENTS:,} elements in a tensor.",
            f"Use a batch of at most {most:,}, or a smaller --frame-size.",
        )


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


@contextmanager
def logging_only_errors() -> Iterator[None]:
    """For compilations whose notes would only repeat those of the one that counts."""
    logger = logging.getLogger("jedic")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
