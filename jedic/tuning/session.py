"""One run of `jedic tune`: from the options to the winning bundle, with nothing lost on the way."""

from __future__ import annotations

import glob
import hashlib
import logging
import math
import os
import shutil
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterator, NamedTuple, Sequence

import msgspec
import numpy as np

from jedic import migrations
from jedic.apps import Source
from jedic.apps.io.listing import list_files
from jedic.apps.tasks.settling import is_file
from jedic.board.cpu import available_cores
from jedic.board.jetson import power_mode
from jedic.bundle.draft import Draft
from jedic.bundle.reader import Bundle
from jedic.bundle.report import Candidate
from jedic.compiler.compilation import Compilation, Extent
from jedic.compiler.compiling import refuse_losing
from jedic.compiler.decisions import decide, planner_for
from jedic.compiler.opening import choose_batch, open_compilation, reusable
from jedic.compiler.recipe_files import read_options
from jedic.errors import InputError, choose
from jedic.files import StrPath, cannot_write, locked, sha256, walk_files
from jedic.mapping import Mapping, default_buffers
from jedic.models import Model, model_name
from jedic.models.calibration_cache import is_cache
from jedic.options import AUTO, OF_STAGES, Options
from jedic.passes.int8.fp16_fallback import OverBudget
from jedic.runtime.intake import worker_counts
from jedic.runtime.machine import this_target
from jedic.search.costs import InFlight
from jedic.search.planner import SHOWN
from jedic.search.profiles import Setting, Study, Trial, fingerprint, read_studies, write_studies
from jedic.search.space import SearchSpace, has_int8
from jedic.targets import Target, find_target
from jedic.tuning.corrections import correct
from jedic.tuning.rig import Machine, copy_bundle, has_power_meter
from jedic.tuning.tuner import Goal, Tunable, Tuner

# The options that change what a trial measures, or which settings may be tried.
_CONDITIONS = (
    "app", "app_options", "backend", "buffers", "exact", "layer_precision", "max_loadables",
    "max_loss", "pin", "strict", "workspace", *OF_STAGES, "fp16_fallback", "preprocess",
)  # fmt: skip

_log = logging.getLogger(__name__)


class Tuned(NamedTuple):
    bundle: Bundle
    best: Trial
    default: Trial
    profile: Path


def tune(
    model: Model,
    inputs: Sequence[StrPath] = (),
    *,
    budget: float = 10.0,
    objective: str = "fps",
    fresh: bool = False,
    **of_compile: Any,
) -> Tuned:
    """Do what `jedic tune` does. `budget` is in minutes; further keywords are `compile`'s."""
    options = reusable(read_options(of_compile))
    if not 0 < budget < math.inf:
        raise InputError(f"--budget cannot be {budget}.", "Give minutes, like 10 or 0.5.")
    energy = choose("objective", objective, ("fps", "energy")) == "energy"
    if energy and not has_power_meter():
        raise InputError(
            "--objective energy needs tegrastats, which comes with a Jetson and is not here.",
            "Leave it out to tune for images/s.",
        )
    if inputs:
        Source(inputs)  # refuses what it cannot list, before any long work
    target = this_target() if options.target is None else find_target(options.target)
    output = Path(options.output or f"{model_name(model)}.jedic")
    refuse_losing(model, Draft(output), options)  # a draft refuses a place that is no bundle's
    profile = Path(options.profile or output.resolve().with_suffix(".profile.json"))
    with _scratch_folder(output) as folder:
        estimating = replace(options, profile=None, dump_passes=None)
        batch = choose_batch(model, target, estimating) if options.batch == AUTO else options.batch
        # The limit on latency is for the measurements to judge.
        with open_compilation(
            model, target, replace(estimating, batch=batch, max_latency=None)
        ) as c:
            space, tunable, default = _plan(c.run(Extent.SOURCE))
        options = replace(options, target=str(target), batch=batch)
        space.in_flight = InFlight(options.buffers, options.latency_limit)
        goal = Goal(energy, options.latency_limit)
        study = _open_study(profile, space, target, _conditions(options, inputs), fresh=fresh)
        machine = Machine(model, options, inputs, folder, 60 * budget)
        tuner = Tuner(space, target, study, machine, goal, tunable, lambda: _save(profile, study))
        try:
            best = tuner.typical(tuner.tune(default))
        except KeyboardInterrupt:
            _log.info("interrupted. The same command goes on from what has been measured.")
            raise
        _save(profile, study)
        _check(best, goal, profile, out_of_time=tuner.out_of_time)
        try:
            winner = machine.finish(best.setting, profile)
        except OverBudget:
            if not options.any_precision:
                raise
            _log.info("INT8 loses more accuracy than --max-loss allows, so it is not used.")
            in_float = (x for x in study.trials if not has_int8(x.setting.stages(study.precision)))
            best = max((tuner.typical(x.setting) for x in in_float), key=goal.merit)
            winner = machine.finish(best.setting, profile)
        winner.manifest.report.candidates = _candidates(tuner, study, goal, best, default)
        bundle = copy_bundle(winner, output, winner.manifest)
    return Tuned(bundle, best, tuner.typical(default), profile)


