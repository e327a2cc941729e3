"""`jedic plan`: several networks on one board, mapped together and compiled that way."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Sequence

import numpy as np

from jedic.arrays import Array
from jedic.bundle.manifest import Manifest
from jedic.bundle.reader import Bundle
from jedic.compiler.compilation import Extent
from jedic.compiler.compiling import compile_with
from jedic.compiler.decisions import decide, planner_for
from jedic.compiler.opening import choose_target, logging_only_errors, open_compilation, reusable
from jedic.compiler.recipe_files import read_options
from jedic.errors import InputError, JedicError, wrong_kind
from jedic.files import StrPath
from jedic.mapping import Mapping, default_buffers
from jedic.models import Model, model_name
from jedic.options import AUTO, OF_ONE_MODEL, Options, keywords_of
from jedic.passes.int8.fp16_fallback import OverBudget
from jedic.progress import Overall
from jedic.search.costs import DEVICES, CostModel
from jedic.search.sharing import Offers, offers, share
from jedic.search.space import has_int8, in_any_precision
from jedic.targets import TARGETS, Target
from jedic.wording import about, counted

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlannedModel:
    model: str
    split: str
    precision: str  # of each stage, joined by colons
    streams: str
    rate: float | None  # images/s that were asked for
    estimated_fps: float  # when all rates change by one factor, until the board is full
    estimated_alone_fps: float  # with the board to itself, and its best mapping for that
    dla_loadables: int
    bundle: Bundle | None


@dataclass(frozen=True)
class BoardPlan:
    target: str
    models: list[PlannedModel]
    headroom: float | None  # by what factor all rates could rise; below 1, they cannot be met
    busy: dict[str, float]  # the share of the time for which each device works, at the rates
    host_busy: float  # the same for pre- and post-processing, if one process runs them all

    def require_met(self) -> None:
        """Raise JedicError, saying how close the rates come, unless all are met."""
        if self.headroom is None or self.headroom >= 1:
            return
        beyond = [x for x in self.models if x.estimated_alone_fps < (x.rate or 0)]
        raise JedicError(
            f"the rates cannot be met together: each is estimated to reach {self.headroom:.0%}.",
            *(
                f"Even alone, {x.model} reaches about {about(x.estimated_alone_fps)} of "
                f"{x.rate:g} images/s."
                for x in beyond
            ),
            "Lower a rate, or use INT8, a smaller input or a larger board.",
        )


class _Network(NamedTuple):
    source: Model
    options: Options  # with its batch
    alone: Mapping  # as `compile` chooses it
    offers: Offers


def plan(
    models: Sequence[Model],
    rates: Sequence[float] = (),
    *,
    output: StrPath | None = None,
    **of_compile: Any,
) -> BoardPlan:
    """Do what `jedic plan` does. Further keywords are `compile`'s, and hold for every model.

    Without `rates` all get the same, as high as can be. With `output` they are compiled into it.
    """
    if not isinstance(models, Sequence) or isinstance(models, str):
        raise wrong_kind(models, "a list of models", "Give them like [first, second].")
    options = _options(models, of_compile)
    wanted, whole = _rates(rates, len(models)), Overall(options.progress)
    target = choose_target(options)
    target = TARGETS["orin"] if options.target is None and not target.jetson else target
    options, model = replace(options, target=str(target)), CostModel(target)
    shares = (1 / left for left in range(2 * len(models), 0, -1))
    networks = [
        _network(each, target, replace(options, progress=whole.part(next(shares))))
        for each in models
    ]
    dla = options.dla(target)
    rows = share([x.offers for x in networks], wanted, model, dla.loadables_per_core if dla else 0)
    assert rows is not None  # the GPU takes any network
    chosen = [network.offers.mappings[row] for network, row in zip(networks, rows)]
    chosen = [networks[0].alone] if len(networks) == 1 else chosen

    places = [None] * len(models) if output is None else _bundle_paths(models, Path(output))
    made = []
    for network, mapping, place in zip(networks, chosen, places):
        own = replace(network.options, progress=whole.part(next(shares)))
        made.append(_make(network.source, target, own, mapping, place))
    mappings, manifests, bundles = zip(*made)
    loads = sum(rate * _loads(manifest) for rate, manifest in zip(wanted, manifests))
    headroom = 1e3 / float(model.period(np.asarray(loads)))
    planned = [
        PlannedModel(
            model=model_name(network.source),
            split=str(mapping),
            precision=":".join(stage.precision for stage in mapping.stages),
            streams=":".join(str(stage.streams) for stage in mapping.stages),
            rate=rate if rates else None,
            estimated_fps=rate * headroom,
            estimated_alone_fps=1e3 / float(model.period(network.offers.loads).min()),
            dla_loadables=sum(stage.loadables for stage in manifest.stages),
            bundle=bundle,
        )
        for network, mapping, rate, manifest, bundle in zip(
            networks, mappings, wanted, manifests, bundles
        )
    ]
    scale = 1 if rates else headroom
    busy = {device: float(ms * scale / 1e3) for device, ms in zip(DEVICES, np.asarray(loads)) if ms}
    host = sum(
        r * scale / (m.report.estimated_host_fps or math.inf) for r, m in zip(wanted, manifests)
    )
    return BoardPlan(str(target), planned, headroom if rates else None, busy, host)


def _options(models: Sequence[Model], of_compile: dict[str, Any]) -> Options:
    if not models:
        raise InputError("plan takes a list of models.", "Give one or more.")
    for name in (name for name in OF_ONE_MODEL if of_compile.get(name)):
        raise InputError(
            f"{name} belongs to one model, and plan takes several.",
            "Give plan a loaded graph, or compile that model by itself with the planned split.",
        )
    return reusable(read_options({**of_compile, "split": AUTO}))


def _rates(rates: Sequence[float], count: int) -> list[float]:
    if len(rates) not in (0, 1, count):
        raise InputError(
            f"there are {len(rates)} rates for {counted(count, 'model')}.",
            "Give one --rate for each, in their order, or one for all.",
        )
    for rate in (rate for rate in rates if not 0 < rate < math.inf):
        raise InputError(f"--rate cannot be {rate}.", "Give images a second, like 30.")
    return [*map(float, rates or [1])] * (count // (len(rates) or 1))


def _network(source: Model, target: Target, options: Options) -> _Network:
    """Choosing for the network alone also shows what INT8 costs it, and whether that pays."""
    with logging_only_errors(), open_compilation(source, target, options) as c:
        planner = planner_for(c.run(Extent.SOURCE))
        alone, space = decide(c, planner), planner.space
        space.orders = [x for x in space.orders if has_int8(alone.order) or not has_int8(x)]
        found = offers(space, planner.model, c.outline.manifest.batch, planner.embedded_ms)
    return _Network(source, replace(options, batch=c.recipe.batch), alone.mapping, found)


def _bundle_paths(models: Sequence[Model], folder: Path) -> list[Path]:
    """Models of one name are told apart by their places in the list."""
    names = [*map(model_name, models)]
    return [folder / f"{x}{f'-{i}' * (names.count(x) > 1)}.jedic" for i, x in enumerate(names)]


def _make(
    source: Model, target: Target, options: Options, mapping: Mapping, path: Path | None
) -> tuple[Mapping, Manifest, Bundle | None]:
    """Compile a network, or without a path go through the motions, so as to price the outcome."""
    buffers = options.buffers or default_buffers(mapping.stages)
    given = replace(options, **keywords_of(mapping), buffers=buffers, output=path)
    try:
        if path is not None:
            bundle = compile_with(source, given)
            return mapping, bundle.manifest, bundle
        with open_compilation(source, target, given) as c:
            return mapping, c.needs(c.run(Extent.STAGES).manifest, "describe"), None
    except OverBudget:
        if not options.any_precision:
            raise
    _log.info(
        "INT8 loses more accuracy than --max-loss allows, so %s is in float.", model_name(source)
    )
    in_float = Mapping(next(in_any_precision(mapping.stages)), mapping.cuts)
    return _make(
        source,
        target,
        replace(options, calibration=None, validation=None, annotations=None, max_loss=None),
        in_float,
        path,
    )


def _loads(manifest: Manifest) -> Array:
    return np.array([manifest.report.estimated_loads.get(x, 0) / manifest.batch for x in DEVICES])
