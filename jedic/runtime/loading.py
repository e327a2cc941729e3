"""Load a bundle's stages on this machine's devices, or on ONNX Runtime where it has none."""

from __future__ import annotations

import logging
import shlex
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Mapping, Sequence

from jedic.board.cpu import available_cores
from jedic.board.jetson import find_board
from jedic.bundle.manifest import Manifest, Stage, plan_kinds
from jedic.bundle.reader import Bundle
from jedic.errors import InputError, JedicError, Unavailable
from jedic.files import StrPath
from jedic.mapping import kind_of
from jedic.runtime import dla_ledger
from jedic.runtime.driver import Driver
from jedic.runtime.host.crosscheck import cross_check
from jedic.runtime.host.host_driver import HostDriver
from jedic.runtime.host.libraries import has_openvino
from jedic.runtime.loaders import (
    CPU_BACKENDS,
    backend_name,
    cpu_backend,
    find_loader,
    known_backend,
)
from jedic.runtime.plugins import backend_plugins, onnxruntime_plugins
from jedic.runtime.programs import CpuLoader, HostProgram, Loader, Program, StreamProgram

_log = logging.getLogger(__name__)


class Loaded:
    """A bundle's programs and the driver that runs them. A failure to load frees everything."""

    def __init__(
        self,
        bundle: Bundle,
        *,
        plugins: Sequence[StrPath] = (),
        backend: str | None = None,
        timed: bool = False,
        device_outputs: bool = False,
    ) -> None:
        self._bundle, self._plugins = bundle, plugins
        manifest = bundle.manifest
        self._cpu_backend = cpu_backend(backend and known_backend(backend), manifest.backend)
        self._loader, absence = usable_loader(manifest, backend)
        self.is_reference = absence is not None
        if absence is not None:
            bundle.require_graphs(f"a run on the CPU, as {absence.message.rstrip('.')},")
            _log.warning(
                "this is a reference run on ONNX Runtime (CPU), as %s Its speed says nothing "
                "about that of target %s.",
                absence.message,
                manifest.target,
            )
        if self._loader is not None and (reason := why_outdated(manifest, self._loader)):
            bundle.require_graphs(f"a build, as {reason.rstrip('.')},")
            raise JedicError(
                f"{bundle.path} cannot run here yet: {reason}",
                f"Build its plans with: jedic build {shlex.quote(str(bundle.path))}",
            )
        with ExitStack() as undo:
            devices = self._claim_streams(undo)
            self._programs: list[Program] = []
            undo.callback(self._unload)
            with bundle.held():
                self.stages = [self._load_stage(index, each) for index, each in enumerate(devices)]
            self.driver = self._open_driver(self.stages, timed, device_outputs)
            undo.callback(self.driver.close)
            self._undo = undo.pop_all()

    def close(self) -> None:
        self._undo.close()

    def _claim_streams(self, undo: ExitStack) -> list[Sequence[str]]:
        """Return the device of each stream, within the DLA's limit on loadables."""
        stages = self._bundle.manifest.stages
        asked: list[Sequence[str]] = [stage.stream_devices() for stage in stages]
        fewest: list[Sequence[str]] = [stage.devices for stage in stages]
        ledger = dla_ledger.PREDICTED if self.is_reference else dla_ledger.ON_DEVICES
        # NVIDIA does not say whether each context loads its engine's loadables again: assume so.
        for devices in [fewest] if self.is_reference else [asked, fewest]:
            wanted = _count_loadables(stages, devices)
            if ledger.take(wanted):
                undo.callback(ledger.give_back, wanted)
                break
        else:
            if not self.is_reference:
                raise InputError(
                    ledger.shortage(wanted),
                    "Close a pipeline, use the other core, or give fewer stages to the DLA.",
                )
            _log.warning("a board would refuse this: %s", ledger.shortage(wanted))
        if self.is_reference or devices is asked:
            return asked
        _log.info("DLA stages get one stream a core, to stay within the limit on loadables.")
        return [few if "dla" in s.plans else all_ for s, few, all_ in zip(stages, fewest, asked)]

    def _load_stage(self, index: int, devices: Sequence[str]) -> list[StreamProgram]:
        stage = self._bundle.manifest.stages[index]
        programs: dict[str | None, Program] = {}
        placed = []
        for device in devices:
            where = None if self._loader is None or device == "cpu" else device
            if where not in programs:
                programs[where] = self._load(index, stage, where)
                self._programs.append(programs[where])
            placed.append(StreamProgram(device, programs[where]))
        return placed

    def _load(self, index: int, stage: Stage, device: str | None) -> Program:
        try:
            if self._loader is None or device is None:
                return self._load_on_cpu(index, stage)
            plan = self._bundle.file(stage.plans[kind_of(device)].file)
            return self._loader.load(plan, stage, device, backend_plugins(self._plugins))
        except JedicError as error:
            message = f"cannot load stage {index} on {device or 'the CPU'}: {error.message}"
            hints = error.hints or ["If it has custom operators, give their library with --plugin."]
            raise (InputError if isinstance(error, InputError) else JedicError)(
                message, *hints
            ) from None

    def _load_on_cpu(self, index: int, stage: Stage) -> Program:
        """ONNX Runtime is the reference. It stands in for devices, and takes what others cannot."""
        best, reference = CPU_BACKENDS
        asked, bundle = self._cpu_backend, self._bundle
        is_usual = bundle.manifest.target == "cpu" and has_openvino()
        name = asked or (best if is_usual else reference)
        if name != reference and not (self._loader is None and plan_kinds(stage)):
            try:
                cross_check(program := self._load_file(name, stage), bundle, stage)
            except Unavailable as reason:
                level = logging.WARNING if asked else logging.INFO
                _log.log(level, "stage %d runs on ONNX Runtime: %s", index, reason)
            else:
                _log.debug("stage %d runs on OpenVINO.", index)
                return program
        return self._load_file(reference, stage)

    def _load_file(self, backend: str, stage: Stage) -> HostProgram:
        loader, file = find_loader(backend), self._bundle.file(stage.cpu_graph)
        assert isinstance(loader, CpuLoader)
        loader.threads = self._threads_per_session()
        return loader.load(file, stage, "cpu", [*map(Path, onnxruntime_plugins(self._plugins))])

    def _threads_per_session(self) -> int:
        """Each stream's own thread computes too; the pools share out the cores that are left."""
        counts = [
            sum(self._loader is None or device == "cpu" for device in stage.stream_devices())
            for stage in self._bundle.manifest.stages
        ]
        return 1 + max(available_cores() - sum(counts), 0) // sum(map(bool, counts))

    def _open_driver(
        self, stages: Sequence[Sequence[StreamProgram]], timed: bool, device_outputs: bool
    ) -> Driver:
        manifest = self._bundle.manifest
        if all(isinstance(program, HostProgram) for program in self._programs):
            if device_outputs:
                raise InputError(
                    "the outputs cannot stay on the GPU, since this pipeline runs on the CPU.",
                    "Leave out device_outputs.",
                )
            return HostDriver(manifest, stages)
        from jedic.runtime.cuda.cuda_driver import CudaDriver

        return CudaDriver(manifest, stages, self._unload, timed, device_outputs)

    def _unload(self) -> None:
        while self._programs:
            self._programs.pop().close()