def _plan(c: Compilation) -> tuple[SearchSpace, Tunable, Setting]:
    """A split without cuts keeps its devices, and one with cuts keeps those too."""
    options, split, planner = c.options, c.recipe.split, planner_for(c)
    space, orders = planner.space, planner.space.orders
    mapping = Mapping(orders[0])
    if options.any_precision:  # which also shows what INT8 costs
        chosen = decide(c, planner)
        mapping = mapping if split is None else chosen.mapping
    elif split is not None:
        mapping = c.rehearsal(c.recipe).run(Extent.NETWORK).mapping
    if split is not None:
        orders = [] if split.cuts or options.any_precision else [mapping.stages]
    precisions = tuple(stage.precision for stage in mapping.stages)
    default = Setting(
        mapping.split,
        tuple(stage.streams for stage in mapping.stages),
        options.buffers or default_buffers(mapping.stages),
        *worker_counts(None),
        precisions=precisions if options.any_precision else (),
    )
    any_streams = options.streams is None
    return space, Tunable(orders, split is None, any_streams, options.buffers is None), default


def _conditions(options: Options, inputs: Sequence[StrPath]) -> dict[str, Any]:
    """Return all that a trial depends on, but for options that are at their defaults."""
    values, defaults = vars(options), vars(Options())
    facts = {name: values[name] for name in _CONDITIONS if values[name] != defaults[name]}
    facts.update(inputs=list(map(str, inputs)), cores=available_cores(), power_mode=power_mode())
    if is_file(options.preprocess):
        facts["preprocess"] = str(options.preprocess)
    if options.split not in (None, AUTO):
        facts["split"] = str(options.split)
    if options.calibration is not None:  # it decides which layers stay in FP16
        facts.update({x: _content(values[x]) for x in ("calibration", "validation")})
        facts["annotations"] = _labels(options.annotations)
        facts["calibration_method"] = options.calibration_method
    if options.embed:
        facts["embedding"] = options.frame_size, options.top_k
    return facts


def _labels(given: StrPath | None) -> list[str] | None:
    if given is None:
        return None
    files = sorted(walk_files(Path(given))) if Path(given).is_dir() else [Path(given)]
    return [sha256(file) for file in files if file.is_file()]


def _content(data: Any) -> Any:
    """Return a digest of files or arrays, in whatever form --calibration takes them."""
    if isinstance(data, (str, os.PathLike)):
        path = Path(data)
        return [
            sha256(file)
            for file in ([path] if is_cache(path) else list_files([path]))
            if file.is_file()
        ]
    if isinstance(data, dict):
        return [(name, _content(value)) for name, value in sorted(data.items())]
    if isinstance(data, (list, tuple)):
        return list(map(_content, data))
    return None if data is None else hashlib.sha256(np.asarray(data).tobytes()).hexdigest()


def _identity(study: Study) -> tuple[str, ...]:
    return study.network, study.target, study.precision, study.conditions


def _open_study(
    path: Path, space: SearchSpace, target: Target, conditions: dict[str, Any], *, fresh: bool
) -> Study:
    for partial in path.parent.glob(f".{glob.escape(path.name)}.????????.partial"):
        partial.unlink()  # of a run that was killed as it saved
    study = Study(
        model=space.graph.name,
        network=fingerprint(space.graph),
        target=str(target),
        precision=space.chain.precision,
        conditions=hashlib.sha256(ascii(sorted(conditions.items())).encode()).hexdigest()[:16],
    )
    earlier = read_studies(path) if path.exists() else []
    as_before = msgspec.structs.replace(study, conditions=migrations.earlier_digest(conditions))
    for other in reversed(earlier):
        if _identity(other) in (_identity(study), _identity(as_before)) and not fresh:
            _log.info("resuming from the %d trials in %s.", len(other.trials), path)
            other.corrections = correct(space.chain, target, other)
            return other
    return study


def _save(path: Path, study: Study) -> None:
    """Studies of other networks, boards and options stay in the file."""
    others = read_studies(path) if path.exists() else []
    write_studies(path, [*(x for x in others if _identity(x) != _identity(study)), study])


@contextmanager
def _scratch_folder(output: Path) -> Iterator[Path]:
    """Yield a folder beside the bundle. A killed run's builds are used again, and then removed."""
    folder = output.resolve().with_name(f".{output.resolve().name}.tuning")
    with ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(locked(folder, wait=False))
        except BlockingIOError:
            raise InputError(
                f"another jedic tune is at work on {output}.",
                "Wait for it: two would slow each other.",
            ) from None
        except OSError as error:
            raise cannot_write(output, error) from None
        held.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder / "builds"  # a draft locks the folder that it lies in


def _check(best: Trial, goal: Goal, profile: Path, *, out_of_time: bool) -> None:
    if best.p99_ms > goal.max_latency:
        raise InputError(
            f"nothing that was measured stays within {goal.max_latency:g} ms; the quickest, "
            f"{best.setting.split}, has a p99 of {best.p99_ms:.3g} ms.",
            f"Raise --max-latency or --budget. The measurements are kept in {profile}.",
        )
    if goal.energy and best.joules is None:
        raise InputError("tegrastats gave no power readings.", "Run it as root, with --fresh.")
    if out_of_time:
        _log.info("the budget ran out first. Run the same command again to go on from here.")


def _candidates(
    tuner: Tuner, study: Study, goal: Goal, best: Trial, default: Setting
) -> list[Candidate]:
    """List the winner, the best of other splits, and the default."""
    typical = map(tuner.typical, dict.fromkeys(trial.setting for trial in study.trials))
    by_split = {best.setting.split: best}
    for trial in sorted(typical, key=goal.merit, reverse=True):
        by_split.setdefault(trial.setting.split, trial)
    shown = {trial.setting: trial for trial in list(by_split.values())[:SHOWN]}
    shown[default] = tuner.typical(default)
    return [
        Candidate(
            split=str(setting.split),
            precision=":".join(stage.precision for stage in setting.stages(study.precision)),
            streams=":".join(map(str, setting.streams)),
            fps=trial.fps,
            latency_ms=trial.p50_ms,
            measured=True,
        )
        for setting, trial in shown.items()
    ]
