"""From what the user named to a compilation that is ready to run: its target, batch and graph."""

from __future__ import annotations

import gc
import logging
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Iterator, Sequence

from jedic import limits
from jedic.apps.tasks.settling import named_file
from jedic.bundle.draft import Draft
from jedic.compiler.compilation import Compilation, Extent, Pass
from jedic.compiler.passes import PASSES
from jedic.compiler.recipe_files import require_architecture
from jedic.errors import InputError
from jedic.ir import Graph
from jedic.mapping import Split, kind_of
from jedic.models import Model, lacks_weights, load_model
from jedic.models.input_shapes import parse_shapes
from jedic.options import AUTO, Options
from jedic.passes.embed.ends import keep_inner_tensors
from jedic.passes.int8.samples import Workbench
from jedic.passes.outline import batch_size
from jedic.progress import Step, no_progress
from jedic.runtime.host.libraries import check_onnxruntime
from jedic.runtime.loaders import known_backend
from jedic.runtime.machine import this_target
from jedic.search.profiles import read_studies
from jedic.targets import TARGETS, Target, find_target

_BATCHES = 1, 2, 4, 8, 16, 32  # that --batch auto chooses from
_WORTH_DOUBLING, _NEARLY_THE_BEST = 1.01, 0.97
_RARELY = 200_000  # allocations between collections

_log = logging.getLogger(__name__)


@contextmanager
def open_compilation(
    model: Model,
    target: Target,
    options: Options,
    passes: Sequence[Pass] = PASSES,
    draft: Draft | None = None,
    batch: int | None = None,
) -> Iterator[Compilation]:
    """Yield one that has run no pass. Without a draft, it needs no weights file.

    `batch` stands for --batch auto.
    """
    with options.locating("max_loadables", "backend"):  # before the model takes any memory
        options.dla(target)
        if options.backend is not None:
            known_backend(options.backend)
    folder = draft.folder if draft else None  # a killed run's scratch is cleared with its draft
    with tempfile.TemporaryDirectory(prefix="jedic-", dir=folder) as scratch, _collecting_rarely():
        recipe, bench = options.first_recipe(), Workbench.of(options, Path(scratch))
        bench.progress.begin(Step.LOAD)
        if options.batch == AUTO:
            options = reusable(options)
            recipe = replace(recipe, batch=batch or choose_batch(model, target, options, passes))
        # Real weights decide the stages too, as what overflows FP16 leaves the DLA.
        is_bare = options.weights is None and options.calibration is None and lacks_weights(model)
        if shapes_only := draft is None and is_bare:
            options = replace(options, verify=False)
        with options.locating("classes", "batch", "input_shape", if_named=True):
            loading = replace(options, batch=recipe.batch)
            graph = source_graph(model, loading, shapes_only=shapes_only)
        keep_inner_tensors(graph)
        c = Compilation(graph, target, options, recipe, passes, bench, draft)
        del graph  # or it would outlive the passes that replace it
        yield c


def choose_batch(
    model: Model, target: Target, options: Options, passes: Sequence[Pass] = PASSES
) -> int:
    """Take the smallest that is nearly the fastest. Halve it until INT8's fallback fits too."""
    options, refusals = replace(options, dump_passes=None), []

    def fps(options: Options, batch: int) -> float:
        try:
            with logging_only_errors(), open_compilation(
                model, target, options, passes, None, batch
            ) as c:
                return c.run(Extent.STAGES).report.estimated_fps or 0
        except InputError as error:  # it is too slow, or the model or profile has no such batch
            refusals.append(error)
            return 0

    no_samples = replace(options, calibration=None, validation=None, annotations=None)
    quick = replace(no_samples, max_loss=None, verify=False, progress=no_progress)
    rates: dict[int, float] = {}
    for batch in _BATCHES:
        if (rate := fps(quick, batch)) > _WORTH_DOUBLING * max(rates.values(), default=0):
            rates[batch] = rate
        elif rates:
            break
    if not rates:
        raise refusals[0]
    is_sure = options.max_latency is None or options.calibration is None
    enough = min(x for x, rate in rates.items() if rate >= _NEARLY_THE_BEST * max(rates.values()))
    smaller = (x for x in reversed(rates) if x <= enough)
    return next(x for x in smaller if is_sure or x == min(rates) or fps(options, x))


def reusable(options: Options) -> Options:
    """Return options that serve many compilations, which an iterator of samples would not."""
    once = {name: x for name, x in vars(options).items() if isinstance(x, Iterator)}
    return Options(**{**vars(options), **{name: list(x) for name, x in once.items()}})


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


def source_graph(model: Model, options: Options, *, shapes_only: bool = False) -> Graph:
    """Return a graph of our own for what the user named."""
    check_onnxruntime()  # now, as passes take its absence for a model that does not run
    with options.locating("input_shape"):
        shapes = parse_shapes(options.input_shape)
    # Twice, since a model's own batch is known only once it is loaded, and changing it runs it.
    _check_frames(options, options.batch or next((x[0] for x in shapes.values() if len(x) == 4), 1))
    given = options.weights, options.input_shape, options.batch, options.classes
    named = named_file(options.preprocess)
    graph = load_model(model, *given, shapes_only=shapes_only, configuration=named)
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
