"""The driver for pipelines whose stages all run on the host."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np

from jedic.arrays import Array
from jedic.bundle.manifest import Manifest, Stage
from jedic.errors import InputError
from jedic.runtime.driver import HostStream
from jedic.runtime.programs import HostProgram, StreamProgram


class HostSlot:
    regions = None

    def __init__(self, manifest: Manifest) -> None:
        tensors = [*manifest.inputs, *(t for stage in manifest.stages for t in stage.outputs)]
        self._manifest = manifest
        self._arrays: dict[str, Array] = {
            t.name: np.zeros(t.static_shape, t.dtype) for t in tensors if t.static_shape is not None
        }
        self._unsized = {tensor.name for tensor in tensors} - self._arrays.keys()

    def inputs(self, *, resized: bool = False) -> dict[str, Array]:
        for name in self._unsized:
            self._arrays.pop(name, None)
        return {t.name: self._arrays[t.name] for t in self._manifest.entries(resized=resized)}

    def copy_from_device(self, name: str, interface: Mapping[str, Any]) -> None:
        raise InputError(
            f"input {name!r} is in GPU memory, but this pipeline runs on the CPU.",
            "Copy it to a NumPy array first.",
        )

    def run_on_host(self, stage: Stage, program: HostProgram) -> None:
        program.run(self._arrays)

    def outputs(self) -> dict[str, Array]:
        return {tensor.name: self._arrays[tensor.name] for tensor in self._manifest.outputs}

    def peek(self, name: str) -> Array:
        return self._arrays[name]


class HostDriver:
    def __init__(self, manifest: Manifest, stages: Sequence[Sequence[StreamProgram]]) -> None:
        self._manifest = manifest
        self.streams: list[list[HostStream]] = [[] for _ in stages]
        for index, stage in enumerate(manifest.stages):
            for number, (device, program) in enumerate(stages[index]):
                assert isinstance(program, HostProgram)
                self.streams[index].append(HostStream(index, device, number, stage, program))

    def region_kernel(self) -> None:
        """OpenCV fills the rows."""

    def new_slot(self, timeout: float) -> HostSlot:
        return HostSlot(self._manifest)

    def close(self) -> None:
        """It holds nothing but arrays."""
