"""Build candidates in a scratch folder, and measure them on this machine."""

from __future__ import annotations

import copy
import hashlib
import os
import shutil
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from time import monotonic
from typing import Any, Iterator, Sequence, cast

from jedic import limits
from jedic.apps.benchmark import Benchmark, bench, inputs_or_synthetic
from jedic.board.cpu import available_cores
from jedic.board.tegrastats import recording
from jedic.bundle.draft import Draft
from jedic.bundle.manifest import Manifest
from jedic.bundle.reader import Bundle
from jedic.compiler.compiling import compile_with
from jedic.compiler.opening import logging_only_errors
from jedic.errors import InputError
from jedic.files import StrPath, link_or_copy
from jedic.mapping import kind_of
from jedic.models import Model
from jedic.options import Options
from jedic.progress import no_progress
from jedic.runtime.loading import usable_loader
from jedic.search.profiles import Build, Setting, StageTime, Trial

_OF_THE_CHECK = ("validation", "annotations", "max_loss")
_TRIAL_SHARE = 1 / 120  # of the budget
_TRIAL_SECONDS = 0.2, 2.0  # at least, and at most


def has_power_meter() -> bool:
    return shutil.which("tegrastats") is not None


class Machine:
    """`options` are those for compiling `model`. `budget` is in seconds, and starts now."""

    def __init__(
        self,
        model: Model,
        options: Options,
        inputs: Sequence[StrPath],
        folder: Path,
        budget: float,
    ) -> None:
        self._model, self._options, self._inputs, self._folder = model, options, inputs, folder
        self._began, self._budget = monotonic(), budget
        self._seconds = min(max(budget * _TRIAL_SHARE, _TRIAL_SECONDS[0]), _TRIAL_SECONDS[1])
        self._built: dict[Build, Bundle] = {}
        self._kept: Sequence[Build] = ()
        self._ranges: Path | None = None  # of the first INT8 build, which serve every later trial
        self._build_seconds = self._run_seconds = 0.0  # as they were last time

    def keep(self, settings: Sequence[Setting]) -> None:
        self._kept = [setting.build for setting in settings]

    def can_afford(self, setting: Setting, share: float) -> bool:
        building = 0 if setting.build in self._built else self._build_seconds
        return monotonic() - self._began + building + self._run_seconds < share * self._budget

    def run(self, setting: Setting) -> Trial:
        watts: list[float | None] = [None]

        @contextmanager
        def meter() -> Iterator[None]:
            with recording(Path(os.devnull)) as power:
                yield
            watts[0] = None if power is None else power.watts

        bundle = self._bundle(setting)
        result = self._bench(bundle, meter=meter() if has_power_meter() else None)
        return Trial(
            setting=setting,
            fps=result.fps,
            p50_ms=result.latency_ms["p50"],
            p99_ms=result.latency_ms["p99"],
            batch=bundle.manifest.batch,
            host_bound=result.host_bound,
            joules=watts[0] / result.fps if watts[0] else None,
        )

    def time_stages(self, setting: Setting) -> list[StageTime]:
        """A cpu stage is timed on one core, and stated for all, which is how the model has it."""
        cores = min(available_cores(), limits.STREAMS)
        bundle = self._bundle(setting, cpu_streams=cores)
        result = self._bench(bundle, buffers=1)
        times = []
        for index, stage in enumerate(bundle.manifest.stages):
            # Beside a DLA, the GPU runs the rewritten layers, which say nothing of the others.
            kind = min(map(kind_of, stage.devices), key=("dla", "gpu", "cpu").index)
            own = (span for span in result.spans if span.step == f"stage {index}")
            seconds = median(span.end - span.start for span in own if kind_of(span.device) == kind)
            ms = max(1e3 * seconds / (cores if kind == "cpu" else 1), 1e-6)
            times.append(StageTime(device=cast(Any, kind), layers=stage.layers, ms=ms))
        return times

    def finish(self, setting: Setting, profile: Path) -> Bundle:
        """Compile the winner as its options would. The plans that were measured are kept."""
        given: dict[str, Any] = {
            "streams": setting.streams,
            "buffers": setting.buffers,
            "profile": profile,
        }
        if setting.precisions and "int8" not in setting.precisions:  # the study's times are INT8's
            given.update(dict.fromkeys(["profile", "calibration", *_OF_THE_CHECK]))
        bundle = self._compile(setting, **given)
        bundle.manifest.pre_workers = setting.pre_workers
        bundle.manifest.post_workers = setting.post_workers
        return bundle

    def _bundle(self, setting: Setting, cpu_streams: int | None = None) -> Bundle:
        if setting.build not in self._built:
            self._build(setting)
        bundle = self._built[setting.build]
        manifest = copy.deepcopy(bundle.manifest)
        streams = dict(zip(setting.split.devices, setting.streams))
        streams.update({("cpu",): cpu_streams} if cpu_streams else {})
        as_asked = len(manifest.stages) == len(setting.streams) and not cpu_streams
        for index, stage in enumerate(manifest.stages):  # placement may have added some
            stage.streams = (
                setting.streams[index]
                if as_asked
                else streams.get(tuple(stage.devices), stage.streams)
            )
        manifest.buffers = setting.buffers
        manifest.pre_workers, manifest.post_workers = setting.pre_workers, setting.post_workers
        if manifest != bundle.manifest:
            self._built[setting.build] = copy_bundle(bundle, bundle.path, manifest)
        return self._built[setting.build]

    def _build(self, setting: Setting) -> None:
        for build in [build for build in self._built if build not in self._kept]:
            shutil.rmtree(self._built.pop(build).path)
        began = monotonic()
        with logging_only_errors():  # the winner's notes are shown when it is compiled
            bundle = self._compile(
                setting,
                streams=setting.streams,
                profile=None,
                progress=no_progress,
                **self._for_timing(),
            )
        if self._ranges is None and (cache := bundle.manifest.calibration_cache):
            self._ranges = Path(shutil.copy(bundle.path / cache, self._folder))
        self._build_seconds = monotonic() - began
        _, absence = usable_loader(bundle.manifest, self._options.backend)
        if absence is not None:
            raise InputError(
                f"cannot tune for target {bundle.manifest.target} here, as {absence.message}",
                "Run jedic tune on that machine. Here, --split auto estimates the best mapping.",
            )
        self._built[setting.build] = bundle

    def _for_timing(self) -> dict[str, Any]:
        """Speed does not depend on the ranges, so only the winner gets a calibration too."""
        unchecked = dict.fromkeys(_OF_THE_CHECK)
        return {} if self._ranges is None else {"calibration": self._ranges, **unchecked}

    def _compile(self, setting: Setting, **given: Any) -> Bundle:
        name = ":".join([str(setting.split), *setting.precisions])
        place = self._folder / hashlib.sha256(name.encode()).hexdigest()[:16]
        fixed: dict[str, Any] = {"output": place, "split": setting.split, "max_latency": None}
        if self._options.any_precision:
            fixed["precision"] = setting.precisions or "int8"
        return compile_with(self._model, replace(self._options, **{**fixed, **given}))

    def _bench(self, bundle: Bundle, **more: Any) -> Benchmark:
        options, began = self._options, monotonic()
        with inputs_or_synthetic(self._inputs, bundle.manifest, options.app) as inputs:
            result = bench(
                bundle,
                inputs,
                seconds=self._seconds,
                warm_up=self._seconds / 4,
                app=options.app if options.app and ":" in options.app else None,
                plugins=options.plugins,
                backend=options.backend,
                **more,
            )
        self._run_seconds = monotonic() - began
        options.progress("Tuning (seconds)", int(monotonic() - self._began), int(self._budget) + 1)
        return result


def copy_bundle(bundle: Bundle, place: StrPath, manifest: Manifest) -> Bundle:
    """Put a bundle's files in a place, under another manifest, in one step."""
    with Draft(place) as draft:
        for name in bundle.files:
            link_or_copy(bundle.path / name, draft.file(name))
        return draft.commit(manifest)