def usable_loader(
    manifest: Manifest, backend: str | None
) -> tuple[Loader | None, Unavailable | None]:
    """Return the loader of the bundle's plans, or why only a reference run is possible here."""
    if not any(plan_kinds(stage) for stage in manifest.stages):
        return None, None
    loader = find_loader(backend_name(manifest, backend))
    try:
        loader.check(manifest)
    except Unavailable as absence:
        if find_board() is not None:  # on a board, the CPU in the DLA's place would go unnoticed
            raise
        return None, absence
    return loader, None


def why_outdated(manifest: Manifest, loader: Loader) -> str | None:
    """Say why a plan has to be built before the bundle can run here, if one has."""
    identity = loader.identity()
    for index, stage in enumerate(manifest.stages):
        for kind in plan_kinds(stage):
            if kind not in stage.plans:
                return f"stage {index} has no plan."
            if (built := stage.plans[kind].identity) != identity:
                return (
                    f"the plan of stage {index} was built for {_in_words(built)}, "
                    f"but this machine has {_in_words(identity)}."
                )
    return None


def _count_loadables(stages: Sequence[Stage], devices: Sequence[Sequence[str]]) -> Counter[str]:
    wanted: Counter[str] = Counter()
    for stage, each in zip(stages, devices):
        count = stage.plans["dla"].loadables if "dla" in stage.plans else stage.loadables
        for device in each:
            if kind_of(device) == "dla":
                wanted[device] += count
    return wanted


def _in_words(identity: Mapping[str, str]) -> str:
    return "[" + ", ".join(f"{key} {value}" for key, value in identity.items()) + "]"
